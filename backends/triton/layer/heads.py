"""From a projection's product to attention's operands: QK norm, RoPE and the cache, in one launch.

A program takes one token of one part, which is the queries, the keys or the values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.addressing import NO_VIEW, View, in_units, view_of
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.layer.pairs import (
    Head,
    Pair,
    load_pair,
    load_row,
    pair_width,
    plus,
    rotated,
    standardized,
    store_pair,
    times,
    unrotated,
    unstandardized,
)
from attn_dispatch.backends.triton.layer.sums import sum_partials
from attn_dispatch.backends.triton.tiles import cores

_TILE, _WARPS = 512, 2
_BACKWARD_PROGRAMS_PER_CORE = 8
_CHECKED = {"debug": True, "sanitize_overflow": False}
"""Triton keeps a kernel's assertions only with these options."""


class Part(NamedTuple):
    """The queries, keys or values. The product and the operand are [batch, rows, heads, dim]."""

    heads: int
    product: Any = None
    """It starts at the part's first head. Its heads come in `groups`, which are `span` apart."""
    operand: Any = None
    """The forward pass writes this, and the backward pass reads its gradient here."""
    weight: Any = None
    bias: Tensor | None = None
    cache: Tensor | None = None
    """This is [rows + 1, heads, dim]. Its last row is for padding, and is not written."""


class Steps(NamedTuple):
    """What is done to the queries and keys, and where the parts lie in their product."""

    angles: Tensor | None
    """These are [1 or batch, rows, rotary], or with `positions` a table of [length, rotary]."""
    positions: Tensor | None
    is_interleaved: bool
    norm: str
    eps: float
    norm_is_first: bool
    groups: int
    span: int


class Indices(NamedTuple):
    """An integer for each token, or with no data for none, as one kernel argument."""

    data: Any
    stride: int


class Token(NamedTuple):
    number: tl.tensor
    batch: tl.tensor
    row: tl.tensor


def forward(parts: Sequence[Part], steps: Steps, cache_rows: Tensor | None) -> None:
    """Write each part's operand, and its cache at `cache_rows`, which are [batch, rows]."""
    arguments = []
    for part in _three(parts):
        cache = None if part.cache is None else part.cache[None]
        arguments += [*_views(part.product, part.operand, cache), *_contiguous(part), part.heads]
    spare_row = max((x.cache.size(0) - 1 for x in parts if x.cache is not None), default=0)
    batch, rows, _, dim = parts[0].product.shape
    launch(
        _heads_kernel, (batch * rows, len(parts)), *arguments, _by_token(cache_rows), spare_row,
        *_shared(steps, batch, rows, dim), num_warps=_WARPS,
        **({} if steps.positions is None else _CHECKED),
    )  # fmt: skip


def backward(parts: Sequence[Part], grads: Sequence[Tensor], steps: Steps) -> Any:
    """Write the gradient of each part's product to `grads`, which are laid out as the products.

    Return [4, dim], the gradients of the queries' and the keys' weight and bias, if there are any.
    """
    first = parts[0].operand
    batch, rows, _, dim = first.shape
    programs, partials = batch * rows, None
    if parts[0].weight is not None:
        programs = min(programs, cores(first.device) * _BACKWARD_PROGRAMS_PER_CORE)
        partials = first.new_empty((programs, 4, dim), dtype=torch.float32)
    arguments = []
    for part, grad in zip(_three(parts), (*grads, None, None), strict=False):
        arguments += [*_views(part.product, part.operand, grad), _contiguous(part)[0], part.heads]
    launch(
        _heads_backward_kernel, (programs, len(parts)), *arguments, partials, batch * rows,
        *_shared(steps, batch, rows, dim), num_warps=_WARPS,
    )  # fmt: skip
    return None if partials is None else sum_partials(partials, parts[0].weight.dtype)


def _three(parts: Sequence[Part]) -> list[Part]:
    return [*parts, *[Part(0)] * (3 - len(parts))]


def _views(*tensors: Tensor | None) -> list[View]:
    return [NO_VIEW if x is None else view_of(x) for x in tensors]


def _contiguous(part: Part) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in (part.weight, part.bias)]


def _by_token(indices: Tensor | None) -> Indices:
    flat = None if indices is None else indices.flatten()
    return Indices(flat, 0 if flat is None else flat.stride(0))


