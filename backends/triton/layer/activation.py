"""An MLP's activation, gated or not, with one kernel for each pass."""

from math import pi, sqrt

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.launch import launch

_COLUMNS = 1024
_GELU_LINEAR = tl.constexpr(2 * sqrt(2 / pi))
_GELU_CUBIC = tl.constexpr(2 * sqrt(2 / pi) * 0.044715)
"""GELU's tanh form is x * sigmoid(linear * x + cubic * x**3)."""


def activate(
    x: Tensor, grad: Tensor | None, function: str, is_gated: bool,
    alpha: float, limit: float | None, offset: float,
) -> Tensor:  # fmt: skip
    """Return the activation of x, or with the gradient of that, the gradient of x."""
    x, width = x.contiguous(), x.size(-1) // (1 + is_gated)
    out = x.new_empty((*x.shape[:-1], width) if grad is None else x.shape)
    columns = min(triton.next_power_of_2(width), _COLUMNS)
    grid = (x.numel() // x.size(-1) * triton.cdiv(width, columns),)
    tensors = x, None if grad is None else grad.contiguous(), out
    constants = function, is_gated, width, columns
    launch(_activation_kernel, grid, *tensors, alpha, limit, offset, *constants)
    return out


@triton.jit
def _activation_kernel(
    x: tl.tensor, grad: tl.tensor, out: tl.tensor, alpha: float, limit: tl.tensor, offset: float,
    FUNCTION: tl.constexpr, IS_GATED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    in_x, in_result = row * (2 * WIDTH if IS_GATED else WIDTH) + columns, row * WIDTH + columns

    gate = tl.load(x + in_x, mask=inside).to(tl.float32)
    value = tl.load(x + in_x + WIDTH, mask=inside).to(tl.float32) if IS_GATED else 1.0
    if limit is not None:
        is_gate_cut, is_value_cut = gate > limit, tl.abs(value) > limit
        gate = tl.where(is_gate_cut, limit, gate)
        value = tl.where(is_value_cut, tl.where(value < 0, -limit, limit), value) + offset
    activated, slope = _value_and_slope(gate, alpha, FUNCTION)
    if grad is None:
        tl.store(out + in_result, activated * value, mask=inside)
    else:
        incoming = tl.load(grad + in_result, mask=inside).to(tl.float32)
        of_gate, of_value = incoming * value * slope, incoming * activated
        if limit is not None:
            of_gate = tl.where(is_gate_cut, 0.0, of_gate)
            of_value = tl.where(is_value_cut, 0.0, of_value)
        tl.store(out + in_x, of_gate, mask=inside)
        if IS_GATED:
            tl.store(out + in_x + WIDTH, of_value, mask=inside)


@triton.jit
def _value_and_slope(
    x: tl.tensor, alpha: float, FUNCTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if FUNCTION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif FUNCTION == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif FUNCTION == "sigmoid":
        value = tl.sigmoid(x)
        slope = value * (1 - value)
    else:
        if FUNCTION == "gelu":
            logit = x * (_GELU_LINEAR + _GELU_CUBIC * x * x)
            of_logit = _GELU_LINEAR + 3 * _GELU_CUBIC * x * x
        else:
            logit, of_logit = alpha * x, alpha
        share = tl.sigmoid(logit)
        value = x * share
        slope = share + value * (1 - share) * of_logit
    return value, slope
