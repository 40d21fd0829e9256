"""Which pairs of a tile are visible: those in the band that no mask hides.

A program owns a tile of one side and walks over the other. Everything here is in those terms, so
it serves programs that own queries and programs that own keys alike. Own rows that are not live
need no mask: they read as 0, and their results are thrown away.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.addressing import Sequence, View, live_rows
from attn_dispatch.backends.triton.pairs import Pairs, Place, load_pairs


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
def hide(
    scores: tl.tensor,
    reach: Reach,
    place: Place,
    hidden: Pairs,
    other_view: View,
    others: Sequence,
) -> tl.tensor:
    """The scores of an edge tile, with -inf for each pair that is not visible."""
    OWN: tl.constexpr = scores.shape[0]
    OTHER: tl.constexpr = scores.shape[1]
    own = place.first + tl.arange(0, OWN)
    lowest = own + reach.low - place.other_first
    highest = tl.minimum(own + reach.high, reach.other_length - 1) - place.other_first
    other = tl.arange(0, OTHER)[None, :]
    visible = (other >= lowest[:, None]) & (other <= highest[:, None])
    if other_view.padding is not None:
        visible &= live_rows(other_view, others, place.other_first, OTHER)[None, :]
    if hidden.data is not None:
        visible &= load_pairs(hidden, place, reach.own_length, others.length, OWN, OTHER, True) == 0
    return tl.where(visible, scores, float("-inf"))
