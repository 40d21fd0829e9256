"""Recording what a pass allocates and launches, so that later calls of its signature only do that.

The Python around a kernel often takes longer than the kernel. A recording sees every op of
PyTorch's, and any other kernel through `as_step` or `note_launch`. A run is never replayed if it
reads a tensor's values on the host, or uses a tensor that it was not given and did not make.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor

from attn_dispatch.core import log
from attn_dispatch.core.plan_cache import find, keep
from attn_dispatch.core.replay import Buffer, Layout, Step, View, replay_of
from attn_dispatch.core.signature import State, signature_of
from attn_dispatch.core.torch_compat.modes import set_aside, watching

R = TypeVar("R")
Inputs = Sequence[Any]
"""Tensors, of which any but the first may be None."""

_ZEROS = {"aten::zeros", "aten::zeros_like", "aten::new_zeros"}
_ALLOCATIONS = {
    *("aten::empty.memory_format", "aten::empty_strided", "aten::empty_like"),
    *("aten::new_empty", "aten::new_empty_strided", *_ZEROS),
}


class Recording:
    """A function of some tensors, which is recorded when it first runs and replayed from then on.

    It returns tensors or None, perhaps in tuples. Its inputs must have one signature in all runs,
    the first of them must be on the current device, and autograd must not be following them.
    A replay enters none of its context managers.
    """

    __slots__ = ("_function", "_replay")

    def __init__(self, function: Callable[[Inputs], Any]) -> None:
        self._function = function
        self._replay: Callable[[Inputs], Any] = self._record

    def run(self, inputs: Inputs) -> Any:
        # A recording around this one needs to see the steps.
        return (self._replay if _thread.recorder is None else self._function)(inputs)

    def _record(self, inputs: Inputs) -> Any:
        recorder = _thread.recorder = _Recorder(inputs)
        try:
            with watching(recorder):
                recorder.check_that_it_sees(inputs)
                result = self._function(inputs)
        finally:
            _thread.recorder = None
        if not recorder.is_incomplete:
            self._replay = recorder.replay_of(result) or self._function
        return result


def no_state(_first: Tensor) -> State:
    return {}


def run_or_replay(
    kind: Hashable,
    inputs: Inputs,
    run: Callable[..., R],
    state_of: Callable[[Tensor], State] = no_state,
) -> R:
    """Return `run(*inputs)`, from a recording that is kept in the cache of plans.

    `kind` and the state hold all else that `run` goes by, and `run` must hold on to no tensor.
    """
    if _thread.recorder is not None:
        return run(*inputs)
    if (recording := find(kind, inputs, state_of)) is None:
        if signature_of(inputs) is None:
            return run(*inputs)
        recording = keep(kind, inputs, state_of(inputs[0]), Recording(lambda given: run(*given)))
    return recording.run(inputs)


def as_step(function: Callable[..., R], *arguments: Any, **named: Any) -> R:
    """Call a function, and have a replay call it again instead of repeating what it does inside."""
    if (recorder := _thread.recorder) is None:
        return function(*arguments, **named)
    result = unrecorded(partial(function, *arguments, **named))
    recorder.add(function, arguments, named, result)
    return result


def unrecorded(function: Callable[[], R]) -> R:
    """Call a function out of any recording's sight."""
    if (recorder := _thread.recorder) is None:
        return function()
    _thread.recorder = None
    try:
        with set_aside(recorder):
            return function()
    finally:
        _thread.recorder = recorder


def is_recording() -> bool:
    return _thread.recorder is not None


def is_made_in_run(tensor: Tensor) -> bool:
    """Tell whether a step of the run that is being recorded has made this tensor or its base."""
    return (recorder := _thread.recorder) is not None and recorder.has_made(tensor)


def never_replayed(function: Callable[[Inputs], R], inputs: Inputs) -> R:
    """Call a function that must run as Python each time, and so must any recording around it."""
    if (recorder := _thread.recorder) is None:
        return function(inputs)
    recorder.obstacle = recorder.obstacle or "its backend does not allow that for this call"
    return unrecorded(partial(function, inputs))


def note_launch(function: Callable[..., object], arguments: Sequence[Any]) -> None:
    """Have a replay call `function`, with an address in the place of each tensor."""
    if (recorder := _thread.recorder) is not None:
        recorder.steps.append(Step(function, recorder.as_views(arguments), takes_addresses=True))


def record_again() -> None:
    """Say that this run launched a kernel unseen, so that the next run is recorded instead."""
    if (recorder := _thread.recorder) is not None:
        recorder.is_incomplete = True


