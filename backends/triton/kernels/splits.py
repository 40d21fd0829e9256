"""Sharing a decode step's work evenly among the programs that fill the GPU, and merging results.

An item is one tile of one sequence's queries. It takes a unit of work to start, and one for each
step over its keys. The units of all items lie end to end, and each program takes an equal share. So
it may finish an item that others began, do some whole, and begin one more.

The lengths live on the device, where every program works out its share. The launch depends only on
bounds, so a CUDA graph stays balanced as the lengths change.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from attn_dispatch.backends.triton.device.addressing import (
    Seqlens,
    View,
    find_sequence,
    row_offsets,
    statistics_offset,
    tile_width,
    token_and_head,
)
from attn_dispatch.backends.triton.device.softmax import finite
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import Tile, architecture
from attn_dispatch.core.call import Call

MAX_ITEMS = tl.constexpr(1024)
"""More items than this fill any GPU without being split."""
# A smaller share would not pay for writing its result and reading it back.
_MIN_KEYS, _MIN_KEYS_PER_ROW = 256, 8
_FEW_KEYS = 2048
"""Among sequences this short, none can keep the others waiting for long."""
_FULL_WAVES = 0.85
_MERGE_ROWS = 1024


class SplitSchedule(NamedTuple):
    tiles: int
    """The number of query tiles of each sequence."""
    shares: int
    """The number of shares of each KV head. With 0, each item has a program of its own."""
    smallest_share: int
    part_rows: int


class Parts(NamedTuple):
    """The results of items that are cut. See `slot_of`."""

    out: Any
    """The outputs are fp32 [slots, KV heads, part rows, d_v]."""
    lse: Any
    """Each LSE and its rounding error are fp32 [slots, KV heads, part rows, 2]."""
    cuts: Any
    """It is int32 [shares, 2]: the item that each share begins, and the share that ends it."""


def schedule_for(call: Call, tile: Tile, programs: int) -> SplitSchedule:
    params, tokens = call.params, call.queries.max_length
    rows = tokens * params.num_heads // params.num_gqa_groups
    tiles, shares = -(-rows // tile.own), programs // params.num_gqa_groups
    items, keys = params.batch_size * tiles, params.keys_per_query
    fewest_keys = max(_MIN_KEYS, _MIN_KEYS_PER_ROW * tile.own)
    if shares < 2 or keys < 2 * fewest_keys or items > MAX_ITEMS.value:
        shares = 0
    elif keys <= _FEW_KEYS or not params.is_ragged:
        shares *= items < _FULL_WAVES * shares * -(-items // shares)
    return SplitSchedule(tiles, shares, -(-fewest_keys // tile.other), min(rows, tile.own))


def empty_parts(call: Call, schedule: SplitSchedule) -> Parts:
    slots = schedule.shares + min(schedule.shares, call.params.batch_size * schedule.tiles)
    rows = slots * call.k.size(2) * schedule.part_rows
    return Parts(
        call.q.new_empty(rows * call.v.size(3), dtype=torch.float32),
        call.q.new_empty(2 * rows, dtype=torch.float32),
        call.q.new_empty(2 * schedule.shares, dtype=torch.int32),
    )


@triton.jit
def find_share(
    share: tl.tensor, units: tl.tensor, shares: tl.tensor, smallest: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a share's range of items, where the first starts relative to it, and its size."""
    size = tl.maximum(tl.cdiv(tl.sum(units), shares), smallest)
    ends = tl.cumsum(units) - share * size
    done, reached = (units > 0) & (ends <= 0), (units > 0) & (ends - units < size)
    start = tl.sum(tl.where(done, units, 0)) - share * size
    return tl.sum(done.to(tl.int32)), tl.sum(reached.to(tl.int32)), start, size


@triton.jit
def slot_of(
    share: tl.tensor, item: tl.tensor, begins_it: tl.tensor, shares: tl.tensor, items: tl.tensor
) -> tl.tensor:
    """Return the slot for a partial result.

    A share continues one item at most. Beginnings are counted by item or by share, whichever there
    are fewer of.
    """
    return tl.where(begins_it, shares + tl.where(items < shares, item, share), share)


