"""A copy of the bias that a kernel can load 16 bytes at a time, along the side that it walks."""

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.pairs import (
    Pairs,
    TileCoord,
    has_unaligned_rows,
    load_pairs,
    pairs_of,
)
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import unexpanded

_FEWEST_QUERIES = 128
_MAX_SIZE_OVER_Q = 4
"""A bias is copied only if it takes at most this many times the bytes of q."""
_READS_TO_TRANSPOSE = 8
_BLOCK = 64


def is_worth_copying(call: Call, owns_keys: bool = False) -> bool:
    """Not for few queries, nor if the copy would make the call's memory quadratic."""
    if call.bias is None:
        return False
    bias, params = unexpanded(call.bias), call.params
    if bias.size(2) < _FEWEST_QUERIES or bias.size(3) == 1:
        return False
    reads = params.batch_size * params.num_heads // (bias.size(0) * bias.size(1))
    would_gain = has_unaligned_rows(bias) or (owns_keys and reads >= _READS_TO_TRANSPOSE)
    return would_gain and bias.nbytes <= _MAX_SIZE_OVER_Q * call.q.nbytes


class BiasCopy:
    """A buffer for one copy of a bias. A pass's kernels run in turn, so each can transpose it."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = unexpanded(bias)
        batch, heads, rows, columns = self._bias.shape
        self._buffer = bias.new_empty(batch * heads * _aligned(rows) * _aligned(columns))
        self._is_transposed: bool | None = None

    def aligned(self, transposed: bool) -> Tensor:
        """Return the copy of the bias, with its rows padded by zeros to a multiple of 16."""
        bias = self._bias.mT if transposed else self._bias
        batch, heads, rows, columns = bias.shape
        width = _aligned(columns)
        copy = self._buffer[: batch * heads * rows * width].view(batch, heads, rows, width)
        if transposed != self._is_transposed:
            self._is_transposed = transposed
            programs = batch * heads * -(-rows // _BLOCK) * -(-columns // _BLOCK)
            sizes = heads, rows, columns, width, _BLOCK
            launch(_copy_kernel, (programs,), copy, pairs_of(bias), *sizes)
        return copy


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


@triton.jit(do_not_specialize=("heads", "rows", "columns"))
def _copy_kernel(
    copy: tl.tensor, bias: Pairs, heads: int, rows: int, columns: int, width: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    across, down = tl.cdiv(columns, BLOCK), tl.cdiv(rows, BLOCK)
    column, row = tl.program_id(0) % across * BLOCK, tl.program_id(0) // across % down * BLOCK
    lane = (tl.program_id(0) // across // down).to(tl.int64)
    coord = TileCoord(lane // heads, lane % heads, row, column)
    values = load_pairs(bias, coord, rows, columns, BLOCK, BLOCK, True)
    row, column = (row + tl.arange(0, BLOCK))[:, None], (column + tl.arange(0, BLOCK))[None, :]
    tl.store(copy + (lane * rows + row) * width + column, values, (row < rows) & (column < width))
