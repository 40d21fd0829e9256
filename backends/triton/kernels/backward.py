"""The backward kernels. They sum each gradient element in a fixed order."""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.arguments import UNSPECIALIZED
from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    View,
    even_offset,
    find_sequence,
    live_rows,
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
from attn_dispatch.backends.triton.device.masking import (
    SequenceBand,
    apply_mask,
    find_band,
    limit_to_horizon,
    load_pair_tile,
)
from attn_dispatch.backends.triton.device.mods import SCATTER, where_visible
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.products import add_weighted, row_products
from attn_dispatch.backends.triton.device.row_terms import (
    RowTerms,
    load_row_terms,
    store_row_terms,
)
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    TileRange,
    assign_tile,
    find_query_tile,
    find_tile_range,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import (
    Scoring,
    add_captured_gradients,
    modify_scores,
    tile_scores,
)
from attn_dispatch.backends.triton.device.softmax import finite, tile_weights, to_exponent
from attn_dispatch.backends.triton.kernels.shares import store_share

FEW_KEYS = tl.constexpr(15)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def dq_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View, dout_view: View, dq_view: View,
    lse: tl.tensor, dlse: tl.tensor, deltas: tl.tensor, terms: RowTerms,
    HAS_ALL_KEYS: tl.constexpr, TRAINS_CAPTURED: tl.constexpr,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    """Compute a tile of dQ. With `NO_VIEW` for dQ, only the `deltas` are compiled and summed."""
    head, first, queries, keys, band, tiles = find_query_tile(
        q_view, summary, horizons, hidden, seqlens_q, seqlens_kv, rows_q, rows_kv,
        longest_q, longest_kv, sequences, heads, left, right, bottom_right, config, FEW=2,
    )  # fmt: skip

    q = load_rows(q_view, queries, head, first, config.OWN, config.DIM_QK, True)
    dout = load_rows(dout_view, queries, head, first, config.OWN, config.DIM_V, True)
    out = load_rows(out_view, queries, head, first, config.OWN, config.DIM_V, True)
    q_words = load_words(dropout, queries, head, heads, first, config.OWN, False)
    rows, live = first + tl.arange(0, config.OWN), live_rows(q_view, queries, first, config.OWN)
    at = statistics_offset(queries, head, heads) + rows
    shift = to_exponent(finite(tl.load(lse + at, mask=live, other=0.0)), scoring)
    row_dlse = 0.0 if dlse is None else tl.load(dlse + at, mask=live, other=0.0)
    delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1) - row_dlse
    few_keys = _sees_few_keys(band, tiles)

    head_kv, heads_kv = head // config.GROUP, heads // config.GROUP
    dq = tl.zeros([config.OWN, tile_width(config.DIM_QK)], tl.float32)
    row_sum, exact_delta = tl.zeros([config.OWN], tl.float32), tl.zeros([config.OWN], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(tiles, EDGE)):
            key = step_row(tiles, summary, step, config, EDGE)
            coord = TileCoord(queries.number, head, first, key)
            k = load_rows(k_view, keys, head_kv, key, config.OTHER, config.DIM_QK, EDGE)
            v = load_rows(v_view, keys, head_kv, key, config.OTHER, config.DIM_V, EDGE)
            k_words = load_words(dropout, keys, head_kv, heads_kv, key, config.OTHER, True)
            biases = load_pair_tile(bias, band, coord, config.OWN, config.OTHER, EDGE)
            flags = (
                load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True) if EDGE else 0
            )

            scores, slopes = tile_scores(q, k, biases, scoring, mods, band, coord, config.PRECISION)
            if EDGE:
                scores = apply_mask(scores, band, coord, flags, mods, k_view, keys)
            dweights = row_products(dout, v, config.PRECISION)
            dweights = scale_kept(apply_dropout(dweights, dropout, q_words, k_words), dropout)
            weights = tile_weights(scores, scoring, shift[:, None])
            if scoring.in_base_e is not None:
                row_sum += tl.sum(weights, 1)
            if deltas is not None or TRAINS_CAPTURED:
                exact_delta += tl.sum(weights * dweights, 1)
            if dq_view.data is not None:
                if EDGE and HAS_ALL_KEYS and few_keys:
                    summed, has_all = _summed_delta(weights, dweights, band, tiles, coord)
                    delta = tl.where(has_all, summed - row_dlse, delta)
                dscores = weights * (dweights - delta[:, None])
                dscores *= where_visible(slopes, weights, mods)
                dq = add_weighted(dq, dscores, k, config.PRECISION)

    norm = tl.where(live, 1 / tl.maximum(row_sum, 1.0), 0.0)
    if deltas is not None:
        tl.store(deltas + at, exact_delta * norm, mask=live)
    if TRAINS_CAPTURED:  # One element's gradient can collect the error of every row's delta.
        delta = exact_delta * norm - row_dlse
    if dq_view.data is not None:
        store_rows(
            dq_view, queries, head, first, dq * (norm * scoring.scale)[:, None], config.DIM_QK
        )
        store_row_terms(
            terms, even_offset(queries, head, heads), rows, queries.length, shift, delta, norm
        )


