"""Where rows are: in a tensor of any strides, within a dense, padded or packed sequence."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class View(NamedTuple):
    """A [batch, rows, heads, dim] tensor, as one kernel argument."""

    data: Any
    batch_stride: int
    row_stride: int
    head_stride: int
    column_stride: int


def view_of(tensor: Tensor) -> View:
    return View(tensor, *tensor.stride())


class Sequence(NamedTuple):
    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    """The rows in use."""
    writable: tl.tensor
    """The rows that its programs write. In a padded batch that includes the padding."""


@triton.jit
def find_sequence(
    starts: tl.tensor, used: tl.tensor, index: tl.tensor, rows: tl.tensor
) -> Sequence:
    """Offsets and lengths are clamped, so wrong ones cannot send a kernel out of bounds."""
    if starts is None:
        batch, start, length = index, 0 * index, rows
    else:
        batch = 0 * index
        start = tl.minimum(tl.maximum(tl.load(starts + index), 0), rows)
        length = tl.minimum(tl.maximum(tl.load(starts + index + 1), start), rows) - start
    if used is not None:
        length = tl.minimum(tl.maximum(tl.load(used + index), 0), length)
    return Sequence(
        batch.to(tl.int64), start.to(tl.int64), length, rows if starts is None else length
    )


@triton.jit
def row_pointers(
    view: View,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    corner = sequence.batch * view.batch_stride + (sequence.start + first) * view.row_stride
    corner += head.to(tl.int64) * view.head_stride
    rows, columns = tl.arange(0, ROWS).to(tl.int64), tl.arange(0, COLUMNS).to(tl.int64)
    return (
        view.data
        + corner
        + (rows[:, None] * view.row_stride + columns[None, :] * view.column_stride)
    )


@triton.constexpr_function
def tile_width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def load_rows(
    view: View,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """[ROWS, tile_width(DIM)]. An EDGE tile may pass the sequence's end, and reads 0 there."""
    WIDTH: tl.constexpr = tile_width(DIM)
    pointers = row_pointers(view, sequence, head, first, ROWS, WIDTH)
    if EDGE or DIM != WIDTH:
        inside = tl.arange(0, WIDTH)[None, :] < DIM
        if EDGE:
            inside = inside & (tl.arange(0, ROWS) < sequence.length - first)[:, None]
        rows = tl.load(pointers, mask=inside, other=0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.jit
def store_rows(
    view: View,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Padded rows get 0, whatever was computed for them."""
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    rows = (first + tl.arange(0, ROWS))[:, None]
    values = tl.where(rows < sequence.length, values, 0.0).to(view.data.dtype.element_ty)
    inside = (rows < sequence.writable) & (tl.arange(0, WIDTH)[None, :] < DIM)
    tl.store(row_pointers(view, sequence, head, first, ROWS, WIDTH), values, mask=inside)


@triton.jit
def statistics_offset(
    sequence: Sequence, head: tl.tensor, heads: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Of a sequence's first row in a contiguous [batch, heads, rows] tensor, such as the LSE."""
    return (sequence.batch * heads + head) * rows + sequence.start
