"""Running a function on symbols under Dynamo, which cannot index a tensor by other objects.

The function gets tensors that stand in for the symbols, and a mode passes on what it does with
them. They have no elements, and their second size tells which symbol they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn_dispatch.core.mods.symbols import Slice, Symbol
from attn_dispatch.core.torch_compat.dynamo import at_trace_time, unary_steps_to


def call_with_stand_ins(function: Callable[..., Any], symbols: list[Symbol]) -> Any:
    """Return `function(*symbols)`."""
    mode = _Mode(symbols[0].device)
    stand_ins = [mode.stand_in(symbol) for symbol in symbols]
    with mode:
        result = function(*stand_ins)
    return mode.meaning(result)


class _Mode(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._meanings: list[Symbol | Slice] = []

    def stand_in(self, value: Symbol | Slice) -> Tensor:
        self._meanings.append(value)
        size = 0, _FIRST_SIZE + len(self._meanings) - 1
        return torch.empty(size, dtype=value.dtype, device=self._device)

    def meaning(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple([self.meaning(x) for x in value])
        if isinstance(value, list):
            return [self.meaning(x) for x in value]
        if not _is_stand_in(value):
            return value
        meaning = self._meanings[value.size(1) - _FIRST_SIZE]
        # From torch 2.13 on, Dynamo applies `abs` and `+` without asking a mode.
        for name in unary_steps_to(value):
            meaning = meaning.transcriber.call(f"torch.Tensor.__{name}__", [meaning], {})
        return meaning

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), named: Any = None
    ) -> Any:
        named = named or {}
        if not _has_stand_ins((*arguments, *named.values())) or function.__name__ == "__get__":
            return function(*arguments, **named)
        meant = self.meaning(tuple(arguments))
        if _is_operator(function):
            is_reflected = not isinstance(arguments[0], Tensor)
            function = _method_for(function.__name__, is_reflected)
            meant = meant[::-1] if is_reflected else meant
        meant_named = {keyword: self.meaning(x) for keyword, x in named.items()}
        return self.stand_in(Symbol.__torch_function__(function, types, meant, meant_named))


_FIRST_SIZE = 2**20
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _is_stand_in(value: Any) -> bool:
    is_matrix = isinstance(value, Tensor) and value.dim() == 2
    return is_matrix and value.size(0) == 0 and value.size(1) >= _FIRST_SIZE


def _has_stand_ins(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return True in [_has_stand_ins(x) for x in value]
    return _is_stand_in(value)


@at_trace_time
def _is_operator(function: Any) -> bool:
    """A strict export gives a mode the functions of `operator`, and not the tensor's methods."""
    return getattr(function, "__module__", None) == "_operator"


@at_trace_time
def _method_for(name: str, is_reflected: bool) -> str:
    name = name.rstrip("_")
    if is_reflected and name.startswith("i"):  # A number has no in-place operators.
        name = name[1:]
    return f"torch.Tensor.__{_MIRRORED.get(name, f'r{name}') if is_reflected else name}__"
