"""From a projection's product to attention's operands: splitting, QK norm and RoPE."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.layout import to_rows
from attn_dispatch.core.plain import writable
from attn_dispatch.nn.fusion import Results, Tensors, fused, may_fuse, plain_gradients
from attn_dispatch.nn.norms import Normalization
from attn_dispatch.nn.rotation import Rotation, rotate, turns_of

if TYPE_CHECKING:
    from attn_dispatch.backends.triton.layer.heads import Steps

_LARGEST_FUSED_HEAD = 1024
NO_PARAMETERS, NO_CACHE = (None,) * 4, (None,) * 3


def split_heads(product: Tensor, heads: Sequence[int], groups: int) -> list[Tensor]:
    """Split [..., heads, head size] into parts, which take turns in each of the `groups`.

    The parts are views, but for one that has several heads in each of several groups.
    """
    if groups == 1:
        return list(product.split(list(heads), -2))
    mixed = product.unflatten(-2, (groups, -1))
    if groups == heads[0]:
        return list(mixed.unbind(-2))
    return [part.flatten(-3, -2) for part in mixed.split([n // groups for n in heads], -2)]


def rotated(
    tensors: Sequence[Tensor],
    rotation: Rotation,
    qkv_format: str,
    is_interleaved: bool,
    user: object = None,
) -> Sequence[Tensor]:
    """Rotate one or two tensors whose tokens have the same positions."""
    if may_fuse(tensors[0]):
        heads = tuple(x.size(qkv_format.index("h")) for x in tensors)
        if results := HeadFusion(qkv_format, heads, 0, is_interleaved).run(tensors, rotation):
            return results
    turns = turns_of(rotation, qkv_format, tensors[0].dtype, user)
    return [rotate(x, turns, is_interleaved) for x in tensors]


class HeadFusion(NamedTuple):
    """One kernel that splits a product, normalizes and rotates q and k, and fills the KV cache."""

    qkv_format: str
    heads: tuple[int, ...]
    """These count the heads of the queries, and of any keys and values."""
    groups: int
    """The parts take turns in so many groups of one product. With 0, each is a product."""
    is_interleaved: bool
    norm: Normalization | None = None
    norm_is_first: bool = False

    def run(
        self,
        products: Sequence[Tensor],
        rotation: Rotation | None,
        parameters: Tensors = NO_PARAMETERS,
        cache: Tensors = NO_CACHE,
    ) -> Results | None:
        """Return the parts, without values that have a product of their own, or None if unfit.

        Args:
            parameters: The weight and bias of the queries' norm, and then of the keys'.
            cache: The cache's keys and values, and each token's row in them, as [batch, rows].
        """
        three = (*products, None, None)[:3]
        return fused(self, *three, *(rotation or (None, None)), *parameters, *cache)

    def fits(self, inputs: Tensors) -> bool:
        first, angles = inputs[0], inputs[3]
        dim = first.size(-1)
        are_alike = all(x is None or x.dtype == first.dtype for x in inputs[1:3])
        are_rows = all(x is None or x.shape == (dim,) for x in inputs[5:9])
        is_trained = angles is not None and angles.requires_grad and torch.is_grad_enabled()
        is_paired = dim % 2 == 0 and dim <= _LARGEST_FUSED_HEAD
        return is_paired and are_alike and are_rows and not is_trained and self._has_shapes(inputs)

    def _has_shapes(self, inputs: Tensors) -> bool:
        """Check the products, as a module that was put in a projection's place may give any."""
        batch, rows, _, dim = to_rows(inputs[0], self.qkv_format).shape
        shapes = [to_rows(x, self.qkv_format).shape for x in inputs[:3] if x is not None]
        counts = [sum(self.heads)] if self.groups else self.heads
        return shapes == [(batch, rows, count, dim) for count in counts]

    def forward(self, inputs: Tensors) -> Results:
        from attn_dispatch.backends.triton.layer import heads

        first, (q_weight, q_bias, k_weight, k_bias, keys, values, rows) = inputs[0], inputs[5:]
        if self.groups:
            results = [first.new_empty(self._shape(first, count)) for count in self.heads]
        else:
            results = [torch.empty_like(x) for x in inputs[: min(len(self.heads), 2)]]
        operands = *(to_rows(x, self.qkv_format) for x in results), None
        extras = (q_weight, q_bias, None), (k_weight, k_bias, keys), (None, None, values)
        each = zip(self._parts_of(inputs), operands, self.heads, extras, strict=False)
        parts = [heads.Part(product, out, count, *extra) for product, out, count, extra in each]
        heads.forward(parts, self._steps(*inputs[3:5]), rows)
        return tuple(results)

    def finish(self, inputs: Tensors, made: Results) -> tuple[Results, Tensors]:
        products = inputs[:2] if self.norm else (None, None)  # A rotation alone is linear.
        angles = None if inputs[3] is None else writable(inputs[3])
        return made, (*products, angles, *inputs[4:9])

    def backward(self, tensors: Tensors) -> Tensors:
        from attn_dispatch.backends.triton.layer import heads

        grads, saved = tensors[:-8], tensors[-8:]
        results = [grads[0].new_empty(shape) for shape in self._product_shapes(grads)]
        products = self._parts_of(saved[:2]) if self.norm else [None] * 3
        operands = [to_rows(grad, self.qkv_format) for grad in grads]
        each = zip(products, operands, self.heads, (saved[4], saved[6], None), strict=False)
        parts = [heads.Part(*fields) for fields in each]
        sums = heads.backward(parts, self._parts_of(results), self._steps(*saved[2:4]))
        of_parameters = [
            None if x is None or sums is None else sums[at // 2, at % 2]
            for at, x in enumerate(saved[4:])
        ]
        return *(*results, None, None)[:3], None, None, *of_parameters, *NO_CACHE

    def plain_backward(self, tensors: Tensors) -> Tensors:
        grads, saved = tensors[:-8], tensors[-8:]
        like = {"dtype": grads[0].dtype, "device": grads[0].device}  # A gradient may be batched.
        zeros = [torch.zeros(shape, **like) for shape in self._product_shapes(grads)]
        products = saved[:2] if self.norm else (*zeros, None)[:2]
        rotation = None if saved[2] is None else Rotation(*saved[2:4])
        found = plain_gradients(
            lambda *x: self._plain(rotation, *x), (*products, *saved[4:]), grads
        )
        return *found[:2], None, None, None, *found[2:], *NO_CACHE

    def _plain(self, rotation: Rotation | None, *inputs: Tensor) -> Results:
        products = inputs[: min(len(self.heads), 2)]
        parts = split_heads(inputs[0], self.heads, self.groups) if self.groups else list(products)
        turns = rotation and turns_of(rotation, self.qkv_format, parts[0].dtype)
        for at, x in enumerate(parts[:2]):
            parameters = inputs[2 + 2 * at : 4 + 2 * at]
            x = self.norm.plain(x, *parameters) if self.norm and self.norm_is_first else x
            x = rotate(x, turns, self.is_interleaved) if turns else x
            parts[at] = (
                self.norm.plain(x, *parameters) if self.norm and not self.norm_is_first else x
            )
        return tuple(parts)

    def _shape(self, like: Tensor, heads: int) -> tuple[int, ...]:
        return *like.shape[:-2], heads, like.size(-1)

    def _product_shapes(self, grads: Tensors) -> list[tuple[int, ...]]:
        if self.groups:
            return [self._shape(grads[0], sum(self.heads))]
        return [grad.shape for grad in grads]

    def _parts_of(self, products: Tensors) -> list[Tensor]:
        """View each part's product as [batch, rows, heads, dim], from its first head on."""
        if not self.groups:
            return [to_rows(x, self.qkv_format) for x in products[:3] if x is not None]
        whole = to_rows(products[0], self.qkv_format)
        return [whole[:, :, n // self.groups :] for n in accumulate(self.heads[:-1], initial=0)]

    def _steps(self, angles: Tensor | None, positions: Tensor | None) -> "Steps":
        from attn_dispatch.backends.triton.layer.heads import Steps

        norm = (self.norm.kind, self.norm.eps) if self.norm else ("", 0.0)
        groups = max(self.groups, 1)
        span = sum(self.heads) // groups
        return Steps(
            angles, positions, self.is_interleaved, *norm, self.norm_is_first, groups, span
        )
