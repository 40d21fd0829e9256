"""Modules with TransformerEngine's names and arguments."""

from attn_dispatch.nn.dot_product import DotProductAttention

__all__ = ["DotProductAttention"]
