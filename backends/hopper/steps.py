"""The host's side of the kernels for steps."""

from typing import Any

import triton.language as tl

from attn_dispatch.backends.adapters.alignment import is_aligned
from attn_dispatch.backends.contract import Forward
from attn_dispatch.backends.hopper import descriptors
from attn_dispatch.backends.hopper.device.matrices import ROWS, matrix_bytes
from attn_dispatch.backends.hopper.kernels.latent import latent_kernel
from attn_dispatch.backends.hopper.kernels.step import step_kernel
from attn_dispatch.backends.hopper.tiles import STEP_REGISTERS, WIDEST_HEAD, is_wide
from attn_dispatch.backends.triton import passes as portable
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device.addressing import view_of
from attn_dispatch.backends.triton.kernels import merge, splits
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import Tile, cores, decode_tile_of, has_values_in_keys
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.layout import empty_rows

FEATURES = frozenset(
    {"paged", "lengths", "packed", "softcap", "alibi", "sinks", "shared_prefix"}
    | {"deterministic", "lse"}
)
_SHARED_BYTES, _MOST_STAGES = 224 << 10, 5
_LANES = 4
"""Four tiles that share their keys keep the tensor cores busy, and four divides the cores."""
_DECODING_LANES = 8
"""Where memory may set the pace, it is faster to read more of a key's heads at once."""


def can_run(call: Call) -> bool:
    tensors = call.q, call.k, call.v
    fits = is_latent(call) or max(call.q.size(3), call.v.size(3)) <= WIDEST_HEAD
    is_readable = all(x.element_size() == 2 and is_aligned(x) for x in tensors)
    return fits and is_readable and features_of(call) <= FEATURES


def has_few_rows(call: Call) -> bool:
    """Tell whether one small tile of the portable kernel holds a group, which is then faster."""
    return not is_latent(call) and _rows(call) <= min(decode_tile_of(call)[0].own, ROWS.value)


def _rows(call: Call) -> int:
    return call.queries.max_length * call.q.size(2) // call.k.size(2)


def forward(call: Call) -> Forward:
    arguments, tile = Arguments(call), step_tile(call)
    out, lse = empty_rows(call.q, call.v.size(3)), call.empty_lse()
    is_compute_bound = _rows(call) > tile.own and not splits.is_mixed(call, tile)
    lanes = _LANES if is_compute_bound else _DECODING_LANES
    schedule = splits.schedule_for(call, tile, cores(lse.device), lanes)
    parts = merge.empty_parts(call, schedule)
    launch(
        latent_kernel if is_latent(call) else step_kernel,
        (schedule.programs(call),),
        *(() if is_latent(call) else _sources(call, tile)),
        *(*arguments.qkv, view_of(out), lse, portable.readable(call.sinks), parts, *schedule),
        STAGES=tile.stages,
        launch_pdl=True,
        **arguments.for_kernel(tile, owns_keys=False, is_decoding=True),
    )
    merge.merge(call, schedule, tile, parts, view_of(out), lse)
    return Forward(out, lse, has_sinks=True)


def _sources(call: Call, tile: Tile) -> tuple[Any, ...]:
    """Return the descriptors of k and v and their steps, where TMA can load them."""
    if call.page_table is not None or not all(map(descriptors.can_describe, (call.k, call.v))):
        return None, None, 0, 0
    k, v = (descriptors.of_rows(x, call.keys, tile.other) for x in (call.k, call.v))
    return k.descriptor, v.descriptor, k.step, v.step


def is_latent(call: Call) -> bool:
    """Tell whether the keys are values of 256 or 512 columns, and up to 64 more."""
    return has_values_in_keys(call) and 0 < call.q.size(3) - call.v.size(3) <= ROWS.value


def step_tile(call: Call) -> Tile:
    """Return the tile of a kernel for steps, with as many stages as fit."""
    of_q, of_v = (matrix_bytes(1, x.size(3), tl.float16) for x in (call.q, call.v))
    if is_latent(call):
        own, other, of_q, of_v = ROWS.value, ROWS.value, 2 * (call.v.size(3) + ROWS.value), 0
    else:
        own, other = 2 * ROWS.value, 64 if is_wide(call) or call.alibi_slopes is not None else 128
    stages = min((_SHARED_BYTES - own * of_q) // (other * (of_q + of_v)), _MOST_STAGES)
    of_computing, of_gathering = STEP_REGISTERS.value
    return Tile(own, other, 4, stages, (2 * of_computing + of_gathering) // 3)
