"""The backward kernel: each of two warpgroups owns 64 of a tile's keys.

Each step over a tile of queries takes five products: the scores, the weights' gradient, and its
share of dV, dK and dQ. dK and dV stay in registers. dQ is added to sums in memory, as
`device/dq.py` describes, in an order that varies from run to run.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import part_count
from attn_dispatch.backends.hopper.device.dq import (
    Outlet,
    drain,
    hand_over,
    leave_dscores,
    new_outlet,
    place_of_block,
    send_last_block,
    start_block,
    store_block,
    sum_dq,
)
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
    in_registers,
    matrix_in,
    new_totals,
    product_layout,
    rows_of,
    start_row_products,
    start_weighted,
    swizzled,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    Gate,
    acquire,
    new_gate,
    release,
)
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
    gl,
    jit,
    specialize,
)
from attn_dispatch.backends.hopper.tiles import DQ_REGISTERS, HELPER_REGISTERS, Roles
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
from attn_dispatch.backends.triton.device.ptx import unhoisted
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import Scoring, modify_scores
from attn_dispatch.backends.triton.device.softmax import tile_weights


class _Shared(NamedTuple):
    terms: Buffer
    dscores: Buffer


@jit(do_not_specialize=UNSPECIALIZED_FOR_KEYS)
def backward_kernel(
    q_descriptor: Descriptor, k_descriptor: Descriptor, v_descriptor: Descriptor,
    dout_descriptor: Descriptor, q_step: int, k_step: int, v_step: int, dout_step: int,
    terms_descriptor: Descriptor, first_dq_descriptor: Descriptor, second_dq_descriptor: Descriptor,
    dq_sums: tl.tensor, dk_view: View, dv_view: View, dk_sums: tl.tensor, dv_sums: tl.tensor,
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
    # The third warpgroup adds to the sums by their address, and an outlet by its descriptor.
    if roles.HAS_DQ_WARPGROUP:
        gate = new_gate(2, 1)
        outlets = gate, gate
    else:
        outlets = new_outlet(first_dq_descriptor), new_outlet(second_dq_descriptor)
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
        ((shared, outlets[0], roles), (shared, outlets[1], roles)),
        (
            (
                load_operands, Source(q_descriptor, q_step), Source(k_descriptor, k_step),
                Source(v_descriptor, v_step), Source(dout_descriptor, dout_step),
                (terms_descriptor, shared.terms),
            ),
            (deal_key_tiles, Schedule(count, per_bundle, in_last, counter, is_dynamic)),
        ),
        (roles.REGISTERS, HELPER_REGISTERS, DQ_REGISTERS),
        ((sum_dq, shared.dscores, gate, dq_sums),) if roles.HAS_DQ_WARPGROUP else (),
    )  # fmt: skip


@jit
def _differentiate(
    problem: Problem, results: KeyResults, operands: Operands, config: Config,
    shared: _Shared, outlet: Outlet | Gate, roles: Roles, RANK: tl.constexpr,
) -> None:  # fmt: skip
    """Run one warpgroup over all of the program's tiles. With a third one, `outlet` is its gate."""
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
            if roles.OWN_IN_REGISTERS:  # Their stage stays taken, as dQ needs k from there.
                k, v = _own_rows(operands, stage, config, RANK)
                held: tl.tuple = in_registers(k, config.OTHER), in_registers(v, config.OTHER)
            else:
                held = ()
            for EDGE in tl.static_range(1, -1, -1):
                for step in range(step_count(work.tiles, EDGE)):
                    row = step_row(work.tiles, problem.summary, step, config, EDGE)
                    for head in range(work.head, work.head + results.heads_per_tile):
                        coord = TileCoord(work.keys.number, tl.cast(head, tl.int32), own_first, row)
                        dk, dv = _step(
                            problem, results.dk, operands, shared, work, coord, unhoisted(stage),
                            held, turn, k_words, dk, dv, outlet, unsent, config, roles, RANK, EDGE,
                        )  # fmt: skip
                        if not roles.HAS_DQ_WARPGROUP:
                            unsent = place_of_block(problem, work, coord, outlet, config, RANK)
                        turn += 1
            release(operands.keys_gate, busy)
            busy += 1
        gain = scale_kept(1.0, problem.dropout)
        store_gradient(problem, results, work, own_first, dk, problem.scoring.scale, config, False)
        store_gradient(problem, results, work, own_first, dv, gain, config, True)
        taken += 1
        index, lane, first = receive(operands.queue, taken)
    if not roles.HAS_DQ_WARPGROUP:
        drain(outlet, turn, unsent)


@jit
def _own_rows(
    operands: Operands, stage: tl.tensor, config: Config, RANK: tl.constexpr
) -> tuple[Matrix, Matrix]:
    k, v = matrix_in(operands.k, stage, config.DIM_QK), matrix_in(operands.v, stage, config.DIM_V)
    return rows_of(k, RANK * ROWS), rows_of(v, RANK * ROWS)


@jit
def _step(
    problem: Problem, view: View, operands: Operands, shared: _Shared, work: Work, coord: TileCoord,
    keys_stage: tl.tensor, held: tl.tuple, turn: tl.tensor, k_words: tl.tensor,
    dk: Matrix, dv: Matrix, outlet: Outlet | Gate, unsent: tl.tensor,
    config: Config, roles: Roles, RANK: tl.constexpr, EDGE: tl.constexpr,
) -> tuple[Matrix, Matrix]:  # fmt: skip
    """Add a tile of queries to dK and dV, and set its dQ on its way."""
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
    k, v = held if roles.OWN_IN_REGISTERS else _own_rows(operands, keys_stage, config, RANK)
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

    if roles.HAS_DQ_WARPGROUP:
        leave_dscores(shared.dscores, outlet, dscores, turn, RANK)
        new_dk = start_weighted(dk, dscores, q)
        hand_over(turn)
        dv = finish_all(new_dv, 0)
    else:
        block = start_block(
            shared.dscores, dscores, operands.k, keys_stage, turn, config.DIM_QK, RANK
        )
        send_last_block(outlet, turn, unsent)
        dv = finish_all(new_dv, 1)
        new_dk = start_weighted(dk, dscores, q)
        store_block(outlet, finish(block, part_count(config.DIM_QK)), turn)
    dk = finish_all(new_dk, 0)
    release(operands.step_gate, turn)
    return dk, dv
