"""FP8 operands: their descales, and the dtypes that their products are taken in."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.call import Call

_FP16_TARGET = tl.constexpr(2.0**14)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_ELEMENTS_PER_PROGRAM = 8192


class Descales(NamedTuple):
    """Each of q, k and v has None, or fp32 factors and the stride from one KV head to the next."""

    q: Any
    q_stride: Any
    k: Any
    k_stride: Any
    v: Any
    v_stride: Any


def descales_of(call: Call) -> Descales:
    return Descales(*_factors(call.q_descale), *_factors(call.k_descale), *_factors(call.v_descale))


def _factors(descale: Tensor | None) -> tuple[Tensor | None, int | None]:
    if descale is None:
        return None, None
    descale = descale.float()
    return descale, descale.stride(0) * (descale.numel() > 1)


@triton.jit
def _descale(factors: tl.tensor, stride: tl.tensor, head_kv: tl.tensor) -> tl.tensor:
    return 1.0 if factors is None else tl.load(factors + head_kv * stride)


@triton.jit
def score_descale(descales: Descales, head_kv: tl.tensor) -> tl.tensor:
    of_q = _descale(descales.q, descales.q_stride, head_kv)
    return of_q * _descale(descales.k, descales.k_stride, head_kv)


@triton.jit
def value_descale(descales: Descales, head_kv: tl.tensor) -> tl.tensor:
    return _descale(descales.v, descales.v_stride, head_kv)


@triton.jit
def as_operand(
    q: tl.tensor, keys: tl.tensor, descales: Descales, head_kv: tl.tensor, IN_FP8: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return q in the dtype that `keys` will be widened to, and the factor for their products.

    A GPU turns FP8 into fp16 several times faster than into bf16. So a bf16 query goes to fp16 too,
    exactly, once its row is scaled into that range by a power of two.
    """
    factor = score_descale(descales, head_kv)
    if keys.dtype.element_ty.is_fp8():
        if q.dtype == tl.bfloat16:
            wide = q.to(tl.float32)
            largest = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30).to(tl.int32, bitcast=True)
            power = (largest & _EXPONENT_BITS).to(tl.float32, bitcast=True)[:, None]
            q, factor = (
                (wide * (_FP16_TARGET / power)).to(tl.float16),
                factor * power / _FP16_TARGET,
            )
        elif q.dtype.is_fp8() and not (IN_FP8 and q.shape[1] >= 32):
            q = q.to(tl.float16)
    return q, factor


@triton.jit
def widen_values(v: tl.tensor, q: tl.tensor) -> tl.tensor:
    """Weights are never rounded to FP8, so values are widened even for FP8 queries."""
    return v.to(tl.float16) if q.dtype.is_fp8() else v.to(q.dtype)


def dequantize(rows: Tensor, descale: Tensor | None) -> Tensor:
    """Gapless [batch, rows, heads, dim] in FP8 to bf16, in one pass."""
    out = torch.empty_like(rows, dtype=torch.bfloat16)
    factors, stride = _factors(descale)
    groups = 1 if descale is None else descale.numel()
    group_size = None if groups == 1 else rows.stride(2) * (rows.size(2) // groups)
    arguments = rows, out, factors, stride, rows.numel(), group_size, groups, _ELEMENTS_PER_PROGRAM
    launch(_dequantize_kernel, (triton.cdiv(rows.numel(), _ELEMENTS_PER_PROGRAM),), *arguments)
    return out


@triton.jit
def _dequantize_kernel(
    source: tl.tensor, out: tl.tensor, factors: tl.tensor, stride: tl.tensor,
    size: tl.tensor, group_size: tl.tensor, groups: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    factor = _descale(factors, stride, 0 if group_size is None else at // group_size % groups)
    values = tl.load(source + at, mask=at < size).to(tl.float32) * factor
    tl.store(out + at, values.to(tl.bfloat16), mask=at < size)
