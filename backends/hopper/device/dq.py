"""The two ways by which the backward kernel turns a step's dS into dQ, and adds that to the sums.

dQ needs the dS of both warpgroups that own keys, so they leave it in shared memory.

- With narrow heads, a third warpgroup takes it from there. The two may then drift a turn or two
  apart, so that one's softmax runs under the other's products. A named barrier tells the third that
  a buffer is full, and a gate, of which only `empty` is used, tells the two that it is free again.
- Wider heads leave no registers for a third. The two then wait for each other's dS, and each sends
  a block of dQ's columns through its `Outlet`.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import dq_block_width, padded_width
from attn_dispatch.backends.hopper.device.key_tiles import (
    KeyResults,
    Operands,
    find_key_work,
    query_slot,
)
from attn_dispatch.backends.hopper.device.matrices import (
    ROWS,
    Matrix,
    columns_in,
    finish_all,
    matrix_in,
    zeros,
)
from attn_dispatch.backends.hopper.device.pipeline import (
    BOTH_WARPGROUPS,
    FIRST_BARRIER,
    Gate,
    acquire,
    release,
    reserve,
)
from attn_dispatch.backends.hopper.device.results import add_matrix
from attn_dispatch.backends.hopper.device.sums import to_register_order
from attn_dispatch.backends.hopper.device.work import DONE, Problem, Work, receive
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    Descriptor,
    Product,
    fence_async_shared,
    gl,
    jit,
    tma_add,
    tma_store_wait,
    warpgroup_barrier,
    warpgroup_mma,
)
from attn_dispatch.backends.triton.device.addressing import Config
from attn_dispatch.backends.triton.device.pairs import TileCoord
from attn_dispatch.backends.triton.device.ptx import named_barrier, unhoisted
from attn_dispatch.backends.triton.device.schedule import any_step_row

_THREE_WARPGROUPS = tl.constexpr(384)


@jit
def _start_dq(dscores: Buffer, columns: Buffer) -> Product:
    totals = zeros(columns.shape[1])
    return warpgroup_mma(dscores.permute((1, 0)), columns, totals, use_acc=False, is_async=True)


@jit
def leave_dscores(
    buffers: Buffer, gate: Gate, dscores: tl.tensor, turn: tl.tensor, RANK: tl.constexpr
) -> None:
    """Store a warpgroup's dS for the third one, which starts when both have called `hand_over`."""
    reserve(gate, turn)
    buffers.index(turn & 1).slice(RANK * ROWS, ROWS).store(dscores)


@jit
def hand_over(turn: tl.tensor) -> None:
    """Call this once a product is under way, which hides the slow fence."""
    fence_async_shared()
    named_barrier(FIRST_BARRIER + (turn & 1), _THREE_WARPGROUPS, False)


@jit
def sum_dq(
    problem: Problem, results: KeyResults, operands: Operands, config: Config,
    buffers: Buffer, gate: Gate, sums: tl.tensor,
) -> None:  # fmt: skip
    """Run the third warpgroup over all of the program's steps, in the order of the other two."""
    DIM: tl.constexpr = config.DIM_QK
    taken, busy, turn = 0, 0, 0
    index, lane, first = receive(operands.queue, taken)
    while index != DONE:
        release(operands.queue.gate, taken)
        work = find_key_work(problem, results, index, lane, first, config)
        if work.steps > 0:
            stage = acquire(operands.keys_gate, busy)
            for step in range(work.steps):
                row = any_step_row(work.tiles, problem.summary, step, config)
                for head in range(work.head, work.head + results.heads_per_tile):
                    named_barrier(FIRST_BARRIER + (turn & 1), _THREE_WARPGROUPS, True)
                    k = matrix_in(operands.k, unhoisted(stage), DIM)
                    dq = _whole_dq(buffers.index(turn & 1), k)
                    release(gate, turn)
                    slot = query_slot(problem, work, head, config) + row
                    add_matrix(sums + slot * padded_width(DIM), dq, DIM)
                    turn += 1
            release(operands.keys_gate, busy)
            busy += 1
        taken += 1
        index, lane, first = receive(operands.queue, taken)


@jit
def _whole_dq(dscores: Buffer, k: Matrix) -> Matrix:
    products: Matrix = ()
    for PART in tl.static_range(len(k)):
        products += (_start_dq(dscores, k[PART]),)
    return finish_all(products, 0)


class Outlet(NamedTuple):
    """The way by which one of two warpgroups sends its blocks of dQ to the sums, with TMA."""

    descriptor: Descriptor
    buffers: Buffer


@jit
def new_outlet(descriptor: Descriptor) -> Outlet:
    shape: tl.constexpr = [2, descriptor.block_shape[0], descriptor.block_shape[1]]
    return Outlet(descriptor, gl.allocate_shared_memory(tl.float32, shape, descriptor.layout))


@jit
def start_block(
    buffers: Buffer, dscores: tl.tensor, k: Buffer, keys_stage: tl.tensor, turn: tl.tensor,
    DIM: tl.constexpr, RANK: tl.constexpr,
) -> Product:  # fmt: skip
    """Exchange dS, and start a block of dQ. The outlet is then ready too, as fences are slow.

    Odd and even turns have their own buffer and barriers, so a warpgroup may run a turn ahead.
    """
    both, barriers = buffers.index(turn & 1), FIRST_BARRIER + 2 * (turn & 1)
    both.slice(RANK * ROWS, ROWS).store(dscores)
    fence_async_shared()
    named_barrier(barriers + RANK, BOTH_WARPGROUPS, False)
    tma_store_wait(0)
    named_barrier(barriers + 1 - RANK, BOTH_WARPGROUPS, True)
    START: tl.constexpr = RANK * dq_block_width(DIM, 0)
    return _start_dq(both, columns_in(k, keys_stage, START, dq_block_width(DIM, RANK), DIM))


@jit
def store_block(outlet: Outlet, block: tl.tensor, turn: tl.tensor) -> None:
    buffer = outlet.buffers.index(turn & 1)
    buffer.store(to_register_order(block).reshape(buffer.shape))


@jit
def place_of_block(
    problem: Problem, work: Work, coord: TileCoord, outlet: Outlet,
    config: Config, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the row of the outlet's descriptor at which a step's block belongs."""
    slot = query_slot(problem, work, coord.head, config) + coord.other_first
    at = slot * padded_width(config.DIM_QK) + ROWS * RANK * dq_block_width(config.DIM_QK, 0)
    return (at // outlet.buffers.shape[2]).to(tl.int32)


@jit
def send_last_block(outlet: Outlet, turn: tl.tensor, place: tl.tensor) -> None:
    """Add the block of the turn before to the sums. It needs a fence and a barrier first."""
    if turn > 0:
        tma_add(outlet.descriptor, [place, 0], outlet.buffers.index(turn - 1 & 1))


@jit
def drain(outlet: Outlet, turn: tl.tensor, place: tl.tensor) -> None:
    fence_async_shared()
    warpgroup_barrier()
    send_last_block(outlet, turn, place)
    tma_store_wait(0)
