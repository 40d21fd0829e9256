"""Adding 16-bit rows to an fp32 total in one pass, where PyTorch would take up to four."""

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.addressing import View, tile_width, view_of

_ELEMENTS = 2048


def accumulate(total: Tensor, index: Tensor | None, part: Tensor, share: Tensor | None) -> None:
    """total[:, index] += part; or with `share`, [batch, heads, rows], a lerp toward the part."""
    batch, rows, heads, dim = part.shape
    block, vectors = max(_ELEMENTS // tile_width(dim), 1), batch * rows * heads
    share = None if share is None else share.contiguous()
    _accumulate_kernel[(-(-vectors // block),)](
        view_of(total), index, view_of(part), share, vectors, rows, heads, dim, block
    )


@triton.jit
def _pointers(
    view: View, batch: tl.tensor, row: tl.tensor, head: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    vectors = batch * view.batch_stride + row * view.row_stride + head * view.head_stride
    return view.data + vectors[:, None] + columns * view.column_stride


@triton.jit(do_not_specialize=("vectors", "rows"))
def _accumulate_kernel(
    total: View, index: tl.tensor, part: View, share: tl.tensor, vectors: tl.tensor,
    rows: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, head, exists = (vector // HEADS).to(tl.int32), vector % HEADS, vector < vectors
    batch, row = (token // rows).to(tl.int64), (token % rows).to(tl.int64)
    columns = tl.arange(0, tile_width(DIM))[None, :]
    inside = exists[:, None] & (columns < DIM)
    added = tl.load(_pointers(part, batch, row, head, columns), mask=inside).to(tl.float32)
    place = row if index is None else tl.load(index + row, mask=exists, other=0)
    pointers = _pointers(total, batch, place, head, columns)
    before = tl.load(pointers, mask=inside)
    if share is not None:
        weight = tl.load(share + (batch * HEADS + head) * rows + row, mask=exists)
        added = weight[:, None] * (added - before)
    tl.store(pointers, before + added, mask=inside)
