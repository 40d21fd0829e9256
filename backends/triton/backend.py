"""Launching the kernels."""

from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from attn_dispatch.backends.contract import Backend, Forward, Gradients
from attn_dispatch.backends.triton.addressing import view_of
from attn_dispatch.backends.triton.backward import dkdv_kernel, dq_kernel
from attn_dispatch.backends.triton.clear import clear_rows
from attn_dispatch.backends.triton.forward import forward_kernel
from attn_dispatch.backends.triton.geometry import geometry
from attn_dispatch.backends.triton.row_terms import empty_row_terms
from attn_dispatch.backends.triton.schedule import program_count
from attn_dispatch.backends.triton.tiles import Tile, Tiles, tiles_for
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.mask import OPEN, Band

_NO_BAND = Band(OPEN, OPEN, False)

if torch.cuda.is_available() and not triton.knobs.runtime.interpret:
    # Triton builds a driver stub with the host's C compiler. Without one, this import should fail.
    triton.runtime.driver.active.get_current_target()


def forward(call: Call, tiles: Tiles | None = None) -> Forward:
    q, k, v, tiles = call.q, call.k, call.v, tiles or tiles_of(call)
    out, lse = empty_rows(q, v.size(3)), call.empty_lse()
    _launch(forward_kernel, call, tiles.forward, q, (q, k, v, out), lse)
    if call.params.is_packed:
        clear_rows(call.queries, call.keys, _NO_BAND, [out], lse)
    return Forward(out, lse)


def backward(
    call: Call,
    saved: Forward,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    tiles: Tiles | None = None,
) -> Gradients:
    q, k, v, tiles = call.q, call.k, call.v, tiles or tiles_of(call)
    dq, dk, dv = empty_rows(q), empty_rows(k), empty_rows(v)
    dlse = None if grad_lse is None else grad_lse.contiguous()
    deltas = call.empty_lse().zero_() if call.params.trains_sinks else None
    terms = empty_row_terms(call)
    views = q, k, v, saved.out, grad_out, dq
    _launch(dq_kernel, call, tiles.dq, q, views, saved.lse, dlse, deltas, terms)
    _launch(dkdv_kernel, call, tiles.dkdv, k, (q, k, v, grad_out, dk, dv), terms)
    if call.params.is_packed:
        clear_rows(call.queries, call.keys, _NO_BAND, [dq], None)
        clear_rows(call.keys, call.queries, _NO_BAND, [dk, dv], None)
    return Gradients(dq, dk, dv, deltas=deltas)


def _launch(
    kernel: Any,
    call: Call,
    tile: Tile,
    own: Tensor,
    views: tuple[Tensor, ...],
    *flat: Tensor | None,
) -> None:
    _, rows, heads, _ = own.shape
    programs = program_count(rows, call.params.batch_size, heads, tile.own, call.params.is_packed)
    kernel[(programs,)](
        *map(view_of, views),
        *flat,
        **geometry(call),
        OWN=tile.own,
        OTHER=tile.other,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


def tiles_of(call: Call) -> Tiles:
    """Never chosen by length, so that a new length compiles nothing."""
    return tiles_for(architecture(call.q.device), call.q.size(3), call.v.size(3))


@cache
def architecture(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


BACKEND = Backend(forward, backward)
