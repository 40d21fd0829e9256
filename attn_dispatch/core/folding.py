"""The `vmap` of a `Derivative`: one call on a larger batch where that can be, and else a loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.derivative import BIAS, SINKS, Derivative, Tensors, name_of
from attn_dispatch.core.layout import unexpanded

Run = Callable[[Derivative, Tensors], Tensors]

_PER_SEQUENCE = {"out", "lse", "q", "k", "v", "padding_q", "padding_kv", "used_q", "used_kv"}
_BROADCAST = {"bias", "hidden", "alibi_slopes"}
"""These have a batch axis too, but its size may be 1."""
_COMPACT = {"lse", "used_q", "used_kv", "padding_q", "padding_kv"}


def for_each_sample(
    run: Run, derivative: Derivative, arguments: Tensors, axes: Sequence[int | None], count: int
) -> Tensors:
    """Return the results of `count` samples along axis 0. `axes` says where arguments have them."""
    roles, result_roles = derivative.roles()
    pairs = zip(arguments, axes, strict=True)
    arguments = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
    mapped = [axis is not None for axis in axes]
    varying = {role for role, is_mapped in zip(roles, mapped, strict=True) if is_mapped}
    varying |= derivative.differentiated | _trained(derivative)
    if not _can_fold(derivative, arguments, {name_of(role) for role in varying}):
        given = list(zip(arguments, mapped, strict=True))
        each = [run(derivative, [x[i] if has else x for x, has in given]) for i in range(count)]
        return [None if x[0] is None else torch.stack(x) for x in zip(*each, strict=True)]

    batch = derivative.params.batch_size
    folded = [
        x if x is None else _folded(name_of(role), x, is_mapped, role in varying, count, batch)
        for x, role, is_mapped in zip(arguments, roles, mapped, strict=True)
    ]
    results = run(_with_batch(derivative, folded, count * batch), folded)
    sizes = [
        arguments[role].size(int(mapped[role])) if role == BIAS else batch for role in result_roles
    ]
    return [_unfolded(x, count, batch, size) for x, size in zip(results, sizes, strict=True)]


def _trained(derivative: Derivative) -> set[int]:
    """A backward pass gives these gradients in any case, so they too must fit the larger batch."""
    return {BIAS} if derivative.params.core_attention_bias_requires_grad else set()


def _can_fold(derivative: Derivative, arguments: Tensors, varying: set[str]) -> bool:
    params, mods = derivative.params, derivative.mods
    if params.is_packed or params.is_paged or params.return_max_logit:
        return False
    if mods and any(x and x.depends_on("b") for x in (mods.score, mods.mask)):
        return False
    if params.attention_dropout:
        # Samples that share a seed must share a mask. And all passes must fold alike, though only
        # some of them have a derivative by the sinks or the captured tensors.
        has_own_seeds = "seed" in varying
        if not has_own_seeds or arguments[SINKS] is not None or params.has_score_mod:
            return False
    return varying <= _PER_SEQUENCE | _BROADCAST | {"seed"}


def _folded(name: str, x: Tensor, is_mapped: bool, varies: bool, count: int, batch: int) -> Tensor:
    if name == "seed":
        return x[0].contiguous()
    if not (name in _PER_SEQUENCE or (name in _BROADCAST and (varies or x.size(0) > 1))):
        return x
    x = x if is_mapped else x[None]
    if name == "hidden":
        x = unexpanded(x)  # or the copy could have every pair
    folded = x.expand(count, batch, *x.shape[2:]).flatten(0, 1)
    return folded.contiguous() if name in _COMPACT else folded


def _unfolded(x: Tensor | None, count: int, batch: int, size: int) -> Tensor | None:
    if x is None:
        return None
    x = x.unflatten(0, (count, batch))
    return x if size == batch else x.sum(1, keepdim=True)


def _with_batch(derivative: Derivative, folded: Tensors, batch: int) -> Derivative:
    call = derivative.call_in(folded)
    changes: dict[str, Any] = {"batch_size": batch}
    if call.bias is not None and call.bias.size(0) > 1:
        changes["core_attention_bias_shape"] = f"b{str(call.params.core_attention_bias_shape)[1:]}"
    if call.alibi_slopes is not None:
        changes["alibi_slopes_shape"] = call.alibi_slopes.shape
    return replace(derivative, params=replace(call.params, **changes))
