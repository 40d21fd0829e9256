"""The host's side of each pass: it allocates the results and launches the kernels."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward, Gradients, may_take_deltas_from_output
from attn_dispatch.backends.hopper import descriptors
from attn_dispatch.backends.hopper.device.columns import padded_width
from attn_dispatch.backends.hopper.kernels.backward import backward_kernel
from attn_dispatch.backends.hopper.kernels.forward import forward_kernel
from attn_dispatch.backends.hopper.kernels.sums import prepare_kernel, read_out_kernel
from attn_dispatch.backends.hopper.schedule import backward_order, forward_order
from attn_dispatch.backends.hopper.tiles import TRY, backward_shape, dq_block, forward_shape
from attn_dispatch.backends.triton import passes as portable
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device.addressing import view_of
from attn_dispatch.backends.triton.device.schedule import program_count
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import Tile, cores
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows

_WIDEST_BACKWARD = 128


def forward(call: Call) -> Forward:
    if not all(map(descriptors.can_describe, (call.q, call.k, call.v))):
        return portable.forward(call)
    arguments = Arguments(call, finds_padding=False)
    call, (tile, roles) = arguments.call, forward_shape(arguments.call)
    out, lse = empty_rows(call.q, call.v.size(3)), call.empty_lse()
    max_logit = lse.new_full((lse.size(1),), -torch.inf) if call.params.return_max_logit else None
    count, per_bundle, is_dynamic = forward_order(call, tile.own)
    # A fixed deal reads no counter, so it spares the launch that would zero one.
    counter = (lse.new_zeros if is_dynamic else lse.new_empty)(1, dtype=torch.int32)
    sources = [
        descriptors.of_rows(call.q, call.queries, 64),
        *(descriptors.of_rows(x, call.keys, tile.other) for x in (call.k, call.v)),
    ]
    launch(
        forward_kernel,
        (min(count, cores(lse.device) * TRY.get("forward", {}).get("per_core", 1)),),
        *(source.descriptor for source in sources),
        *(source.step for source in sources),
        *(view_of(out), lse, portable.readable(call.sinks), max_logit),
        *(count, per_bundle, counter, int(is_dynamic), roles),
        **_shared_parameters(arguments, tile, owns_keys=False),
    )
    portable.clear_between_sequences(call.queries, call.keys, [out], lse)
    return Forward(out, lse, max_logit=max_logit, has_sinks=True)


def has_backward_kernel(call: Call) -> bool:
    """Tell whether the five-product kernel serves a call. The portable kernels take the others."""
    params = call.params
    is_wide = max(call.q.size(3), call.v.size(3)) > _WIDEST_BACKWARD
    needs_exact_deltas = params.trains_sinks and not may_take_deltas_from_output(params)
    return not (params.deterministic or call.bias is not None or is_wide or needs_exact_deltas)


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    tensors = call.q, call.k, call.v, grad_out
    if not (has_backward_kernel(call) and all(map(descriptors.can_describe, tensors))):
        return portable.backward(call, saved, grad_out, grad_lse)
    arguments = Arguments(call, finds_padding=False)
    call, (tile, roles) = arguments.call, backward_shape(arguments.call)
    shared = _shared_parameters(arguments, tile, owns_keys=True)
    queries = _Side(shared, "q", call.q.size(2), tile.other)
    keys = _Side(shared, "kv", call.k.size(2), tile.own)
    dim_qk, dim_v = call.q.size(3), call.v.size(3)

    terms, dq_sums = (saved.lse.new_empty(queries.slots * n) for n in (2, padded_width(dim_qk)))
    counter = terms.new_empty(1, dtype=torch.int32)
    deltas = call.empty_lse().zero_() if call.params.trains_sinks else None
    launch(
        prepare_kernel,
        (queries.tiles,),
        *(view_of(saved.out), view_of(grad_out), saved.lse),
        *(None if grad_lse is None else grad_lse.contiguous(), deltas, terms, dq_sums, counter),
        *(shared["scoring"], *queries.arguments, dim_qk, dim_v, tile.other),
    )

    dtype = torch.float32 if saved.has_more_keys else None
    dq, dk, dv = (
        empty_rows(call.q),
        empty_rows(call.k, dtype=dtype),
        empty_rows(call.v, dtype=dtype),
    )
    heads_per_tile, count, per_bundle = backward_order(call, tile.own)
    is_split = heads_per_tile < call.q.size(2) // call.k.size(2)
    key_sums = [
        terms.new_zeros(keys.slots * padded_width(x)) if is_split else terms
        for x in (dim_qk, dim_v)
    ]
    sources = [
        descriptors.of_rows(call.q, call.queries, tile.other),
        *(descriptors.of_rows(x, call.keys, tile.own) for x in (call.k, call.v)),
        descriptors.of_rows(grad_out, call.queries, tile.other),
    ]
    launch(
        backward_kernel,
        (min(count, cores(terms.device)),),
        *(source.descriptor for source in sources),
        descriptors.of_terms(terms, tile.other),
        *(descriptors.of_sums(dq_sums, 64 * dq_block(dim_qk, tile.other, n)[2]) for n in (0, 1)),
        *(source.step for source in sources),
        *(view_of(dk), view_of(dv), dq_sums, *key_sums, heads_per_tile),
        *(count, per_bundle, counter, 1, roles),
        **shared,
    )

    queries.read_out(dq_sums, dq, call.scale)
    if is_split:
        for sums, gradient in zip(key_sums, (dk, dv), strict=True):
            keys.read_out(sums, gradient, 1.0)
    portable.clear_between_sequences(call.queries, call.keys, [dq])
    portable.clear_between_sequences(call.keys, call.queries, [dk, dv])
    return Gradients(dq, dk, dv, None, deltas)


class _Side:
    """The tiles of the queries or of the keys, as the small kernels walk over them."""

    def __init__(self, shared: dict[str, Any], side: str, heads: int, block: int) -> None:
        seqlens, rows, longest = (
            shared[f"{name}_{side}"] for name in ("seqlens", "rows", "longest")
        )
        self.arguments = seqlens, rows, longest, shared["sequences"], heads
        self.tiles = program_count(
            rows, shared["sequences"], heads, block, seqlens.starts is not None
        )
        self.slots, self._block = self.tiles * block, block

    def read_out(self, sums: Tensor, gradient: Tensor, factor: float) -> None:
        sizes = *self.arguments, gradient.size(3), self._block
        launch(read_out_kernel, (self.tiles,), sums, view_of(gradient), factor, *sizes)


def _shared_parameters(arguments: Arguments, tile: Tile, owns_keys: bool) -> dict[str, Any]:
    return arguments.for_kernel(tile, owns_keys) | {
        "summary": arguments.summary(tile, owns_keys),
        "horizons": arguments.horizons,
        "hidden": arguments.mask_in_bits(owns_keys),
    }
