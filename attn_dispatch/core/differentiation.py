"""The one `autograd.Function` through which autograd and `torch.func` see any `Derivative`."""

from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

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
    name_of,
)
from attn_dispatch.core.folding import for_each_sample
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import base_of, may_have_tangents
from attn_dispatch.core.torch_compat.transforms import (
    as_batched_gradient,
    can_unpack_duals,
    has_tangent,
    is_batched_gradient,
    stacked_gradients,
)
from attn_dispatch.core.tracing import never_compiled

_DIFFERENTIABLE = OUT, LSE, Q, K, V, BIAS, SINKS


@never_compiled
def differentiably(derivative: Derivative, arguments: Tensors) -> Tensors:
    """Evaluate a derivative such that its results can be differentiated and mapped in turn."""
    if any(map(is_batched_gradient, arguments)):
        return _for_batched_gradients(derivative, arguments)
    if can_unpack_duals():
        duals = [(x, None) if x is None else forward_ad.unpack_dual(x) for x in arguments]
        primals, tangents = zip(*duals, strict=True)
        # The function's own `jvp` would come after a forward pass, which one kernel can spare.
        # But batched tangents would make the results batched too.
        if _present(tangents) and not any(map(is_batched_gradient, tangents)):
            return _as_duals(*_pushed_forward(derivative, primals, tangents))
    return _Function.apply(derivative, None, *arguments)


def tied(derivative: Derivative, arguments: Tensors, results: Tensors) -> Tensors:
    """Make results that are already known differentiable, as those of `differentiably` are."""
    if any(map(is_batched_gradient, arguments)):
        return _for_batched_gradients(derivative, arguments)
    return _Function.apply(derivative, lambda: [x.detach() for x in results], *arguments)


def _as_duals(results: Tensors, tangents: Tensors) -> Tensors:
    node = next(x.grad_fn for x in tangents if x is not None)
    if node is not None and not private.is_in_func_transform():
        # The tangent of this lasts as long as the `dual_level` block, and tells a backward pass so.
        node.witness = forward_ad.make_dual(*torch.zeros(2))
    pairs = zip(results, tangents, strict=True)
    return [x if tangent is None else forward_ad.make_dual(x, tangent) for x, tangent in pairs]


def _for_batched_gradients(derivative: Derivative, arguments: Tensors) -> Tensors:
    """`is_grads_batched` and `vectorize` have an older `vmap`, which uses no function's rule."""
    axes = [0 if is_batched_gradient(x) else None for x in arguments]
    stacked = [stacked_gradients(x) if is_batched_gradient(x) else x for x in arguments]
    count = stacked[axes.index(0)].size(0)
    results = for_each_sample(differentiably, derivative, stacked, axes, count)
    # It needs the samples to be outermost in memory.
    return [x if x is None else as_batched_gradient(x.contiguous()) for x in results]


def _pushed_forward(
    derivative: Derivative, arguments: Tensors, tangents: Tensors
) -> tuple[Tensors, Tensors]:
    """Return the results and their tangents."""
    _, result_roles = derivative.roles()
    by = _present(tangents)
    _check_differentiable(derivative, arguments, by)
    of = tuple(at for at, role in enumerate(result_roles) if role != MAX_LOGIT)
    step, count = Step(is_forward=True, of=of, by=by), len(result_roles)
    pushed, given = derivative.then(step), (*arguments, *(tangents[at] for at in by))
    if any(map(is_batched_gradient, given)):
        results = _for_batched_gradients(pushed, given)
    else:
        results = _Function.apply(pushed, None, *given)
    return results[:count], _spread(results[count:], of, count)


def _check_differentiable(derivative: Derivative, arguments: Tensors, by: tuple[int, ...]) -> None:
    roles, _ = derivative.roles()
    for role in (roles[at] for at in by):
        is_fp8 = role in (Q, K, V) and arguments[role].element_size() == 1
        if is_fp8 or not (role in _DIFFERENTIABLE or role >= CAPTURED):
            name = name_of(role)
            raise ValueError(f"attention has no derivative by this {name}; pass {name}.detach()")


def _present(tensors: Tensors) -> tuple[int, ...]:
    return tuple(at for at, x in enumerate(tensors) if x is not None)


def _spread(tensors: Tensors, positions: tuple[int, ...], count: int) -> list[Any]:
    return list(map(dict(zip(positions, tensors, strict=True)).get, range(count)))


def _without_idle_steps(derivative: Derivative, of: tuple[int, ...]) -> Derivative:
    """Drop the last forward steps if no tangent has a gradient, as when a loss detached them."""
    while derivative.steps and derivative.steps[-1].is_forward:
        earlier = replace(derivative, steps=derivative.steps[:-1])
        if max(of) >= len(earlier.roles()[1]):
            break
        derivative = earlier
    return derivative


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(derivative: Derivative, known: Any, *arguments: Any) -> Tensors:
        results = derivative.evaluate(arguments) if known is None else known()
        # Autograd would let no one change a view in place.
        return tuple(x if x is None or base_of(x) is x else x.detach() for x in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: Tensors, output: Tensors) -> None:
        ctx.derivative, _, *arguments = inputs
        if all(step.is_forward for step in ctx.derivative.steps):
            arguments[:MAX_LOGIT] = output[:MAX_LOGIT]
            if output[MAX_LOGIT] is not None:
                ctx.mark_non_differentiable(output[MAX_LOGIT])
        ctx.save_for_backward(*arguments)
        ctx.save_for_forward(*arguments)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        needs = ctx.needs_input_grad[2:]
        if not (of := _present(grads)):
            return (None,) * (2 + len(needs))
        derivative = _without_idle_steps(ctx.derivative, of)
        count = len(derivative.roles()[0])
        by = tuple(at for at in range(Q, count) if needs[at])
        if not by:
            return (None,) * (2 + len(needs))
        given = *_saved_in(ctx)[:count], *(grads[at] for at in of)
        _check_differentiable(derivative, given, by)
        results = differentiably(derivative.then(Step(is_forward=False, of=of, by=by)), given)
        return None, None, *_spread(results, by, len(needs))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        return tuple(_pushed_forward(ctx.derivative, _saved_in(ctx), tangents[2:])[1])

    @staticmethod
    def vmap(info: Any, axes: Any, derivative: Derivative, _known: Any, *arguments: Any) -> Any:
        results = for_each_sample(differentiably, derivative, arguments, axes[2:], info.batch_size)
        return tuple(results), tuple(None if x is None else 0 for x in results)


def _saved_in(ctx: Any) -> Tensors:
    """Derivatives go by the inputs alone, so none may pass through the forward pass's results."""
    saved = list(ctx.saved_tensors)
    if may_have_tangents() and has_tangent(getattr(ctx, "witness", None)):
        by = ctx.derivative.steps[-1].by
        for at, tangent in zip(by, saved[-len(by) :], strict=True):
            saved[at] = forward_ad.make_dual(saved[at], tangent)
    return *(x if x is None else x.detach() for x in saved[:Q]), *saved[Q:]
