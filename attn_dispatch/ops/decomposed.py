"""A call as PyTorch's plain operations, for a graph that cannot hold our ops, such as ONNX's.

It keeps all of the scores. No line reads a tensor's values or compares a length with a number, so
a graph follows new lengths and sizes.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core import tensors
from attn_dispatch.core.call import lse_dtype
from attn_dispatch.core.errors import as_probability, as_softcap
from attn_dispatch.core.layout import from_rows
from attn_dispatch.core.mask import OPEN, resolve_band
from attn_dispatch.core.mods.evaluation import Evaluation
from attn_dispatch.core.mods.lowering import program_of
from attn_dispatch.core.mods.recorded import compiled
from attn_dispatch.core.precision import widened
from attn_dispatch.core.request import Request
from attn_dispatch.core.sequences import Given
from attn_dispatch.dispatch.describe import given_lengths

ARGUMENTS = frozenset(
    {"q", "k", "v", "bias", "sinks", "alibi_slopes", "attention_mask", "page_table", "mods"}
    | {"seqlens_q", "seqlens_kv", "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"}
    | {"cu_seqlens_q_padded", "cu_seqlens_kv_padded", "qkv_format", "attn_mask_type", "window_size"}
    | {"bottom_right_diagonal", "softcap", "softmax_scale", "dropout_p", "return_lse"}
    | {"return_max_logit", "deterministic", "backend", "seqlens_prefix"}
)
"""It applies these, but for the last three, which only bear on the choice of a kernel."""
_NOT_WHEN_PACKED = frozenset({"bias", "attention_mask", "page_table"})


class _Side(NamedTuple):
    """What is known of each row of the queries or of the keys. All broadcast to [batch, rows]."""

    sequences: Tensor
    positions: Tensor
    ends: Tensor
    """The row's sequence ends here, for a mask that is aligned bottom right."""
    is_padding: Tensor | None


