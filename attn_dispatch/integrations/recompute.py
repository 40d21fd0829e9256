"""Finding the checkpoints that a call runs in, and putting their recomputes inside a context.

Only the objects of one forward pass are changed, never a class or a module of PyTorch's.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C import _autograd
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

Context = Callable[[], AbstractContextManager[object]]

_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
_BACKWARD_METHODS = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]


class _Within(NamedTuple):
    context: Context
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        with self.context():
            return self.function(*arguments)


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def open_checkpoints() -> list[object]:
    """Any autograd function counts as a reentrant one: many libraries have their own."""
    if torch.is_inference_mode_enabled():
        return []
    # Forward-mode gradients are off within an autograd function, which is cheaper to ask.
    functions = [] if torch._C._is_fwd_grad_enabled() else _open_functions()
    return [*functions, *_open_frames()]


def recompute_within(context: Context, opened: Any) -> None:
    """For one of `open_checkpoints()`. A repeat changes nothing."""
    if isinstance(opened, BackwardCFunction):
        for name in _BACKWARD_METHODS:
            if name not in vars(opened):
                setattr(opened, name, _Within(context, _weakly(getattr(opened, name))))
    elif isinstance(opened, checkpoint._CheckpointFrame):
        if not isinstance(opened.recompute_fn, _Within):
            opened.recompute_fn = _Within(context, opened.recompute_fn)
    else:
        raise RuntimeError(
            f"intercept_sdpa() cannot reach the backward pass of {opened.__qualname__}, which may "
            "recompute attention; enter the block inside the function that is recomputed"
        )


def _weakly(method: Any) -> Callable[..., Any]:
    """A node that held its own method would keep its activations until a collection."""
    function, node = method.__func__, weakref.ref(method.__self__)
    return lambda *grads: function(node(), *grads)


def _open_functions() -> list[object]:
    """The node of each, or its class if its forward pass is not given the node."""
    found = []
    for frame in callers():
        if frame.f_back is not None and frame.f_back.f_code is _APPLY:
            names, rest, _, values = inspect.getargvalues(frame)
            given = [*map(values.get, names), *(values[rest] if rest else ())]
            has_node = given and isinstance(given[0], BackwardCFunction)
            found.append(given[0] if has_node else frame.f_back.f_locals["cls"])
    return found


def _open_frames() -> list[object]:
    """Those of checkpoints that are not reentrant. Each has hooks for saved tensors in place."""
    stack = []
    while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()  # only the top one can be read
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    packs = [pack for pack, _ in stack if getattr(pack, "__module__", "") == checkpoint.__name__]
    held = [cell.cell_contents for pack in packs for cell in pack.__closure__ or ()]
    return [value for value in held if isinstance(value, checkpoint._CheckpointFrame)]
