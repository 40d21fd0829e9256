"""Running a user's function on symbols, which write down what it does as a transcript.

This takes microseconds, and happens on every call. So whatever the function reads, from a closure,
a global or an object, is seen afresh.
"""

import json
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from attn_dispatch.core.mods import transcript
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time, specialized

INDICES = ("b", "h", "q_idx", "kv_idx")
INPUTS = {"score_mod": ("score", *INDICES), "mask_mod": INDICES}

_ARITHMETIC = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OPERATORS = (
    *(form + name for name in _ARITHMETIC for form in ("", "r", "i")),
    *(*_COMPARISONS, "neg", "pos", "abs", "invert"),
)
_TAKE_VARIABLES = frozenset(
    {
        "add",
        "radd",
        "sub",
        "rsub",
        "mul",
        "rmul",
        "div",
        "rdiv",
        "truediv",
        "rtruediv",
        *_COMPARISONS,
    }
    | {"where", "masked_fill", "clamp", "clip", "clamp_min", "clamp_max"}
)
"""A number that these take becomes an argument of the kernel, so another compiles nothing.

Any other, such as an integer divisor or an exponent, is worth far more to a compiler as a constant.
"""
_VARIABLE_KEYWORDS = ("other", "min", "max")
_INT32 = 2**31


class Captured:
    """The tensors and numbers that a call's functions read, in the order of their first use."""

    def __init__(
        self,
        device: torch.device,
        score_dtype: torch.dtype,
        tensors: Sequence[Tensor] = (),
        integers: Sequence[int] = (),
        reals: Sequence[float] = (),
    ) -> None:
        self.device, self.score_dtype = device, score_dtype
        self.tensors, self.integers, self.reals = list(tensors), list(integers), list(reals)


