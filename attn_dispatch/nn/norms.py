"""LayerNorm, RMSNorm and L2 normalization over the last axis. Each keeps its input's dtype."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attn_dispatch.core.derivative import Tensors
from attn_dispatch.core.errors import as_finite, check_choice
from attn_dispatch.core.precision import as_autocast, autocast_dtype, widened
from attn_dispatch.core.torch_compat.hooks import may_mix_up_results
from attn_dispatch.nn.fusion import Results, fused, may_fuse, plain_gradients
from attn_dispatch.nn.parameters import Factory
from attn_dispatch.parallel.split import Splittable

NORMALIZATIONS = ("LayerNorm", "RMSNorm")
QK_NORM_TYPES = (None, *NORMALIZATIONS, "L2Normalization")
_WIDEST_FUSED = 8192
"""The kernels keep a whole row in registers."""


@dataclass(frozen=True)
class Normalization:
    """A norm's settings. As in TransformerEngine, the next module holds its parameters."""

    kind: str
    eps: float
    zero_centered_gamma: bool = False

    def parameters(self, size: int, factory: Factory) -> tuple[Tensor | None, Tensor | None]:
        weight = factory.parameter(size) if self.kind in NORMALIZATIONS else None
        return weight, factory.parameter(size) if self.kind == "LayerNorm" else None

    def reset(self, weight: Tensor | None, bias: Tensor | None) -> None:
        if weight is not None:
            nn.init.constant_(weight, 0.0 if self.zero_centered_gamma else 1.0)
        if bias is not None:
            nn.init.zeros_(bias)

    def __call__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        # PyTorch's own kernels serve unless the weight must first be cast or shifted.
        is_one_op = weight is None or (weight.dtype == x.dtype and not self.zero_centered_gamma)
        is_fused = not is_one_op and may_fuse(x)
        if is_fused and (results := fused(_NormOfSum(self, False), x, None, weight, bias)):
            return results[0]
        return self.plain(x, weight, bias)

    def of_sum(
        self, x: Tensor, update: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return `x + update` and its norm."""
        is_fused = may_fuse(x) and not may_mix_up_results()
        if is_fused and (results := fused(_NormOfSum(self, True), x, update, weight, bias)):
            return results[1], results[0]
        total = x + update
        return total, self(total, weight, bias)

    def plain(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if autocast_dtype(x) is None:
            return self._normalize(x, weight, bias)
        # Autocast would keep an fp32 copy of x for the backward pass. The kernels sum in fp32.
        with torch.autocast(x.device.type, enabled=False):
            return self._normalize(x, weight, bias)

    def _normalize(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if weight is None:
            wide = widened(x)
            return (wide * (wide.square().sum(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)
        dtype = x.dtype
        if self.zero_centered_gamma:  # in 16 bits, 1 + gamma would lose most of gamma
            x, weight = widened(x), 1 + widened(weight)
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        if self.kind == "RMSNorm":
            return F.rms_norm(x, weight.shape, weight, self.eps).to(dtype)
        return F.layer_norm(x, weight.shape, weight, bias, self.eps).to(dtype)


class _NormOfSum(NamedTuple):
    """The fusion of (x, update, weight, bias). It gives the norm, and with an update the sum."""

    norm: Normalization
    has_update: bool

    def fits(self, inputs: Tensors) -> bool:
        x, update, weight, bias = inputs
        is_alike = update is None or (update.shape == x.shape and update.dtype == x.dtype)
        has_bias = self.norm.kind == "LayerNorm" and bias is not None
        are_rows = all(p is None or p.shape == x.shape[-1:] for p in (weight, bias))
        has_parameters = weight is not None and has_bias == (bias is not None) and are_rows
        return is_alike and has_parameters and x.size(-1) <= _WIDEST_FUSED

    def forward(self, inputs: Tensors) -> Results:
        from attn_dispatch.backends.triton.layer import norm

        x, update, weight, bias = inputs
        return norm.forward(x, update, weight, bias, *self._settings())

    def to_save(self, inputs: Tensors, results: Results) -> Tensors:
        return results[1] if self.has_update else inputs[0], *inputs[2:]

    def backward(self, tensors: Tensors) -> Tensors:
        from attn_dispatch.backends.triton.layer import norm

        grad, of_sum, (x, weight, bias) = tensors[0], self._of_sum(tensors), tensors[-3:]
        dx, *rest = norm.backward(grad, of_sum, x, weight, bias is not None, *self._settings())
        return dx, dx if self.has_update else None, *rest

    def plain_backward(self, tensors: Tensors) -> Tensors:
        dx, *rest = plain_gradients(lambda *x: (self.norm.plain(*x),), tensors[-3:], tensors[:1])
        dx = dx + self._of_sum(tensors) if self.has_update else dx
        return dx, dx if self.has_update else None, *rest

    def _of_sum(self, grads_and_saved: Tensors) -> Tensor | None:
        return grads_and_saved[1] if self.has_update else None

    def _settings(self) -> tuple[bool, float, float]:
        return self.norm.kind == "LayerNorm", self.norm.eps, float(self.norm.zero_centered_gamma)


def as_normalization(normalization: str, eps: float, zero_centered_gamma: bool) -> Normalization:
    check_choice("normalization", normalization, NORMALIZATIONS)
    return Normalization(normalization, as_eps("layernorm_epsilon", eps), bool(zero_centered_gamma))


def as_eps(name: str, value: float) -> float:
    if as_finite(name, value) < 0:
        raise ValueError(f"{name} is {value}; expected at least 0")
    return float(value)


class Norm(Splittable, nn.Module):
    per_head = False

    def __init__(self, size: int, normalization: Normalization, factory: Factory) -> None:
        super().__init__()
        self.normalization = normalization
        self.weight, self.bias = normalization.parameters(size, factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.normalization.reset(self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalization(x, *self.local_parameters())

    def local_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        shared = self.split.for_heads if self.per_head else self.split.for_tokens
        return shared(self.weight), shared(self.bias)

    def extra_repr(self) -> str:
        return self.normalization.kind


class AfterNorm(Splittable, nn.Module):
    """A base for modules that hold the parameters of an optional norm on their input."""

    def __init__(self, size: int, normalization: Normalization | None, factory: Factory) -> None:
        super().__init__()
        self.normalization = normalization
        both = (None, None) if normalization is None else normalization.parameters(size, factory)
        self.layer_norm_weight, self.layer_norm_bias = both

    def reset_parameters(self) -> None:
        if self.normalization is not None:
            self.normalization.reset(self.layer_norm_weight, self.layer_norm_bias)

    def normalize(self, x: Tensor) -> Tensor:
        x = as_autocast(x)  # cast once, and not again for each projection
        if self.normalization is None:
            return x
        return self.normalization(x, *self._norm_parameters())

    def add_and_normalize(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x + update` and its norm. Both must be in autocast's dtype, if that is on."""
        assert self.normalization is not None
        return self.normalization.of_sum(x, update, *self._norm_parameters())

    def _norm_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        shared = self.split.for_tokens
        return shared(self.layer_norm_weight), shared(self.layer_norm_bias)
