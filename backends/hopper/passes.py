"""The host's side of each pass: it allocates the results and launches the kernels."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward, Gradients, may_take_deltas_from_output
from attn_dispatch.backends.hopper import descriptors, schedule
from attn_dispatch.backends.hopper.device.columns import dq_block_width, padded_width
from attn_dispatch.backends.hopper.device.matrices import ROWS
from attn_dispatch.backends.hopper.kernels.backward import backward_kernel
from attn_dispatch.backends.hopper.kernels.forward import forward_kernel
from attn_dispatch.backends.hopper.kernels.sums import prepare_kernel, read_out_kernel
from attn_dispatch.backends.hopper.tiles import Shape, backward_shape, forward_shape
from attn_dispatch.backends.triton import passes as portable
from attn_dispatch.backends.triton.arguments import Arguments, is_key_mask
from attn_dispatch.backends.triton.device.addressing import view_of
from attn_dispatch.backends.triton.device.schedule import program_count
from attn_dispatch.backends.triton.kernels.backward import FEW_KEYS
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import cores
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.params import AttentionParams

_WIDEST_BACKWARD = 128


def forward(call: Call) -> Forward:
    if not _can_load(call):
        return portable.forward(call)
    shape = forward_shape(call)
    shared = _shared_parameters(call, shape, owns_keys=False)
    out, lse = empty_rows(call.q, call.v.size(3)), call.empty_lse()
    max_logit = lse.new_full((lse.size(1),), -torch.inf) if call.params.return_max_logit else None
    order = schedule.forward_order(call, shape.tile.own)
    counter = (lse.new_zeros if order.is_dynamic else lse.new_empty)(1, dtype=torch.int32)
    sources = [
        descriptors.of_rows(call.q, call.queries, ROWS.value),
        *(descriptors.of_rows(x, call.keys, shape.tile.other) for x in (call.k, call.v)),
    ]
    results = view_of(out), lse, portable.readable(call.sinks), max_logit
    _launch(forward_kernel, shape, sources, results, order, counter, shared)
    portable.clear_between_sequences(call.queries, call.keys, [out], lse)
    return Forward(out, lse, max_logit=max_logit, has_sinks=True)


def _can_load(call: Call, *more: Tensor) -> bool:
    """TMA cannot leave out single keys, and those behind a key mask may hold NaN."""
    tensors = call.q, call.k, call.v, *more
    return not is_key_mask(call.hidden) and all(map(descriptors.can_describe, tensors))


def has_backward_kernel(call: Call) -> bool:
    """Tell whether the five-product kernel serves a call. The portable kernels take the others.

    They sum in a fixed order. They also walk over each query's keys first, which gives the norms
    that a bias needs, and exact deltas where the rounding of out . dout would show.
    """
    params = call.params
    is_wide = max(call.q.size(3), call.v.size(3)) > _WIDEST_BACKWARD
    needs_exact_deltas = _sees_few_keys(params) or (
        params.trains_sinks and not may_take_deltas_from_output(params)
    )
    return not (params.deterministic or call.bias is not None or needs_exact_deltas or is_wide)


def _sees_few_keys(params: AttentionParams) -> bool:
    most = params.keys_per_query
    if not params.band.bottom_right:
        most = min(most, params.max_seqlen_q + params.band.reach(most)[1])
    return most <= FEW_KEYS.value


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    # out . dout covers all the keys that the output does, and not this call's share of them.
    needs_share = saved.has_more_keys and call.params.trains_sinks
    if needs_share or not (has_backward_kernel(call) and _can_load(call, grad_out)):
        return portable.backward(call, saved, grad_out, grad_lse)
    shape, dim_qk, dim_v = backward_shape(call), call.q.size(3), call.v.size(3)
    tile, shared = shape.tile, _shared_parameters(call, shape, owns_keys=True)
    queries = _Tiles(shared, "q", call.q.size(2), tile.other)
    keys = _Tiles(shared, "kv", call.k.size(2), tile.own)

    terms, dq_sums = (saved.lse.new_empty(queries.rows * n) for n in (2, padded_width(dim_qk)))
    counter = terms.new_empty(1, dtype=torch.int32)
    deltas = call.empty_lse().zero_() if call.params.trains_sinks else None
    dlse = None if grad_lse is None else grad_lse.contiguous()
    launch(
        prepare_kernel,
        (queries.count,),
        *(view_of(saved.out), view_of(grad_out), saved.lse, dlse, deltas, terms, dq_sums, counter),
        *(shared["scoring"], *queries.arguments, dim_qk, dim_v, tile.other),
    )

    dtype = torch.float32 if saved.has_more_keys else None
    dk, dv = (empty_rows(x, dtype=dtype) for x in (call.k, call.v))
    heads = schedule.heads_per_tile(call, tile.own)
    is_split = heads < call.q.size(2) // call.k.size(2)
    # Sums that go unused still need an address, or the kernel would be compiled anew.
    key_sums = keys.new_sums(terms, dim_qk, dim_v) if is_split else (terms, terms)
    sources = [
        descriptors.of_rows(call.q, call.queries, tile.other),
        *(descriptors.of_rows(x, call.keys, tile.own) for x in (call.k, call.v)),
        descriptors.of_rows(grad_out, call.queries, tile.other),
    ]
    own = (
        descriptors.of_terms(terms, tile.other),
        *(descriptors.of_sums(dq_sums, tile.other * dq_block_width(dim_qk, n)) for n in (0, 1)),
        *(view_of(dk), view_of(dv), *key_sums, heads),
    )
    order = schedule.backward_order(call, tile.own, heads)
    _launch(backward_kernel, shape, sources, own, order, counter, shared)

    dq = empty_rows(call.q)
    queries.read_out(dq_sums, dq, call.scale)
    if is_split:
        for sums, gradient in zip(key_sums, (dk, dv), strict=True):
            keys.read_out(sums, gradient, 1.0)
    portable.clear_between_sequences(call.queries, call.keys, [dq])
    portable.clear_between_sequences(call.keys, call.queries, [dk, dv])
    return Gradients(dq, dk, dv, None, deltas)


class _Tiles:
    """The tiles of the queries or of the keys, as the small kernels walk over them."""

    def __init__(self, shared: dict[str, Any], side: str, heads: int, block: int) -> None:
        seqlens, rows, longest = (shared[f"{x}_{side}"] for x in ("seqlens", "rows", "longest"))
        sequences, self._block = shared["sequences"], block
        self.arguments = seqlens, rows, longest, sequences, heads
        self.count = program_count(rows, sequences, heads, block, seqlens.starts is not None)
        self.rows = self.count * block

    def new_sums(self, like: Tensor, dim_qk: int, dim_v: int) -> tuple[Tensor, Tensor]:
        """Allocate the sums of dK and dV together, so that one launch zeroes both."""
        middle = self.rows * padded_width(dim_qk)
        both = like.new_zeros(middle + self.rows * padded_width(dim_v))
        return both[:middle], both[middle:]

    def read_out(self, sums: Tensor, gradient: Tensor, factor: float) -> None:
        sizes = *self.arguments, gradient.size(3), self._block
        launch(read_out_kernel, (self.count,), sums, view_of(gradient), factor, *sizes)


def _shared_parameters(call: Call, shape: Shape, owns_keys: bool) -> dict[str, Any]:
    return Arguments(call).for_tiled_kernel(shape.tile, owns_keys) | {"roles": shape.roles}


def _launch(
    kernel: Any,
    shape: Shape,
    sources: list[descriptors.Rows],
    own_arguments: tuple[Any, ...],
    order: schedule.Order,
    counter: Tensor,
    shared: dict[str, Any],
) -> None:
    launch(
        kernel,
        (min(order.count, shape.programs_per_core * cores(counter.device)),),
        *(source.descriptor for source in sources),
        *(source.step for source in sources),
        *own_arguments,
        *(order.count, order.per_bundle, counter, int(order.is_dynamic)),
        **shared,
    )