@triton.jit
def store_part(
    parts: Parts,
    lane: tl.tensor,
    part_rows: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    remainder: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Store a partial result for the merge. `lane` counts slots times KV heads."""
    rows, columns = tl.arange(0, out.shape[0]), tl.arange(0, out.shape[1])[None, :]
    at, inside = lane * part_rows + rows, rows < part_rows
    tl.store(parts.out + at[:, None] * DIM + columns, out, mask=inside[:, None] & (columns < DIM))
    tl.store(parts.lse + 2 * at, lse, mask=inside)
    tl.store(parts.lse + 2 * at + 1, remainder, mask=inside)


def overlaps_launches(call: Call) -> bool:
    """Tell whether the merge can be launched while the decode kernel still runs."""
    return architecture(call.q.device) >= 90


def merge(
    call: Call, schedule: SplitSchedule, tile: Tile, parts: Parts, out: View, lse: Tensor
) -> None:
    """Merge split-KV results.

    With no splits, only compile the kernel, so that no later step does.
    """
    heads, heads_kv, overlaps = call.q.size(2), call.k.size(2), overlaps_launches(call)
    seqlens_q = Seqlens(call.starts_q, call.used_q)
    launch(
        _merge_kernel,
        (schedule.part_rows, heads_kv, schedule.shares),
        *(parts, out, lse, seqlens_q, call.q.size(1), call.queries.max_length),
        sequences=call.params.batch_size,
        GROUP=heads // heads_kv,
        DIM=call.v.size(3),
        OWN=tile.own,
        AT_ONCE=_MERGE_ROWS // tile.own,
        OVERLAPS=overlaps,
        num_warps=max(64 // tile.own, 1),
        launch_pdl=overlaps,
    )


@triton.jit(do_not_specialize=("rows_q", "tokens", "sequences"))
def _merge_kernel(
    parts: Parts, out_view: View, lse: tl.tensor, seqlens_q: Seqlens,
    rows_q: int, tokens: int, sequences: int,
    GROUP: tl.constexpr, DIM: tl.constexpr, OWN: tl.constexpr, AT_ONCE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge one row of the item that one share begins."""
    row, head_kv, first = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if OVERLAPS:
        gdc_wait()
    item, last = tl.load(parts.cuts + 2 * first), tl.load(parts.cuts + 2 * first + 1)
    if last == first:
        return

    columns, tiles = tl.arange(0, tile_width(DIM)), tl.cdiv(tokens * GROUP, OWN)
    row_max, row_sum = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    out = tl.zeros([tile_width(DIM)], tl.float32)
    for some in range(first, last + 1, AT_ONCE):
        shares = some + tl.arange(0, AT_ONCE)
        slots = slot_of(shares, item, shares == first, tl.num_programs(2), sequences * tiles)
        at = (slots * tl.num_programs(1) + head_kv) * tl.num_programs(0) + row
        inside = (shares <= last)[:, None] & (columns < DIM)[None, :]
        outs = tl.load(parts.out + at[:, None] * DIM + columns[None, :], mask=inside, other=0.0)
        lses = tl.load(parts.lse + 2 * at, mask=shares <= last, other=float("-inf"))
        remainders = tl.load(parts.lse + 2 * at + 1, mask=shares <= last, other=0.0)
        new_max = tl.maximum(row_max, tl.max(lses))
        weights = tl.exp(lses - finite(new_max) + remainders)
        row_scale = tl.exp(row_max - finite(new_max))
        out = out * row_scale + tl.sum(outs * weights[:, None], 0)
        row_max, row_sum = new_max, row_sum * row_scale + tl.sum(weights)

    queries = find_sequence(seqlens_q, item // tiles, sequences, rows_q, rows_q)
    token, head = token_and_head(item % tiles * OWN + row, head_kv, GROUP)
    if token < queries.writable:
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        target = out_view.data + row_offsets(out_view, queries, token, head)
        values = (out / row_sum).to(out_view.data.dtype.element_ty)
        tl.store(target + columns.to(tl.int64) * out_view.column_stride, values, mask=columns < DIM)
        lse += statistics_offset(queries, head, GROUP * tl.num_programs(1))
        tl.store(lse + token, row_max + tl.log(row_sum))
