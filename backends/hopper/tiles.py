"""The sizes of the Hopper kernels' tiles, and the roles of their warps. No length has a say."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.hopper.device.columns import padded_width, part_width
from attn_dispatch.backends.triton import arguments
from attn_dispatch.backends.triton.tiles import Tile
from attn_dispatch.core.call import Call

UNSPECIALIZED = (
    *arguments.UNSPECIALIZED,
    "count",
    "per_bundle",
    "is_dynamic",
    "q_step",
    "k_step",
    "v_step",
)


class Roles(NamedTuple):
    """These are the compile-time constants that a Hopper kernel has beside its `Config`."""

    WARPGROUPS: tl.constexpr
    """This many warpgroups compute. One more warp loads."""
    REGISTERS: tl.constexpr
    HELPER_REGISTERS: tl.constexpr
    OWN_STAGES: tl.constexpr
    """With two, the next tile's own rows are loaded while the last one is still at work."""
    STAGES: tl.constexpr
    TAKES_TURNS: tl.constexpr
    QUEUE_STAGES: tl.constexpr
    STAGED: tl.constexpr


class Shape(NamedTuple):
    tile: Tile
    roles: Roles


TRY: dict = {}


@cache
def _shape(
    warpgroups=2,
    other=128,
    own_stages=2,
    stages=2,
    turns=True,
    queue=2,
    staged=True,
    loader=0,
    per_core=1,
) -> Shape:
    registers, loader, cap = (
        (160, 32, 128) if warpgroups == 3 else (232, 40, 168) if loader else (240, 24, 168)
    )
    if per_core > 1:
        registers, loader, cap = {(2, 2): (104, 24, 80), (2, 1): (232, 24, 128), (3, 1): (136, 24, 80)}[per_core, warpgroups]
    roles = warpgroups, registers, loader, own_stages, stages, turns, queue, staged
    return Shape(Tile(64 * warpgroups, other, 4, 1, cap), Roles._make(map(tl.constexpr, roles)))


def forward_shape(call: Call) -> Shape:
    width = max(call.q.size(3), call.v.size(3))
    chosen = {}
    if width > 128:
        chosen = {"own_stages": 1, "other": 128 if call.v.size(3) <= 128 and width <= 192 else 64}
    return _shape(**chosen | TRY.get("forward", {}))


def backward_shape(call: Call) -> Shape:
    widths = padded_width(call.q.size(3)), padded_width(call.v.size(3))
    is_plain = (
        call.seed is None
        and call.params.softcap is None
        and call.hidden is None
        and call.alibi_slopes is None
    )
    is_narrow = max(widths) <= 64
    other = 128 if is_narrow and is_plain and widths[0] != 48 else 64
    return _shape(
        **{"turns": False, "queue": 1, "other": other, "own_stages": 1 + is_narrow} | TRY.get("backward", {})
    )


@triton.constexpr_function
def dq_block(dim: int, queries: int, rank: int) -> tuple[int, int, int]:
    """Return the first row, the first column and the width of one warpgroup's block of dQ."""
    whole = padded_width(dim)
    if queries > 64:
        return 64 * rank, 0, whole
    first = part_width(dim, 0) if part_width(dim, 0) < whole else whole // 2
    return (0, first, whole - first) if rank else (0, 0, first)
