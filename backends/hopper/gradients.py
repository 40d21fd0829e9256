"""The host's side of the two backward kernels, and of the fp32 sums that they add to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward, Gradients
from attn_dispatch.backends.hopper import descriptors, schedule
from attn_dispatch.backends.hopper.device.columns import dq_block_width, padded_width
from attn_dispatch.backends.hopper.kernels.backward import backward_kernel
from attn_dispatch.backends.hopper.kernels.rescale import rescaled
from attn_dispatch.backends.hopper.kernels.sums import CHUNK, prepare_kernel, read_out_kernel
from attn_dispatch.backends.hopper.kernels.wide import wide_kernel
from attn_dispatch.backends.hopper.launch import launch_persistent
from attn_dispatch.backends.hopper.tiles import backward_shape
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device.addressing import NO_VIEW, Seqlens, View, view_of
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
    queries = _tiles(shared, "q", call.q.size(2), tile.other)
    terms, dq_sums = (saved.lse.new_empty(queries.cells(n)) for n in (2, padded_width(dim_qk)))
    counter, keys = terms.new_empty(1, dtype=torch.int32), _KeyPass(call, shared)
    deltas = call.empty_lse().zero_() if call.params.trains_sinks else None
    dlse = None if grad_lse is None else grad_lse.contiguous()
    launch(
        prepare_kernel,
        (max(queries.count, keys.tiles.count * keys.is_summed),),
        *(view_of(saved.out), view_of(grad_out), saved.lse, dlse, deltas, terms, dq_sums),
        *(keys.sums, keys.sums.numel() // CHUNK.value, counter, shared["scoring"]),
        *(*queries, dim_qk, dim_v),
    )

    dtype = torch.float32 if saved.has_more_keys else None
    dq, dk, dv = empty_rows(call.q), *(empty_rows(x, dtype=dtype) for x in (call.k, call.v))
    own = (
        descriptors.of_terms(terms, tile.other),
        *(descriptors.of_sums(dq_sums, tile.other * dq_block_width(dim_qk, n)) for n in (0, 1)),
        dq_sums,
    )
    keys.launch(backward_kernel, grad_out, own, dk, dv, counter)
    keys.read_out(dq_sums, view_of(dq), queries, dk, dv)
    clear_between_sequences(call.queries, call.keys, [dq])
    clear_between_sequences(call.keys, call.queries, [dk, dv])
    return Gradients(dq, dk, dv, None, deltas)


def of_wide_keys(
    arguments: Arguments, grad_out: Tensor, terms: RowTerms, dk: Tensor, dv: Tensor
) -> None:
    """Fill dK and dV, in place of the portable kernel for them."""
    call = arguments.call
    keys = _KeyPass(call, arguments.for_tiled_kernel(backward_shape(call).tile, owns_keys=True))
    if keys.is_summed:
        keys.sums.zero_()
    keys.launch(wide_kernel, grad_out, (terms.words,), dk, dv, dk.new_zeros(1, dtype=torch.int32))
    if keys.is_summed:
        keys.read_out(None, NO_VIEW, keys.tiles._replace(count=0), dk, dv)


class _Tiles(NamedTuple):
    """The tiles of the queries or of the keys, as the small kernels take them."""

    seqlens: Seqlens
    rows: int
    longest: int
    sequences: int
    heads: int
    count: int  # type: ignore[assignment]
    block: int

    def cells(self, width: int) -> int:
        return self.count * self.block * width


def _tiles(shared: dict[str, Any], side: str, heads: int, block: int) -> _Tiles:
    seqlens, rows, longest = (shared[f"{x}_{side}"] for x in ("seqlens", "rows", "longest"))
    count = program_count(rows, shared["sequences"], heads, block, seqlens.starts is not None)
    return _Tiles(seqlens, rows, longest, shared["sequences"], heads, count, block)


class _KeyPass:
    """A kernel that owns keys. If it spreads a tile over programs, they add to fp32 sums."""

    def __init__(self, call: Call, shared: dict[str, Any]) -> None:
        self._call, self._shared, self._shape = call, shared, backward_shape(call)
        self.tiles = _tiles(shared, "kv", call.k.size(2), self._shape.tile.own)
        self._split = schedule.backward_split(call, self.tiles.block)
        self.is_summed = self._split != (call.q.size(2) // call.k.size(2), 1)
        of_dk, of_dv = (self.tiles.cells(padded_width(x.size(3))) for x in (call.k, call.v))
        # Sums that go unused still need an address, or the kernels would be compiled anew.
        self.sums = call.q.new_empty(of_dk + of_dv if self.is_summed else 1, dtype=torch.float32)
        self._sums_of_dv = self.sums[of_dk:] if self.is_summed else self.sums

    def launch(
        self,
        kernel: Any,
        grad_out: Tensor,
        own_arguments: tuple[Any, ...],
        dk: Tensor,
        dv: Tensor,
        counter: Tensor,
    ) -> None:
        """The counter and the sums must be 0."""
        call, tile = self._call, self._shape.tile
        sources = [
            descriptors.of_rows(call.q, call.queries, tile.other),
            *(descriptors.of_rows(x, call.keys, tile.own) for x in (call.k, call.v)),
            descriptors.of_rows(grad_out, call.queries, tile.other),
        ]
        own_arguments += view_of(dk), view_of(dv), self.sums, self._sums_of_dv, *self._split
        order = schedule.backward_order(call, tile.own, self._split)
        launch_persistent(kernel, self._shape, sources, own_arguments, order, counter, self._shared)

    def read_out(
        self, dq_sums: Tensor | None, dq: View, queries: _Tiles, dk: Tensor, dv: Tensor
    ) -> None:
        """Store each gradient that has sums."""
        launch(
            read_out_kernel,
            (queries.count + 2 * self.tiles.count * self.is_summed,),
            *(dq_sums, dq, self._call.scale, *queries),
            *(self.sums, self._sums_of_dv, view_of(dk), view_of(dv), *self.tiles),
            *(dk.size(3), dv.size(3)),
        )
