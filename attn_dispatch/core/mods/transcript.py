"""A *transcript* lists what a function did, and can be run again on tensors.

It has a line for each value, and refers to a value by the number of its line. Exported programs
store it, so its form must not change:

    input score float32  An argument of the function, and its dtype.
    integer 0            One of the call's integers. `long` is one beyond 32 bits, `real` a float.
    constant 2           A value that is part of the program, in JSON.
    dtype float32        A dtype.
    read 0 int64 2 3     An element of one of the call's tensors, with its dtype and its indices.
    torch.clamp 5 min=6  A function of PyTorch's, with its arguments.
    return 7             The result. A mask that narrows another follows that one's last line.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

SEPARATOR = ";"
"""It stands between lines, as `torch.export` cannot guard a string that has a newline."""


class Line(NamedTuple):
    word: str
    rest: tuple[str, ...]

    @property
    def is_given(self) -> bool:
        """Whether its value comes from outside: an argument, a number, or a tensor's element."""
        return self.word in ("input", "integer", "long", "real", "read")

    def example(self, float_dtype: torch.dtype, device: str) -> Tensor:
        """Return a tensor with the type of a given value. No float is narrower than this dtype.

        PyTorch promotes a tensor without axes like a Python number, so only numbers have none.
        """
        if self.word in ("integer", "real"):
            dtype = torch.int64 if self.word == "integer" else float_dtype
            return torch.ones((), dtype=dtype, device=device)
        dtype = torch.int64 if self.word == "long" else dtype_named(self.rest[1])
        dtype = torch.promote_types(dtype, float_dtype) if dtype.is_floating_point else dtype
        return torch.ones(1, dtype=dtype, device=device)


def lines_of(transcript: str) -> list[Line]:
    return [Line(word, tuple(rest)) for word, *rest in map(str.split, transcript.split(SEPARATOR))]


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name), torch.dtype):
        raise ValueError(f"{name} is no dtype")
    return dtype


def run(lines: Sequence[Line], given: Iterator[Tensor]) -> list[Any]:
    """Return the value of each line, from those of the lines that are given."""
    values: list[Any] = []
    for line in lines:
        word, rest = line
        if line.is_given:
            values.append(next(given))
        elif word == "constant":
            values.append(json.loads(" ".join(rest)))
        elif word == "dtype":
            values.append(dtype_named(rest[0]))
        elif word == "return":
            result = values[int(rest[0])]
            values.append(result if isinstance(result, Tensor) else torch.full((1,), result))
        else:
            pairs = [x.rpartition("=") for x in rest]
            named = {keyword: values[int(at)] for keyword, _, at in pairs if keyword}
            arguments = [values[int(at)] for keyword, _, at in pairs if not keyword]
            result = _function_named(word)(*arguments, **named)
            if _has_the_narrow_default_dtype(result, arguments):
                widened = [x.float() if isinstance(x, Tensor) else x for x in arguments]
                result = _function_named(word)(*widened, **named)
            values.append(result.detach() if word.endswith(_WITHOUT_DERIVATIVE) else result)
    return values


def _has_the_narrow_default_dtype(result: Any, arguments: list[Any]) -> bool:
    """Integers would give PyTorch's default dtype, but a program must not depend on a setting."""
    default = torch.get_default_dtype()
    from_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in arguments)
    return default.itemsize == 2 and getattr(result, "dtype", None) == default and not from_floats


@cache
def name_of(function: Any) -> str:
    return torch.overrides.resolve_name(function) or str(function.__name__)


def _function_named(name: str) -> Callable[..., Any]:
    """A transcript may come from a file, so it reaches only the functions that work on tensors."""
    method = name.removeprefix("torch.Tensor.")
    if method in _METHODS_BEYOND_THE_LIST:
        return getattr(Tensor, method)
    if name not in _functions():
        raise NotImplementedError("it is no function of tensors")
    return _functions()[name]


_WITHOUT_DERIVATIVE = ("floordiv__", "floor_divide")
"""Their derivative is 0, but autograd would raise."""
_METHODS_BEYOND_THE_LIST = ("new_ones", "new_zeros", "new_full", "__pos__")


@cache
def _functions() -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    unlisted = [torch.nn.functional.hardswish, torch.nn.functional.hardsigmoid]
    for functions in (*torch.overrides.get_overridable_functions().values(), unlisted):
        found |= {name_of(function): function for function in functions}
    # An operator may be a method under another name, and each function has just one above.
    listed = set(found.values())
    methods = {name: getattr(Tensor, name) for name in dir(Tensor) if name.startswith("__")}
    return found | {f"torch.Tensor.{name}": x for name, x in methods.items() if x in [*listed]}
