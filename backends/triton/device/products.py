"""The two matrix products of attention, with fp32 taken on the 16-bit tensor cores.

An fp32 row is scaled into fp16's range by a power of two, and cut into two fp16 parts that hold 22
of its bits. Three products of parts then do. As each row has its own scale, a huge key or value
costs the queries that do not see it no digits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.ptx import INTERPRETED

IN_PARTS = tl.constexpr("fp16x3")
BY_ROW = tl.constexpr("by_row")
"""This is for the interpreter, whose matrix product rounds each row by its place in the tile."""

_EXPONENT_BITS = tl.constexpr(0x7F800000)
_HEADROOM = tl.constexpr(14 << 23)
"""A row's largest element is scaled to between 2^14 and 2^15."""
_SMALLEST_NORMAL = tl.constexpr(1 << 23)
_RECIPROCAL = tl.constexpr(254 << 23)


def invariant_precision_of(q: Tensor) -> str | None:
    """Return a precision that no switch changes, as a trainer's and a sampler's may differ."""
    if INTERPRETED:
        return BY_ROW.value
    return "bf16x6" if q.dtype == torch.float32 else None


def precision_of(q: Tensor, is_decoding: bool = False) -> str | None:
    """Triton's own cuts into bf16 serve where torch allows TF32, and where memory sets the pace."""
    if q.dtype != torch.float32 or INTERPRETED:
        return None
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "bf16x3"
    return "bf16x6" if is_decoding else IN_PARTS.value


@triton.jit
def row_products(own: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Compute `own @ other.T`."""
    if PRECISION == IN_PARTS:
        own_high, own_low, own_unit = _cut(own)
        other_high, other_low, other_unit = _cut(other)
        products = _of_parts(own_high, own_low, tl.trans(other_high), tl.trans(other_low))
        products *= own_unit[:, None] * other_unit[None, :]  # one after the other could overflow
    elif PRECISION == BY_ROW:
        products = tl.sum(own.to(tl.float32)[:, None, :] * other.to(tl.float32)[None, :, :], 2)
    else:
        products = tl.dot(own, tl.trans(other), input_precision=PRECISION)
    return products


@triton.jit
def add_row_products(
    total: tl.tensor, own: tl.tensor, other: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """Compute `total + own @ other.T`."""
    if PRECISION == IN_PARTS:
        total += row_products(own, other, PRECISION)
    else:
        total = tl.dot(own, tl.trans(other), total, input_precision=PRECISION)
    return total


@triton.jit
def add_weighted(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """Compute `total + weights @ rows`."""
    if PRECISION == IN_PARTS:
        rows_high, rows_low, rows_unit = _cut(rows)
        high, low, unit = _cut(weights * rows_unit[None, :])
        total += _of_parts(high, low, rows_high, rows_low) * unit[:, None]
    elif PRECISION == BY_ROW:
        total += row_products(weights.to(rows.dtype), tl.trans(rows), PRECISION)
    else:
        total = tl.dot(weights.to(rows.dtype), rows, total, input_precision=PRECISION)
    return total


@triton.jit
def _cut(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Two parts, and for each row the unit that they count in."""
    largest = tl.max(tl.abs(rows), 1).to(tl.int32, bitcast=True)
    unit = tl.maximum((largest & _EXPONENT_BITS) - _HEADROOM, _SMALLEST_NORMAL)
    scaled = rows * (-unit + _RECIPROCAL).to(tl.float32, bitcast=True)[:, None]
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16), unit.to(tl.float32, bitcast=True)


@triton.jit
def _of_parts(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor
) -> tl.tensor:
    """Multiply two split operands. The small terms come first, as tensor cores truncate sums."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
