"""`intercept_sdpa`: the SDPA calls of a model that cannot be edited, sent to ours."""

from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from functools import partial
from inspect import currentframe
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from attn_dispatch.core.errors import warn
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import in_backward
from attn_dispatch.core.torch_compat.checkpoints import open_checkpoints, recompute_within
from attn_dispatch.core.torch_compat.dynamo import (
    at_trace_time,
    is_fused_inference_op,
    trace_only_inline,
)
from attn_dispatch.dispatch.plan import Plan
from attn_dispatch.integrations.invariance import refuse_if_batch_invariant
from attn_dispatch.integrations.sdpa.function import scaled_dot_product_attention
from attn_dispatch.ops.kernels import thread

_OWN_ATTENTION = "nn.MultiheadAttention keeps its own attention unless need_weights=False"


def _multi_head_attention_with_our_sdpa() -> Callable[..., Any]:
    """Give PyTorch's code other globals, as a mode is off inside a function that it was shown."""
    original = F.multi_head_attention_forward
    # Dynamo would read the globals from the module that __name__ names.
    names = {name: value for name, value in vars(F).items() if name != "__name__"}
    copy = FunctionType(original.__code__, names, argdefs=original.__defaults__)
    names["scaled_dot_product_attention"] = scaled_dot_product_attention
    names["multi_head_attention_forward"] = copy  # which it hands to any other mode
    return copy


_multi_head_attention = _multi_head_attention_with_our_sdpa()


class _Interceptor(TorchFunctionMode):
    def __init__(self) -> None:
        self.is_used = False
        # A checkpoint around the block enters it again by itself, and may hold other calls too.
        self._outer = [] if torch.compiler.is_compiling() else open_checkpoints()
        self._is_in_backward = in_backward()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not is_in_backend():
            func = scaled_dot_product_attention
            self._note_call()
        elif func is F.multi_head_attention_forward:
            if kwargs.get("need_weights", True):
                refuse_if_batch_invariant(_OWN_ATTENTION)
            else:
                func = _multi_head_attention
                self._note_call()
        elif torch.compiler.is_dynamo_compiling():
            if func is Tensor.unflatten:  # which Dynamo cannot trace under any mode
                func = torch.unflatten
            elif func is checkpoint:  # an operator to Dynamo, so the mode is off inside it
                args = (partial(self._trace_within, args[0]), *args[1:])
        elif is_fused_inference_op(func):
            # A mode keeps torch.nn off these, but older versions of Dynamo say that there is none.
            raise RuntimeError(
                "intercept_sdpa() cannot keep compiled torch.nn modules off their fused inference "
                "path; call torch.backends.mha.set_fastpath_enabled(False) first"
            )
        return func(*args, **kwargs)

    def on_op(self) -> None:
        """Note a compiled call as it runs. From torch 2.16 on, graphs run with no mode in place."""
        if in_backward() == self._is_in_backward:  # modes are off in a backward pass
            self._note_call()

    def _note_call(self) -> None:
        self.is_used = True
        # A graph recomputes what it traced, and needs none.
        if not torch.compiler.is_compiling():
            for opened in open_checkpoints():
                if opened not in self._outer:
                    recompute_within(_intercepted, opened)

    def _trace_within(self, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Trace a checkpoint's body in the mode. Dynamo forbids even a push that is undone."""
        private.call_with_side_effects(_begin)
        result = body(*args, **kwargs)
        private.call_with_side_effects(_end)
        return result


def is_in_backend() -> bool:
    """Tell whether a backend is running. Another package's may be built on PyTorch's SDPA."""
    if torch.compiler.is_compiling():
        return False
    forward, backward, frame = Plan.forward.__code__, Plan.backward.__code__, currentframe()
    # Every call walks a model's whole stack here, so the loop does as little as it can.
    while frame is not None and (code := frame.f_code) is not forward and code is not backward:
        frame = frame.f_back
    return frame is not None


def _begin() -> None:
    mode = _Interceptor()
    private.push_function_mode(mode)
    thread.watchers.append(mode)


def _end() -> bool:
    """Return whether a call was intercepted, which then counts for the block around it too."""
    private.pop_function_mode()
    is_used = thread.watchers.pop().is_used
    if is_used and thread.watchers:
        thread.watchers[-1].is_used = True
    return is_used


@contextmanager
def _intercepted() -> Iterator[None]:
    """Intercept a backward pass, which does not warn if it recomputes no call."""
    _begin()
    try:
        yield
    finally:
        _end()


class _Block(ContextDecorator):
    """It holds no state of its own, so it can be entered again, and by several threads."""

    def _recreate_cm(self) -> "_Block":
        return _Block()  # Dynamo enters only a block that it saw being made

    def __enter__(self) -> None:
        _begin()

    def __exit__(self, error_type: object, *_error: object) -> None:
        if not _end() and error_type is None:
            warn(
                "intercept_sdpa() saw no call of scaled_dot_product_attention on this thread. "
                "nn.MultiheadAttention makes one only with need_weights=False",
                stacklevel=2,
            )


@at_trace_time
def _prepare() -> None:
    """Fail before a mode is pushed that could not be popped, and let the methods see the stack."""
    _ = private.pop_function_mode
    for method in (_Interceptor.__torch_function__, _Block.__enter__, _Block.__exit__):
        trace_only_inline(method)


def intercept_sdpa() -> _Block:
    """Send this thread's calls of PyTorch's SDPA to ours, within a `with` block.

    That includes the calls in `torch.nn`'s attention modules, and the recompute of a checkpoint
    that began in the block, wherever the backward pass runs. A block that sees no call warns. It
    also works as a decorator.
    """
    _prepare()
    return _Block()
