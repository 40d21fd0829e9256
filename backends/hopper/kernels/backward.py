"""The backward kernel: each of two warpgroups owns 64 of a tile's keys.

Each step over a tile of queries takes five products: the scores, the weights' gradient, and its
share of dV, dK and dQ. dK and dV stay in registers. dQ needs both warpgroups' dS, so they exchange
it in shared memory, each computes a block of dQ, and TMA adds that to the sums. The order of those
additions varies from run to run.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import dq_block_width, padded_width, part_count
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    Source,
    columns_in,
    finish,
    finish_all,
    load_matrix,
    matrix_bytes,
    matrix_in,
    new_buffers,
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
    Gate,
    acquire,
    new_gate,
    release,
    reserve,
    stage_of,
)
from attn_dispatch.backends.hopper.device.results import add_matrix, store_matrix
from attn_dispatch.backends.hopper.device.sums import slot_of, to_register_order
from attn_dispatch.backends.hopper.device.work import (
    DONE,
    Problem,
    Queue,
    Schedule,
    Work,
    deal_tiles,
    find_work,
    new_queue,
    receive,
)
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    Descriptor,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    specialize,
    tma_add,
    tma_load,
    tma_store_wait,
    warpgroup_barrier,
    warpgroup_mma,
)
from attn_dispatch.backends.hopper.tiles import HELPER_REGISTERS, UNSPECIALIZED, Roles
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View
from attn_dispatch.backends.triton.device.dropout import (
    Dropout,
    apply_dropout,
    load_words,
    scale_kept,
)
from attn_dispatch.backends.triton.device.masking import apply_mask, load_pair_tile
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord, own_rows
from attn_dispatch.backends.triton.device.ptx import named_barrier, unhoisted
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    any_step_row,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import Scoring, modify_scores
from attn_dispatch.backends.triton.device.softmax import tile_weights

_QUEUE_STAGES = tl.constexpr(1)
"""Tiles are few and long, so none is claimed before the last has been loaded."""
_TERM_BYTES = tl.constexpr(8)
"""Each query has a shift and a delta in fp32."""


class _Results(NamedTuple):
    dk: View
    dv: View
    dk_sums: Any
    """The sums for dK and dV are used if a tile has only some of a group's heads."""
    dv_sums: Any
    heads_per_tile: tl.tensor
    IS_GROUPED: tl.constexpr
    """A constant comes last, for the reason that `Problem` gives."""


class _Outlet(NamedTuple):
    """The way by which one warpgroup's blocks of dQ leave for the sums."""

    descriptor: Descriptor
    buffers: Buffer


class _Shared(NamedTuple):
    k: Buffer
    v: Buffer
    q: Buffer
    dout: Buffer
    terms: Buffer
    dscores: Buffer
    keys_gate: Gate
    step_gate: Gate
    queue: Queue


