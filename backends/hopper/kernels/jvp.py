"""The kernel of forward mode, with the algebra of the portable one. Each warpgroup owns 64 queries.

The output and its tangent leave no registers for a second step in flight. So a step's softmax runs
under the products of its tangents, and the two warpgroups take turns at it, so that the other one's
products fill the gaps.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import part_count
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    Source,
    finish,
    finish_all,
    load_matrix,
    matrix_bytes,
    matrix_in,
    new_buffers,
    new_totals,
    scale_rows,
    start_row_products,
    start_weighted,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    Gate,
    acquire,
    new_gate,
    pass_turn,
    release,
    reserve,
    stage_of,
    wait_for_turn,
)
from attn_dispatch.backends.hopper.device.results import store_matrix
from attn_dispatch.backends.hopper.device.rows import Rows, new_rows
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
    gl,
    jit,
    mbarrier,
    specialize,
)
from attn_dispatch.backends.hopper.tiles import HELPER_REGISTERS, UNSPECIALIZED, Roles
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View, statistics_offset
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.masking import apply_mask
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.schedule import Summary, step_count, step_row
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.softmax import online_softmax
from attn_dispatch.backends.triton.kernels.jvp import Statistics, store_statistics

_QUEUE_STAGES = tl.constexpr(2)


class _Results(NamedTuple):
    out: View
    tout: View
    statistics: Statistics
    DIM: tl.constexpr
    """The output's head size comes last, for the reason that `Problem` gives."""


class _Shared(NamedTuple):
    """Each even slot of these buffers has a matrix, and the next slot its tangent."""

    q: Buffer
    k: Buffer
    v: Buffer
    q_gate: Gate
    k_gate: Gate
    v_gate: Gate
    queue: Queue


