"""`LayerNorm` and `RMSNorm`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import as_integer
from attn_dispatch.core.precision import autocast_dtype
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.integrations.transformer_engine.conventions import as_device
from attn_dispatch.nn.norms import Normalization, as_eps
from attn_dispatch.nn.parameters import Device, as_factory
from attn_dispatch.nn.te_arguments import TEModule, refuse_unsupported


def norm_setting(name: str) -> Any:
    """Make a property for one field of a module's `normalization`."""

    def read(module: Any) -> Any:
        return getattr(module.normalization, name)

    def write(module: Any, value: Any) -> None:
        module.normalization = replace(module.normalization, **{name: value})

    return property(read, write)


def check_features(inp: Tensor, *sizes: int) -> None:
    check_tensor("inp", inp)
    if inp.shape[-len(sizes) :] != sizes:
        expected = ", ".join(map(str, sizes))
        raise ValueError(f"the input has shape {list(inp.shape)}; expected [..., {expected}]")


class _Norm(TEModule):
    kind: str
    eps = norm_setting("eps")
    zero_centered_gamma = norm_setting("zero_centered_gamma")

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **te_arguments: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(type(self).__name__, te_arguments)
        if (normalized_shape is None) == (hidden_size is None):
            raise TypeError("expected exactly one of normalized_shape and its old name hidden_size")
        if dtype is not None and params_dtype is not None:
            raise TypeError("expected at most one of dtype and its old name params_dtype")
        given = hidden_size if normalized_shape is None else normalized_shape
        sizes = given if isinstance(given, Iterable) else (given,)
        self.normalized_shape = tuple(as_integer("normalized_shape", size, 1) for size in sizes)
        self.normalization = Normalization(self.kind, as_eps("eps", eps), bool(zero_centered_gamma))
        self.sequence_parallel = sequence_parallel
        if device is None and torch.get_default_device().type == "cpu":
            device = "cuda"
        factory = as_factory(as_device(device), dtype or params_dtype)
        self.weight = factory.parameter(*self.normalized_shape)
        self.bias = factory.parameter(*self.normalized_shape) if self.kind == "LayerNorm" else None
        self._label()
        if not self.weight.is_meta:
            self.reset_parameters()

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        """Initialize the parameters, first moving those on the meta device to the default one."""
        if not defer_init:
            if self.weight.is_meta:
                self.to_empty(device=as_device())
            self.normalization.reset(self.weight, self.bias)
            self._label()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._label()  # A deep copy of a parameter has lost its attributes.

    def forward(self, inp: Tensor) -> Tensor:
        """Return the normalized input, in the dtype of autocast or else of the weight."""
        check_features(inp, *self.normalized_shape)
        x, axes = inp.to(autocast_dtype(inp) or self.weight.dtype), len(self.normalized_shape)
        if axes == 1:
            return self.normalization(x, self.weight, self.bias)
        bias = None if self.bias is None else self.bias.flatten()
        return self.normalization(x.flatten(-axes), self.weight.flatten(), bias).view(x.shape)

    def _label(self) -> None:
        for parameter in self.parameters(recurse=False):
            if self.sequence_parallel is not None:
                vars(parameter)["sequence_parallel"] = self.sequence_parallel

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """Layer normalization over the last axes, with TransformerEngine's arguments."""

    kind = "LayerNorm"


class RMSNorm(_Norm):
    """RMS normalization over the last axes, with TransformerEngine's arguments."""

    kind = "RMSNorm"
