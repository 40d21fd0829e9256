"""The forward kernel: a program owns a tile of queries and keeps an online softmax."""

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
from attn_dispatch.backends.triton.schedule import assign_tile
from attn_dispatch.backends.triton.scoring import LN_2, LOG2_E, finite, tile_scores, tile_weights


@triton.jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View, lse: tl.tensor,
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
    peak = tl.full([OWN], float("-inf"), tl.float32)
    total = tl.zeros([OWN], tl.float32)
    out = tl.zeros([OWN, tile_width(DIM_V)], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(walk, EDGE)):
            key = step_row(walk, step, OTHER, EDGE)
            k = load_rows(k_view, keys, head // GROUP, key, OTHER, DIM_QK, EDGE)
            v = load_rows(v_view, keys, head // GROUP, key, OTHER, DIM_V, EDGE)
            scores = tile_scores(q, k, reach, first, key, EDGE)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            shift = finite(new_peak) if EDGE else new_peak
            weights = tile_weights(scores, scale, shift[:, None])
            decay = tl.exp2(peak - shift)
            total = total * decay + tl.sum(weights, 1)
            out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
            peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    store_rows(out_view, queries, head, first, out * (1 / total)[:, None], DIM_V)
    rows = first + tl.arange(0, OWN)
    row_lse = tl.where(rows < queries.length, (peak + tl.log2(total)) * LN_2, float("-inf"))
    lse += statistics_offset(queries, head, heads, rows_q)
    tl.store(lse + rows, row_lse, mask=rows < queries.writable)
