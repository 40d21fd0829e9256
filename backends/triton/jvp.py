"""The host's side of forward mode."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device.addressing import NO_VIEW, View, view_of
from attn_dispatch.backends.triton.device.pairs import pairs_of
from attn_dispatch.backends.triton.kernels.jvp import Statistics, jvp_kernel
from attn_dispatch.backends.triton.passes import (
    clear_between_sequences,
    launch_for_queries,
    readable,
)
from attn_dispatch.backends.triton.tiles import jvp_tile_of
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows


class Tangents(NamedTuple):
    """Each is shaped like the call's tensor of its name, and has its dtype."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None


Kernel = Callable[[Call, Tangents, Tensor, Tensor, Statistics], None]
"""It fills the output, its tangent, and the LSE with its tangent."""


def _portable(call: Call, tangents: Tangents, out: Tensor, tout: Tensor, rest: Statistics) -> None:
    arguments = Arguments(call)
    views = (_beside(x, view) for x, view in zip(tangents, arguments.qkv, strict=False))
    bias = tangents.bias
    bias = bias if bias is None or bias.element_size() in (2, 4) else bias.float()
    results = *map(arguments.query_view, (out, tout)), rest
    tile = jvp_tile_of(arguments.call)
    launch_for_queries(jvp_kernel, arguments, tile, *views, pairs_of(bias), *results)


def _beside(tangent: Tensor | None, primal: View) -> View:
    return NO_VIEW if tangent is None else view_of(tangent, primal.padding, primal.page_table)


def jvp(
    call: Call, tangents: Tangents, kernel: Kernel = _portable
) -> tuple[Forward, Tensor, Tensor]:
    """Return the forward pass's results, and the tangents of the output and the LSE."""
    out, tout = (empty_rows(call.q, call.v.size(3)) for _ in range(2))
    lse, tlse, sinks = call.empty_lse(), call.empty_lse(), readable(tangents.sinks)
    if call.starts_q is not None:  # No tile covers the rows between sequences.
        tlse.zero_()
        if sinks is not None and call.sinks is not None:
            tlse += sinks.where(call.sinks != -torch.inf, 0)[:, None]
    kernel(call, tangents, out, tout, Statistics(lse, tlse, readable(call.sinks), sinks))
    clear_between_sequences(call.queries, call.keys, [out, tout], lse)
    return Forward(out, lse, has_sinks=True), tout, tlse
