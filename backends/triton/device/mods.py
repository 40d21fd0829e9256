"""What a mod's generated functions are built from, and how a kernel calls them.

A kernel gets them in `mods`, a flat tuple that begins with the three functions, each of them a
constant or None. The tensors and numbers that they read follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.pairs import TileCoord, own_rows
from attn_dispatch.backends.triton.device.ptx import gather, tied_to
from attn_dispatch.backends.triton.device.tensors import arange, full

FUNCTIONS = ("score", "mask", "scatter")
SCORE, MASK, SCATTER = map(tl.constexpr, range(len(FUNCTIONS)))
NO_MODS = (None,) * len(FUNCTIONS)


class Indices(NamedTuple):
    """A mod's arguments for a tile. What depends on one side alone is computed once per row."""

    sequence: tl.tensor
    head: tl.tensor
    own: tl.tensor
    """The positions are [OWN, 1] and [1, OTHER]."""
    other: tl.tensor
    own_first: tl.tensor
    other_first: tl.tensor


@triton.jit
def indices_of(coord: TileCoord, OWN: tl.constexpr, OTHER: tl.constexpr) -> Indices:
    own, other = own_rows(coord, OWN)[:, None], coord.other_first + arange(0, OTHER)[None, :]
    return Indices(coord.sequence, coord.head, own, other, coord.first, coord.other_first)


def encode(integer: int) -> int:
    """Triton compiles anew for a 1 or a multiple of 16 within a tuple, and this is neither."""
    return 4 * integer + 3


@triton.jit
def decode(word: tl.tensor) -> tl.tensor:
    return word >> 2


@triton.constexpr_function
def _divides(part: int, whole: int) -> bool:
    return whole % part == 0


@triton.jit
def quotient(
    positions: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, DIVISOR: tl.constexpr
) -> tl.tensor:
    """Divide the positions of an aligned tile. If they all give one result, that is a scalar."""
    return (first if _divides(ROWS, DIVISOR) else positions).to(tl.uint32) // DIVISOR


@triton.jit
def per_step(own_values: tl.tensor, at: Indices) -> tl.tensor:
    """Without this, LLVM keeps own - column for each pair across steps, and those sums spill."""
    return tied_to(own_values, at.other_first)


@triton.jit
def in_bounds(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A negative index counts from the end, and one that is out of range means the last."""
    UNSIGNED: tl.constexpr = tl.uint32 if size.dtype == tl.int32 else tl.uint64
    if index.dtype == tl.int64 and size.dtype == tl.int32:  # A cut could bring it into range.
        index = tl.minimum(tl.maximum(index, -(2**31)), 2**31 - 1)
    index, size = index.to(size.dtype).to(UNSIGNED), size.to(UNSIGNED)
    return tl.minimum(tl.minimum(index, index + size), size - 1)


@triton.jit
def offset_of(index: tl.tensor, size: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Unsigned, the 64-bit product of two 32-bit numbers is one instruction."""
    stride = stride.to(tl.uint32) if stride.dtype == tl.int32 else stride
    return in_bounds(index, size).to(tl.int64) * stride.to(tl.int64)


@triton.jit
def read(data: tl.tensor, byte_offsets: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return gather(data, byte_offsets).to(DTYPE)


@triton.jit
def spread(values: tl.tensor, at: Indices) -> tl.tensor:
    """Give values the shape of the tile."""
    return tl.where(full([at.own.shape[0], at.other.shape[1]], 1, tl.int1), values, values)


@triton.jit
def add_at(sums: tl.tensor, places: tl.tensor, terms: tl.tensor) -> None:
    """Add a tile of terms to memory. Many that go to one place are summed first."""
    if len(places.shape) == 0:
        tl.atomic_add(sums + places, tl.sum(tl.sum(terms, 1)), sem="relaxed")
    elif places.shape[0] == 1:
        tl.atomic_add(sums + places, tl.sum(terms, 0, keep_dims=True), sem="relaxed")
    elif places.shape[1] == 1:
        tl.atomic_add(sums + places, tl.sum(terms, 1, keep_dims=True), sem="relaxed")
    else:
        # A clamped index sends most of a tile to one end of its table, or to both.
        lowest, highest = tl.min(tl.min(places, 1)), tl.max(tl.max(places, 1))
        _add_those_at(sums, lowest, places, terms)
        if lowest < highest:
            _add_those_at(sums, highest, places, terms)
            is_between = (lowest < places) & (places < highest) & (terms != 0)
            tl.atomic_add(sums + places, terms, mask=is_between, sem="relaxed")


@triton.jit
def _add_those_at(sums: tl.tensor, place: tl.tensor, places: tl.tensor, terms: tl.tensor) -> None:
    total = tl.sum(tl.sum(tl.where(places == place, terms, 0.0), 1))
    tl.atomic_add(sums + place, total, sem="relaxed")


@triton.jit
def where_visible(slopes: tl.tensor, weights: tl.tensor, mods: tl.tuple) -> tl.tensor:
    """Zero the scores' derivative for pairs without weight, where a `score_mod`'s may be NaN."""
    if mods[SCORE] is not None:  # noqa: SIM102  # Only then are the slopes a tensor.
        if len(slopes.shape) > 0:
            slopes = tl.where(weights == 0, 0.0, slopes)
    return slopes
