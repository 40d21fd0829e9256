"""`attention()`: check, describe, select, run."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from attn_dispatch.core import tensors
from attn_dispatch.core.call import Call
from attn_dispatch.core.errors import as_finite, as_flag, as_probability, as_softcap, check_choice
from attn_dispatch.core.layout import from_rows, unexpanded
from attn_dispatch.core.mask import MASK_TYPES, as_window
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.sequences import Given, resolve_layout
from attn_dispatch.ops.autograd import run
from attn_dispatch.ops.compiling import outside_graphs
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.history import seqlens_vary
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.reporting import warn_if_slow
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import current_settings

_describe = lru_cache(maxsize=1024)(AttentionParams)
_thread = threading.local()


def last_decision() -> Decision | None:
    """The decision behind this thread's latest `attention()` call."""
    return getattr(_thread, "decision", None)


@outside_graphs
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    qkv_format: str = "bshd",
    attn_mask_type: str = "no_mask",
    window_size: Sequence[int] | None = None,
    bottom_right_diagonal: bool | None = None,
    attention_mask: Tensor | Sequence[Tensor] | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_kv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_kv_padded: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | Sequence[str] | None = None,
) -> Any:
    """Scaled dot-product attention on the fastest backend that can serve the call.

    Args:
        q, k, v: In `qkv_format`: bshd, sbhd, bhsd, or thd for packed tokens. k and v may have
            fewer heads than q, and v another head size.
        attn_mask_type: no_mask, causal (top left), causal_bottom_right, one of those three with
            padding (padding, padding_causal, padding_causal_bottom_right), or arbitrary.
        window_size: (left, right) keys visible around the diagonal; -1 leaves a side open.
        bottom_right_diagonal: Aligns windows and ALiBi for the types that are not causal.
        attention_mask: Boolean, True means hidden: a padding mask, a (query, key) pair of them,
            or a mask that broadcasts to [b, h, sq, skv].
        seqlens_q, seqlens_kv: [b], the valid tokens of right-padded sequences.
        cu_seqlens_q, cu_seqlens_kv: [b + 1], running sums of the lengths. thd needs them.
        cu_seqlens_q_padded, cu_seqlens_kv_padded: [b + 1], storage starts, for thd with gaps.
        max_seqlen_q, max_seqlen_kv: Upper bounds on the lengths. They spare thd a device sync.
        bias: Added to the scaled scores. Broadcasts to [b, h, sq, skv].
        alibi_slopes: [h] or [b, h].
        softcap: Scores become `softcap * tanh(scores / softcap)`, before bias and ALiBi.
        sinks: [h], logits that join each softmax's denominator.
        softmax_scale: Defaults to 1 / sqrt(head size of q).
        dropout_p: The probability of dropping an attention weight.
        deterministic: Use only bitwise reproducible kernels. None follows the environment.
        page_table: [b, pages per sequence]. k and v are then [pages, page size, h_kv, d].
        q_descale, k_descale, v_descale: Factors of FP8 tensors, a scalar or one per KV head.
        backend: A backend, a family, or a list in order of preference. It runs or raises.

    Returns:
        The output in q's format; or a tuple of it, the log-sum-exp ([b, h, sq] or [h, t]) if
        `return_lse`, and the largest score per head if `return_max_logit`.

    Raises:
        ValueError, TypeError: An argument is malformed.
        NoBackendError: The call is valid, but no backend that is allowed can serve it.
    """
    settings = current_settings()
    tensors.check_tensor("q", q)
    device = q.device
    tensors.check_tensor("k", k, device)
    tensors.check_tensor("v", v, device)
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        q, k, v, bias = (_autocast(tensor, dtype) for tensor in (q, k, v, bias))
    q, k, v = tensors.as_rows(q, k, v, qkv_format, paged=page_table is not None)
    heads, heads_kv = q.size(2), k.size(2)

    given_q = Given("q", seqlens_q, cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
    given_kv = Given("kv", seqlens_kv, cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
    packed, has_seqlens = qkv_format == "thd", given_q.has_lengths or given_kv.has_lengths
    check_values = q.is_cpu or (settings.check and _can_sync(q))
    batch_size, queries, keys, same_seqlens = resolve_layout(
        q, k, given_q, given_kv, packed=packed, page_table=page_table, check_values=check_values
    )
    scores_shape = (batch_size, heads, queries.max_length, keys.max_length)

    check_choice("attn_mask_type", attn_mask_type, MASK_TYPES)
    masks = tensors.as_masks(attention_mask, attn_mask_type, scores_shape, device)
    if settings.check and masks.hidden is not None:
        masks = masks._replace(hidden=masks.hidden.detach())  # new, so nothing is known of it
    if attn_mask_type.startswith("padding") and not has_seqlens and attention_mask is None:
        raise ValueError(
            f"attn_mask_type={attn_mask_type!r} needs seqlens_*, cu_seqlens_* or an attention_mask"
        )
    if bias is not None:
        bias = tensors.as_bias(bias, scores_shape, device)
    if alibi_slopes is not None:
        shapes = [(heads,), (batch_size, heads)]
        tensors.check_per_head("alibi_slopes", alibi_slopes, shapes, device)
    if sinks is not None:
        tensors.check_per_head("sinks", sinks, [(heads,)], device, trainable=True)
    scale = (
        q.size(3) ** -0.5 if softmax_scale is None else as_finite("softmax_scale", softmax_scale)
    )
    if scale <= 0:
        q, scale = _fold_sign(q, scale)

    trains_bias, trains_sinks = (x is not None and x.requires_grad for x in (bias, sinks))
    trains = trains_bias or trains_sinks or q.requires_grad or k.requires_grad or v.requires_grad
    params = _describe(
        qkv_dtype=q.dtype,
        kv_dtype=k.dtype,
        qkv_format=qkv_format,
        batch_size=batch_size,
        num_heads=heads,
        num_gqa_groups=heads_kv,
        max_seqlen_q=queries.max_length,
        max_seqlen_kv=keys.max_length,
        head_dim_qk=q.size(3),
        head_dim_v=v.size(3),
        attn_mask_type=attn_mask_type,
        window_size=as_window(window_size),
        bottom_right_diagonal=as_flag("bottom_right_diagonal", bottom_right_diagonal),
        mask_tensor=masks.kind,
        has_seqlens=has_seqlens,
        same_seqlens=same_seqlens and masks.diagonal_is_kept,
        pad_between_seqs=packed and (queries.used is not None or keys.used is not None),
        is_paged=page_table is not None,
        varying_seqlens=q.is_cuda and not packed and seqlens_vary(q.shape, k.shape),
        core_attention_bias_type="no_bias" if bias is None else "post_scale_bias",
        core_attention_bias_shape=None if bias is None else _spell_shape(bias),
        core_attention_bias_requires_grad=trains_bias,
        bias_dtype=None if bias is None else bias.dtype,
        alibi_slopes_shape=None if alibi_slopes is None else alibi_slopes.shape,
        softcap=as_softcap(softcap),
        softmax_type="vanilla" if sinks is None else "learnable",
        sinks_require_grad=trains_sinks,
        attention_dropout=as_probability("dropout_p", dropout_p),
        is_training=trains and torch.is_grad_enabled(),
        deterministic=settings.is_deterministic(as_flag("deterministic", deterministic)),
        return_lse=bool(return_lse),
        return_max_logit=bool(return_max_logit),
    )
    call = Call(
        params,
        scale,
        q,
        k,
        v,
        bias,
        sinks,
        None if alibi_slopes is None else alibi_slopes.reshape(-1, heads),
        *masks,
        queries.starts,
        queries.used,
        keys.starts,
        keys.used,
        page_table,
        tensors.as_descale("q_descale", q_descale, q, heads_kv),
        tensors.as_descale("k_descale", k_descale, k, heads_kv),
        tensors.as_descale("v_descale", v_descale, v, heads_kv),
    )

    decision = _thread.decision = decide(params, Platform.current(device), settings, backend)
    if q.is_cuda:
        warn_if_slow(decision, params)
    chosen = cast(str, decision.backend)
    out, lse, max_logit = run(call, chosen, decision.backward_backend or chosen)

    results = [from_rows(out, qkv_format)]
    if return_lse:
        results.append(lse.squeeze(0) if packed else lse)
    if max_logit is not None:
        results.append(max_logit)
    return results[0] if len(results) == 1 else tuple(results)


def _autocast(tensor: Any, dtype: torch.dtype) -> Any:
    """Cast as SDPA does, which leaves fp64 alone. FP8 stays too: its descale belongs to it."""
    castable = (torch.float32, torch.float16, torch.bfloat16)
    if not isinstance(tensor, Tensor) or tensor.dtype not in castable or tensor.dtype == dtype:
        return tensor
    if tensor.requires_grad or tensor.is_nested or tensor.layout != torch.strided:
        return tensor.to(dtype)
    return unexpanded(tensor).to(dtype).expand(tensor.shape)  # or a bias would grow to full size


def _can_sync(q: Tensor) -> bool:
    return not q.is_meta and not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def _fold_sign(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """Move the sign of a scale into q, exactly: kernels assume a positive one."""
    wide = q if q.element_size() > 1 else q.float()
    return (wide * (-1.0 if scale else 0.0)).to(q.dtype), -scale or 1.0


def _spell_shape(bias: Tensor) -> str:
    return "".join(
        "1" if size == 1 else axis for size, axis in zip(bias.shape, "bhss", strict=True)
    )
