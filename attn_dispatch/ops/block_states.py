"""The op that finds the state of each block of a `mask_mod`. Exported programs store its schema."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.backends.unfused.block_states import fill_states
from attn_dispatch.core.mods.checks import check_captured
from attn_dispatch.core.mods.recorded import Recorded, compiled
from attn_dispatch.core.plain import as_plain
from attn_dispatch.dispatch.passes import on_device

BLOCK_SIZES = (16, 32, 64, 128)
"""A kernel evaluates a block as one tile."""

_NAME = "attn_dispatch::block_states"
_SCHEMA = (
    "(str mask_mod, Tensor[] captured, SymInt[] integers, float[] reals, SymInt[] shape, "
    "int[] block_size, Device device) -> Tensor"
)


def _states(
    mask_mod: str,
    captured: list[Tensor],
    integers: list[int],
    reals: list[float],
    shape: list[int],
    block_size: list[int],
    device: torch.device,
) -> Tensor:
    """`shape` is the mask's [b, h, sq, skv]."""
    check_captured(captured, device, is_read=all(shape))
    tensors = tuple(as_plain("a tensor that mask_mod reads", x) for x in captured)
    mods = compiled(Recorded(None, mask_mod, tensors, integers, reals, block_size), torch.float32)
    states = _empty_states(shape, block_size, device)
    if states.numel():
        with on_device(states):
            _filler(device)(states, mods, tensors, shape[2], shape[3])
    return states


def _filler(device: torch.device) -> Callable[..., None]:
    if registry.has_triton(device):
        from attn_dispatch.backends.triton.prepass import blocks

        return blocks.fill_states
    return fill_states


def _empty_states(shape: list[int], block_size: list[int], device: torch.device) -> Tensor:
    blocks = [
        (length + side - 1) // side for length, side in zip(shape[2:], block_size, strict=True)
    ]
    return torch.empty((*shape[:2], *blocks), dtype=torch.int8, device=device)


def _fake_states(*arguments: Any) -> Tensor:
    return _empty_states(*arguments[-3:])


torch.library.define(_NAME, _SCHEMA)
torch.library.impl(_NAME, "CompositeExplicitAutograd", _states)
torch.library.register_fake(_NAME, _fake_states)
block_states = torch.ops.attn_dispatch.block_states.default
