"""The results of a step's splits: whole ones are stored, and a second kernel merges the others."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton import tiles
from attn_dispatch.backends.triton.device.addressing import (
    Seqlens,
    View,
    find_sequence,
    tile_width,
)
from attn_dispatch.backends.triton.device.groups import (
    GroupTile,
    store_lse,
    store_output,
)
from attn_dispatch.backends.triton.device.masking import find_band
from attn_dispatch.backends.triton.device.ptx import await_earlier_kernels, let_next_kernel_start
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.softmax import add_sink, finalize, finite
from attn_dispatch.backends.triton.device.splits import (
    Share,
    Split,
    share_of_unit,
)
from attn_dispatch.backends.triton.device.tensors import arange
from attn_dispatch.backends.triton.kernels.clear import NO_BAND, clear_rows
from attn_dispatch.backends.triton.kernels.splits import MOST_SHARES, SplitSchedule
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.call import Call, Sequences

_CUT_WORDS = tl.constexpr(4)
_ELEMENTS = 8192
"""A program of the merge reads this many values at once, or half where there are many programs."""
_PROGRAMS_PER_TILE = 16
_MANY_SPLITS = 4


class Parts(NamedTuple):
    """The results of splits that are not whole. See `_slot_of`."""

    out: Any
    """The outputs are fp32 [slots, part rows, d_v]."""
    lse: Any
    """Each LSE and its rounding error are fp32 [slots, part rows, 2]."""
    cuts: Any
    """It is int32 [programs, 4], on the tile that each program begins and does not end.

    The words are the last share that has a split of it or 0, its sequence, KV head and first row.
    """


def empty_parts(call: Call, schedule: SplitSchedule) -> Parts:
    programs = schedule.shares * schedule.lanes
    rows = 2 * programs * schedule.part_rows
    return Parts(
        call.q.new_empty(rows * call.v.size(3), dtype=torch.float32),
        call.q.new_empty(2 * rows, dtype=torch.float32),
        call.q.new_empty(_CUT_WORDS.value * programs, dtype=torch.int32),
    )


@triton.jit
def _slot_of(program: tl.tensor, begins_it: tl.tensor) -> tl.tensor:
    """A program continues one tile at most, and leaves one unfinished at most."""
    return 2 * program + begins_it.to(tl.int32)


@triton.jit
def note_no_cut(parts: Parts, shares: tl.tensor) -> None:
    if shares > 0:
        tl.store(parts.cuts + _CUT_WORDS * tl.program_id(0), 0)


@triton.jit
def note_cut(parts: Parts, share: Share, split: Split) -> None:
    if split.begins_it & ~split.is_whole:
        words = parts.cuts + _CUT_WORDS * tl.program_id(0)
        tl.store(words, share_of_unit(share, split.last_unit))
        tl.store(words + 1, split.tile.queries.number.to(tl.int32))
        tl.store(words + 2, split.tile.head_kv)
        tl.store(words + 3, split.tile.first)


@triton.jit
def finalize_split(
    split: Split, row_max: tl.tensor, row_sum: tl.tensor, live: tl.tensor, head: tl.tensor,
    sinks: tl.tensor, scoring: Scoring,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the LSE, its rounding error, and the factor that normalizes the output."""
    row_max, lse, final_scale = finalize(row_max, row_sum, live, scoring)
    remainder = (finite(row_max) - finite(lse)) - tl.log(final_scale)
    if sinks is not None:
        sink = tl.where(split.begins_it, tl.load(sinks + head).to(tl.float32), float("-inf"))
        with_sink, final_scale = add_sink(sink, lse, final_scale)
        lse, remainder = with_sink, tl.where(with_sink == lse, remainder, 0.0)
    return lse, remainder, final_scale


