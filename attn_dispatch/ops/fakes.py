"""The shapes and strides of the ops' results, which depend on no backend and no length."""

from functools import cmp_to_key

import torch
from torch import Tensor

from attn_dispatch.core.call import lse_dtype, out_dtype
from attn_dispatch.core.layout import from_rows, kv_format_of, to_rows
from attn_dispatch.core.request import Request
from attn_dispatch.ops import schema
from attn_dispatch.ops.schema import Context, Results


def forward(request: Request, context: Context) -> Results:
    q = request.q
    batch, rows, heads, _ = to_rows(q, request.qkv_format).shape
    return (
        _rows_like(q, request.qkv_format, request.v.size(-1), out_dtype(q)),
        q.new_empty((batch, heads, rows), dtype=lse_dtype(q)),
        q.new_empty(heads, dtype=lse_dtype(q)) if request.return_max_logit else None,
        None if context.seed is None else q.new_empty(schema.RNG_WORDS, dtype=torch.int64),
    )


def backward(_saved: object, request: Request, context: Context) -> Results:
    kv_format = kv_format_of(request.qkv_format, request.page_table is not None)
    qkv = (request.q, request.qkv_format), (request.k, kv_format), (request.v, kv_format)
    extras = schema.trained_extras(request, context)
    return (
        *(_rows_like(x, axes, x.size(-1), x.dtype) for x, axes in qkv),
        *(None if x is None else x.new_empty(x.shape) for x in extras),
    )


def _rows_like(like: Tensor, qkv_format: str, dim: int, dtype: torch.dtype) -> Tensor:
    """Return an empty tensor with the strides of `dense_strides`, for sizes that may be unknown."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    def compare(axis: int, other: int) -> int:
        this, that = rows.stride(axis), rows.stride(other)
        return -1 if guard_or_false(this <= that) and not guard_or_false(this == that) else 1

    rows = to_rows(like, qkv_format)
    # An axis of size 1 can go anywhere, and its stride may not compare with the others.
    single = [axis for axis in (2, 1, 0) if guard_or_false(rows.size(axis) == 1)]
    inner_first = sorted(
        (axis for axis in (2, 1, 0) if axis not in single), key=cmp_to_key(compare)
    )
    order = *reversed(single), *reversed(inner_first), 3
    empty = torch.empty_permuted((*rows.shape[:3], dim), order, dtype=dtype, device=like.device)
    return from_rows(empty, qkv_format)
