"""The dK/dV kernel for heads above 128, whose two gradients do not fit one warpgroup's registers.

Both warpgroups own the same 64 keys. The first finds the weights and sums dV. The second finds the
weights' gradient, takes the weights from the first, and sums dK. The portable dQ kernel runs before
it: with so few keys in a tile, adding to dQ in memory would cost more than its two extra products.
"""

from typing import Any

import triton
import triton.language as tl

from attn_dispatch.backends.hopper.device.key_tiles import (
    UNSPECIALIZED_FOR_KEYS,
    KeyResults,
    Operands,
    deal_key_tiles,
    find_key_work,
    load_operands,
    new_operands,
    store_gradient,
)
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    Source,
    finish,
    finish_all,
    matrix_in,
    new_totals,
    product_layout,
    start_row_products,
    start_weighted,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    BOTH_WARPGROUPS,
    FIRST_BARRIER,
    acquire,
    release,
)
from attn_dispatch.backends.hopper.device.work import DONE, Problem, Schedule, Work, receive
from attn_dispatch.backends.hopper.gluon import Buffer, Descriptor, gl, jit, specialize
from attn_dispatch.backends.hopper.tiles import HELPER_REGISTERS, Roles
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View, even_offset
from attn_dispatch.backends.triton.device.dropout import (
    Dropout,
    apply_dropout,
    load_words,
    scale_kept,
)
from attn_dispatch.backends.triton.device.masking import apply_mask, load_pair_tile
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.ptx import named_barrier, unhoisted
from attn_dispatch.backends.triton.device.row_terms import RowTerms, load_row_terms
from attn_dispatch.backends.triton.device.schedule import Summary, step_count, step_row
from attn_dispatch.backends.triton.device.scoring import Scoring, modify_scores
from attn_dispatch.backends.triton.device.softmax import tile_weights


@triton.constexpr_function
def _weights_layout() -> Any:
    """The four rows that half a warp touches at once then lie in different banks."""
    return gl.SwizzledSharedLayout(8, 1, 4, [1, 0])


