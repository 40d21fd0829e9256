"""The kernel for latent attention's steps, whose values are the first part of their keys.

Values of 512 columns would fill a warpgroup's registers, so two own the same 64 rows, and each sums
half of the columns. The first also finds the weights. It leaves them for the second in the place of
the keys' last part, which nothing reads any more. A third warpgroup gathers the keys.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.gathers import gather_keys, gather_queries, locate_keys
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    finish,
    finish_all,
    matrix_in,
    new_boxes,
    new_totals,
    scale_rows,
    start_row_products,
    start_weighted,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    BOTH_WARPGROUPS,
    FIRST_BARRIER,
    WARPGROUP_THREADS,
    Gate,
    acquire,
    new_gate,
    release,
    reserve,
    stage_of,
)
from attn_dispatch.backends.hopper.device.rows import new_rows
from attn_dispatch.backends.hopper.device.steps import (
    Step,
    await_queries,
    share_of,
    store_split,
    walk,
    weigh,
)
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    arrive_after_copies,
    fence_async_shared,
    gl,
    jit,
    specialize,
    warpgroup_barrier,
    warpgroup_mma,
)
from attn_dispatch.backends.hopper.tiles import STEP_REGISTERS, UNSPECIALIZED_FOR_STEPS
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.pairs import Pairs
from attn_dispatch.backends.triton.device.ptx import (
    await_earlier_kernels,
    let_next_kernel_start,
    named_barrier,
)
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.splits import Batch, Split, step_range
from attn_dispatch.backends.triton.kernels.merge import Parts

_SCALE, _MAX, _SUM, _ROW_TERMS = map(tl.constexpr, range(4))


class _Heads(NamedTuple):
    """The buffers of q or k. A slot has two halves of the first part, and the last part."""

    halves: Buffer
    rest: Buffer


class _Shared(NamedTuple):
    q: _Heads
    k: _Heads
    rows: Buffer
    """Each stage has the scale, the max and the sum of each row after its step."""
    gate: Gate


@jit(do_not_specialize=UNSPECIALIZED_FOR_STEPS)
def latent_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, parts: Parts,
    lanes: int, shares: int, items: int, smallest_share: int, most_steps: int, part_rows: int,
    STAGES: tl.constexpr,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    await_earlier_kernels()
    let_next_kernel_start()
    batch = Batch(
        seqlens_q.starts, seqlens_q.used, seqlens_kv.starts, seqlens_kv.used,
        rows_q, rows_kv, longest_q, longest_kv, sequences, heads, left, right, bottom_right,
        lanes, most_steps,
    )  # fmt: skip
    share = share_of(batch, shares, items, smallest_share, parts, config)
    unswizzled: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    shared = _Shared(
        _new_heads(q_view, 1, config),
        _new_heads(k_view, STAGES, config),
        gl.allocate_shared_memory(tl.float32, [STAGES * _ROW_TERMS, ROWS], unswizzled),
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
def _new_heads(view: View, SLOTS: tl.constexpr, config: Config) -> _Heads:
    DTYPE: tl.constexpr = view.data.dtype.element_ty
    halves = new_boxes(DTYPE, 2 * SLOTS, ROWS, config.DIM_V // 2)
    return _Heads(halves, new_boxes(DTYPE, SLOTS, ROWS, config.DIM_QK - config.DIM_V))


@jit
def _matrix_in(heads: _Heads, slot: tl.tensor, config: Config) -> Matrix:
    HALF: tl.constexpr = config.DIM_V // 2
    halves = matrix_in(heads.halves, 2 * slot, HALF) + matrix_in(heads.halves, 2 * slot + 1, HALF)
    return halves + matrix_in(heads.rest, slot, config.DIM_QK - config.DIM_V)


@jit
def _gather(step: Step, shared: _Shared, config: Config) -> None:
    walk(step, shared, config, _gather_split, 0)


@jit
def _gather_split(
    step: Step, shared: _Shared, split: Split, turn: tl.tensor, config: Config, _RANK: tl.constexpr
) -> tl.tensor:
    HALF: tl.constexpr = config.DIM_V // 2
    first_step, stop_step = step_range(split, split.steps)
    for number in range(first_step, stop_step):
        key, stage = split.lowest + number * config.OTHER, stage_of(shared.gate, turn)
        rows = locate_keys(step.k, split.tile, key, config.OTHER)
        full = reserve(shared.gate, turn)
        for SIDE in tl.static_range(2):
            gather_keys(rows, shared.k.halves, 2 * stage + SIDE, SIDE * HALF, HALF)
        gather_keys(rows, shared.k.rest, stage, config.DIM_V, config.DIM_QK - config.DIM_V)
        arrive_after_copies(full, False)
        turn += 1
    return turn


@jit
def _compute(step: Step, shared: _Shared, config: Config, RANK: tl.constexpr) -> None:
    walk(step, shared, config, _attend, RANK)


@jit
def _attend(
    step: Step, shared: _Shared, split: Split, turn: tl.tensor, config: Config, RANK: tl.constexpr
) -> tl.tensor:
    HALF: tl.constexpr = config.DIM_V // 2
    first_step, stop_step = step_range(split, split.steps)
    if RANK == 0:
        warpgroup_barrier()
        for SIDE in tl.static_range(2):
            gather_queries(step.q, split.tile, shared.q.halves, SIDE, step.GROUP, SIDE * HALF, HALF)
        REST: tl.constexpr = config.DIM_QK - config.DIM_V
        gather_queries(step.q, split.tile, shared.q.rest, 0, step.GROUP, config.DIM_V, REST)
        await_queries()
    out = new_totals(HALF)
    row_max, row_sum = new_rows(config)
    for number in range(first_step, stop_step):
        stage = acquire(shared.gate, turn)
        v, terms = matrix_in(shared.k.halves, 2 * stage + RANK, HALF), stage * _ROW_TERMS
        if RANK == 0:
            q, k = _matrix_in(shared.q, 0, config), _matrix_in(shared.k, stage, config)
            scores = finish(start_row_products(q, k), 0)
            weights, row_scale, row_max, row_sum = weigh(
                step, split, number, scores, row_max, row_sum, config, 0
            )
            weights = weights.to(shared.k.rest.dtype)
            warpgroup_barrier()
            shared.k.rest.index(stage).store(weights)
            shared.rows.index(terms + _SCALE).store(row_scale)
            shared.rows.index(terms + _MAX).store(row_max)
            shared.rows.index(terms + _SUM).store(row_sum)
            fence_async_shared()
            named_barrier(FIRST_BARRIER + stage, BOTH_WARPGROUPS, False)
            products = start_weighted(scale_rows(out, row_scale), weights, v)
        else:
            named_barrier(FIRST_BARRIER + stage, BOTH_WARPGROUPS, True)
            row_scale = shared.rows.index(terms + _SCALE).load(row_max.type.layout)
            row_max = shared.rows.index(terms + _MAX).load(row_max.type.layout)
            row_sum = shared.rows.index(terms + _SUM).load(row_max.type.layout)
            total = scale_rows(out, row_scale)[0]
            products = (warpgroup_mma(shared.k.rest.index(stage), v[0], total, is_async=True),)
        out = finish_all(products, 0)
        warpgroup_barrier()
        release(shared.gate, turn)
        turn += 1
    store_split(step, split, out, row_max, row_sum, config, 0, RANK * HALF, HALF)
    return turn
