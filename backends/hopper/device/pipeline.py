"""How the warp that loads hands buffers to the warpgroups that compute, and gets them back.

Both sides count their turns at a gate from 0. Turn t uses stage `t % STAGES` of the buffers.
"""

from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.gluon import Buffer, gl, jit, mbarrier
from attn_dispatch.backends.triton.device.ptx import named_barrier

FIRST_BARRIER = tl.constexpr(8)
"""Warpgroups meet at named barriers from this number on. Triton has 0 to 4."""
WARPGROUP_THREADS, BOTH_WARPGROUPS = tl.constexpr(128), tl.constexpr(256)


class Gate(NamedTuple):
    """The two barriers of each stage of some buffers."""

    full: Buffer
    empty: Buffer


@jit
def new_gate(STAGES: tl.constexpr, CONSUMERS: tl.constexpr, PRODUCERS: tl.constexpr = 1) -> Gate:
    full = gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for STAGE in tl.static_range(STAGES):
        mbarrier.init(full.index(STAGE), PRODUCERS)
        mbarrier.init(empty.index(STAGE), CONSUMERS)
    return Gate(full, empty)


@jit
def stage_of(gate: Gate, turn: tl.tensor) -> tl.tensor:
    return (tl.cast(turn, tl.uint32) % gate.full.shape[0]).to(tl.int32)


@jit
def _phase_of(gate: Gate, turn: tl.tensor) -> tl.tensor:
    return (tl.cast(turn, tl.uint32) // gate.full.shape[0] & 1).to(tl.int32)


@jit
def reserve(gate: Gate, turn: tl.tensor) -> Buffer:
    """Wait until a turn's stage is free, and return the barrier that says when it is full."""
    mbarrier.wait(gate.empty.index(stage_of(gate, turn)), _phase_of(gate, turn) ^ 1)
    return gate.full.index(stage_of(gate, turn))


@jit
def acquire(gate: Gate, turn: tl.tensor) -> tl.tensor:
    """Wait until a turn's stage is full, and return its number."""
    mbarrier.wait(gate.full.index(stage_of(gate, turn)), _phase_of(gate, turn))
    return stage_of(gate, turn)


@jit
def release(gate: Gate, turn: tl.tensor) -> None:
    """One thread arrives for its warpgroup, so all of its threads must have finished reading."""
    mbarrier.arrive(gate.empty.index(stage_of(gate, turn)))


@jit
def wait_for_turn(RANK: tl.constexpr) -> None:
    """Two warpgroups take turns at starting products, once the second has passed the first turn."""
    named_barrier(FIRST_BARRIER + RANK, BOTH_WARPGROUPS, True)


@jit
def pass_turn(RANK: tl.constexpr) -> None:
    named_barrier(FIRST_BARRIER + 1 - RANK, BOTH_WARPGROUPS, False)
