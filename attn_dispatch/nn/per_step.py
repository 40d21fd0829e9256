"""Working something out once in a step, for all the layers that need it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attn_dispatch.core.plain import is_plain
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import count_writes, in_backward
from attn_dispatch.core.tracing import is_captured
from attn_dispatch.nn.fusion import is_eager

R = TypeVar("R")


class _Entry(NamedTuple):
    key: object
    tensors: Sequence[Tensor | None]
    """They are kept, so that no others can take their addresses."""
    value: Any
    users: set[int]


_entries: WeakIdKeyDictionary = WeakIdKeyDictionary()


def once_per_step(
    user: object, name: Hashable, tensors: Sequence[Any], options: object, make: Callable[[], R]
) -> R:
    """Return `make()`, or what it gave another user for the same tensors and options.

    A user that asks a second time starts a new step. So even a write that PyTorch cannot see is
    followed, if it falls between two steps of the same users. The result lives as long as the
    first tensor's memory, and must not refer to that.
    """
    if user is None or not is_eager() or not all(map(_is_trackable, tensors)):
        return make()
    first = tensors[0]
    # Layers may be captured in graphs of their own, and a recompute belongs to an earlier step.
    if is_captured(first.device) or in_backward():
        return make()
    stream = private.raw_stream(first.get_device()) if first.is_cuda else None
    key = options, stream, torch.is_inference_mode_enabled(), *map(_contents, tensors)
    known = _entries.setdefault(first.untyped_storage(), {})
    if (entry := known.get(name)) is None or entry.key != key or id(user) in entry.users:
        entry = known[name] = _Entry(key, tensors[1:], make(), set())
    entry.users.add(id(user))
    return entry.value


def _is_trackable(x: object) -> bool:
    if not isinstance(x, Tensor):
        return x is None
    is_dense = x.layout == torch.strided and not x.is_nested
    return is_dense and not x.requires_grad and count_writes(x) is not None and is_plain(x)


def _contents(x: Tensor | None) -> object:
    return None if x is None else (x.data_ptr(), x.shape, x.stride(), x.dtype, count_writes(x))
