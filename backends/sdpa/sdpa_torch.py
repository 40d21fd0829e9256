"""`sdpa_torch`: PyTorch's memory-efficient kernel, for GPUs that no faster backend runs on."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, mem_efficient_sdp_enabled
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_dispatch.backends.adapters.additive import passes
from attn_dispatch.backends.adapters.additive.passes import Kernel, Operands
from attn_dispatch.backends.adapters.alignment import (
    equal_head_dims,
    is_aligned,
    is_plain_call,
    whole_vectors,
)
from attn_dispatch.backends.adapters.torch_autograd import guarded, passes_around
from attn_dispatch.backends.contract import Backend, Forward, Gradients, Passes
from attn_dispatch.backends.sdpa import padded
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import in_order_of
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.torch_compat.private import efficient_backward, efficient_forward
from attn_dispatch.core.tracing import is_captured

_IS_ROCM = torch.version.hip is not None
_MASK_TYPES = {None: 0, "top_left": 1, "bottom_right": 2}
_LSE_ROWS = 1 if _IS_ROCM else 32
"""The kernels read the LSE in tiles of this many rows."""
_LARGEST_OFFSET = 2**31 - 1
_NO_OFFSETS = None, None
_lock = threading.Lock()


def forward(call: Call) -> Forward:
    run = partial(passes.forward, _KERNEL)
    return padded.forward(run, call) if padded.is_better_padded(call) else run(call)


def backward(call: Call, saved: Forward, grad_out: Tensor, _grad_lse: Tensor | None) -> Gradients:
    run = partial(passes.backward, _KERNEL)
    if padded.is_better_padded(call):
        return padded.backward(run, call, saved, grad_out)
    return run(call, saved, grad_out)


def head_dims(dim_qk: int, dim_v: int) -> tuple[int, int]:
    if _IS_ROCM:
        return equal_head_dims(dim_qk, dim_v)
    return whole_vectors(dim_qk), whole_vectors(dim_v)


def refusal(params: AttentionParams) -> str | None:
    """Ask PyTorch, as the kernel is missing from some builds and for some AMD GPUs."""
    q, v = (
        torch.empty(1, 1, 1, dim, dtype=params.qkv_dtype, device="cuda")
        for dim in head_dims(params.head_dim_qk, params.head_dim_v)
    )
    # The user's own `sdpa_kernel` block must not count. Its switches are global to the process.
    only_ours = sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)
    with _lock, nullcontext() if mem_efficient_sdp_enabled() else only_ours:
        is_usable = can_use_efficient_attention(SDPAParams(q, q, v, None, 0.0, False, False))
    return None if is_usable else "PyTorch has no such kernel for this GPU, dtype and head size"


def prepare(call: Call) -> Passes:
    # Where the dropout state lies depends on whether a graph is being captured.
    general = Passes(forward, backward, is_replayable=not call.params.attention_dropout)
    attend = _plain_op(call)
    return general if attend is None else passes_around(attend, general, call)


def _plain_op(call: Call) -> Callable[[Call], Tensor] | None:
    """Return the op with its options bound, if it can take calls like this one as they are."""
    params, scale = call.params, call.scale
    if not is_plain_call(call) or params.band not in ((OPEN, OPEN, False), (OPEN, 0, False)):
        return None
    group = params.num_heads // params.num_gqa_groups
    if params.deterministic or (group > 1 and params.max_seqlen_q == 1):
        return None
    if not all(map(_is_readable, (call.q, call.k, call.v))):
        return None
    options = None, *_NO_OFFSETS, None, None, 0.0, int(params.band.is_bounded), params.is_training

    def attend(call: Call) -> Tensor:
        k, v = _for_each_head(call.k, call.v, group)
        out = efficient_forward(call.q, k, v, *options, scale=scale)[0]
        return in_order_of(guarded(out, call, "bshd", _packed_tight), call.q)

    return attend


def _forward(call: Call, operands: Operands) -> Forward:
    dropout = call.params.attention_dropout
    out, lse, seed, offset, *_ = efficient_forward(
        *_inputs(operands),
        *_NO_OFFSETS,
        max_seqlen_q=None,
        max_seqlen_k=None,
        dropout_p=dropout,
        custom_mask_type=_MASK_TYPES[operands.causal],
        compute_log_sumexp=True,
        scale=call.scale,
    )
    return Forward(out, lse[..., : out.size(1)], torch.stack((seed, offset)) if dropout else None)


def _backward(call: Call, operands: Operands, saved: Forward, grad_out: Tensor) -> Gradients:
    params, rows, heads_kv = call.params, grad_out.size(1), operands.k.size(2)
    lse = torch.constant_pad_nd(saved.lse, (0, -rows % _LSE_ROWS), torch.inf).contiguous()
    seed, offset = _random_state(saved.rng_state, grad_out.device)
    dq, dk, dv, grad_mask = efficient_backward(
        _packed_tight(grad_out),
        *_inputs(operands),
        _packed_tight(saved.out),
        *_NO_OFFSETS,
        max_seqlen_q=rows,
        max_seqlen_k=operands.k.size(1),
        logsumexp=lse,
        dropout_p=params.attention_dropout,
        philox_seed=seed,
        philox_offset=offset,
        custom_mask_type=_MASK_TYPES[operands.causal],
        bias_requires_grad=call.bias is not None and params.core_attention_bias_requires_grad,
        scale=call.scale,
        num_splits_key=1 if params.deterministic and not _IS_ROCM else None,
    )
    if dk.size(2) != heads_kv:
        dk, dv = (x.unflatten(2, (heads_kv, -1)).sum(3, dtype=call.lse_dtype) for x in (dk, dv))
    return Gradients(dq, dk, dv, grad_mask)


def _inputs(operands: Operands) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Lay out q, k, v and the mask for the kernel, which wants a mask of the scores' shape."""
    q, k, v, mask, _ = operands
    batch, rows, heads, _ = q.shape
    k, v = _for_each_head(k, v, heads // k.size(2))
    if mask is not None:
        mask = _in_aligned_rows(mask, k.size(1)).expand(batch, heads, rows, -1)
    q, k, v = (x if _is_readable(x) else _packed_tight(x) for x in (q, k, v))
    heads_first = () if mask is None else (mask.transpose(1, 2),)
    if any(x.size(1) * x.stride(1) > _LARGEST_OFFSET for x in (q, k, v, *heads_first)):
        raise NotImplementedError(
            "sdpa_torch cannot address 2**31 elements in one sequence; pass backend='unfused'"
        )
    return q, k, v, mask


def _is_readable(tensor: Tensor) -> bool:
    """Tell whether a tensor is aligned, and its rows are within the kernel's 32-bit offsets."""
    _, rows, heads, _ = tensor.shape
    return (
        is_aligned(tensor)
        and max(rows * tensor.stride(1), heads * tensor.stride(2)) <= _LARGEST_OFFSET
    )


def _for_each_head(k: Tensor, v: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Repeat the KV heads, as the kernel knows no groups in the oldest PyTorch and on ROCm."""
    return (k, v) if group == 1 else (k.repeat_interleave(group, 2), v.repeat_interleave(group, 2))


def _in_aligned_rows(mask: Tensor, keys: int) -> Tensor:
    in_vectors = all(whole_vectors(stride) == stride for stride in mask.stride()[:3])
    if mask.size(3) == keys and in_vectors and is_aligned(mask):
        return mask
    return mask.new_empty(*mask.shape[:3], whole_vectors(keys))[..., :keys].copy_(mask)


def _packed_tight(tensor: Tensor) -> Tensor:
    """Give a tensor the strides that the kernel assumes, even on axes of size 1."""
    _, rows, heads, dim = tensor.shape
    is_tight = tensor.stride() == (rows * heads * dim, heads * dim, dim, 1) and is_aligned(tensor)
    return tensor if is_tight else tensor.new_empty(tensor.shape).copy_(tensor)


def _random_state(state: Tensor | None, device: torch.device) -> tuple[Tensor, ...]:
    """Return the seed and the offset.

    On CUDA the host reads them, except during a graph capture.
    """
    if state is None:
        return torch.zeros(2, dtype=torch.int64, device="cpu").unbind()
    return state.to(device if _IS_ROCM or is_captured(device) else "cpu").unbind()


_KERNEL = Kernel(_forward, _backward, has_bottom_right=not _IS_ROCM, zeroes_empty_rows=not _IS_ROCM)
BACKEND = Backend(forward, backward, head_dims, refusal, prepare=prepare)
