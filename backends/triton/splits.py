"""Cutting each sequence's keys into pieces that fill the GPU, and merging the pieces' results.

The lengths live on the device and may be far from equal, so every program works out the plan from
them. The launch depends only on bounds, and a CUDA graph stays balanced as the lengths change.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attn_dispatch.backends.triton.addressing import (
    View,
    find_sequence,
    statistics_offset,
    tile_width,
)
from attn_dispatch.backends.triton.scoring import finite
from attn_dispatch.backends.triton.tiles import Tile
from attn_dispatch.core.call import Call

MAX_SEQUENCES = tl.constexpr(512)
"""More fill any GPU as they are."""
_PIECES_PER_STEP = tl.constexpr(32)
_MERGE_PROGRAMS = 2048
# A shorter piece would not pay for writing its result and reading it back.
_MIN_KEYS, _MIN_KEYS_PER_ROW = 256, 8


class Parts(NamedTuple):
    """Where the pieces of a sequence that is cut leave their results."""

    out: Any
    """fp32 [pieces, tokens, heads, d_v]."""
    lse: Any
    ranges: Any
    """int32 [b, 2]: each sequence's first piece, and the one after its last."""


class Plan(NamedTuple):
    wanted: int
    """About how many pieces to cut all the keys into. 0 leaves every sequence whole."""
    fewest: int
    """Steps in a piece."""
    bound: int
    """On the pieces of all sequences together. Each has at least one."""
    parts: Parts


class Piece(NamedTuple):
    sequence: tl.tensor
    first: tl.tensor
    """The number of the sequence's first piece, among those of all sequences."""
    count: tl.tensor


def plan(call: Call, wanted: int, tile: Tile) -> Plan:
    sequences, tokens = call.params.batch_size, call.queries.max_length
    fewest = triton.cdiv(max(_MIN_KEYS, _MIN_KEYS_PER_ROW * tile.own), tile.other)
    most_steps = triton.cdiv(call.params.keys_per_query + tokens - 1, tile.other)
    if wanted < 2 or most_steps < 2 * fewest or sequences > MAX_SEQUENCES.value:
        wanted = 0
    bound = sequences + max(wanted - 1, 0)
    rows = bound * tokens * call.q.size(2) if wanted else 0
    parts = Parts(
        call.q.new_empty(rows * call.v.size(3), dtype=torch.float32),
        call.q.new_empty(rows, dtype=torch.float32),
        call.q.new_empty(2 * sequences, dtype=torch.int32),
    )
    return Plan(wanted, fewest, bound, parts)


@triton.jit
def find_piece(
    number: tl.tensor, steps: tl.tensor, exists: tl.tensor, wanted: tl.tensor, fewest: tl.tensor
) -> Piece:
    """From each sequence's `steps`. A number beyond the last piece gives no valid sequence."""
    steps = tl.where(exists, steps, 0)
    size = tl.maximum(tl.cdiv(tl.sum(steps), wanted), fewest)
    counts = tl.where(exists, tl.maximum(steps // size, 1), 0)
    ends = tl.cumsum(counts)
    before = ends <= number
    count = tl.sum(tl.where(~before & (ends - counts <= number), counts, 0))
    return Piece(tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, counts, 0)), count)


def merge(call: Call, parts: Parts, out: View, lse: torch.Tensor) -> None:
    """With nothing to merge it only compiles, so that no later and longer step has to."""
    sequences, tokens, heads = call.params.batch_size, call.queries.max_length, call.q.size(2)
    programs = min(tokens * heads, -(-_MERGE_PROGRAMS // sequences)) if parts.lse.numel() else 0
    _merge_kernel[sequences, programs](
        parts, out, lse, call.starts_q, call.used_q, call.q.size(1), tokens, heads, call.v.size(3)
    )


@triton.jit(do_not_specialize=("rows_q", "tokens", "heads"))
def _merge_kernel(
    parts: Parts, out_view: View, lse: tl.tensor, starts_q: tl.tensor, used_q: tl.tensor,
    rows_q: int, tokens: tl.tensor, heads: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    begin, end = tl.load(parts.ranges + 2 * index), tl.load(parts.ranges + 2 * index + 1)
    queries = find_sequence(starts_q, used_q, index, tl.num_programs(0), rows_q, rows_q)
    rows = tl.where(end - begin > 1, tl.minimum(queries.writable, tokens) * heads, 0)
    columns = tl.arange(0, tile_width(DIM)).to(tl.int64)

    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        peak, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
        out = tl.zeros([tile_width(DIM)], tl.float32)
        for first in range(begin, end, _PIECES_PER_STEP):
            pieces = first + tl.arange(0, _PIECES_PER_STEP)
            at = pieces.to(tl.int64) * tokens * heads + row
            inside = (pieces < end)[:, None] & (columns < DIM)[None, :]
            outs = tl.load(parts.out + at[:, None] * DIM + columns[None, :], mask=inside, other=0.0)
            lses = tl.load(parts.lse + at, mask=pieces < end, other=float("-inf"))
            new_peak = tl.maximum(peak, tl.max(lses))
            shares, decay = tl.exp(lses - finite(new_peak)), tl.exp(peak - finite(new_peak))
            out = out * decay + tl.sum(outs * shares[:, None], 0)
            peak, total = new_peak, total * decay + tl.sum(shares)

        token, head = row // heads, (row % heads).to(tl.int64)
        corner = queries.batch * out_view.batch_stride + head * out_view.head_stride
        corner += (queries.start + token) * out_view.row_stride
        total = tl.where(total == 0, 1.0, total)
        out = (out / total).to(out_view.data.dtype.element_ty)
        tl.store(out_view.data + corner + columns * out_view.column_stride, out, mask=columns < DIM)
        tl.store(lse + statistics_offset(queries, head, heads) + token, peak + tl.log(total))