class Transcriber:
    """It writes the transcript of one function."""

    def __init__(
        self, kind: str, captured: Captured, earlier: str | None, fault: Sequence[Any] = (None, "")
    ) -> None:
        """A mask may go on from the transcript of an `earlier` one, and then hides what that does.

        `fault` is the number of a line that cannot be compiled, and the reason.
        """
        self.kind, self.captured, self._fault = kind, captured, fault
        self._lines = [] if earlier is None else [*earlier.split(transcript.SEPARATOR)]
        self._earlier = Symbol(self, len(self._lines) - 1) if self._lines else None
        self._has_fp64 = False
        self._seen: list[tuple[Tensor, int]] = []
        self.is_differentiated = kind == "score_mod" and torch.is_grad_enabled()

    def inputs(self) -> list["Symbol"]:
        """Begin the transcript, and return the function's arguments."""
        dtypes = {"score": _dtype_name(self.captured.score_dtype)}
        names = INPUTS[self.kind]
        return [Symbol(self, self._write(f"input {x} {dtypes.get(x, 'int32')}")) for x in names]

    def finish(self, result: Any) -> str:
        if result is None:
            raise TypeError(f"{self.kind} returned None; expected a value")
        line = self._write(f"return {self.operand(result, False)}")
        if self._earlier is not None:
            both = self.call("torch.logical_and", [self._earlier, Symbol(self, line)], {})
            self._write(f"return {both.line}")
        return transcript.SEPARATOR.join(self._lines)

    def dtype_of(self, line: int) -> torch.dtype | None:
        return _last_dtype(
            transcript.SEPARATOR.join(self._lines[: line + 1]), self.captured.score_dtype
        )

    def call(self, name: str, arguments: Sequence[Any], named: dict[str, Any]) -> "Symbol":
        if (plain := _out_of_place(name)) != name:
            if not isinstance(arguments[0], Symbol):
                self.refuse(name, "it would change a tensor that the function did not compute")
            return self._update(arguments[0], self.call(plain, arguments, named))
        method = name.split(".")[-1].strip("_")
        if method in ("to", "type_as"):  # Every value is on the call's device already.
            kept = _dtypes_among([*arguments[1:], *named.values()])
            arguments, named = [arguments[0], *kept], {}
            name = "torch.Tensor.to" if kept else "torch.clone"
        is_variable = method in _TAKE_VARIABLES and "rounding_mode" not in named
        words = [str(self.operand(x, is_variable)) for x in arguments]
        for keyword, x in named.items():
            if keyword != "device":
                number = self.operand(x, is_variable and keyword in _VARIABLE_KEYWORDS)
                words.append(f"{keyword}={number}")
        return self._computed([name, *words])

    def index(self, tensor: Tensor, indices: list[Any]) -> "Symbol | Slice":
        for index in indices:
            if not isinstance(index, (Symbol, Tensor, int, torch.SymInt)) or type(index) is bool:
                self.refuse(
                    f"an index of type {type(index).__name__}", "index every axis by a value"
                )
        if len(indices) > tensor.dim():
            self.refuse(f"{len(indices)} indices", f"the tensor has {tensor.dim()} axes")
        if len(indices) < tensor.dim():
            return Slice(self, tensor, indices)
        words = [str(self.operand(x, True)) for x in indices]
        number = str(self._number_of(tensor))
        return self._computed(["read", number, _dtype_name(tensor.dtype), *words])

    def operand(self, value: Any, is_variable: bool) -> int:
        """Return the line that stands for a value, after writing one if it has none."""
        if isinstance(value, Symbol):
            if value.transcriber is not self:
                self.refuse("a value from another call", "keep none of its arguments")
            return value.line
        if isinstance(value, Tensor):
            return self._whole_tensor(value, is_variable)
        if isinstance(value, torch.dtype):
            return self._write(f"dtype {_dtype_name(value)}")
        if value is None or isinstance(value, (bool, str)):
            return self._write(f"constant {_as_json(value)}")
        if isinstance(value, (int, torch.SymInt, Integral)):
            return self._number(
                value if isinstance(value, torch.SymInt) else int(value), is_variable
            )
        if isinstance(value, (float, torch.SymFloat, Real)):
            value = specialized(float(value))
            # A kernel takes its floats in fp32, so one that may meet fp64 is compiled in.
            return self._number(value, is_variable and _is_key(value) and not self._has_fp64)
        if isinstance(value, (tuple, list)) and len(value) == 0:  # the size in `new_ones(())`
            return self._write("constant []")
        if isinstance(value, Slice):
            self.refuse("a slice of a tensor", "index every axis by a value")
        self.refuse(f"a {type(value).__name__}", "each value must be a single number")

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise NotImplementedError(f"{self.kind} cannot use {what}: {remedy}{users_line()}")

    def _computed(self, words: list[str]) -> "Symbol":
        line = self._write(" ".join(words))
        if self.is_differentiated and not torch.is_grad_enabled():
            line = self._write(f"torch.Tensor.detach {line}")
        return Symbol(self, line)

    def _update(self, target: "Symbol", result: "Symbol") -> "Symbol":
        """An operation in place keeps the dtype of its target."""
        old, new = target.dtype, result.dtype
        if old is not None and new is not None and old != new:
            if not _can_cast(new, old):
                self.refuse(f"a {new} to update a {old} in place", "assign it to a new name")
            result = self.call("torch.Tensor.to", [result, old], {})
        target.line = result.line
        return target

    def _whole_tensor(self, tensor: Tensor, is_variable: bool) -> int:
        if tensor.numel() != 1:
            self.refuse("a tensor of several elements", "index every axis by a value")
        if tensor.device != self.captured.device and tensor.device.type == "cpu":
            if not (tensor.requires_grad or torch.compiler.is_compiling()):
                return self.operand(tensor.item(), is_variable)  # A copy would wait for the GPU.
            tensor = tensor.to(self.captured.device)
        return self.operand(self.index(tensor, [0] * tensor.dim()), False)

    def _number(self, value: Any, is_variable: bool) -> int:
        if not is_variable:
            return self._write(f"constant {_as_json(specialized(value))}")
        numbers: list[Any] = self.captured.integers
        if isinstance(value, float):
            kind, numbers = "real", self.captured.reals
        else:
            kind = "integer" if -_INT32 <= value < _INT32 else "long"
        numbers.append(value)
        return self._write(f"{kind} {len(numbers) - 1}")

    def _number_of(self, tensor: Tensor) -> int:
        for seen, number in self._seen:
            if seen is tensor:
                return number
        tensors = self.captured.tensors
        self._seen.append((tensor, len(tensors)))
        is_frozen = tensor.requires_grad and self.kind == "mask_mod"
        tensors.append(tensor.detach() if is_frozen else tensor)
        return len(tensors) - 1

    def _write(self, line: str) -> int:
        if len(self._lines) == self._fault[0]:
            word = line.split()[0]
            self.refuse(
                {"return": "its result", "read": "this index"}.get(word, word), self._fault[1]
            )
        self._has_fp64 |= ("float64" in line and len(self._lines) > 0) or ".double" in line
        self._lines.append(line)
        return len(self._lines) - 1


