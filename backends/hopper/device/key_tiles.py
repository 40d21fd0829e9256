"""What the two kernels that own keys share: their helper warps, and the way out for dK and dV.

A tile walks over the queries of one or more heads of a group, or over a share of one head's. The
dealer counts each share as a further set of heads. Tiles that have the same keys add to fp32 sums.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import padded_width
from attn_dispatch.backends.hopper.device.matrices import (
    Matrix,
    Source,
    load_matrix,
    matrix_bytes,
    new_buffers,
)
from attn_dispatch.backends.hopper.device.pipeline import Gate, new_gate, release, reserve, stage_of
from attn_dispatch.backends.hopper.device.results import add_matrix, store_matrix
from attn_dispatch.backends.hopper.device.sums import slot_of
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
from attn_dispatch.backends.hopper.gluon import Buffer, Descriptor, jit, mbarrier, tma_load
from attn_dispatch.backends.hopper.tiles import UNSPECIALIZED, Roles
from attn_dispatch.backends.triton.device.addressing import Config, View
from attn_dispatch.backends.triton.device.schedule import any_step_row

UNSPECIALIZED_FOR_KEYS = (*UNSPECIALIZED, "dout_step", "heads_per_tile", "shares")
_QUEUE_STAGES = tl.constexpr(1)
"""Tiles are few and long, so none is claimed before the last has been loaded."""
_TERM_BYTES = tl.constexpr(4)


class KeyResults(NamedTuple):
    dk: View
    dv: View
    dk_sums: Any
    dv_sums: Any
    heads_per_tile: tl.tensor
    shares: tl.tensor
    GROUP: tl.constexpr
    """A constant comes last, for the reason that `Problem` gives."""


class Operands(NamedTuple):
    k: Buffer
    v: Buffer
    q: Buffer
    dout: Buffer
    keys_gate: Gate
    step_gate: Gate
    queue: Queue


@jit
def new_operands(
    q: Descriptor, k: Descriptor, v: Descriptor, dout: Descriptor, config: Config, roles: Roles
) -> Operands:
    READERS: tl.constexpr = roles.WARPGROUPS + roles.HAS_DQ_WARPGROUP
    return Operands(
        new_buffers(k, roles.OWN_STAGES, config.DIM_QK),
        new_buffers(v, roles.OWN_STAGES, config.DIM_V),
        new_buffers(q, roles.STAGES, config.DIM_QK),
        new_buffers(dout, roles.STAGES, config.DIM_V),
        new_gate(roles.OWN_STAGES, READERS),
        new_gate(roles.STAGES, roles.WARPGROUPS),
        new_queue(_QUEUE_STAGES, READERS),
    )


@jit
def find_key_work(
    problem: Problem, results: KeyResults, index: tl.tensor, lane: tl.tensor, first: tl.tensor,
    config: Config,
) -> Work:  # fmt: skip
    return find_work(
        problem, results.dk, index, lane % problem.heads, results.heads_per_tile, first, config,
        lane // problem.heads, results.shares,
    )  # fmt: skip


@jit
def query_slot(problem: Problem, work: Work, head: tl.tensor, config: Config) -> tl.tensor:
    return slot_of(
        problem.seqlens_q, work.queries, problem.sequences, head, problem.heads, config.OTHER
    )


@jit
def deal_key_tiles(
    problem: Problem, results: KeyResults, operands: Operands, config: Config, schedule: Schedule
) -> None:
    lanes = problem.heads * results.shares
    deal_tiles(problem, operands.queue, schedule, lanes, results.heads_per_tile, config)


@jit
def load_operands(
    problem: Problem, results: KeyResults, operands: Operands, config: Config,
    q: Source, k: Source, v: Source, dout: Source, terms: tl.tuple,
) -> None:  # fmt: skip
    """Run the loading warp. `terms` is empty, or a descriptor and buffers for shifts and deltas."""
    DIM_QK: tl.constexpr = config.DIM_QK
    DIM_V: tl.constexpr = config.DIM_V
    DTYPE: tl.constexpr = operands.q.dtype
    ROW_BYTES: tl.constexpr = matrix_bytes(1, DIM_QK, DTYPE) + matrix_bytes(1, DIM_V, DTYPE)
    TERMS: tl.constexpr = 2 if len(terms) > 0 else 0
    keys_gate, step_gate = operands.keys_gate, operands.step_gate
    taken, busy, turn = 0, 0, 0
    index, lane, first = receive(operands.queue, taken)
    while index != DONE:
        work = find_key_work(problem, results, index, lane, first, config)
        if work.steps > 0:
            full, stage = reserve(keys_gate, busy), stage_of(keys_gate, busy)
            mbarrier.expect(full, config.OWN * ROW_BYTES)
            head_kv = work.head // config.GROUP
            load_matrix(k, operands.k, stage, full, work.keys, head_kv, first, DIM_QK)
            load_matrix(v, operands.v, stage, full, work.keys, head_kv, first, DIM_V)
            busy += 1
        for step in range(work.steps):
            row = any_step_row(work.tiles, problem.summary, step, config)
            for head in range(work.head, work.head + results.heads_per_tile):
                full, stage = reserve(step_gate, turn), stage_of(step_gate, turn)
                mbarrier.expect(full, config.OTHER * (ROW_BYTES + TERMS * _TERM_BYTES))
                load_matrix(q, operands.q, stage, full, work.queries, head, row, DIM_QK)
                load_matrix(dout, operands.dout, stage, full, work.queries, head, row, DIM_V)
                at = TERMS * (query_slot(problem, work, head, config).to(tl.int32) + row)
                for TERM in tl.static_range(TERMS):
                    buffer = terms[1].index(TERMS * stage + TERM)
                    tma_load(terms[0], [at + TERM * config.OTHER], full, buffer)
                turn += 1
        release(operands.queue.gate, taken)
        taken += 1
        index, lane, first = receive(operands.queue, taken)


@jit
def store_gradient(
    problem: Problem, results: KeyResults, work: Work, first: tl.tensor,
    totals: Matrix, factor: tl.tensor, config: Config, IS_DV: tl.constexpr,
) -> None:  # fmt: skip
    """Store a warpgroup's rows of dK or dV, times a factor."""
    DIM: tl.constexpr = config.DIM_V if IS_DV else config.DIM_QK
    head, heads = work.head // config.GROUP, problem.heads // config.GROUP
    scaled: Matrix = ()
    for PART in tl.static_range(len(totals)):
        scaled += (totals[PART] * factor,)
    if (results.shares == 1) & (results.heads_per_tile == results.GROUP):
        store_matrix(results.dv if IS_DV else results.dk, work.keys, head, first, scaled, DIM)
    elif first < work.keys.length:
        sums = results.dv_sums if IS_DV else results.dk_sums
        slot = slot_of(problem.seqlens_kv, work.keys, problem.sequences, head, heads, config.OWN)
        add_matrix(sums + (slot + first) * padded_width(DIM), scaled, DIM)
