"""Where rows are: in a tensor of any strides, within a dense, padded, packed or paged sequence."""

from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.tensors import arange, full


class Config(NamedTuple):
    """These are the compile-time constants of an attention kernel, each a `tl.constexpr`."""

    GROUP: tl.constexpr
    """This many query heads share a KV head."""
    DIM_QK: tl.constexpr
    DIM_V: tl.constexpr
    PRECISION: tl.constexpr
    OWN: tl.constexpr
    """A program owns this many rows: keys in the dK/dV kernel, and queries in the others."""
    OTHER: tl.constexpr
    """A step of its loop takes this many rows of the other side."""


class View(NamedTuple):
    """A [batch, rows, heads, dim] tensor, as one kernel argument.

    No tuple among the arguments holds another: Triton 3.6 silently loses the inner one's constants.
    """

    data: Any
    batch_stride: int
    row_stride: int
    head_stride: int
    column_stride: int
    stride_unit: Any
    """It is None, or a constant below 16 that divides the outer strides.

    Triton checks only for 16.
    """
    padding: Any
    """It is None, or contiguous [b, longest] and True for a row that is read and written as 0."""
    page_table: Any
    """It is None, or contiguous [b, pages per sequence]. The batch axis then holds pages."""
    pool_size: Any
    page_size: Any
    """It is a constant, as every row is divided by it, or None if each sequence has one page."""


# In place of None, which Triton 3.6 cannot compare with a tuple that holds one.
NO_VIEW = View(None, 0, 0, 0, 0, None, None, None, None, None)


def view_of(tensor: Tensor, padding: Tensor | None = None, table: Tensor | None = None) -> View:
    pages: tuple[Any, ...] = None, None, None
    if table is not None:
        pages = table, tensor.size(0), tl.constexpr(tensor.size(1)) if table.size(1) > 1 else None
    strides = tensor.stride()
    common = gcd(*strides[:3], 16)
    unit = tl.constexpr(common) if 1 < common < 16 else None
    return View._make((tensor, *strides, unit, padding, *pages))


class Seqlens(NamedTuple):
    """These tensors locate the sequences of one side, queries or keys. Either may be None."""

    starts: Any
    """Packed input has int32 [b + 1]: the first row of each sequence, then the end."""
    used: Any
    """This is int32 [b], the number of rows in use."""


class Sequence(NamedTuple):
    number: tl.tensor
    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    """The number of rows in use."""
    writable: tl.tensor
    """The rows that its programs write. In a padded batch that includes the padding."""
    rows: tl.tensor
    """The number of rows in the tensor that holds the sequence."""
    longest: tl.tensor
    """The positions that a mask, a bias or a page table has for each sequence."""
    first_pair: tl.tensor
    pairs: tl.tensor
    """Half of `even_rows`, as `first_pair` is half of its start among them."""


@triton.jit
def find_sequence(
    seqlens: Seqlens, index: tl.tensor, sequences: tl.tensor, rows: tl.tensor, longest: tl.tensor
) -> Sequence:
    """Offsets and lengths are clamped, so wrong ones cannot send a kernel out of bounds."""
    if seqlens.starts is None:
        batch, start, length = index, 0 * index, rows
        first_pair, pairs = start, rows // 2 + 1
    else:
        batch = 0 * index
        start = tl.minimum(tl.maximum(tl.load(seqlens.starts + index), 0), rows)
        length = tl.minimum(tl.maximum(tl.load(seqlens.starts + index + 1), start), rows) - start
        length = tl.minimum(length, longest)
        first_pair, pairs = start // 2 + index, rows // 2 + sequences
    if seqlens.used is not None:
        length = tl.minimum(tl.maximum(tl.load(seqlens.used + index), 0), length)
    writable = rows if seqlens.starts is None else length
    index, batch, start = index.to(tl.int64), batch.to(tl.int64), start.to(tl.int64)
    return Sequence(index, batch, start, length, writable, rows, longest, first_pair, pairs)


