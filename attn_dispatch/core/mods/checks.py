"""Checking that a request's mods fit its call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_dispatch.core.mods.recorded import Mods, Recorded, compiled
from attn_dispatch.core.tensors import check_tensor

_READABLE = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
_NAME = "a tensor that score_mod, mask_mod or block_mask reads"


def checked_mods(
    recorded: Recorded,
    trained: Sequence[bool],
    scores_shape: Sequence[int],
    is_packed: bool,
    device: torch.device,
    float_dtype: torch.dtype,
) -> Mods:
    check_captured(recorded.captured, device, is_read=all(scores_shape))
    if recorded.blocks:
        _check_block_mask(recorded.captured[-1], recorded.blocks, scores_shape, is_packed)
    return compiled(recorded, float_dtype, trained)


def check_captured(tensors: Sequence[Tensor], device: torch.device, is_read: bool) -> None:
    for tensor in tensors:
        check_tensor(_NAME, tensor, device)
        if tensor.dtype not in _READABLE:
            raise TypeError(f"{_NAME} is a {tensor.dtype}; expected one of {_READABLE}")
        if is_read and not tensor.numel():
            raise ValueError(f"{_NAME} has shape {list(tensor.shape)}, and so no element")


def _check_block_mask(
    states: Tensor, blocks: Sequence[int], scores_shape: Sequence[int], is_packed: bool
) -> None:
    """A mask of other lengths is most likely a mistake. Packed lengths are only upper bounds."""
    sides, lengths, fixed_axes = blocks[:2], blocks[2:4], blocks[4:]
    counts = tuple(-(-length // max(side, 1)) for length, side in zip(lengths, sides, strict=True))
    if states.dtype != torch.int8 or states.shape[2:] != counts or min(sides) < 1:
        raise ValueError("block_mask has states that do not fit it; build it with a from_ method")
    shape = *states.shape[:2], *lengths
    pairs = list(zip(shape, scores_shape, strict=True))
    broadcasts = all(
        size == wanted or (size == 1 and axis not in fixed_axes)
        for axis, (size, wanted) in enumerate(pairs[:2])
    )
    covers = all(size >= wanted if is_packed else size == wanted for size, wanted in pairs[2:])
    if not (broadcasts and covers):
        raise ValueError(
            f"block_mask was built for [b, h, sq, skv] = {list(shape)}; "
            f"expected {list(scores_shape)}, or 1 for b or h if its function does not use that"
        )
