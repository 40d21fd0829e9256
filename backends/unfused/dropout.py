"""Dropout that a block can regenerate: a hash of one random word per query and one per key."""

import torch
from torch import Tensor

from attn_dispatch.backends.unfused.blocks import Block
from attn_dispatch.core.call import Call

_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1
_ODD_MULTIPLIERS = (0x7FEB352D, 0x2C1B3C6D)


def draw_state(call: Call) -> Tensor | None:
    """[batch, rows + keys, heads, 1], from the device's generator and without a sync."""
    if not call.params.attention_dropout:
        return None
    batch, rows, heads, _ = call.q.shape
    shape = batch, rows + call.keys.max_length, heads, 1
    return torch.randint(_INT32_MIN, _INT32_MAX, shape, dtype=torch.int32, device=call.q.device)


def factors(call: Call, block: Block, state: Tensor) -> Tensor:
    """[b, h, n, m]: 0 for a dropped weight and 1 / (1 - p) for a kept one."""
    rows, probability = call.q.size(1), call.params.attention_dropout
    per_key = block.cut(state[:, rows:].permute(0, 2, 3, 1))
    bits = block.queries.read(state[:, :rows], torch.int32) + per_key
    for multiplier in _ODD_MULTIPLIERS:
        bits ^= (bits >> 16) & 0xFFFF
        bits *= multiplier
    kept = bits >= _INT32_MIN + int(probability * 2**32)
    return kept.to(call.lse_dtype) / (1 - probability)