def decomposed(
    request: Request, purpose: str, is_differentiated: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the LSE and the largest logits. `purpose` is named in a refusal."""
    score_mod = None if request.mods is None else request.mods.score_mod
    if is_differentiated and score_mod and program_of(score_mod, torch.float32).has_detach:
        raise NotImplementedError(f"{purpose} cannot take a score_mod that uses detach()")
    q, k, v = _rows_of(request, purpose)
    if is_differentiated:  # ONNX's runtimes choose a precision themselves.
        q, k, v = widened(q), widened(k), widened(v)
    batch, heads, is_packed = q.size(0), q.size(2), request.qkv_format == "thd"
    shape = batch, heads, q.size(1), k.size(1)
    masks = tensors.as_masks(request.attention_mask, request.attn_mask_type, shape, q.device)
    given_q, given_kv = given_lengths(request)
    if request.attn_mask_type.startswith("padding") and request.attention_mask is None:
        _require_lengths(given_q.has_lengths or given_kv.has_lengths, request.attn_mask_type)
    if given_q.cu_seqlens is not None and not given_kv.has_lengths:
        given_kv = given_q
    is_pair = masks.padding_q is not None
    queries = _side(q, given_q, is_packed, masks.padding_q, is_pair)
    keys = _side(k, given_kv, is_packed, masks.padding_kv, is_pair)
    q, k, v = _heads_first(q, queries, heads), *(_heads_first(x, keys, heads) for x in (k, v))

    scale = q.size(3) ** -0.5 if request.softmax_scale is None else request.softmax_scale
    logits, hidden = _logits(
        (q * scale @ k.transpose(2, 3)).to(lse_dtype(q)), request, queries, keys
    )
    hidden += [] if masks.hidden is None else [masks.hidden]
    if hidden:
        logits = logits.masked_fill(reduce(torch.logical_or, hidden), -torch.inf)
    weights, lse = _softmax(logits, request.sinks)
    if request.dropout_p:
        weights = F.dropout(weights, as_probability("dropout_p", request.dropout_p))
    out = from_rows((weights.to(v.dtype) @ v).transpose(1, 2), request.qkv_format)
    return out.to(request.q.dtype).contiguous(), lse, logits.detach().amax((0, 2, 3))


def _rows_of(request: Request, purpose: str) -> tuple[Tensor, Tensor, Tensor]:
    """Check the request, and return q, k and v as rows, with any pages laid end to end."""
    pages, is_packed = request.page_table, request.qkv_format == "thd"
    q, k, v = tensors.as_rows(
        request.q, request.k, request.v, request.qkv_format, pages is not None
    )
    used = [name for name, x in request._asdict().items() if x is not None and x is not False]
    if k.element_size() == 1:
        raise NotImplementedError(f"{purpose} cannot take attention in FP8")
    for name in used:
        if name not in ARGUMENTS or (is_packed and name in _NOT_WHEN_PACKED):
            within = " in format thd" if name in ARGUMENTS else ""
            raise NotImplementedError(f"{purpose} cannot take attention with {name}{within}")
    _require_lengths(not is_packed or request.cu_seqlens_q is not None, "thd")
    if pages is not None:
        k, v = (x[pages.long().clamp(0, x.size(0) - 1)].flatten(1, 2) for x in (k, v))
    return q, k, v


def _require_lengths(has_lengths: bool, option: str) -> None:
    if not has_lengths:
        raise ValueError(f"{option!r} needs the lengths of the sequences")


def _side(x: Tensor, given: Given, is_packed: bool, padding: Tensor | None, is_pair: bool) -> _Side:
    offsets, positions = given.cu_seqlens, torch.arange(x.size(1), device=x.device)[None]
    lengths: Any = given.seqlens if offsets is None else offsets[1:] - offsets[:-1]
    if is_packed:
        starts: Any = offsets if given.cu_seqlens_padded is None else given.cu_seqlens_padded
        sequences = (positions[..., None] >= starts[1:-1]).sum(2)
        positions, ends = positions - starts[sequences], lengths[sequences]
        return _Side(sequences, positions, ends, (positions < 0) | (positions >= ends))
    sequences = torch.arange(x.size(0), device=x.device)[:, None]
    ends = positions[:, -1:] + 1 if lengths is None else lengths[:, None]
    if lengths is not None:
        padding = positions >= ends if padding is None else padding | (positions >= ends)
    if is_pair and padding is not None:
        ends = (positions + 1).where(~padding, 0).amax(1, keepdim=True)
    return _Side(sequences, positions, ends, padding)


def _heads_first(x: Tensor, side: _Side, heads: int) -> Tensor:
    """Return [batch, heads, rows, dim], with 0 in the padding, which may hold NaN."""
    if side.is_padding is not None:
        x = x.masked_fill(side.is_padding[:, :, None, None], 0)
    x = x.transpose(1, 2)
    return x[:, :, None].expand(-1, -1, heads // x.size(1), -1, -1).flatten(1, 2)


def _logits(
    scores: Tensor, request: Request, queries: _Side, keys: _Side
) -> tuple[Tensor, list[Tensor]]:
    """Return the logits, and masks of the pairs that all but a mask tensor hide."""
    of_q = _Side(*(x if x is None else x[:, None, :, None] for x in queries))  # type: ignore[arg-type]
    of_k = _Side(*(x if x is None else x[:, None, None, :] for x in keys))  # type: ignore[arg-type]
    band = resolve_band(request.attn_mask_type, request.window_size, request.bottom_right_diagonal)
    past = of_k.positions - of_q.positions - (of_k.ends - of_q.ends if band.bottom_right else 0)
    hidden = [x.is_padding for x in (of_q, of_k) if x.is_padding is not None]
    hidden += [] if band.left == OPEN else [past < -band.left]
    hidden += [] if band.right == OPEN else [past > band.right]
    hidden += [of_q.sequences != of_k.sequences] if request.qkv_format == "thd" else []
    heads = torch.arange(scores.size(1), device=scores.device)[None, :, None, None]

    if softcap := as_softcap(request.softcap):
        scores = (scores / softcap).tanh() * softcap
    if request.mods is not None:
        mods, captured = compiled(request.mods, scores.dtype), tuple(request.mods.captured)
        at = {"b": of_q.sequences, "h": heads, "q_idx": of_q.positions, "kv_idx": of_k.positions}
        if mods.score is not None:
            modified = Evaluation(mods.score, mods, captured, at | {"score": scores}).result
            scores = modified.to(scores.dtype).expand_as(scores)
        hidden += [] if mods.mask is None else [~Evaluation(mods.mask, mods, captured, at).result]
    if request.bias is not None:
        scores = scores + tensors.as_bias(request.bias, scores.shape, scores.device)  # type: ignore[arg-type]
    if (slopes := request.alibi_slopes) is not None:
        slopes = slopes[heads] if slopes.dim() == 1 else slopes[of_q.sequences, heads]
        scores = scores - slopes.to(scores.dtype) * past.abs()
    return scores, hidden


def _softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weights and the LSE, which are 0 and -inf in a row that has nothing to weigh."""
    if sinks is not None:
        tensors.check_per_head("sinks", sinks, [(logits.size(1),)], logits.device, trainable=True)
        column = sinks.to(logits.dtype)[:, None, None].expand_as(logits[..., :1])
        logits = torch.cat((column, logits), 3)
    is_empty = logits.detach().amax(3, keepdim=True) == -torch.inf
    logits = logits.masked_fill(is_empty, 0)
    weights = logits.softmax(3).masked_fill(is_empty, 0)
    lse = logits.logsumexp(3).masked_fill(is_empty[..., 0], -torch.inf)
    return weights if sinks is None else weights[..., 1:], lse
