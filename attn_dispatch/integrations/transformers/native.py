"""A layer's call on PyTorch's own SDPA, for a device that no fused backend runs on."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.precision import as_autocast
from attn_dispatch.core.request import Request
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.integrations.native import pytorchs_sdpa
from attn_dispatch.integrations.transformers.dense import Form, hidden_keys

ARGUMENTS = (
    *("q", "k", "v", "qkv_format", "softmax_scale", "dropout_p", "deterministic", "bias"),
    *("attn_mask_type", "window_size", "bottom_right_diagonal", "attention_mask", "seqlens_kv"),
    *("cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"),
)
"""A request with any other argument stays with our own backends."""
_DEFAULTS = tuple(map(Request._field_defaults.get, Request._fields))


def fits_native_sdpa(request: Request) -> bool:
    return all(
        name in ARGUMENTS or value is None or (default is not None and value == default)
        for name, value, default in zip(Request._fields, request, _DEFAULTS, strict=True)
    )


def attend_natively(request: Request, batch_size: int) -> Tensor:
    """Return [b, s, h, d]. The mask is a tensor only where transformers' "sdpa" would make one."""
    q, k, v = request[:3]
    if request.qkv_format == "thd":
        q, k, v = (x.unflatten(0, (batch_size, -1)).transpose(1, 2) for x in (q, k, v))
    queries, keys, is_causal = q.size(2), k.size(2), "causal" in request.attn_mask_type
    extras = request.attention_mask, request.window_size, request.seqlens_kv, request.cu_seqlens_q
    mask = None if request.bias is None else request.bias.to(as_autocast(q).dtype)
    is_plain = all(x is None for x in extras)
    if _are_windows(request, batch_size):
        return _attend_to_each_window(request, q, k, v)
    if is_plain and (not is_causal or (queries == 1 and request.attn_mask_type != "causal")):
        is_causal = False
    elif not is_plain or mask is not None or queries != keys:
        # Of the causal types, the name alone says where the diagonal is.
        is_bottom_right = (
            request.attn_mask_type != "causal"
            if is_causal
            else request.bottom_right_diagonal is not False
        )
        arguments = {**request._asdict(), "bottom_right_diagonal": is_bottom_right}
        form = Form((batch_size, 1, queries, keys), q.dtype, q.device, "")
        hidden, is_causal = hidden_keys(arguments, form, keys, slice(None)), False
        mask = ~hidden if mask is None else torch.where(hidden, -torch.inf, mask)
    out = pytorchs_sdpa(
        q,
        k,
        v,
        mask,
        request.dropout_p,
        is_causal,
        scale=request.softmax_scale,
        enable_gqa=q.size(1) != k.size(1),
    )
    return out.transpose(1, 2)


def _are_windows(request: Request, batch_size: int) -> bool:
    """Tell whether a call is packed as a tower's is, whose dense mask could take gigabytes."""
    others = request.attention_mask, request.window_size, request.bias, request.cu_seqlens_kv
    is_free = request.attn_mask_type == "no_mask" and all(x is None for x in others)
    return is_free and request.cu_seqlens_q is not None and batch_size == 1 and not is_traced()


def _attend_to_each_window(request: Request, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    offsets: Any = request.cu_seqlens_q
    cuts = [end for end in offsets.unique().tolist() if 0 < end < q.size(2)]
    options: Any = {"scale": request.softmax_scale, "enable_gqa": q.size(1) != k.size(1)}
    windows = zip(*(x.tensor_split(cuts, 2) for x in (q, k, v)), strict=True)
    outs = [pytorchs_sdpa(x, y, z, None, request.dropout_p, **options) for x, y, z in windows]
    return torch.cat([out.transpose(1, 2) for out in outs], 1)
