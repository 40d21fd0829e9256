"""The backward kernel: each of two warpgroups owns 64 of a tile's keys.

Each step over a tile of queries takes five products: the scores, the weights' gradient, and its
share of dV, dK and dQ. dK and dV stay in registers. dQ needs both warpgroups' dS, so they exchange
it in shared memory, each computes a block of dQ, and TMA adds that to the sums. The order of those
additions varies from run to run.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import dq_block_width, padded_width, part_count
from attn_dispatch.backends.hopper.device.key_tiles import (
    UNSPECIALIZED_FOR_KEYS,
    KeyResults,
    Operands,
    deal_key_tiles,
    find_key_work,
    load_operands,
    new_operands,
    query_slot,
    store_gradient,
)
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    Source,
    columns_in,
    finish,
    finish_all,
    matrix_in,
    new_totals,
    product_layout,
    rows_of,
    start_row_products,
    start_weighted,
    swizzled,
    zeros,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    BOTH_WARPGROUPS,
    FIRST_BARRIER,
    acquire,
    release,
)
from attn_dispatch.backends.hopper.device.sums import to_register_order
from attn_dispatch.backends.hopper.device.work import (
    DONE,
    Problem,
    Schedule,
    Work,
    receive,
)
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    Descriptor,
    fence_async_shared,
    gl,
    jit,
    specialize,
    tma_add,
    tma_store_wait,
    warpgroup_barrier,
    warpgroup_mma,
)
from attn_dispatch.backends.hopper.tiles import HELPER_REGISTERS, Roles
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View
from attn_dispatch.backends.triton.device.dropout import (
    Dropout,
    apply_dropout,
    load_words,
    scale_kept,
)
from attn_dispatch.backends.triton.device.masking import apply_mask, load_pair_tile
from attn_dispatch.backends.triton.device.mods import where_visible
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord, own_rows
from attn_dispatch.backends.triton.device.ptx import named_barrier, unhoisted
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import Scoring, modify_scores
from attn_dispatch.backends.triton.device.softmax import tile_weights


class _Outlet(NamedTuple):
    """The way by which one warpgroup's blocks of dQ leave for the sums."""

    descriptor: Descriptor
    buffers: Buffer


class _Shared(NamedTuple):
    terms: Buffer
    dscores: Buffer


@jit(do_not_specialize=UNSPECIALIZED_FOR_KEYS)
def backward_kernel(
    q_descriptor: Descriptor, k_descriptor: Descriptor, v_descriptor: Descriptor,
    dout_descriptor: Descriptor, q_step: int, k_step: int, v_step: int, dout_step: int,
    terms_descriptor: Descriptor, first_dq_descriptor: Descriptor, second_dq_descriptor: Descriptor,
    dk_view: View, dv_view: View, dk_sums: tl.tensor, dv_sums: tl.tensor,
    heads_per_tile: int, shares: int,
    count: int, per_bundle: int, in_last: int, counter: tl.tensor, is_dynamic: int, roles: Roles,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    operands = new_operands(
        q_descriptor, k_descriptor, v_descriptor, dout_descriptor, config, roles
    )
    shared = _Shared(
        gl.allocate_shared_memory(
            tl.float32, [2 * roles.STAGES, config.OTHER], terms_descriptor.layout
        ),
        gl.allocate_shared_memory(
            q_descriptor.dtype, [2, config.OWN, config.OTHER], swizzled(q_descriptor.dtype)
        ),
    )
    specialize(
        _differentiate,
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
            operands, config,
        ),
        ((shared, _new_outlet(first_dq_descriptor)), (shared, _new_outlet(second_dq_descriptor))),
        (
            (
                load_operands, Source(q_descriptor, q_step), Source(k_descriptor, k_step),
                Source(v_descriptor, v_step), Source(dout_descriptor, dout_step),
                (terms_descriptor, shared.terms),
            ),
            (deal_key_tiles, Schedule(count, per_bundle, in_last, counter, is_dynamic)),
        ),
        (roles.REGISTERS, HELPER_REGISTERS),
    )  # fmt: skip


@jit
def _new_outlet(descriptor: Descriptor) -> _Outlet:
    shape: tl.constexpr = [2, descriptor.block_shape[0], descriptor.block_shape[1]]
    return _Outlet(descriptor, gl.allocate_shared_memory(tl.float32, shape, descriptor.layout))


