"""The host's side of forward mode. What Hopper's kernel does not take, the portable one does."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.adapters.alignment import whole_vectors
from attn_dispatch.backends.contract import Forward
from attn_dispatch.backends.hopper import descriptors, schedule
from attn_dispatch.backends.hopper.device.matrices import ROWS
from attn_dispatch.backends.hopper.kernels.jvp import jvp_kernel
from attn_dispatch.backends.hopper.launch import launch_persistent
from attn_dispatch.backends.hopper.tiles import is_wide, jvp_shape
from attn_dispatch.backends.triton import jvp as portable
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device.addressing import view_of
from attn_dispatch.backends.triton.jvp import Tangents
from attn_dispatch.backends.triton.kernels.jvp import Statistics
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of

FEATURES = frozenset({"lengths", "packed", "sinks", "deterministic", "lse"})
"""The output and its tangent leave no registers for any other."""


def jvp(call: Call, tangents: Tangents) -> tuple[Forward, Tensor, Tensor]:
    if _can_run(call, tangents):
        return portable.jvp(call, tangents, _launch)
    return portable.jvp(call, tangents)


def _can_run(call: Call, tangents: Tangents) -> bool:
    tensors = call.q, call.k, call.v, *tangents[:3]
    return (
        features_of(call) <= FEATURES
        and not is_wide(call)
        and all(x is not None and _can_load(x) for x in tensors)
    )


def _can_load(x: Tensor) -> bool:
    return x.size(3) == whole_vectors(x.size(3)) and descriptors.can_describe(x)


def _launch(call: Call, tangents: Tangents, out: Tensor, tout: Tensor, rest: Statistics) -> None:
    shape = jvp_shape(call)
    shared = Arguments(call).for_tiled_kernel(shape.tile, owns_keys=False)
    order = schedule.jvp_order(call, shape.tile.own)
    counter = (out.new_zeros if order.is_dynamic else out.new_empty)(1, dtype=torch.int32)
    sides = (call.queries, ROWS.value), *[(call.keys, shape.tile.other)] * 2
    pairs: Any = zip((call.q, call.k, call.v), tangents, sides, strict=False)
    sources = [descriptors.of_rows(x, *side) for *both, side in pairs for x in both]
    results = view_of(out), view_of(tout), rest
    launch_persistent(jvp_kernel, shape, sources, results, order, counter, shared)
