"""Which tile a program owns. Tiles lie along the grid's first axis, as the others end at 65,535."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    Sequence,
    View,
    find_sequence,
    live_rows,
)
from attn_dispatch.backends.triton.device.masking import SequenceBand, find_band, limit_to_horizon
from attn_dispatch.backends.triton.device.pairs import Pairs

# Heads are scheduled in bundles of about this many programs: enough to fill a GPU several times,
# so that long tiles can go first, and few enough for a bundle's keys to stay in L2.
_BUNDLE_PROGRAMS = tl.constexpr(512)


class Summary(NamedTuple):
    """A mask's lists of tiles, as int32 [b, h, own tiles, 3, width], broadcast as the mask is.

    For each tile of the other side, a row holds how many clear tiles come before it, then how many
    mixed ones. Its third part lists the clear tiles from the front and the mixed from the back.
    """

    data: Any
    batch_stride: int
    head_stride: int
    own_stride: int
    width: int


class TileRange(NamedTuple):
    """[begin, inner_begin) and [inner_end, end) are the band's edges, and inner tiles lie between.

    These count tiles, or with a `Summary` its clear tiles. Its mixed tiles are further edges.
    """

    begin: tl.tensor
    inner_begin: tl.tensor
    inner_end: tl.tensor
    end: tl.tensor
    mixed_begin: tl.tensor
    mixed_count: tl.tensor
    summary_row: tl.tensor
    """The offset of the own tile's row in the summary."""


def program_count(rows: int, sequences: int, heads: int, block: int, packed: bool) -> int:
    tiles = rows // block + sequences if packed else -(-rows // block) * sequences
    return tiles * heads


