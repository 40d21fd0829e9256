"""What the two kernels for steps share: the walk over a program's splits, and their results.

Each role walks for itself, with the functions that the portable decode kernel uses.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import part_start
from attn_dispatch.backends.hopper.device.matrices import ROWS, Matrix, product_layout, scale_rows
from attn_dispatch.backends.hopper.device.results import in_store_layout
from attn_dispatch.backends.hopper.gluon import (
    Product,
    async_commit,
    async_wait,
    fence_async_shared,
    gl,
    jit,
    warpgroup_barrier,
)
from attn_dispatch.backends.triton.device.addressing import Config, View
from attn_dispatch.backends.triton.device.groups import (
    GroupTile,
    is_edge,
    store_lse,
    store_output,
    token_and_head,
)
from attn_dispatch.backends.triton.device.masking import apply_mask
from attn_dispatch.backends.triton.device.pairs import TileCoord
from attn_dispatch.backends.triton.device.ptx import unhoisted
from attn_dispatch.backends.triton.device.scoring import Scoring, modify_scores
from attn_dispatch.backends.triton.device.softmax import online_softmax
from attn_dispatch.backends.triton.device.splits import (
    Batch,
    Share,
    Split,
    find_items,
    find_share,
    find_split,
    item_range,
    whole_item,
)
from attn_dispatch.backends.triton.kernels.merge import (
    Parts,
    finalize_split,
    note_cut,
    note_no_cut,
    store_part,
    store_part_lse,
)

_SEQUENCES_AT_ONCE = tl.constexpr(128)


class Step(NamedTuple):
    """A kernel's arguments. It ends in a constant, for the reason that `Problem` gives."""

    q: View
    k: View
    v: View
    out: View
    lse: Any
    sinks: Any
    parts: Parts
    part_rows: tl.tensor
    scoring: Scoring
    mods: tl.tuple
    batch: Batch
    share: Share
    GROUP: tl.constexpr


@jit
def share_of(
    batch: Batch, shares: tl.tensor, items: tl.tensor, smallest: tl.tensor, parts: Parts,
    config: Config,
) -> Share:  # fmt: skip
    note_no_cut(parts, shares)
    if shares == 0:
        share = whole_item(batch, items)
    else:
        some = gl.arange(0, _SEQUENCES_AT_ONCE, gl.BlockedLayout([1], [32], [4], [0]))
        share = find_share(batch, shares, smallest, some, False, config)
    return share


@jit
def walk(
    step: Step, shared: tl.tuple, config: Config, run_split: tl.constexpr, RANK: tl.constexpr
) -> None:
    """Call `run_split` on each of the program's splits. It takes and returns the role's turn."""
    turn, unit = 0, step.share.first_unit
    for index in range(step.share.first_sequence, step.share.stop_sequence):
        items = find_items(step.batch, tl.cast(index, tl.int32), config)
        first_item, stop_item = item_range(step.batch, step.share, items, unit, config)
        for item in range(first_item, stop_item):
            split = find_split(step.batch, step.share, items, unit, item, config)
            turn = run_split(step, shared, split, turn, config, RANK)
        # Triton 3.6 drops the update of a value that only sets inner loops' bounds.
        unit = unhoisted(unit + items.units)


@jit
def rows_from(tile: GroupTile, FIRST: tl.constexpr) -> GroupTile:
    return GroupTile(tile.queries, tile.keys, tile.band, tile.head_kv, tile.first + FIRST)


@jit
def await_queries() -> None:
    async_commit()
    async_wait(0)
    fence_async_shared()
    warpgroup_barrier()


@jit
def weigh(
    step: Step, split: Split, number: tl.tensor, products: Product,
    row_max: tl.tensor, row_sum: tl.tensor, config: Config, FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Take the softmax of one step, for the tile's rows from `FIRST` on."""
    tile, key = split.tile, split.lowest + number * config.OTHER
    token, head = token_and_head(tile, FIRST + gl.arange(0, ROWS, row_max.type.layout), step.GROUP)
    coord = TileCoord(tile.queries.number, head[:, None], token, key)
    scores, _ = modify_scores(products, 0, step.scoring, step.mods, tile.band, coord, False)
    if is_edge(tile, key, config):
        scores = apply_mask(scores, tile.band, coord, 0, step.mods, step.k, tile.keys)
    return online_softmax(scores, row_max, row_sum, step.scoring, True)


@jit
def store_split(
    step: Step, split: Split, out: Matrix, row_max: tl.tensor, row_sum: tl.tensor, config: Config,
    FIRST: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store a warpgroup's `WIDTH` columns from `START` on, of the tile's rows from `FIRST` on."""
    tile = rows_from(split.tile, FIRST)
    token, head = token_and_head(tile, gl.arange(0, ROWS, row_max.type.layout), step.GROUP)
    live = token < tile.queries.length
    lse, remainder, final_scale = finalize_split(
        split, row_max, row_sum, live, head, step.sinks, step.scoring
    )
    out = scale_rows(out, final_scale)
    for PART in tl.static_range(len(out)):
        beside = gl.convert_layout(
            live, gl.SliceLayout(1, product_layout(out[PART].shape[1])), True
        )
        values = tl.where(beside[:, None], out[PART], 0.0)
        if split.is_whole:
            store_output(
                step.out, tile, in_store_layout(values, step.out),
                step.GROUP, START + part_start(WIDTH, PART), START + WIDTH,
            )  # fmt: skip
        else:
            store_part(
                step.parts, step.part_rows, split, values,
                step.GROUP, FIRST, START + part_start(WIDTH, PART), config.DIM_V,
            )  # fmt: skip
    if START == 0:
        if split.is_whole:
            store_lse(step.lse, tile, step.batch.heads, lse, step.GROUP)
        else:
            store_part_lse(step.parts, step.part_rows, split, lse, remainder, step.GROUP, FIRST)
        if FIRST == 0:
            note_cut(step.parts, step.share, split)
