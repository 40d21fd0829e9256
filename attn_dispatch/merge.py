"""`merge_attention()`: join the results of attention over disjoint sets of keys."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from attn_dispatch.backends import registry
from attn_dispatch.core.errors import check_choice
from attn_dispatch.core.layout import FORMATS, empty_rows, from_rows, to_rows
from attn_dispatch.core.plain import is_plain
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.tracing import is_traced, outside_graphs
from attn_dispatch.dispatch.passes import on_device

_PARTS_PER_LAUNCH = 4
_LSE_DTYPES = torch.float32, torch.float64
_OUT_DTYPES = torch.float16, torch.bfloat16, *_LSE_DTYPES


def merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, qkv_format: str = "bshd"
) -> tuple[Tensor, Tensor]:
    """Join results of the same queries over disjoint keys into their result over all those keys.

    It sums in fp32 or wider and rounds once. Both `outs` and `lses` get gradients.

    Args:
        outs: Each part's output, in `qkv_format`. They have one shape and one dtype.
        lses: Each part's log-sum-exp as `attention()` returns it: [b, h, sq], or [h, t] for thd.
            A part counts for nothing in the rows where it is -inf.
        qkv_format: bshd, sbhd, bhsd or thd.

    Returns:
        The output and the log-sum-exp, laid out like a part's. They are 0 and -inf in a row that
        saw no key in any part.

    Raises:
        ValueError, TypeError: An argument is malformed.
    """
    _check(outs, lses, qkv_format)
    is_packed = qkv_format == "thd"
    parts = [to_rows(out, qkv_format) for out in outs]
    stacked = torch.stack([lse[None] if is_packed else lse for lse in lses])
    stacked = stacked.to(torch.promote_types(stacked.dtype, outs[0].dtype))
    merge = _merge_by_kernel if _fits_kernel(parts, stacked) else _merge_by_ops
    out, lse = merge(parts, stacked)
    return from_rows(out, qkv_format), lse[0] if is_packed else lse


def _merge_by_ops(parts: list[Tensor], lses: Tensor) -> tuple[Tensor, Tensor]:
    """Divide by the row sum. Weights of exp(part - whole) would carry a large LSE's rounding."""
    row_max = lses.detach().amax(0)
    is_empty = row_max == -torch.inf
    row_max = row_max.masked_fill(is_empty, 0)
    shares = (lses - row_max).exp()
    row_sum = shares.sum(0).masked_fill(is_empty, 1)
    weights = (shares / row_sum).mT.unsqueeze(-1)
    terms = (part * weight for part, weight in zip(parts, weights.unbind(), strict=True))
    lse = (row_max + row_sum.log()).masked_fill(is_empty, -torch.inf)
    return reduce(torch.add, terms).to(parts[0].dtype), lse


def _fits_kernel(parts: list[Tensor], lses: Tensor) -> bool:
    """The kernel sees only memory, so nothing may be tracing or differentiating the call."""
    if is_traced() or private.is_in_func_transform():
        return False
    if lses.dtype != torch.float32 or not parts[0].numel() or not registry.has_triton(lses.device):
        return False
    tensors = *parts, lses
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    return all(is_plain(x) and unpack_dual(x).tangent is None for x in tensors)


@outside_graphs
def _merge_by_kernel(parts: list[Tensor], lses: Tensor) -> tuple[Tensor, Tensor]:
    from attn_dispatch.backends.triton.kernels.row_sums import Part, sum_rows

    # The softmax of a row without keys is NaN.
    log_weights = lses.log_softmax(0).nan_to_num_(nan=torch.finfo(lses.dtype).min)
    like = parts[0]
    # The kernel needs an index to tell the parts from the repeats that fill its list.
    rows = torch.arange(like.size(1), dtype=torch.int32, device=like.device)
    terms = [(part, rows, weight) for part, weight in zip(parts, log_weights, strict=True)]
    earlier: Part | None = None
    with on_device(like):
        for first in range(0, len(terms), _PARTS_PER_LAUNCH):
            stop = first + _PARTS_PER_LAUNCH
            total = empty_rows(like, dtype=lses.dtype if stop < len(terms) else like.dtype)
            sum_rows(total, earlier, terms[first:stop], None)
            earlier = total, None, None
    return total, lses.logcumsumexp(0)[-1]  # It takes one launch, and logsumexp several.


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor], qkv_format: str) -> None:
    check_choice("qkv_format", qkv_format, FORMATS)
    for name, given in (("outs", outs), ("lses", lses)):
        if not isinstance(given, (list, tuple)):
            raise TypeError(f"{name} is a {type(given).__name__}; expected a list of tensors")
        for index, tensor in enumerate(given):
            check_tensor(f"{name}[{index}]", tensor)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} tensors and lses has {len(lses)}; "
            "expected one of each for every part, and at least one part"
        )
    like = outs[0]
    if like.dim() != len(qkv_format):
        expected = f"expected {len(qkv_format)} axes for format {qkv_format}"
        raise ValueError(f"outs[0] has shape {list(like.shape)}; {expected}")
    if like.dtype not in _OUT_DTYPES:
        raise TypeError(f"outs[0] has dtype {like.dtype}; expected floats of 16 bits or more")
    batch, rows, heads, _ = to_rows(like, qkv_format).shape
    lse_shape = (heads, rows) if qkv_format == "thd" else (batch, heads, rows)
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        _check_part(f"outs[{index}]", out, like.shape, (like.dtype,), like.device)
        _check_part(f"lses[{index}]", lse, lse_shape, _LSE_DTYPES, like.device)


def _check_part(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}, where outs[0] is")
