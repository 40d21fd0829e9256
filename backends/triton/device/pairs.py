"""Tensors with a value for each pair of a query and a key: a bias, or a mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.ptx import WORD_BITS
from attn_dispatch.backends.triton.device.tensors import arange, full


class Pairs(NamedTuple):
    """A tensor that broadcasts to [b, h, own rows, other rows], as one kernel argument.

    A row stride is None if the tensor is the same along that axis. A size is given if the stride is
    1: Triton learns whether it is a multiple of 16, as it cannot of a length, and widens the loads.
    """

    data: Any
    batch_stride: Any
    head_stride: Any
    own_stride: Any
    own_size: Any
    other_stride: Any
    other_size: Any


# In place of None, which Triton 3.6 cannot compare with a tuple that holds one.
_NO_PAIRS = Pairs(*[None] * len(Pairs._fields))


class TileCoord(NamedTuple):
    """The position of a tile among all the scores.

    In a tile that holds several heads, `head` is [OWN, 1] and `first` is each row's position.
    """

    sequence: tl.tensor
    head: tl.tensor
    first: tl.tensor
    other_first: tl.tensor


@triton.jit
def own_rows(coord: TileCoord, OWN: tl.constexpr) -> tl.tensor:
    return coord.first if len(coord.first.shape) == 1 else coord.first + arange(0, OWN)


def pairs_of(tensor: Tensor | None) -> Pairs:
    if tensor is None:
        return _NO_PAIRS
    sizes, strides = tensor.shape, tensor.stride()
    batch, head, own, other = (strides[axis] * (sizes[axis] > 1) for axis in range(4))
    own_size, other_size = sizes[2] if own == 1 else None, sizes[3] if other == 1 else None
    return Pairs(tensor, batch, head, own or None, own_size, other or None, other_size)


def has_unaligned_rows(pairs: Tensor | None) -> bool:
    """Such rows are loaded an element at a time, each with an address of its own in registers."""
    return pairs is not None and min(pairs.shape[2:]) > 1 and pairs.stride(2) % 16 != 0


@triton.jit
def _along(
    stride: tl.tensor, size: tl.tensor, first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the first row's offset, the offsets of all rows from it, and which are in bounds."""
    if stride is None:
        corner, offsets, inside = 0, full([1], 0, tl.int64), full([1], 1, tl.int1)
    elif len(first.shape) == 1:
        corner, offsets, inside = 0, first.to(tl.int64) * stride, first < length
    else:
        corner, offsets = first.to(tl.int64) * stride, arange(0, ROWS).to(tl.int64) * stride
        inside = first + arange(0, ROWS) < (length if size is None else size)
    return corner, offsets, inside


@triton.jit
def load_pairs(
    pairs: Pairs,
    coord: TileCoord,
    own_length: tl.tensor,
    other_length: tl.tensor,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Load an [OWN or 1, OTHER or 1] tile. What lies beyond a length has no meaning."""
    own_corner, own, own_inside = _along(
        pairs.own_stride, pairs.own_size, coord.first, own_length, OWN
    )
    other_corner, other, other_inside = _along(
        pairs.other_stride, pairs.other_size, coord.other_first, other_length, OTHER
    )
    corner = coord.sequence * pairs.batch_stride + coord.head.to(tl.int64) * pairs.head_stride
    pointers = pairs.data + (corner + own_corner + other_corner) + (own[:, None] + other[None, :])
    inside = own_inside[:, None]
    if EDGE:
        inside = inside & other_inside[None, :]
    return tl.load(pointers, mask=inside, other=0)


@triton.jit
def load_bits(
    bits: Pairs, coord: TileCoord, other_length: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr
) -> tl.tensor:
    """Load an [OWN, OTHER] tile that has, for each pair, the word that holds its bit."""
    rows, columns = coord.first + arange(0, OWN), arange(0, OTHER)[None, :]
    corner = coord.sequence * bits.batch_stride + coord.head.to(tl.int64) * bits.head_stride
    words = full([OWN, OTHER], 0, tl.int32)
    for START in tl.static_range(0, OTHER, WORD_BITS):
        first = coord.other_first + START
        pointers = bits.data + corner + (first // WORD_BITS).to(tl.int64) * bits.other_stride + rows
        # A mask made with a scalar comparison is refused by the interpreter in Triton 3.9.
        word = tl.load(pointers, rows < tl.where(first < other_length, bits.own_size, 0), other=0)
        if OTHER < WORD_BITS:
            word >>= first % WORD_BITS
        words = tl.where(columns >= START, word[:, None], words)
    return words
