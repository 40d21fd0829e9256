"""The `torch.library` ops, and their rules for autograd and autocast."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import refuse_second_order
from attn_dispatch.core.plain import is_wrapper
from attn_dispatch.core.precision import cast_operand
from attn_dispatch.core.request import AUTOCAST, DIFFERENTIABLE, DIFFERENTIABLE_COUNT, Request
from attn_dispatch.core.torch_compat.autograd import may_have_tangents
from attn_dispatch.core.torch_compat.dynamo import has_memory_budget, is_exporting
from attn_dispatch.core.tracing import is_graph_traced
from attn_dispatch.dispatch import autograd
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.ops import fakes, flops, kernels, lean, schema
from attn_dispatch.ops.schema import Context, Pair
from attn_dispatch.ops.transformed import attend_transformed
from attn_dispatch.selection.scope import Scope

_rules = torch.library.Library("attn_dispatch", "FRAGMENT")


def refuse_memory_budget(traced: Tensor) -> None:
    """Refuse dropout in a graph that is about to be partitioned, and that Dynamo did not trace."""
    if is_wrapper(traced) and not is_exporting() and has_memory_budget():
        raise NotImplementedError(
            "activation_memory_budget below 1 would draw attention's dropout twice in this graph; "
            "compile the model itself with torch.compile, or leave the budget at 1"
        )


def _save(
    pair: Pair, backward_op: Any, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]
) -> None:
    request, context = pair.unpack(inputs)
    out, lse, max_logit, rng_state = output
    if context.seed is not None and context.scope is None:  # as in an exported graph
        refuse_memory_budget(out)
    # An exported graph may be trained in other tensors than those it was traced with.
    given = dict(zip(pair.names, inputs, strict=True))
    needs: dict[str, Any] = {name: _needs_gradient(x) for name, x in given.items()}
    for name, is_needed in needs.items():
        if is_needed is True and name not in DIFFERENTIABLE:
            raise ValueError(f"{name} requires a gradient, but gets none; pass {name}.detach()")
    given["trained"] = [True, needs["bias"], needs["sinks"], *needs.get("captured", ())]
    captured = given.pop("captured", ())
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in given.items() if name not in tensors}
    backward = partial(_call_backward_op, pair, backward_op, options, tuple(tensors), needs)
    autograd.save(ctx, backward, (out, lse, rng_state, *tensors.values(), *captured))
    ctx.mark_non_differentiable(max_logit, rng_state, *(() if request.return_lse else (lse,)))


def _differentiate(ctx: Any, *grads: Any) -> autograd.Grads:
    """PyTorch drops defaults from the end of the arguments, and takes no gradients for those."""
    return autograd.differentiate(ctx, *grads)[: len(ctx.needs_input_grad)]


def _call_backward_op(
    pair: Pair,
    op: Any,
    options: dict[str, Any],
    tensor_names: tuple[str, ...],
    needs: dict[str, Any],
    grad_out: Tensor,
    grad_lse: Tensor | None,
    saved: Sequence[Tensor],
    is_followed: bool,
) -> tuple[Any, ...]:
    out, lse, rng_state, *tensors = saved
    given = options | dict(zip(tensor_names, tensors, strict=False))
    given["captured"] = tensors[len(tensor_names) :]
    if is_followed and not is_wrapper(out) and not is_graph_traced():
        op = partial(_backward, pair, partial(kernels.backward, is_followed=True))
    results = op(grad_out, grad_lse, out, lse, rng_state, *(given[name] for name in pair.names))
    grads = dict(
        zip(DIFFERENTIABLE, results, strict=False), captured=results[DIFFERENTIABLE_COUNT:]
    )
    return tuple(_if_needed(grads.get(name, ()), needs[name]) for name in pair.names)


def _needs_gradient(value: Any) -> bool | list[bool]:
    """PyTorch wants a list of gradients for a list of tensors, and takes any empty list for one."""
    if isinstance(value, list) and all(isinstance(x, Tensor) for x in value):
        return [x.requires_grad for x in value]
    return isinstance(value, Tensor) and value.requires_grad


def _if_needed(grad: Any, is_needed: Any) -> Any:
    if isinstance(is_needed, list):
        return list(map(_if_needed, grad, is_needed))
    return grad if is_needed else None


def _autocast(pair: Pair, op: Any, device: str, *arguments: Any) -> Any:
    """Cast for a graph that was exported without autocast. `attention()` casts before the op."""
    dtype, named = torch.get_autocast_dtype(device), zip(pair.names, arguments, strict=False)
    with torch.autocast(device, enabled=False):
        return op(*(cast_operand(x, dtype) if name in AUTOCAST else x for name, x in named))


def _forward(pair: Pair, run: Any, *arguments: Any) -> tuple[Tensor, ...]:
    return schema.forward_results(run(*pair.unpack(arguments)))


def _transformed(pair: Pair, *arguments: Any) -> tuple[Tensor, ...]:
    """Serve an exported graph under `torch.func`, which would take the op's tangents for 0."""
    request, context = pair.unpack(arguments)
    with Scope(tuple(context.scope.split(","))) if context.scope else nullcontext():
        return schema.forward_results((*attend_transformed(normalize(request), None), None))


