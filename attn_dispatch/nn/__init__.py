"""Modules with TransformerEngine's names and arguments."""

from attn_dispatch.nn.dot_product import DotProductAttention
from attn_dispatch.nn.inference import InferenceParams
from attn_dispatch.nn.layer import TransformerLayer
from attn_dispatch.nn.multihead import MultiheadAttention
from attn_dispatch.nn.packing import thd_arguments
from attn_dispatch.nn.page_pool import CacheFullError
from attn_dispatch.nn.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = [
    "CacheFullError",
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "thd_arguments",
]
