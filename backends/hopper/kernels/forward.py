"""The forward kernel: each of one or two warpgroups owns 64 of a tile's queries.

A warpgroup takes one step's softmax while the tensor cores weigh the values of the step before.
Two warpgroups also take turns at starting products, so one's softmax runs under another's products.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import part_count
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    Source,
    finish,
    finish_all,
    in_registers,
    load_matrix,
    matrix_bytes,
    matrix_in,
    new_buffers,
    new_totals,
    product_layout,
    scale_rows,
    start_output,
    start_row_products,
    to_pairs,
    zeros,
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
from attn_dispatch.backends.hopper.device.rows import Rows, joined, new_rows, reset_if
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
    warpgroup_barrier,
)
from attn_dispatch.backends.hopper.tiles import HELPER_REGISTERS, UNSPECIALIZED, Roles
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View, statistics_offset
from attn_dispatch.backends.triton.device.dropout import (
    Dropout,
    apply_dropout,
    load_words,
    scale_kept,
)
from attn_dispatch.backends.triton.device.fp8 import Descales, score_descale, value_descale
from attn_dispatch.backends.triton.device.masking import apply_mask, load_pair_tile
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.ptx import unhoisted
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    any_step_row,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import Scoring, modify_scores
from attn_dispatch.backends.triton.device.softmax import (
    add_sink,
    finalize,
    online_softmax,
)

_QUEUE_STAGES = tl.constexpr(2)
"""Tiles can be short, so the next one is picked while the last is loaded."""


class _Results(NamedTuple):
    out: View
    lse: Any
    sinks: Any
    max_logit: Any
    descales: Descales
    DIM: tl.constexpr
    """The output's head size comes last, for the reason that `Problem` gives."""


