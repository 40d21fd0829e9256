"""Queries about `torch.func`'s transforms and forward mode, and the tensors that they wrap."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import may_have_tangents

_OLD_VMAP_LEVEL = 1


def may_be_transformed() -> bool:
    """Tell whether a transform or a `dual_level` block is open."""
    return private.is_in_func_transform() or may_have_tangents()


def open_transforms() -> list[str]:
    """Name the open transforms, with the innermost last: Vmap, Grad, Jvp or Functionalize."""
    if not private.is_in_func_transform():
        return []
    return [level.key().name for level in private.transform_stack()]


def has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def any_has_tangent_in_op(values: Iterable[object]) -> bool:
    """Look for tangents within an op, where a mode may have turned off the key that this needs."""
    with private.excluding_key(private.VIEW_KEY, False):
        return any(map(has_tangent, values))


def can_unpack_duals() -> bool:
    """Tell whether tangents may be at hand, and not beneath another transform's wrapper."""
    return may_have_tangents() and open_transforms()[-1:] in ([], ["Jvp"])


def is_trained(value: object) -> bool:
    """Tell whether autograd follows a tensor, within any transform or around them all."""
    return any(x.requires_grad for x in _layers(value))


def may_be_trained(tensor: Tensor) -> bool:
    """Do as `is_trained` in code that Dynamo may trace, which cannot look beneath a wrapper."""
    if not private.is_in_func_transform() or not tensor.is_floating_point():
        return tensor.requires_grad
    return torch.compiler.is_dynamo_compiling() or is_trained(tensor)


def is_mapped(value: object) -> bool:
    """Tell whether a tensor has other values for each sample of a `vmap`."""
    return private.is_in_func_transform() and any(map(private.is_batched, _layers(value)))


def _layers(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        if private.is_wrapped(value):
            yield from _layers(private.unwrapped(value))


def is_batched_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and private.is_old_batched(value)


def stacked_gradients(grad: Tensor) -> Tensor:
    """Return all the gradients of `torch.autograd.grad(is_grads_batched=True)`, along axis 0."""
    return private.remove_old_batch_axis(grad, _OLD_VMAP_LEVEL, 1, 0)


def as_batched_gradient(stacked: Tensor) -> Tensor:
    """Undo `stacked_gradients`."""
    return private.add_old_batch_axis(stacked, 0, _OLD_VMAP_LEVEL)


def saved_qkv(node: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return what autograd's node of one of PyTorch's attention ops has kept of its inputs."""
    return node._saved_query, node._saved_key, node._saved_value
