"""`Request`: the arguments of `attention()` as they were given, before any check."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

CAST, TRAINABLE = 4, 5
"""How many of a request's leading fields autocast applies to, and how many can be trained."""


class Request(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    attention_mask: Tensor | Sequence[Tensor] | None = None
    seqlens_q: Tensor | None = None
    seqlens_kv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    page_table: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    qkv_format: str = "bshd"
    attn_mask_type: str = "no_mask"
    window_size: Sequence[int] | None = None
    bottom_right_diagonal: bool | None = None
    softcap: float | None = None
    softmax_scale: float | None = None
    dropout_p: float = 0.0
    deterministic: bool | None = None
    return_lse: bool = False
    return_max_logit: bool = False
    backend: str | Sequence[str] | None = None


def amended(request: Request, **changes: Any) -> Request:
    """`_replace`, whose result Dynamo cannot carry over a graph break in torch 2.11."""
    fields = zip(Request._fields, request, strict=True)
    values: list[Any] = [changes.get(name, value) for name, value in fields]
    return Request(*values)


class Trained(NamedTuple):
    """What needs a gradient. Inside an op the tensors no longer tell."""

    anything: bool
    bias: bool
    sinks: bool


def trained_in(request: Request) -> Trained:
    bias = getattr(request.bias, "requires_grad", False)
    sinks = getattr(request.sinks, "requires_grad", False)
    qkv = request.q.requires_grad or request.k.requires_grad or request.v.requires_grad
    return Trained((qkv or bias or sinks) and torch.is_grad_enabled(), bias, sinks)


def draw_seed(device: torch.device) -> Tensor:
    """`Call.seed`, from the device's generator and without a sync."""
    return torch.randint(2**62, (4,), device=device)
