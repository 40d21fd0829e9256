"""The MLP's activations, under TransformerEngine's names."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core.derivative import Tensors
from attn_dispatch.core.errors import as_finite, check_choice
from attn_dispatch.nn.fusion import Results, fused, may_fuse, plain_gradients

_ONE_OP: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}
_QUICK_GELU = 1.702


class Activation(NamedTuple):
    """A function of x, or if gated, of the first half of x times the second half."""

    function: str
    is_gated: bool = False
    alpha: float = 1.0
    """The function "swish" is x * sigmoid(alpha * x)."""
    limit: float | None = None
    """This bounds the gate from above, and the other half on both sides before `offset`."""
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        if (self.is_gated or self.function not in _ONE_OP) and may_fuse(x):
            return (fused(self, x) or self.plain(x))[0]
        return self.plain(x)[0]

    def plain(self, x: Tensor) -> Results:
        if not self.is_gated:
            return (self._function(x),)
        gate, value = x.chunk(2, -1)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            value = value.clamp(-self.limit, self.limit) + self.offset
        return (self._function(gate) * value,)

    def _function(self, x: Tensor) -> Tensor:
        if self.function == "srelu":
            return F.relu(x) * F.relu(x)
        if self.function == "swish":
            return x * (self.alpha * x).sigmoid()
        return _ONE_OP[self.function](x)

    def fits(self, inputs: Tensors) -> bool:
        return not (self.is_gated and inputs[0].size(-1) % 2)

    def forward(self, inputs: Tensors) -> Results:
        from attn_dispatch.backends.triton.layer.activation import activate

        return (activate(inputs[0], None, *self),)

    def to_save(self, inputs: Tensors, _results: Results) -> Tensors:
        return inputs

    def backward(self, grad_and_x: Tensors) -> Results:
        from attn_dispatch.backends.triton.layer.activation import activate

        return (activate(grad_and_x[1], grad_and_x[0], *self),)

    def plain_backward(self, grad_and_x: Tensors) -> Tensors:
        return plain_gradients(self.plain, grad_and_x[1:], grad_and_x[:1])


ACTIVATIONS = {
    "gelu": Activation("gelu"),
    "qgelu": Activation("swish", alpha=_QUICK_GELU),
    "relu": Activation("relu"),
    "srelu": Activation("srelu"),
    "silu": Activation("silu"),
    "geglu": Activation("gelu", True),
    "qgeglu": Activation("swish", True, _QUICK_GELU),
    "reglu": Activation("relu", True),
    "sreglu": Activation("srelu", True),
    "swiglu": Activation("silu", True),
    "glu": Activation("sigmoid", True),
    "clamped_swiglu": Activation("swish", True, _QUICK_GELU, limit=7.0, offset=1.0),
}
_FIELDS = {"limit": "limit", "alpha": "alpha", "glu_linear_offset": "offset"}


def activation_changes(name: str, params: Mapping[str, float] | None) -> dict[str, float]:
    """Check an activation and its `activation_params`, and return those by their fields' names."""
    check_choice("activation", name, ACTIVATIONS)
    if params is None:
        return {}
    if not isinstance(params, Mapping):
        raise TypeError(f"activation_params is {params!r}; expected a dict")
    if params and name != "clamped_swiglu":
        raise ValueError(
            f"activation_params is given with activation={name!r}; expected 'clamped_swiglu'"
        )
    for key in params:
        check_choice("a key of activation_params", key, _FIELDS)
    changes = {
        _FIELDS[key]: as_finite(f"activation_params[{key!r}]", params[key]) for key in params
    }
    if changes.get("limit", 0) < 0:
        raise ValueError(f"activation_params['limit'] is {params['limit']}; expected at least 0")
    return changes
