"""The host's side of each pass: which kernel serves a call, and the launch of the forward one."""

import torch
from torch import Tensor

from attn_dispatch.backends.contract import (
    Forward,
    ForwardPass,
    Gradients,
    may_take_deltas_from_output,
)
from attn_dispatch.backends.hopper import descriptors, gradients, schedule, steps
from attn_dispatch.backends.hopper.device.matrices import ROWS
from attn_dispatch.backends.hopper.kernels.forward import forward_kernel
from attn_dispatch.backends.hopper.launch import launch_persistent
from attn_dispatch.backends.hopper.tiles import WIDEST_HEAD, forward_shape, is_wide
from attn_dispatch.backends.triton import passes as portable
from attn_dispatch.backends.triton.arguments import Arguments, is_key_mask
from attn_dispatch.backends.triton.device.addressing import view_of
from attn_dispatch.backends.triton.device.fp8 import descales_of
from attn_dispatch.backends.triton.kernels import prefixes
from attn_dispatch.backends.triton.kernels.backward import FEW_KEYS
from attn_dispatch.backends.triton.kernels.decode import has_few_queries, may_be_mixed
from attn_dispatch.backends.triton.tiles import invariant_tile_of
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.params import AttentionParams

INVARIANT_FEATURES = frozenset(
    {"batch_invariant", "lengths", "packed", "softcap", "alibi", "sinks", "deterministic", "lse"}
)
_FP8_DEPTH = 32
"""A product in FP8 takes this many columns at a time."""


def forward(call: Call) -> Forward:
    if prefixes.are_read_once(call):
        return prefixes.forward(call, forward)
    return _forward_pass_for(call)(call)


def _forward_pass_for(call: Call) -> ForwardPass:
    suits_forward_kernel = _can_load(call) and not (has_few_queries(call) or may_be_mixed(call))
    if call.params.batch_invariant:
        return _forward if suits_forward_kernel and _has_same_bits(call) else portable.forward
    if suits_forward_kernel:
        return _forward
    if not steps.can_run(call):
        return _forward if _can_load(call) else portable.forward
    is_small = has_few_queries(call) and steps.has_few_rows(call)
    return portable.forward if is_small else steps.forward


def _forward(call: Call) -> Forward:
    out, lse = empty_rows(call.q, call.v.size(3), call.out_dtype), call.empty_lse()
    call = _widened(call)
    shape = forward_shape(call)
    shared = Arguments(call).for_tiled_kernel(shape.tile, owns_keys=False)
    shared["enable_fp_fusion"] = not call.params.batch_invariant
    max_logit = lse.new_full((lse.size(1),), -torch.inf) if call.params.return_max_logit else None
    order = schedule.forward_order(call, shape.tile.own)
    counter = (lse.new_zeros if order.is_dynamic else lse.new_empty)(1, dtype=torch.int32)
    sources = [
        descriptors.of_rows(call.q, call.queries, ROWS.value),
        *(descriptors.of_rows(x, call.keys, shape.tile.other) for x in (call.k, call.v)),
    ]
    results = view_of(out), lse, portable.readable(call.sinks), max_logit, descales_of(call)
    launch_persistent(forward_kernel, shape, sources, results, order, counter, shared)
    portable.clear_between_sequences(call.queries, call.keys, [out], lse)
    return Forward(out, lse, max_logit=max_logit, has_sinks=True)


def _has_same_bits(call: Call) -> bool:
    """Tell whether the forward kernel can repeat the portable batch-invariant one's arithmetic."""
    tile = invariant_tile_of(call)
    is_alike = tile.own == tile.other == ROWS.value and call.k.element_size() == 2
    return is_alike and features_of(call) <= INVARIANT_FEATURES


def _widened(call: Call) -> Call:
    """Leave only q and k in FP8, and those only if the tensor cores can take them so."""
    call = portable.widened(call)
    if call.q.element_size() == 1 and call.q.size(3) % _FP8_DEPTH:
        return call._replace(q=call.q.half(), k=call.k.half())
    return call


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    params = call.params
    if call.bias is None and not params.score_mod_requires_grad and _can_load(call, grad_out):
        if is_wide(call) and not params.has_score_mod:
            of_keys = gradients.of_wide_keys
            return portable.backward(call, saved, grad_out, grad_lse, key_gradients=of_keys)
        if not is_wide(call) and suits_five_products(params, saved.has_more_keys):
            return gradients.in_five_products(call, saved, grad_out, grad_lse)
    return portable.backward(call, saved, grad_out, grad_lse)


def _can_load(call: Call, *more: Tensor) -> bool:
    """TMA cannot leave out single keys, and those behind a key mask may hold NaN."""
    tensors = call.q, call.k, call.v, *more
    fits = call.page_table is None and max(call.q.size(3), call.v.size(3)) <= WIDEST_HEAD
    return fits and not is_key_mask(call.hidden) and all(map(descriptors.can_describe, tensors))


def suits_five_products(params: AttentionParams, has_more_keys: bool) -> bool:
    """Tell whether dQ may be summed in any order, from deltas that come from the output.

    The rounding of out . dout shows with few keys, and in the gradient of few sinks. It also covers
    all the keys that the output does, where sinks need this call's share of them.
    """
    needs_exact_deltas = _sees_few_keys(params) or (
        params.trains_sinks and (has_more_keys or not may_take_deltas_from_output(params))
    )
    return not (params.deterministic or needs_exact_deltas)


def _sees_few_keys(params: AttentionParams) -> bool:
    most = params.keys_per_query
    if not params.band.bottom_right:
        most = min(most, params.max_seqlen_q + params.band.reach(most)[1])
    return most <= FEW_KEYS.value
