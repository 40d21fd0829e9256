"""Which pairs of a tile are visible: those in the band that no mask hides.

A program owns a tile of one side and walks over the other. Everything here is in those terms, so
it serves programs that own queries and programs that own keys alike. Own rows that are not live
need no mask: they read as 0, and their results are thrown away.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.addressing import Sequence, View, live_rows
from attn_dispatch.backends.triton.pairs import Pairs, Place, load_pairs, own_rows


class Reach(NamedTuple):
    """Own row i meets the other side's row j when `low <= j - i <= high` and j < other_length."""

    low: tl.tensor
    diagonal: tl.tensor
    high: tl.tensor
    own_length: tl.tensor
    other_length: tl.tensor


@triton.jit
def find_reach(
    behind: tl.tensor,
    ahead: tl.tensor,
    bottom_right: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
) -> Reach:
    diagonal = (other_length - own_length) * bottom_right
    return Reach(diagonal - behind, diagonal, diagonal + ahead, own_length, other_length)


@triton.jit
def tile_of(
    pairs: Pairs,
    reach: Reach,
    place: Place,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Of a bias or a mask, and 0 without one.

    Call it before the scores' product. After it, Triton may move the softmax to the load's layout.
    """
    values = 0
    if pairs.data is not None:
        values = load_pairs(pairs, place, reach.own_length, reach.other_length, OWN, OTHER, EDGE)
    return values


@triton.jit
def hide(
    scores: tl.tensor,
    reach: Reach,
    place: Place,
    flags: tl.tensor,
    other_view: View,
    others: Sequence,
) -> tl.tensor:
    """The scores of an edge tile, with -inf for each pair that is not visible."""
    OWN: tl.constexpr = scores.shape[0]
    OTHER: tl.constexpr = scores.shape[1]
    own = own_rows(place, OWN)
    lowest = own + reach.low - place.other_first
    highest = tl.minimum(own + reach.high, reach.other_length - 1) - place.other_first
    other = tl.arange(0, OTHER)[None, :]
    visible = (other >= lowest[:, None]) & (other <= highest[:, None])
    if other_view.padding is not None:
        visible &= live_rows(other_view, others, place.other_first, OTHER)[None, :]
    return tl.where(visible & (flags == 0), scores, float("-inf"))
