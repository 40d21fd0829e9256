"""Textbook attention, one sequence at a time. It shares no code with the backends."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_SCORES_AT_ONCE = 1 << 27


class Answer(NamedTuple):
    out: Tensor
    lse: Tensor
    max_logit: Tensor


class _Span(NamedTuple):
    batch: int
    start: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, :, self.start : self.start + self.length]


def textbook_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    qkv_format: str = "bshd",
    attn_mask_type: str = "no_mask",
    window_size: Sequence[int] | None = None,
    bottom_right_diagonal: bool | None = None,
    attention_mask: Any = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    page_table: Tensor | None = None,
    dropout_p: float = 0.0,
    kept: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    **lengths: Any,
) -> Answer:
    """Compute `attention()` differentiably in q's dtype, for valid calls without descales.

    With dropout, `kept` is [b, h, sq, skv] and True for each weight that is not dropped.
    The mods are called as they are, on indices that broadcast against each other.
    """
    if dropout_p and kept is None:
        raise ValueError("dropout_p is not 0; the oracle needs to be told which weights are kept")
    spans_q, spans_kv = spans_of(q, k, qkv_format, page_table, **lengths)
    axes = "bshd" if qkv_format == "thd" else qkv_format
    q = torch.einsum(f"{axes}->bhsd", q[None] if qkv_format == "thd" else q)
    if page_table is None:
        k, v = (
            torch.einsum(f"{axes}->bhsd", x[None] if qkv_format == "thd" else x) for x in (k, v)
        )
    else:
        pages = page_table.long().clamp(0, k.size(0) - 1)
        k, v = (x[pages].flatten(1, 2).transpose(1, 2) for x in (k, v))
    heads = q.size(1)

    left, right = window_size or (-1, -1)
    bottom_right = bottom_right_diagonal is not False
    if "causal" in attn_mask_type:
        right, bottom_right = 0, attn_mask_type.endswith("bottom_right")
    scale = q.size(3) ** -0.5 if softmax_scale is None else softmax_scale
    sink = q.new_full((heads,), -torch.inf) if sinks is None else sinks.to(q.dtype)

    out = q.new_zeros(*q.shape[:3], v.size(3))
    lse = sink[:, None].expand(q.shape[:3]).clone()
    max_logit = q.new_full((heads,), -torch.inf)
    h = torch.arange(heads, device=q.device)[:, None, None]
    visible = None if block_mask is None else block_mask.to_dense()
    for index, (span_q, span_kv) in enumerate(zip(spans_q, spans_kv, strict=True)):
        i = torch.arange(span_q.length, device=q.device)[:, None]
        j = torch.arange(span_kv.length, device=q.device)
        hidden, ends = _mask_of(attention_mask, attn_mask_type, index, i, j)
        past = j - i - (ends[1] - ends[0] if bottom_right else 0)
        hidden = hidden | ((past < -left) & (left >= 0)) | ((past > right) & (right >= 0))
        b = h.new_full((1,), index)
        if mask_mod is not None:
            hidden = hidden | ~torch.as_tensor(mask_mod(b, h, i, j), device=q.device)
        if visible is not None:
            hidden = hidden | ~_cut(visible, index, i, j)
        modify = None if score_mod is None else partial(_modified, score_mod, b, i, j)
        added = q.new_zeros(heads, 1, 1)
        if bias is not None:
            added = added + _cut(bias if bias.element_size() > 1 else bias.float(), index, i, j)
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[index]
            added = added - slopes[:, None, None] * past.abs()
        hidden = hidden.expand(heads, span_q.length, span_kv.length)

        # Rows that take no part are zeroed, so that NaN in them cannot spread through 0 * NaN.
        unused_q, unused_kv = hidden.all(2)[..., None], hidden.all(1)[..., None]
        q_i = span_q.of(q).masked_fill(unused_q, 0)
        k_i, v_i = (
            span_kv.of(x).repeat_interleave(heads // x.size(1), 0).masked_fill(unused_kv, 0)
            for x in (k, v)
        )
        factors = q.new_ones(heads, 1, 1) if kept is None else _cut(kept, index, i, j).to(q.dtype)
        per_head = q_i, k_i, v_i, added.to(q.dtype), hidden, sink, factors / (1 - dropout_p), h
        if hidden.numel() <= _SCORES_AT_ONCE:
            answer = _attend(*per_head, scale, softcap, modify)
        else:
            answers = [
                checkpoint(_attend, *head, scale, softcap, modify, use_reentrant=False)
                for head in zip(*(x.split(1) for x in per_head), strict=True)
            ]
            answer = Answer(*map(torch.cat, zip(*answers, strict=True)))
        span_q.of(out).copy_(answer.out.masked_fill(unused_q, 0))
        span_q.of(lse).copy_(answer.lse)
        max_logit = torch.maximum(max_logit, answer.max_logit)

    out = torch.einsum(f"bhsd->{axes}", out)
    return Answer(out[0], lse[0], max_logit) if qkv_format == "thd" else Answer(out, lse, max_logit)


def _modified(
    score_mod: Callable[..., Any], b: Tensor, i: Tensor, j: Tensor, scores: Tensor, h: Tensor
) -> Tensor:
    result = score_mod(scores, b, h, i, j)
    return torch.as_tensor(result, device=scores.device).to(scores.dtype).expand_as(scores)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    added: Tensor,
    hidden: Tensor,
    sink: Tensor,
    dropout: Tensor,
    h: Tensor,
    scale: float,
    softcap: float | None,
    modify: Callable[[Tensor, Tensor], Tensor] | None,
) -> Answer:
    scores = q @ k.mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if modify is not None:
        scores = modify(scores, h)
    scores = (scores + added).masked_fill(hidden, -torch.inf)
    logits = torch.cat((scores, sink[:, None, None].expand(*scores.shape[:2], 1)), dim=2)
    empty = (logits == -torch.inf).all(2, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    out = (logits.softmax(2).masked_fill(empty, 0)[..., :-1] * dropout) @ v
    lse = logits.logsumexp(2).masked_fill(empty[..., 0], -torch.inf)
    if not scores.numel():
        return Answer(out, lse, torch.full_like(sink, -torch.inf))
    return Answer(out, lse, scores.detach().amax((1, 2)))


def spans_of(
    q: Tensor, k: Tensor, qkv_format: str = "bshd", page_table: Tensor | None = None, **lengths: Any
) -> tuple[list[_Span], list[_Span]]:
    """Locate each sequence's queries and keys. Pages count as laid end to end."""
    inherits = all(lengths.get(name) is None for name in ("cu_seqlens_kv", "seqlens_kv"))
    side_kv = "q" if inherits and lengths.get("cu_seqlens_q") is not None else "kv"
    kv_format = qkv_format if page_table is None else "bshd"
    return _spans(q, "q", qkv_format, lengths), _spans(k, side_kv, kv_format, lengths)


