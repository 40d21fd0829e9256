"""Tiles of q, k, v or dO in shared memory, and their products on the tensor cores.

A matrix is a tuple of the parts that `columns.py` describes. A product is started, and runs while
its warpgroup does other work until it is finished. Products finish in the order of their starts.
"""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import (
    box_count,
    box_width,
    part_count,
    part_start,
    part_width,
)
from attn_dispatch.backends.hopper.device.pipeline import Gate, acquire
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    Descriptor,
    Product,
    gl,
    jit,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from attn_dispatch.backends.triton.device.addressing import Sequence
from attn_dispatch.backends.triton.device.ptx import pack_halves, unpack_halves

ROWS = tl.constexpr(64)
"""A warpgroup's product has this many rows."""
FAR, UNIT_BYTES = tl.constexpr(2**30), tl.constexpr(16)
"""These describe a tensor whose sequences have lengths, as `descriptors.py` explains."""

Matrix: TypeAlias = tl.tuple


class Source(NamedTuple):
    """A tensor that TMA loads tiles from."""

    descriptor: Descriptor
    step: tl.tensor
    """Its batch stride in units, if its sequences have lengths."""


@triton.constexpr_function
def swizzled(dtype: tl.dtype) -> Any:
    """Return the layout of a box, whose swizzle spans 64 columns."""
    return gl.NVMMASharedLayout(64 * dtype.itemsize, dtype.primitive_bitwidth, rank=2)


@triton.constexpr_function
def product_layout(columns: int, dtype: tl.dtype = tl.float16) -> Any:
    """The operands' dtype sets the depth of one instruction, and moves no element."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 // dtype.itemsize])


@triton.constexpr_function
def matrix_bytes(rows: int, dim: int, dtype: tl.dtype) -> int:
    return dtype.itemsize * rows * box_count(dim) * box_width(dim)


@jit
def new_boxes(
    DTYPE: tl.constexpr, SLOTS: tl.constexpr, HEIGHT: tl.constexpr, DIM: tl.constexpr
) -> Buffer:
    """Allocate room for `SLOTS` matrices."""
    shape: tl.constexpr = [SLOTS * box_count(DIM), HEIGHT, box_width(DIM)]
    return gl.allocate_shared_memory(DTYPE, shape, swizzled(DTYPE))


@jit
def new_buffers(descriptor: Descriptor, SLOTS: tl.constexpr, DIM: tl.constexpr) -> Buffer:
    """Allocate room for `SLOTS` matrices of a descriptor's rows."""
    return new_boxes(descriptor.dtype, SLOTS, descriptor.block_shape[-2], DIM)