@triton.jit
def _sees_few_keys(band: SequenceBand, tiles: TileRange) -> tl.tensor:
    """Tell whether queries see so few keys that the rounding of out . dout could swamp dQ."""
    most = tl.minimum(band.high - band.low + 1, band.own_length + band.high)
    return (most <= FEW_KEYS) | _is_one_step(tiles)


@triton.jit
def _is_one_step(tiles: TileRange) -> tl.tensor:
    return step_count(tiles, False) + step_count(tiles, True) == 1


@triton.jit
def _summed_delta(
    weights: tl.tensor, dweights: tl.tensor, band: SequenceBand, tiles: TileRange, coord: TileCoord
) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's delta from this tile alone, and whether the tile has all the row's keys."""
    rows = coord.first + tl.arange(0, weights.shape[0])
    lowest = tl.maximum(rows + band.low, 0) - coord.other_first
    highest = tl.minimum(rows + band.high, band.other_length - 1) - coord.other_first
    has_all = ((lowest >= 0) & (highest < weights.shape[1])) | _is_one_step(tiles)
    # A sum of 1 but for rounding is divided out, so that a lone key's gradient is exactly 0.
    row_sum = tl.sum(weights, 1)
    return tl.sum(weights * dweights, 1) / tl.where(row_sum > 1 - 1e-6, row_sum, 1.0), has_all


@triton.jit(do_not_specialize=UNSPECIALIZED)
def dkdv_kernel(
    q_view: View, k_view: View, v_view: View, dout_view: View, dk_view: View, dv_view: View,
    dk_shares: tl.tensor, dv_shares: tl.tensor,
    terms: RowTerms, summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    """Owns a tile of keys, and walks over the queries of every head in its group.

    With `NO_VIEW` for dK or dV, the compiler drops the work for it. The programs along the grid's
    second axis each take a share of the queries, and leave their sums for `add_shares`.
    """
    heads_kv = heads // config.GROUP
    index, head_kv, first = assign_tile(seqlens_kv, rows_kv, sequences, heads_kv, config.OWN, False)
    queries = find_sequence(seqlens_q, index, sequences, rows_q, longest_q)
    keys = find_sequence(seqlens_kv, index, sequences, rows_kv, longest_kv)
    band = find_band(right, left, bottom_right, keys.length, queries.length)
    band = limit_to_horizon(band, horizons, index, head_kv * config.GROUP, heads, config.GROUP)
    share, shares = tl.program_id(1), tl.num_programs(1)
    tiles = find_tile_range(
        band, hidden, summary, k_view, keys, head_kv, first, config, share=share, shares=shares
    )

    k = load_rows(k_view, keys, head_kv, first, config.OWN, config.DIM_QK, True)
    v = load_rows(v_view, keys, head_kv, first, config.OWN, config.DIM_V, True)
    k_words = load_words(dropout, keys, head_kv, heads_kv, first, config.OWN, True)
    EXACT: tl.constexpr = k.dtype == tl.float32
    dk = tl.zeros([config.OWN, tile_width(config.DIM_QK)], tl.float32)
    dv = tl.zeros([config.OWN, tile_width(config.DIM_V)], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(tiles, EDGE) * config.GROUP):
            head = head_kv * config.GROUP + tl.cast(step, tl.int32) % config.GROUP
            query = step_row(tiles, summary, step // config.GROUP, config, EDGE)
            coord = TileCoord(keys.number, head, first, query)
            q = load_rows(q_view, queries, head, query, config.OTHER, config.DIM_QK, EDGE)
            dout = load_rows(dout_view, queries, head, query, config.OTHER, config.DIM_V, EDGE)
            q_words = load_words(dropout, queries, head, heads, query, config.OTHER, False)
            biases = load_pair_tile(bias, band, coord, config.OWN, config.OTHER, EDGE)
            flags = (
                load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True) if EDGE else 0
            )
            shift, delta, norm = load_row_terms(
                terms, even_offset(queries, head, heads), query, queries.length, config.OTHER, EDGE
            )

            products = row_products(k, q, config.PRECISION)
            scores, slopes = modify_scores(products, biases, scoring, mods, band, coord, EXACT)
            if EDGE:
                scores = apply_mask(scores, band, coord, flags, mods, q_view, queries)
            dweights = row_products(v, dout, config.PRECISION)
            dweights = scale_kept(apply_dropout(dweights, dropout, k_words, q_words), dropout)
            weights = tile_weights(scores, scoring, shift[None, :]) * norm[None, :]
            if mods[SCATTER] is not None:  # Between the next products it would make them wait.
                counts = (weights != 0) & live_rows(k_view, keys, first, config.OWN)[:, None]
                dlogits = weights * (dweights - delta[None, :])
                add_captured_gradients(products, dlogits, counts, scoring, mods, coord, EXACT)
            kept = apply_dropout(weights, dropout, k_words, q_words)
            dv = add_weighted(dv, kept, dout, config.PRECISION)
            dscores = weights * (dweights - delta[None, :]) * where_visible(slopes, weights, mods)
            dk = add_weighted(dk, dscores, q, config.PRECISION)
    if dk_view.data is not None:
        store_share(dk_view, dk_shares, keys, head_kv, first, dk * scoring.scale, config.DIM_QK)
    if dv_view.data is not None:
        store_share(dv_view, dv_shares, keys, head_kv, first, scale_kept(dv, dropout), config.DIM_V)
