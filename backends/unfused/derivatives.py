"""Derivatives of any order, which autograd takes of one block of scores at a time."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.backends.unfused import dropout, scores
from attn_dispatch.backends.unfused.backend import as_rows, finite, without_autocast
from attn_dispatch.backends.unfused.blocks import Block, blocks
from attn_dispatch.core.call import Call
from attn_dispatch.core.derivative import (
    BIAS,
    CAPTURED,
    LSE,
    MAX_LOGIT,
    OUT,
    SINKS,
    Derivative,
    K,
    Q,
    Step,
    Tensors,
    V,
)
from attn_dispatch.core.errors import SlowPathWarning
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.plain import writable
from attn_dispatch.core.profiling import named_derivative
from attn_dispatch.core.torch_compat.autograd import may_have_saved_tensors_hooks

REPEATABLE_DROPOUT = ("hopper", "triton", "unfused")
"""The masks of these backends follow from the seed, and can be drawn again here."""

_LARGE_SCORES = 2**22
_Factors = Callable[[Block], Tensor]


@dataclass(frozen=True)
class Unfused(Derivative):
    """It gives the values of derivatives, and leaves those of the forward pass to a backend."""

    dropped_by: str | None = None
    """The backend that draws the call's dropout."""

    def evaluate(self, arguments: Tensors) -> Tensors:
        which = "higher order" if self.steps[1:] else "jvp"
        marked = named_derivative("unfused", which, self.call_in(arguments))
        # Autograd records nothing in inference mode, and saves no tensor that was made in it.
        # `torch.func.jvp` may report the mode as off while it still acts, so do not ask first.
        with marked, torch.inference_mode(False), torch.no_grad():
            return self._by_blocks([x if x is None else writable(x.detach()) for x in arguments])

    def _by_blocks(self, arguments: Tensors) -> Tensors:
        roles, result_roles = self.roles()
        call = self.call_in(arguments)
        if BIAS in self.differentiated:  # so that each block can add to its gradient
            call = call._replace(
                params=replace(call.params, core_attention_bias_requires_grad=True)
            )
        if self.steps[1:] and self.mods and self.mods.score and self.mods.score.has_detach:
            raise NotImplementedError("a score_mod that uses detach() has no second derivative")
        self._warn_if_slow(call)
        factors, dtype = self._dropout_of(call), call.lse_dtype
        likes = [_like(role, call, arguments) for role in result_roles]
        totals: Tensors = [x if x is None else torch.zeros_like(x, dtype=dtype) for x in likes]
        reached = call.empty_lse().zero_()

        with without_autocast(call), _without_hooks():
            for block in blocks(call) if call.q.numel() and call.k.numel() else ():
                pairs = zip(roles, arguments, strict=True)
                parts: Any = [_cut(block, role, x, dtype) for role, x in pairs]
                parts[Q:BIAS] = scores.read_qkv(call, block)
                results = _evaluate(partial(_attend, self, call, block, factors), self.steps, parts)
                for role, total, result in zip(result_roles, totals, results, strict=True):
                    _add(block, role, total, result)
                block.queries.add_to(as_rows(reached), torch.ones_like(parts[Q][..., :1]))
            if call.sinks is not None:
                self._add_lone_sinks(arguments, totals, reached == 0)
        return [
            x if x is None else total.to(x.dtype) for total, x in zip(totals, likes, strict=True)
        ]

    def _add_lone_sinks(self, arguments: Tensors, totals: Tensors, is_alone: Tensor) -> None:
        """A row that no block holds has its sink for an LSE, and depends on nothing else."""

        def attend(given: Tensors) -> Tensors:
            return nothing, given[SINKS][:, None].where(is_alone, 0), None

        (roles, result_roles), nothing = self.roles(), totals[-1].new_zeros(())
        pairs = zip(roles, arguments, strict=True)
        kept = [
            x.to(nothing.dtype) if role in (LSE, SINKS) and x is not None else nothing
            for role, x in pairs
        ]
        results = _evaluate(attend, self.steps, kept)
        for role, total, result in zip(result_roles, totals, results, strict=True):
            if role in (LSE, SINKS):
                total += result

    def _dropout_of(self, call: Call) -> _Factors | None:
        if not call.params.attention_dropout:
            return None
        if self.dropped_by not in REPEATABLE_DROPOUT:
            raise NotImplementedError(
                f"{self.dropped_by}'s dropout cannot be repeated for a second derivative; "
                f"make the call under use_backend({list(REPEATABLE_DROPOUT)})"
            )
        source: Any = dropout
        if self.dropped_by in registry.WRITTEN_IN_TRITON:
            from attn_dispatch.backends.unfused import triton_dropout  # It imports Triton.

            source = triton_dropout
        words = source.words_of(call)
        return lambda block: source.factors(call, block, words)

    def _warn_if_slow(self, call: Call) -> None:
        batch, rows, heads, _ = call.q.shape
        if call.q.is_cuda and batch * rows * heads * call.params.keys_per_query >= _LARGE_SCORES:
            what = "a tangent that triton cannot take"
            what = "a derivative of the second or a higher order" if self.steps[1:] else what
            message = (
                f"This large attention call runs on the slow path.\nOnly unfused gives {what}."
            )
            warnings.warn(message, SlowPathWarning, stacklevel=1)


