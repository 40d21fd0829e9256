"""The ops' formulas for `FlopCounterMode`. Like SDPA's, they count hidden pairs too."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.layout import kv_format_of, to_rows
from attn_dispatch.core.plain import is_wrapper
from attn_dispatch.core.request import Request
from attn_dispatch.core.sequences import Given
from attn_dispatch.core.tracing import FLOP_COUNTER, flop_counters
from attn_dispatch.dispatch.describe import given_lengths
from attn_dispatch.ops import call_site, schema

_Unpack = Callable[[tuple[Any, ...]], Request]


def register_formulas() -> None:
    """Tell any counter that is open, and all later ones, if their slow module is imported."""
    if (module := sys.modules.get(FLOP_COUNTER)) is None:
        return
    formulas = {getattr(torch.ops.attn_dispatch, name): x for name, x in _FORMULAS.items()}
    # A counter copies the module's formulas when it is made.
    for registry in (module.flop_registry, *(x.flop_registry for x in flop_counters())):
        registry |= formulas | registry


def _flops(unpack: _Unpack, of_qk: int, of_v: int, *arguments: Any, **_results: Any) -> Any:
    """Count a pass that has this many products of each head size."""
    request = unpack(arguments)
    heads = to_rows(request.q, request.qkv_format).size(2)
    return 2 * _pairs(request) * heads * (of_qk * request.q.size(-1) + of_v * request.v.size(-1))


def _pairs(request: Request) -> Any:
    """Packed and paged sequences count with their lengths, and padded ones with their padding."""
    pages = request.page_table
    batch, rows, *_ = to_rows(request.q, request.qkv_format).shape
    keys = to_rows(request.k, kv_format_of(request.qkv_format, pages is not None)).size(1)
    if request.qkv_format != "thd" and pages is None:
        return batch * rows * keys
    of_q, of_kv = given_lengths(request)
    if not of_kv.has_lengths:
        of_kv = of_q
    keys = keys if pages is None else keys * pages.size(1)
    batch = batch if of_q.cu_seqlens is None else of_q.cu_seqlens.size(0) - 1
    given = [x for x in (*of_q[1:3], *of_kv[1:3]) if isinstance(x, Tensor)]
    if any(x.is_meta or is_wrapper(x) for x in given):  # With no values, all count as the longest.
        return batch * _longest(of_q, rows) * _longest(of_kv, keys)
    return int((_lengths(of_q, rows) * _lengths(of_kv, keys)).sum())


def _longest(side: Given, rows: int) -> int:
    return rows if side.max_seqlen is None else side.max_seqlen


def _lengths(side: Given, rows: int) -> Any:
    lengths = side.seqlens if side.cu_seqlens is None else side.cu_seqlens.diff()
    return rows if lengths is None else lengths.long()


def _of_released(pair: schema.Pair, skipped: int, arguments: tuple[Any, ...]) -> Request:
    return pair.unpack(arguments[skipped:])[0]


def _of_lean(arguments: tuple[Any, ...]) -> Request:
    first, others, sizes, text = arguments
    return call_site.call_site_of(text).unpack((first, *others), sizes)[1]


def _forward(unpack: _Unpack) -> Callable[..., Any]:
    return partial(_flops, unpack, 1, 1)


def _backward(unpack: _Unpack) -> Callable[..., Any]:
    """It computes the scores again, and takes two products for each of the forward pass's."""
    return partial(_flops, unpack, 3, 2)


_SAVED = len(schema.SAVED)
_FORMULAS = {
    "attention": _forward(partial(_of_released, schema.PLAIN, 0)),
    "attention_dropout": _forward(partial(_of_released, schema.PLAIN, 0)),
    "attention_backward": _backward(partial(_of_released, schema.PLAIN, _SAVED)),
    "attention_with_mods": _forward(partial(_of_released, schema.WITH_MODS, 0)),
    "attention_with_mods_backward": _backward(partial(_of_released, schema.WITH_MODS, _SAVED)),
    "lean_attention": _forward(_of_lean),
    "lean_attention_dropout": _forward(_of_lean),
    "lean_attention_backward": _backward(_of_lean),
}
