"""Attention's derivative, for eager calls, context parallelism and the compiled ops alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from attn_dispatch.backends.contract import NO_LSE, Forward
from attn_dispatch.core.errors import refuse_second_order
from attn_dispatch.core.request import DIFFERENTIABLE_COUNT
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import base_of
from attn_dispatch.core.torch_compat.transforms import may_be_transformed
from attn_dispatch.core.tracing import outside_graphs
from attn_dispatch.dispatch.form import CAPTURED, Form, InputGradients, Inputs

Results = tuple[Tensor, Tensor, Tensor | None]
"""The output, the LSE and the largest logits. The last two may be None unless they are needed."""
Grads = tuple[Tensor | None, ...]


class HasPasses(Protocol):
    """A plan, or something that is made of several, such as a ring of context-parallel pieces."""

    @property
    def form(self) -> Form: ...

    def forward(self, inputs: Inputs, /) -> Forward: ...

    def backward(
        self, inputs: Inputs, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None, /
    ) -> InputGradients: ...


def run(plan: HasPasses, inputs: Inputs) -> Results:
    """Run the forward pass, and if anything is trained, let autograd run the backward pass."""
    if not plan.form.params.is_training:
        out, lse, _, max_logit, _, _ = plan.forward(inputs)
        return out, lse, max_logit
    results = _apply(*inputs[:DIFFERENTIABLE_COUNT], *inputs[CAPTURED:], plan, inputs)
    return results if type(results) is tuple else (results, NO_LSE, None)


def save(ctx: Any, backward: Callable[..., Grads], tensors: Sequence[Tensor | None]) -> None:
    """Have `differentiate` call `backward(grad_out, grad_lse, tensors, is_followed)`.

    `tensors[0]` is the output. `backward` must hold no tensor itself, so that checkpointing and
    offloading see them all. `is_followed` says that autograd or a transform follows that pass too.
    """
    ctx.run_backward = backward
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None, *_: None
) -> Grads:
    tensors = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(tensors[0])
    is_followed = (
        torch.is_grad_enabled() or may_be_transformed() or private.is_old_batched(grad_out)
    )
    return ctx.run_backward(grad_out, grad_lse, tensors, is_followed)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor | tuple[Tensor | None, ...]:
        plan, inputs = arguments[-2:]
        out, lse, rng_state, max_logit, _, _ = plan.forward(inputs)
        if base_of(out) is not out:  # Autograd would let no one change a view in place.
            out = out.detach()
        # Context parallelism has a tuple of states, with some for each piece.
        has_many = type(rng_state) is tuple
        backward = partial(_eager_backward, plan, 2 + len(inputs), has_many)
        save(ctx, backward, (out, lse, *inputs, *(rng_state if has_many else (rng_state,))))
        if max_logit is not None:
            ctx.mark_non_differentiable(max_logit)
        elif not plan.form.params.return_lse:
            return out  # Autograd takes a lone result faster than a tuple.
        return out, lse if plan.form.params.return_lse else None, max_logit

    backward = staticmethod(differentiate)


_apply = super(torch.autograd.Function, _Attention).apply
"""Older versions of PyTorch wrap this in Python for `torch.func`, whose calls go another way."""


@outside_graphs
def _eager_backward(
    plan: HasPasses,
    states_from: int,
    has_many_states: bool,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    tensors: Sequence[Any],
    is_followed: bool = False,
) -> Grads:
    rng_state: Any = tensors[states_from:] if has_many_states else tensors[states_from]
    saved = Forward(tensors[0], tensors[1], rng_state)
    inputs = tensors[2:states_from]
    if is_followed and hasattr(plan, "followed_backward"):
        return *plan.followed_backward(inputs, saved, (grad_out, grad_lse)), None, None
    if is_followed:
        backward = partial(_eager_backward, plan, states_from, has_many_states)
        return _FirstOrderOnly.apply(backward, grad_out, grad_lse, *tensors)
    grads = plan.backward(inputs, saved, grad_out, grad_lse)
    of_arguments: Any = grads[:DIFFERENTIABLE_COUNT]
    return *of_arguments, *grads.captured, None, None


class _FirstOrderOnly(torch.autograd.Function):
    """A context-parallel backward pass under create_graph=True, which refuses a derivative.

    It takes the output as an input, so the gradients stay tied to the graph even when the incoming
    gradient is a constant. `once_differentiable` would then drop a gradient penalty silently.
    """

    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Grads], *tensors: Tensor | None) -> Grads:
        return backward(*tensors[:2], tensors[2:])

    backward: Any = staticmethod(partial(refuse_second_order, "context parallelism"))