@jit(do_not_specialize=(*UNSPECIALIZED, "dout_step", "heads_per_tile"))
def backward_kernel(
    q_descriptor: Descriptor, k_descriptor: Descriptor, v_descriptor: Descriptor,
    dout_descriptor: Descriptor, q_step: int, k_step: int, v_step: int, dout_step: int,
    terms_descriptor: Descriptor, first_dq_descriptor: Descriptor, second_dq_descriptor: Descriptor,
    dk_view: View, dv_view: View, dk_sums: tl.tensor, dv_sums: tl.tensor, heads_per_tile: int,
    count: int, per_bundle: int, counter: tl.tensor, is_dynamic: int, roles: Roles,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    shared = _Shared(
        new_buffers(k_descriptor, roles.OWN_STAGES, config.DIM_QK),
        new_buffers(v_descriptor, roles.OWN_STAGES, config.DIM_V),
        new_buffers(q_descriptor, roles.STAGES, config.DIM_QK),
        new_buffers(dout_descriptor, roles.STAGES, config.DIM_V),
        gl.allocate_shared_memory(
            tl.float32, [2 * roles.STAGES, config.OTHER], terms_descriptor.layout
        ),
        gl.allocate_shared_memory(q_descriptor.dtype, [2, config.OWN, config.OTHER], swizzled()),
        new_gate(roles.OWN_STAGES, 2),
        new_gate(roles.STAGES, 2),
        new_queue(_QUEUE_STAGES, 2),
    )
    specialize(
        _differentiate,
        (
            Problem(
                summary, horizons, scoring, bias, hidden, dropout, seqlens_q, seqlens_kv,
                rows_q, rows_kv, longest_q, longest_kv, sequences, heads, left, right, bottom_right,
                True,
            ),
            _Results(
                dk_view, dv_view, dk_sums, dv_sums,
                heads_per_tile if config.GROUP > 1 else 1, config.GROUP > 1,
            ),
            shared, config, roles,
        ),
        ((_new_outlet(first_dq_descriptor),), (_new_outlet(second_dq_descriptor),)),
        (
            (
                _load, Source(q_descriptor, q_step), Source(k_descriptor, k_step),
                Source(v_descriptor, v_step), Source(dout_descriptor, dout_step), terms_descriptor,
            ),
            (_deal, Schedule(count, per_bundle, counter, is_dynamic)),
        ),
        (roles.REGISTERS, HELPER_REGISTERS),
    )  # fmt: skip


@jit
def _new_outlet(descriptor: Descriptor) -> _Outlet:
    shape: tl.constexpr = [2, descriptor.block_shape[0], descriptor.block_shape[1]]
    return _Outlet(descriptor, gl.allocate_shared_memory(tl.float32, shape, descriptor.layout))


@jit
def _query_slot(problem: Problem, work: Work, head: tl.tensor, config: Config) -> tl.tensor:
    return slot_of(
        problem.seqlens_q, work.queries, problem.sequences, head, problem.heads, config.OTHER
    )


@jit
def _deal(
    problem: Problem, results: _Results, shared: _Shared, config: Config, _roles: Roles,
    schedule: Schedule,
) -> None:  # fmt: skip
    deal_tiles(problem, shared.queue, schedule, results.heads_per_tile, config)


@jit
def _load(
    problem: Problem, results: _Results, shared: _Shared, config: Config, _roles: Roles,
    q_source: Source, k_source: Source, v_source: Source, dout_source: Source,
    terms_descriptor: Descriptor,
) -> None:  # fmt: skip
    """Run the loading warp."""
    DIM_QK: tl.constexpr = config.DIM_QK
    DIM_V: tl.constexpr = config.DIM_V
    ROW_BYTES: tl.constexpr = matrix_bytes(1, DIM_QK) + matrix_bytes(1, DIM_V)
    taken, busy, turn = 0, 0, 0
    index, first_head, first = receive(shared.queue, taken)
    while index != DONE:
        heads = results.heads_per_tile
        work = find_work(problem, results.dk, index, first_head, heads, first, config)
        if work.steps > 0:
            full, stage = reserve(shared.keys_gate, busy), stage_of(shared.keys_gate, busy)
            mbarrier.expect(full, config.OWN * ROW_BYTES)
            head_kv = first_head // config.GROUP
            load_matrix(k_source, shared.k, stage, full, work.keys, head_kv, first, DIM_QK)
            load_matrix(v_source, shared.v, stage, full, work.keys, head_kv, first, DIM_V)
            busy += 1
        for step in range(work.steps):
            row = any_step_row(work.tiles, problem.summary, step, config)
            for head in range(first_head, first_head + heads):
                full, stage = reserve(shared.step_gate, turn), stage_of(shared.step_gate, turn)
                mbarrier.expect(full, config.OTHER * (ROW_BYTES + _TERM_BYTES))
                load_matrix(q_source, shared.q, stage, full, work.queries, head, row, DIM_QK)
                load_matrix(dout_source, shared.dout, stage, full, work.queries, head, row, DIM_V)
                at = 2 * (_query_slot(problem, work, head, config).to(tl.int32) + row)
                for TERM in tl.static_range(2):
                    terms = shared.terms.index(2 * stage + TERM)
                    tma_load(terms_descriptor, [at + TERM * config.OTHER], full, terms)
                turn += 1
        release(shared.queue.gate, taken)
        taken += 1
        index, first_head, first = receive(shared.queue, taken)


@jit
def _differentiate(
    problem: Problem, results: _Results, shared: _Shared, config: Config, _roles: Roles,
    outlet: _Outlet, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup over all of the program's tiles."""
    taken, busy, turn, unsent = 0, 0, 0, 0
    index, first_head, first = receive(shared.queue, taken)
    while index != DONE:
        release(shared.queue.gate, taken)
        heads, own_first = results.heads_per_tile, first + RANK * ROWS
        work = find_work(problem, results.dk, index, first_head, heads, first, config)
        dk, dv = new_totals(config.DIM_QK), new_totals(config.DIM_V)
        if work.steps > 0:
            head_kv, heads_kv = first_head // config.GROUP, problem.heads // config.GROUP
            k_words = load_words(
                problem.dropout, work.keys, head_kv, heads_kv, own_first, ROWS, True
            )
            stage = acquire(shared.keys_gate, busy)
            for EDGE in tl.static_range(1, -1, -1):
                for step in range(step_count(work.tiles, EDGE)):
                    row = step_row(work.tiles, problem.summary, step, config, EDGE)
                    for head in range(first_head, first_head + heads):
                        coord = TileCoord(work.keys.number, tl.cast(head, tl.int32), own_first, row)
                        dk, dv = _step(
                            problem, results.dk, shared, work, coord, unhoisted(stage), turn,
                            k_words, dk, dv, outlet, unsent, config, RANK, EDGE,
                        )  # fmt: skip
                        unsent = _place_of_dq(problem, work, coord, outlet, config, RANK)
                        turn += 1
            release(shared.keys_gate, busy)
            busy += 1
        _store(problem, results, work, dk, dv, config, RANK)
        taken += 1
        index, first_head, first = receive(shared.queue, taken)
    fence_async_shared()
    warpgroup_barrier()
    _send_last_dq(outlet, turn, unsent)
    tma_store_wait(0)


@jit
def _step(
    problem: Problem, view: View, shared: _Shared, work: Work, coord: TileCoord,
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
    stage = acquire(shared.step_gate, turn)
    q, dout = matrix_in(shared.q, stage, config.DIM_QK), matrix_in(shared.dout, stage, config.DIM_V)
    k = rows_of(matrix_in(shared.k, keys_stage, config.DIM_QK), RANK * ROWS)
    v = rows_of(matrix_in(shared.v, keys_stage, config.DIM_V), RANK * ROWS)
    products, dproducts = start_row_products(k, q), start_row_products(v, dout)

    PER_QUERY: tl.constexpr = gl.SliceLayout(0, product_layout(config.OTHER))
    shift = shared.terms.index(2 * stage).load(PER_QUERY)
    scores = finish(products, part_count(config.DIM_V))
    scores, dcap = modify_scores(scores, 0, problem.scoring, band, coord, False)
    if EDGE:
        scores = apply_mask(scores, band, coord, flags, view, work.queries)
    weights = tile_weights(scores, problem.scoring, shift[None, :])
    kept = apply_dropout(weights, dropout, k_words, q_words).to(shared.q.dtype)
    weights *= dcap
    delta = shared.terms.index(2 * stage + 1).load(PER_QUERY)
    dweights = scale_kept(apply_dropout(finish(dproducts, 0), dropout, k_words, q_words), dropout)
    dscores = (weights * (dweights - delta[None, :])).to(shared.q.dtype)
    new_dv = start_weighted(dv, kept, dout)

    both = _exchange(shared.dscores, dscores, turn, RANK)
    WIDTH: tl.constexpr = dq_block_width(config.DIM_QK, RANK)
    START: tl.constexpr = RANK * dq_block_width(config.DIM_QK, 0)
    columns = columns_in(shared.k, keys_stage, START, WIDTH, config.DIM_QK)
    new_dq = warpgroup_mma(
        both.permute((1, 0)), columns, zeros(WIDTH), use_acc=False, is_async=True
    )
    _send_last_dq(outlet, turn, unsent)
    dv = finish_all(new_dv, 1)
    new_dk = start_weighted(dk, dscores, q)
    buffer = outlet.buffers.index(turn & 1)
    buffer.store(to_register_order(finish(new_dq, part_count(config.DIM_QK))).reshape(buffer.shape))
    dk = finish_all(new_dk, 0)
    release(shared.step_gate, turn)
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
    slot = _query_slot(problem, work, coord.head, config) + coord.other_first
    at = slot * padded_width(config.DIM_QK) + ROWS * RANK * dq_block_width(config.DIM_QK, 0)
    return (at // outlet.buffers.shape[2]).to(tl.int32)


@jit
def _store(
    problem: Problem, results: _Results, work: Work, dk: Matrix, dv: Matrix,
    config: Config, RANK: tl.constexpr,
) -> None:  # fmt: skip
    head, first = work.head // config.GROUP, work.first + RANK * ROWS
    dk, dv = _times(dk, problem.scoring.scale), _times(dv, scale_kept(1.0, problem.dropout))
    if not results.IS_GROUPED or results.heads_per_tile == config.GROUP:
        store_matrix(results.dk, work.keys, head, first, dk, config.DIM_QK)
        store_matrix(results.dv, work.keys, head, first, dv, config.DIM_V)
    elif first < work.keys.length:
        heads = problem.heads // config.GROUP
        slot = first + slot_of(
            problem.seqlens_kv, work.keys, problem.sequences, head, heads, config.OWN
        )
        add_matrix(results.dk_sums + slot * padded_width(config.DIM_QK), dk, config.DIM_QK)
        add_matrix(results.dv_sums + slot * padded_width(config.DIM_V), dv, config.DIM_V)


@jit
def _times(totals: Matrix, factor: tl.tensor) -> Matrix:
    scaled: Matrix = ()
    for PART in tl.static_range(len(totals)):
        scaled += (totals[PART] * factor,)
    return scaled
