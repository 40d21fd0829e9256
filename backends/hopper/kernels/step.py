"""The kernel for steps: each of two warpgroups owns 64 of the rows of a KV group's tile.

It overlaps its softmax and its products as the forward kernel does. A third warpgroup gathers keys.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import part_count
from attn_dispatch.backends.hopper.device.gathers import (
    gather_keys,
    gather_queries,
    locate_keys,
    new_boxes,
)
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    finish,
    finish_all,
    from_pairs,
    matrix_in,
    new_totals,
    scale_rows,
    start_row_products,
    start_weighted,
    to_pairs,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    WARPGROUP_THREADS,
    Gate,
    acquire_copies,
    new_gate,
    pass_turn,
    release,
    reserve,
    stage_of,
    wait_for_turn,
)
from attn_dispatch.backends.hopper.device.steps import (
    Step,
    await_queries,
    new_rows,
    rows_from,
    share_of,
    store_split,
    walk,
    weigh,
)
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    arrive_after_copies,
    jit,
    launch_dependents,
    specialize,
    warpgroup_barrier,
)
from attn_dispatch.backends.hopper.tiles import STEP_REGISTERS, UNSPECIALIZED_FOR_STEPS
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.pairs import Pairs
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.kernels.merge import Parts
from attn_dispatch.backends.triton.kernels.splits import Batch, Split, step_range


class _Shared(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    k_gate: Gate
    v_gate: Gate


@jit(do_not_specialize=UNSPECIALIZED_FOR_STEPS)
def step_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, parts: Parts,
    lanes: int, shares: int, items: int, smallest_share: int, part_rows: int, STAGES: tl.constexpr,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    launch_dependents()
    batch = Batch(
        seqlens_q.starts, seqlens_q.used, seqlens_kv.starts, seqlens_kv.used,
        rows_q, rows_kv, longest_q, longest_kv, sequences, heads, left, right, bottom_right, lanes,
    )  # fmt: skip
    share = share_of(batch, shares, items, smallest_share, parts, config)
    shared = _Shared(
        new_boxes(q_view, 2, ROWS, config.DIM_QK),
        new_boxes(k_view, STAGES, config.OTHER, config.DIM_QK),
        new_boxes(v_view, STAGES, config.OTHER, config.DIM_V),
        new_gate(STAGES, 2, WARPGROUP_THREADS),
        new_gate(STAGES, 2, WARPGROUP_THREADS),
    )
    specialize(
        _compute,
        (
            Step(
                q_view, k_view, v_view, out_view, lse, sinks, parts, part_rows, scoring, mods,
                batch, share, config.GROUP,
            ),
            shared, config,
        ),
        ((), ()), (), STEP_REGISTERS, ((_gather,),),
    )  # fmt: skip


@jit
def _gather(step: Step, shared: _Shared, config: Config) -> None:
    walk(step, shared, config, _gather_split, 0)


@jit
def _gather_split(
    step: Step, shared: _Shared, split: Split, turn: tl.tensor, config: Config, _RANK: tl.constexpr
) -> tl.tensor:
    first_step, stop_step = step_range(split, split.steps)
    for number in range(first_step, stop_step):
        key, stage = split.lowest + number * config.OTHER, stage_of(shared.k_gate, turn)
        rows = locate_keys(step.k, split.tile, key, config.OTHER)
        full = reserve(shared.k_gate, turn)
        gather_keys(rows, shared.k, stage, 0, config.DIM_QK)
        arrive_after_copies(full, False)
        rows = locate_keys(step.v, split.tile, key, config.OTHER)
        full = reserve(shared.v_gate, turn)
        gather_keys(rows, shared.v, stage, 0, config.DIM_V)
        arrive_after_copies(full, False)
        turn += 1
    return turn


@jit
def _compute(step: Step, shared: _Shared, config: Config, RANK: tl.constexpr) -> None:
    if RANK == 1:
        pass_turn(RANK)
    walk(step, shared, config, _attend, RANK)


@jit
def _attend(
    step: Step, shared: _Shared, split: Split, turn: tl.tensor, config: Config, RANK: tl.constexpr
) -> tl.tensor:
    first_step, stop_step = step_range(split, split.steps)
    out = new_totals(config.DIM_V)
    row_max, row_sum = new_rows(config)
    if first_step < stop_step:
        warpgroup_barrier()
        own = rows_from(split.tile, RANK * ROWS)
        gather_queries(step.q, own, shared.q, RANK, step.GROUP, 0, config.DIM_QK)
        await_queries()
        q = matrix_in(shared.q, RANK, config.DIM_QK)
        k = matrix_in(shared.k, acquire_copies(shared.k_gate, turn), config.DIM_QK)
        wait_for_turn(RANK)
        products = start_row_products(q, k)
        pass_turn(RANK)
        scores = finish(products, 0)
        release(shared.k_gate, turn)
        weights, _, row_max, row_sum = weigh(
            step, split, first_step, scores, row_max, row_sum, config, RANK * ROWS
        )
        kept = to_pairs(weights.to(shared.v.dtype))
        for number in range(first_step + 1, stop_step):
            k = matrix_in(shared.k, acquire_copies(shared.k_gate, turn + 1), config.DIM_QK)
            wait_for_turn(RANK)
            products = start_row_products(q, k)
            weighted = _start_output(shared, turn, out, kept, config)
            pass_turn(RANK)
            scores = finish(products, part_count(config.DIM_V))
            release(shared.k_gate, turn + 1)
            weights, row_scale, row_max, row_sum = weigh(
                step, split, number, scores, row_max, row_sum, config, RANK * ROWS
            )
            out = finish_all(weighted, 0)
            release(shared.v_gate, turn)
            out, kept = scale_rows(out, row_scale), to_pairs(weights.to(shared.v.dtype))
            turn += 1
        out = finish_all(_start_output(shared, turn, out, kept, config), 0)
        release(shared.v_gate, turn)
        turn += 1
    store_split(step, split, out, row_max, row_sum, config, RANK * ROWS, 0, config.DIM_V)
    return turn


@jit
def _start_output(
    shared: _Shared, turn: tl.tensor, out: Matrix, kept: tl.tensor, config: Config
) -> Matrix:
    v = matrix_in(shared.v, acquire_copies(shared.v_gate, turn), config.DIM_V)
    return start_weighted(out, from_pairs(kept, shared.v.dtype), v)
