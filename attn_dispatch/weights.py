"""`attention_weights()`: the softmax of a call's scores, which no fused kernel writes out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends.unfused import scores
from attn_dispatch.backends.unfused.backend import without_autocast
from attn_dispatch.backends.unfused.blocks import whole
from attn_dispatch.core.call import Call
from attn_dispatch.core.errors import is_integer
from attn_dispatch.core.request import ARGUMENTS, Request, trained_in
from attn_dispatch.core.tracing import outside_graphs
from attn_dispatch.dispatch.describe import describe
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.functional import request_of
from attn_dispatch.selection.settings import current_settings

Rows = int | slice | Sequence[int] | Tensor

_NO_KERNEL = "the weights are computed by PyTorch's own operations, and not by a backend"
_REFUSED = {
    "dropout_p": "each backend drops other weights",
    "v_descale": "the weights do not depend on v",
    "return_lse": "attention() returns it",
    "return_max_logit": "attention() returns it",
    "backend": _NO_KERNEL,
    "deterministic": _NO_KERNEL,
    "batch_invariant": _NO_KERNEL,
}
_OPTIONS = {*ARGUMENTS, "score_mod", "mask_mod", "block_mask"} - {"q", "k", "v", "mods"}


@outside_graphs
def attention_weights(q: Tensor, k: Tensor, *, rows: Rows | None = None, **options: Any) -> Tensor:
    """Return the weights by which `attention(q, k, v, **options)` would average the values.

    Args:
        q, k: As for `attention()`, in any of its formats.
        rows: The query positions to compute: an index, a slice, or a list or 1-D tensor of
            indices. They index the result's third axis, and memory is in proportion to them.
        options: Those of `attention()` that shape the scores, such as masks, lengths and mods.

    Returns:
        [b, h, sq, skv] in fp32, or fp64 for fp64, and differentiable. With thd or pages, it is
        indexed by sequence and position, as if padded to `max_seqlen_*`. A hidden key, and a query
        that sees none, get 0. A sink has no column, so each row then sums to less than 1.

    Raises:
        ValueError, TypeError: An argument is malformed, or has no meaning for the weights.
        IndexError: A row is out of range.
    """
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"attention_weights has no argument {min(unknown)!r}")
    for name, why in _REFUSED.items():
        if isinstance(value := options.get(name), Tensor) or value:
            raise ValueError(f"{name} is given, but attention_weights cannot apply it: {why}")
    return weights_of(request_of(q, k, k, **options), rows)


@outside_graphs
def weights_of(
    request: Request, rows: Rows | None = None, query_sinks: Tensor | None = None
) -> Tensor:
    """Return a request's weights before any dropout. `query_sinks` are [b, h, rows, 1]."""
    request = normalize(request)
    call = describe(request, trained_in(request), current_settings())
    queries = None if rows is None else _positions(rows, call.params.max_seqlen_q, call.q.device)
    with without_autocast(call):
        sinks = None if call.sinks is None else call.sinks[:, None, None]
        return _softmax(_scores(call, queries), [x for x in (sinks, query_sinks) if x is not None])


def _scores(call: Call, queries: Tensor | None) -> Tensor:
    params = call.params
    count = params.max_seqlen_q if queries is None else queries.numel()
    shape = params.batch_size, params.num_heads, count, params.max_seqlen_kv
    if 0 in shape or not (call.q.numel() and call.k.numel()):
        # The sums of nothing tie the result to the inputs, which get gradients of 0.
        given = (x for x in (call.q, call.k, call.bias) if x is not None)
        return sum(x[:0].to(call.lse_dtype).sum() for x in given) + torch.full(
            shape, -torch.inf, dtype=call.lse_dtype, device=call.q.device
        )
    block = whole(call, queries)
    return scores.compute(call, block, *scores.read_qk(call, block)).values


def _softmax(logits: Tensor, sinks: list[Tensor]) -> Tensor:
    """Take the softmax over the keys and the sinks, and return the keys' part of it."""
    # A row without keys gets a sink of its own, so that its weights are 0 and not NaN.
    is_empty = (logits == -torch.inf).all(3, keepdim=True)
    spare = logits.new_full(is_empty.shape, -torch.inf).masked_fill(is_empty, 0)
    columns = [logits, spare, *(x.to(logits.dtype).expand_as(spare) for x in sinks)]
    return torch.cat(columns, 3).softmax(3)[..., : logits.size(3)].contiguous()


def _positions(rows: Rows, length: int, device: torch.device) -> Tensor:
    """Return the rows as [n] indices from 0 on. To check a tensor on a GPU costs a sync."""
    if isinstance(rows, slice):
        return torch.tensor(range(length)[rows], dtype=torch.int64, device=device)
    given: Any = rows.tolist() if hasattr(rows, "tolist") else rows
    indices = [given] if is_integer(given) else given
    if not isinstance(indices, (list, tuple, range)) or not all(map(is_integer, indices)):
        raise TypeError(f"rows is {rows!r}; expected an index, a slice, or a list of indices")
    for index in indices:
        if not -length <= index < length:
            raise IndexError(f"rows has the index {index}, but there are {length} queries")
    return torch.tensor([index % length for index in indices], dtype=torch.int64, device=device)
