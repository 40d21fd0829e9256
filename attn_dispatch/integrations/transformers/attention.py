"""The attention function that transformers' layers call."""

from typing import Any

import torch
from torch import Tensor, nn

from attn_dispatch.core.errors import warn
from attn_dispatch.core.layout import unexpanded
from attn_dispatch.functional import attention
from attn_dispatch.integrations.transformers import documents
from attn_dispatch.integrations.transformers.structure import NAME, Structure

_REFUSED = ("indices", "block_indices", "head_mask", "cache")
"""What some models leave to the attention function, and which changes the result."""


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Structure | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From [b, h, s, d] to [b, s, h, d], and no weights."""
    for name in _REFUSED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"attn_implementation={NAME!r} cannot apply {name}")
    if kwargs.get("output_attentions"):
        warn(f"{NAME!r} gives no attention weights; use attn_implementation='eager' for them", 2)

    structure, bias = attention_mask, position_bias
    if not isinstance(structure, Structure):
        if structure is not None and structure.is_floating_point():
            bias = structure if bias is None else bias + structure
        structure = _structure_of(module, structure, kwargs)
    structure = _with_documents(structure, query, bias is not None, kwargs)

    q, k, v, stored = query, key, value, key.shape[2]
    if (keys := structure.used_keys(stored)) < stored:
        k, v, bias = k[:, :, :keys], v[:, :, :keys], None if bias is None else bias[..., :keys]
    if is_packed := "cu_seqlens_q" in structure.arguments:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out = attention(
        q,
        k,
        v,
        qkv_format="thd" if is_packed else "bhsd",
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap or None,
        sinks=s_aux,
        softmax_scale=scaling,
        dropout_p=dropout,
        deterministic=kwargs.get("deterministic") or None,
        **structure.arguments,
    )
    out = out.unflatten(0, (query.size(0), -1)) if is_packed else out.transpose(1, 2)
    return out.contiguous(), None


def _structure_of(module: nn.Module, mask: Tensor | None, kwargs: dict[str, Any]) -> Structure:
    """For a mask that the model or its user made, which says all, or for none."""
    if mask is None:
        is_causal, size = kwargs.get("is_causal"), kwargs.get("sliding_window")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask_type = "causal_bottom_right" if is_causal else "no_mask"
        window = (size - 1, size - 1) if size else None
        return Structure({"attn_mask_type": mask_type, "window_size": window})
    if mask.is_floating_point():
        return Structure({})
    return Structure({"attention_mask": unexpanded(mask)[(None,) * (4 - mask.dim())] == 0})


def _with_documents(
    structure: Structure, query: Tensor, has_bias: bool, kwargs: dict[str, Any]
) -> Structure:
    """The mask function hears of documents only if there is no cache and no `attention_mask`."""
    offsets, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if offsets is None and not (structure.may_pack and positions is not None):
        return structure
    source: Any = positions if offsets is None else offsets
    if structure.packed is not None and structure.packed[0] is source:
        packed = structure.packed[1]
    else:
        packed = _split(structure, query, has_bias, kwargs)
        if _may_keep(kwargs):
            structure.packed = source, packed
    return packed


def _may_keep(kwargs: dict[str, Any]) -> bool:
    """A compiled layer without a cache may be checkpointed, and then must change no object."""
    is_compiling = torch.compiler.is_compiling()
    return not (is_compiling and torch.is_grad_enabled()) or bool(kwargs.get("use_cache"))


def _split(
    structure: Structure, query: Tensor, has_bias: bool, kwargs: dict[str, Any]
) -> Structure:
    batch_size, _, length, _ = query.shape
    offsets, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if offsets is None:
        if positions is None or positions.shape not in ((1, length), (batch_size, length)):
            return structure.but()  # of a grid, say
        starts = documents.starts_from_positions(structure, positions, batch_size)
    elif has_bias or structure.mask is not None or structure.lengths is not None:
        starts = documents.starts_from_offsets(offsets, batch_size, length)
    else:
        rest = (kwargs.get(x) for x in ("cu_seq_lens_k", "max_length_q", "max_length_k"))
        return documents.as_packed(structure, offsets, *rest)
    if has_bias or not _may_keep(kwargs):
        return documents.mask_between(structure, starts)
    return documents.split_at(structure, starts)
