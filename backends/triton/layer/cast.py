"""Casting a linear layer's weight and bias in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.launch import launch

_BLOCK = 2048


def cast(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return copies in this dtype. The bias must have no more elements than the weight."""
    new_weight = weight.new_empty(weight.shape, dtype=dtype)
    new_bias = None if bias is None else bias.new_empty(bias.shape, dtype=dtype)
    of_bias = (None, None, 0) if bias is None else (bias.contiguous(), new_bias, bias.numel())
    of_weight, grid = (weight.contiguous(), new_weight, weight.numel()), weight.numel()
    launch(_cast_kernel, (triton.cdiv(grid, _BLOCK),), *of_weight, *of_bias, _BLOCK)
    return new_weight, new_bias


@triton.jit
def _cast_kernel(
    weight: tl.tensor, new_weight: tl.tensor, weights: tl.tensor,
    bias: tl.tensor, new_bias: tl.tensor, biases: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(new_weight + at, tl.load(weight + at, mask=at < weights), mask=at < weights)
    if bias is not None:
        tl.store(new_bias + at, tl.load(bias + at, mask=at < biases), mask=at < biases)