@jit
def load_matrix(
    source: Source, buffers: Buffer, slot: tl.tensor, full: Buffer,
    sequence: Sequence, head: tl.tensor, first: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Start to load a tile, with zeros beyond its sequence."""
    UNIT: tl.constexpr = UNIT_BYTES // buffers.dtype.itemsize
    descriptor, batch = source.descriptor, sequence.batch.to(tl.int32)
    for BOX in tl.static_range(box_count(DIM)):
        box, column = buffers.index(slot * box_count(DIM) + BOX), BOX * box_width(DIM)
        if len(descriptor.block_shape) == 4:
            tma_load(descriptor, [batch, head, first, column], full, box)
        else:
            row_step = tl.cast(descriptor.strides[3] // UNIT, tl.int32)
            end = batch * source.step + (sequence.start.to(tl.int32) + sequence.length) * row_step
            row = FAR - sequence.length + first
            tma_load(descriptor, [FAR, end, head, row, column], full, box)


@jit
def matrix_in(buffers: Buffer, slot: tl.tensor, DIM: tl.constexpr) -> Matrix:
    parts: Matrix = ()
    for PART in tl.static_range(part_count(DIM)):
        parts += (columns_in(buffers, slot, part_start(DIM, PART), part_width(DIM, PART), DIM),)
    return parts


@jit
def columns_in(
    buffers: Buffer, slot: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> Buffer:
    box = buffers.index(slot * box_count(DIM) + START // box_width(DIM))
    return box.slice(START % box_width(DIM), WIDTH, 1)


@jit
def rows_of(matrix: Matrix, FIRST: tl.constexpr) -> Matrix:
    """Return one warpgroup's rows."""
    parts: Matrix = ()
    for PART in tl.static_range(len(matrix)):
        parts += (matrix[PART].slice(FIRST, ROWS),)
    return parts


@jit
def in_registers(matrix: Matrix, COLUMNS: tl.constexpr) -> Matrix:
    """Load a warpgroup's rows as the first operand of products that have this many columns."""
    DTYPE: tl.constexpr = matrix[0].dtype
    OPERAND: tl.constexpr = gl.DotOperandLayout(
        0, product_layout(COLUMNS, DTYPE), 4 // DTYPE.itemsize
    )
    parts: Matrix = ()
    for PART in tl.static_range(len(matrix)):
        parts += (matrix[PART].load(OPERAND),)
    return parts


@jit
def zeros(COLUMNS: tl.constexpr, OPERANDS: tl.constexpr = tl.float16) -> tl.tensor:
    return gl.full([ROWS, COLUMNS], 0, tl.float32, product_layout(COLUMNS, OPERANDS))


@jit
def new_totals(DIM: tl.constexpr) -> Matrix:
    totals: Matrix = ()
    for PART in tl.static_range(part_count(DIM)):
        totals += (zeros(part_width(DIM, PART)),)
    return totals


@jit
def start_row_products(own: Matrix, other: Matrix) -> Product:
    """Start `own @ other.T`. It counts as one product for each part."""
    product = zeros(other[0].shape[0], other[0].dtype)
    for PART in tl.static_range(len(own)):
        transposed = other[PART].permute((1, 0))
        product = warpgroup_mma(own[PART], transposed, product, use_acc=PART > 0, is_async=True)
    return product


@jit
def start_weighted(totals: Matrix, weights: tl.tensor, rows: Matrix) -> Matrix:
    """Start `totals + weights @ rows`, for 16-bit weights. It is one product for each part."""
    products: Matrix = ()
    for PART in tl.static_range(len(rows)):
        operand = gl.convert_layout(
            weights, gl.DotOperandLayout(0, product_layout(rows[PART].shape[1]), 2), True
        )
        products += (warpgroup_mma(operand, rows[PART], totals[PART], is_async=True),)
    return products


@jit
def to_pairs(weights: tl.tensor) -> tl.tensor:
    """Pack 16-bit weights for a loop's next turn. Left single, they cost two shuffles a pair."""
    low, high = weights.reshape([ROWS, weights.shape[1] // 2, 2]).split()
    return pack_halves(low, high)


@jit
def from_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high = unpack_halves(pairs, DTYPE)
    return tl.join(low, high).reshape([ROWS, 2 * pairs.shape[1]])


@jit
def start_output(
    values: Buffer, gate: Gate, turn: tl.tensor, out: Matrix, kept: tl.tensor, DIM: tl.constexpr
) -> Matrix:
    """Wait for a turn's values, and start to add them to `out` with the weights kept in pairs."""
    v = matrix_in(values, acquire(gate, turn), DIM)
    return start_weighted(out, from_pairs(kept, values.dtype), v)


@jit
def finish(product: Product, LATER: tl.constexpr) -> tl.tensor:
    """Wait for a product, while the `LATER` ones that were started after it go on."""
    return warpgroup_mma_wait(LATER, deps=(product,))


@jit
def finish_all(products: Matrix, LATER: tl.constexpr) -> Matrix:
    totals: Matrix = ()
    for PART in tl.static_range(len(products)):
        totals += (finish(products[PART], LATER),)
    return totals


@jit
def scale_rows(totals: Matrix, factors: tl.tensor) -> Matrix:
    scaled: Matrix = ()
    for PART in tl.static_range(len(totals)):
        beside = gl.convert_layout(
            factors, gl.SliceLayout(1, product_layout(totals[PART].shape[1])), True
        )
        scaled += (totals[PART] * beside[:, None],)
    return scaled
