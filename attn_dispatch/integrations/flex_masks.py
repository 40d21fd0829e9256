"""Converting between PyTorch's `BlockMask` and ours."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.mods.recorded import CLEAR, HIDDEN, MIXED, MaskMod, record
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import count_writes
from attn_dispatch.core.tracing import is_captured, is_traced

_ANY_LENGTH = 1 << 30
"""PyTorch takes a mask with blocks of this size for sequences of any length."""


class _Lists(NamedTuple):
    """The fields of PyTorch's mask that `BlockMask.from_flex` reads."""

    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None
    seq_lengths: tuple[int, int]
    BLOCK_SIZE: tuple[int, int]
    mask_mod: MaskMod


class _Conversion(NamedTuple):
    key: tuple[Any, ...]
    tensors: list[Tensor]
    """They are kept alive, so that no other tensor takes an id in the key."""
    mask: BlockMask


_conversions: WeakKeyDictionary[flex.BlockMask, _Conversion] = WeakKeyDictionary()


def converted(mask: flex.BlockMask, scores: tuple[int, int, int, int]) -> BlockMask:
    """Return our form of PyTorch's mask, for scores of [b, h, sq, skv].

    A program may assign to a mask's fields, write to its lists, or change what its `mask_mod`
    reads. An eager call reuses the last conversion if it can see that none of that has happened.
    """
    device = mask.kv_indices.device
    # A graph must read the lists again on every run.
    if is_traced() or is_captured(device):
        return _convert(mask, scores)
    given = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    lists = [x for x in given if x is not None]
    writes = [count_writes(x) for x in lists]
    if None in writes:
        return _convert(mask, scores)
    rule = record(None, mask.mask_mod, device)
    tensors = [*lists, *rule.captured]
    key = (
        *(rule.mask_mod, rule.integers, rule.reals, [id(x) for x in tensors], writes),
        *(tuple(mask.seq_lengths), tuple(mask.BLOCK_SIZE), scores),
        # Autograd cannot save what inference mode made, and another stream may not have finished.
        torch.is_inference_mode_enabled(),
        private.raw_stream(device.index) if device.type == "cuda" else None,
    )
    known = _conversions.get(mask)
    if known is None or known.key != key:
        known = _conversions[mask] = _Conversion(key, tensors, _convert(mask, scores))
    return known.mask


def _convert(mask: flex.BlockMask, scores: tuple[int, int, int, int]) -> BlockMask:
    sides = mask.BLOCK_SIZE
    lengths = scores[2:] if sides[0] == sides[1] == _ANY_LENGTH else mask.seq_lengths
    used = scores[0], scores[1], -(-lengths[0] // sides[0])
    listed = _cropped(mask.kv_num_blocks, mask.kv_indices, used)
    full: tuple[Tensor | None, Tensor | None] = None, None
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _cropped(mask.full_kv_num_blocks, mask.full_kv_indices, used)
    elif mask.mask_mod is flex.noop_mask:
        full = listed
    lists: Any = _Lists(*listed, *full, lengths, sides, mask.mask_mod)
    return BlockMask.from_flex(lists)


def _cropped(counts: Tensor, indices: Tensor, used: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """Drop the sequences, heads and rows that a call lacks, which PyTorch's kernels never read."""
    missing, (batch, heads, rows) = (None,) * (4 - indices.dim()), used
    return counts[missing][:batch, :heads, :rows], indices[missing][:batch, :heads, :rows]


def as_flex(
    mask: BlockMask,
    mask_mod: MaskMod,
    lanes: tuple[int, int],
    sides: tuple[int, int],
    has_full_blocks: bool,
) -> flex.BlockMask:
    """Return PyTorch's form of a mask, for [b, h] lanes, in blocks that are multiples of ours."""
    states, lengths = mask.states, (mask.seqlen_q, mask.seqlen_kv)
    for length, side, own in zip(lengths, sides, mask.block_size, strict=True):
        states = _merged(states.mT, length, side, side // own)
    states = states.expand(*lanes, -1, -1)
    mixed = _listed(states == MIXED if has_full_blocks else states != HIDDEN)
    full = _listed(states == CLEAR) if has_full_blocks else (None, None)
    return flex.BlockMask.from_kv_blocks(*mixed, full[0], full[1], sides, mask_mod, lengths)


def _merged(states: Tensor, length: int, side: int, count: int) -> Tensor:
    """Join each `count` blocks of the last axis. To PyTorch, pairs past the end are hidden."""
    groups = F.pad(states, (0, -states.size(3) % count)).unflatten(3, (-1, count))
    overhangs = torch.arange(groups.size(3), device=states.device) >= length // side
    hidden = (groups & HIDDEN).amax(4).masked_fill(overhangs, HIDDEN)
    return (groups & CLEAR).amax(4) | hidden


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of marked blocks in each row, and all indices with theirs first."""
    marks = blocks.to(torch.int8).contiguous()
    return marks.sum(3, dtype=torch.int32), marks.argsort(dim=3, descending=True, stable=True).int()
