"""The state of a warpgroup's online softmax."""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.matrices import ROWS, Matrix, product_layout, scale_rows
from attn_dispatch.backends.hopper.gluon import gl, jit
from attn_dispatch.backends.triton.device.addressing import Config
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.softmax import join_rows


class Rows(NamedTuple):
    """The running max and sum of each of a warpgroup's rows."""

    max: tl.tensor
    sum: tl.tensor


@jit
def new_rows(config: Config) -> Rows:
    LAYOUT: tl.constexpr = gl.SliceLayout(1, product_layout(config.OTHER))
    return Rows(
        gl.full([ROWS], float("-inf"), tl.float32, LAYOUT), gl.full([ROWS], 0, tl.float32, LAYOUT)
    )


@jit
def reset_if(opens: tl.tensor, rows: Rows, config: Config) -> Rows:
    new = new_rows(config)
    return Rows(tl.where(opens, new.max, rows.max), tl.where(opens, new.sum, rows.sum))


@jit
def joined(
    total: Matrix, total_rows: Rows, out: Matrix, rows: Rows, scoring: Scoring
) -> tuple[Matrix, Rows]:
    """Add a segment to those before it."""
    old, new, row_max, row_sum = join_rows(
        total_rows.max, total_rows.sum, rows.max, rows.sum, scoring
    )
    total, out = scale_rows(total, old), scale_rows(out, new)
    sums: Matrix = ()
    for PART in tl.static_range(len(out)):
        sums += (total[PART] + out[PART],)
    return sums, Rows(row_max, row_sum)
