"""Creating and initializing parameters, at once or after a move from the meta device."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

InitMethod = Callable[[Tensor], object]
Device = torch.device | str | int | None

_DEFAULT_STD = 0.023


class Factory(NamedTuple):
    device: Device
    dtype: torch.dtype | None

    def parameter(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, device=self.device, dtype=self.dtype))


def as_factory(device: Device, params_dtype: torch.dtype | None) -> Factory:
    if params_dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"params_dtype is {params_dtype!r}; expected a float of 16 to 64 bits")
    return Factory(device, params_dtype)


class Initializer:
    """A wrapper that keeps a user's `init_method`, often a closure, from breaking pickling."""

    def __init__(self, name: str, method: InitMethod | None) -> None:
        if method is not None and not callable(method):
            raise TypeError(f"{name} is {method!r}; expected a function that fills a weight")
        self._name, self._method = name, method

    @torch.no_grad()
    def __call__(self, weight: Tensor, bias: Tensor | None) -> None:
        if self._method is None:
            weight.normal_(0.0, _DEFAULT_STD)
        else:
            self._method(weight)
        if bias is not None:
            bias.zero_()

    def __deepcopy__(self, _memo: object) -> "Initializer":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._method)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Initializer, (self._name, _lost)
        return Initializer, (self._name, self._method)


def _lost(_weight: Tensor) -> NoReturn:
    raise RuntimeError(
        "this module's init method could not be pickled with it, so it cannot reset its parameters"
    )


def reset_children(module: nn.Module) -> None:
    for child in module.children():
        if hasattr(child, "reset_parameters"):  # A subclass may have added any module.
            child.reset_parameters()  # type: ignore[operator]
