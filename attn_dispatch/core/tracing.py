"""Telling whether a graph is being traced or captured, and keeping a function out of one."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils import checkpoint

from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time, has_been_imported

P = ParamSpec("P")
R = TypeVar("R")

FLOP_COUNTER = "torch.utils.flop_counter"


def is_traced() -> bool:
    """Tell whether something that must see attention as one op is watching.

    That is a compiler, a tracer, fake tensors, or the policy of selective checkpointing.
    """
    if torch.compiler.is_compiling() or private.is_jit_tracing():
        return True
    if not private.dispatch_mode_count():
        return False
    modes = private.dispatch_modes()  # None if they cannot be seen, and an op is right in any case
    return modes is None or any(mode.is_infra_mode() or _is_policy(mode) for mode in modes)


def is_graph_traced() -> bool:
    """Tell whether ops are being recorded or faked, and not just watched as they run."""
    return is_traced() and not is_selectively_checkpointed()


def flop_counters() -> list[Any]:
    """Return each `FlopCounterMode` that is open."""
    modes = private.dispatch_modes() or ()
    return [mode.counter for mode in modes if type(mode).__module__ == FLOP_COUNTER]


@at_trace_time
def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def always_recomputed() -> AbstractContextManager[object]:
    """Hide ops from the policy of selective checkpointing in eager mode.

    A saved op does not advance the generator in the recompute, so later dropout would differ.
    """
    return private.without_dispatch_modes() if is_selectively_checkpointed() else nullcontext()


def is_selectively_checkpointed() -> bool:
    """Tell whether a policy of selective checkpointing is watching eager code."""
    if torch.compiler.is_compiling() or not private.dispatch_mode_count():
        return False
    if (modes := private.dispatch_modes()) is None:
        raise private.UnsupportedTorchError("a dispatch mode", "its modes cannot be listed")
    return any(map(_is_policy, modes)) and not any(mode.is_infra_mode() for mode in modes)


def _is_policy(mode: object) -> bool:
    return type(mode).__module__ == checkpoint.__name__


def outside_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """Do as `torch.compiler.disable`, but spare eager programs the slow import of Dynamo.

    Dynamo runs a function that it gave up on as plain Python, but still tries those that it calls.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Do as `outside_graphs`, and also under a transform, where Dynamo skips just that frame."""
    disabled = cache(lambda: torch.compiler.disable(function))

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled() if has_been_imported() else function)(*args, **kwargs)

    return outside_graphs(call)


def is_captured(device: torch.device) -> bool:
    """Tell whether a CUDA graph is being captured, during which nothing may sync."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
