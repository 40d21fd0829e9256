"""The small kernels around the backward kernel, which prepare its sums and read them out."""

import triton
import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import padded_width
from attn_dispatch.backends.hopper.device.sums import from_register_order, slot_of
from attn_dispatch.backends.triton.device.addressing import (
    Seqlens,
    View,
    find_sequence,
    load_rows,
    statistics_offset,
    store_rows,
    tile_width,
)
from attn_dispatch.backends.triton.device.schedule import numbered_tile
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.softmax import finite, to_exponent

CHUNK = tl.constexpr(64 * 16)
"""A tile of sums has a multiple of this many cells."""
_SIZES = "rows", "longest", "sequences", "heads", "count"


@triton.jit
def _assign_tile(
    number: tl.tensor, count: tl.tensor, seqlens: Seqlens, rows: tl.tensor, sequences: tl.tensor,
    heads: tl.tensor, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Neighbouring programs take the heads of the same rows, which are neighbours in memory."""
    per_sequence = count // sequences if seqlens.starts is None else count
    return numbered_tile(number, count, per_sequence, seqlens, rows, sequences, heads, BLOCK, False)


@triton.jit(do_not_specialize=("key_chunks", *_SIZES))
def prepare_kernel(
    out_view: View, dout_view: View, lse: tl.tensor, dlse: tl.tensor, deltas: tl.tensor,
    terms: tl.tensor, dq_sums: tl.tensor, key_sums: tl.tensor, key_chunks: int, counter: tl.tensor,
    scoring: Scoring,
    seqlens: Seqlens, rows: int, longest: int, sequences: int, heads: int, count: int,
    BLOCK: tl.constexpr, DIM_QK: tl.constexpr, DIM_V: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile's shifts and then its deltas to `terms`, and zero all sums and the counter."""
    number = tl.program_id(0)
    if number == 0:
        tl.store(counter, 0)
    for chunk in range(number, key_chunks, tl.num_programs(0)):
        tl.store(key_sums + tl.cast(chunk, tl.int64) * CHUNK + tl.arange(0, CHUNK), 0.0)
    if number >= count:  # Many keys may need more programs than a few queries have tiles.
        return
    index, head, first = _assign_tile(number, count, seqlens, rows, sequences, heads, BLOCK)
    queries = find_sequence(seqlens, index, sequences, rows, longest)
    if first < queries.length:
        out = load_rows(out_view, queries, head, first, BLOCK, DIM_V, True)
        dout = load_rows(dout_view, queries, head, first, BLOCK, DIM_V, True)
        row = tl.arange(0, BLOCK)
        at, live = (
            statistics_offset(queries, head, heads) + first + row,
            first + row < queries.length,
        )
        shift = to_exponent(finite(tl.load(lse + at, mask=live, other=0.0)), scoring)
        delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
        if deltas is not None:
            tl.store(deltas + at, delta, mask=live)
        if dlse is not None:
            delta -= tl.load(dlse + at, mask=live, other=0.0)
        slot = slot_of(seqlens, queries, sequences, head, heads, BLOCK) + first
        tl.store(terms + 2 * slot + row, shift)
        tl.store(terms + 2 * slot + BLOCK + row, delta)
        cells = tl.arange(0, BLOCK * tile_width(padded_width(DIM_QK)))
        inside = cells < BLOCK * padded_width(DIM_QK)
        tl.store(dq_sums + slot * padded_width(DIM_QK) + cells, 0.0, mask=inside)


@triton.jit(do_not_specialize=(*_SIZES, *(f"{size}_kv" for size in _SIZES)))
def read_out_kernel(
    dq_sums: tl.tensor, dq_view: View, scale: float,
    seqlens: Seqlens, rows: int, longest: int, sequences: int, heads: int, count: int,
    BLOCK: tl.constexpr,
    dk_sums: tl.tensor, dv_sums: tl.tensor, dk_view: View, dv_view: View,
    seqlens_kv: Seqlens, rows_kv: int, longest_kv: int, sequences_kv: int, heads_kv: int,
    count_kv: int, BLOCK_KV: tl.constexpr,
    DIM_QK: tl.constexpr, DIM_V: tl.constexpr,
) -> None:  # fmt: skip
    """Store the tiles of dQ, of dK and then of dV, as far as the grid reaches.

    One launch does all three, as a launch costs the host more than a small call costs the GPU.
    """
    number = tl.program_id(0)
    if number >= count + count_kv:
        _read_out(
            number - count - count_kv, dv_sums, dv_view, 1.0, seqlens_kv, rows_kv, longest_kv,
            sequences_kv, heads_kv, count_kv, BLOCK_KV, DIM_V,
        )  # fmt: skip
    elif number >= count:
        _read_out(
            number - count, dk_sums, dk_view, 1.0, seqlens_kv, rows_kv, longest_kv,
            sequences_kv, heads_kv, count_kv, BLOCK_KV, DIM_QK,
        )  # fmt: skip
    elif dq_sums is not None:
        _read_out(
            number, dq_sums, dq_view, scale, seqlens, rows, longest, sequences, heads, count,
            BLOCK, DIM_QK,
        )  # fmt: skip


@triton.jit
def _read_out(
    number: tl.tensor, sums: tl.tensor, view: View, factor: float,
    seqlens: Seqlens, rows: tl.tensor, longest: tl.tensor, sequences: tl.tensor, heads: tl.tensor,
    count: tl.tensor, BLOCK: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Store a tile of a gradient, which is its sums times a factor."""
    index, head, first = _assign_tile(number, count, seqlens, rows, sequences, heads, BLOCK)
    sequence = find_sequence(seqlens, index, sequences, rows, longest)
    slot = slot_of(seqlens, sequence, sequences, head, heads, BLOCK) + first
    cells = tl.arange(0, 64 * tile_width(DIM))
    filled = tl.where(first < sequence.length, 64 * padded_width(DIM), 0)
    for ROW in tl.static_range(0, BLOCK, 64):
        values = tl.load(sums + (slot + ROW) * padded_width(DIM) + cells, cells < filled, other=0.0)
        store_rows(view, sequence, head, first + ROW, from_register_order(values * factor), DIM)
