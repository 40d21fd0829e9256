"""From a projection's product to attention's operands: splitting, QK norm and RoPE."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.derivative import Tensors
from attn_dispatch.core.layout import to_rows
from attn_dispatch.core.plain import writable
from attn_dispatch.nn.fusion import Results, fused, may_fuse, plain_gradients
from attn_dispatch.nn.norms import Normalization
from attn_dispatch.nn.rotation import Rotation, rotate, turns_of

if TYPE_CHECKING:
    from attn_dispatch.backends.triton.layer.heads import Part, Steps

_LARGEST_FUSED_HEAD = 1024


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
    tensors: Tensors,
    rotation: Rotation,
    qkv_format: str,
    is_interleaved: bool,
    user: object = None,
) -> Sequence[Tensor]:
    """Rotate one or two tensors whose tokens have the same positions."""
    if may_fuse(tensors[0]):
        heads = tuple(x.size(qkv_format.index("h")) for x in tensors)
        inputs = HeadInputs(*tensors)._replace(angles=rotation.angles, positions=rotation.positions)
        if results := fused(HeadFusion(qkv_format, heads, 0, is_interleaved), *inputs):
            return results
    turns = turns_of(rotation, qkv_format, tensors[0].dtype, user)
    return [rotate(x, turns, is_interleaved) for x in tensors]


class HeadInputs(NamedTuple):
    """The inputs of a `HeadFusion`. All but the first may be None."""

    q: Any = None
    """This is the queries' product, or the one product of all parts."""
    k: Any = None
    v: Any = None
    """Values with a product of their own are only stored in the cache, and are no result."""
    angles: Any = None
    positions: Any = None
    q_weight: Any = None
    q_bias: Any = None
    k_weight: Any = None
    k_bias: Any = None
    k_cache: Any = None
    v_cache: Any = None
    cache_rows: Any = None

    @property
    def products(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.v) if x is not None]

    @property
    def parameters(self) -> Tensors:
        return self.q_weight, self.q_bias, self.k_weight, self.k_bias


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

    def fits(self, inputs: Tensors) -> bool:
        x = HeadInputs(*inputs)
        batch, rows, _, dim = to_rows(x.q, self.qkv_format).shape
        counts = [sum(self.heads)] if self.groups else self.heads
        found = [(to_rows(each, self.qkv_format).shape, each.dtype) for each in x.products]
        are_alike = found == [((batch, rows, count, dim), x.q.dtype) for count in counts]
        are_rows = all(each is None or each.shape == (dim,) for each in x.parameters)
        is_trained = x.angles is not None and x.angles.requires_grad and torch.is_grad_enabled()
        is_paired = dim % 2 == 0 and dim <= _LARGEST_FUSED_HEAD
        is_shifted = self.norm is not None and self.norm.zero_centered_gamma
        return is_paired and are_alike and are_rows and not (is_trained or is_shifted)

    def forward(self, inputs: Tensors) -> Results:
        from attn_dispatch.backends.triton.layer import heads

        x = HeadInputs(*inputs)
        if self.groups:
            results = [x.q.new_empty(_with_heads(x.q, count)) for count in self.heads]
        else:
            results = [torch.empty_like(each) for each in x.products[:2]]
        heads.forward(self._parts(x, results), self._steps(x), x.cache_rows)
        return tuple(results)

    def to_save(self, inputs: Tensors, _results: Results) -> Tensors:
        x = HeadInputs(*inputs)
        angles = None if x.angles is None else writable(x.angles)
        q, k = (x.q, x.k) if self.norm else (None, None)  # A rotation alone is linear.
        return HeadInputs(q, k, None, angles, x.positions, *x.parameters)

    def backward(self, tensors: Tensors) -> Tensors:
        from attn_dispatch.backends.triton.layer import heads

        grads, x = _grads_and_saved(tensors)
        results = [grads[0].new_empty(shape) for shape in self._product_shapes(grads)]
        sums = heads.backward(self._parts(x, grads), self._by_part(results), self._steps(x))
        of_parameters = [None if each is None else sums[at] for at, each in enumerate(x.parameters)]
        dq, dk = (*results, None)[:2]
        return HeadInputs(dq, dk, None, None, None, *of_parameters)

    def plain_backward(self, tensors: Tensors) -> Tensors:
        grads, x = _grads_and_saved(tensors)
        like = {"dtype": grads[0].dtype, "device": grads[0].device}  # A gradient may be batched.
        products = x.products or [torch.zeros(n, **like) for n in self._product_shapes(grads)]
        plain = partial(self._plain, None if x.angles is None else Rotation(x.angles, x.positions))
        dq, dk, *rest = plain_gradients(plain, (*(*products, None)[:2], *x.parameters), grads)
        return HeadInputs(dq, dk, None, None, None, *rest)

    def _plain(self, rotation: Rotation | None, q: Tensor, k: Tensor, *parameters: Any) -> Results:
        parts = (
            split_heads(q, self.heads, self.groups) if self.groups else [q, k][: len(self.heads)]
        )
        turns = rotation and turns_of(rotation, self.qkv_format, q.dtype)

        def prepared(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            x = self.norm.plain(x, weight, bias) if self.norm and self.norm_is_first else x
            x = rotate(x, turns, self.is_interleaved) if turns else x
            return self.norm.plain(x, weight, bias) if self.norm and not self.norm_is_first else x

        return *map(prepared, parts, parameters[::2], parameters[1::2]), *parts[2:]

    def _product_shapes(self, grads: Tensors) -> list[tuple[int, ...]]:
        if self.groups:
            return [_with_heads(grads[0], sum(self.heads))]
        return [grad.shape for grad in grads]

    def _by_part(self, products: Tensors) -> list[Tensor]:
        """View each part's product as [batch, rows, heads, dim], from its first head on."""
        products = [to_rows(each, self.qkv_format) for each in products]
        if not self.groups or not products:
            return products
        firsts = accumulate(self.heads[:-1], initial=0)
        return [products[0][:, :, first // self.groups :] for first in firsts]

    def _parts(self, x: HeadInputs, operands: Tensors) -> list["Part"]:
        from attn_dispatch.backends.triton.layer.heads import Part

        columns = (
            self.heads,
            self._by_part(x.products),
            [to_rows(each, self.qkv_format) for each in operands],
            (x.q_weight, x.k_weight),
            (x.q_bias, x.k_bias),
            (None, x.k_cache, x.v_cache),
        )
        return [Part._make(fields) for fields in zip_longest(*columns)][: len(self.heads)]

    def _steps(self, x: HeadInputs) -> "Steps":
        from attn_dispatch.backends.triton.layer.heads import Steps

        norm = (self.norm.kind, self.norm.eps) if self.norm else ("", 0.0)
        groups = max(self.groups, 1)
        layout = groups, sum(self.heads) // groups
        return Steps(x.angles, x.positions, self.is_interleaved, *norm, self.norm_is_first, *layout)


def _grads_and_saved(tensors: Tensors) -> tuple[Tensors, HeadInputs]:
    count = len(tensors) - len(HeadInputs._fields)
    return tensors[:count], HeadInputs(*tensors[count:])


def _with_heads(like: Tensor, heads: int) -> tuple[int, ...]:
    return *like.shape[:-2], heads, like.size(-1)
