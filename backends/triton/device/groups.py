"""Tiles whose rows are the queries of a KV group, so that the group reads its keys once.

Row r of a sequence is the group's head `r % GROUP` of token `r // GROUP`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Sequence,
    View,
    in_units,
    statistics_offset,
)
from attn_dispatch.backends.triton.device.masking import SequenceBand
from attn_dispatch.backends.triton.device.tensors import arange


class GroupTile(NamedTuple):
    queries: Sequence
    keys: Sequence
    band: SequenceBand
    head_kv: tl.tensor
    first: tl.tensor
    """The tile's first row."""


@triton.jit
def token_and_head(
    tile: GroupTile, rows: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tokens and query heads of some rows, which count from the tile's first."""
    return (tile.first + rows) // GROUP, tile.head_kv * GROUP + (tile.first + rows) % GROUP


@triton.jit
def _token_range(
    band: SequenceBand, first: tl.tensor, config: Config
) -> tuple[tl.tensor, tl.tensor]:
    last = tl.minimum((first + config.OWN - 1) // config.GROUP, band.own_length - 1)
    return first // config.GROUP, last


@triton.jit
def key_range(band: SequenceBand, first: tl.tensor, config: Config) -> tuple[tl.tensor, tl.tensor]:
    """Return the lowest key that the tile from row `first` on sees, and the end of its keys."""
    token, last = _token_range(band, first, config)
    lowest = tl.maximum(token + band.low, 0)
    stop = tl.minimum(last + band.high + 1, band.other_length)
    return lowest, tl.where(token <= last, tl.maximum(stop, lowest), lowest)


@triton.jit
def is_edge(tile: GroupTile, key: tl.tensor, config: Config) -> tl.tensor:
    """Tell whether the band hides any pair of the step that starts at `key`."""
    token, last = _token_range(tile.band, tile.first, config)
    stop = tl.minimum(token + tile.band.high + 1, tile.band.other_length)
    return (key < last + tile.band.low) | (key + config.OTHER > stop)


@triton.jit
def row_offsets(view: View, sequence: Sequence, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    corner = sequence.batch * in_units(view, view.batch_stride)
    corner += head.to(tl.int64) * in_units(view, view.head_stride)
    return corner + (sequence.start + token) * in_units(view, view.row_stride)


@triton.jit
def live_tokens(view: View, sequence: Sequence, token: tl.tensor) -> tl.tensor:
    live = token < sequence.length
    if view.padding is not None:
        padding = view.padding + sequence.number * sequence.longest + token
        live = tl.load(padding, mask=live, other=1) == 0
    return live


@triton.jit
def group_pointers(
    view: View, tile: GroupTile, GROUP: tl.constexpr, ROWS: tl.constexpr,
    START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, TO_STORE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the pointers to `WIDTH` columns from `START` on, and the mask for them."""
    token, head = token_and_head(tile, arange(0, ROWS), GROUP)
    wanted = token < tile.queries.writable if TO_STORE else live_tokens(view, tile.queries, token)
    columns = START + arange(0, WIDTH)[None, :]
    rows = row_offsets(view, tile.queries, token, head)[:, None]
    pointers = view.data + (rows + columns.to(tl.int64) * view.column_stride)
    return pointers, wanted[:, None] & (columns < DIM)


@triton.jit
def store_output(
    view: View, tile: GroupTile, values: tl.tensor,
    GROUP: tl.constexpr, START: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    targets, inside = group_pointers(
        view, tile, GROUP, values.shape[0], START, values.shape[1], DIM, True
    )
    tl.store(targets, values.to(view.data.dtype.element_ty), mask=inside)


@triton.jit
def store_lse(
    lse: tl.tensor, tile: GroupTile, heads: tl.tensor, values: tl.tensor, GROUP: tl.constexpr
) -> None:
    token, head = token_and_head(tile, arange(0, values.shape[0]), GROUP)
    at = statistics_offset(tile.queries, head, heads) + token
    tl.store(lse + at, values, mask=token < tile.queries.writable)