class _Shared(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    q_gate: Gate
    k_gate: Gate
    v_gate: Gate
    queue: Queue


@jit(do_not_specialize=UNSPECIALIZED)
def forward_kernel(
    q_descriptor: Descriptor, k_descriptor: Descriptor, v_descriptor: Descriptor,
    q_step: int, k_step: int, v_step: int,
    out_view: View, lse: tl.tensor, sinks: tl.tensor, max_logit: tl.tensor, descales: Descales,
    count: int, per_bundle: int, in_last: int, counter: tl.tensor, is_dynamic: int, roles: Roles,
    summary: Summary, horizons: tl.tensor,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    shared = _Shared(
        new_buffers(q_descriptor, roles.OWN_STAGES * roles.WARPGROUPS, config.DIM_QK),
        new_buffers(k_descriptor, roles.STAGES, config.DIM_QK),
        new_buffers(v_descriptor, roles.STAGES, config.DIM_V),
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
            _Results(out_view, lse, sinks, max_logit, descales, config.DIM_V),
            shared, config, roles,
        ),
        ((),) * roles.WARPGROUPS,
        (
            (
                _load, Source(q_descriptor, q_step), Source(k_descriptor, k_step),
                Source(v_descriptor, v_step),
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
    q_source: Source, k_source: Source, v_source: Source,
) -> None:  # fmt: skip
    """Run the loading warp. Each turn has one step's keys and the values of the step before."""
    # The first turn has no values. Whatever the stage holds goes into an output that is lost.
    mbarrier.arrive(reserve(shared.v_gate, 0))
    taken, busy, turn = 0, 0, 0
    index, head, first = receive(shared.queue, taken)
    while index != DONE:
        work = find_work(problem, results.out, index, head, 1, first, config)
        if work.steps > 0:
            full = reserve(shared.q_gate, busy)
            mbarrier.expect(full, matrix_bytes(config.OWN, config.DIM_QK, shared.q.dtype))
            for RANK in tl.static_range(roles.WARPGROUPS):
                load_matrix(
                    q_source, shared.q, stage_of(shared.q_gate, busy) * roles.WARPGROUPS + RANK,
                    full, work.queries, head, first + RANK * ROWS, config.DIM_QK,
                )  # fmt: skip
            busy += 1
        for step in range(work.steps):
            if roles.SEGMENT_STEPS:
                key = (work.tiles.begin + step) * config.OTHER
            else:
                key = any_step_row(work.tiles, problem.summary, step, config)
            _fetch(k_source, shared.k, shared.k_gate, turn, work, key, config, config.DIM_QK)
            turn += 1
            _fetch(v_source, shared.v, shared.v_gate, turn, work, key, config, config.DIM_V)
        release(shared.queue.gate, taken)
        taken += 1
        index, head, first = receive(shared.queue, taken)


@jit
def _fetch(
    source: Source, buffers: Buffer, gate: Gate, turn: tl.tensor, work: Work, key: tl.tensor,
    config: Config, DIM: tl.constexpr,
) -> None:  # fmt: skip
    full, head = reserve(gate, turn), work.head // config.GROUP
    mbarrier.expect(full, matrix_bytes(config.OTHER, DIM, buffers.dtype))
    load_matrix(source, buffers, stage_of(gate, turn), full, work.keys, head, key, DIM)


@jit
def _attend(
    problem: Problem, results: _Results, shared: _Shared, config: Config, roles: Roles,
    RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup over all of the program's tiles, as one stream of steps.

    A tile's first step thus ends the tile before it. The stream opens with a tile beyond the rows,
    of which nothing is stored.
    """
    if RANK == 1:
        pass_turn(RANK)
    taken, busy, turn = 0, 0, 0
    zero = tl.cast(0, tl.int32)
    last = find_work(problem, results.out, zero, zero, 1, problem.rows_q, config)
    out, rows = new_totals(config.DIM_V), new_rows(config)
    if roles.SEGMENT_STEPS:
        total, total_rows = out, rows
    kept = to_pairs(zeros(config.OTHER).to(shared.v.dtype))
    index, head, first = receive(shared.queue, taken)
    while index != DONE:
        release(shared.queue.gate, taken)
        work = find_work(problem, results.out, index, head, 1, first, config)
        if work.steps == 0:
            nothing = new_totals(config.DIM_V)
            _store(problem, results, work, nothing, new_rows(config), config, RANK)
        else:
            slot = acquire(shared.q_gate, busy) * roles.WARPGROUPS + RANK
            q = matrix_in(shared.q, slot, config.DIM_QK)
            if roles.OWN_IN_REGISTERS:
                q = in_registers(q, config.OTHER)
                fence_async_shared()  # TMA must not refill the stage ahead of those loads.
                warpgroup_barrier()
                release(shared.q_gate, busy)
            q_words = load_words(
                problem.dropout, work.queries, head, problem.heads, first + RANK * ROWS, ROWS, False
            )
            descale = score_descale(results.descales, head // config.GROUP)
            if roles.SEGMENT_STEPS:
                first_steps = work.steps
            else:
                # The first step shares the loop of the edges, as each copy of a step is long code.
                edges = step_count(work.tiles, True)
                first_steps = tl.maximum(edges, 1)
            for step in range(first_steps):
                if roles.SEGMENT_STEPS:
                    tile, opens = work.tiles.begin + step, unhoisted(step) == 0
                    is_edge = (tile < work.tiles.inner_begin) | (tile >= work.tiles.inner_end)
                    closes, key = opens | (tile % roles.SEGMENT_STEPS == 0), tile * config.OTHER
                else:
                    closes = unhoisted(step) == 0
                    key = any_step_row(work.tiles, problem.summary, step, config)
                    is_edge = edges > 0
                out, row_scale, kept, next_rows = _step(
                    problem, results.out, shared, work, turn, key, is_edge,
                    q, descale, q_words, out, kept, reset_if(closes, rows, config),
                    config, roles, RANK, True,
                )  # fmt: skip
                if closes:
                    if roles.SEGMENT_STEPS:
                        total, total_rows = joined(total, total_rows, out, rows, problem.scoring)
                        if opens:
                            _store(problem, results, last, total, total_rows, config, RANK)
                            total, total_rows = new_totals(config.DIM_V), new_rows(config)
                    else:
                        _store(problem, results, last, out, rows, config, RANK)
                    out = new_totals(config.DIM_V)
                else:
                    out = scale_rows(out, row_scale)
                rows = next_rows
                turn += 1
            if not roles.SEGMENT_STEPS:
                for step in range((edges == 0).to(tl.int32), step_count(work.tiles, False)):
                    out, row_scale, kept, rows = _step(
                        problem, results.out, shared, work, turn,
                        step_row(work.tiles, problem.summary, step, config, False), False,
                        q, descale, q_words, out, kept, rows, config, roles, RANK, False,
                    )  # fmt: skip
                    out = scale_rows(out, row_scale)
                    turn += 1
            last = work
            if not roles.OWN_IN_REGISTERS:
                release(shared.q_gate, busy)
            busy += 1
        taken += 1
        index, head, first = receive(shared.queue, taken)
    out = finish_all(start_output(shared.v, shared.v_gate, turn, out, kept, config.DIM_V), 0)
    if roles.SEGMENT_STEPS:
        out, rows = joined(total, total_rows, out, rows, problem.scoring)
    _store(problem, results, last, out, rows, config, RANK)


@jit
def _step(
    problem: Problem, view: View, shared: _Shared, work: Work, turn: tl.tensor,
    key: tl.tensor, is_masked: tl.tensor,
    q: Matrix, descale: tl.tensor, q_words: tl.tensor, out: Matrix, kept: tl.tensor, rows: Rows,
    config: Config, roles: Roles, RANK: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[Matrix, tl.tensor, tl.tensor, Rows]:  # fmt: skip
    """Add the weighted values of the step before to the output, and find this step's weights.

    Return the output, the scale that it needs before more is added, the weights and the rows.
    """
    band, coord = (
        work.band,
        TileCoord(work.queries.number, work.head, work.first + RANK * ROWS, key),
    )
    biases = load_pair_tile(problem.bias, band, coord, ROWS, config.OTHER, EDGE)
    flags = load_pair_tile(problem.hidden, band, coord, ROWS, config.OTHER, True) if EDGE else 0
    head_kv, heads_kv = work.head // config.GROUP, problem.heads // config.GROUP
    k_words = load_words(problem.dropout, work.keys, head_kv, heads_kv, key, config.OTHER, True)
    k = matrix_in(shared.k, acquire(shared.k_gate, turn), config.DIM_QK)
    if roles.WARPGROUPS == 2:
        wait_for_turn(RANK)
    products = start_row_products(q, k)
    weighted = start_output(shared.v, shared.v_gate, turn, out, kept, config.DIM_V)
    if roles.WARPGROUPS == 2:
        pass_turn(RANK)

    scores = finish(products, part_count(config.DIM_V))
    release(shared.k_gate, turn)
    scores = gl.convert_layout(scores, product_layout(config.OTHER), True) * descale
    scores, _ = modify_scores(scores, biases, problem.scoring, problem.mods, band, coord, False)
    if is_masked:
        scores = apply_mask(scores, band, coord, flags, problem.mods, view, work.keys)
    weights, row_scale, row_max, row_sum = online_softmax(
        scores, rows.max, rows.sum, problem.scoring, EDGE
    )
    weights = apply_dropout(weights, problem.dropout, q_words, k_words)
    out = finish_all(weighted, 0)
    release(shared.v_gate, turn)
    return out, row_scale, to_pairs(weights.to(shared.v.dtype)), Rows(row_max, row_sum)


@jit
def _store(
    problem: Problem, results: _Results, work: Work, out: Matrix, rows: Rows,
    config: Config, RANK: tl.constexpr,
) -> None:  # fmt: skip
    head, first = work.head, work.first + RANK * ROWS
    at = first + gl.arange(0, ROWS, rows.max.type.layout)
    live = at < work.queries.length
    row_max, row_lse, final_scale = finalize(rows.max, rows.sum, live, problem.scoring)
    if results.max_logit is not None:
        tl.atomic_max(results.max_logit + head, tl.max(row_max, 0), sem="relaxed")
    if results.sinks is not None:
        sink = tl.load(results.sinks + head).to(tl.float32)
        row_lse, final_scale = add_sink(sink, row_lse, final_scale)
    final_scale *= value_descale(results.descales, head // config.GROUP)
    out = scale_rows(out, scale_kept(final_scale, problem.dropout))
    store_matrix(results.out, work.queries, head, first, out, results.DIM)
    lse = results.lse + statistics_offset(work.queries, head, problem.heads)
    tl.store(lse + at, row_lse, mask=at < work.queries.writable)
