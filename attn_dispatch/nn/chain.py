"""A norm and the linear layers after it as one step of autograd, for training under autocast.

There PyTorch makes six nodes and eight launches for each linear layer, and in a small model their
host time exceeds the GPU's. A chain is one node, whose weights get their gradients in fp32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core.precision import autocast_dtype
from attn_dispatch.nn.activations import Activation
from attn_dispatch.nn.fusion import Results, Tensors, fused, may_fuse, plain_gradients
from attn_dispatch.nn.norms import AfterNorm, NormOfSum
from attn_dispatch.parallel.split import Split


def chained(
    module: AfterNorm,
    x: Tensor,
    update: Tensor | None,
    matrices: Sequence[tuple[Tensor, Tensor | None]],
    activation: Activation | None = None,
) -> Results | None:
    """Run a `Chain` on the module's norm, or return None if the call is not one that gains."""
    if module.normalization is None or type(module.split) is not Split:
        return None
    if not (may_fuse(x) and torch.is_grad_enabled() and autocast_dtype(x) == x.dtype):
        return None
    chain = Chain(NormOfSum(module.normalization, update is not None), activation, len(matrices))
    of_norm = module.layer_norm_weight, module.layer_norm_bias
    return fused(chain, x, update, *of_norm, *(each for pair in matrices for each in pair))


class Chain(NamedTuple):
    """The fusion of a norm's four inputs and then each layer's weight and bias.

    Without an activation, each layer reads the norm and gives a result. With one, two layers make
    an MLP. If the norm is of a sum, that sum is the last result.
    """

    norm: NormOfSum
    activation: Activation | None
    layers: int

    def fits(self, inputs: Tensors) -> bool:
        size = inputs[0].size(-1)
        for weight, bias in _pairs(inputs[4:]):
            is_trained = weight.requires_grad and weight.dtype == torch.float32
            if not is_trained or weight.shape[1:] != (size,):
                return False
            if bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype):
                return False
            if self.activation is not None:
                size = weight.size(0) / (1 + self.activation.is_gated)
        return self.norm.fits(inputs[:4])

    def forward(self, inputs: Tensors) -> Results:
        """Return the results, then each layer's input and cast weight, and the activation's."""
        from attn_dispatch.backends.triton.layer.cast import cast

        x, *total = self.norm.forward(inputs[:4])
        results: list[Tensor] = []
        kept: list[Tensor] = []
        for weight, bias in _pairs(inputs[4:]):
            if results and self.activation is not None:
                (x,) = self.activation.forward(before := (results.pop(),))
            weight, bias = cast(weight, bias, x.dtype)
            results.append(F.linear(x, weight, bias))
            kept += x, weight
        return *results, *total, *kept, *(before if self.activation else ())

    def finish(self, inputs: Tensors, made: Results) -> tuple[Results, Tensors]:
        count = self._results()
        x = made[count - 1] if self.norm.has_update else inputs[0]
        return made[:count], (x, *inputs[2:], *made[count:])

    def backward(self, tensors: Tensors) -> Tensors:
        grads, of_sum, inputs, kept = self._parts(tensors)
        grads, dx = list(grads), None
        of_matrices: list[Tensor | None] = []
        for at in reversed(range(self.layers)):
            x, weight, grad = _rows(kept[2 * at]), kept[2 * at + 1], _rows(grads.pop())
            of_bias = None if inputs[4 + 2 * at] is None else grad.sum(0, dtype=torch.float32)
            of_matrices[:0] = _product_in_fp32(grad.T, x), of_bias
            if at and self.activation is not None:
                grads += self.activation.backward((grad @ weight, kept[-1]))
            else:
                dx = grad @ weight if dx is None else dx.addmm_(grad, weight)
        return *self.norm.backward((dx, *of_sum, *inputs[:3])), *of_matrices

    def plain_backward(self, tensors: Tensors) -> Tensors:
        grads, of_sum, inputs, _ = self._parts(tensors)
        dx, *rest = plain_gradients(self._plain, inputs, grads)
        dx = sum(of_sum, dx)
        return dx, dx if of_sum else None, *rest

    def _plain(self, x: Tensor, *parameters: Tensor) -> Results:
        x = self.norm.norm.plain(x, *parameters[:2])
        results: list[Tensor] = []
        for weight, bias in _pairs(parameters[2:]):
            if results and self.activation is not None:
                (x,) = self.activation.plain(results.pop())
            results.append(F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x)))
        return tuple(results)

    def _results(self) -> int:
        return (1 if self.activation else self.layers) + self.norm.has_update

    def _parts(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors, Tensors]:
        """Return the gradients of the products and of any sum, the inputs, and what was kept."""
        count = self._results()
        products, end = count - self.norm.has_update, count + 3 + 2 * self.layers
        return tensors[:products], tensors[products:count], tensors[count:end], tensors[end:]


def _pairs(parameters: Tensors) -> list[tuple[Tensor, Tensor | None]]:
    return list(zip(parameters[::2], parameters[1::2], strict=True))


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _product_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)
