"""Counting calls for `FlopCounterMode`. Like SDPA's formulas, ours count hidden pairs too."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward
from attn_dispatch.core.derivative import Tensors
from attn_dispatch.core.layout import kv_format_of, to_rows
from attn_dispatch.core.plain import is_wrapper
from attn_dispatch.core.request import Request
from attn_dispatch.core.sequences import Given
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.tracing import FLOP_COUNTER, flop_counters
from attn_dispatch.dispatch import autograd
from attn_dispatch.dispatch.describe import given_lengths
from attn_dispatch.dispatch.form import Form, InputGradients, Inputs
from attn_dispatch.dispatch.plan import Plan
from attn_dispatch.ops import call_site, schema

_Unpack = Callable[[tuple[Any, ...]], Request]

_FORWARD, _BACKWARD = (1, 1), (3, 2)
"""The number of products in a pass that have q's head size, and of those that have v's.

The backward pass computes the scores again, and takes two for each of the forward pass's.
"""


def run_counted(plan: Plan, inputs: Inputs, request: Request) -> autograd.Results:
    """Run an eager call, and count its passes.

    The op would save other tensors, and a checkpoint may be counted in only one of its passes.
    """
    counted = _Counted(plan, _flops(request, *_FORWARD), _flops(request, *_BACKWARD))
    return plan.run(inputs, counted)


class _Counted(NamedTuple):
    plan: Plan
    forward_flops: int
    backward_flops: int

    @property
    def form(self) -> Form:
        return self.plan.form

    def forward(self, inputs: Inputs) -> Forward:
        with _counted_as("attention", self.forward_flops):
            return self.plan.forward(inputs)

    def backward(self, *arguments: Any) -> InputGradients:
        with _counted_as("attention_backward", self.backward_flops):
            return self.plan.backward(*arguments)

    def followed_backward(self, *arguments: Any) -> Tensors:
        with _counted_as("attention_backward", self.backward_flops):
            return self.plan.followed_backward(*arguments)


def _counted_as(op: str, flops: int) -> AbstractContextManager[object]:
    """Add a pass to each open counter, and hide its backend's operations from them."""
    for counter in flop_counters():
        for module in set(counter.mod_tracker.parents):
            counter.flop_counts[module][getattr(torch.ops.attn_dispatch, op)] += flops
    return private.without_dispatch_modes()


def register_formulas() -> None:
    """Tell any counter that is open, and all later ones, if their slow module is imported."""
    if (module := sys.modules.get(FLOP_COUNTER)) is None:
        return
    formulas = {getattr(torch.ops.attn_dispatch, name): x for name, x in _FORMULAS.items()}
    # A counter copies the module's formulas when it is made.
    for registry in (module.flop_registry, *(x.flop_registry for x in flop_counters())):
        registry |= formulas | registry


def _flops(request: Request, of_qk: int, of_v: int) -> Any:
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


def _formula(products: tuple[int, int], unpack: _Unpack) -> Callable[..., Any]:
    return lambda *arguments, **_results: _flops(unpack(arguments), *products)


_forward, _backward = partial(_formula, _FORWARD), partial(_formula, _BACKWARD)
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