class _Recorder:
    """A dispatch mode that notes the steps of one run, and keeps none of its tensors alive."""

    def __init__(self, inputs: Inputs) -> None:
        self.steps: list[Step] = []
        self.is_incomplete = False
        self.obstacle: str | None = None
        self._views: dict[int, tuple[ref[Tensor], View]] = {}
        self._device = inputs[0].device
        self._inputs = [None if x is None else self._new_buffer(x) for x in inputs]

    def check_that_it_sees(self, inputs: Inputs) -> None:
        """PyTorch can be in a state in which it asks no dispatch mode."""
        self.is_incomplete = self._find(inputs[0].detach()) is None

    def has_made(self, tensor: Tensor) -> bool:
        return (view := self._find(tensor)) is not None and view.buffer not in self._inputs

    def __torch_dispatch__(
        self, op: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if op.name() in _ALLOCATIONS and result.device == self._device:
            self._new_buffer(result).is_allocated = True
            if op.name() in _ZEROS:
                self.add(Tensor.zero_, (result,), {}, None)  # It costs the host a third of the op.
        elif source is not None and op.is_view and _is_new_view(result, source):
            if (view := self._find(source)) is not None:
                offset = view.offset + result.storage_offset() - source.storage_offset()
                self._note(result, view.buffer, int(offset))
        else:
            if _is_unpredictable(op, args, result):
                self.obstacle = self.obstacle or f"its signature does not say what {op} gives"
            self.add(op, args, kwargs or {}, result)
        return result

    def add(self, function: Any, arguments: Sequence[Any], named: Any, result: Any) -> None:
        if _holds_tensors(values := tuple(named.values())):
            function, arguments = partial(_call_by_name, function, *named), (arguments, *values)
        elif named:
            function = partial(function, **named)
        given = {id(x) for _, x in _tensors_in(arguments)}
        views = self.as_views(arguments)
        made = [(at, self._new_buffer(x)) for at, x in _tensors_in(result) if id(x) not in given]
        self.steps.append(Step(function, views, takes_addresses=False, results=made))

    def replay_of(self, result: Any) -> Callable[[Inputs], Any] | None:
        views = self.as_views(result)
        if self.obstacle is None:
            return replay_of(self._inputs, self.steps, views, self._device)
        if log.shows(logging.DEBUG):
            log.write(f"a pass is not replayed: {self.obstacle}", logging.DEBUG)
        return None

    def as_views(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if (view := self._find(value)) is None:
                foreign = f"it uses a tensor of shape {list(value.shape)} from elsewhere"
                self.obstacle = self.obstacle or foreign
            return view
        if not isinstance(value, (tuple, list)) or not _holds_tensors(value):
            return value
        return getattr(value, "_make", tuple)(map(self.as_views, value))

    def _new_buffer(self, tensor: Tensor) -> Buffer:
        self._note(tensor, buffer := Buffer(_layout_of(tensor)), 0)
        return buffer

    def _note(self, tensor: Tensor, buffer: Buffer, offset: int) -> None:
        self._views[id(tensor)] = ref(tensor), View(buffer, offset, _layout_of(tensor))

    def _find(self, tensor: Tensor) -> View | None:
        known, view = self._views.get(id(tensor), (None, None))
        return view if known is not None and known() is tensor else None


class _Thread(threading.local):
    recorder: _Recorder | None = None


_thread = _Thread()


def _layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _is_unpredictable(op: Any, args: Sequence[Any], result: Any) -> bool:
    """Tell whether an op reads values, sizes its result by them, or reshapes in place."""
    if isinstance(result, (bool, int, float)) or torch.Tag.inplace_view in op.tags:
        return True
    if op.name() == "aten::index.Tensor":
        return any(x is not None and x.element_size() == 1 for x in args[1])  # a mask
    is_on_host = isinstance(result, Tensor) and result.is_cpu
    is_copied = is_on_host and any(not x.is_cpu for _, x in _tensors_in(args))
    return is_copied or torch.Tag.dynamic_output_shape in op.tags


def _is_new_view(result: Any, source: Tensor) -> bool:
    is_like = isinstance(result, Tensor) and result is not source and result.dtype == source.dtype
    return is_like and result.untyped_storage() is source.untyped_storage()


def _tensors_in(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, (tuple, list)):
        for index, part in enumerate(value):
            if isinstance(part, (Tensor, tuple, list)):
                yield from _tensors_in(part, (*path, index))


def _holds_tensors(value: Any) -> bool:
    return next(_tensors_in(value), None) is not None


def _call_by_name(function: Callable[..., R], *rest: Any) -> R:
    """Call it with `*names, arguments, *values`."""
    count = len(rest) // 2
    return function(*rest[count], **dict(zip(rest[:count], rest[count + 1 :], strict=True)))
