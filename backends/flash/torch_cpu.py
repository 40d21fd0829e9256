"""PyTorch's CPU flash kernel. It knows no lengths, so ragged input runs a sequence at a time."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward, Gradients
from attn_dispatch.core.call import Call, Sequences
from attn_dispatch.core.layout import empty_rows

_forward_op = torch._scaled_dot_product_flash_attention_for_cpu
_backward_op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

Span = tuple[slice, slice]


def forward(call: Call) -> Forward:
    if not call.params.is_ragged:
        out, lse = _forward(call, call.q, call.k, call.v)
        return Forward(out, lse.transpose(1, 2).contiguous())
    out, lse = empty_rows(call.q).zero_(), call.empty_lse().fill_(-torch.inf)
    lse_rows = lse.transpose(1, 2)
    for queries, keys in _live_spans(call):
        out[queries], lse_rows[queries] = _forward(
            call, call.q[queries], call.k[keys], call.v[keys]
        )
    return Forward(out, lse)


def backward(call: Call, saved: Forward, grad_out: Tensor) -> Gradients:
    q, k, v, out, lse = call.q, call.k, call.v, saved.out, saved.lse.transpose(1, 2)
    if not call.params.is_ragged:
        return Gradients(*_backward(call, grad_out, q, k, v, out, lse))
    dq, dk, dv = (empty_rows(tensor).zero_() for tensor in (q, k, v))
    for queries, keys in _live_spans(call):
        dq[queries], dk[keys], dv[keys] = _backward(
            call, grad_out[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
        )
    return Gradients(dq, dk, dv)


def _forward(call: Call, *qkv: Tensor) -> tuple[Tensor, Tensor]:
    causal = call.params.band.is_bounded
    q, k, v = map(_heads_first, qkv)
    out, lse = _forward_op(q, k, v, is_causal=causal, scale=call.scale)
    return out.transpose(1, 2), lse.transpose(1, 2)


def _backward(call: Call, *tensors: Tensor) -> list[Tensor]:
    *matrices, lse = tensors
    dtype = matrices[0].dtype
    # Without matrix units for it, the half-precision kernel is ten times slower than fp32's.
    if dtype == torch.float16 or (dtype == torch.bfloat16 and not _has_amx()):
        matrices = [matrix.float() for matrix in matrices]
    grads = _backward_op(
        *map(_heads_first, matrices),
        logsumexp=lse.transpose(1, 2),
        dropout_p=0.0,
        is_causal=call.params.band.is_bounded,
        scale=call.scale,
    )
    return [grad.transpose(1, 2).to(dtype) for grad in grads]


@cache
def _has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def _heads_first(tensor: Tensor) -> Tensor:
    # The kernel ignores the last stride, and hands the row stride to BLAS, which needs whole rows.
    if tensor.stride(3) != 1 or tensor.stride(1) < tensor.size(3):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor.transpose(1, 2)


def _live_spans(call: Call) -> Iterator[tuple[Span, Span]]:
    """Empty sequences are left out: the kernel crashes on one."""
    for queries, keys in zip(_spans(call, call.queries), _spans(call, call.keys), strict=True):
        if queries[1].stop > queries[1].start and keys[1].stop > keys[1].start:
            yield queries, keys


def _spans(call: Call, sequences: Sequences) -> list[Span]:
    lengths = sequences.lengths(call.params.batch_size, call.q.device).tolist()
    if sequences.starts is None:
        return [(slice(index, index + 1), slice(0, length)) for index, length in enumerate(lengths)]
    starts = sequences.starts[:-1].tolist()
    return [(slice(0, 1), slice(at, at + size)) for at, size in zip(starts, lengths, strict=True)]