def _kernel(request: Request, context: Context) -> schema.Results:
    if may_have_tangents():
        kernels.refuse_duals((*request, *(request.mods.captured if request.mods else ())))
    return kernels.forward(request, context)


def _backward_kernel(saved: Sequence[Any], request: Request, context: Context) -> Any:
    if may_have_tangents():
        kernels.refuse_duals(saved)
    return kernels.backward(saved, request, context)


def _backward(pair: Pair, run: Any, *arguments: Any) -> tuple[Tensor, ...]:
    saved, rest = arguments[: len(schema.SAVED)], arguments[len(schema.SAVED) :]
    grads = run(saved, *pair.unpack(rest))
    return schema.backward_results(grads, lse=saved[schema.SAVED.index("lse")])


def _define(name: str, signature: str, kernel: Any, fake: Any, *tags: torch.Tag) -> Any:
    tags = torch.Tag.needs_exact_strides, *tags
    definition = torch.library.custom_op(
        f"attn_dispatch::{name}", kernel, mutates_args=(), schema=signature, tags=tags
    )
    definition.register_fake(fake)
    return definition


def _define_forward(name: str, pair: Pair, backward_op: Any, *tags: torch.Tag) -> Any:
    real, fake = (partial(_forward, pair, run) for run in (_kernel, fakes.forward))
    definition = _define(name, pair.forward, real, fake, *tags)
    definition.register_autograd(_differentiate, setup_context=partial(_save, pair, backward_op))
    op = getattr(torch.ops.attn_dispatch, name).default
    for device in ("cpu", "cuda"):
        _rules.impl(name, partial(_autocast, pair, op, device), f"Autocast{device.upper()}")
    _rules.impl(name, partial(_transformed, pair), "FuncTorchDynamicLayerFrontMode")
    return op


def _define_backward(name: str, pair: Pair) -> Any:
    real, fake = (partial(_backward, pair, run) for run in (_backward_kernel, fakes.backward))
    _define(name, pair.backward, real, fake).register_autograd(
        partial(refuse_second_order, "a tracer or fake tensors")
    )
    return getattr(torch.ops.attn_dispatch, name).default


attention_backward = _define_backward("attention_backward", schema.PLAIN)
attention = _define_forward("attention", schema.PLAIN, attention_backward)
# The flash kernels and `cudnn_torch` take no seed, and draw from the generator. With this tag a
# compiled recompute restores it for them.
attention_dropout = _define_forward(
    "attention_dropout", schema.PLAIN, attention_backward, torch.Tag.nondeterministic_seeded
)
lean.stand_in_for(attention, attention_dropout, attention_backward)

# Every backend that takes mods makes its dropout from the seed, so one forward op serves.
_backward_with_mods = _define_backward("attention_with_mods_backward", schema.WITH_MODS)
attention_with_mods = _define_forward("attention_with_mods", schema.WITH_MODS, _backward_with_mods)
flops.register_formulas()
