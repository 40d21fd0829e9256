"""Spreading the queries of a tile of keys over several programs, where such tiles are too few.

Each program stores its sums in fp32, and a second kernel adds them up in a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.addressing import (
    Seqlens,
    Sequence,
    View,
    find_sequence,
    store_rows,
    tile_width,
)
from attn_dispatch.backends.triton.device.schedule import assign_tile
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import Tile, cores
from attn_dispatch.core.call import Call

_ENOUGH_WARPS_PER_CORE = 24
_FEWEST_QUERIES = 4096
"""A tile with fewer, over all heads of its group, would not repay the launches of the sums."""
_QUERIES_PER_SHARE = 512


def share_count(call: Call, tile: Tile, tiles: int) -> int:
    """Return among how many programs each of these tiles of keys shares out its queries."""
    left, right = call.params.band.reach(call.queries.max_length)
    seen = min(call.queries.max_length, left + right + tile.own)
    queries = seen * call.q.size(2) // call.k.size(2)
    if queries < _FEWEST_QUERIES:
        return 1
    wanted = _ENOUGH_WARPS_PER_CORE * cores(call.q.device) // (tile.warps * tiles)
    return max(min(wanted, queries // _QUERIES_PER_SHARE, seen // tile.other), 1)


def empty_shares(view: View, grid: tuple[int, int], tile: Tile) -> Tensor:
    gradient = view.data
    return gradient.new_empty(*grid, tile.own, tile_width(gradient.size(3)), dtype=torch.float32)


def add_shares(sums: Tensor, view: View, shared: dict[str, Any]) -> None:
    """Store a gradient. `shared` has the parameters of the kernel that left the sums."""
    tiles, shares, rows, _ = sums.shape
    keys = (shared[name] for name in ("seqlens_kv", "rows_kv", "longest_kv", "sequences"))
    heads, dim = view.data.shape[2:]
    launch(_add_shares_kernel, (tiles,), sums, view, *keys, heads, shares, dim, rows)


@triton.jit
def _cells(
    share: tl.tensor, shares: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    rows = (tl.program_id(0) * shares + share) * ROWS + tl.arange(0, ROWS)
    return rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def store_share(
    view: View, sums: tl.tensor, keys: Sequence, head: tl.tensor, first: tl.tensor,
    values: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Store a program's sums: in the gradient itself, if it had all of the queries."""
    if tl.num_programs(1) == 1:
        store_rows(view, keys, head, first, values, DIM)
    else:
        cells = _cells(tl.program_id(1), tl.num_programs(1), values.shape[0], values.shape[1])
        tl.store(sums + cells, values)


@triton.jit(do_not_specialize=("rows", "longest", "sequences", "heads", "shares"))
def _add_shares_kernel(
    sums: tl.tensor, view: View, seqlens: Seqlens,
    rows: int, longest: int, sequences: int, heads: int, shares: int,
    DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    index, head, first = assign_tile(seqlens, rows, sequences, heads, ROWS, False)
    keys = find_sequence(seqlens, index, sequences, rows, longest)
    total = tl.zeros([ROWS, tile_width(DIM)], tl.float32)
    for share in range(shares):
        total += tl.load(sums + _cells(share, shares, ROWS, tile_width(DIM)))
    store_rows(view, keys, head, first, total, DIM)
