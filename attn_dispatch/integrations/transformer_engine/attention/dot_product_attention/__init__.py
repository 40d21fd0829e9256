"""`DotProductAttention`, under TransformerEngine's path."""

from attn_dispatch.integrations.transformer_engine.attention.dot_product_attention.module import (
    DotProductAttention,
)

__all__ = ["DotProductAttention"]
