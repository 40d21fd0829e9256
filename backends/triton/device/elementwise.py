"""The operations of a `Program` for which Triton's own operators mean something else."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice as cuda_library

from attn_dispatch.backends.triton.device.ptx import INTERPRETED, tanh_approx
from attn_dispatch.backends.triton.device.tensors import full

_EXPONENT_BITS = tl.constexpr(31)


class _InterpretedLibrary:
    """Triton's interpreter has no libdevice, so PyTorch computes each function on its arrays."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(torch, "round" if name == "rint" else name.removesuffix("_rn"))

        def apply(*operands: tl.tensor) -> tl.tensor:
            result = tl.where(True, operands[0], operands[-1])  # It has the shape of both.
            values = function(*(torch.tensor(x.handle.data) for x in operands))
            result.handle.data = values.expand(result.handle.data.shape).contiguous().numpy()
            return result

        return apply


libdevice: Any = _InterpretedLibrary() if INTERPRETED else cuda_library


@triton.jit
def tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT or INTERPRETED:
        # Near 0 the closed form cancels, and a large cap would magnify its error.
        square = x * x
        series = 62 / 2835 - square * (1382 / 155925)
        series = ((series * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
        fading = tl.exp(-2 * tl.abs(x))
        closed = tl.where(x < 0, -1.0, 1.0) * (1 - fading) / (1 + fading)
        result = tl.where(square < 0.125, x + x * square * series, closed)
    else:
        result = tanh_approx(x)
    return result


@triton.jit
def trunc_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divide integers toward zero. Hidden pairs are computed too, so a divisor of 0 counts as 1."""
    return x // _nonzero(y)


@triton.jit
def _nonzero(y: tl.tensor) -> tl.tensor:
    return y + (y == 0).to(y.dtype)


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return libdevice.fmod(x, y) if x.dtype.is_floating() else x % _nonzero(y)


@triton.jit
def _has_wrong_sign(rest: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (rest != 0) & ((rest < 0) != (y < 0))


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest = fmod(x, y)
    return tl.where(_has_wrong_sign(rest, y), rest + y, rest)


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest = fmod(x, y)
    if x.dtype.is_floating():
        # The floor of x / y would be wrong where that quotient rounds up to an integer.
        whole = libdevice.rint(libdevice.div_rn(tl.where(y == 0, x, x - rest), y))
    else:
        whole = trunc_divide(x, y)
    return whole - (_has_wrong_sign(rest, y) & (y != 0)).to(x.dtype)


@triton.jit
def integer_power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    result, square = full([], 1, x.dtype), x
    for BIT in tl.static_range(_EXPONENT_BITS):
        result = tl.where(y.to(tl.int32) >> BIT & 1 == 0, result, result * square)
        square *= square
    return result * ((y >= 0) | (x == 1) | (x.to(tl.int64) == -1)).to(x.dtype)


@triton.jit
def shift_left(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    return (x << (y & (BITS - 1))) * ((y >= 0) & (y < BITS)).to(x.dtype)


@triton.jit
def shift_right(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """A shift by the whole width or more leaves only the sign."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    return tl.where((y >= 0) & (y < BITS), x >> (y & (BITS - 1)), x >> (BITS - 1) >> 1)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    if x.dtype.is_floating():
        x = x.to(tl.float32).to(tl.int32, bitcast=True)
    return x < 0
