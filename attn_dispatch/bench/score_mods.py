"""The `score_mod`s that a workload can have. We and FlexAttention get the same one."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from attn_dispatch.nn.dot_product import default_alibi_slopes

ScoreModName = Literal["alibi", "softcap", "relative_bias", "trained_relative_bias"]
_CAP, _REACH = 50.0, 128


def score_mod_named(
    name: ScoreModName, heads: int, dtype: torch.dtype, generator: torch.Generator
) -> partial[Tensor]:
    """Return the function. Any tensor that it reads is its keyword `table`, with a row per head."""
    if name == "softcap":
        return partial(_softcap)
    if name == "alibi":
        return partial(_alibi, table=default_alibi_slopes(heads, torch.float32, generator.device))
    table = torch.randn(heads, 2 * _REACH + 1, generator=generator, device=generator.device)
    # With an fp32 table in a 16-bit call, FlexAttention's default tiles overflow shared memory.
    return partial(_relative_bias, table=table.to(dtype))


def table_of(score_mod: Callable[..., Tensor] | None) -> Tensor | None:
    return getattr(score_mod, "keywords", {}).get("table")


def _softcap(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return _CAP * torch.tanh(score / _CAP)


def _alibi(
    score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, table: Tensor
) -> Tensor:
    return score + table[h] * (kv_idx - q_idx)


def _relative_bias(
    score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, table: Tensor
) -> Tensor:
    # With `clamp`, FlexAttention's FLASH back end would refuse this in torch 2.11.
    column = kv_idx - q_idx + _REACH
    column = torch.where(column < 0, 0, torch.where(column > 2 * _REACH, 2 * _REACH, column))
    return score + table[h, column]
