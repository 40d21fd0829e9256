"""The backward kernels. One program sums each gradient element, so they are deterministic."""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.addressing import (
    View,
    find_sequence,
    load_rows,
    statistics_offset,
    store_rows,
    tile_width,
)
from attn_dispatch.backends.triton.geometry import UNSPECIALIZED
from attn_dispatch.backends.triton.masking import find_reach, plan_walk, step_count, step_row
from attn_dispatch.backends.triton.row_terms import (
    load_row_terms,
    locate_row_terms,
    store_row_terms,
)
from attn_dispatch.backends.triton.schedule import assign_tile
from attn_dispatch.backends.triton.scoring import LOG2_E, finite, tile_scores, tile_weights


@triton.jit(do_not_specialize=UNSPECIALIZED)
def dq_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View, dout_view: View, dq_view: View,
    lse: tl.tensor, dlse: tl.tensor, deltas: tl.tensor, terms: tl.tensor,
    starts_q: tl.tensor, used_q: tl.tensor, starts_kv: tl.tensor, used_kv: tl.tensor,
    rows_q: int, rows_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, scale: float,
    GROUP: tl.constexpr, DIM_QK: tl.constexpr, DIM_V: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    index, head, first = assign_tile(starts_q, rows_q, sequences, heads, OWN, True)
    queries = find_sequence(starts_q, used_q, index, rows_q)
    keys = find_sequence(starts_kv, used_kv, index, rows_kv)
    reach = find_reach(left, right, bottom_right, queries.length, keys.length)
    walk = plan_walk(reach, first, OWN, OTHER)

    q = load_rows(q_view, queries, head, first, OWN, DIM_QK, True)
    dout = load_rows(dout_view, queries, head, first, OWN, DIM_V, True)
    out = load_rows(out_view, queries, head, first, OWN, DIM_V, True)
    rows = first + tl.arange(0, OWN)
    live, at = rows < queries.length, statistics_offset(queries, head, heads, rows_q) + rows
    shift = finite(tl.load(lse + at, mask=live, other=0.0)) * LOG2_E
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
    if dlse is not None:
        delta -= tl.load(dlse + at, mask=live, other=0.0)
    terms, stride = locate_row_terms(terms, starts_q, queries, index, sequences, heads, rows_q)
    store_row_terms(terms + head * stride, rows, queries.length, shift, delta)

    dq = tl.zeros([OWN, tile_width(DIM_QK)], tl.float32)
    exact_delta = tl.zeros([OWN], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(walk, EDGE)):
            key = step_row(walk, step, OTHER, EDGE)
            k = load_rows(k_view, keys, head // GROUP, key, OTHER, DIM_QK, EDGE)
            v = load_rows(v_view, keys, head // GROUP, key, OTHER, DIM_V, EDGE)
            scores = tile_scores(q, k, reach, first, key, EDGE)
            dweights = tl.dot(dout, tl.trans(v))
            weights = tile_weights(scores, scale, shift[:, None])
            if deltas is not None:
                exact_delta += tl.sum(weights * dweights, 1)
            dq = tl.dot((weights * (dweights - delta[:, None])).to(k.dtype), k, dq)
    store_rows(dq_view, queries, head, first, dq * scale, DIM_QK)
    if deltas is not None:
        tl.store(deltas + at, exact_delta, mask=live)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def dkdv_kernel(
    q_view: View, k_view: View, v_view: View, dout_view: View, dk_view: View, dv_view: View,
    terms: tl.tensor,
    starts_q: tl.tensor, used_q: tl.tensor, starts_kv: tl.tensor, used_kv: tl.tensor,
    rows_q: int, rows_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, scale: float,
    GROUP: tl.constexpr, DIM_QK: tl.constexpr, DIM_V: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """Owns a tile of keys, and walks over the queries of every head in its group."""
    index, head_kv, first = assign_tile(starts_kv, rows_kv, sequences, heads // GROUP, OWN, False)
    queries = find_sequence(starts_q, used_q, index, rows_q)
    keys = find_sequence(starts_kv, used_kv, index, rows_kv)
    reach = find_reach(right, left, bottom_right, keys.length, queries.length)
    walk = plan_walk(reach, first, OWN, OTHER)

    k = load_rows(k_view, keys, head_kv, first, OWN, DIM_QK, True)
    v = load_rows(v_view, keys, head_kv, first, OWN, DIM_V, True)
    terms, stride = locate_row_terms(terms, starts_q, queries, index, sequences, heads, rows_q)
    dk = tl.zeros([OWN, tile_width(DIM_QK)], tl.float32)
    dv = tl.zeros([OWN, tile_width(DIM_V)], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(walk, EDGE) * GROUP):
            head, query = head_kv * GROUP + step % GROUP, step_row(walk, step // GROUP, OTHER, EDGE)
            q = load_rows(q_view, queries, head, query, OTHER, DIM_QK, EDGE)
            dout = load_rows(dout_view, queries, head, query, OTHER, DIM_V, EDGE)
            shift, delta = load_row_terms(terms + head * stride, query, queries.length, OTHER, EDGE)

            scores = tile_scores(k, q, reach, first, query, EDGE)
            dweights = tl.dot(v, tl.trans(dout))
            weights = tile_weights(scores, scale, shift[None, :])
            dv = tl.dot(weights.to(dout.dtype), dout, dv)
            dk = tl.dot((weights * (dweights - delta[None, :])).to(q.dtype), q, dk)
    store_rows(dk_view, keys, head_kv, first, dk * scale, DIM_QK)
    store_rows(dv_view, keys, head_kv, first, dv, DIM_V)
