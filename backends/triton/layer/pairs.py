"""Heads as pairs of columns, which RoPE turns: reading, writing, turning and normalizing them."""

import math
from typing import NamedTuple

import triton
import triton.language as tl


class Pair(NamedTuple):
    """These are two fp32 tiles of [heads, pairs]. Columns beyond the rotary ones pair up too."""

    first: tl.tensor
    second: tl.tensor


class Head(NamedTuple):
    """These are the compile-time constants that say what is done to a head."""

    DIM: tl.constexpr
    ROTARY: tl.constexpr
    """So many leading columns are turned, which may be none."""
    IS_INTERLEAVED: tl.constexpr
    NORM: tl.constexpr
    """It is "LayerNorm", "RMSNorm", "L2Normalization", or empty for no norm."""
    NORM_IS_FIRST: tl.constexpr


@triton.constexpr_function
def pair_width(dim: int) -> int:
    return 1 << (dim // 2 - 1).bit_length()


@triton.constexpr_function
def _run_length(rotary: int, dim: int) -> int:
    return math.gcd(rotary // 2, dim // 2, 16)


@triton.jit
def _columns(H: Head) -> tuple[tl.tensor, tl.tensor]:
    """Return the columns of each pair, where the rotary columns and the rest are each halved."""
    pairs = tl.arange(0, pair_width(H.DIM))
    if H.ROTARY == 0 or H.ROTARY == H.DIM:
        first, second = pairs, pairs + H.DIM // 2
    else:
        RUN: tl.constexpr = _run_length(H.ROTARY, H.DIM)
        is_turned = pairs < H.ROTARY // 2
        first = pairs + tl.where(is_turned, 0, H.ROTARY // 2)
        second = pairs + tl.where(is_turned, H.ROTARY // 2, H.DIM // 2)
        first = tl.max_contiguous(tl.multiple_of(first, RUN), RUN)
        second = tl.max_contiguous(tl.multiple_of(second, RUN), RUN)
    return first[None, :], second[None, :]


@triton.jit
def within(COLUMNS: tl.constexpr, H: Head) -> tl.tensor:
    """Return [1, pairs], True for the pairs that lie in the first `COLUMNS` columns."""
    return tl.arange(0, pair_width(H.DIM))[None, :] < COLUMNS // 2


@triton.jit
def load_pair(
    starts: tl.tensor, stride: tl.tensor, exists: tl.tensor, COLUMNS: tl.constexpr, H: Head
) -> Pair:
    """Load the first `COLUMNS` columns of the heads at `starts`, [heads, 1]. The rest read as 0."""
    if H.IS_INTERLEAVED:
        columns = tl.arange(0, 2 * pair_width(H.DIM)).to(tl.int64)[None, :]
        both = tl.load(starts + columns * stride, mask=exists & (columns < COLUMNS), other=0.0)
        first, second = tl.split(tl.reshape(both, (both.shape[0], pair_width(H.DIM), 2)))
    else:
        of_first, of_second = _columns(H)
        inside = exists & within(COLUMNS, H)
        first = tl.load(starts + of_first.to(tl.int64) * stride, mask=inside, other=0.0)
        second = tl.load(starts + of_second.to(tl.int64) * stride, mask=inside, other=0.0)
    return Pair(first.to(tl.float32), second.to(tl.float32))


@triton.jit
def load_row(start: tl.tensor, stride: tl.tensor, COLUMNS: tl.constexpr, H: Head) -> Pair:
    """Load one row that all heads share, as [1, pairs]."""
    zero = tl.zeros((1, 1), tl.int32)
    return load_pair(start + zero, stride, zero == 0, COLUMNS, H)


@triton.jit
def store_pair(starts: tl.tensor, stride: tl.tensor, exists: tl.tensor, x: Pair, H: Head) -> None:
    if H.IS_INTERLEAVED:
        columns = tl.arange(0, 2 * pair_width(H.DIM)).to(tl.int64)[None, :]
        both = tl.reshape(tl.join(x.first, x.second), (x.first.shape[0], 2 * pair_width(H.DIM)))
        tl.store(starts + columns * stride, both, mask=exists & (columns < H.DIM))
    else:
        of_first, of_second = _columns(H)
        inside = exists & within(H.DIM, H)
        tl.store(starts + of_first.to(tl.int64) * stride, x.first, mask=inside)
        tl.store(starts + of_second.to(tl.int64) * stride, x.second, mask=inside)


@triton.jit
def rotated(x: Pair, cos: Pair, sin: Pair, H: Head) -> Pair:
    first, second = (
        x.first * cos.first - x.second * sin.first,
        x.second * cos.second + x.first * sin.second,
    )
    if H.ROTARY < H.DIM:  # An angle of 0 would turn an infinity's partner into NaN.
        is_turned = within(H.ROTARY, H)
        first, second = tl.where(is_turned, first, x.first), tl.where(is_turned, second, x.second)
    return Pair(first, second)


@triton.jit
def unrotated(grad: Pair, cos: Pair, sin: Pair, H: Head) -> Pair:
    """Return the gradient of `rotated`'s input."""
    return rotated(grad, cos, Pair(-sin.second, -sin.first), H)


@triton.jit
def _mean(both: tl.tensor, H: Head) -> tl.tensor:
    total = tl.sum(both, 1, keep_dims=True)
    return total if H.NORM == "L2Normalization" else total * (1 / H.DIM)


@triton.jit
def standardized(x: Pair, exists: tl.tensor, eps: float, H: Head) -> tuple[Pair, tl.tensor]:
    """Return the norm before its weight and bias, or 0 outside the tensor, and its factor."""
    first, second, inside = x.first, x.second, exists & within(H.DIM, H)
    if H.NORM == "LayerNorm":
        mean = _mean(first + second, H)
        first, second = tl.where(inside, first - mean, 0.0), tl.where(inside, second - mean, 0.0)
    rstd = tl.where(exists, tl.rsqrt(_mean(first * first + second * second, H) + eps), 0.0)
    return Pair(first * rstd, second * rstd), rstd


@triton.jit
def unstandardized(grad: Pair, standard: Pair, rstd: tl.tensor, H: Head) -> Pair:
    """Return the gradient of `standardized`'s input."""
    along = _mean(grad.first * standard.first + grad.second * standard.second, H)
    first, second = grad.first - standard.first * along, grad.second - standard.second * along
    if H.NORM == "LayerNorm":
        mean = _mean(grad.first + grad.second, H)
        first, second = first - mean, second - mean
    return Pair(first * rstd, second * rstd)


@triton.jit
def times(x: Pair, y: Pair) -> Pair:
    return Pair(x.first * y.first, x.second * y.second)


@triton.jit
def plus(x: Pair, y: Pair) -> Pair:
    return Pair(x.first + y.first, x.second + y.second)
