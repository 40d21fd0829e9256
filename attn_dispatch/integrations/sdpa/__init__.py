"""The drop-in for PyTorch's `scaled_dot_product_attention`."""

from attn_dispatch.integrations.sdpa.function import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