@triton.jit
def live_rows(view: View, sequence: Sequence, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Return [ROWS], True where a row is within the sequence and is not padding."""
    live = arange(0, ROWS) < sequence.length - first
    if view.padding is not None:
        padding = view.padding + sequence.number * sequence.longest + first
        live = tl.load(padding + arange(0, ROWS), mask=live, other=1) == 0
    return live


@triton.jit
def _in_pool(view: View, pages: tl.tensor) -> tl.tensor:
    return tl.minimum(pages.to(tl.uint32), tl.cast(view.pool_size - 1, tl.uint32)).to(tl.int64)


@triton.jit
def _unsigned(stride: tl.tensor) -> tl.tensor:
    stride += full([], 0, tl.int32)  # a stride of 1 comes as a constant
    return stride.to(tl.uint32).to(tl.int64) if stride.dtype == tl.int32 else stride


@triton.jit
def in_units(view: View, stride: tl.tensor) -> tl.tensor:
    """Rewrite a stride so that the compiler learns that it can widen the loads."""
    return stride if view.stride_unit is None else stride // view.stride_unit * view.stride_unit


@triton.jit
def row_pointers(
    view: View,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    batch_stride, row_stride = in_units(view, view.batch_stride), in_units(view, view.row_stride)
    corner = head.to(tl.int64) * in_units(view, view.head_stride)
    if view.page_size is None:
        batch = sequence.batch
        if view.page_table is not None:
            batch = _in_pool(view, tl.load(view.page_table + sequence.number))
        corner += batch * batch_stride + (sequence.start + first) * row_stride
        rows = arange(0, ROWS).to(tl.int64) * row_stride
    else:
        positions = first + arange(0, ROWS)
        table = view.page_table + sequence.number * (sequence.longest // view.page_size)
        exists = positions < sequence.length
        # Unsigned, a division by a power of two is one shift, and a 64-bit product one instruction.
        positions, size = positions.to(tl.uint32), tl.cast(view.page_size, tl.uint32)
        pages = _in_pool(view, tl.load(table + positions // size, mask=exists, other=0))
        rows = pages * _unsigned(batch_stride)
        rows += (positions % size).to(tl.int64) * _unsigned(row_stride)
    columns = arange(0, COLUMNS).to(tl.int64) * view.column_stride
    return view.data + corner + (rows[:, None] + columns[None, :])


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
    COLUMN: tl.constexpr = 0,
) -> tl.tensor:
    """Load `DIM` columns from `COLUMN` on. In an EDGE tile, rows that are not live read as 0."""
    WIDTH: tl.constexpr = tile_width(DIM)
    pointers = row_pointers(view, sequence, head, first, ROWS, WIDTH)
    if COLUMN:
        pointers += COLUMN * view.column_stride
    if EDGE or DIM != WIDTH:
        inside = arange(0, WIDTH)[None, :] < DIM
        if EDGE:
            inside = inside & live_rows(view, sequence, first, ROWS)[:, None]
        rows = tl.load(pointers, mask=inside, other=0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.jit
def load_keys_and_values(
    k: View, v: View, keys: Sequence, head: tl.tensor, first: tl.tensor,
    ROWS: tl.constexpr, DIM_K: tl.constexpr, DIM_V: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Both go by k's padding and pages, so that the compiler looks those up once."""
    beside = View(
        v.data, v.batch_stride, v.row_stride, v.head_stride, v.column_stride, v.stride_unit,
        k.padding, k.page_table, k.pool_size, k.page_size,
    )  # fmt: skip
    return (
        load_rows(k, keys, head, first, ROWS, DIM_K, EDGE),
        load_rows(beside, keys, head, first, ROWS, DIM_V, EDGE),
    )


@triton.jit
def store_rows(
    view: View,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
    COLUMN: tl.constexpr = 0,
) -> None:
    """Store a tile from `COLUMN` on. Rows that are not live get 0, whatever their values."""
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    live = live_rows(view, sequence, first, ROWS)[:, None]
    rows = (first + arange(0, ROWS))[:, None]
    inside = (rows < sequence.writable) & (arange(0, WIDTH)[None, :] < DIM - COLUMN)
    pointers = row_pointers(view, sequence, head, first, ROWS, WIDTH) + COLUMN * view.column_stride
    # Two stores take far fewer instructions than a choice among 16-bit values.
    tl.store(pointers, values.to(view.data.dtype.element_ty), mask=inside & live)
    zeros = tl.where(False, values, 0.0)  # Gluon needs them in the layout of the values.
    tl.store(pointers, zeros.to(view.data.dtype.element_ty), mask=inside & ~live)


@triton.jit
def statistics_offset(sequence: Sequence, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Locate a sequence's first row in a contiguous [batch, heads, rows] tensor, like the LSE."""
    return (sequence.batch * heads + head) * sequence.rows + sequence.start


def even_rows(rows: int, starts: Tensor | None) -> int:
    """Enough for every sequence to start on an even row, so that one load can fetch two rows."""
    return 2 * (rows // 2 + (1 if starts is None else starts.numel() - 1))


@triton.jit
def even_offset(sequence: Sequence, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Locate a sequence's first row in a contiguous [batch, heads, even rows] tensor."""
    return 2 * ((sequence.batch * heads + head) * sequence.pairs + sequence.first_pair)