@jit
def _differentiate(
    problem: Problem, results: KeyResults, operands: Operands, config: Config,
    shared: _Shared, outlet: _Outlet, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup over all of the program's tiles."""
    taken, busy, turn, unsent = 0, 0, 0, 0
    index, lane, first = receive(operands.queue, taken)
    while index != DONE:
        release(operands.queue.gate, taken)
        work = find_key_work(problem, results, index, lane, first, config)
        own_first = first + RANK * ROWS
        dk, dv = new_totals(config.DIM_QK), new_totals(config.DIM_V)
        if work.steps > 0:
            head_kv, heads_kv = work.head // config.GROUP, problem.heads // config.GROUP
            k_words = load_words(
                problem.dropout, work.keys, head_kv, heads_kv, own_first, ROWS, True
            )
            stage = acquire(operands.keys_gate, busy)
            for EDGE in tl.static_range(1, -1, -1):
                for step in range(step_count(work.tiles, EDGE)):
                    row = step_row(work.tiles, problem.summary, step, config, EDGE)
                    for head in range(work.head, work.head + results.heads_per_tile):
                        coord = TileCoord(work.keys.number, tl.cast(head, tl.int32), own_first, row)
                        dk, dv = _step(
                            problem, results.dk, operands, shared, work, coord, unhoisted(stage),
                            turn, k_words, dk, dv, outlet, unsent, config, RANK, EDGE,
                        )  # fmt: skip
                        unsent = _place_of_dq(problem, work, coord, outlet, config, RANK)
                        turn += 1
            release(operands.keys_gate, busy)
            busy += 1
        gain = scale_kept(1.0, problem.dropout)
        store_gradient(problem, results, work, own_first, dk, problem.scoring.scale, config, False)
        store_gradient(problem, results, work, own_first, dv, gain, config, True)
        taken += 1
        index, lane, first = receive(operands.queue, taken)
    fence_async_shared()
    warpgroup_barrier()
    _send_last_dq(outlet, turn, unsent)
    tma_store_wait(0)


@jit
def _step(
    problem: Problem, view: View, operands: Operands, shared: _Shared, work: Work, coord: TileCoord,
    keys_stage: tl.tensor, turn: tl.tensor, k_words: tl.tensor, dk: Matrix, dv: Matrix,
    outlet: _Outlet, unsent: tl.tensor, config: Config, RANK: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[Matrix, Matrix]:  # fmt: skip
    """Add a tile of queries to dK and dV, and leave this warpgroup's block of dQ in its outlet."""
    dropout, band = problem.dropout, work.band
    q_words = load_words(
        dropout, work.queries, coord.head, problem.heads, coord.other_first, config.OTHER, False
    )
    if EDGE:
        flags = load_pair_tile(problem.hidden, band, coord, ROWS, config.OTHER, True)
        flags |= tl.where(own_rows(coord, ROWS) < work.keys.length, 0, -1)[:, None]
    stage = acquire(operands.step_gate, turn)
    q = matrix_in(operands.q, stage, config.DIM_QK)
    dout = matrix_in(operands.dout, stage, config.DIM_V)
    k = rows_of(matrix_in(operands.k, keys_stage, config.DIM_QK), RANK * ROWS)
    v = rows_of(matrix_in(operands.v, keys_stage, config.DIM_V), RANK * ROWS)
    products, dproducts = start_row_products(k, q), start_row_products(v, dout)

    PER_QUERY: tl.constexpr = gl.SliceLayout(0, product_layout(config.OTHER))
    shift = shared.terms.index(2 * stage).load(PER_QUERY)
    scores = finish(products, part_count(config.DIM_V))
    scores, slopes = modify_scores(scores, 0, problem.scoring, problem.mods, band, coord, False)
    if EDGE:
        scores = apply_mask(scores, band, coord, flags, problem.mods, view, work.queries)
    weights = tile_weights(scores, problem.scoring, shift[None, :])
    kept = apply_dropout(weights, dropout, k_words, q_words).to(operands.q.dtype)
    weights *= where_visible(slopes, weights, problem.mods)
    delta = shared.terms.index(2 * stage + 1).load(PER_QUERY)
    dweights = scale_kept(apply_dropout(finish(dproducts, 0), dropout, k_words, q_words), dropout)
    dscores = (weights * (dweights - delta[None, :])).to(operands.q.dtype)
    new_dv = start_weighted(dv, kept, dout)

    both = _exchange(shared.dscores, dscores, turn, RANK)
    WIDTH: tl.constexpr = dq_block_width(config.DIM_QK, RANK)
    START: tl.constexpr = RANK * dq_block_width(config.DIM_QK, 0)
    columns = columns_in(operands.k, keys_stage, START, WIDTH, config.DIM_QK)
    new_dq = warpgroup_mma(
        both.permute((1, 0)), columns, zeros(WIDTH), use_acc=False, is_async=True
    )
    _send_last_dq(outlet, turn, unsent)
    dv = finish_all(new_dv, 1)
    new_dk = start_weighted(dk, dscores, q)
    buffer = outlet.buffers.index(turn & 1)
    buffer.store(to_register_order(finish(new_dq, part_count(config.DIM_QK))).reshape(buffer.shape))
    dk = finish_all(new_dk, 0)
    release(operands.step_gate, turn)
    return dk, dv


@jit
def _exchange(buffers: Buffer, dscores: tl.tensor, turn: tl.tensor, RANK: tl.constexpr) -> Buffer:
    """Return the dS of both warpgroups. The outlet is then ready too, as fences are slow.

    Odd and even turns have their own buffer and barriers, so a warpgroup may run a turn ahead.
    """
    both, barriers = buffers.index(turn & 1), FIRST_BARRIER + 2 * (turn & 1)
    both.slice(RANK * ROWS, ROWS).store(dscores)
    fence_async_shared()
    named_barrier(barriers + RANK, BOTH_WARPGROUPS, False)
    tma_store_wait(0)
    named_barrier(barriers + 1 - RANK, BOTH_WARPGROUPS, True)
    return both


@jit
def _send_last_dq(outlet: _Outlet, turn: tl.tensor, place: tl.tensor) -> None:
    """Add the block of the turn before to the sums. It needs a fence and a barrier first."""
    if turn > 0:
        tma_add(outlet.descriptor, [place, 0], outlet.buffers.index(turn - 1 & 1))


@jit
def _place_of_dq(
    problem: Problem, work: Work, coord: TileCoord, outlet: _Outlet,
    config: Config, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the row of the outlet's descriptor at which a step's block of dQ belongs."""
    slot = query_slot(problem, work, coord.head, config) + coord.other_first
    at = slot * padded_width(config.DIM_QK) + ROWS * RANK * dq_block_width(config.DIM_QK, 0)
    return (at // outlet.buffers.shape[2]).to(tl.int32)