class Symbol:
    """It stands for a tensor of one element, and takes the same operators and methods."""

    shape, ndim = torch.Size(), 0

    def __init__(self, transcriber: Transcriber, line: int) -> None:
        self.transcriber, self.line = transcriber, line

    @property
    def device(self) -> torch.device:
        return self.transcriber.captured.device

    @property
    def dtype(self) -> torch.dtype | None:
        return self.transcriber.dtype_of(self.line)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Sequence[Any] = (), named: Any = None
    ) -> Any:
        name, named = _name_of(function), named or {}
        if name == "torch.Tensor.__getitem__":
            indices = _as_list(arguments[1])
            if isinstance(arguments[0], Slice):
                return arguments[0][arguments[1]]
            if isinstance(arguments[0], Tensor):
                return _transcriber_in(indices).index(arguments[0], indices)
        return _transcriber_in([*arguments, *named.values()]).call(name, arguments, named)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if not callable(getattr(Tensor, name)):
            self.transcriber.refuse(f"the attribute {name}", "a value has a dtype and a device")
        return lambda *rest, **named: self.transcriber.call(
            f"torch.Tensor.{name}", (self, *rest), named
        )

    def __bool__(self) -> bool:
        remedy = "write &, |, ~ and torch.where for and, or, not, if, min and max"
        self.transcriber.refuse("a value as a Python bool", remedy)

    def __float__(self) -> float:
        self.transcriber.refuse("a value as a Python number", "call PyTorch's function on it")


def _operator(name: str) -> Callable[..., Symbol]:
    return lambda self, *other: self.transcriber.call(f"torch.Tensor.{name}", (self, *other), {})


for _name in _OPERATORS:
    setattr(Symbol, f"__{_name}__", _operator(f"__{_name}__"))


class Slice:
    """A tensor with some of its indices, as in `table[h][q_idx]` after the first."""

    def __init__(self, transcriber: Transcriber, tensor: Tensor, indices: list[Any]) -> None:
        self.transcriber, self._tensor, self._indices = transcriber, tensor, indices
        self.dtype = tensor.dtype

    def __getitem__(self, more: Any) -> "Symbol | Slice":
        return self.transcriber.index(self._tensor, [*self._indices, *_as_list(more)])


def _as_list(index: Any) -> list[Any]:
    return list(index) if isinstance(index, tuple) else [index]


def _transcriber_in(values: Sequence[Any]) -> Transcriber:
    flat = [x for value in values for x in (value if isinstance(value, (tuple, list)) else [value])]
    return [x for x in flat if isinstance(x, (Symbol, Slice))][0].transcriber  # noqa: RUF015  # for Dynamo


def _dtypes_among(values: list[Any]) -> list[Any]:
    """A symbol stands for its own dtype, which is found when the function is traced."""
    kept = [x for x in values if isinstance(x, (torch.dtype, Symbol, Tensor, Slice))]
    return [x.dtype if isinstance(x, (Tensor, Slice)) else x for x in kept]


@at_trace_time
def _can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return torch.can_cast(source, target)


@at_trace_time
def _is_key(real: float) -> bool:
    """A call's numbers are part of its plan's key, in which -0.0 would pass for 0.0."""
    return repr(real) not in ("-0.0", "nan")


@at_trace_time
def _out_of_place(name: str) -> str:
    owner, _, method = name.rpartition(".")
    if method.startswith("__"):
        return (
            f"{owner}.__{method[3:]}" if method[2] == "i" and method[3:-2] in _ARITHMETIC else name
        )
    return name.removesuffix("_")


@at_trace_time
def _name_of(function: Any) -> str:
    return function if isinstance(function, str) else transcript.name_of(function)


@at_trace_time
def _last_dtype(text: str, score_dtype: torch.dtype) -> torch.dtype | None:
    return _dtype_found_by_running(text, score_dtype)


@lru_cache(maxsize=256)
def _dtype_found_by_running(text: str, score_dtype: torch.dtype) -> torch.dtype | None:
    """Return None for a line that fails. It gets its error when the whole function is traced."""
    lines = transcript.lines_of(text)
    with private.without_dispatch_modes(), suppress(Exception):
        given = (line.example(score_dtype, "meta") for line in lines if line.is_given)
        return transcript.run(lines, given)[-1].dtype
    return None


@at_trace_time
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@at_trace_time
def _as_json(value: Any) -> str:
    return json.dumps(value)


@at_trace_time
def users_line(error: Exception | None = None) -> str:
    """Name the innermost line that is neither in PyTorch nor here. Dynamo gives its own."""
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return ""
    skipped = str(Path(torch.__file__).parent), str(Path(__file__).parent)
    deeper = [] if error is None else traceback.extract_tb(error.__traceback__)
    frames = [*traceback.extract_stack(), *deeper]
    frame = next(x for x in frames[::-1] if not x.filename.startswith(skipped))
    return f"\n  at {frame.filename}, line {frame.lineno}: {frame.line}"
