"""The mods of conformance cases. Between them they read tensors by every kind of index."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.block_mask import BlockMask

Normal = Callable[..., Tensor]
"""Given sizes, it draws a tensor of unit normal values on the call's device."""

_REACH = 20


def score_arguments(form: random.Random, normal: Normal, scores: Sequence[int]) -> dict[str, Any]:
    batch, heads, queries, keys = scores
    function, shape = form.choice(
        [
            (_relative_bias, (heads, 2 * _REACH + 1)),
            (_gated_by_key, (batch, keys)),
            (_scaled_by_query, (heads, queries)),
        ]
    )
    return {"score_mod": partial(function, table=normal(*shape))}


def mask_arguments(
    form: random.Random, normal: Normal, scores: Sequence[int], is_built: bool
) -> dict[str, Any]:
    """Draw a `mask_mod`, or a `block_mask` that is built from one."""
    batch, heads, queries, keys = scores
    side = 128 if max(queries, keys) > 256 else 32
    levels = normal(batch, heads, -(-queries // side), -(-keys // side)).round()
    documents = (normal(batch, max(queries, keys)) > 2.2).cumsum(1)
    rules = [partial(_by_level, levels, side), partial(_same_document, documents), _dilated]
    mask_mod: Any = form.choice(rules)
    if not is_built:
        return {"mask_mod": mask_mod}
    sizes: dict[str, Any] = {"batch_size": batch, "num_heads": heads, "device": levels.device}
    block_size: Any = form.choice([(16, 32), 64, 128])
    mask = BlockMask.from_mask_mod(mask_mod, queries, keys, block_size=block_size, **sizes)
    return {"block_mask": mask}


def _relative_bias(
    score: Tensor, _b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, table: Tensor
) -> Tensor:
    return score + table[h, (kv_idx - q_idx).clamp(-_REACH, _REACH)]


def _gated_by_key(
    score: Tensor, b: Tensor, _h: Tensor, _q_idx: Tensor, kv_idx: Tensor, table: Tensor
) -> Tensor:
    return 4 * torch.tanh(score / 4) * torch.sigmoid(table[b, kv_idx])


def _scaled_by_query(
    score: Tensor, _b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, table: Tensor
) -> Tensor:
    scaled = score * (1 + table[h, q_idx] / 8)
    return torch.where((q_idx + kv_idx) % 7 == 3, -torch.inf, scaled)


def _by_level(
    levels: Tensor, side: int, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor
) -> Tensor:
    """Each block is clear, hidden or mixed."""
    level = levels[b, h, q_idx // side, kv_idx // side]
    return (level > 0) | ((level == 0) & ((q_idx ^ kv_idx) % 3 != 1))


def _same_document(
    documents: Tensor, b: Tensor, _h: Tensor, q_idx: Tensor, kv_idx: Tensor
) -> Tensor:
    return documents[b, q_idx] == documents[b, kv_idx]


def _dilated(_b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    distance = (q_idx - kv_idx).abs()
    return (distance < 40 * (h + 1)) & (distance % 3 != 2)
