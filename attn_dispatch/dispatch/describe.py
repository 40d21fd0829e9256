"""Checking a request, and reducing it to the `Call` that backends read."""

from functools import lru_cache

from torch import Tensor

from attn_dispatch.core import tensors
from attn_dispatch.core.call import Call, lse_dtype
from attn_dispatch.core.errors import as_flag, as_probability, as_softcap, check_choice
from attn_dispatch.core.mask import MASK_TYPES, as_window
from attn_dispatch.core.mods.checks import checked_mods
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.request import Request, Trained
from attn_dispatch.core.sequences import Given, resolve_layout, resolve_prefix
from attn_dispatch.core.torch_compat.transforms import is_mapped
from attn_dispatch.core.tracing import is_captured
from attn_dispatch.selection.history import seqlens_vary
from attn_dispatch.selection.settings import Settings

_params = lru_cache(maxsize=1024)(AttentionParams)


def describe(request: Request, trained: Trained, settings: Settings) -> Call:
    """Return the call of a normalized request, or raise if an argument is malformed.

    Its tensors must be plain ones, as from `plain_request`, or a transform's.
    """
    qkv_format, mask_type = request.qkv_format, request.attn_mask_type
    bias, slopes, sinks = request.bias, request.alibi_slopes, request.sinks
    pages = request.page_table
    q, k, v = tensors.as_rows(request.q, request.k, request.v, qkv_format, paged=pages is not None)
    device, heads, heads_kv = q.device, q.size(2), k.size(2)

    given_q, given_kv = given_lengths(request)
    packed, has_seqlens = qkv_format == "thd", given_q.has_lengths or given_kv.has_lengths
    may_check = q.is_cpu or (settings.check and can_sync(q))
    check_values = may_check and not has_mapped_lengths(request)
    batch_size, queries, keys, same_seqlens = resolve_layout(
        q, k, given_q, given_kv, packed=packed, page_table=pages, check_values=check_values
    )
    if (prefix := request.seqlens_prefix) is not None:
        prefix = resolve_prefix(prefix, pages, keys, check_values)
    scores_shape = (batch_size, heads, queries.max_length, keys.max_length)

    check_choice("attn_mask_type", mask_type, MASK_TYPES)
    masks = tensors.as_masks(request.attention_mask, mask_type, scores_shape, device)
    if settings.check and masks.hidden is not None:
        masks = masks._replace(hidden=masks.hidden.detach())  # so that nothing cached is used
    if mask_type.startswith("padding") and not has_seqlens and request.attention_mask is None:
        raise ValueError(
            f"attn_mask_type={mask_type!r} needs seqlens_*, cu_seqlens_* or an attention_mask"
        )
    if bias is not None:
        bias = tensors.as_bias(bias, scores_shape, device)
    if slopes is not None:
        tensors.check_per_head("alibi_slopes", slopes, [(heads,), (batch_size, heads)], device)
    if sinks is not None:
        tensors.check_per_head("sinks", sinks, [(heads,)], device, trainable=True)
    q_descale = tensors.as_descale("q_descale", request.q_descale, q, heads_kv)
    k_descale = tensors.as_descale("k_descale", request.k_descale, k, heads_kv)
    mods = None
    if request.mods is not None:
        flags = [trained.anything and x for x in trained.captured]
        mods = checked_mods(request.mods, flags, scores_shape, packed, device, lse_dtype(q))

    params = _params(
        qkv_dtype=q.dtype,
        kv_dtype=k.dtype,
        descale_per_head=_is_per_head(q_descale) or _is_per_head(k_descale),
        qkv_format=qkv_format,
        batch_size=batch_size,
        num_heads=heads,
        num_gqa_groups=heads_kv,
        max_seqlen_q=queries.max_length,
        max_seqlen_kv=keys.max_length,
        head_dim_qk=q.size(3),
        head_dim_v=v.size(3),
        attn_mask_type=mask_type,
        window_size=as_window(request.window_size),
        bottom_right_diagonal=as_flag("bottom_right_diagonal", request.bottom_right_diagonal),
        mask_tensor=masks.kind,
        has_seqlens=has_seqlens,
        has_seqlens_q=given_q.has_lengths,
        same_seqlens=same_seqlens and masks.diagonal_is_kept,
        pad_between_seqs=packed and (queries.used is not None or keys.used is not None),
        is_paged=pages is not None,
        varying_seqlens=q.is_cuda and not packed and seqlens_vary(q.shape, k.shape),
        core_attention_bias_type="no_bias" if bias is None else "post_scale_bias",
        core_attention_bias_shape=None if bias is None else _spell_shape(bias),
        core_attention_bias_requires_grad=trained.bias,
        bias_dtype=None if bias is None else bias.dtype,
        alibi_slopes_shape=None if slopes is None else slopes.shape,
        softcap=as_softcap(request.softcap),
        softmax_type="vanilla" if sinks is None else "learnable",
        sinks_require_grad=trained.sinks,
        attention_dropout=as_probability("dropout_p", request.dropout_p),
        is_training=trained.anything,
        deterministic=settings.is_deterministic(as_flag("deterministic", request.deterministic)),
        return_lse=bool(request.return_lse),
        return_max_logit=bool(request.return_max_logit),
        has_score_mod=mods is not None and mods.score is not None,
        score_mod_requires_grad=mods is not None and any(mods.trained),
        has_mask_mod=mods is not None and mods.mask is not None,
        batch_invariant=settings.is_batch_invariant(request.batch_invariant),
        has_shared_prefix=prefix is not None,
    )
    return Call(
        params,
        q.size(3) ** -0.5 if request.softmax_scale is None else float(request.softmax_scale),
        q,
        k,
        v,
        bias,
        sinks,
        None if slopes is None else slopes.reshape(-1, heads),
        *masks,
        queries.starts,
        queries.used,
        keys.starts,
        keys.used,
        pages,
        q_descale,
        k_descale,
        tensors.as_descale("v_descale", request.v_descale, v, heads_kv),
        prefix_lengths=prefix,
        captured=() if request.mods is None else tuple(request.mods.captured),
        mods=mods,
    )


def given_lengths(of: Request) -> tuple[Given, Given]:
    return (
        Given("q", of.seqlens_q, of.cu_seqlens_q, of.cu_seqlens_q_padded, of.max_seqlen_q),
        Given("kv", of.seqlens_kv, of.cu_seqlens_kv, of.cu_seqlens_kv_padded, of.max_seqlen_kv),
    )


def has_mapped_lengths(request: Request) -> bool:
    """Tell whether lengths or pages differ between the samples of a `vmap`, and cannot be read."""
    of_q, of_kv = given_lengths(request)
    return any(map(is_mapped, (*of_q, *of_kv, request.page_table, request.seqlens_prefix)))


def _is_per_head(descale: Tensor | None) -> bool:
    return descale is not None and descale.numel() > 1


def can_sync(q: Tensor) -> bool:
    return not (q.is_meta or is_captured(q.device) or is_mapped(q))


def _spell_shape(bias: Tensor) -> str:
    return "".join(
        "1" if size == 1 else axis for size, axis in zip(bias.shape, "bhss", strict=True)
    )
