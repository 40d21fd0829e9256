"""Storing a warpgroup's totals from its registers."""

from typing import Any

import triton
import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import part_start
from attn_dispatch.backends.hopper.device.matrices import ROWS, Matrix
from attn_dispatch.backends.hopper.device.sums import to_register_order
from attn_dispatch.backends.hopper.gluon import gl, jit
from attn_dispatch.backends.triton.device.addressing import Sequence, View, store_rows


@triton.constexpr_function
def _store_layout(columns: int, exchanges: int) -> Any:
    """Return a product's layout after one or two exchanges among the four threads of a row.

    The tensor cores leave each thread two neighbouring columns, and each exchange doubles that.
    """
    steps = [1 << bit for bit in range(columns.bit_length() - 1)]
    theirs = [8, 16 if exchanges == 2 and columns > 16 else 4]
    registers = [[0, step] for step in steps if step not in theirs] + [[8, 0]]
    lanes = [[0, theirs[0]], [0, theirs[1]], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@jit
def in_store_layout(total: tl.tensor, view: View) -> tl.tensor:
    values = total.to(view.data.dtype.element_ty)
    # Triton shuffles for one exchange, but would go through shared memory for two at once.
    for EXCHANGES in tl.static_range(1, 3):
        values = gl.convert_layout(values, _store_layout(values.shape[1], EXCHANGES))
    return values


@jit
def store_matrix(
    view: View, sequence: Sequence, head: tl.tensor, first: tl.tensor, totals: Matrix,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    for PART in tl.static_range(len(totals)):
        values = in_store_layout(totals[PART], view)
        store_rows(view, sequence, head, first, values, DIM, part_start(DIM, PART))


@jit
def add_matrix(sums: tl.tensor, totals: Matrix, DIM: tl.constexpr) -> None:
    """Add to one tile of the sums that `sums.py` describes."""
    for PART in tl.static_range(len(totals)):
        values = to_register_order(totals[PART])
        at = gl.arange(0, values.shape[0], values.type.layout)
        tl.atomic_add(sums + ROWS * part_start(DIM, PART) + at, values, sem="relaxed")
