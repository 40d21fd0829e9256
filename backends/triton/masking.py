"""The band of visible pairs: the tiles that it touches, and the mask of those on its edge.

A program owns a tile of one side and walks over the other. Everything here is in those terms, so
it serves programs that own queries and programs that own keys alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Reach(NamedTuple):
    """Own row i meets the other side's row j when `low <= j - i <= high` and j < other_length."""

    low: tl.tensor
    high: tl.tensor
    own_length: tl.tensor
    other_length: tl.tensor


class Walk(NamedTuple):
    """In tiles: [begin, inner_begin) and [inner_end, end) are edges; the rest needs no mask."""

    begin: tl.tensor
    inner_begin: tl.tensor
    inner_end: tl.tensor
    end: tl.tensor


@triton.jit
def find_reach(
    behind: tl.tensor,
    ahead: tl.tensor,
    bottom_right: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
) -> Reach:
    offset = (other_length - own_length) * bottom_right
    return Reach(offset - behind, offset + ahead, own_length, other_length)


@triton.jit
def plan_walk(reach: Reach, first: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr) -> Walk:
    last = tl.minimum(first + OWN, reach.own_length) - 1
    lowest = tl.maximum(first + reach.low, 0)
    stop = tl.minimum(last + reach.high + 1, reach.other_length)
    begin = lowest // OTHER
    end = tl.where((first <= last) & (lowest < stop), tl.cdiv(stop, OTHER), begin)

    shared_lowest = tl.maximum(last + reach.low, 0)
    shared_stop = tl.maximum(tl.minimum(first + reach.high + 1, reach.other_length), 0)
    inner_begin = tl.minimum(tl.maximum(tl.cdiv(shared_lowest, OTHER), begin), end)
    inner_end = tl.minimum(tl.maximum(shared_stop // OTHER, inner_begin), end)
    return Walk(begin, inner_begin, inner_end, end)


@triton.jit
def step_count(walk: Walk, EDGE: tl.constexpr) -> tl.tensor:
    inner = walk.inner_end - walk.inner_begin
    return walk.end - walk.begin - inner if EDGE else inner


@triton.jit
def step_row(walk: Walk, step: tl.tensor, OTHER: tl.constexpr, EDGE: tl.constexpr) -> tl.tensor:
    """The first row of a step's tile. One loop covers both edges, by jumping the inner tiles."""
    if EDGE:
        tile = walk.begin + step
        tile += tl.where(tile < walk.inner_begin, 0, walk.inner_end - walk.inner_begin)
    else:
        tile = walk.inner_begin + step
    return tile * OTHER


@triton.jit
def visible(
    reach: Reach, first: tl.tensor, other_first: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr
) -> tl.tensor:
    """[OWN, OTHER]"""
    own = first + tl.arange(0, OWN)
    lowest = own + reach.low - other_first
    highest = tl.minimum(own + reach.high, reach.other_length - 1) - other_first
    other = tl.arange(0, OTHER)[None, :]
    return (other >= lowest[:, None]) & (other <= highest[:, None])
