"""Which pairs of a tile are visible: those in the band that no mask hides.

A program owns a tile of one side and walks over the other. Everything here is in those terms, so
it serves programs that own queries and programs that own keys alike. Own rows that are not live
need no mask: they read as 0, and their results are thrown away.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import Sequence, View, live_rows
from attn_dispatch.backends.triton.device.mods import MASK, indices_of
from attn_dispatch.backends.triton.device.pairs import (
    Pairs,
    TileCoord,
    load_bits,
    load_pairs,
    own_rows,
)
from attn_dispatch.backends.triton.device.ptx import WORD_BITS, mask_by_bit
from attn_dispatch.backends.triton.device.tensors import arange, full


class SequenceBand(NamedTuple):
    """Own row i meets the other side's row j when `low <= j - i <= high` and j < other_length."""

    low: tl.tensor
    diagonal: tl.tensor
    high: tl.tensor
    own_length: tl.tensor
    other_length: tl.tensor


@triton.jit
def find_band(
    behind: tl.tensor,
    ahead: tl.tensor,
    bottom_right: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
) -> SequenceBand:
    diagonal = (other_length - own_length) * bottom_right
    return SequenceBand(diagonal - behind, diagonal, diagonal + ahead, own_length, other_length)


@triton.jit
def limit_to_horizon(
    band: SequenceBand, horizons: tl.tensor, index: tl.tensor, head: tl.tensor, heads: tl.tensor,
    count: tl.tensor,
) -> SequenceBand:  # fmt: skip
    """Narrow the band to the farthest ALiBi horizon of `count` heads from `head` on."""
    if horizons is not None:
        farthest = 0
        for lane in range(index * heads + head, index * heads + head + count):
            farthest = tl.maximum(farthest, tl.load(horizons + lane))
        low = tl.maximum(band.low, band.diagonal - farthest)
        high = tl.minimum(band.high, band.diagonal + farthest)
        band = SequenceBand(low, band.diagonal, high, band.own_length, band.other_length)
    return band


@triton.jit
def load_pair_tile(
    pairs: Pairs, band: SequenceBand, coord: TileCoord,
    OWN: tl.constexpr, OTHER: tl.constexpr, EDGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load a tile of a bias, or of a mask as words with hidden pairs' bits set. It is 0 for None.

    Call it before the scores' product. After it, Triton may move the softmax to the load's layout.
    """
    values = 0
    if pairs.data is None:
        pass
    elif pairs.data.dtype.element_ty == tl.int32:
        values = load_bits(pairs, coord, band.other_length, OWN, OTHER)
    else:
        values = load_pairs(pairs, coord, band.own_length, band.other_length, OWN, OTHER, EDGE)
        if not values.dtype.is_floating():
            values = tl.where(values != 0, -1, 0)
    return values


@triton.jit
def apply_mask(
    scores: tl.tensor,
    band: SequenceBand,
    coord: TileCoord,
    flags: tl.tensor,
    mods: tl.tuple,
    other_view: View,
    others: Sequence,
) -> tl.tensor:
    """Set an edge tile's scores to -inf for each pair that is not visible."""
    OWN: tl.constexpr = scores.shape[0]
    OTHER: tl.constexpr = scores.shape[1]
    own = own_rows(coord, OWN)
    lowest = own + band.low - coord.other_first
    highest = tl.minimum(own + band.high, band.other_length - 1) - coord.other_first
    other = arange(0, OTHER)[None, :]
    words = full([OWN, OTHER], 0, tl.int32)
    for START in tl.static_range(0, OTHER, WORD_BITS):
        outside = ~_bits_from(lowest - START) | _bits_from(highest + 1 - START)
        words = tl.where(other >= START, outside[:, None], words)
    if other_view.padding is not None:
        words |= tl.where(live_rows(other_view, others, coord.other_first, OTHER), 0, -1)[None, :]
    if mods[MASK] is not None:
        scores = tl.where(mods[MASK](mods, indices_of(coord, OWN, OTHER)), scores, float("-inf"))
    return mask_by_bit(scores, words | flags, other)


@triton.jit
def _bits_from(first: tl.tensor) -> tl.tensor:
    return (full([], -1, tl.int64) << tl.minimum(tl.maximum(first, 0), WORD_BITS)).to(tl.int32)
