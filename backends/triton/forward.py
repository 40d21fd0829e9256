"""The forward kernel: a program owns a tile of queries and keeps an online softmax."""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.addressing import (
    View,
    find_sequence,
    live_rows,
    load_rows,
    statistics_offset,
    store_rows,
    tile_width,
)
from attn_dispatch.backends.triton.arguments import UNSPECIALIZED
from attn_dispatch.backends.triton.dropout import Dropout, drop, load_words, rescale
from attn_dispatch.backends.triton.masking import find_reach, hide, tile_of
from attn_dispatch.backends.triton.pairs import Pairs, Place
from attn_dispatch.backends.triton.schedule import assign_tile
from attn_dispatch.backends.triton.scoring import (
    Scoring,
    exponents,
    finite,
    power,
    tile_scores,
    tile_weights,
    to_logit,
)
from attn_dispatch.backends.triton.summary import Summary
from attn_dispatch.backends.triton.walk import plan_walk, step_count, step_row


@triton.jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, max_logit: tl.tensor, summary: Summary,
    scoring: Scoring, bias: Pairs, hidden: Pairs, dropout: Dropout,
    starts_q: tl.tensor, used_q: tl.tensor, starts_kv: tl.tensor, used_kv: tl.tensor,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int,
    GROUP: tl.constexpr, DIM_QK: tl.constexpr, DIM_V: tl.constexpr, PRECISION: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    index, head, first = assign_tile(starts_q, rows_q, sequences, heads, OWN, True)
    queries = find_sequence(starts_q, used_q, index, sequences, rows_q, longest_q)
    keys = find_sequence(starts_kv, used_kv, index, sequences, rows_kv, longest_kv)
    reach = find_reach(left, right, bottom_right, queries.length, keys.length)
    walk = plan_walk(reach, hidden, summary, q_view, queries, head, first, OWN, OTHER)

    q = load_rows(q_view, queries, head, first, OWN, DIM_QK, True)
    q_words = load_words(dropout, queries, head, heads, first, OWN, False)
    peak = tl.full([OWN], float("-inf"), tl.float32)
    total = tl.zeros([OWN], tl.float32)
    out = tl.zeros([OWN, tile_width(DIM_V)], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(walk, EDGE)):
            key = step_row(walk, summary, step, OTHER, EDGE)
            place = Place(queries.number, head, first, key)
            k = load_rows(k_view, keys, head // GROUP, key, OTHER, DIM_QK, EDGE)
            v = load_rows(v_view, keys, head // GROUP, key, OTHER, DIM_V, EDGE)
            k_words = load_words(dropout, keys, head // GROUP, heads // GROUP, key, OTHER, True)
            biases = tile_of(bias, reach, place, OWN, OTHER, EDGE)
            flags = tile_of(hidden, reach, place, OWN, OTHER, True) if EDGE else 0

            scores, _ = tile_scores(q, k, biases, scoring, reach, place, PRECISION)
            if EDGE:
                scores = hide(scores, reach, place, flags, k_view, keys)
            new_peak = tl.maximum(peak, exponents(tl.max(scores, 1), scoring))
            shift = finite(new_peak) if EDGE or scoring.has_bias is not None else new_peak
            weights = tile_weights(scores, scoring, shift[:, None])
            decay = power(peak - shift, scoring)
            total = total * decay + tl.sum(weights, 1)
            kept = drop(weights, dropout, q_words, k_words).to(v.dtype)
            out = tl.dot(kept, v, out * decay[:, None], input_precision=PRECISION)
            peak = new_peak

    live = live_rows(q_view, queries, first, OWN)
    peak = tl.where(live, to_logit(peak, scoring), float("-inf"))
    total = tl.where(live & (total != 0), total, 1.0)
    row_lse, share = peak + tl.log(total), 1 / total
    if max_logit is not None:
        tl.atomic_max(max_logit + head, tl.max(peak), sem="relaxed")
    if sinks is not None:
        row_lse, share = _absorb(tl.load(sinks + head), row_lse, share)
    store_rows(out_view, queries, head, first, out * rescale(share, dropout)[:, None], DIM_V)
    rows = first + tl.arange(0, OWN)
    lse += statistics_offset(queries, head, heads)
    tl.store(lse + rows, row_lse, mask=rows < queries.writable)


@triton.jit
def _absorb(sink: tl.tensor, lse: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.maximum(lse, sink)
    of_keys = tl.exp(lse - finite(top))
    total = tl.maximum(of_keys + tl.exp(sink - finite(top)), 1.0)
    return top + tl.log(total), share * of_keys / total
