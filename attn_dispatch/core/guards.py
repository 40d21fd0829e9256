"""Guards, which recognize a key again in a fraction of the time that it takes to build.

Within a model the CPU's caches are cold at each call, and every line of Python counts. A guard is
written for one key. It may refuse values that have that key, but it accepts no others.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from attn_dispatch.core.codegen import Source
from attn_dispatch.core.signature import ALIGNMENT, LARGEST_STORAGE, State
from attn_dispatch.core.torch_compat import private

T = TypeVar("T")
Guard = Callable[[Sequence[Any]], bool]

_MOST_GUARDS = 8


class Recent(Generic[T]):
    """The last few things that were stored or found, each behind a guard for its key."""

    __slots__ = ("_guarded", "_missed")

    def __init__(self) -> None:
        # Other threads may be reading these, so they are replaced and never changed.
        self._guarded: tuple[tuple[Guard, T], ...] = ()
        self._missed: tuple[T, ...] = ()

    def find(self, values: Sequence[Any]) -> T | None:
        guarded = self._guarded
        for entry in guarded:
            if entry[0](values):
                if entry is not guarded[0]:
                    self._guarded = entry, *[x for x in guarded if x is not entry]
                return entry[1]
        return None

    def add(self, thing: T, values: Sequence[Any], state: State) -> None:
        """Have `find` return this for the key of these values in this state."""
        self._guarded = (guard_of(values, state), thing), *self._guarded[: _MOST_GUARDS - 1]

    def missed(self, thing: T, values: Sequence[Any], state: State) -> None:
        """Say that `find` has missed what their key led to. If that soon happens again, add it.

        So more things than have room here can take turns without a new guard for each turn.
        """
        others = [x for x in self._missed if x is not thing]
        if len(others) < len(self._missed):
            self._missed = tuple(others)
            self.add(thing, values, state)
        else:
            self._missed = thing, *others[: _MOST_GUARDS - 1]


def guard_of(values: Sequence[Any], state: State) -> Guard:
    """Return a test that as many other values have the same `key_of` as these in this state."""
    source = Source("guard")
    names = [f"v{at}" for at in range(len(values))]
    tests: list[str] = []
    tensors: dict[str, Tensor] = {}
    for name, value in zip(names, values, strict=True):
        tests += _option_tests(source, name, value, tensors)
    tests += _tensor_tests(source, tensors)
    for read, value in {**state, torch.is_grad_enabled: torch.is_grad_enabled()}.items():
        tests.append(f"{source.applied(read)} == {source.constant(value)}")
    source.lines += f"[{', '.join(names)}] = values", f"return {' and '.join(tests)}"
    return source.function()


def _option_tests(source: Source, name: str, value: Any, tensors: dict[str, Tensor]) -> list[str]:
    """Return the tests of a value, and leave the layouts of its tensors to later."""
    if value is None:
        return [f"{name} is None"]
    if isinstance(value, Tensor):
        if same := [f"{name} is {other}" for other, x in tensors.items() if x is value]:
            return same
        tensors[name] = value
    tests = [f"type({name}) is {source.constant(type(value))}"]
    if isinstance(value, Tensor):
        return [*tests, f"not {name}.is_nested"]  # PyTorch's guard would abort the process.
    if not isinstance(value, (tuple, list)):
        return [*tests, f"{name} == {source.constant(value)}"]
    tests.append(f"len({name}) == {len(value)}")
    for at, item in enumerate(value):
        tests += _option_tests(source, f"{name}[{at}]", item, tensors)
    return tests


def _tensor_tests(source: Source, tensors: dict[str, Tensor]) -> list[str]:
    # PyTorch's own guard has the device, dtype, sizes, strides, `requires_grad` and dispatch
    # keys, which tell of a lazy negation. It refuses a tensor that it is given twice.
    layouts = private.TensorGuards(
        *tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    tests = [f"{source.constant(layouts.check)}({', '.join(tensors)})"]
    addresses = [x.data_ptr() for x in tensors.values()]
    for at, (name, tensor) in enumerate(tensors.items()):
        address, first, rest = f"a{at}", addresses.index(addresses[at]), addresses[at] % ALIGNMENT
        tests.append(f"({address} := {name}.data_ptr()) % {ALIGNMENT} == {rest}")
        without_storage = f"{name}.storage_offset() * {tensor.itemsize}"
        tests.append(f"({address} >= {LARGEST_STORAGE} or {address} != {without_storage})")
        if first < at:
            tests.append(f"{address} == a{first}")
        else:
            tests += (f"{address} != a{earlier}" for earlier in range(at))
    return tests
