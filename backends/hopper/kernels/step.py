"""The kernel for steps: each of two warpgroups owns 64 of the rows of a KV group's tile.

It overlaps its softmax and its products as the forward kernel does. A third warpgroup gathers keys
from their pages. Keys that are not in pages come by TMA, which leaves more time to the other two.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import part_count
from attn_dispatch.backends.hopper.device.gathers import gather_keys, gather_queries, locate_keys
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Source,
    finish,
    finish_all,
    load_matrix,
    matrix_bytes,
    matrix_in,
    new_boxes,
    new_totals,
    scale_rows,
    start_output,
    start_row_products,
    to_pairs,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    WARPGROUP_THREADS,
    Gate,
    acquire,
    new_gate,
    pass_turn,
    release,
    reserve,
    stage_of,
    wait_for_turn,
)
from attn_dispatch.backends.hopper.device.rows import new_rows
from attn_dispatch.backends.hopper.device.steps import (
    Step,
    await_queries,
    rows_from,
    share_of,
    store_split,
    walk,
    weigh,
)
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    Descriptor,
    arrive_after_copies,
    jit,
    mbarrier,
    specialize,
    warpgroup_barrier,
)
from attn_dispatch.backends.hopper.tiles import STEP_REGISTERS, UNSPECIALIZED_FOR_STEPS
from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.groups import GroupTile
from attn_dispatch.backends.triton.device.pairs import Pairs
from attn_dispatch.backends.triton.device.ptx import await_earlier_kernels, let_next_kernel_start
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.splits import Batch, Split, step_range
from attn_dispatch.backends.triton.kernels.merge import Parts


class _Shared(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    k_gate: Gate
    v_gate: Gate


class _Loader(NamedTuple):
    shared: _Shared
    k: Source
    v: Source
    END: tl.constexpr
    """It ends in a constant, for the reason that `Problem` gives."""


@jit(do_not_specialize=(*UNSPECIALIZED_FOR_STEPS, "k_step", "v_step"))
def step_kernel(
    k_descriptor: Descriptor, v_descriptor: Descriptor, k_step: int, v_step: int,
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
    PRODUCERS: tl.constexpr = WARPGROUP_THREADS if k_descriptor is None else 1
    DTYPE: tl.constexpr = q_view.data.dtype.element_ty
    shared = _Shared(
        new_boxes(DTYPE, 2, ROWS, config.DIM_QK),
        new_boxes(DTYPE, STAGES, config.OTHER, config.DIM_QK),
        new_boxes(DTYPE, STAGES, config.OTHER, config.DIM_V),
        new_gate(STAGES, 2, PRODUCERS),
        new_gate(STAGES, 2, PRODUCERS),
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
        ((), ()), (), STEP_REGISTERS,
        ((_load, Source(k_descriptor, k_step), Source(v_descriptor, v_step)),),
    )  # fmt: skip


@jit
def _load(step: Step, shared: _Shared, config: Config, k_source: Source, v_source: Source) -> None:
    walk(step, _Loader(shared, k_source, v_source, 0), config, _load_split, 0)


@jit
def _load_split(
    step: Step, loader: _Loader, split: Split, turn: tl.tensor, config: Config, _RANK: tl.constexpr
) -> tl.tensor:
    shared, tile = loader.shared, split.tile
    first_step, stop_step = step_range(split, split.steps)
    for number in range(first_step, stop_step):
        key = split.lowest + number * config.OTHER
        _fetch(step.k, loader.k, shared.k, shared.k_gate, turn, tile, key, config.DIM_QK)
        _fetch(step.v, loader.v, shared.v, shared.v_gate, turn, tile, key, config.DIM_V)
        turn += 1
    return turn


@jit
def _fetch(
    view: View, source: Source, buffers: Buffer, gate: Gate, turn: tl.tensor, tile: GroupTile,
    key: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    if source.descriptor is None:
        rows = locate_keys(view, tile, key, buffers.shape[1])
        full = reserve(gate, turn)
        gather_keys(rows, buffers, stage_of(gate, turn), 0, DIM)
        arrive_after_copies(full, False)
    else:
        full = reserve(gate, turn)
        mbarrier.expect(full, matrix_bytes(buffers.shape[1], DIM, buffers.dtype))
        load_matrix(source, buffers, stage_of(gate, turn), full, tile.keys, tile.head_kv, key, DIM)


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
        k = matrix_in(shared.k, acquire(shared.k_gate, turn), config.DIM_QK)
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
            k = matrix_in(shared.k, acquire(shared.k_gate, turn + 1), config.DIM_QK)
            wait_for_turn(RANK)
            products = start_row_products(q, k)
            weighted = start_output(shared.v, shared.v_gate, turn, out, kept, config.DIM_V)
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
        out = finish_all(start_output(shared.v, shared.v_gate, turn, out, kept, config.DIM_V), 0)
        release(shared.v_gate, turn)
        turn += 1
    store_split(step, split, out, row_max, row_sum, config, RANK * ROWS, 0, config.DIM_V)
    return turn
