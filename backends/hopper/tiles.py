"""The sizes of the Hopper kernels' tiles, and the roles of their warps."""

from functools import cache
from typing import NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.gluon import IS_THRIFTY_WITH_REGISTERS
from attn_dispatch.backends.triton import arguments
from attn_dispatch.backends.triton.kernels import invariant, splits
from attn_dispatch.backends.triton.tiles import Tile, invariant_tile_of
from attn_dispatch.core.call import Call

UNSPECIALIZED = (
    *arguments.UNSPECIALIZED,
    *("q_step", "k_step", "v_step", "count", "per_bundle", "in_last", "is_dynamic"),
)
UNSPECIALIZED_FOR_STEPS = *arguments.UNSPECIALIZED, *splits.UNSPECIALIZED
HELPER_REGISTERS, DQ_REGISTERS = tl.constexpr(24), tl.constexpr(72)
STEP_REGISTERS = tl.constexpr((216, 72))
"""In a kernel for steps, a thread that computes has the first, and one that loads the last."""
WIDEST_HEAD = 256
"""Only the latent kernel takes wider ones."""

_REGISTERS_PER_CORE, _WARPGROUP_THREADS = 65536, 128
_SHORT_WINDOW = 512


class Roles(NamedTuple):
    """These are the compile-time constants that a Hopper kernel has beside its `Config`."""

    WARPGROUPS: tl.constexpr
    """This many warpgroups own rows. One more has the warps that deal tiles and load them."""
    REGISTERS: tl.constexpr
    """Each of their threads has this many."""
    OWN_STAGES: tl.constexpr
    """With two, the next tile's own rows are loaded while the last one is still at work."""
    STAGES: tl.constexpr
    OWN_IN_REGISTERS: tl.constexpr
    """Products then read the own rows from there, which spares shared memory's bandwidth."""
    HAS_DQ_WARPGROUP: tl.constexpr
    """A further warpgroup then owns no rows, and computes dQ for those that own keys."""
    SEGMENT_STEPS: tl.constexpr
    """Unless it is 0, steps go in order and in segments, as in the batch-invariant kernel."""


class Shape(NamedTuple):
    tile: Tile
    roles: Roles
    programs_per_core: int


@cache
def _shape(
    warpgroups: int,
    other: int,
    own_stages: int,
    stages: int,
    programs: int = 1,
    in_registers: bool = False,
    has_dq: bool = False,
    segment: int = 0,
) -> Shape:
    # A program starts with equal shares, and its helpers then give most of theirs away.
    shares = warpgroups + 1 + has_dq
    at_start = _REGISTERS_PER_CORE // (programs * shares * _WARPGROUP_THREADS) // 8 * 8
    of_others = HELPER_REGISTERS.value + has_dq * DQ_REGISTERS.value
    registers = (at_start * shares - of_others) // warpgroups
    roles = Roles._make(
        map(
            tl.constexpr, (warpgroups, registers, own_stages, stages, in_registers, has_dq, segment)
        )
    )
    return Shape(Tile(64 * warpgroups, other, 4, 1, at_start), roles, programs)


def forward_shape(call: Call) -> Shape:
    """Choose between two warpgroups that share their keys, and several programs of one each.

    Those programs share their code too. Where tiles are short or the softmax sets the pace, that
    is faster, as two warpgroups each have a copy, and together overflow the instruction cache.
    """
    if call.params.batch_invariant:
        keys = invariant_tile_of(call).other
        return _shape(1, keys, 2, stages=2, programs=2, segment=invariant.SEGMENT_KEYS // keys)
    dim_qk, dim_v = call.q.size(3), call.v.size(3)
    has_extras = _has_extras(call)
    is_short = sum(call.params.band.reach(_SHORT_WINDOW)) < _SHORT_WINDOW
    # Heads that are no power of two straddle cache lines, and load so slowly that sharing pays.
    straddles = dim_qk.bit_count() + dim_v.bit_count() > 2
    if max(dim_qk, dim_v) <= 64 and (has_extras or is_short or not straddles):
        return _shape(1, 64, own_stages=2, stages=3, programs=2 if has_extras else 3)
    if is_wide(call):
        fits = dim_qk <= 192 and dim_v <= 128 and not has_extras
        return _shape(2, 128 if fits else 64, own_stages=1, stages=2)
    if has_extras or is_short:
        return _shape(1, 64, own_stages=2, stages=2, programs=2)
    if IS_THRIFTY_WITH_REGISTERS:
        return _shape(2, 128, own_stages=1, stages=3, in_registers=True)
    return _shape(2, 128, own_stages=2, stages=2)


def _has_extras(call: Call) -> bool:
    """Tell whether a feature takes registers for every column of a tile."""
    score = call.mods and call.mods.score
    tensors = call.bias, call.hidden, call.alibi_slopes, call.seed
    return any(x is not None for x in tensors) or bool(score and score.depends_on("kv_idx"))


def is_wide(call: Call) -> bool:
    """Tell whether dK and dV are too wide for the registers of one warpgroup."""
    return max(call.q.size(3), call.v.size(3)) > 128


def backward_shape(call: Call) -> Shape:
    if is_wide(call):  # Both warpgroups then own the same keys.
        shape = _shape(2, 64, own_stages=1, stages=2)
        return shape._replace(tile=shape.tile._replace(own=64))
    if max(call.q.size(3), call.v.size(3)) <= 64:
        fits = IS_THRIFTY_WITH_REGISTERS and not (_has_extras(call) or call.mods)
        return _shape(2, 64, own_stages=2, stages=4, in_registers=fits, has_dq=True)
    return _shape(2, 64, own_stages=1, stages=2)


def jvp_shape(call: Call) -> Shape:
    if max(call.q.size(3), call.v.size(3)) <= 64:
        return _shape(2, 128, own_stages=2, stages=2)
    return _shape(2, 64, own_stages=1, stages=2)
