"""The forward kernel for few queries, whose time goes into reading the keys and values.

A tile's rows are the heads of one KV group, token after token, so a group reads its keys once.
A program takes one piece of them.
"""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.addressing import (
    Sequence,
    View,
    find_sequence,
    load_rows,
    statistics_offset,
    tile_width,
)
from attn_dispatch.backends.triton.arguments import UNSPECIALIZED
from attn_dispatch.backends.triton.dropout import Dropout
from attn_dispatch.backends.triton.fp8 import Descales, as_operand, half_of, value_descale
from attn_dispatch.backends.triton.masking import Reach, find_reach, hide, tile_of
from attn_dispatch.backends.triton.pairs import Pairs, Place
from attn_dispatch.backends.triton.scoring import Scoring, tile_scores
from attn_dispatch.backends.triton.softmax import absorb, add_tile, conclude
from attn_dispatch.backends.triton.splits import MAX_SEQUENCES, Parts, find_piece


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "tokens", "wanted", "fewest"))
def decode_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, descales: Descales, parts: Parts,
    tokens: tl.tensor, wanted: tl.tensor, fewest: tl.tensor,
    scoring: Scoring, bias: Pairs, hidden: Pairs, dropout: Dropout,
    starts_q: tl.tensor, used_q: tl.tensor, starts_kv: tl.tensor, used_kv: tl.tensor,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int,
    GROUP: tl.constexpr, DIM_QK: tl.constexpr, DIM_V: tl.constexpr, PRECISION: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence has at most `tokens` queries. A piece has at least `fewest` steps."""
    # Neighbouring programs read the same keys, or the other heads of the same rows.
    tiles = tl.cdiv(tokens * GROUP, OWN)
    tile, rest = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    head_kv, number = rest % (heads // GROUP), rest // (heads // GROUP)
    index, first_piece, pieces = number, number, 0 * number + 1
    if wanted > 1:
        every = tl.arange(0, MAX_SEQUENCES)
        safe = tl.minimum(every, sequences - 1)
        all_queries = find_sequence(starts_q, used_q, safe, sequences, rows_q, longest_q)
        all_keys = find_sequence(starts_kv, used_kv, safe, sequences, rows_kv, longest_kv)
        reaches = find_reach(left, right, bottom_right, all_queries.length, all_keys.length)
        _, all_steps = _steps_for(reaches, 0, tokens - 1, OTHER)
        index, first_piece, pieces = find_piece(
            number, all_steps, every < sequences, wanted, fewest
        )
    if index >= sequences:
        return

    queries = find_sequence(starts_q, used_q, index, sequences, rows_q, longest_q)
    keys = find_sequence(starts_kv, used_kv, index, sequences, rows_kv, longest_kv)
    reach = find_reach(left, right, bottom_right, queries.length, keys.length)
    lowest, steps = _steps_for(reach, tile * OWN // GROUP, (tile * OWN + OWN - 1) // GROUP, OTHER)
    piece = number - first_piece
    lowest += (piece * (steps // pieces) + tl.minimum(piece, steps % pieces)) * OTHER
    steps = steps // pieces + (piece < steps % pieces).to(tl.int32)

    rows = tile * OWN + tl.arange(0, OWN)
    token, head = rows // GROUP, head_kv * GROUP + rows % GROUP
    live = token < queries.length
    if q_view.padding is not None:
        padding = q_view.padding + queries.number * queries.longest + token
        live = tl.load(padding, mask=live, other=1) == 0
    pointers, inside = _group_rows(q_view, queries, token, head, live, DIM_QK)
    q = tl.load(pointers, mask=inside, other=0.0)
    q, factor = as_operand(q, k_view.data, descales, head_kv, False)

    peak = tl.full([OWN], float("-inf"), tl.float32)
    total = tl.zeros([OWN], tl.float32)
    IN_PAIRS: tl.constexpr = v_view.data.dtype.element_ty == tl.int16
    COLUMNS: tl.constexpr = DIM_V // 2 if IN_PAIRS else DIM_V
    out = tl.zeros([OWN, tile_width(COLUMNS)], tl.float32)
    odd = out
    for step in range(steps):
        key = lowest + step * OTHER
        place = Place(queries.number, head[:, None], token, key)
        k = load_rows(k_view, keys, head_kv, key, OTHER, DIM_QK, True).to(q.dtype)
        v = load_rows(v_view, keys, head_kv, key, OTHER, COLUMNS, True)
        biases = tile_of(bias, reach, place, OWN, OTHER, True)
        flags = tile_of(hidden, reach, place, OWN, OTHER, True)

        scores, _dcap = tile_scores(q, k, biases, scoring, reach, place, PRECISION, factor)
        scores = hide(scores, reach, place, flags, k_view, keys)
        weights, decay, peak, total = add_tile(scores, peak, total, scoring, True)
        weights = weights.to(q.dtype)
        if IN_PAIRS:
            odd = tl.dot(weights, half_of(v, True), odd * decay[:, None])
            v = half_of(v, False)
        out = tl.dot(weights, v.to(q.dtype), out * decay[:, None], input_precision=PRECISION)
    if IN_PAIRS:
        out = tl.interleave(out, odd)

    _peak, row_lse, share = conclude(peak, total, live, scoring)
    if sinks is not None:
        sink = tl.where(piece == 0, tl.load(sinks + head).to(tl.float32), float("-inf"))
        row_lse, share = absorb(sink, row_lse, share)
    out = tl.where(live[:, None], out * (share * value_descale(descales, head_kv))[:, None], 0.0)
    written = token < tl.minimum(queries.writable, tokens)
    if pieces == 1:
        targets, kept = _group_rows(out_view, queries, token, head, written, DIM_V)
        tl.store(targets, out.to(out_view.data.dtype.element_ty), mask=kept)
        tl.store(lse + statistics_offset(queries, head, heads) + token, row_lse, mask=written)
    else:
        at = (number.to(tl.int64) * tokens + token) * heads + head
        _store_part(parts, at, out, row_lse, written, DIM_V)
    if (piece == 0) & (tile == 0) & (head_kv == 0):
        tl.store(parts.ranges + 2 * index, first_piece)
        tl.store(parts.ranges + 2 * index + 1, first_piece + pieces)


@triton.jit
def _steps_for(
    reach: Reach, first: tl.tensor, last: tl.tensor, OTHER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The lowest key that some of these queries see, and the steps from there to the highest."""
    last = tl.minimum(last, reach.own_length - 1)
    lowest = tl.maximum(first + reach.low, 0)
    stop = tl.minimum(last + reach.high + 1, reach.other_length)
    return lowest, tl.where(first <= last, tl.cdiv(tl.maximum(stop - lowest, 0), OTHER), 0)


@triton.jit
def _group_rows(
    view: View,
    sequence: Sequence,
    token: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to one head of one token in each row, and their mask."""
    rows = sequence.batch * view.batch_stride + (sequence.start + token) * view.row_stride
    rows += head.to(tl.int64) * view.head_stride
    columns = tl.arange(0, tile_width(DIM))[None, :]
    pointers = view.data + (rows[:, None] + columns.to(tl.int64) * view.column_stride)
    return pointers, wanted[:, None] & (columns < DIM)


@triton.jit
def _store_part(
    parts: Parts,
    at: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    written: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    columns = tl.arange(0, out.shape[1])[None, :]
    tl.store(parts.out + at[:, None] * DIM + columns, out, mask=written[:, None] & (columns < DIM))
    tl.store(parts.lse + at, lse, mask=written)
