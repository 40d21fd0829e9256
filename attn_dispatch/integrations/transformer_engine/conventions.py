"""TransformerEngine's default device, and the arguments that it ignores."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.tensors import check_integer
from attn_dispatch.nn.parameters import Device
from attn_dispatch.nn.te_arguments import te_mask_type

Lengths = dict[str, Any]
"""Some of the `cu_seqlens_*` and `max_seqlen_*` arguments, by name."""


def as_device(device: Device = "cuda") -> torch.device:
    """Resolve TransformerEngine's default, "cuda", which without a GPU is torch's default."""
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return torch.get_default_device()
    return torch.device(device)


def passed_on(arguments: Mapping[str, Any], *handled: str) -> dict[str, Any]:
    """Return a constructor's `locals()`, without those that are not for its base class."""
    return {name: x for name, x in arguments.items() if name not in ("self", "__class__", *handled)}


def diagonal_of(attn_mask_type: str, bottom_right_diagonal: bool | None) -> bool | None:
    """Drop the diagonal under a causal type, which decides it whatever was asked for."""
    return None if "causal" in te_mask_type(attn_mask_type) else bottom_right_diagonal


def masking_of(
    mask_type: str,
    qkv_format: str,
    attention_type: str,
    has_cache: bool,
    mask: Any,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_kv: int | None,
) -> tuple[Any, Lengths]:
    """Return the mask and the lengths that TransformerEngine's fused kernels would apply."""
    dense_mask = mask if mask_type == "arbitrary" else None
    if has_cache:
        return dense_mask, {"max_seqlen_q": max_seqlen_q} if qkv_format == "thd" else {}
    if qkv_format == "thd":
        return dense_mask, {
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_q_padded": _unless_same(cu_seqlens_q_padded, cu_seqlens_q),
            "cu_seqlens_kv_padded": _unless_same(cu_seqlens_kv_padded, cu_seqlens_kv),
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_kv": max_seqlen_kv,
        }
    if "padding" not in mask_type:
        return dense_mask, {}
    is_self = attention_type == "self"
    if is_self and (cu_seqlens_q is None) != (cu_seqlens_kv is None) and _is_of_tokens(mask):
        mask = mask, mask
    is_pair = isinstance(mask, (tuple, list)) and len(mask) == 2
    covers_keys = cu_seqlens_kv is not None or (is_self and not is_pair)
    if mask is not None and not (cu_seqlens_q is not None and covers_keys):
        if is_pair:
            mask = _overruled(mask[0], cu_seqlens_q), _overruled(mask[1], cu_seqlens_kv)
        return mask, {}
    return None, {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": cu_seqlens_kv}


def holds_numbers(mask: Any) -> bool:
    """Tell whether a mask, or one of a pair, is a tensor that is not boolean."""
    if isinstance(mask, Tensor):
        return mask.dtype != torch.bool
    return isinstance(mask, (tuple, list)) and any(map(holds_numbers, mask))


def as_our_mask(mask: Any, mask_type: str) -> Any:
    """Convert the core's other masks: numbers, where all but 0 hide, and [b, 1, s] for padding."""
    if isinstance(mask, Tensor):
        if mask.dim() == 3 and "padding" in mask_type:
            mask = mask.squeeze(1)
        return mask if mask.dtype == torch.bool else mask != 0
    if not isinstance(mask, (tuple, list)) or len(mask) != 2:
        return mask  # It gets its error from the checks.
    of_queries = as_our_mask(mask[0], mask_type)
    return of_queries, of_queries if mask[0] is mask[1] else as_our_mask(mask[1], mask_type)


def _is_of_tokens(mask: Any) -> bool:
    """Tell a padding mask, with any axes of size 1 after the batch, from one over the scores."""
    return isinstance(mask, Tensor) and mask.dim() > 1 and mask.shape[1:-1].numel() == 1


def _overruled(mask: Any, offsets: Any) -> Any:
    """Return the padding mask of the queries or the keys, made from their offsets if given."""
    if offsets is None or not isinstance(mask, Tensor):
        return mask
    check_integer("cu_seqlens", offsets, mask.device)
    return torch.arange(mask.size(-1), device=mask.device) >= offsets.diff()[:, None]


def _unless_same(padded: Tensor | None, offsets: Tensor | None) -> Tensor | None:
    """Megatron may pass one tensor as both, which need not rule out kernels that take no gaps."""
    return None if padded is offsets else padded
