"""Holding any derivative of a call to the accuracy rule."""

from functools import partial

import numpy as np
import torch
from torch.func import grad, jvp

from attn_dispatch import attention
from attn_dispatch.testing import accuracy, dropout


def noise_like(tensors, seed=0):
    """These values are exact in every dtype, so the oracle gets the same ones."""
    generator = np.random.default_rng(seed)  # `vmap` would object to PyTorch's.
    drawn = ((generator.standard_normal(tuple(x.shape)) * 16).round() / 16 for x in tensors)
    return tuple(torch.tensor(new).to(x) for new, x in zip(drawn, tensors, strict=True))


def summed(function):
    """A loss that is not linear in the results."""

    def loss(*primals):
        results = function(*primals)
        pairs = zip(results, noise_like(results, 1), strict=True)
        return sum((x * weight + x.square() / 8).sum() for x, weight in pairs)

    return loss


def gradients(function, primals):
    return grad(summed(function), tuple(range(len(primals))))(*primals)


def tangents(function, primals):
    results, of_results = jvp(function, primals, noise_like(primals))
    return *results, *of_results


def penalty_gradients(function, primals):
    """Plain autograd, twice."""
    leaves = [x.detach().requires_grad_() for x in primals]
    first = torch.autograd.grad(summed(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(first, leaves, noise_like(first), materialize_grads=True)


def as_function(attend, arguments, names=None):
    """Return the call as a function of its differentiable tensors, and those."""
    tensors = {name: arguments.get(name) for name in accuracy.DIFFERENTIABLE}
    tensors |= accuracy._captured(arguments)
    names = names or [name for name, x in tensors.items() if x is not None and x.itemsize > 1]

    def function(*primals):
        results = attend(
            **accuracy._with_tensors(arguments, dict(zip(names, primals, strict=True)))
        )
        out, *rest = results if isinstance(results, tuple) else (results,)
        return (out, rest[0].nan_to_num(neginf=0)) if arguments.get("return_lse") else (out,)

    return function, tuple(tensors[name] for name in names)


def assert_derivative_right(derive, backend, arguments, names=None):
    """`derive(function, primals)` returns tensors. `names` limits the primals."""
    attend, kept = partial(attention, backend=backend), None
    if arguments.get("dropout_p"):
        attend = dropout.repeatable(attend, arguments["q"].device)
        kept = dropout.nonzero_weights(attend, arguments)
    dtype, textbook = arguments["q"].dtype, partial(accuracy.textbook, kept=kept)
    exact, plain = (
        derive(*as_function(textbook, accuracy._in_dtype(arguments, each), names))
        for each in (torch.float64, dtype)
    )
    eps = torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 32)
    results = derive(*as_function(attend, arguments, names))
    for result, right, rival in zip(results, exact, plain, strict=True):
        allowed = 3 * accuracy._distance(rival, right) + eps * accuracy._largest(right) + 1e-5
        torch.testing.assert_close(result.double(), right.double(), atol=allowed, rtol=0)
