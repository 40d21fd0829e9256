"""Preparing a backend's passes, extended to the calls that its kernels cannot take as they are."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.backends.contract import (
    Backend,
    BackwardPass,
    Forward,
    ForwardPass,
    Gradients,
    Passes,
)
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.torch_compat import private
from attn_dispatch.dispatch import row_bias, sinks

REPLAYED_FEATURES = frozenset(
    {"lengths", "packed", "paged", "padding_mask", "arbitrary_mask", "bias", "alibi", "softcap"}
    | {"sinks", "dropout", "qk_descale", "v_descale", "deterministic", "lse", "max_logit"}
    | {"score_mod", "mask_mod", "batch_invariant", "shared_prefix"}
)
"""With only these, the host's work in a pass follows from the call's signature."""


def prepare(name: str, call: Call) -> Passes:
    """Return the named backend's passes for calls of this one's signature.

    They also apply sinks, and the backward pass gives `deltas` if those are trained.
    """
    backend = _EMPTY if has_no_scores(call) else registry.load(name)
    with on_device(call.q):
        adapted = _adapted(call, backend)
        passes = backend.prepare(adapted) or Passes(backend.forward, backend.backward)
    is_replayable = passes.is_replayable and features_of(call) <= REPLAYED_FEATURES
    # A context-parallel piece has no sinks of its own, but must give `deltas` for the whole's.
    has_sinks = call.sinks is not None or call.params.trains_sinks
    if adapted is call and not has_sinks and not _is_elsewhere(call.q):
        return passes._replace(is_replayable=is_replayable)
    return Passes(
        partial(_extended_forward, backend, passes.forward),
        partial(_extended_backward, backend, passes.backward),
        is_replayable=is_replayable and not _is_elsewhere(call.q),
    )


@lru_cache(maxsize=1024)
def with_lse(params: AttentionParams) -> AttentionParams:
    """Return the parameters of the same call, but such that no backend leaves out the LSE."""
    return params if params.needs_lse else replace(params, return_lse=True)


def on_device(tensor: Tensor) -> AbstractContextManager[object]:
    """Make the tensor's GPU current, as that is where Triton and the vendors' libraries launch."""
    return torch.cuda.device(tensor.device) if _is_elsewhere(tensor) else nullcontext()


def _extended_forward(backend: Backend, run: ForwardPass, call: Call) -> Forward:
    with on_device(call.q):
        adapted = _adapted(call, backend)
        result = run(adapted)
        if adapted.v is not call.v:
            result = result._replace(out=_resize(result.out, call.v.size(3)))
        return result if call.sinks is None else sinks.absorb(call, result, call.sinks)


def _extended_backward(
    backend: Backend,
    run: BackwardPass,
    call: Call,
    saved: Forward,
    grad_out: Tensor,
    grad_lse: Tensor | None,
) -> Gradients:
    with on_device(call.q):
        adapted = _adapted(call, backend)
        if adapted.v is not call.v:
            saved = saved._replace(out=_resize(saved.out, adapted.v.size(3)))
            grad_out = _resize(grad_out, adapted.v.size(3))
        grads = Gradients(*run(adapted, saved, grad_out, grad_lse))
        dq, dk, dv, grad_bias, deltas, captured = grads
        if deltas is None and adapted.params.trains_sinks:
            deltas = sinks.sum_deltas(adapted, saved, grad_out)
        if _trains_row_bias(call):
            grad_bias = row_bias.gradient(call, saved.lse, deltas, grad_lse)
        dim_qk, dim_v = call.q.size(3), call.v.size(3)
        dq, dk, dv = _resize(dq, dim_qk), _resize(dk, dim_qk), _resize(dv, dim_v)
        return Gradients(dq, dk, dv, grad_bias, deltas, captured)


def _adapted(call: Call, backend: Backend) -> Call:
    """Return the call that the backend gets, which is the same object if nothing has to change."""
    call = row_bias.frozen(call) if _trains_row_bias(call) else call
    return _pad_heads(_in_bounds(call, backend), backend)


def _trains_row_bias(call: Call) -> bool:
    return row_bias.is_trained(call) and not has_no_scores(call)


def _is_elsewhere(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() != private.current_gpu()


def _in_bounds(call: Call, backend: Backend) -> Call:
    """Clamp lengths that are on a GPU, where checking them would cost a sync."""
    if backend.clamps_lengths or call.q.is_cpu or call.used_q is call.used_kv is None:
        return call
    queries, keys = call.queries, call.keys
    used_kv = None if keys.used is None else keys.used.clamp(0, keys.max_length)
    if queries.used is keys.used and queries.max_length == keys.max_length:
        return call._replace(used_q=used_kv, used_kv=used_kv)
    used_q = None if queries.used is None else queries.used.clamp(0, queries.max_length)
    return call._replace(used_q=used_q, used_kv=used_kv)


def _pad_heads(call: Call, backend: Backend) -> Call:
    """Pad the heads with zeros, which change neither the scores nor the output's real columns."""
    dims = call.q.shape[3], call.v.shape[3]
    dim_qk, dim_v = backend.head_dims(*dims)
    if (dim_qk, dim_v) == dims:
        return call
    return call._replace(
        q=_resize(call.q, dim_qk), k=_resize(call.k, dim_qk), v=_resize(call.v, dim_v)
    )


def _resize(tensor: Tensor, dim: int) -> Tensor:
    if tensor.size(3) == dim:
        return tensor
    resized, kept = empty_rows(tensor, dim), min(dim, tensor.size(3))
    resized[..., :kept] = tensor[..., :kept]
    resized[..., kept:].zero_()
    return resized


def has_no_scores(call: Call) -> bool:
    params = call.params
    has_sizes = params.batch_size and params.max_seqlen_q and params.max_seqlen_kv
    return not (has_sizes and call.q.numel() and call.k.numel())


def _empty_forward(call: Call) -> Forward:
    lse = call.empty_lse().fill_(-torch.inf)
    max_logit = lse.new_full((lse.size(1),), -torch.inf) if call.params.return_max_logit else None
    out = empty_rows(call.q, call.v.size(3), call.out_dtype).zero_()
    return Forward(out, lse, max_logit=max_logit)


def _empty_backward(call: Call, *_: object) -> Gradients:
    grad_bias = None if call.bias is None else torch.zeros_like(call.bias)
    dq, dk, dv = map(torch.zeros_like, (call.q, call.k, call.v))
    captured = tuple(x.new_zeros(x.shape) if x.is_floating_point() else None for x in call.captured)
    return Gradients(dq, dk, dv, grad_bias, call.empty_lse().zero_(), captured)


_EMPTY = Backend(_empty_forward, _empty_backward)
