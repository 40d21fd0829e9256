"""Sharing a step's work evenly among the programs that fill the GPU.

Each KV head of a sequence has some tiles of queries. A few neighbouring programs, the *lanes*, take
that many of these at once, and together those are an *item*. So lanes read the heads of the same
keys where a sequence has one tile, and the very same keys where it has many.

An item takes a unit of work to start, and one for each step over its keys. The units of all items
lie end to end, and each set of lanes takes an equal *share*. So it may finish an item that others
began, do some whole, and begin one more. What a program does of one tile is a *split*.

The lengths live on the device, where every program works out its share. The launch depends only on
bounds, so a CUDA graph stays balanced as the lengths change.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, Sequence, find_sequence
from attn_dispatch.backends.triton.device.groups import GroupTile, key_range
from attn_dispatch.backends.triton.device.masking import SequenceBand, find_band

ALL_UNITS = tl.constexpr(2**30)


class Batch(NamedTuple):
    """The kernel's arguments that say which queries meet which keys."""

    starts_q: Any
    used_q: Any
    starts_kv: Any
    used_kv: Any
    rows_q: tl.tensor
    rows_kv: tl.tensor
    longest_q: tl.tensor
    longest_kv: tl.tensor
    sequences: tl.tensor
    heads: tl.tensor
    left: tl.tensor
    right: tl.tensor
    bottom_right: tl.tensor
    lanes: tl.tensor
    most_steps: tl.tensor


class Share(NamedTuple):
    """A program's units, from `begin` to `end` of the `total` that `count` shares have."""

    begin: tl.tensor
    end: tl.tensor
    total: tl.tensor
    count: tl.tensor
    first_sequence: tl.tensor
    stop_sequence: tl.tensor
    first_unit: tl.tensor
    """The unit at which the first sequence starts."""
    first_item: tl.tensor
    stop_item: tl.tensor
    """These bound each sequence's items, for a program that has one item and no share."""


class Items(NamedTuple):
    """The items of one sequence."""

    queries: Sequence
    keys: Sequence
    band: SequenceBand
    tiles: tl.tensor
    each: tl.tensor
    """Every item counts for as many units as the middle tile takes."""
    units: tl.tensor


class Split(NamedTuple):
    tile: GroupTile
    lowest: tl.tensor
    steps: tl.tensor
    """The whole tile takes this many steps from the key `lowest` on."""
    begin: tl.tensor
    end: tl.tensor
    """The split has the fractions of those from `begin` to `end`."""
    begins_it: tl.tensor
    is_whole: tl.tensor
    last_unit: tl.tensor


