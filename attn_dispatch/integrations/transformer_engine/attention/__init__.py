"""The attention modules, under TransformerEngine's paths."""

from attn_dispatch.integrations.transformer_engine.attention.dot_product_attention import (
    DotProductAttention,
)
from attn_dispatch.integrations.transformer_engine.attention.inference import InferenceParams
from attn_dispatch.integrations.transformer_engine.attention.multi_head_attention import (
    MultiheadAttention,
)
from attn_dispatch.integrations.transformer_engine.attention.rope import (
    RotaryPositionEmbedding,
    apply_rotary_pos_emb,
)

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "apply_rotary_pos_emb",
]
