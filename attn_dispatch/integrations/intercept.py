"""`intercept_sdpa`: the SDPA calls of a model that cannot be edited, sent to ours."""

from collections.abc import Callable
from contextlib import ContextDecorator
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from attn_dispatch.core.errors import warn
from attn_dispatch.integrations.recompute import callers, open_checkpoints, recompute_within
from attn_dispatch.integrations.sdpa import scaled_dot_product_attention
from attn_dispatch.ops import library, passes

Method = TypeVar("Method", bound=Callable[..., Any])

# A mode keeps torch.nn off these in eager code, but Dynamo answers that there is none.
_FAST_PATHS = tuple(
    spelling
    for name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
    for spelling in (getattr(torch, name), getattr(torch.ops.aten, name).default)
)


def _traced_only_inline(function: Method) -> Method:
    """Under a frame that Dynamo gave up on, it runs as plain Python and so sees the checkpoints."""
    strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, strategy)
    return function


def _multi_head_attention_with_our_sdpa() -> Callable[..., Any]:
    """PyTorch's code with other globals: a mode is off inside a function that it was shown."""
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

    @_traced_only_inline
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not _is_in_backend():
            func = scaled_dot_product_attention
            self._note_call()
        elif func is F.multi_head_attention_forward and not kwargs.get("need_weights", True):
            func = _multi_head_attention
            self._note_call()
        elif func is library.attention or func is library.attention_dropout:
            self._note_call()  # a compiled call, as it runs
        elif torch.compiler.is_dynamo_compiling():
            if func is Tensor.unflatten:  # which Dynamo cannot trace under any mode
                func = torch.unflatten
            elif func is checkpoint:  # an operator to Dynamo, so the mode is off inside it
                args = (partial(self._trace_within, args[0]), *args[1:])
        elif func in _FAST_PATHS:
            raise RuntimeError(
                "intercept_sdpa() cannot keep compiled torch.nn modules off their fused inference "
                "path; call torch.backends.mha.set_fastpath_enabled(False) first"
            )
        return func(*args, **kwargs)

    def _note_call(self) -> None:
        self.is_used = True
        # Modes are off in a backward pass. A graph recomputes what it traced, and needs none.
        if not torch.compiler.is_compiling():
            for opened in open_checkpoints():
                if opened not in self._outer:
                    recompute_within(_Interceptor, opened)

    def _trace_within(self, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Dynamo forbids side effects in a checkpoint, even a push that is popped again."""
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        unchecked(_begin)
        result = body(*args, **kwargs)
        unchecked(_end, [self])
        return result


def _is_in_backend() -> bool:
    """Another package's backend may well be built on PyTorch's SDPA."""
    if torch.compiler.is_compiling():
        return False
    return any(frame.f_code is passes.forward.__code__ for frame in callers())


def _begin() -> None:
    torch._C._push_on_torch_function_stack(_Interceptor())


def _end(modes: list[Any]) -> bool:
    """Whether a call was intercepted, which then counts for the other modes too."""
    is_used = torch._C._pop_torch_function_stack().is_used
    for mode in modes:
        if is_used and isinstance(mode, _Interceptor):
            mode.is_used = True
    return is_used


class _Block(ContextDecorator):
    """Holds no state of its own, so it can be entered again, and by several threads."""

    def _recreate_cm(self) -> "_Block":
        return _Block()  # Dynamo enters only a block that it saw being made

    @_traced_only_inline
    def __enter__(self) -> None:
        _begin()

    @_traced_only_inline
    def __exit__(self, error_type: object, *_error: object) -> None:
        if not _end(_get_current_function_mode_stack()) and error_type is None:
            warn(
                "intercept_sdpa() saw no call of scaled_dot_product_attention on this thread. "
                "nn.MultiheadAttention makes one only with need_weights=False",
                stacklevel=2,
            )


def intercept_sdpa() -> _Block:
    """Send this thread's calls of PyTorch's SDPA to ours, within a `with` block.

    That includes the calls in `torch.nn`'s attention modules, and the recompute of a checkpoint
    that began in the block, wherever the backward pass runs. A block that sees no call warns. It
    also works as a decorator.
    """
    return _Block()