@triton.jit
def find_items(batch: Batch, index: tl.tensor, config: Config) -> Items:
    """`index` is one sequence's number, or a tensor of them."""
    seqlens_q, count = Seqlens(batch.starts_q, batch.used_q), batch.sequences
    queries = find_sequence(seqlens_q, index, count, batch.rows_q, batch.longest_q)
    seqlens_kv = Seqlens(batch.starts_kv, batch.used_kv)
    keys = find_sequence(seqlens_kv, index, count, batch.rows_kv, batch.longest_kv)
    band = find_band(batch.left, batch.right, batch.bottom_right, queries.length, keys.length)
    # A padded sequence always has its first tile, which spares a decode step a launch to clear it.
    tiles = tl.cdiv(queries.length * config.GROUP, config.OWN)
    tiles = tl.maximum(tiles, 1) if batch.starts_q is None else tiles
    lowest, stop = key_range(band, tiles // 2 * config.OWN, config)
    each = tl.minimum(tl.cdiv(stop - lowest, config.OTHER), batch.most_steps) + 1
    count = tl.cdiv(tiles * (batch.heads // config.GROUP), batch.lanes)
    return Items(queries, keys, band, tiles, each, count * each)


@triton.jit
def whole_item(batch: Batch, items: tl.tensor) -> Share:
    """Return the work of a program that has one item to itself."""
    number = tl.program_id(0) // batch.lanes
    zero, index, item = 0 * number, number // items, number % items
    end = zero + ALL_UNITS
    return Share(zero, end, end, zero + 1, index, index + 1, zero, item, item + 1)


@triton.jit
def find_share(
    batch: Batch, shares: tl.tensor, smallest: tl.tensor, some: tl.tensor, ARE_ALL: tl.constexpr,
    config: Config,
) -> Share:  # fmt: skip
    """Return a program's share. `some` counts up to how many sequences are looked at at once."""
    AT_ONCE: tl.constexpr = some.shape[0]
    units = _units(batch, some, config)
    total = tl.sum(units, 0)
    if not ARE_ALL:
        for more in range(AT_ONCE, batch.sequences, AT_ONCE):
            total += tl.sum(_units(batch, more + some, config), 0)
    number, count = tl.program_id(0) // batch.lanes, tl.minimum(tl.cdiv(total, smallest), shares)
    begin, end = _first_unit(number, total, count), _first_unit(number + 1, total, count)
    zero = 0 * number
    first, first_unit, stop = _locate(units, some, zero, begin, end)
    if not ARE_ALL:
        passed = tl.sum(units, 0)
        for more in range(AT_ONCE, batch.sequences, AT_ONCE):
            units = _units(batch, more + some, config)
            done, their_units, reached = _locate(units, more + some, passed, begin, end)
            first, first_unit = first + done, first_unit + their_units
            stop, passed = tl.maximum(stop, reached), passed + tl.sum(units, 0)
    return Share(begin, end, total, count, first, stop, first_unit, zero, zero + ALL_UNITS)


@triton.jit
def _units(batch: Batch, indices: tl.tensor, config: Config) -> tl.tensor:
    units = find_items(batch, tl.minimum(indices, batch.sequences - 1), config).units
    return tl.where(indices < batch.sequences, units, 0)


@triton.jit
def _first_unit(number: tl.tensor, total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Compute `number * total // count` in 32 bits. Shares beyond the count are empty."""
    count = tl.maximum(count, 1)
    number = tl.minimum(number, count)
    return number * (total // count) + number * (total % count) // count


@triton.jit
def share_of_unit(share: Share, unit: tl.tensor) -> tl.tensor:
    return (((unit + 1).to(tl.int64) * share.count - 1) // share.total).to(tl.int32)


@triton.jit
def _locate(
    units: tl.tensor, indices: tl.tensor, passed: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Count the sequences that end before a share and their units, and find the last in it."""
    ends = passed + tl.cumsum(units, 0)
    done, reached = ends <= begin, (units > 0) & (ends - units < end)
    stop = tl.max(tl.where(reached, indices + 1, 0), 0)
    return tl.sum(done.to(tl.int32), 0), tl.sum(tl.where(done, units, 0), 0), stop


@triton.jit
def item_range(
    batch: Batch, share: Share, items: Items, first_unit: tl.tensor, config: Config
) -> tuple[tl.tensor, tl.tensor]:
    """Return the items of a sequence in which this program has a split."""
    lane = tl.program_id(0) % batch.lanes
    count = tl.cdiv(items.tiles * (batch.heads // config.GROUP) - lane, batch.lanes)
    first = tl.maximum((share.begin - first_unit) // items.each, share.first_item)
    stop = tl.minimum(tl.cdiv(share.end - first_unit, items.each), share.stop_item)
    return first, tl.minimum(stop, count)


@triton.jit
def find_split(
    batch: Batch, share: Share, items: Items, first_unit: tl.tensor, item: tl.tensor, config: Config
) -> Split:
    number = item * batch.lanes + tl.program_id(0) % batch.lanes
    head_kv, first = number, 0 * number
    if items.tiles > 1:  # A decode step's first load would wait for these divisions.
        head_kv, place = number // items.tiles, number % items.tiles
        # Under a causal mask tiles grow, so they are taken from both ends to even out a share.
        turn, turns = place // batch.lanes, items.tiles // batch.lanes
        moved = tl.where(turn % 2 == 0, turn // 2, turns - 1 - turn // 2)
        first = (place + tl.where(turn < turns, moved - turn, 0) * batch.lanes) * config.OWN
    lowest, stop = key_range(items.band, first, config)

    start = first_unit + item * items.each
    begins_it, ends_it = share.begin <= start, start + items.each <= share.end
    per_unit = 1.0 / tl.maximum(items.each - 1, 1).to(tl.float32)
    begin = tl.where(begins_it, 0.0, (share.begin - start - 1) * per_unit)
    end = tl.where(ends_it, 1.0, (share.end - start - 1) * per_unit)
    return Split(
        GroupTile(items.queries, items.keys, items.band, head_kv, first),
        lowest, tl.cdiv(stop - lowest, config.OTHER), begin, end,
        begins_it, begins_it & ends_it, start + items.each - 1,
    )  # fmt: skip


@triton.jit
def step_range(split: Split, steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the split's part of this many steps. Neighbours round their common end alike."""
    return _nearest(split.begin, steps), _nearest(split.end, steps)


@triton.jit
def _nearest(fraction: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return tl.where(fraction < 1, tl.fma(fraction, steps.to(tl.float32), 0.5).to(tl.int32), steps)
