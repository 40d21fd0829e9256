"""Adding up the programs' partial gradients of a norm's parameters, in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.launch import launch

_ROWS, _COLUMNS = 128, 16


def sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum a contiguous tensor over its first axis. PyTorch's sum and cast cost the host more."""
    sums = partials.new_empty(partials.shape[1:], dtype=dtype)
    grid = (triton.cdiv(sums.numel(), _COLUMNS),)
    launch(_sums_kernel, grid, partials, sums, partials.size(0), sums.numel(), _ROWS, _COLUMNS)
    return sums


@triton.jit(do_not_specialize=("count",))
def _sums_kernel(
    partials: tl.tensor, sums: tl.tensor, count: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns[None, :] < WIDTH)
        total += tl.load(partials + rows * WIDTH + columns[None, :], mask=inside, other=0.0)
    tl.store(sums + columns, tl.sum(total, 0), mask=columns < WIDTH)
