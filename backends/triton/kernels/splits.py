"""How many shares and lanes a step is launched with. `device/splits.py` defines those."""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.triton.device.splits import ALL_UNITS
from attn_dispatch.backends.triton.tiles import WARPGROUP_ROWS, Tile
from attn_dispatch.core.call import Call
from attn_dispatch.core.params import AttentionParams

UNSPECIALIZED = "lanes", "shares", "items", "smallest_share", "most_steps", "part_rows"
"""These are the fields of `SplitSchedule`, which a kernel takes one by one."""
MOST_SHARES = tl.constexpr(512)

# A smaller share would not pay for writing its result and reading it back.
_MIN_KEYS, _MIN_KEYS_PER_ROW = 256, 4
_FEW_KEYS = 2048
"""Among sequences this short, none can keep the others waiting for long."""
_FULL_WAVES = 0.85
_ENOUGH_SHARES = 0.93
"""This part of the shares is enough, if it spares equal sequences some of their cuts."""


class SplitSchedule(NamedTuple):
    lanes: int
    shares: int
    """With 0, each item has programs of its own."""
    items: int
    """No sequence has more items than this."""
    smallest_share: int
    most_steps: int
    """No item counts for more steps than this, so that all units fit in 32 bits."""
    part_rows: int

    def programs(self, call: Call) -> int:
        return (self.shares or call.params.batch_size * self.items) * self.lanes


def has_few_tokens(call: Call) -> bool:
    """Tell whether a packed call has too few tokens for all its sequences to be nearly as long."""
    return 4 * call.q.shape[:2].numel() <= 3 * call.params.batch_size * call.queries.max_length


def is_mixed(call: Call, tile: Tile) -> bool:
    """Tell whether some sequences must have fewer tiles than others may have."""
    rows = call.queries.max_length * call.params.num_heads // call.params.num_gqa_groups
    return rows > tile.own and has_few_tokens(call)


def schedule_for(call: Call, tile: Tile, programs: int, most_lanes: int) -> SplitSchedule:
    params, tokens = call.params, call.queries.max_length
    heads_kv, group = params.num_gqa_groups, params.num_heads // params.num_gqa_groups
    tiles = -(-tokens * group // tile.own)
    # No lane should be idle in a sequence that has the usual number of tiles.
    is_uneven = is_mixed(call, tile) or (call.used_q is not None and tiles > most_lanes)
    usual = heads_kv * (-(-group // tile.own) if is_uneven else tiles)
    lanes = next(count for count in range(most_lanes, 0, -1) if usual % count == 0)
    items, shares = -(-heads_kv * tiles // lanes), min(programs // lanes, MOST_SHARES.value)
    if not is_mixed(call, tile):
        shares = _shares_for(params, tile, tiles, params.batch_size * items, shares)
    smallest = max(_fewest_keys(tile) // tile.other, 1)
    all_tiles = call.q.shape[:2].numel() * group // tile.own + params.batch_size
    most_steps = ALL_UNITS.value // (2 * heads_kv * all_tiles)
    return SplitSchedule(lanes, shares, items, smallest, most_steps, min(tokens * group, tile.own))


def _fewest_keys(tile: Tile) -> int:
    return max(_MIN_KEYS, _MIN_KEYS_PER_ROW * tile.own)


def _shares_for(params: AttentionParams, tile: Tile, tiles: int, items: int, most: int) -> int:
    """Return the number of shares, for sequences that each have about as many queries."""
    keys, fewest_keys = params.keys_per_query, _fewest_keys(tile)
    if most < 2 or keys < 2 * fewest_keys:
        return 0
    if not params.is_ragged or (keys <= _FEW_KEYS and tiles == 1):
        waves = -(-items // most)
        idle_keys = keys * (waves - items / most)  # Cuts would save each program this many.
        if items >= _FULL_WAVES * most * waves or idle_keys < 2 * fewest_keys:
            return 0
    fewer = range(most, int(_ENOUGH_SHARES * most), -1)
    has_large_parts = tile.own >= WARPGROUP_ROWS
    return next((n for n in fewer if items % n == 0 or (has_large_parts and n % items == 0)), most)