def _like(role: int, call: Call, arguments: Tensors) -> Tensor | None:
    if role == OUT:
        return empty_rows(call.q, call.v.size(3), call.out_dtype)
    return call.empty_lse() if role == LSE else None if role == MAX_LOGIT else arguments[role]


def _cut(block: Block, role: int, x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return the part of a tensor that a block reads, in the precision that it is computed in."""
    if x is None or not x.is_floating_point():
        return x
    if role in (OUT, Q, LSE):
        return block.queries.read(as_rows(x) if role == LSE else x, dtype)
    if role in (K, V):
        return block.keys.read(x, dtype)
    return (block.cut(x) if role == BIAS else x).to(dtype)


def _add(block: Block, role: int, total: Any, part: Any) -> None:
    """Add to what `_cut` reads."""
    if role in (OUT, Q, LSE):
        block.queries.add_to(as_rows(total) if role == LSE else total, part)
    elif role in (K, V):
        block.keys.add_to(total, part)
    elif role == BIAS:
        block.add_to(total, part)
    elif role != MAX_LOGIT:
        total += part


def _attend(
    derivative: Derivative, call: Call, block: Block, factors: _Factors | None, parts: Tensors
) -> Tensors:
    """Return a block's output and LSE, from operations that autograd can follow to any order."""
    captured = tuple(parts[CAPTURED : Q + derivative.input_count])
    logits = scores.compute(call._replace(bias=None, captured=captured), block, *parts[Q:V]).values
    if parts[BIAS] is not None:
        logits = (logits + parts[BIAS]).masked_fill(logits == -torch.inf, -torch.inf)
    keys = logits.size(3)
    if parts[SINKS] is not None:
        logits = torch.cat((logits, parts[SINKS][:, None, None].expand(*logits.shape[:3], 1)), 3)
    row_max = finite(logits.detach().amax(3, keepdim=True))
    weights = (logits - row_max).exp()
    row_sum = weights.sum(3, keepdim=True)
    row_sum = row_sum.masked_fill(row_sum == 0, 1)
    kept = weights[..., :keys] if factors is None else weights[..., :keys] * factors(block)
    return scores.grouped_matmul(kept, parts[V]) / row_sum, row_max + row_sum.log(), None


def _evaluate(
    attend: Callable[[Tensors], Tensors], steps: Sequence[Step], arguments: Tensors
) -> Tensors:
    with torch.enable_grad():
        results = _differentiate(attend, steps, [x if x is None else x.detach() for x in arguments])
    return [x if x is None else x.detach() for x in results]


def _differentiate(
    attend: Callable[[Tensors], Tensors], steps: Sequence[Step], arguments: Tensors
) -> Tensors:
    if not steps:
        return attend(arguments)
    *earlier, step = steps
    own, given = list(arguments[: -step.added]), arguments[-step.added :]
    for at in step.by:  # Each gets a node of its own, or one tensor in two places would mix them.
        own[at] = own[at].view_as(own[at]).requires_grad_()
    results = _differentiate(attend, earlier, own)
    of, by = [results[at] for at in step.of], [own[at] for at in step.by]
    if not step.is_forward:
        return _gradients(of, by, given)
    # Gradients are linear in those of the results, and their transpose gives the tangents. Forward
    # mode itself cannot be nested in a user's `dual_level`.
    probes = [torch.zeros_like(x, requires_grad=True) for x in of]
    return *results, *_gradients(_gradients(of, by, probes), probes, given)


def _gradients(of: Tensors, by: Tensors, grads: Tensors) -> Tensors:
    pairs = [(x, grad) for x, grad in zip(of, grads, strict=True) if x.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in by]
    results, weights = zip(*pairs, strict=True)
    return torch.autograd.grad(results, by, weights, create_graph=True, materialize_grads=True)


def _without_hooks() -> AbstractContextManager[object]:
    """Keep a checkpoint around the call from taking these short-lived graphs for its own."""
    if not may_have_saved_tensors_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
