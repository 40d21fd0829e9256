"""Running the steps of a recorded pass again, on other tensors and without the Python behind them.

A replay is a flat list of instructions over one list of values. Each instruction picks its
arguments from that list, calls one function, and puts the result back.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from operator import add, getitem, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.torch_compat import private

STREAM = object()
"""Among a step's arguments, it stands for the raw stream that is current in each replay."""
_ALIGNMENT = 512
"""PyTorch's allocator gives addresses that are multiples of this."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(eq=False, slots=True)
class Buffer:
    """An input, a new and uninitialized tensor, or a tensor that a step returned."""

    layout: Layout
    is_allocated: bool = False


@dataclass(frozen=True, slots=True)
class View:
    """A tensor of the recorded run, which starts `offset` elements after its buffer does."""

    buffer: Buffer
    offset: int
    layout: Layout


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    """They hold a `View` for each tensor, also within tuples and lists."""
    takes_addresses: bool
    results: Sequence[tuple[tuple[int, ...], Buffer]] = ()
    """Each tensor that it returned, after the indices that lead to it in the result."""


class Replay:
    def __init__(
        self, inputs: Sequence[Buffer | None], steps: list[Step], result: Any, device: torch.device
    ) -> None:
        self._gpu = device.index if device.type == "cuda" else None
        self._allocate = private.empty_on_current_gpu if device.type == "cuda" else _empty_on_cpu
        self._values: list[Any] = [None] * (1 + len(inputs))
        self._inputs = slice(1, 1 + len(inputs))
        self._program: list[tuple[int, Callable[..., Any], Callable[..., Any]]] = []
        self._tensors = {buffer: at for at, buffer in enumerate(inputs, 1) if buffer is not None}
        self._addresses: dict[Buffer, int] = {}
        self._holders: dict[Buffer, list[int]] = {}

        for view in _views_in(result):
            if _fills_its_buffer(view):  # The caller then gets a tensor that is no view.
                view.buffer.layout = view.layout
        self._scratch, self._offsets = _pooled(steps, result)
        last_uses = {view.buffer: at for at, x in enumerate(steps) for view in _views_in(x[1])}
        last_uses |= dict.fromkeys((view.buffer for view in _views_in(result)), len(steps))
        last_uses[self._scratch] = len(steps)
        for at, step in enumerate(steps):
            self._add(step)
            if at < len(steps) - 1:  # It needs no more memory than the recorded run did.
                self._free([x for x in self._holders if last_uses.get(x, at) <= at])
        self._result = self._place(result, as_address=False)

    def __call__(self, inputs: Sequence[Tensor | None]) -> Any:
        values = self._values.copy()
        values[self._inputs] = inputs
        if self._gpu is not None:
            values[0] = private.raw_stream(self._gpu)
        for target, function, pick in self._program:
            values[target] = function(*pick(values))
        return values[self._result]

    def _add(self, step: Step) -> None:
        sources = [self._place(x, step.takes_addresses) for x in step.arguments]
        whole = self._emit(step.function, *sources)
        for path, buffer in step.results:
            at = whole
            for index in path:
                at = self._hold(buffer, self._emit(getitem, at, self._constant(index)))
            self._tensors[buffer] = self._hold(buffer, at)
        # A tuple of results, or the result of an op in place, would keep its tensors alive.
        if not step.takes_addresses and whole not in self._tensors.values():
            self._program.append((whole, _nothing, _picker(())))

    def _place(self, value: Any, as_address: bool) -> int:
        """Return where a replay finds the value, after adding the instructions that make it."""
        if isinstance(value, View):
            return self._address(value) if as_address else self._tensor(value)
        if value is STREAM:
            return 0
        if not isinstance(value, (tuple, list)) or not (views := list(_views_in(value))):
            return self._constant(value)
        parts = [self._place(part, as_address) for part in value]
        is_named = hasattr(value, "_fields") and not as_address
        at = self._emit(type(value) if is_named else _pack, *parts)
        for view in () if as_address else views:
            self._hold(view.buffer, at)
        return at

    def _tensor(self, view: View) -> int:
        whole = self._whole(view.buffer)
        if not view.offset and view.layout == view.buffer.layout:
            return whole
        where = [*map(self._constant, view.layout[:2])]
        if view.offset:
            start = self._emit(Tensor.storage_offset, whole)
            where.append(self._emit(add, start, self._constant(view.offset)))
        return self._hold(view.buffer, self._emit(Tensor.as_strided, whole, *where))

    def _address(self, view: View) -> int:
        buffer, offset = view.buffer, view.offset * view.layout.dtype.itemsize
        if buffer in self._offsets:
            buffer, offset = self._scratch, offset + self._offsets[buffer]
        if buffer not in self._addresses:
            self._addresses[buffer] = self._emit(Tensor.data_ptr, self._whole(buffer))
        start = self._addresses[buffer]
        return self._emit(add, start, self._constant(offset)) if offset else start

    def _whole(self, buffer: Buffer) -> int:
        if buffer not in self._tensors:
            at = self._emit(partial(self._allocate, *buffer.layout))
            self._tensors[buffer] = self._hold(buffer, at)
        return self._tensors[buffer]

    def _hold(self, buffer: Buffer, at: int) -> int:
        self._holders.setdefault(buffer, []).append(at)
        return at

    def _free(self, buffers: list[Buffer]) -> None:
        places = {at for buffer in buffers for at in self._holders.pop(buffer)}
        self._program += [(at, _nothing, _picker(())) for at in places]

    def _constant(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _emit(self, function: Callable[..., Any], *sources: int) -> int:
        self._program.append((target := self._constant(None), function, _picker(sources)))
        return target


_nothing: Any = type(None)


def _picker(places: Sequence[int]) -> Callable[..., Any]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _pack(*parts: Any) -> tuple[Any, ...]:
    return parts


def _empty_on_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, (tuple, list)):
        for part in value:
            if isinstance(part, (View, tuple, list)):
                yield from _views_in(part)


def _pooled(steps: list[Step], result: Any) -> tuple[Buffer, dict[Buffer, int]]:
    """Return one allocation for all that are only used by address, and where each lies in it."""
    as_tensors = (result, *(step.arguments for step in steps if not step.takes_addresses))
    apart, offsets, end = {view.buffer for view in _views_in(as_tensors)}, {}, 0
    for view in _views_in([step.arguments for step in steps if step.takes_addresses]):
        if (buffer := view.buffer).is_allocated and buffer not in apart and buffer not in offsets:
            offsets[buffer] = end
            size = _span(buffer.layout) * buffer.layout.dtype.itemsize
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return Buffer(Layout((end,), (1,), torch.uint8), is_allocated=True), offsets


def _fills_its_buffer(view: View) -> bool:
    whole = view.buffer.layout
    is_as_large = prod(view.layout.shape) == prod(whole.shape) == _span(whole) == _span(view.layout)
    return view.buffer.is_allocated and not view.offset and is_as_large


def _span(layout: Layout) -> int:
    """Return the number of elements from a tensor's first in memory to its last."""
    shape, strides, _ = layout
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
