"""The forward kernel: a program owns a tile of queries and keeps an online softmax."""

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
from attn_dispatch.backends.triton.device.fp8 import (
    Descales,
    as_operand,
    value_descale,
    widen_values,
)
from attn_dispatch.backends.triton.device.masking import apply_mask, load_pair_tile
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.products import add_weighted
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    find_query_tile,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import Scoring, tile_scores
from attn_dispatch.backends.triton.device.softmax import add_sink, finalize, online_softmax


@triton.jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, max_logit: tl.tensor, descales: Descales,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    head, first, queries, keys, band, tiles = find_query_tile(
        q_view, summary, horizons, hidden, seqlens_q, seqlens_kv, rows_q, rows_kv,
        longest_q, longest_kv, sequences, heads, left, right, bottom_right, config,
    )  # fmt: skip

    q = load_rows(q_view, queries, head, first, config.OWN, config.DIM_QK, True)
    head_kv, heads_kv = head // config.GROUP, heads // config.GROUP
    q, descale = as_operand(q, k_view.data, descales, head_kv, True)
    q_words = load_words(dropout, queries, head, heads, first, config.OWN, False)
    row_max = tl.full([config.OWN], float("-inf"), tl.float32)
    row_sum = tl.zeros([config.OWN], tl.float32)
    out = tl.zeros([config.OWN, tile_width(config.DIM_V)], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(tiles, EDGE)):
            key = step_row(tiles, summary, step, config, EDGE)
            coord = TileCoord(queries.number, head, first, key)
            k, v = load_keys_and_values(
                k_view, v_view, keys, head_kv, key, config.OTHER, config.DIM_QK, config.DIM_V, EDGE
            )
            k, v = k.to(q.dtype), widen_values(v, q)
            k_words = load_words(dropout, keys, head_kv, heads_kv, key, config.OTHER, True)
            biases = load_pair_tile(bias, band, coord, config.OWN, config.OTHER, EDGE)
            flags = (
                load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True) if EDGE else 0
            )

            scores, _ = tile_scores(
                q, k, biases, scoring, mods, band, coord, config.PRECISION, descale
            )
            if EDGE:
                scores = apply_mask(scores, band, coord, flags, mods, k_view, keys)
            weights, row_scale, row_max, row_sum = online_softmax(
                scores, row_max, row_sum, scoring, EDGE
            )
            kept = apply_dropout(weights, dropout, q_words, k_words)
            out = add_weighted(out * row_scale[:, None], kept, v, config.PRECISION)

    live = live_rows(q_view, queries, first, config.OWN)
    row_max, row_lse, final_scale = finalize(row_max, row_sum, live, scoring)
    if max_logit is not None:
        tl.atomic_max(max_logit + head, tl.max(row_max), sem="relaxed")
    if sinks is not None:
        row_lse, final_scale = add_sink(tl.load(sinks + head).to(tl.float32), row_lse, final_scale)
    final_scale = scale_kept(final_scale, dropout) * value_descale(descales, head_kv)
    store_rows(out_view, queries, head, first, out * final_scale[:, None], config.DIM_V)
    rows = first + tl.arange(0, config.OWN)
    lse += statistics_offset(queries, head, heads)
    tl.store(lse + rows, row_lse, mask=rows < queries.writable)
