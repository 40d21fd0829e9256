"""The first step of every call, which a tracer sees too: autocast, and a positive scale."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import SMALLEST_FACTOR, as_finite
from attn_dispatch.core.precision import autocast_dtype, cast_operand
from attn_dispatch.core.request import AUTOCAST, Request, amended
from attn_dispatch.core.tensors import check_tensor

_AUTOCAST_POSITIONS = tuple(map(Request._fields.index, AUTOCAST))


def normalize(request: Request) -> Request:
    """Check that q, k and v are tensors, apply autocast, and make the scale positive."""
    q, k, v = request.q, request.k, request.v
    if not type(q) is type(k) is type(v) is Tensor:
        check_tensor("q", q)
        check_tensor("k", k)
        check_tensor("v", v)
    if (dtype := autocast_dtype(q)) is not None:
        request = _cast(request, dtype)
    scale = request.softmax_scale
    if scale is None or (type(scale) is float and SMALLEST_FACTOR <= scale <= 1):
        return request  # The usual scales need no closer look.
    return _with_positive_scale(request)


def _cast(request: Request, dtype: torch.dtype) -> Request:
    if request.q.dtype is request.k.dtype is request.v.dtype is dtype and request.bias is None:
        return request  # A layer's projections have usually cast them already.
    values: list[Any] = list(request)
    for position in _AUTOCAST_POSITIONS:
        values[position] = cast_operand(values[position], dtype)
    return Request(*values)


def _with_positive_scale(request: Request) -> Request:
    """Move the scale's sign into q, and any part of it that is too small for fp32."""
    q, scale = request.q, as_finite("softmax_scale", request.softmax_scale)
    if scale >= SMALLEST_FACTOR:
        return request
    check_tensor("q", q)
    positive = max(abs(scale), SMALLEST_FACTOR) if scale else 1.0
    wide = q if q.element_size() > 1 else q.float()
    signed = (wide * (scale / positive)).to(q.dtype)
    return amended(request, q=signed, softmax_scale=positive)