@triton.jit
def _part_rows(
    split: Split, part_rows: tl.tensor, FIRST: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Locate some of a tile's rows among the parts, and tell which of them the merge reads."""
    rows = FIRST + arange(0, ROWS)
    count = tl.minimum(split.tile.queries.writable * GROUP - split.tile.first, part_rows)
    return _slot_of(tl.program_id(0), split.begins_it) * part_rows + rows, rows < count


@triton.jit
def store_part(
    parts: Parts, part_rows: tl.tensor, split: Split, values: tl.tensor,
    GROUP: tl.constexpr, FIRST: tl.constexpr, START: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Store a block of the output, from the tile's row `FIRST` and column `START` on."""
    at, inside = _part_rows(split, part_rows, FIRST, values.shape[0], GROUP)
    columns = START + arange(0, values.shape[1])[None, :]
    inside = inside[:, None] & (columns < DIM)
    tl.store(parts.out + (at[:, None] * DIM + columns), values, mask=inside)


@triton.jit
def store_part_lse(
    parts: Parts, part_rows: tl.tensor, split: Split, lse: tl.tensor, remainder: tl.tensor,
    GROUP: tl.constexpr, FIRST: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _part_rows(split, part_rows, FIRST, lse.shape[0], GROUP)
    tl.store(parts.lse + 2 * at, lse, mask=inside)
    tl.store(parts.lse + 2 * at + 1, remainder, mask=inside)


def merge(
    call: Call, schedule: SplitSchedule, tile: tiles.Tile, parts: Parts, out: View, lse: Tensor
) -> None:
    """Merge split-KV results, and clear the rows that no tile covers.

    With no splits, only compile the kernel, so that no later step does.
    """
    heads, dim, overlaps = call.q.size(2), call.v.size(3), tiles.overlap_options(call)
    rows = tile.own // _PROGRAMS_PER_TILE
    items = call.params.batch_size * schedule.items
    by_row = rows > 1 and schedule.shares > _MANY_SPLITS * items
    blocks = -(-schedule.part_rows // (1 if by_row else rows))
    seqlens_q = Seqlens(call.starts_q, call.used_q)
    launch(
        _merge_kernel,
        (blocks, schedule.lanes, items if by_row else schedule.shares),
        *(parts, out, lse, seqlens_q, call.q.size(1), call.params.batch_size, heads),
        *(schedule.shares, schedule.part_rows, int(by_row)),
        GROUP=heads // call.k.size(2),
        DIM=dim,
        ROWS=rows,
        AT_ONCE=_ELEMENTS // min(rows, 2) // tile_width(max(dim, 128)),
        **overlaps,
    )
    keys = Sequences(None, None, 1)  # Rows without keys have tiles, and so count as live.
    if call.starts_q is not None:
        clear_rows(call.queries, keys, NO_BAND, [out.data], lse, overlaps["OVERLAPS"])
    elif call.used_q is not None and call.q.size(1) * heads > tile.own * call.k.size(2):
        clear_rows(call.queries, keys, NO_BAND, [out.data], lse)


@triton.jit(do_not_specialize=("rows_q", "sequences", "heads", "shares", "part_rows", "by_row"))
def _merge_kernel(
    parts: Parts, out_view: View, lse: tl.tensor, seqlens_q: Seqlens,
    rows_q: int, sequences: int, heads: int, shares: int, part_rows: int, by_row: int,
    GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge some rows of the tile that one share begins.

    Where few tiles have many splits each, programs take single rows and go by the tiles' order.
    """
    if OVERLAPS:
        let_next_kernel_start()
        await_earlier_kernels()
    if ROWS == 1 or by_row == 0:
        _merge_rows(
            parts, part_rows, tl.program_id(2), out_view, lse, seqlens_q, rows_q, sequences, heads,
            GROUP, DIM, ROWS, AT_ONCE // ROWS,
        )  # fmt: skip
    else:
        every = tl.arange(0, MOST_SHARES)
        ends = tl.load(_cut_of(parts, every), mask=every < shares, other=0)
        share = tl.sum((tl.cumsum((ends > 0).to(tl.int32)) <= tl.program_id(2)).to(tl.int32))
        if share < shares:
            _merge_rows(
                parts, part_rows, share, out_view, lse, seqlens_q, rows_q, sequences, heads,
                GROUP, DIM, 1, AT_ONCE,
            )  # fmt: skip


@triton.jit
def _cut_of(parts: Parts, share: tl.tensor) -> tl.tensor:
    return parts.cuts + _CUT_WORDS * (share * tl.num_programs(1) + tl.program_id(1))


@triton.jit
def _merge_rows(
    parts: Parts, part_rows: tl.tensor, first: tl.tensor, out_view: View, lse: tl.tensor,
    seqlens_q: Seqlens, rows_q: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    words, row = _cut_of(parts, first), tl.program_id(0) * ROWS
    last, index = tl.load(words), tl.load(words + 1)
    head_kv, first_row = tl.load(words + 2), tl.load(words + 3) + row
    if last > 0:
        queries = find_sequence(seqlens_q, index, sequences, rows_q, rows_q)
        count = tl.minimum(queries.writable * GROUP - first_row, part_rows - row)
        if count > 0:
            out, row_lse = _sum_parts(parts, part_rows, first, last, row, count, DIM, ROWS, AT_ONCE)
            tile = GroupTile(queries, queries, find_band(0, 0, 0, 0, 0), head_kv, first_row)
            store_output(out_view, tile, out, GROUP, 0, DIM)
            store_lse(lse, tile, heads, row_lse, GROUP)


@triton.jit
def _sum_parts(
    parts: Parts, part_rows: tl.tensor, first: tl.tensor, last: tl.tensor, row: tl.tensor,
    count: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the output and the LSE of `count` rows, from the shares from `first` to `last`."""
    rows, columns = tl.arange(0, ROWS), tl.arange(0, tile_width(DIM))
    row_max, row_sum = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, tile_width(DIM)], tl.float32)
    for some in range(first, last + 1, AT_ONCE):
        shares = some + tl.arange(0, AT_ONCE)[None, :]
        slots = _slot_of(shares * tl.num_programs(1) + tl.program_id(1), shares == first)
        at, inside = (
            slots * part_rows + row + rows[:, None],
            (shares <= last) & (rows < count)[:, None],
        )
        pointers = parts.out + (at[:, :, None] * DIM + columns[None, None, :])
        outs = tl.load(pointers, inside[:, :, None] & (columns < DIM)[None, None, :], other=0.0)
        lses = tl.load(parts.lse + 2 * at, mask=inside, other=float("-inf"))
        remainders = tl.load(parts.lse + 2 * at + 1, mask=inside, other=0.0)
        new_max = tl.maximum(row_max, tl.max(lses, 1))
        weights = tl.exp(lses - finite(new_max)[:, None] + remainders)
        row_scale = tl.exp(row_max - finite(new_max))
        out = out * row_scale[:, None] + tl.sum(outs * weights[:, :, None], 1)
        row_max, row_sum = new_max, row_sum * row_scale + tl.sum(weights, 1)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return out / row_sum[:, None], row_max + tl.log(row_sum)
