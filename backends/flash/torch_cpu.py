"""PyTorch's CPU flash kernel, which takes a top-left causal mask or an additive one."""

from functools import cache

import torch
from torch import Tensor

from attn_dispatch.backends.adapters.additive import passes
from attn_dispatch.backends.adapters.additive.blocks import masks_of
from attn_dispatch.backends.adapters.additive.mask import swamping_size
from attn_dispatch.backends.adapters.additive.passes import Kernel, Operands
from attn_dispatch.backends.adapters.alignment import is_plain_call
from attn_dispatch.backends.adapters.torch_autograd import guarded, passes_around
from attn_dispatch.backends.contract import Forward, Gradients, Passes
from attn_dispatch.backends.unfused import backend as unfused
from attn_dispatch.core.call import Call
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.torch_compat.private import cpu_flash_backward, cpu_flash_forward

_PRECISE_LSE_STEP = 2**-6
"""An LSE that is rounded to coarser steps than this would change its weights by 1%."""


def forward(call: Call) -> Forward:
    result = passes.forward(_KERNEL, call)
    return unfused.forward(call) if _may_hide_nan(call, result.out) else result


def backward(call: Call, saved: Forward, grad_out: Tensor) -> Gradients:
    if not _has_coarse_lse(saved.lse):
        grads = passes.backward(_KERNEL, call, saved, grad_out)
        if not _may_hide_nan(call, grads.q, grads.k):
            return grads
    return unfused.backward(call, saved, grad_out, None)


def prepare(general: Passes, call: Call) -> Passes | None:
    """Bind the op's options, if it can take calls like this one as they are."""
    params, scale = call.params, call.scale
    if not is_plain_call(call) or params.band not in ((OPEN, OPEN, False), (OPEN, 0, False)):
        return None
    if not all(map(_has_whole_rows, (call.q, call.k, call.v))):
        return None
    if params.is_training and _has_slow_backward(call.q.dtype):
        return None
    is_causal = params.band.is_bounded

    def attend(call: Call) -> Tensor:
        q, k, v = call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2)
        out, _ = cpu_flash_forward(q, k, v, is_causal=is_causal, scale=scale)
        return guarded(out, call, "bhsd", lambda grad: grad).transpose(1, 2)

    return passes_around(attend, general, call)


def _may_hide_nan(call: Call, *results: Tensor) -> bool:
    """Adding -inf does not hide a NaN, as in a padded row. Plain PyTorch then redoes the pass."""
    has_mask = call.params.band.is_bounded or call.params.is_ragged or bool(masks_of(call))
    return has_mask and any(result.sum(dtype=call.lse_dtype).isnan() for result in results)


def _has_coarse_lse(lse: Tensor) -> bool:
    """Tell whether an LSE is too coarse to give its weights back, yet not swamped by a bias."""
    sizes = lse.nan_to_num(0, 0, 0).abs_()
    precise = _PRECISE_LSE_STEP / torch.finfo(lse.dtype).eps
    return bool(((sizes >= precise) & (sizes < swamping_size(lse.dtype, is_cpu=True))).any())


def _forward(call: Call, operands: Operands) -> Forward:
    out, lse = cpu_flash_forward(
        *map(_heads_first, operands[:3]),
        is_causal=operands.causal is not None,
        attn_mask=operands.mask,
        scale=call.scale,
    )
    return Forward(out.transpose(1, 2), lse)


def _backward(call: Call, operands: Operands, saved: Forward, grad_out: Tensor) -> Gradients:
    matrices, mask = [grad_out, *operands[:3], saved.out], operands.mask
    if _has_slow_backward(grad_out.dtype):
        matrices, mask = [x.float() for x in matrices], None if mask is None else mask.float()
    grads = cpu_flash_backward(
        *map(_heads_first, matrices),
        logsumexp=saved.lse,
        dropout_p=0.0,
        is_causal=operands.causal is not None,
        attn_mask=mask,
        scale=call.scale,
    )
    return Gradients(*(grad.transpose(1, 2) for grad in grads))


@cache
def _has_slow_backward(dtype: torch.dtype) -> bool:
    """Tell whether this CPU cannot multiply in a dtype, which is then far slower than fp32."""
    if dtype == torch.bfloat16:
        return not any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16")))
    return dtype == torch.float16


def _has_whole_rows(tensor: Tensor) -> bool:
    """Tell whether the last axis is the innermost, and BLAS can take the row stride."""
    batch, row, head, last = tensor.stride()
    return last == 1 and 1 not in (batch, head) and row >= tensor.size(3)


def _heads_first(tensor: Tensor) -> Tensor:
    if not _has_whole_rows(tensor):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor.transpose(1, 2)


_KERNEL = Kernel(_forward, _backward)
