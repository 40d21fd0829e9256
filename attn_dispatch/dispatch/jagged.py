"""Jagged nested tensors, whose values are packed tokens already."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core.errors import check_choice
from attn_dispatch.core.layout import from_rows, to_rows
from attn_dispatch.core.request import Request, amended
from attn_dispatch.core.torch_compat.nested import known_longest, ragged_axis
from attn_dispatch.core.tracing import is_traced

_LENGTHS = tuple(name for name in Request._fields if "seqlens" in name or name == "page_table")


def is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.jagged


def attend_jagged(request: Request, attend: Callable[[Request], Any]) -> Any:
    """Run `attend` on the values in format thd, and give its output the queries' offsets."""
    axes = request.qkv_format
    check_choice("qkv_format of jagged tensors", axes, ("bshd", "bhsd"))
    q, k, v = (_rows(name, getattr(request, name), axes) for name in "qkv")
    for name in _LENGTHS:
        if getattr(request, name) is not None:
            raise ValueError(f"{name} is given with jagged tensors, which hold their own lengths")
    if k.size(1) != v.size(1) and _have_other_offsets(k, v):
        raise ValueError("k and v have different offsets; expected the same lengths in both")
    offsets_q = _offsets(q)
    offsets_kv = offsets_q if q.size(1) == k.size(1) else _offsets(k)
    packed = amended(
        request,
        q=q.values(),
        k=k.values(),
        v=v.values(),
        qkv_format="thd",
        cu_seqlens_q=offsets_q[0],
        cu_seqlens_kv=offsets_kv[0],
        cu_seqlens_q_padded=offsets_q[1],
        cu_seqlens_kv_padded=offsets_kv[1],
        max_seqlen_q=known_longest(q) if request.max_seqlen_q is None else request.max_seqlen_q,
        max_seqlen_kv=known_longest(k) if request.max_seqlen_kv is None else request.max_seqlen_kv,
    )
    result = attend(packed)
    out, *rest = result if isinstance(result, tuple) else (result,)
    out = from_rows(with_values(q, out), axes)
    return (out, *rest) if rest else out


def with_values(like: Any, values: Tensor) -> Tensor:
    """Return a jagged tensor of these tokens, which can be added to `like`."""
    longest = known_longest(like)
    return torch.nested.nested_tensor_from_jagged(
        values, like.offsets(), like.lengths(), max_seqlen=longest
    )


def _rows(name: str, x: Any, axes: str) -> Any:
    if not is_jagged(x):
        raise TypeError(f"{name} is not a jagged tensor; expected all of q, k and v to be, or none")
    if x.dim() != len(axes) or ragged_axis(x) != axes.index("s"):
        raise ValueError(f"{name} has shape {list(x.shape)}; expected {axes}, with a ragged s")
    return to_rows(x, axes)


def _have_other_offsets(k: Any, v: Any) -> bool:
    """Compare values only on the CPU, as is done for all lengths, and only outside a graph."""
    if k.size(0) != v.size(0):
        return True
    if not k.is_cpu or is_traced():
        return False
    sums_k, sums_v = _offsets(k)[0], _offsets(v)[0]
    return not (torch.equal(sums_k, sums_v) and torch.equal(k.offsets(), v.offsets()))


def _offsets(x: Any) -> tuple[Tensor, Tensor | None]:
    """Return the running sums of the lengths, and if the sequences have gaps, their starts."""
    if x.lengths() is None:
        return x.offsets(), None
    return F.pad(x.lengths().cumsum(0), (1, 0)), x.offsets()
