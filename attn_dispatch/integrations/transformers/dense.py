"""Materializing a mask as a tensor, for a model that slices it or computes with it."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.torch_compat.dynamo import at_trace_time


class Form(NamedTuple):
    """A description of the mask tensor that eager attention would have been given."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: torch.device | str
    config_module: str
    """The module of the model's configuration, from which its modeling module is found."""


def hidden_keys(arguments: dict[str, Any], form: Form, used: int, rows: slice) -> Tensor:
    """Return [b, 1, rows, skv], True where these arguments of `attention()` hide a key.

    Only the first `used` keys count. The other rows are never built, as a prompt may be long.
    """
    batch_size, _, q_length, kv_length = form.shape
    queries = torch.arange(q_length, device=form.device)[rows, None]
    keys = torch.arange(kv_length, device=form.device)
    lengths = arguments.get("seqlens_kv")
    ends = used if lengths is None else lengths[:, None, None, None]
    hidden = keys >= ends

    ahead = keys - queries - (ends - q_length if arguments.get("bottom_right_diagonal") else 0)
    left, right = arguments.get("window_size") or (OPEN, OPEN)
    if "causal" in arguments.get("attn_mask_type", ""):
        right = 0
    if left != OPEN:
        hidden = hidden | (ahead < -left)
    if right != OPEN:
        hidden = hidden | (ahead > right)

    mask = arguments.get("attention_mask")
    if (offsets := arguments.get("cu_seqlens_q")) is not None:
        tokens = torch.arange(batch_size * q_length, device=form.device, dtype=offsets.dtype)
        documents = torch.searchsorted(offsets, tokens, right=True) - 1
        if mask is not None:  # It has a row for each document.
            mask = mask[documents, tokens - offsets[documents]].view(batch_size, q_length)
        documents = documents.view(batch_size, 1, q_length)
        hidden = hidden | _widened(documents[:, :, rows, None] != documents[:, :, None], kv_length)
    if mask is not None:
        mask = mask if mask.dim() == 4 else mask[:, None, None]
        mask = mask if mask.size(2) == 1 else mask[:, :, rows]
        hidden = hidden | (mask if mask.size(3) == 1 else _widened(mask, kv_length))
    return hidden.expand(batch_size, -1 if hidden.dim() == 4 else 1, queries.size(0), kv_length)


def as_bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask to eager attention's additive one, which all models understand."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)


@at_trace_time
def has_attention_interface(config_module: str) -> bool:
    """Tell whether the model with this configuration uses the attention interface at all."""
    layers = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    return hasattr(layers, "ALL_ATTENTION_FUNCTIONS")


def _widened(hidden: Tensor, kv_length: int) -> Tensor:
    """Pad a mask to `kv_length` keys, hiding a static cache's unused slots."""
    return torch.nn.functional.pad(hidden, (0, kv_length - hidden.size(3)), value=True)
