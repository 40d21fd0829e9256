"""Importing this makes `attn_implementation="attn_dispatch"` work in Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from attn_dispatch.integrations.transformers.attention import attention_forward
from attn_dispatch.integrations.transformers.bloom import swap_bloom_attention
from attn_dispatch.integrations.transformers.masks import mask_structure
from attn_dispatch.integrations.transformers.structure import NAME

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, mask_structure)

__all__ = ["swap_bloom_attention"]