@jit(do_not_specialize=(*UNSPECIALIZED, "tq_step", "tk_step", "tv_step"))
def jvp_kernel(
    q: Descriptor, tq: Descriptor, k: Descriptor, tk: Descriptor, v: Descriptor, tv: Descriptor,
    q_step: int, tq_step: int, k_step: int, tk_step: int, v_step: int, tv_step: int,
    out_view: View, tout_view: View, statistics: Statistics,
    count: int, per_bundle: int, in_last: int, counter: tl.tensor, is_dynamic: int, roles: Roles,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    shared = _Shared(
        new_buffers(q, 2 * roles.OWN_STAGES * roles.WARPGROUPS, config.DIM_QK),
        new_buffers(k, 2 * roles.STAGES, config.DIM_QK),
        new_buffers(v, 2 * roles.STAGES, config.DIM_V),
        new_gate(roles.OWN_STAGES, roles.WARPGROUPS),
        new_gate(roles.STAGES, roles.WARPGROUPS),
        new_gate(roles.STAGES, roles.WARPGROUPS),
        new_queue(_QUEUE_STAGES, roles.WARPGROUPS),
    )
    specialize(
        _attend,
        (
            Problem(
                summary, horizons, scoring, mods, bias, hidden, dropout, seqlens_q, seqlens_kv,
                rows_q, rows_kv, longest_q, longest_kv, sequences, heads, left, right, bottom_right,
                False,
            ),
            _Results(out_view, tout_view, statistics, config.DIM_V),
            shared, config, roles,
        ),
        ((),) * roles.WARPGROUPS,
        (
            (
                _load, Source(q, q_step), Source(tq, tq_step), Source(k, k_step),
                Source(tk, tk_step), Source(v, v_step), Source(tv, tv_step),
            ),
            (_deal, Schedule(count, per_bundle, in_last, counter, is_dynamic)),
        ),
        (roles.REGISTERS, HELPER_REGISTERS),
    )  # fmt: skip


@jit
def _deal(
    problem: Problem, _results: _Results, shared: _Shared, config: Config, _roles: Roles,
    schedule: Schedule,
) -> None:  # fmt: skip
    deal_tiles(problem, shared.queue, schedule, problem.heads, 1, config)


@jit
def _load(
    problem: Problem, results: _Results, shared: _Shared, config: Config, roles: Roles,
    q: Source, tq: Source, k: Source, tk: Source, v: Source, tv: Source,
) -> None:  # fmt: skip
    taken, turn = 0, 0
    index, head, first = receive(shared.queue, taken)
    while index != DONE:
        work = find_work(problem, results.out, index, head, 1, first, config)
        full = reserve(shared.q_gate, taken)
        mbarrier.expect(full, 2 * matrix_bytes(config.OWN, config.DIM_QK, shared.q.dtype))
        for RANK in tl.static_range(roles.WARPGROUPS):
            slot = 2 * (stage_of(shared.q_gate, taken) * roles.WARPGROUPS + RANK)
            row = first + RANK * ROWS
            load_matrix(q, shared.q, slot, full, work.queries, head, row, config.DIM_QK)
            load_matrix(tq, shared.q, slot + 1, full, work.queries, head, row, config.DIM_QK)
        for EDGE in tl.static_range(2):
            for step in range(step_count(work.tiles, EDGE)):
                key = step_row(work.tiles, problem.summary, step, config, EDGE)
                _fetch(k, tk, shared.k, shared.k_gate, turn, work, key, config, config.DIM_QK)
                _fetch(v, tv, shared.v, shared.v_gate, turn, work, key, config, config.DIM_V)
                turn += 1
        release(shared.queue.gate, taken)
        taken += 1
        index, head, first = receive(shared.queue, taken)


@jit
def _fetch(
    source: Source, tangent: Source, buffers: Buffer, gate: Gate, turn: tl.tensor, work: Work,
    key: tl.tensor, config: Config, DIM: tl.constexpr,
) -> None:  # fmt: skip
    full, slot, head = reserve(gate, turn), 2 * stage_of(gate, turn), work.head // config.GROUP
    mbarrier.expect(full, 2 * matrix_bytes(config.OTHER, DIM, buffers.dtype))
    load_matrix(source, buffers, slot, full, work.keys, head, key, DIM)
    load_matrix(tangent, buffers, slot + 1, full, work.keys, head, key, DIM)


@jit
def _attend(
    problem: Problem, results: _Results, shared: _Shared, config: Config, roles: Roles,
    RANK: tl.constexpr,
) -> None:  # fmt: skip
    if RANK == 1:
        pass_turn(RANK)
    taken, turn = 0, 0
    index, head, first = receive(shared.queue, taken)
    while index != DONE:
        release(shared.queue.gate, taken)
        work = find_work(problem, results.out, index, head, 1, first, config)
        slot = 2 * (acquire(shared.q_gate, taken) * roles.WARPGROUPS + RANK)
        out, tout, rows = new_totals(config.DIM_V), new_totals(config.DIM_V), new_rows(config)
        trow_sum = rows.sum
        for EDGE in tl.static_range(2):
            for step in range(step_count(work.tiles, EDGE)):
                key = step_row(work.tiles, problem.summary, step, config, EDGE)
                out, tout, rows, trow_sum = _step(
                    problem, results.out, shared, work, turn, key, slot,
                    out, tout, rows, trow_sum, config, RANK, EDGE,
                )  # fmt: skip
                turn += 1
        release(shared.q_gate, taken)
        _store(problem, results, work, out, tout, rows, trow_sum, RANK)
        taken += 1
        index, head, first = receive(shared.queue, taken)


@jit
def _with_tangent(buffers: Buffer, slot: tl.tensor, DIM: tl.constexpr) -> tuple[Matrix, Matrix]:
    return matrix_in(buffers, slot, DIM), matrix_in(buffers, slot + 1, DIM)


@jit
def _step(
    problem: Problem, view: View, shared: _Shared, work: Work, turn: tl.tensor, key: tl.tensor,
    q_slot: tl.tensor, out: Matrix, tout: Matrix, rows: Rows, trow_sum: tl.tensor,
    config: Config, RANK: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[Matrix, Matrix, Rows, tl.tensor]:  # fmt: skip
    q, tq = _with_tangent(shared.q, q_slot, config.DIM_QK)
    k, tk = _with_tangent(shared.k, 2 * acquire(shared.k_gate, turn), config.DIM_QK)
    products = start_row_products(q, k)
    tproducts = start_row_products(tq + q, k + tk)  # These join the columns of two matrices.

    scores = finish(products, 2 * part_count(config.DIM_QK))
    wait_for_turn(RANK)
    if EDGE:
        coord = TileCoord(work.queries.number, work.head, work.first + RANK * ROWS, key)
        scores = apply_mask(scores, work.band, coord, 0, problem.mods, view, work.keys)
    weights, row_scale, row_max, row_sum = online_softmax(
        scores, rows.max, rows.sum, problem.scoring, EDGE
    )
    out, tout = scale_rows(out, row_scale), scale_rows(tout, row_scale)
    tweights = finish(tproducts, 0) * problem.scoring.scale * weights
    release(shared.k_gate, turn)
    trow_sum = trow_sum * row_scale + tl.sum(tweights, 1)
    kept, tkept = weights.to(shared.v.dtype), tweights.to(shared.v.dtype)

    v, tv = _with_tangent(shared.v, 2 * acquire(shared.v_gate, turn), config.DIM_V)
    pass_turn(RANK)
    sums = start_weighted(out, kept, v)
    tsums = start_weighted(start_weighted(tout, kept, tv), tkept, v)
    out, tout = finish_all(sums, 0), finish_all(tsums, 0)
    release(shared.v_gate, turn)
    return out, tout, Rows(row_max, row_sum), trow_sum


@jit
def _store(
    problem: Problem, results: _Results, work: Work, out: Matrix, tout: Matrix, rows: Rows,
    trow_sum: tl.tensor, RANK: tl.constexpr,
) -> None:  # fmt: skip
    queries, head, first = work.queries, work.head, work.first + RANK * ROWS
    own = first + gl.arange(0, ROWS, rows.max.type.layout)
    final_scale, tlse = store_statistics(
        results.statistics, statistics_offset(queries, head, problem.heads) + own,
        own < queries.writable, head, own < queries.length, rows.max, rows.sum, trow_sum,
        problem.scoring,
    )  # fmt: skip
    out, tout = scale_rows(out, final_scale), scale_rows(tout, final_scale)
    lost = scale_rows(out, tlse)
    tangent: Matrix = ()
    for PART in tl.static_range(len(out)):
        tangent += (tout[PART] - lost[PART],)
    store_matrix(results.tout, queries, head, first, tangent, results.DIM)
    store_matrix(results.out, queries, head, first, out, results.DIM)
