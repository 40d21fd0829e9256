"""Telling whether a graph is being traced, and keeping a function out of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

P = ParamSpec("P")
R = TypeVar("R")


def is_traced() -> bool:
    """Whether something that must see attention as one op is watching.

    That is a compiler, a tracer, fake tensors, or the policy of selective checkpointing.
    """
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        mode.is_infra_mode() or _is_policy(mode) for mode in _get_current_dispatch_mode_stack()
    )


def always_recomputed() -> AbstractContextManager[object]:
    """Hides ops from the policy of selective checkpointing in eager mode.

    A saved op does not advance the generator in the recompute, so later dropout would differ.
    """
    return _disable_current_modes() if is_selectively_checkpointed() else nullcontext()


def is_selectively_checkpointed() -> bool:
    """In eager mode."""
    if torch.compiler.is_compiling():
        return False
    modes = _get_current_dispatch_mode_stack()
    return any(map(_is_policy, modes)) and not any(mode.is_infra_mode() for mode in modes)


def _is_policy(mode: object) -> bool:
    return type(mode).__module__ == checkpoint.__name__


def outside_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, but eager programs do not pay seconds to import Dynamo.

    Dynamo runs a function that it gave up on as plain Python, but still tries those that it calls.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
