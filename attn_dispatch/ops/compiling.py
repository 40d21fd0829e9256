"""Telling whether a graph is being traced, and keeping a function out of one."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

P = ParamSpec("P")
R = TypeVar("R")


def is_traced() -> bool:
    """Whether something that must see attention as one op is watching.

    That is a compiler, a tracer, fake tensors, or the policy of selective checkpointing.
    """
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        mode.is_infra_mode() or type(mode).__module__ == checkpoint.__name__
        for mode in _get_current_dispatch_mode_stack()
    )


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
