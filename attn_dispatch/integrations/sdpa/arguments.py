"""Checking the arguments of `scaled_dot_product_attention`, under SDPA's names for them."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import SymBool, Tensor

from attn_dispatch.core.errors import as_finite
from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.request import Request
from attn_dispatch.core.tensors import check_tensor, is_causal_bias, is_dtensor
from attn_dispatch.core.torch_compat.transforms import may_be_trained
from attn_dispatch.integrations.invariance import ADDITIVE_MASK, refuse_if_batch_invariant

Given = tuple[Any, ...]
"""All of SDPA's arguments in their order, which begins with the query, key, value and mask."""
Shape = tuple[int, ...]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Options(NamedTuple):
    mask_type: str
    dropout_p: float
    scale: float | None


def as_options(mask_type: str, dropout_p: Any, scale: Any) -> Options:
    if scale is None and type(dropout_p) is float and 0 <= dropout_p <= 1:
        return Options(mask_type, dropout_p, None)
    # Callers pass False when they write `self.training and p`.
    probability = 0.0 if dropout_p is False else _as_number("dropout_p", dropout_p)
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected a probability, from 0 to 1")
    return Options(mask_type, probability, None if scale is None else _as_number("scale", scale))


def check_operand(name: str, value: Any, device: torch.device | None = None) -> None:
    if type(value) is Tensor or not is_dtensor(value):  # A rank's part of one is checked later.
        check_tensor(name, value, device)


def nested_options(
    query: Tensor, key: Any, value: Any, attn_mask: Any, dropout_p: Any, is_causal: Any, scale: Any
) -> Options:
    """Check the arguments that go with a nested query."""
    for name, x in (("key", key), ("value", value)):
        if not (isinstance(x, Tensor) and x.is_nested and x.layout == query.layout):
            raise TypeError(
                f"query is nested; expected {name} to be nested too, in the same layout"
            )
    if attn_mask is not None:
        raise ValueError("attn_mask is given with nested tensors, which take only is_causal")
    _check_flag("is_causal", is_causal)
    return as_options("causal" if is_causal else "no_mask", dropout_p, scale)


def leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Shape:
    """Validate the shapes, and return the output's sizes before its last two axes."""
    _check_flag("enable_gqa", enable_gqa)
    shapes = q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if len(q) == len(k) == len(v) == 4 and q[0] == k[0] and q[3] == k[3] and k[:3] == v[:3]:
        heads, groups = q[1], k[1]
        if heads == groups or (enable_gqa and groups and heads % groups == 0):
            return q[:2]
    if min(len(q), len(k), len(v)) < (3 if enable_gqa else 2):
        _refuse(shapes, "at least 3 axes, for enable_gqa" if enable_gqa else "at least 2 axes")
    if q[-1] != k[-1]:
        _refuse(shapes, "query and key to have the same head size")
    if k[-2] != v[-2]:
        _refuse(shapes, "key and value to have the same length")
    if enable_gqa:
        heads = q[-3]
        if heads and (not k[-3] or not v[-3] or heads % k[-3] or heads % v[-3]):
            _refuse(shapes, "the heads of key and of value to divide the query's")
        k, v = (*k[:-3], heads, *k[-2:]), (*v[:-3], heads, *v[-2:])
    if len(q) == len(k) == len(v) and q[:-2] == k[:-2] == v[:-2]:
        return q[:-2]
    axes, leading = max(len(q), len(k), len(v)), []
    for sizes in zip(*(with_axes(shape, axes)[:-2] for shape in (q, k, v)), strict=True):
        full = [size for size in sizes if size != 1] or [1]
        if any(size != full[0] for size in full):
            hint = "" if enable_gqa else " (grouped heads need enable_gqa=True)"
            _refuse(shapes, f"the axes before the last two to broadcast{hint}")
        leading.append(full[0])
    return tuple(leading)


def split_mask(
    attn_mask: Any, is_causal: bool, query: Tensor, key: Tensor, leading: Shape
) -> tuple[str, Tensor | None]:
    """Return the mask type, and any mask tensor with all of the scores' axes, at least 4."""
    _check_flag("is_causal", is_causal)
    mask_type = "causal" if is_causal else "no_mask"
    if attn_mask is None:
        return mask_type, None
    lengths = query.size(-2), key.size(-2)
    if is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("attn_mask is a causal bias; expected is_causal=False with it")
        return _type_of_causal_bias(attn_mask, lengths), None

    check_operand("attn_mask", attn_mask, query.device)
    scores = (*leading, *lengths)
    sizes = zip(reversed(attn_mask.shape), reversed(scores), strict=False)
    if attn_mask.dim() > len(scores) or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"attn_mask has shape {list(attn_mask.shape)}; "
            f"expected one that broadcasts to the scores', {list(scores)}"
        )
    if attn_mask.is_floating_point():
        refuse_if_batch_invariant(ADDITIVE_MASK)
    return mask_type, as_stored(attn_mask, max(len(scores), 4))


def as_stored(mask: Tensor, axes: int) -> Tensor:
    """View a mask with this many axes, and at its stored size unless it needs a gradient."""
    if 0 in mask.stride() and not may_be_trained(mask):
        mask = unexpanded(mask)
    return mask[(None,) * missing] if (missing := axes - mask.dim()) else mask


def request_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    backend: list[str] | None = None,
) -> Request:
    is_boolean = mask is not None and mask.dtype == torch.bool
    return Request(
        q,
        k,
        v,
        bias=None if is_boolean else mask,
        attention_mask=~mask if mask is not None and is_boolean else None,
        qkv_format="bhsd",
        attn_mask_type=options.mask_type,
        softmax_scale=options.scale,
        dropout_p=options.dropout_p,
        backend=backend,
    )


def check_dtypes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    dtype = query.dtype
    if dtype not in _DTYPES or key.dtype != dtype or value.dtype != dtype:
        raise TypeError(
            f"query, key and value have dtypes {dtype}, {key.dtype} and {value.dtype}; "
            "expected one floating-point dtype of 16 bits or more"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}; expected torch.bool, where True means visible, "
            f"or one to add to the scores: torch.float32 or the query's {dtype}"
        )


def with_axes(shape: Shape, axes: int) -> Shape:
    return (1,) * (axes - len(shape)) + shape


def _type_of_causal_bias(bias: Any, lengths: Shape) -> str:
    """Return a causal bias's mask type. Its lengths matter only if they move the diagonal."""
    made_for = bias.seq_len_q, bias.seq_len_kv
    if bias.variant.name == "UPPER_LEFT" or made_for[0] == made_for[1]:
        return "causal"
    if made_for != lengths:
        raise ValueError(
            f"attn_mask is a causal bias for lengths {made_for}; query and key have {lengths}"
        )
    return "causal_bottom_right"


def _as_number(name: str, value: Any) -> float:
    is_constant = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    return as_finite(name, value.item() if is_constant else value)


def _check_flag(name: str, value: Any) -> None:
    if not isinstance(value, (bool, SymBool)):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def _refuse(shapes: tuple[Shape, Shape, Shape], expected: str) -> NoReturn:
    q, k, v = map(list, shapes)
    raise ValueError(f"query, key and value have shapes {q}, {k} and {v}; expected {expected}")
