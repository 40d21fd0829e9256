"""The `torch.library` ops, and their rules for autograd and autocast."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import refuse_second_order
from attn_dispatch.core.plain import is_wrapper
from attn_dispatch.core.precision import cast_operand
from attn_dispatch.core.request import AUTOCAST, DIFFERENTIABLE, Trained
from attn_dispatch.core.torch_compat.dynamo import has_memory_budget, is_exporting
from attn_dispatch.dispatch import autograd
from attn_dispatch.ops import fakes, kernels, lean, schema

_rules = torch.library.Library("attn_dispatch", "FRAGMENT")


def refuse_memory_budget(traced: Tensor) -> None:
    """Refuse dropout in a graph that is about to be partitioned, and that Dynamo did not trace."""
    if is_wrapper(traced) and not is_exporting() and has_memory_budget():
        raise NotImplementedError(
            "activation_memory_budget below 1 would draw attention's dropout twice in this graph; "
            "compile the model itself with torch.compile, or leave the budget at 1"
        )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    request, context = schema.unpack(inputs)
    out, lse, max_logit, rng_state = output
    if context.seed is not None and context.scope is None:  # as in an exported graph
        refuse_memory_budget(out)
    # An exported graph may be trained in other tensors than those it was traced with.
    needs = dict(zip(schema.NAMES, ctx.needs_input_grad, strict=False))
    for name, is_needed in needs.items():
        if is_needed and name not in DIFFERENTIABLE:
            raise ValueError(f"{name} requires a gradient, but gets none; pass {name}.detach()")
    given = dict(zip(schema.NAMES, inputs, strict=True))
    given["trained"] = list(Trained(True, needs["bias"], needs["sinks"]))
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in given.items() if name not in tensors}
    backward = partial(_call_backward_op, options, tuple(tensors), needs)
    autograd.save(ctx, backward, (out, lse, rng_state, *tensors.values()))
    ctx.mark_non_differentiable(max_logit, rng_state, *(() if request.return_lse else (lse,)))


def _call_backward_op(
    options: dict[str, Any],
    tensor_names: tuple[str, ...],
    needs: dict[str, bool],
    grad_out: Tensor,
    grad_lse: Tensor | None,
    saved: Sequence[Tensor],
) -> autograd.Grads:
    out, lse, rng_state, *tensors = saved
    given = options | dict(zip(tensor_names, tensors, strict=True))
    arguments = (given[name] for name in schema.NAMES)
    results = attention_backward(grad_out, grad_lse, out, lse, rng_state, *arguments)
    grads = dict(zip(DIFFERENTIABLE, results, strict=True))
    # `needs` lacks the defaults that PyTorch dropped, and the whole schema is always a valid count.
    return tuple(grads[name] if needs.get(name) else None for name in schema.NAMES)


def _autocast(op: Any, device: str, *arguments: Any) -> Any:
    """Cast for a graph that was exported without autocast. `attention()` casts before the op."""
    dtype, named = torch.get_autocast_dtype(device), zip(schema.NAMES, arguments, strict=False)
    with torch.autocast(device, enabled=False):
        return op(*(cast_operand(x, dtype) if name in AUTOCAST else x for name, x in named))


def _forward(run: Any, *arguments: Any) -> tuple[Tensor, ...]:
    return schema.forward_results(run(*schema.unpack(arguments)))


def _backward(run: Any, *arguments: Any) -> tuple[Tensor, ...]:
    saved, rest = arguments[: len(schema.SAVED)], arguments[len(schema.SAVED) :]
    grads = run(saved, *schema.unpack(rest))
    return schema.backward_results(grads, lse=saved[schema.SAVED.index("lse")])


def _define(name: str, signature: str, kernel: Any, fake: Any, *tags: torch.Tag) -> Any:
    tags = torch.Tag.needs_exact_strides, *tags
    definition = torch.library.custom_op(
        f"attn_dispatch::{name}", kernel, mutates_args=(), schema=signature, tags=tags
    )
    definition.register_fake(fake)
    return definition


def _define_forward(name: str, *tags: torch.Tag) -> Any:
    real, fake = (partial(_forward, run) for run in (kernels.forward, fakes.forward))
    definition = _define(name, schema.FORWARD, real, fake, *tags)
    definition.register_autograd(autograd.differentiate, setup_context=_save)
    op = getattr(torch.ops.attn_dispatch, name).default
    for device in ("cpu", "cuda"):
        _rules.impl(name, partial(_autocast, op, device), f"Autocast{device.upper()}")
    return op


def _define_backward(name: str) -> Any:
    real, fake = (partial(_backward, run) for run in (kernels.backward, fakes.backward))
    _define(name, schema.BACKWARD, real, fake).register_autograd(refuse_second_order)
    return getattr(torch.ops.attn_dispatch, name).default


attention = _define_forward("attention")
# The flash kernels and `cudnn_torch` take no seed, and draw from the generator. With this tag a
# compiled recompute restores it for them.
attention_dropout = _define_forward("attention_dropout", torch.Tag.nondeterministic_seeded)
attention_backward = _define_backward("attention_backward")
lean.stand_in_for(attention, attention_dropout, attention_backward)
