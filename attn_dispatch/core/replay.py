"""Running the steps of a recorded pass again, on other tensors and without the Python behind them.

A replay is a function of straight-line code, which is written here from the steps:

    def replay(values, c0, c1, c2, c3, c4, c5, c6):
        [t0, t1] = values
        stream = c0(c1)
        t2 = c2(c3, c4, c5)
        t3 = t1.data_ptr()
        t4 = t2.data_ptr()
        c6(stream, t3, t4)
        result = t2
        del t0, t1, t2
        return result
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.codegen import Source
from attn_dispatch.core.layout import span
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


class Derived(NamedTuple):
    """Among a launch's arguments, it stands for a function of a tensor's address."""

    function: Callable[[int], Any]
    tensor: Any


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]
    """They hold a `View` for each tensor, also within tuples and lists."""
    takes_addresses: bool
    results: Sequence[tuple[tuple[int, ...], Buffer]] = ()
    """Each tensor that it returned, after the indices that lead to it in the result."""


def replay_of(
    inputs: Sequence[Buffer | None], steps: list[Step], result: Any, device: torch.device
) -> Callable[[Sequence[Tensor | None]], Any]:
    """Return a function that takes new inputs, runs the steps on them, and returns the result."""
    for view in _views_in(result):
        if _fills_its_buffer(view):  # The caller then gets a tensor that is no view.
            view.buffer.layout = view.layout
    writer = _Writer(inputs, device, *_pooled(steps, result))
    last_uses = {view.buffer: at for at, x in enumerate(steps) for view in _views_in(x.arguments)}
    last_uses |= dict.fromkeys((view.buffer for view in _views_in(result)), len(steps))
    last_uses[writer.scratch] = len(steps)
    for at, step in enumerate(steps):
        writer.call(step)
        if at < len(steps) - 1:  # It needs no more memory than the recorded run did.
            writer.free([x for x in writer.tensors if last_uses.get(x, at) <= at])
    writer.lines.append(f"result = {writer.expression(result, as_address=False)}")
    # A compiler may drop a tensor after its last mention, while its address is still in use.
    writer.free(list(writer.tensors))
    writer.lines.append("return result")
    return writer.function()


class _Writer(Source):
    """The lines of a replay so far, and the names that they have given to values."""

    def __init__(
        self,
        inputs: Sequence[Buffer | None],
        device: torch.device,
        scratch: Buffer,
        offsets: dict[Buffer, int],
    ) -> None:
        super().__init__("replay")
        self.scratch, self._offsets = scratch, offsets
        self.tensors = {x: f"t{at}" for at, x in enumerate(inputs) if x is not None}
        self._addresses: dict[Buffer, str] = {}
        self._numbers = count(len(inputs))
        names = ("_" if x is None else self.tensors[x] for x in inputs)
        self.lines.append(f"[{', '.join(names)}] = values")
        if device.type == "cuda":
            self._allocate = private.empty_on_current_gpu
            self.lines.append(f"stream = {self.applied(private.raw_stream, device.index)}")
        else:
            self._allocate = _empty_on_cpu
            self.lines.append("stream = None")

    def call(self, step: Step) -> None:
        arguments = [self.expression(x, step.takes_addresses) for x in step.arguments]
        call = f"{self.constant(step.function)}({', '.join(arguments)})"
        if not step.results:
            self.lines.append(call)
            return
        whole = self._assign(call)
        for path, buffer in step.results:
            self.tensors[buffer] = self._assign(whole + "".join(f"[{x}]" for x in path))
        self.lines.append(f"del {whole}")  # It would keep all of its tensors alive.

    def free(self, buffers: list[Buffer]) -> None:
        if buffers:
            self.lines.append(f"del {', '.join(map(self.tensors.pop, buffers))}")

    def expression(self, value: Any, as_address: bool) -> str:
        """Return the code for a value, after adding any lines that it needs."""
        if isinstance(value, View):
            return self._address(value) if as_address else self._tensor(value)
        if value is STREAM:
            return "stream"
        if isinstance(value, Derived):
            return f"{self.constant(value.function)}({self._address(value.tensor)})"
        if not isinstance(value, (tuple, list)) or next(_views_in(value), None) is None:
            return self.constant(value)
        parts = f"({', '.join([self.expression(part, as_address) for part in value])},)"
        if as_address or not hasattr(value, "_fields"):
            return parts
        return f"{self.constant(tuple.__new__)}({self.constant(type(value))}, {parts})"

    def _tensor(self, view: View) -> str:
        whole = self._whole(view.buffer)
        if not view.offset and view.layout == view.buffer.layout:
            return whole
        where = [*map(self.constant, view.layout[:2])]
        if view.offset:
            where.append(f"{whole}.storage_offset() + {self.constant(view.offset)}")
        return f"{whole}.as_strided({', '.join(where)})"

    def _address(self, view: View) -> str:
        buffer, offset = view.buffer, view.offset * view.layout.dtype.itemsize
        if buffer in self._offsets:
            buffer, offset = self.scratch, offset + self._offsets[buffer]
        if buffer not in self._addresses:
            self._addresses[buffer] = self._assign(f"{self._whole(buffer)}.data_ptr()")
        start = self._addresses[buffer]
        return f"{start} + {self.constant(offset)}" if offset else start

    def _whole(self, buffer: Buffer) -> str:
        if buffer not in self.tensors:
            self.tensors[buffer] = self._assign(self.applied(self._allocate, *buffer.layout))
        return self.tensors[buffer]

    def _assign(self, expression: str) -> str:
        name = f"t{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name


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
            size = span(*buffer.layout[:2]) * buffer.layout.dtype.itemsize
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
    return Buffer(Layout((end,), (1,), torch.uint8), is_allocated=True), offsets


def _fills_its_buffer(view: View) -> bool:
    layouts = view.layout, view.buffer.layout
    sizes = {size for shape, strides, _ in layouts for size in (prod(shape), span(shape, strides))}
    return view.buffer.is_allocated and not view.offset and len(sizes) == 1
