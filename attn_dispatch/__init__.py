"""One attention call for PyTorch, routed to the fastest kernel that gets it right."""

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.errors import SlowPathWarning
from attn_dispatch.core.fp8 import quantize_fp8
from attn_dispatch.core.mask import check_set_window_size
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.functional import attention, last_decision
from attn_dispatch.integrations.intercept import intercept_sdpa
from attn_dispatch.integrations.sdpa.function import scaled_dot_product_attention
from attn_dispatch.merge import merge_attention
from attn_dispatch.nn import (
    CacheFullError,
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
    TransformerLayer,
    apply_rotary_pos_emb,
    thd_arguments,
)
from attn_dispatch.selection.decision import Decision, NoBackendError, Reason
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.scope import checkpoint_context_fn, use_backend
from attn_dispatch.selection.selector import get_attention_backend
from attn_dispatch.selection.slow_start import warm_up
from attn_dispatch.weights import attention_weights

__version__ = "0.1.0"

__all__ = [
    "AttentionParams",
    "BlockMask",
    "CacheFullError",
    "Decision",
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "NoBackendError",
    "Platform",
    "Reason",
    "RotaryPositionEmbedding",
    "SlowPathWarning",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "attention",
    "attention_weights",
    "check_set_window_size",
    "checkpoint_context_fn",
    "get_attention_backend",
    "intercept_sdpa",
    "last_decision",
    "merge_attention",
    "quantize_fp8",
    "scaled_dot_product_attention",
    "thd_arguments",
    "use_backend",
    "warm_up",
]
