"""The host's side of each pass: it allocates the results and launches the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends import captured
from attn_dispatch.backends.contract import Forward, Gradients
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device.addressing import NO_VIEW, View, even_rows
from attn_dispatch.backends.triton.device.fp8 import descales_of
from attn_dispatch.backends.triton.device.row_terms import RowTerms
from attn_dispatch.backends.triton.device.schedule import program_count
from attn_dispatch.backends.triton.device.scoring import is_in_base_e
from attn_dispatch.backends.triton.kernels import invariant, prefixes
from attn_dispatch.backends.triton.kernels.backward import dkdv_kernel, dq_kernel
from attn_dispatch.backends.triton.kernels.bias_gradient import bias_gradient
from attn_dispatch.backends.triton.kernels.clear import NO_BAND, clear_rows
from attn_dispatch.backends.triton.kernels.decode import decode, is_decoding
from attn_dispatch.backends.triton.kernels.forward import forward_kernel
from attn_dispatch.backends.triton.kernels.shares import add_shares, empty_shares, share_count
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.mods.argument import Sums
from attn_dispatch.backends.triton.tiles import Tile, Tiles, tiles_of
from attn_dispatch.core.call import Call, Sequences
from attn_dispatch.core.layout import empty_rows

KeyGradients = Callable[[Arguments, Tensor, RowTerms, Tensor, Tensor], None]
"""It takes the output's gradient and the dQ kernel's terms, and fills dK and dV."""


def forward(call: Call, tiles: Tiles | None = None) -> Forward:
    if prefixes.are_read_once(call):
        return prefixes.forward(call, forward)
    is_invariant, decodes = call.params.batch_invariant, tiles is None and is_decoding(call)
    arguments = Arguments(call if is_invariant or decodes else widened(call))
    call = arguments.call
    out, lse = empty_rows(call.q, call.v.size(3), call.out_dtype), call.empty_lse()
    max_logit = lse.new_full((lse.size(1),), -torch.inf) if call.params.return_max_logit else None
    results = arguments.query_view(out), lse, readable(call.sinks)
    if is_invariant:
        invariant.forward(arguments, *results)
    elif decodes:
        decode(arguments, *results)
    else:
        tile = (tiles or tiles_of(call)).forward
        launch_for_queries(forward_kernel, arguments, tile, *results, max_logit, descales_of(call))
    if is_invariant or not decodes:
        clear_between_sequences(call.queries, call.keys, [out], lse)
    return Forward(out, lse, max_logit=max_logit, has_sinks=True)


def backward(
    call: Call,
    saved: Forward,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    tiles: Tiles | None = None,
    key_gradients: KeyGradients | None = None,
) -> Gradients:
    arguments, bias = Arguments(call), call.bias
    call, tiles = arguments.call, tiles or tiles_of(arguments.call)
    dq = empty_rows(call.q)
    dk, dv = (_empty_keys(call, like, saved.has_more_keys) for like in (call.k, call.v))
    dlse = None if grad_lse is None else grad_lse.contiguous()
    deltas = call.empty_lse().zero_() if call.params.trains_sinks else None
    terms, sums = _empty_row_terms(call), captured.new_sums(call)
    out, dout, dq_view = map(arguments.query_view, (saved.out, grad_out, dq))
    tensors = out, dout, dq_view, saved.lse, dlse, deltas, terms
    flags = not saved.has_more_keys, call.params.score_mod_requires_grad
    launch_for_queries(dq_kernel, arguments, tiles.dq, *tensors, *flags)
    dk_view, dv_view = map(arguments.key_view, (dk, dv))
    if key_gradients is not None:
        key_gradients(arguments, grad_out, terms, dk, dv)
    elif tiles.dv is None:
        _launch_for_keys(arguments, tiles.dkdv, dout, (dk_view, dv_view), terms, saved.lse, sums)
    else:
        _launch_for_keys(arguments, tiles.dv, dout, (NO_VIEW, dv_view), terms, saved.lse)
        _launch_for_keys(arguments, tiles.dkdv, dout, (dk_view, NO_VIEW), terms, saved.lse, sums)
    clear_between_sequences(call.queries, call.keys, [dq])
    clear_between_sequences(call.keys, call.queries, [dk, dv])
    if call.page_table is not None:
        dk, dv = _into_pages(dk, call.page_table, call.k), _into_pages(dv, call.page_table, call.v)
    dbias = None
    if bias is not None and call.params.core_attention_bias_requires_grad:
        dbias = bias_gradient(arguments, bias, grad_out, terms, tiles.dbias)
    return Gradients(dq, dk, dv, dbias, deltas, captured.gradients(call, sums))


def sum_deltas(call: Call, saved: Forward, grad_out: Tensor) -> Tensor:
    """Compute `Gradients.deltas` alone, for about the cost of a forward pass."""
    arguments, deltas = Arguments(call), call.empty_lse().zero_()
    out, dout = map(arguments.query_view, (saved.out, grad_out))
    tile = tiles_of(arguments.call).dq
    tensors = out, dout, NO_VIEW, saved.lse, None, deltas, None
    launch_for_queries(dq_kernel, arguments, tile, *tensors, False, False)
    return deltas


def clear_between_sequences(
    own: Sequences, other: Sequences, tensors: list[Tensor], lse: Tensor | None = None
) -> None:
    """Write the rows of packed results that belong to no sequence, which no tile covers."""
    if own.starts is not None:
        clear_rows(own, other, NO_BAND, tensors, lse)


def readable(sinks: Tensor | None) -> Tensor | None:
    if sinks is None:
        return None
    return (sinks if sinks.element_size() > 1 else sinks.float()).contiguous()


def launch_for_queries(kernel: Any, arguments: Arguments, tile: Tile, *own_arguments: Any) -> None:
    """Launch a kernel whose programs own queries."""
    call, shared = arguments.call, arguments.for_tiled_kernel(tile, owns_keys=False)
    (_, rows, heads, _), is_packed = call.q.shape, call.starts_q is not None
    programs = program_count(rows, call.params.batch_size, heads, tile.own, is_packed)
    launch(kernel, (programs,), *arguments.qkv, *own_arguments, **shared)


def _launch_for_keys(
    arguments: Arguments,
    tile: Tile,
    dout: View,
    views: tuple[View, View],
    terms: RowTerms,
    unused: Tensor,
    captured_sums: Sums = (),
) -> None:
    """`unused` is an fp32 tensor. Without an address for its sums the kernel would compile anew."""
    call, shared = arguments.call, arguments.for_tiled_kernel(tile, True, captured_sums)
    rows, heads, is_packed = call.key_rows[1], call.k.size(2), call.starts_kv is not None
    tiles = program_count(rows, call.params.batch_size, heads, tile.own, is_packed)
    grid = tiles, share_count(call, tile, tiles)
    sums = [
        unused if grid[1] == 1 or view is NO_VIEW else empty_shares(view, grid, tile)
        for view in views
    ]
    launch(dkdv_kernel, grid, *arguments.qkv, dout, *views, *sums, terms, **shared)
    for of_view, view in zip(sums, views, strict=True):
        if of_view is not unused:
            add_shares(of_view, view, shared)


def _empty_keys(call: Call, like: Tensor, is_partial: bool) -> Tensor:
    """Sequences may share a page, so each first gets gradient rows of its own."""
    if call.page_table is None:
        return empty_rows(like, dtype=torch.float32 if is_partial else None)
    return like.new_empty(*call.key_rows, *like.shape[2:], dtype=torch.float32)


def _into_pages(gradient: Tensor, page_table: Tensor, pool: Tensor) -> Tensor:
    pages = page_table.flatten().long().clamp(0, pool.size(0) - 1)
    total = gradient.new_zeros(pool.shape)
    return total.index_put_((pages,), gradient.view(-1, *pool.shape[1:]), True).to(pool.dtype)


def _empty_row_terms(call: Call) -> RowTerms:
    batch, rows, heads, _ = call.q.shape
    shape = batch, heads, even_rows(rows, call.starts_q)
    words = call.q.new_empty(shape, dtype=torch.int64)
    norms = call.q.new_empty(shape, dtype=torch.float32) if is_in_base_e(call) else None
    return RowTerms(words, norms)


def widened(call: Call) -> Call:
    """Widen FP8 keys and values once, exactly and without descales, and not in each query tile.

    A pool of pages is left alone, as it may be far larger than the call's part of it.
    """
    if call.k.element_size() > 1 or call.page_table is not None:
        return call
    if call.q.element_size() == 1:
        return call._replace(v=call.v.half())
    return call._replace(k=call.k.to(call.q.dtype), v=call.v.to(call.q.dtype))
