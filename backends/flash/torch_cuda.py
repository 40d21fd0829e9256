"""PyTorch's CUDA FlashAttention-2 ops: the dense kernels, and the varlen ones for ragged input."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends import dead_rows
from attn_dispatch.backends.contract import Forward, Gradients
from attn_dispatch.backends.vendor import aligned, aligned_qkv
from attn_dispatch.core.call import Call, Sequences
from attn_dispatch.core.mask import OPEN

_forward_op = torch.ops.aten._flash_attention_forward.default
_backward_op = torch.ops.aten._flash_attention_backward.default


def forward(call: Call) -> Forward:
    q, k, v = aligned_qkv(call)
    ragged, (batch, rows) = call.params.is_ragged, q.shape[:2]
    if ragged:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out, lse, *_ = _forward_op(q, k, v, return_debug_mask=False, **_options(call))
    if ragged:
        out = out.unflatten(0, (batch, rows))
        lse = lse.unflatten(1, (batch, rows)).transpose(0, 1)
    return dead_rows.clear_forward(call, out, lse.contiguous())


def backward(call: Call, saved: Forward, grad_out: Tensor) -> Gradients:
    inputs = aligned_qkv(call)
    tensors = [aligned(grad_out), *inputs, aligned(saved.out)]
    lse = dead_rows.lse_for_backward(call, saved.lse)
    if call.params.is_ragged:
        tensors = [tensor.flatten(0, 1) for tensor in tensors]
        lse = lse.transpose(0, 1).flatten(1).contiguous()
    grads = _backward_op(*tensors, logsumexp=lse, rng_state=None, unused=None, **_options(call))
    dq, dk, dv = (grad.view(like.shape) for grad, like in zip(grads, inputs, strict=True))
    return dead_rows.clear_gradients(call, dq, dk, dv)


def _options(call: Call) -> dict[str, Any]:
    params = call.params
    left, right, _ = params.band
    max_q, max_k = call.queries.max_length, call.keys.max_length
    offsets_q, offsets_k = call.starts_q, call.starts_kv
    if params.is_ragged:
        # With one query the kernel assumes that every sequence has exactly one. And it takes
        # max_k for "no limit" on a window's side, which is too few if there are more queries.
        max_q = max(max_q, 2)
        max_k = max(max_k, max_q) if params.band.is_bounded else max_k
    if call.used_q is not None or call.used_kv is not None:
        offsets_q = _offsets_around_gaps(call.queries, call.q, gap_first=True)
        offsets_k = _offsets_around_gaps(call.keys, call.k, gap_first=False)
    return {
        "cum_seq_q": offsets_q,
        "cum_seq_k": offsets_k,
        "max_q": max_q,
        "max_k": max_k,
        "dropout_p": 0.0,
        "is_causal": (left, right) == (OPEN, 0),
        "scale": call.scale,
        "window_size_left": left,
        "window_size_right": right,
    }


def _offsets_around_gaps(sequences: Sequences, tensor: Tensor, gap_first: bool) -> Tensor:
    """Offsets for kernels that know no gaps: three varlen sequences for each real one.

    The first is the real one. The second holds the query gap and no keys, the third the key gap
    and no queries, so neither costs any work.
    """
    starts = sequences.starts
    if starts is None:
        batch, rows = tensor.shape[:2]
        starts = torch.arange(0, (batch + 1) * rows, rows, dtype=torch.int32, device=tensor.device)
    ends = starts[:-1] + sequences.lengths(starts.numel() - 1, tensor.device)
    triples = torch.stack((ends, starts[1:] if gap_first else ends, starts[1:]), dim=1)
    return torch.cat((starts[:1], triples.flatten()))
