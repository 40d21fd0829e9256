"""Warnings, and the checks of plain Python arguments that several layers share."""

import operator
import sys
import warnings
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any, NoReturn

from torch import SymInt

from attn_dispatch.core.torch_compat.dynamo import at_trace_time

SMALLEST_FACTOR = 2.0**-64
"""Kernels multiply and divide by the scale and the softcap in fp32."""


class SlowPathWarning(UserWarning):
    """A large GPU call runs on `unfused` because no fused kernel may serve it."""


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(str, choices))}")


def refuse_second_order(setting: str, *_arguments: object) -> NoReturn:
    raise RuntimeError(f"attention has no second-order gradients under {setting}")


@at_trace_time
def warn(message: str, stacklevel: int) -> None:
    """Warn without breaking a graph that is being traced."""
    warnings.warn(message, stacklevel=stacklevel + 1)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, SymInt)) and not isinstance(value, bool)


def as_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, (bool, float)):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    try:
        # To take the index of a symbolic integer would tie a graph to its value.
        number = value if is_integer(value) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if number < minimum:
        raise ValueError(f"{name} is {number}; expected at least {minimum}")
    return number


def as_finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a Python number")
    number = float(value)
    if not abs(number) <= sys.float_info.max:  # Dynamo cannot trace math.isfinite
        raise ValueError(f"{name} is {value}; expected a finite number")
    return number


def as_probability(name: str, value: Any) -> float:
    probability = as_finite(name, value)
    if not 0 <= probability < 1:
        raise ValueError(f"{name} is {value}; expected a probability, at least 0 and below 1")
    return probability


def as_softcap(value: Any) -> float | None:
    if value is None:
        return None
    softcap = as_finite("softcap", value)
    if softcap <= 0:
        raise ValueError(f"softcap is {value}; expected a positive number, or None for no cap")
    # Beyond either bound a cap changes no weight any further, but it would overflow in fp32.
    return None if softcap >= 1 / SMALLEST_FACTOR else max(softcap, SMALLEST_FACTOR)


def as_flag(name: str, value: Any) -> bool | None:
    if value not in (None, True, False):
        raise TypeError(f"{name} is {value!r}; expected True, False or None")
    return None if value is None else bool(value)


def as_words(source: str, value: str | Sequence[str]) -> Sequence[str]:
    words = value.split(",") if isinstance(value, str) else value
    if not isinstance(words, (list, tuple)) or not all(isinstance(word, str) for word in words):
        raise TypeError(f"{source} is {value!r}; expected a backend's name or a list of names")
    return words
