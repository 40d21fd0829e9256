"""A kernel that writes only the dead rows of a result, so its cost follows their number."""

from collections import abc
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.addressing import (
    NO_VIEW,
    Seqlens,
    View,
    find_sequence,
    tile_width,
    view_of,
)
from attn_dispatch.backends.triton.device.masking import find_band
from attn_dispatch.backends.triton.device.ptx import await_earlier_kernels, let_next_kernel_start
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.call import Sequences
from attn_dispatch.core.mask import OPEN, Band
from attn_dispatch.core.recording import run_or_replay

NO_BAND = Band(OPEN, OPEN, False)
_PROGRAMS = 2048
_ELEMENTS_PER_STEP = 4096


def clear_rows(
    own: Sequences,
    other: Sequences,
    band: Band,
    tensors: abc.Sequence[Tensor],
    lse: Tensor | None,
    overlaps: bool = False,
) -> None:
    """Write 0 to the dead rows of `tensors`, one or two of them, and -inf to those of `lse`.

    If it `overlaps`, it may start while the kernel before it runs, which must not write those rows.
    """
    longest, other_longest = own.max_length, other.max_length

    def run(*given: Any) -> None:
        *tensors, lse, starts, used, other_starts, other_used = given
        sides = Sequences(starts, used, longest), Sequences(other_starts, other_used, other_longest)
        _clear(*sides, band, tensors, lse, overlaps)

    inputs = *tensors, lse, own.starts, own.used, other.starts, other.used
    run_or_replay((band, other_longest, len(tensors), overlaps), inputs, run)


def _clear(
    own: Sequences,
    other: Sequences,
    band: Band,
    tensors: abc.Sequence[Tensor],
    lse: Tensor | None,
    overlaps: bool,
) -> None:
    first, second = tensors[0], tensors[-1]
    batch, rows, heads, _ = first.shape
    sequences = batch if own.starts is None else own.starts.numel() - 1
    unbounded = rows + other.max_length if other.starts is None else 2**29
    behind, ahead = band.reach(unbounded)
    block = max(_ELEMENTS_PER_STEP // tile_width(max(first.size(3), second.size(3))), 1)
    programs = min(_PROGRAMS, batch * rows * heads // block)
    launch(
        _clear_kernel,
        (sequences, max(programs // sequences, 1)),
        view_of(first),
        view_of(second) if len(tensors) > 1 else NO_VIEW,
        lse,
        Seqlens(own.starts, own.used),
        Seqlens(other.starts, other.used),
        rows,
        other.max_length if other.starts is None else unbounded,
        heads,
        min(behind, unbounded),
        min(ahead, unbounded),
        int(band.bottom_right),
        first.size(3),
        second.size(3),
        block,
        overlaps,
        launch_pdl=overlaps,
    )


@triton.jit
def _zero(
    view: View,
    batch: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    dead: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    columns = tl.arange(0, tile_width(DIM))[None, :]
    pointers = (
        view.data + batch * view.batch_stride + row * view.row_stride + head * view.head_stride
    )
    tl.store(
        pointers[:, None] + columns * view.column_stride, 0.0, mask=dead[:, None] & (columns < DIM)
    )


@triton.jit(do_not_specialize=("rows", "other_rows", "heads", "behind", "ahead", "bottom_right"))
def _clear_kernel(
    first_view: View, second_view: View, lse: tl.tensor, seqlens: Seqlens, other_seqlens: Seqlens,
    rows: int, other_rows: int, heads: tl.tensor, behind: int, ahead: int, bottom_right: int,
    FIRST_DIM: tl.constexpr, SECOND_DIM: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    if OVERLAPS:
        let_next_kernel_start()
    index, sequences = tl.program_id(0), tl.num_programs(0)
    own = find_sequence(seqlens, index, sequences, rows, rows)
    other = find_sequence(other_seqlens, index, sequences, other_rows, other_rows)
    band = find_band(behind, ahead, bottom_right, own.length, other.length)
    live_begin = tl.minimum(tl.maximum(-band.high, 0), own.length)
    live_end = tl.minimum(other.length - band.low, own.length)
    live = tl.where(other.length > 0, tl.maximum(live_end - live_begin, 0), 0)

    # A packed sequence answers for the gap after it, and the first also for the one before it.
    begin, end = 0 * index, rows
    if seqlens.starts is not None:
        begin = tl.where(index == 0, 0, own.start.to(tl.int32))
        following = tl.minimum(tl.load(seqlens.starts + index + 1), rows)
        end = tl.where(index == sequences - 1, rows, following)

    count = (end - begin - live).to(tl.int64) * heads
    for at in range(tl.program_id(1).to(tl.int64) * BLOCK, count, tl.num_programs(1) * BLOCK):
        # One 64-bit division per step, not one per row.
        slots = (at % heads).to(tl.int32) + tl.arange(0, BLOCK)
        row, head = begin + at // heads + slots // heads, (slots % heads).to(tl.int64)
        row += tl.where(row < own.start + live_begin, 0, live)
        dead = row < end
        _zero(first_view, own.batch, row, head, dead, FIRST_DIM)
        if second_view.data is not None:
            _zero(second_view, own.batch, row, head, dead, SECOND_DIM)
        if lse is not None:
            tl.store(lse + (own.batch * heads + head) * rows + row, float("-inf"), mask=dead)
    if OVERLAPS:  # The next kernel waits only for this one.
        await_earlier_kernels()