@jit(do_not_specialize=UNSPECIALIZED_FOR_KEYS)
def wide_kernel(
    q_descriptor: Descriptor, k_descriptor: Descriptor, v_descriptor: Descriptor,
    dout_descriptor: Descriptor, q_step: int, k_step: int, v_step: int, dout_step: int,
    term_words: tl.tensor, dk_view: View, dv_view: View, dk_sums: tl.tensor, dv_sums: tl.tensor,
    heads_per_tile: int, shares: int,
    count: int, per_bundle: int, in_last: int, counter: tl.tensor, is_dynamic: int, roles: Roles,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    # A stage is refilled only after both warpgroups release it, so its weights need no gate.
    weights = gl.allocate_shared_memory(
        tl.float32, [roles.STAGES, ROWS, config.OTHER], _weights_layout()
    )
    specialize(
        _sum_gradient,
        (
            Problem(
                summary, horizons, scoring, mods, bias, hidden, dropout, seqlens_q, seqlens_kv,
                rows_q, rows_kv, longest_q, longest_kv, sequences, heads, left, right, bottom_right,
                True,
            ),
            KeyResults(
                dk_view, dv_view, dk_sums, dv_sums,
                heads_per_tile if config.GROUP > 1 else 1, shares, config.GROUP,
            ),
            new_operands(q_descriptor, k_descriptor, v_descriptor, dout_descriptor, config, roles),
            config,
        ),
        ((weights, term_words),) * roles.WARPGROUPS,
        (
            (
                load_operands, Source(q_descriptor, q_step), Source(k_descriptor, k_step),
                Source(v_descriptor, v_step), Source(dout_descriptor, dout_step), (),
            ),
            (deal_key_tiles, Schedule(count, per_bundle, in_last, counter, is_dynamic)),
        ),
        (roles.REGISTERS, HELPER_REGISTERS),
    )  # fmt: skip


@jit
def _sum_gradient(
    problem: Problem, results: KeyResults, operands: Operands, config: Config,
    weights: Buffer, term_words: tl.tensor, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup over all of the program's tiles."""
    IS_DV: tl.constexpr = RANK == 0
    taken, busy, turn = 0, 0, 0
    index, lane, first = receive(operands.queue, taken)
    while index != DONE:
        release(operands.queue.gate, taken)
        work = find_key_work(problem, results, index, lane, first, config)
        totals = new_totals(config.DIM_V if IS_DV else config.DIM_QK)
        if work.steps > 0:
            head_kv, heads_kv = work.head // config.GROUP, problem.heads // config.GROUP
            k_words = load_words(problem.dropout, work.keys, head_kv, heads_kv, first, ROWS, True)
            stage = acquire(operands.keys_gate, busy)
            for EDGE in tl.static_range(1, -1, -1):
                for step in range(step_count(work.tiles, EDGE)):
                    row = step_row(work.tiles, problem.summary, step, config, EDGE)
                    for head in range(work.head, work.head + results.heads_per_tile):
                        coord = TileCoord(work.keys.number, tl.cast(head, tl.int32), first, row)
                        totals = _step(
                            problem, results.dk, operands, weights, term_words, work, coord,
                            unhoisted(stage), turn, k_words, totals, config, IS_DV, EDGE,
                        )  # fmt: skip
                        turn += 1
            release(operands.keys_gate, busy)
            busy += 1
        factor = scale_kept(1.0, problem.dropout) if IS_DV else problem.scoring.scale
        store_gradient(problem, results, work, first, totals, factor, config, IS_DV)
        taken += 1
        index, lane, first = receive(operands.queue, taken)


@jit
def _step(
    problem: Problem, view: View, operands: Operands, buffers: Buffer, term_words: tl.tensor,
    work: Work, coord: TileCoord, keys_stage: tl.tensor, turn: tl.tensor, k_words: tl.tensor,
    totals: Matrix, config: Config, IS_DV: tl.constexpr, EDGE: tl.constexpr,
) -> Matrix:  # fmt: skip
    """Add a tile of queries to dV or to dK."""
    dropout, band, queries, row = problem.dropout, work.band, work.queries, coord.other_first
    q_words = load_words(dropout, queries, coord.head, problem.heads, row, config.OTHER, False)
    shift, delta, _ = load_row_terms(
        RowTerms(term_words, None), even_offset(queries, coord.head, problem.heads), row,
        queries.length, config.OTHER, EDGE,
    )  # fmt: skip
    if IS_DV and EDGE:
        flags = load_pair_tile(problem.hidden, band, coord, ROWS, config.OTHER, True)
    stage = acquire(operands.step_gate, turn)
    q = matrix_in(operands.q, stage, config.DIM_QK)
    dout = matrix_in(operands.dout, stage, config.DIM_V)
    if IS_DV:
        scores = finish(start_row_products(matrix_in(operands.k, keys_stage, config.DIM_QK), q), 0)
        scores, slopes = modify_scores(scores, 0, problem.scoring, problem.mods, band, coord, False)
        if EDGE:
            scores = apply_mask(scores, band, coord, flags, problem.mods, view, queries)
        weights = tile_weights(scores, problem.scoring, shift[None, :])
        buffers.index(stage).store(weights * slopes)
        named_barrier(FIRST_BARRIER + stage, BOTH_WARPGROUPS, False)
        kept = apply_dropout(weights, dropout, k_words, q_words)
        products = start_weighted(totals, kept.to(operands.q.dtype), dout)
    else:
        dproducts = start_row_products(matrix_in(operands.v, keys_stage, config.DIM_V), dout)
        dweights = apply_dropout(finish(dproducts, 0), dropout, k_words, q_words)
        centred = scale_kept(dweights, dropout) - delta[None, :]
        named_barrier(FIRST_BARRIER + stage, BOTH_WARPGROUPS, True)
        dscores = buffers.index(stage).load(product_layout(config.OTHER)) * centred
        products = start_weighted(totals, dscores.to(operands.q.dtype), q)
    totals = finish_all(products, 0)
    release(operands.step_gate, turn)
    return totals
