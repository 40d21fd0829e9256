"""Prepared passes around one of PyTorch's own ops, whose derivative PyTorch has too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.adapters.alignment import aligned
from attn_dispatch.backends.contract import NO_LSE, Forward, Passes
from attn_dispatch.backends.unfused.derivatives import Unfused
from attn_dispatch.core.call import Call
from attn_dispatch.core.derivative import OUT, RESULTS, Q, Step
from attn_dispatch.core.differentiation import tied
from attn_dispatch.core.layout import from_rows, to_rows
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.transforms import saved_qkv

_Grads = tuple[Tensor | None, ...]


def passes_around(attend: Callable[[Call], Tensor], general: Passes, call: Call) -> Passes:
    """Use `attend`, which gives the output alone, wherever the `general` passes are not needed."""
    if call.params.needs_lse:
        return general._replace(differentiable=attend)
    return general._replace(forward=lambda call: Forward(attend(call), NO_LSE))


def guarded(
    out: Tensor, call: Call, axes: str, lay_out: Callable[[Tensor], Tensor] = aligned
) -> Tensor:
    """Make the derivative of an op's output take any gradient, and have derivatives of its own.

    The op has taken q, k and v in the format `axes`.
    """
    if (node := out.grad_fn) is not None:
        node.register_prehook(partial(_before_backward, lay_out, call.params, call.scale, axes))
    return out


def _before_backward(
    lay_out: Callable[[Tensor], Tensor], params: AttentionParams, scale: float, axes: str,
    grads: _Grads,
) -> _Grads:  # fmt: skip
    if torch.is_grad_enabled():
        node = private.running_node()
        hooks: list[Any] = []
        hook = partial(_tie_results, hooks, Call(params, scale, *saved_qkv(node)), axes)
        hooks.append(node.register_hook(hook))
    # PyTorch passes a contiguous gradient on at any address, and the CUDA kernel then faults.
    # Batched ones have no address.
    return tuple(x if x is None or not private.has_storage(x) else lay_out(x) for x in grads)


def _tie_results(hooks: list[Any], call: Call, axes: str, results: _Grads, grads: _Grads) -> _Grads:
    """Put gradients that can be differentiated in the place of PyTorch's, in this one pass."""
    hooks.pop().remove()
    found = {Q + at: to_rows(x, axes) for at, x in enumerate(results[:3]) if x is not None}
    if grads[0] is None or not found:
        return results
    inputs = *(to_rows(x, axes) for x in (call.q, call.k, call.v)), *call.tensors[3:]
    step = Step(is_forward=False, of=(OUT,), by=tuple(found))
    derivative = Unfused(call.params, call.scale, None, len(inputs), (step,))
    arguments = *[None] * len(RESULTS), *inputs, to_rows(grads[0], axes)
    new = dict(zip(found, tied(derivative, arguments, list(found.values())), strict=True))
    return tuple(
        from_rows(new[Q + at], axes) if Q + at in new else x for at, x in enumerate(results)
    )
