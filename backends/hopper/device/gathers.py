"""Loading tiles without TMA, where a tile's rows are not evenly spaced.

Keys may lie in pages of any size, and a KV group's queries in several heads. Rows beyond a sequence
read as zeros, so a cache may hold NaN there.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import box_count, box_width
from attn_dispatch.backends.hopper.device.matrices import ROWS
from attn_dispatch.backends.hopper.gluon import Buffer, async_copy, gl, jit
from attn_dispatch.backends.triton.device.addressing import View, row_pointers
from attn_dispatch.backends.triton.device.groups import GroupTile, group_pointers


class KeyRows(NamedTuple):
    """Both are [keys, 1]."""

    starts: tl.tensor
    live: tl.tensor


@triton.constexpr_function
def _copy_layout(rows: int) -> Any:
    """Eight threads take 128 bytes of a row."""
    return gl.BlockedLayout([rows // 16, 8], [4, 8], [4, 1], [1, 0])


@jit
def locate_keys(view: View, tile: GroupTile, key: tl.tensor, HEIGHT: tl.constexpr) -> KeyRows:
    """Call it before waiting for a buffer, so that the pages are looked up meanwhile."""
    # Each thread finds one row for all. Otherwise this takes as many instructions as a softmax.
    starts = row_pointers(view, tile.keys, tile.head_kv, key, HEIGHT, 1)
    starts = gl.set_auto_layout(starts, gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1]))
    LAYOUT: tl.constexpr = _copy_layout(HEIGHT)
    live = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)) < tile.keys.length - key
    return KeyRows(gl.convert_layout(starts, LAYOUT), live[:, None])


@jit
def gather_keys(
    rows: KeyRows, buffers: Buffer, slot: tl.tensor, START: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Start to copy `DIM` columns, from `START` on, of a step's keys or values."""
    for BOX in tl.static_range(box_count(DIM)):
        columns = gl.arange(0, box_width(DIM), gl.SliceLayout(0, rows.starts.type.layout))[None, :]
        columns += BOX * box_width(DIM)
        box = buffers.index(slot * box_count(DIM) + BOX)
        async_copy(box, rows.starts + (START + columns), rows.live & (columns < DIM), ".cg")


@jit
def gather_queries(
    view: View, tile: GroupTile, buffers: Buffer, slot: tl.tensor,
    GROUP: tl.constexpr, START: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Start to copy `DIM` columns, from `START` on, of a warpgroup's queries."""
    WIDTH: tl.constexpr = box_width(DIM)
    for BOX in tl.static_range(box_count(DIM)):
        pointers, inside = group_pointers(
            view, tile, GROUP, ROWS, START + BOX * WIDTH, WIDTH, START + DIM, False
        )
        async_copy(
            buffers.index(slot * box_count(DIM) + BOX),
            gl.set_auto_layout(pointers, _copy_layout(ROWS)),
            gl.set_auto_layout(inside, _copy_layout(ROWS)),
            ".cg",
        )
