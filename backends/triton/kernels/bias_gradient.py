"""The bias's gradient: a program owns a tile of it, and sums over every axis that is broadcast.

So it is deterministic, and nothing as large as the scores is stored.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.arguments import UNSPECIALIZED, Arguments
from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    View,
    even_offset,
    find_sequence,
    live_rows,
    load_rows,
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
    load_pair_tile,
)
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.products import row_products
from attn_dispatch.backends.triton.device.row_terms import RowTerms, load_row_terms
from attn_dispatch.backends.triton.device.schedule import band_tiles
from attn_dispatch.backends.triton.device.scoring import Scoring, tile_scores
from attn_dispatch.backends.triton.device.softmax import tile_weights
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import Tile

# A small bias has too few tiles to fill a GPU, so its sums are cut up among this many programs.
_PROGRAMS = 1024
_FEWEST_PARTS = 4
"""A bias that needs fewer parts nearly fills the GPU, and to add them up would cost more."""


def bias_gradient(
    arguments: Arguments, bias: Tensor, grad_out: Tensor, terms: RowTerms, tile: Tile
) -> Tensor:
    call = arguments.call
    summed = [size == 1 for size in bias.shape[:3]]
    extent_q = call.queries.max_length if summed[2] else bias.size(2)
    extent_kv = bias.size(3)
    tiles = -(-extent_q // tile.own), -(-extent_kv // tile.other)
    counts = call.params.batch_size, call.params.num_heads, *tiles
    steps = prod(count for count, is_summed in zip(counts, summed, strict=False) if is_summed)
    cells = prod(counts) // steps
    wanted = _PROGRAMS // cells
    steps_per_part = -(-steps // wanted) if wanted >= _FEWEST_PARTS else steps
    parts = -(-steps // steps_per_part)

    is_direct = parts == 1 and bias.element_size() > 1
    sums = bias.new_empty((parts, *bias.shape), dtype=bias.dtype if is_direct else torch.float32)
    launch(
        dbias_kernel,
        (cells * parts,),
        *arguments.qkv,
        arguments.query_view(grad_out),
        sums,
        terms,
        extent_q,
        extent_kv,
        steps,
        steps_per_part,
        *summed,
        **arguments.for_kernel(tile, owns_keys=False),
    )
    return sums[0] if is_direct else sums.sum(0).to(bias.dtype)


@triton.jit
def _digit(
    program: tl.tensor, step: tl.tensor, count: tl.tensor, SUMMED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take an axis's index off the step if the axis is summed, and else off the program."""
    if SUMMED:
        index, step = (step % count).to(tl.int32), step // count
    else:
        index, program = program % count, program // count
    return index, program, step


@triton.jit
def _locate(
    step: tl.tensor, counts: tl.tuple,
    SUM_B: tl.constexpr, SUM_H: tl.constexpr, SUM_Q: tl.constexpr, config: Config,
) -> tuple[TileCoord, tl.tensor]:  # fmt: skip
    """Return the tile of scores that this program takes at a step, and its part of the sum."""
    key_tile, program, step = _digit(tl.program_id(0), step, counts[3], False)
    query_tile, program, step = _digit(program, step, counts[2], SUM_Q)
    head, program, step = _digit(program, step, counts[1], SUM_H)
    index, part, step = _digit(program, step, counts[0], SUM_B)
    return TileCoord(
        index.to(tl.int64), head, query_tile * config.OWN, key_tile * config.OTHER
    ), part


@triton.jit
def _in_band(band: SequenceBand, coord: TileCoord, config: Config) -> tl.tensor:
    begin, _, _, end = band_tiles(band, coord.first, config)
    return (begin * config.OTHER <= coord.other_first) & (coord.other_first < end * config.OTHER)


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "extent_q", "steps", "steps_per_part"))
def dbias_kernel(
    q_view: View, k_view: View, v_view: View, dout_view: View, sums: tl.tensor, terms: RowTerms,
    extent_q: int, extent_kv: int, steps: tl.tensor, steps_per_part: int,
    SUM_B: tl.constexpr, SUM_H: tl.constexpr, SUM_Q: tl.constexpr,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    counts = sequences, heads, tl.cdiv(extent_q, config.OWN), tl.cdiv(extent_kv, config.OTHER)
    cell, part = _locate(0 * steps, counts, SUM_B, SUM_H, SUM_Q, config)
    full_band = find_band(left, right, bottom_right, longest_q, longest_kv)
    biases = load_pair_tile(bias, full_band, cell, config.OWN, config.OTHER, True)
    begin = part.to(steps.dtype) * steps_per_part
    end = begin + tl.minimum(steps_per_part, steps - begin)
    # If the band treats every step alike, one test up front leaves the loop free to be pipelined.
    FULL_QUERIES: tl.constexpr = seqlens_q.starts is None and seqlens_q.used is None
    ALIKE: tl.constexpr = FULL_QUERIES and seqlens_kv.used is None and not SUM_Q
    if ALIKE:
        end = tl.where(_in_band(full_band, cell, config), end, begin)

    dbias = tl.zeros([config.OWN, config.OTHER], tl.float32)
    for step in range(begin, end):
        coord, _ = _locate(0 * steps + step, counts, SUM_B, SUM_H, SUM_Q, config)
        index, head, first, key = coord.sequence, coord.head, coord.first, coord.other_first
        queries = find_sequence(seqlens_q, index, sequences, rows_q, longest_q)
        keys = find_sequence(seqlens_kv, index, sequences, rows_kv, longest_kv)
        band = find_band(left, right, bottom_right, queries.length, keys.length)
        if ALIKE or _in_band(band, coord, config):
            q = load_rows(q_view, queries, head, first, config.OWN, config.DIM_QK, True)
            head_kv, heads_kv = head // config.GROUP, heads // config.GROUP
            k = load_rows(k_view, keys, head_kv, key, config.OTHER, config.DIM_QK, True)
            dout = load_rows(dout_view, queries, head, first, config.OWN, config.DIM_V, True)
            v = load_rows(v_view, keys, head_kv, key, config.OTHER, config.DIM_V, True)
            q_words = load_words(dropout, queries, head, heads, first, config.OWN, False)
            k_words = load_words(dropout, keys, head_kv, heads_kv, key, config.OTHER, True)
            flags = load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True)
            shift, delta, norm = load_row_terms(
                terms, even_offset(queries, head, heads), first, queries.length, config.OWN, True
            )

            scores, _slopes = tile_scores(
                q, k, biases, scoring, mods, band, coord, config.PRECISION
            )
            scores = apply_mask(scores, band, coord, flags, mods, k_view, keys)
            dweights = row_products(dout, v, config.PRECISION)
            dweights = scale_kept(apply_dropout(dweights, dropout, q_words, k_words), dropout)
            weights = tile_weights(scores, scoring, shift[:, None]) * norm[:, None]
            live = live_rows(q_view, queries, first, config.OWN)[:, None]
            dbias += tl.where(live, weights * (dweights - delta[:, None]), 0.0)

    if SUM_Q:
        dbias = tl.sum(dbias, 0, keep_dims=True)
    matrix = part.to(tl.int64) * (1 if SUM_B else sequences) + cell.sequence
    matrix = matrix * (1 if SUM_H else heads) + cell.head
    rows = (cell.first + tl.arange(0, dbias.shape[0]))[:, None]
    columns = (cell.other_first + tl.arange(0, config.OTHER))[None, :]
    at = (matrix * (1 if SUM_Q else extent_q) + rows) * extent_kv + columns
    tl.store(sums + at, dbias, mask=(rows < extent_q) & (columns < extent_kv))
