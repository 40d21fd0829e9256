"""The drop-in for PyTorch's `scaled_dot_product_attention`."""

# A pickled module that holds the function may look for it here.
from attn_dispatch.integrations.sdpa.function import scaled_dot_product_attention  # noqa: F401