def _shared(steps: Steps, batch: int, rows: int, dim: int) -> tuple[object, ...]:
    angles, length, rotary = NO_VIEW, 0, 0
    if steps.angles is not None:
        length, rotary = steps.angles.shape[-2:]
        angles = view_of(steps.angles.expand(batch, length, rotary)[:, :, None])
    constants = dim, rotary, steps.is_interleaved, steps.norm, steps.norm_is_first
    head, heads = Head(*map(tl.constexpr, constants)), max(_TILE // pair_width(dim), 1)
    positions = _by_token(steps.positions)
    return angles, positions, length, rows, steps.eps, head, steps.groups, steps.span, heads


@triton.jit(do_not_specialize=("spare_row", "length", "rows"))
def _heads_kernel(
    q: View, q_out: View, q_cache: View, q_weight: tl.tensor, q_bias: tl.tensor, Q: tl.constexpr,
    k: View, k_out: View, k_cache: View, k_weight: tl.tensor, k_bias: tl.tensor, K: tl.constexpr,
    v: View, v_out: View, v_cache: View, v_weight: tl.tensor, v_bias: tl.tensor, V: tl.constexpr,
    cache_rows: Indices, spare_row: int, angles: View, positions: Indices, length: int, rows: int,
    eps: float, H: Head, GROUPS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, part = _token(tl.program_id(0), rows), tl.program_id(1)
    cache_row = spare_row if cache_rows.data is None else _index(cache_rows, token)
    cache_row = tl.where(cache_row < spare_row, cache_row, -1).to(tl.int64)
    if part < 2:
        cos, sin = _turns(angles, positions, length, token, H)
        if part == 0:
            _forward_part(
                q, q_out, q_cache, q_weight, q_bias, token, cache_row, cos, sin, eps,
                H, Q, GROUPS, SPAN, BLOCK,
            )  # fmt: skip
        elif K > 0:
            _forward_part(
                k, k_out, k_cache, k_weight, k_bias, token, cache_row, cos, sin, eps,
                H, K, GROUPS, SPAN, BLOCK,
            )  # fmt: skip
    elif V > 0:
        for first in range(0, V, BLOCK):
            heads, exists = _heads(first, V, BLOCK)
            x = _load(v, token, _in_product(heads, V, GROUPS, SPAN), exists, H)
            _store_operand(v_out, v_cache, token, cache_row, heads, exists, x, H)


@triton.jit
def _forward_part(
    product: View, out: View, cache: View, weight: tl.tensor, bias: tl.tensor,
    token: Token, cache_row: tl.tensor, cos: Pair, sin: Pair, eps: float,
    H: Head, HEADS: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for first in range(0, HEADS, BLOCK):
        heads, exists = _heads(first, HEADS, BLOCK)
        x = _load(product, token, _in_product(heads, HEADS, GROUPS, SPAN), exists, H)
        if H.ROTARY > 0 and not H.NORM_IS_FIRST:
            x = rotated(x, cos, sin, H)
        if H.NORM != "":
            x, _rstd = standardized(x, exists, eps, H)
            if weight is not None:
                x = times(x, load_row(weight, 1, H.DIM, H))
            if bias is not None:
                x = plus(x, load_row(bias, 1, H.DIM, H))
        if H.ROTARY > 0 and H.NORM_IS_FIRST:
            x = rotated(x, cos, sin, H)
        _store_operand(out, cache, token, cache_row, heads, exists, x, H)


@triton.jit(do_not_specialize=("tokens", "length", "rows"))
def _heads_backward_kernel(
    q: View, q_grad: View, dq: View, q_weight: tl.tensor, Q: tl.constexpr,
    k: View, k_grad: View, dk: View, k_weight: tl.tensor, K: tl.constexpr,
    v: View, v_grad: View, dv: View, v_weight: tl.tensor, V: tl.constexpr,
    partials: tl.tensor, tokens: int, angles: View, positions: Indices, length: int, rows: int,
    eps: float, H: Head, GROUPS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    part = tl.program_id(1)
    if part == 0:
        _backward_part(
            q, q_grad, dq, q_weight, partials, tokens, angles, positions, length, rows, eps,
            H, Q, GROUPS, SPAN, BLOCK,
        )  # fmt: skip
    elif part == 1:
        if K > 0:
            _backward_part(
                k, k_grad, dk, k_weight, partials, tokens, angles, positions, length, rows, eps,
                H, K, GROUPS, SPAN, BLOCK,
            )  # fmt: skip
    elif V > 0:
        for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
            token = _token(number, rows)
            for first in range(0, V, BLOCK):
                heads, exists = _heads(first, V, BLOCK)
                grad = _load(v_grad, token, heads, exists, H)
                _store(dv, token, _in_product(heads, V, GROUPS, SPAN), exists, grad, H)


@triton.jit
def _backward_part(
    product: View, incoming: View, out: View, weight: tl.tensor, partials: tl.tensor,
    tokens: int, angles: View, positions: Indices, length: int, rows: int, eps: float,
    H: Head, HEADS: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    zeros = tl.zeros((BLOCK, pair_width(H.DIM)), tl.float32)
    of_weight, of_bias = Pair(zeros, zeros), Pair(zeros, zeros)
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = _token(number, rows)
        cos, sin = _turns(angles, positions, length, token, H)
        for first in range(0, HEADS, BLOCK):
            heads, exists = _heads(first, HEADS, BLOCK)
            in_product = _in_product(heads, HEADS, GROUPS, SPAN)
            grad = _load(incoming, token, heads, exists, H)
            if H.ROTARY > 0 and H.NORM_IS_FIRST:
                grad = unrotated(grad, cos, sin, H)
            if H.NORM != "":
                x = _load(product, token, in_product, exists, H)
                if H.ROTARY > 0 and not H.NORM_IS_FIRST:
                    x = rotated(x, cos, sin, H)
                standard, rstd = standardized(x, exists, eps, H)
                if weight is not None:
                    of_weight, of_bias = plus(of_weight, times(grad, standard)), plus(of_bias, grad)
                    grad = times(grad, load_row(weight, 1, H.DIM, H))
                grad = unstandardized(grad, standard, rstd, H)
            if H.ROTARY > 0 and not H.NORM_IS_FIRST:
                grad = unrotated(grad, cos, sin, H)
            _store(out, token, in_product, exists, grad, H)
    if weight is not None:
        own = partials + (2 * tl.program_id(0) + tl.program_id(1)) * (2 * H.DIM)
        _store_sum(own, of_weight, H)
        _store_sum(own + H.DIM, of_bias, H)


@triton.jit
def _token(number: tl.tensor, rows: tl.tensor) -> Token:
    batch, row = tl.cast(number // rows, tl.int64), tl.cast(number % rows, tl.int64)
    return Token(tl.cast(number, tl.int64), batch, row)


@triton.jit
def _index(indices: Indices, token: Token) -> tl.tensor:
    return tl.load(indices.data + token.number * indices.stride).to(tl.int64)


@triton.jit
def _heads(
    first: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    heads = first + tl.arange(0, BLOCK)[:, None]
    return heads, heads < HEADS


@triton.jit
def _in_product(
    heads: tl.tensor, HEADS: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    return heads if GROUPS == 1 else heads // (HEADS // GROUPS) * SPAN + heads % (HEADS // GROUPS)


@triton.jit
def _at(view: View, token: Token) -> tl.tensor:
    start = token.batch * in_units(view, view.batch_stride)
    return view.data + start + token.row * in_units(view, view.row_stride)


@triton.jit
def _load(view: View, token: Token, heads: tl.tensor, exists: tl.tensor, H: Head) -> Pair:
    starts = _at(view, token) + heads.to(tl.int64) * in_units(view, view.head_stride)
    return load_pair(starts, view.column_stride, exists, H.DIM, H)


@triton.jit
def _store(view: View, token: Token, heads: tl.tensor, exists: tl.tensor, x: Pair, H: Head) -> None:
    starts = _at(view, token) + heads.to(tl.int64) * in_units(view, view.head_stride)
    store_pair(starts, view.column_stride, exists, x, H)


@triton.jit
def _store_operand(
    out: View, cache: View, token: Token, cache_row: tl.tensor, heads: tl.tensor, exists: tl.tensor,
    x: Pair, H: Head,
) -> None:  # fmt: skip
    if out.data is not None:
        _store(out, token, heads, exists, x, H)
    if cache.data is not None:
        in_cache = Token(cache_row, 0 * cache_row, cache_row)
        _store(cache, in_cache, heads, exists & (cache_row >= 0), x, H)


@triton.jit
def _store_sum(start: tl.tensor, x: Pair, H: Head) -> None:
    zero = tl.zeros((1, 1), tl.int32)
    sums = Pair(tl.sum(x.first, 0, keep_dims=True), tl.sum(x.second, 0, keep_dims=True))
    store_pair(start + zero, 1, zero == 0, sums, H)


@triton.jit
def _turns(
    angles: View, positions: Indices, length: tl.tensor, token: Token, H: Head
) -> tuple[Pair, Pair]:
    """Return the cosines and sines of a token's angles."""
    if H.ROTARY == 0:
        zeros = tl.zeros((1, 1), tl.float32)
        x = Pair(zeros, zeros)
    else:
        if positions.data is not None:
            row = _index(positions, token)
            tl.device_assert(row < length, "rotary_pos_emb holds too few positions")
            token = Token(token.number, token.batch, tl.minimum(row, length - 1))
        x = load_row(_at(angles, token), angles.column_stride, H.ROTARY, H)
    return Pair(tl.cos(x.first), tl.cos(x.second)), Pair(tl.sin(x.first), tl.sin(x.second))
