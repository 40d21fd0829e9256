"""The kernel of forward mode, which finds the output and its tangent in one pass over the keys.

With weights P and the logits' tangent T, the LSE's tangent is r = rowsum(P * T), and the output's
is (P * T) @ v + P @ v' - r * out. All three sums follow the online softmax.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.arguments import UNSPECIALIZED
from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    View,
    live_rows,
    load_keys_and_values,
    load_rows,
    statistics_offset,
    store_rows,
    tile_width,
)
from attn_dispatch.backends.triton.device.dropout import (
    Dropout,
    apply_dropout,
    load_words,
    scale_kept,
)
from attn_dispatch.backends.triton.device.masking import apply_mask, load_pair_tile
from attn_dispatch.backends.triton.device.mods import where_visible
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.products import add_row_products, add_weighted
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    find_query_tile,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import Scoring, tile_scores
from attn_dispatch.backends.triton.device.softmax import add_sink, finalize, finite, online_softmax


class Statistics(NamedTuple):
    lse: Any
    lse_tangent: Any
    sinks: Any
    sinks_tangent: Any


@triton.jit(do_not_specialize=UNSPECIALIZED)
def jvp_kernel(
    q_view: View, k_view: View, v_view: View, tq_view: View, tk_view: View, tv_view: View,
    bias_tangent: Pairs, out_view: View, tout_view: View, statistics: Statistics,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    """A name that begins with t is a tangent. With `NO_VIEW` for one, its product is left out."""
    head, first, queries, keys, band, tiles = find_query_tile(
        q_view, summary, horizons, hidden, seqlens_q, seqlens_kv, rows_q, rows_kv,
        longest_q, longest_kv, sequences, heads, left, right, bottom_right, config,
    )  # fmt: skip

    q = load_rows(q_view, queries, head, first, config.OWN, config.DIM_QK, True)
    if tq_view.data is not None:
        tq = load_rows(tq_view, queries, head, first, config.OWN, config.DIM_QK, True)
    head_kv, heads_kv = head // config.GROUP, heads // config.GROUP
    q_words = load_words(dropout, queries, head, heads, first, config.OWN, False)
    row_max = tl.full([config.OWN], float("-inf"), tl.float32)
    row_sum, trow_sum = tl.zeros([config.OWN], tl.float32), tl.zeros([config.OWN], tl.float32)
    out = tl.zeros([config.OWN, tile_width(config.DIM_V)], tl.float32)
    tout = tl.zeros([config.OWN, tile_width(config.DIM_V)], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(tiles, EDGE)):
            key = step_row(tiles, summary, step, config, EDGE)
            coord = TileCoord(queries.number, head, first, key)
            k, v = load_keys_and_values(
                k_view, v_view, keys, head_kv, key, config.OTHER, config.DIM_QK, config.DIM_V, EDGE
            )
            k_words = load_words(dropout, keys, head_kv, heads_kv, key, config.OTHER, True)
            biases = load_pair_tile(bias, band, coord, config.OWN, config.OTHER, EDGE)
            tbiases = load_pair_tile(bias_tangent, band, coord, config.OWN, config.OTHER, EDGE)
            flags = (
                load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True) if EDGE else 0
            )

            tscores = tl.zeros([config.OWN, config.OTHER], tl.float32)
            if tq_view.data is not None:
                tscores = add_row_products(tscores, tq, k, config.PRECISION)
            if tk_view.data is not None:
                tk = load_rows(tk_view, keys, head_kv, key, config.OTHER, config.DIM_QK, EDGE)
                tscores = add_row_products(tscores, q, tk, config.PRECISION)
            scores, slopes = tile_scores(q, k, biases, scoring, mods, band, coord, config.PRECISION)
            if EDGE:
                scores = apply_mask(scores, band, coord, flags, mods, k_view, keys)
            weights, row_scale, row_max, row_sum = online_softmax(
                scores, row_max, row_sum, scoring, EDGE
            )
            tscores *= where_visible(slopes, weights, mods) * scoring.scale
            if bias_tangent.data is not None:
                tscores += tl.where(weights == 0, 0.0, tbiases.to(tl.float32))
            tweights = weights * tscores
            trow_sum = trow_sum * row_scale + tl.sum(tweights, 1)

            kept = apply_dropout(weights, dropout, q_words, k_words)
            tkept = apply_dropout(tweights, dropout, q_words, k_words)
            out, tout = out * row_scale[:, None], tout * row_scale[:, None]
            out = add_weighted(out, kept, v, config.PRECISION)
            tout = add_weighted(tout, tkept, v, config.PRECISION)
            if tv_view.data is not None:
                tv = load_rows(tv_view, keys, head_kv, key, config.OTHER, config.DIM_V, EDGE)
                tout = add_weighted(tout, kept, tv, config.PRECISION)

    rows, live = first + tl.arange(0, config.OWN), live_rows(q_view, queries, first, config.OWN)
    at = statistics_offset(queries, head, heads) + rows
    final_scale, tlse = store_statistics(
        statistics, at, rows < queries.writable, head, live, row_max, row_sum, trow_sum, scoring
    )
    final_scale = scale_kept(final_scale, dropout)[:, None]
    store_rows(out_view, queries, head, first, out * final_scale, config.DIM_V)
    tout = (tout - tlse[:, None] * out) * final_scale
    store_rows(tout_view, queries, head, first, tout, config.DIM_V)


@triton.jit
def store_statistics(
    statistics: Statistics, at: tl.tensor, is_writable: tl.tensor, head: tl.tensor, live: tl.tensor,
    row_max: tl.tensor, row_sum: tl.tensor, trow_sum: tl.tensor, scoring: Scoring,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Store the LSE and its tangent. Return the factor that normalizes a row, and that tangent."""
    _, lse, final_scale = finalize(row_max, row_sum, live, scoring)
    if statistics.sinks is not None:
        sink = tl.load(statistics.sinks + head).to(tl.float32)
        lse, final_scale = add_sink(sink, lse, final_scale)
    tlse = tl.where(live, trow_sum * final_scale, 0.0)
    if statistics.sinks_tangent is not None:
        tlse += tl.exp(sink - finite(lse)) * tl.load(statistics.sinks_tangent + head).to(tl.float32)
    tl.store(statistics.lse + at, lse, mask=is_writable)
    tl.store(statistics.lse_tangent + at, tlse, mask=is_writable)
    return final_scale, tlse
