"""Giving an SDPA call to a tensor subclass that has its own `__torch_function__`, as PyTorch does.

Such a class may define SDPA itself, for example to dequantize keys. Its memory alone would then
give a wrong answer.
"""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn_dispatch.core.tensors import is_causal_bias
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.integrations.sdpa.arguments import Given

_DEFAULTS = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}


def overrides(x: Any) -> bool:
    """Tell whether PyTorch would ask this tensor's class, unless it is one that we serve."""
    if type(x) is Tensor or not isinstance(x, Tensor) or x.is_nested or is_causal_bias(x):
        return False
    # An override that has been asked switches overrides off, and calls SDPA again.
    return _has_override(type(x)) and private.are_overrides_enabled()


def ask(given: Given, ours: Callable[..., Tensor]) -> Tensor:
    """Return the answer of the first class that has one. Its own calls of SDPA go to `ours`."""
    types = tuple(dict.fromkeys(type(x) for x in given[:4] if overrides(x)))
    named = zip(_DEFAULTS.items(), given[3:], strict=True)
    options = {name: x for (name, default), x in named if isinstance(x, Tensor) or x != default}
    with _Redirect(ours):
        for kind in types:
            out = kind.__torch_function__(F.scaled_dot_product_attention, types, given[:3], options)
            if out is not NotImplemented:
                return out
    names = ", ".join(kind.__name__ for kind in types)
    raise TypeError(f"scaled_dot_product_attention is not implemented for {names}")


@at_trace_time
def _has_override(kind: Any) -> bool:
    """A built-in function in its place is PyTorch's way to switch it off."""
    own = kind.__torch_function__
    is_inherited = getattr(own, "__func__", None) is vars(Tensor)["__torch_function__"].__func__
    return not (is_inherited or isinstance(own, BuiltinFunctionType))


class _Redirect(TorchFunctionMode):
    def __init__(self, ours: Callable[..., Tensor]) -> None:
        self._ours = ours

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        func = self._ours if func is F.scaled_dot_product_attention else func
        return func(*args, **(kwargs or {}))
