"""The fp32 buffers in which several programs add up a gradient.

They hold tiles of 64 rows in the order of a warpgroup's registers, so each thread adds whole
16-byte vectors and a warp adds to neighbouring addresses. The axes of a tile are, from the slowest:
groups of 8 columns, warps, the 8 rows of a warp's lanes, pairs of columns, a thread's two rows, and
the two columns of a pair.
"""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import Seqlens, Sequence


@triton.jit
def slot_of(
    seqlens: Seqlens, sequence: Sequence, sequences: tl.tensor, head: tl.tensor, heads: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a sequence's first row among the rows of whole tiles that `program_count` counts."""
    if seqlens.starts is None:
        tile = (sequence.number * heads + head) * tl.cdiv(sequence.rows, BLOCK)
    else:
        tile = tl.cast(head, tl.int64) * (sequence.rows // BLOCK + sequences)
        tile += sequence.start // BLOCK + sequence.number
    return tile * BLOCK


@triton.jit
def to_register_order(tile: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = tile.shape[1]
    axes = tile.reshape([4, 2, 8, WIDTH // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    return axes.reshape([64 * WIDTH])


@triton.jit
def from_register_order(values: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = values.shape[0] // 64
    axes = values.reshape([WIDTH // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5])
    return axes.reshape([64, WIDTH])