@triton.jit
def assign_tile(
    seqlens: Seqlens,
    rows: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    BLOCK: tl.constexpr,
    LAST_ROWS_FIRST: tl.constexpr,
    GROUP: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's sequence, head and first row. Long causal tiles start first.

    Each token has `GROUP` rows.
    """
    return numbered_tile(
        tl.program_id(0), tl.num_programs(0), _BUNDLE_PROGRAMS,
        seqlens, rows * GROUP, sequences, heads, BLOCK, LAST_ROWS_FIRST, None, GROUP,
    )  # fmt: skip


@triton.jit
def numbered_tile(
    number: tl.tensor, count: tl.tensor, per_bundle: tl.tensor,
    seqlens: Seqlens, rows: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    BLOCK: tl.constexpr, LAST_ROWS_FIRST: tl.constexpr, in_last: tl.tensor = None,
    GROUP: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the sequence, head and first row of one of `count` tiles, in the order of starting."""
    tiles = tl.cdiv(rows, BLOCK) if seqlens.starts is None else rows // BLOCK + sequences
    # Counting down puts the one short bundle at the start, where its tail overlaps other work.
    program = count - 1 - number
    bundle = tl.cdiv(per_bundle, tiles)
    if in_last is None:
        first_lane = program // (bundle * tiles) * bundle
    else:
        last = tl.cdiv(in_last, tiles)
        earlier = program // tiles - last
        first_lane = tl.where(earlier < 0, 0, last + earlier // bundle * bundle)
        bundle = tl.where(earlier < 0, last, bundle)
    program -= first_lane * tiles
    bundle = tl.minimum(bundle, count // tiles - first_lane)
    lane, tile = first_lane + program % bundle, program // bundle
    if not LAST_ROWS_FIRST:
        tile = tiles - 1 - tile

    index = lane // heads
    if seqlens.starts is not None:
        # Sequence i owns the tiles from starts[i] // BLOCK + i on, which is enough for any length.
        end = sequences
        while end - index > 1:
            middle = (index + end) // 2
            reached = tl.load(seqlens.starts + middle) * GROUP // BLOCK + middle <= tile
            index, end = tl.where(reached, middle, index), tl.where(reached, end, middle)
        tile -= tl.maximum(tl.load(seqlens.starts + index) * GROUP, 0) // BLOCK + index
        tile = tl.where(tile < 0, tiles, tile)
    return index, lane % heads, tile * BLOCK


@triton.jit
def band_tiles(
    band: SequenceBand, first: tl.tensor, config: Config
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    last = tl.minimum(first + config.OWN, band.own_length) - 1
    lowest = tl.maximum(first + band.low, 0)
    stop = tl.minimum(last + band.high + 1, band.other_length)
    begin = lowest // config.OTHER
    end = tl.where((first <= last) & (lowest < stop), tl.cdiv(stop, config.OTHER), begin)

    shared_lowest = tl.maximum(last + band.low, 0)
    shared_stop = tl.maximum(tl.minimum(first + band.high + 1, band.other_length), 0)
    inner_begin = tl.minimum(tl.maximum(tl.cdiv(shared_lowest, config.OTHER), begin), end)
    inner_end = tl.minimum(tl.maximum(shared_stop // config.OTHER, inner_begin), end)
    return begin, inner_begin, inner_end, end


@triton.jit
def find_tile_range(
    band: SequenceBand,
    hidden: Pairs,
    summary: Summary,
    own_view: View,
    own: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    config: Config,
    FEW: tl.constexpr = 0,
    share: tl.tensor = None,
    shares: tl.tensor = None,
) -> TileRange:
    """Find the tiles that a program loops over: all of the band's, or one of several even shares.

    Up to `FEW` inner tiles count as edges, which spares filling a second loop's pipeline.
    """
    begin, inner_begin, inner_end, end = band_tiles(band, first, config)
    if shares is not None:
        each = tl.cdiv(end - begin, shares)
        begin = tl.minimum(begin + share * each, end)
        end = tl.minimum(begin + each, end)
        inner_begin = tl.minimum(tl.maximum(inner_begin, begin), end)
        inner_end = tl.minimum(tl.maximum(inner_end, begin), end)
    if own_view.padding is not None:
        any_live = tl.max(live_rows(own_view, own, first, config.OWN).to(tl.int32))
        begin, end = begin * any_live, end * any_live
        inner_begin, inner_end = inner_begin * any_live, inner_end * any_live

    return listed_tiles(
        begin, inner_begin, inner_end, end, hidden, summary, own, head, first, config, FEW
    )


@triton.jit
def find_query_tile(
    q_view: View, summary: Summary, horizons: tl.tensor, hidden: Pairs,
    seqlens_q: Seqlens, seqlens_kv: Seqlens, rows_q: tl.tensor, rows_kv: tl.tensor,
    longest_q: tl.tensor, longest_kv: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    left: tl.tensor, right: tl.tensor, bottom_right: tl.tensor, config: Config,
    FEW: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor, Sequence, Sequence, SequenceBand, TileRange]:  # fmt: skip
    """Return the head and first row of a program that owns queries, and the keys that they see."""
    index, head, first = assign_tile(seqlens_q, rows_q, sequences, heads, config.OWN, True)
    queries = find_sequence(seqlens_q, index, sequences, rows_q, longest_q)
    keys = find_sequence(seqlens_kv, index, sequences, rows_kv, longest_kv)
    band = find_band(left, right, bottom_right, queries.length, keys.length)
    band = limit_to_horizon(band, horizons, index, head, heads, 1)
    tiles = find_tile_range(band, hidden, summary, q_view, queries, head, first, config, FEW)
    return head, first, queries, keys, band, tiles


@triton.jit
def listed_tiles(
    begin: tl.tensor, inner_begin: tl.tensor, inner_end: tl.tensor, end: tl.tensor,
    hidden: Pairs, summary: Summary, own: Sequence, head: tl.tensor, first: tl.tensor,
    config: Config, FEW: tl.constexpr = 0,
) -> TileRange:  # fmt: skip
    """Return those of the band's tiles that a mask does not hide."""
    mixed_begin, mixed_count, summary_row = 0, 0, 0
    if summary is not None:
        summary_row = own.number * summary.batch_stride + head.to(tl.int64) * summary.head_stride
        summary_row += (first // config.OWN).to(tl.int64) * summary.own_stride
        clear_before, mixed_before = (
            summary.data + summary_row,
            summary.data + summary_row + summary.width,
        )
        busy = begin < end  # an idle program's tile may lie outside the summary
        mixed_begin = tl.load(mixed_before + begin, mask=busy, other=0)
        mixed_count = tl.load(mixed_before + end, mask=busy, other=0) - mixed_begin
        begin = tl.load(clear_before + begin, mask=busy, other=0)
        inner_begin = tl.load(clear_before + inner_begin, mask=busy, other=0)
        inner_end = tl.load(clear_before + inner_end, mask=busy, other=0)
        end = tl.load(clear_before + end, mask=busy, other=0)
    elif hidden.data is not None:
        inner_end = inner_begin
    elif FEW:
        inner_end = tl.where(inner_end - inner_begin <= FEW, inner_begin, inner_end)
    return TileRange(begin, inner_begin, inner_end, end, mixed_begin, mixed_count, summary_row)


@triton.jit
def step_count(tiles: TileRange, EDGE: tl.constexpr) -> tl.tensor:
    inner = tiles.inner_end - tiles.inner_begin
    return tiles.end - tiles.begin - inner + tiles.mixed_count if EDGE else inner


@triton.jit
def step_row(
    tiles: TileRange, summary: Summary, step: tl.tensor, config: Config, EDGE: tl.constexpr
) -> tl.tensor:
    """Return the first row of a step's tile. One loop covers all edges, by jumping inner tiles."""
    if EDGE:
        tile = tiles.begin + step
        tile += tl.where(tile < tiles.inner_begin, 0, tiles.inner_end - tiles.inner_begin)
    else:
        tile = tiles.inner_begin + step
    if summary is not None:
        if EDGE:
            mixed = tiles.mixed_begin + tile - tiles.end
            tile = tl.where(tile < tiles.end, tile, summary.width - 1 - mixed)
        tile = tl.load(summary.data + tiles.summary_row + 2 * summary.width + tile)
    return tile * config.OTHER


@triton.jit
def any_step_row(tiles: TileRange, summary: Summary, step: tl.tensor, config: Config) -> tl.tensor:
    """Return the first row of a step's tile, where the edges come first and then inner tiles."""
    if step < step_count(tiles, True):
        row = step_row(tiles, summary, step, config, True)
    else:
        row = step_row(tiles, summary, step - step_count(tiles, True), config, False)
    return row
