"""The attention function that transformers' layers call."""

import sys
from functools import cache
from typing import Any

from torch import Tensor, nn

from attn_dispatch.block_mask import mods_of
from attn_dispatch.core.errors import warn
from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.request import Request
from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.functional import attend
from attn_dispatch.integrations import SCOPES
from attn_dispatch.integrations.invariance import ADDITIVE_MASK, refuse_if_batch_invariant
from attn_dispatch.integrations.native import takes_native_sdpa
from attn_dispatch.integrations.transformers.native import attend_natively, fits_native_sdpa
from attn_dispatch.integrations.transformers.packing import (
    warn_of_other_layers,
    with_documents,
)
from attn_dispatch.integrations.transformers.paged_step import STEP
from attn_dispatch.integrations.transformers.structure import NAME, Structure
from attn_dispatch.integrations.transformers.weights import are_collected, with_weights

_REFUSED = ("indices", "block_indices", "head_mask", "cache")
"""What some models leave to the attention function, and which changes the result."""
_UNUSUAL = frozenset((*_REFUSED, "output_attentions", STEP))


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
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend over [b, h, s, d] tensors. Return the output as [b, s, h, d], and any weights.

    `s_aux` is a sink for each head, and `sinks` one for each query, as [b, h, s, 1].
    """
    gives_weights = are_collected()
    if not _UNUSUAL.isdisjoint(kwargs):
        gives_weights |= bool(kwargs.get("output_attentions"))
        if STEP in kwargs:
            _refuse_unusual(kwargs | {"cache": None})
            if gives_weights:
                warn(f"{NAME!r} gives no attention weights in generate_batch", 2)
            _refuse_any({"position_bias": position_bias, "sinks": sinks}, " in generate_batch")
            request = kwargs[STEP].request_of(module.layer_idx, query, key, value, attention_mask)
            request = request._replace(
                sinks=s_aux,
                alibi_slopes=alibi_slopes,
                softcap=softcap or None,
                softmax_scale=scaling,
                dropout_p=dropout,
            )
            return attend(request, SCOPES)[None].contiguous(), None
        _refuse_unusual(kwargs)
    structure, bias, all_keys = attention_mask, position_bias, key
    if not isinstance(structure, Structure):
        if structure is not None and structure.is_floating_point():
            refuse_if_batch_invariant(ADDITIVE_MASK)
            bias = structure if bias is None else bias + structure
        structure = _structure_of(module, structure, kwargs)
    elif structure.cut_from is not None:
        structure = _kept_queries(*structure.cut_from, module, key, kwargs)

    if structure.keys is not None and (keys := structure.used_keys(stored := key.size(2))) < stored:
        key, value = key[:, :, :keys], value[:, :, :keys]
        bias = None if bias is None else bias[..., :keys]
    structure = with_documents(structure, module, query, key, bias, kwargs)
    arguments = structure.arguments_for_call()
    if (function := structure.function) is not None:
        if function.fits(query, key):
            arguments = {"mods": mods_of(query, None, None, function.block_mask)}
        else:
            arguments = {"attention_mask": structure.hidden(slice(None))}
    q, k, v = query, key, value
    if is_packed := "cu_seqlens_q" in arguments:
        warn_of_other_layers(module, kwargs)
        q, k, v = _as_tokens(q), _as_tokens(k), _as_tokens(v)
    request = Request(
        q,
        k,
        v,
        bias,
        s_aux,
        alibi_slopes,
        qkv_format="thd" if is_packed else "bhsd",
        softcap=softcap or None,
        softmax_scale=scaling,
        dropout_p=dropout,
        deterministic=kwargs.get("deterministic") or None,
        return_lse=sinks is not None,
        **arguments,
    )
    if sinks is not None:
        out, lse = attend(request, SCOPES)
        out = _with_query_sinks(out, lse, sinks, query.size(0))
    elif not query.is_cuda and takes_native_sdpa(query.device) and fits_native_sdpa(request):
        out = attend_natively(request, query.size(0))
    elif is_packed:
        out = attend(request, SCOPES).unflatten(0, (query.size(0), -1))
    else:
        out = attend(request, SCOPES).transpose(1, 2)
    if gives_weights:
        return with_weights(out.contiguous(), request, (query, key, value), sinks, all_keys.size(2))
    return out.contiguous(), None


def _as_tokens(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _with_query_sinks(out: Tensor, lse: Tensor, sinks: Tensor, batch_size: int) -> Tensor:
    """Scale each output by the share of the softmax that its sink leaves to the keys."""
    if out.dim() == 3:
        out = out.unflatten(0, (batch_size, -1))
        lse = lse.unflatten(1, (batch_size, -1)).transpose(0, 1)
    else:
        out = out.transpose(1, 2)
    if sinks.dim() != 4 or sinks.size(3) != 1:
        raise NotImplementedError(f"sinks has shape {tuple(sinks.shape)}; expected [b, h, s, 1]")
    return (out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(out.dtype)


def _refuse_unusual(kwargs: dict[str, Any]) -> None:
    _refuse_any({name: kwargs.get(name) for name in _REFUSED})


def _refuse_any(options: dict[str, Any], where: str = "") -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"attn_implementation={NAME!r} cannot apply {name}{where}")


def _kept_queries(
    whole: Structure, rows: slice, module: nn.Module, k: Tensor, kwargs: dict[str, Any]
) -> Structure:
    """Find the documents among all queries, and only then keep the rows that the model kept."""
    k = k[:, :, : whole.used_keys(k.size(2))]
    like_q = k[:, :, :1].expand(-1, -1, whole.shape[2], -1)
    hidden = with_documents(whole, module, like_q, k, None, kwargs).hidden(rows)
    return Structure({"attention_mask": unexpanded(hidden)}, form=whole.form)


def _structure_of(module: nn.Module, mask: Tensor | None, kwargs: dict[str, Any]) -> Structure:
    """Describe a mask tensor, which says all, or else follow the layer's own settings."""
    if mask is None:
        is_causal, size = kwargs.get("is_causal"), kwargs.get("sliding_window")
        if is_causal is None:
            is_causal = _is_causal(module)
        mask_type = "causal_bottom_right" if is_causal else "no_mask"
        window = (size - 1, size - 1) if size else None
        return Structure({"attn_mask_type": mask_type, "window_size": window})
    if mask.is_floating_point():
        return Structure({})
    return Structure({"attention_mask": unexpanded(mask)[(None,) * (4 - mask.dim())] == 0})


def _is_causal(module: nn.Module) -> bool:
    """Tell whether a layer that was given no mask is causal.

    Eager attention never reads `is_causal`, so stock models get it wrong unnoticed: BridgeTower,
    which takes no other attention, and Kosmos-2 in 5.17, in a layer that is no decoder's.
    """
    if not getattr(module, "is_causal", True):
        return False
    return _is_trusted(type(module).__module__, getattr(module, "is_decoder", True) is not False)


@at_trace_time
def _is_trusted(source: str, may_decode: bool) -> bool:
    is_stock = source.startswith("transformers.models.")
    return not is_stock or (may_decode and _takes_fused_attention(source))


@cache
def _takes_fused_attention(source: str) -> bool:
    kinds = [x for x in vars(sys.modules[source]).values() if isinstance(x, type)]
    flags = "_supports_sdpa", "_supports_flash_attn"
    return any(getattr(kind, flag, False) for kind in kinds for flag in flags)
