"""A stand-in for `transformer_engine.pytorch`, with its signatures and meanings.

See docs/transformer_engine.md.
"""

import sys
from typing import NoReturn

from attn_dispatch.integrations.transformer_engine import fp8
from attn_dispatch.integrations.transformer_engine.attention import (
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
    apply_rotary_pos_emb,
)
from attn_dispatch.integrations.transformer_engine.attention.dot_product_attention.utils import (
    AttentionParams,
    get_attention_backend,
)
from attn_dispatch.integrations.transformer_engine.constants import CPLoadBalancingStrategy
from attn_dispatch.integrations.transformer_engine.distributed import (
    CudaRNGStatesTracker,
    checkpoint,
)
from attn_dispatch.integrations.transformer_engine.linear import LayerNormLinear, Linear
from attn_dispatch.integrations.transformer_engine.mlp import LayerNormMLP
from attn_dispatch.integrations.transformer_engine.norms import LayerNorm, RMSNorm
from attn_dispatch.integrations.transformer_engine.quantization import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
    quantized_model_init,
)
from attn_dispatch.integrations.transformer_engine.transformer import TransformerLayer

pytorch = sys.modules[__name__]
"""This module, for programs that import the whole package and write `te.pytorch.Linear`."""

__all__ = [
    "AttentionParams",
    "CPLoadBalancingStrategy",
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "autocast",
    "checkpoint",
    "fp8",
    "fp8_autocast",
    "fp8_model_init",
    "get_attention_backend",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "pytorch",
    "quantized_model_init",
]

_INSTEAD = {
    "GroupedLinear": "torch.nn.functional.grouped_mm, or a Linear for each expert",
    "get_cudnn_version": "torch.backends.cudnn.version",
    "get_device_compute_capability": "torch.cuda.get_device_capability",
    "initialize_ub": "no call at all, as the ub_* arguments have no effect",
    "is_bf16_available": "torch.cuda.is_bf16_supported",
    "make_graphed_callables": "torch.cuda.make_graphed_callables",
    "onnx_export": "torch.onnx.export",
    "ops": "torch.nn and torch.compile",
    "optimizers": "torch.optim with fused=True",
    "parallel_cross_entropy": "torch.distributed.tensor.parallel.loss_parallel",
}


def __getattr__(name: str) -> NoReturn:
    instead = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{instead}")
