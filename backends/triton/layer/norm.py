"""LayerNorm and RMSNorm, together with the sum that makes their input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.layer.sums import sum_partials
from attn_dispatch.backends.triton.tiles import cores

_TILE = 4096
_PER_WARP = 512
_BACKWARD_WARPS_PER_CORE = 16
"""So many fit in the registers. More programs would only leave more partial sums."""


def forward(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None,
    is_centered: bool, eps: float, weight_offset: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Return the norm of x, or with an update, the norm of their sum and then the sum."""
    x, rows, warps = x.contiguous(), *_tile_of(x)
    out, total = torch.empty_like(x), None if update is None else torch.empty_like(x)
    count = x.numel() // x.size(-1)
    launch(
        _norm_kernel, (triton.cdiv(count, rows),), x, *_contiguous(update, weight, bias), out,
        total, count, eps, weight_offset, is_centered, x.size(-1), rows, num_warps=warps,
    )  # fmt: skip
    return (out,) if total is None else (out, total)


def backward(
    grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor,
    has_bias: bool, is_centered: bool, eps: float, weight_offset: float,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Return the gradients of the norm's input x, which gains `grad_total`, and its parameters."""
    x, rows, warps = x.contiguous(), *_tile_of(x)
    count, dx = x.numel() // x.size(-1), torch.empty_like(x)
    programs = min(triton.cdiv(count, rows), cores(x.device) * _BACKWARD_WARPS_PER_CORE // warps)
    partials = x.new_empty((programs, 1 + has_bias, x.size(-1)), dtype=torch.float32)
    launch(
        _norm_backward_kernel, (programs,), *_contiguous(grad, grad_total, x, weight), dx, partials,
        count, eps, weight_offset, has_bias, is_centered, x.size(-1), rows, num_warps=warps,
    )  # fmt: skip
    sums = sum_partials(partials, weight.dtype)
    return dx, sums[0], sums[1] if has_bias else None


def _tile_of(x: Tensor) -> tuple[int, int]:
    """Return the rows and the warps of a program."""
    width = triton.next_power_of_2(x.size(-1))
    rows = max(_TILE // width, 1)
    return rows, rows * width // _PER_WARP


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


@triton.jit(do_not_specialize=("count",))
def _norm_kernel(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    total: tl.tensor, count: int, eps: float, weight_offset: float,
    IS_CENTERED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _tile_at(tl.program_id(0), count, DIM, ROWS)
    values = _load(x, at, inside)
    if update is not None:
        # The backward pass reads the rounded sum, so that is what is normalized.
        rounded = (values + _load(update, at, inside)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=inside)
        values = rounded.to(tl.float32)
    result, _ = _standardized(values, inside, eps, IS_CENTERED, DIM)
    result *= _parameter(weight, DIM) + weight_offset
    if bias is not None:
        result += _parameter(bias, DIM)
    tl.store(out + at, result, mask=inside)


@triton.jit(do_not_specialize=("count",))
def _norm_backward_kernel(
    grad: tl.tensor, grad_total: tl.tensor, x: tl.tensor, weight: tl.tensor, dx: tl.tensor,
    partials: tl.tensor, count: int, eps: float, weight_offset: float,
    HAS_BIAS: tl.constexpr, IS_CENTERED: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = triton.next_power_of_2(DIM)
    scale = _parameter(weight, DIM) + weight_offset
    of_weight, of_bias = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        at, inside = _tile_at(tile, count, DIM, ROWS)
        values, incoming = _load(x, at, inside), _load(grad, at, inside)
        # A load would not be moved up past the sums, so it is issued here.
        bypassing = 0.0 if grad_total is None else _load(grad_total, at, inside)
        standard, rstd = _standardized(values, inside, eps, IS_CENTERED, DIM)
        of_weight += incoming * standard
        of_bias += incoming
        scaled = incoming * scale
        result = scaled - standard * _mean(scaled * standard, DIM)
        if IS_CENTERED:
            result -= _mean(scaled, DIM)
        tl.store(dx + at, result * rstd + bypassing, mask=inside)

    columns = tl.arange(0, WIDTH)
    own = partials + tl.program_id(0) * (2 * DIM if HAS_BIAS else DIM) + columns
    tl.store(own, tl.sum(of_weight, 0), mask=columns < DIM)
    if HAS_BIAS:
        tl.store(own + DIM, tl.sum(of_bias, 0), mask=columns < DIM)


@triton.jit
def _tile_at(
    tile: tl.tensor, count: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    return rows * DIM + columns, (rows < count) & (columns < DIM)


@triton.jit
def _load(tensor: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(tensor + at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _parameter(tensor: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    return _load(tensor, columns, columns < DIM)


@triton.jit
def _mean(x: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) * (1 / DIM)


@triton.jit
def _standardized(
    x: tl.tensor, inside: tl.tensor, eps: float, IS_CENTERED: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows with a mean square of 1, or 0 outside the tensor, and the factor for that."""
    if IS_CENTERED:
        x = tl.where(inside, x - _mean(x, DIM), 0.0)
    rstd = tl.rsqrt(_mean(x * x, DIM) + eps)
    return tl.where(inside, x * rstd, 0.0), rstd
