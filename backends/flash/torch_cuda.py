"""PyTorch's CUDA FlashAttention-2 ops: the dense kernels, and the varlen ones for ragged input."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.adapters.alignment import aligned_qkv, needs_no_adapter
from attn_dispatch.backends.adapters.torch_autograd import guarded, passes_around
from attn_dispatch.backends.contract import Forward, Gradients, Passes
from attn_dispatch.backends.flash import varlen
from attn_dispatch.core.call import Call
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.torch_compat.private import flash_backward, flash_forward


def forward(call: Call) -> Forward:
    if options := _plain_options(call):
        out, lse, rng_state, _, _ = flash_forward(*aligned_qkv(call), *options, scale=call.scale)
        return Forward(out, lse, None if call.seed is None else rng_state.view(torch.int64))
    qkv, offsets = varlen.forward_operands(call)
    out, lse, rng_state, *_ = flash_forward(
        *qkv, return_debug_mask=False, seqused_k=offsets.used_keys, **_options(call, offsets)
    )
    return varlen.forward_result(call, out, lse, rng_state)


def backward(call: Call, saved: Forward, grad_out: Tensor) -> Gradients:
    grads = flash_backward(
        *varlen.operands(call, grad_out, call.q, call.k, call.v, saved.out),
        logsumexp=varlen.lse_operand(call, saved.lse),
        rng_state=None if saved.rng_state is None else saved.rng_state.view(torch.uint64),
        unused=None,
        **_options(call, varlen.offsets_of(call)),
    )
    return varlen.backward_result(call, *grads)


def prepare(general: Passes, call: Call) -> Passes:
    general, options, scale = general._replace(is_replayable=True), _plain_options(call), call.scale
    if not (options and needs_no_adapter(call)):
        return general

    def attend(call: Call) -> Tensor:
        out = flash_forward(call.q, call.k, call.v, *options, scale=scale)[0]
        return guarded(out, call, "bshd")

    return passes_around(attend, general, call)


def _plain_options(call: Call) -> tuple[Any, ...] | None:
    """Return a dense square call's options by position, which PyTorch parses much faster."""
    params = call.params
    left, right, _ = params.band
    if not params.is_square or params.is_ragged or left != OPEN or right > 0:
        return None
    sizes = None, None, params.max_seqlen_q, params.max_seqlen_kv
    return *sizes, params.attention_dropout, right == 0, False


def _options(call: Call, offsets: varlen.Offsets) -> dict[str, Any]:
    left, right, _ = call.params.band
    return {
        "cum_seq_q": offsets.queries,
        "cum_seq_k": offsets.keys,
        "max_q": offsets.max_q,
        "max_k": offsets.max_k,
        "dropout_p": call.params.attention_dropout,
        "is_causal": (left, right) == (OPEN, 0),
        "scale": call.scale,
        "window_size_left": left,
        "window_size_right": right,
    }
