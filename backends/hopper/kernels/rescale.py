"""Dividing the output's gradient by a row's sum of weights, where its LSE has lost that sum.

A `score_mod` may mask a whole row by -1e9. Each of its weights then comes out as 1 in a backward
kernel that keeps no such sums. All gradients are linear in the output's, so this makes up for it.
"""

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.arguments import UNSPECIALIZED, Arguments
from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    View,
    find_sequence,
    live_rows,
    load_rows,
    statistics_offset,
    store_rows,
)
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.masking import apply_mask, find_band, load_pair_tile
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.schedule import assign_tile, band_tiles, program_count
from attn_dispatch.backends.triton.device.scoring import Scoring, tile_scores
from attn_dispatch.backends.triton.device.softmax import finite, tile_weights, to_exponent
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import Tile
from attn_dispatch.core.layout import empty_rows

_TILE = Tile(own=64, other=32, warps=4, stages=1)
_SWAMPED = tl.constexpr(1024)
"""Below this, an LSE has more digits after the point than a 16-bit weight needs."""


def rescaled(
    arguments: Arguments, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return copies of both gradients. Only a tile with a swamped row computes any score."""
    call, dout = arguments.call, empty_rows(grad_out)
    dlse = None if grad_lse is None else lse.new_empty(lse.shape).copy_(grad_lse)
    (_, rows, heads, _), is_packed = call.q.shape, call.starts_q is not None
    launch(
        rescale_kernel,
        (program_count(rows, call.params.batch_size, heads, _TILE.own, is_packed),),
        *(
            *arguments.qkv[:2],
            arguments.query_view(grad_out),
            arguments.query_view(dout),
            lse,
            dlse,
        ),
        **arguments.for_kernel(_TILE, owns_keys=False),
    )
    return dout, dlse


@triton.jit(do_not_specialize=UNSPECIALIZED)
def rescale_kernel(
    q_view: View, k_view: View, dout_view: View, result_view: View, lse: tl.tensor, dlse: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    index, head, first = assign_tile(seqlens_q, rows_q, sequences, heads, config.OWN, True)
    queries = find_sequence(seqlens_q, index, sequences, rows_q, longest_q)
    live = live_rows(q_view, queries, first, config.OWN)
    at = statistics_offset(queries, head, heads) + first + tl.arange(0, config.OWN)
    row_lse = finite(tl.load(lse + at, mask=live, other=0.0))
    row_sum = tl.zeros([config.OWN], tl.float32)
    if tl.max(tl.abs(row_lse)) > _SWAMPED:
        keys = find_sequence(seqlens_kv, index, sequences, rows_kv, longest_kv)
        band = find_band(left, right, bottom_right, queries.length, keys.length)
        q = load_rows(q_view, queries, head, first, config.OWN, config.DIM_QK, True)
        begin, _inner_begin, _inner_end, end = band_tiles(band, first, config)
        for step in range(end - begin):
            key = (begin + step) * config.OTHER
            coord = TileCoord(queries.number, head, first, key)
            k = load_rows(
                k_view, keys, head // config.GROUP, key, config.OTHER, config.DIM_QK, True
            )
            biases = load_pair_tile(bias, band, coord, config.OWN, config.OTHER, True)
            flags = load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True)
            scores, _slopes = tile_scores(
                q, k, biases, scoring, mods, band, coord, config.PRECISION
            )
            scores = apply_mask(scores, band, coord, flags, mods, k_view, keys)
            weights = tile_weights(scores, scoring, to_exponent(row_lse, scoring)[:, None])
            row_sum += tl.sum(weights, 1)

    norm = 1 / tl.maximum(row_sum, 1.0)
    dout = load_rows(dout_view, queries, head, first, config.OWN, config.DIM_V, True)
    store_rows(result_view, queries, head, first, dout * norm[:, None], config.DIM_V)
    if dlse is not None:
        tl.store(dlse + at, tl.load(dlse + at, mask=live) * norm, mask=live)