def _spans(tensor: Tensor, side: str, axes: str, arguments: dict[str, Any]) -> list[_Span]:
    seqlens, offsets = arguments.get(f"seqlens_{side}"), arguments.get(f"cu_seqlens_{side}")
    if offsets is not None:
        seqlens = offsets.diff()
    sizes = dict(zip(axes, tensor.shape, strict=True))
    lengths = [sizes["s"]] * sizes["b"] if seqlens is None else seqlens.tolist()
    if axes != "thd":
        return [_Span(index, 0, length) for index, length in enumerate(lengths)]
    padded = arguments.get(f"cu_seqlens_{side}_padded")
    starts: Any = offsets if padded is None else padded
    return [_Span(0, *span) for span in zip(starts[:-1].tolist(), lengths, strict=True)]


def _mask_of(
    mask: Any, mask_type: str, index: int, i: Tensor, j: Tensor
) -> tuple[Tensor, list[int]]:
    """Return what a mask tensor hides in one sequence, and where its queries and keys end."""
    ends = [i.numel(), j.numel()]
    if mask is None:
        return torch.zeros((), dtype=torch.bool, device=i.device), ends
    if isinstance(mask, Tensor):
        is_padding = mask.dim() == 2 and mask_type != "arbitrary"
        return _cut(mask[:, None, None] if is_padding else mask, index, i, j), ends
    padded = [
        part[index if part.size(0) > 1 else 0].flatten()[:end]
        for part, end in zip(mask, ends, strict=True)
    ]
    ends = [max((~part).nonzero().flatten().tolist(), default=-1) + 1 for part in padded]
    return padded[0][:, None] | padded[1], ends


def _cut(tensor: Tensor, index: int, i: Tensor, j: Tensor) -> Tensor:
    tensor = tensor[(None,) * (4 - tensor.dim())]
    return tensor[index if tensor.size(0) > 1 else 0, :, : i.numel(), : j.numel()]
