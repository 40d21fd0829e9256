"""The host's side of the two backward kernels, and of the fp32 sums that they add to."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward, Gradients
from attn_dispatch.backends.hopper import descriptors, schedule
from attn_dispatch.backends.hopper.device.columns import dq_block_width, padded_width
from attn_dispatch.backends.hopper.kernels.backward import backward_kernel
from attn_dispatch.backends.hopper.kernels.rescale import rescaled
from attn_dispatch.backends.hopper.kernels.sums import prepare_kernel, read_out_kernel
from attn_dispatch.backends.hopper.kernels.wide import wide_kernel
from attn_dispatch.backends.hopper.launch import launch_persistent
from attn_dispatch.backends.hopper.tiles import backward_shape
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device.addressing import view_of
from attn_dispatch.backends.triton.device.row_terms import RowTerms
from attn_dispatch.backends.triton.device.schedule import program_count
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.passes import clear_between_sequences
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows


def in_five_products(
    call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    tile, dim_qk, dim_v = backward_shape(call).tile, call.q.size(3), call.v.size(3)
    arguments = Arguments(call)
    shared = arguments.for_tiled_kernel(tile, owns_keys=True)
    if call.params.has_score_mod:
        grad_out, grad_lse = rescaled(arguments, saved.lse, grad_out, grad_lse)
    queries = _Tiles(shared, "q", call.q.size(2), tile.other)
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
    own = (
        descriptors.of_terms(terms, tile.other),
        *(descriptors.of_sums(dq_sums, tile.other * dq_block_width(dim_qk, n)) for n in (0, 1)),
    )
    _launch_for_keys(backward_kernel, call, grad_out, own, (dk, dv), counter, shared)

    dq = empty_rows(call.q)
    queries.read_out(dq_sums, dq, call.scale)
    clear_between_sequences(call.queries, call.keys, [dq])
    clear_between_sequences(call.keys, call.queries, [dk, dv])
    return Gradients(dq, dk, dv, None, deltas)


def of_wide_keys(
    arguments: Arguments, grad_out: Tensor, terms: RowTerms, dk: Tensor, dv: Tensor
) -> None:
    """Fill dK and dV, in place of the portable kernel for them."""
    call = arguments.call
    shared = arguments.for_tiled_kernel(backward_shape(call).tile, owns_keys=True)
    counter = dk.new_zeros(1, dtype=torch.int32)
    _launch_for_keys(wide_kernel, call, grad_out, (terms.words,), (dk, dv), counter, shared)


def _launch_for_keys(
    kernel: Any,
    call: Call,
    grad_out: Tensor,
    own_arguments: tuple[Any, ...],
    gradients: tuple[Tensor, Tensor],
    counter: Tensor,
    shared: dict[str, Any],
) -> None:
    """Launch a kernel that owns keys, with its counter at 0, and finish dK and dV."""
    shape = backward_shape(call)
    tile, keys = shape.tile, _Tiles(shared, "kv", call.k.size(2), shape.tile.own)
    split = schedule.backward_split(call, tile.own)
    is_summed = split != (call.q.size(2) // call.k.size(2), 1)
    # Sums that go unused still need an address, or the kernel would be compiled anew.
    sums = keys.new_sums(*gradients) if is_summed else (counter.view(torch.float32),) * 2
    sources = [
        descriptors.of_rows(call.q, call.queries, tile.other),
        *(descriptors.of_rows(x, call.keys, tile.own) for x in (call.k, call.v)),
        descriptors.of_rows(grad_out, call.queries, tile.other),
    ]
    own_arguments += *map(view_of, gradients), *sums, *split
    order = schedule.backward_order(call, tile.own, split)
    launch_persistent(kernel, shape, sources, own_arguments, order, counter, shared)
    if is_summed:
        for of_gradient, gradient in zip(sums, gradients, strict=True):
            keys.read_out(of_gradient, gradient, 1.0)


class _Tiles:
    """The tiles of the queries or of the keys, as the small kernels walk over them."""

    def __init__(self, shared: dict[str, Any], side: str, heads: int, block: int) -> None:
        seqlens, rows, longest = (shared[f"{x}_{side}"] for x in ("seqlens", "rows", "longest"))
        sequences, self._block = shared["sequences"], block
        self.arguments = seqlens, rows, longest, sequences, heads
        self.count = program_count(rows, sequences, heads, block, seqlens.starts is not None)
        self.rows = self.count * block

    def new_sums(self, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
        """Allocate the sums of dK and dV together, so that one launch zeroes both."""
        middle = self.rows * padded_width(dk.size(3))
        both = dk.new_zeros(middle + self.rows * padded_width(dv.size(3)), dtype=torch.float32)
        return both[:middle], both[middle:]

    def read_out(self, sums: Tensor, gradient: Tensor, factor: float) -> None:
        sizes = *self.arguments, gradient.size(3), self._block
        launch(read_out_kernel, (self.count,), sums, view_of(gradient), factor, *sizes)
