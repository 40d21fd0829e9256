"""Triton's interpreter, set up so that a CPU records and replays launches as a GPU does."""

import ctypes
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace

import torch


def install():
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    from tests.support import hopper_emulator

    hopper_emulator.install()
    # The checks do nothing outside debug mode, but take half of the interpreter's time.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    binary_op = interpreter_builder.binary_op

    def typed_binary_op(left, right, op):
        """A comparison would keep its operands' dtype, and a scalar one be broadcast in that."""
        result = binary_op(left, right, op)
        return replace(result, dtype=tl.int1) if result.data.dtype == bool else result

    interpreter_builder.binary_op = typed_binary_op
    with_grid = InterpretedFunction.__getitem__

    def launcher(kernel, grid):
        def run(*arguments, **named):
            with_grid(kernel, grid)(*arguments, **named)
            rest = [named.get(name) for name in kernel.arg_names[len(arguments) :]]
            types = _types_of((*arguments, *rest))
            return _Compiled(kernel.fn.__name__, _Launcher(types, partial(with_grid, kernel)))

        return run

    InterpretedFunction.__getitem__ = launcher


class _Launcher:
    """Like a compiled kernel's, it knows the arguments' types, and is called with addresses."""

    def __init__(self, types, with_grid):
        self.launch = lambda grid, values: with_grid(grid)(*_typed(values, types))

    def __call__(self, x, y, z, _stream, _function, _packed, _metadata, _enter, _exit, *values):
        self.launch((x, y, z), values)


@dataclass(frozen=True)
class _Compiled:
    name: str
    run: _Launcher = field(compare=False)
    function = packed_metadata = None
    metadata = SimpleNamespace(
        global_scratch_size=0, profile_scratch_size=0, instrumentation_mode="", tensordesc_meta=None
    )


def _types_of(value):
    if isinstance(value, tuple):
        return _like(value, map(_types_of, value))
    return SimpleNamespace(pointee=value.dtype) if torch.is_tensor(value) else None


def _typed(value, types):
    if isinstance(types, tuple):
        return _like(types, (_typed(*pair) for pair in zip(value, types, strict=True)))
    if types is None:
        return value
    if not value:  # an empty tensor has no address
        return torch.empty(0, dtype=types.pointee)
    first = (ctypes.c_byte * types.pointee.itemsize).from_address(value)
    return torch.frombuffer(first, dtype=types.pointee)


def _like(named_or_not, parts):
    return getattr(type(named_or_not), "_make", tuple)(parts)
