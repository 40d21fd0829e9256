"""A call, spelled as the arguments of PyTorch's SDPA that give the same result."""

from typing import Any

import torch

from attn_dispatch.backends.unfused import scores
from attn_dispatch.backends.unfused.blocks import whole
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.params import FP8_DTYPES
from attn_dispatch.selection.decision import Decision

FEATURES = frozenset(
    {"lengths", "packed", "padding_mask", "arbitrary_mask", "bias", "dropout", "deterministic"}
)
"""SDPA has these, or takes them as a mask."""


def obstacle_to(call: Call, decision: Decision) -> str:
    """Say why a call cannot be timed beside SDPA, or nothing if it can."""
    if call.q.is_meta or not (call.q.numel() and call.k.numel()):
        return "it has no values"
    if decision.context_parallel:
        return "it is a piece of a context-parallel call"
    others = sorted(features_of(call) - FEATURES) + ["fp8"] * (call.k.dtype in FP8_DTYPES)
    return f"SDPA has no {', '.join(others)}" if others else ""


def sdpa_arguments(call: Call) -> dict[str, Any]:
    """Return SDPA's arguments, as new leaves. Packed sequences become a padded batch."""
    params, block, mask = call.params, whole(call), None
    rows = block.queries, block.keys, block.keys
    q, k, v = (
        side.read(x, x.dtype) if params.is_packed else x.transpose(1, 2)
        for side, x in zip(rows, (call.q, call.k, call.v), strict=True)
    )
    left, right, bottom_right = params.band
    is_plain = left == OPEN and right == 0 and features_of(call) <= {"dropout", "deterministic"}
    is_causal = is_plain and (not bottom_right or q.size(2) == k.size(2))
    sees_all = is_plain and bottom_right and q.size(2) == 1
    if not (is_causal or sees_all) and (hidden := scores.hidden(call, block)) is not None:
        mask = ~hidden[(None,) * (4 - hidden.dim())]
    if call.bias is not None:
        mask = call.bias if mask is None else torch.where(mask, call.bias, -torch.inf)
        mask = mask.detach().requires_grad_(call.bias.requires_grad)
    if params.is_packed:  # Some libraries round their offsets up with empty sequences.
        is_used = call.queries.lengths(params.batch_size, q.device) > 0
        q, k, v, mask = (_kept(x, is_used) for x in (q, k, v, mask))
    query, key, value = (x.detach().requires_grad_(params.is_training) for x in (q, k, v))
    return {
        "query": query,
        "key": key,
        "value": value,
        "attn_mask": mask,
        "dropout_p": params.attention_dropout,
        "is_causal": is_causal,
        "scale": call.scale,
        "enable_gqa": q.size(1) != k.size(1),
    }


def _kept(x: Any, is_used: torch.Tensor) -> Any:
    """Leave out the rows of empty sequences, unless all share one row or all are empty."""
    if x is None or x.size(0) == 1 or not is_used.any():
        return x
    return x.detach()[is_used].requires_grad_(x.requires_grad)
