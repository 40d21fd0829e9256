"""Importing this makes `attn_implementation="attn_dispatch"` work in Hugging Face transformers."""

from typing import TYPE_CHECKING, Any

from transformers import AttentionInterface, AttentionMaskInterface

from attn_dispatch.integrations.transformers.attention import attention_forward
from attn_dispatch.integrations.transformers.batching import watch_batching
from attn_dispatch.integrations.transformers.mask_arguments import (
    set_position_packing,
    watch_mask_arguments,
)
from attn_dispatch.integrations.transformers.masks import mask_structure
from attn_dispatch.integrations.transformers.models import watch_models
from attn_dispatch.integrations.transformers.structure import NAME

if TYPE_CHECKING:
    from attn_dispatch.integrations.transformers.bloom import swap_bloom_attention

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, mask_structure)
watch_mask_arguments()
watch_models()
watch_batching()

__all__ = ["set_position_packing", "swap_bloom_attention"]


def __getattr__(name: str) -> Any:
    """Import BLOOM's layers on first use, so that a change to them cannot break other models."""
    if name != "swap_bloom_attention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from attn_dispatch.integrations.transformers.bloom import swap_bloom_attention
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{name} does not support this version of transformers") from error
    return swap_bloom_attention
