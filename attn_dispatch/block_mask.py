"""`BlockMask`: a mask that is built once, and tells every layer which blocks it can skip."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core.call import lse_dtype
from attn_dispatch.core.errors import as_integer
from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.mods.evaluation import Evaluation, inputs_at
from attn_dispatch.core.mods.recorded import (
    CLEAR,
    HIDDEN,
    MIXED,
    MaskMod,
    Recorded,
    ScoreMod,
    compiled,
    is_used,
    record,
    varies_with,
)
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.ops.block_states import BLOCK_SIZES, block_states

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask as FlexBlockMask

BlockSize = int | Sequence[int]
"""It is the number of queries and of keys in a block, or a pair of the two."""

_WORD_BITS, _WORDS = 64, 2
_GROUP = _WORDS * _WORD_BITS
_GATHER_BITS = 0x0102040810204080
"""Multiplying eight bytes of 0 or 1 by this gathers their bits in the highest byte."""


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """A mask, together with the state of each block of it: hidden, clear or mixed.

    Kernels skip hidden blocks, and compute the mask only in mixed ones. Build one with a `from_`
    method. Of its fields only `seqlen_q`, `seqlen_kv` and `block_size` are public.
    """

    seqlen_q: int
    seqlen_kv: int
    block_size: tuple[int, int]
    states: Tensor
    transcript: str
    captured: tuple[Tensor, ...]
    integers: tuple[int, ...]
    reals: tuple[float, ...]
    fixed_axes: tuple[int, ...] = ()
    """Along these, even a size of 1 does not broadcast, as the function would leave its states."""

    @classmethod
    def from_mask_mod(
        cls,
        mask_mod: MaskMod,
        seqlen_q: int,
        seqlen_kv: int,
        *,
        batch_size: int | None = None,
        num_heads: int | None = None,
        block_size: BlockSize = 128,
        device: torch.device | str | int | None = None,
    ) -> "BlockMask":
        """Build the mask of a function, without ever storing a value for each pair.

        The mask copies the tensors that the function reads, so later writes do not change it.

        Args:
            mask_mod: `mask_mod(b, h, q_idx, kv_idx)` returns True where the key is visible.
            batch_size, num_heads: Each is needed only if the function uses b or h.
            block_size: Each side is 16, 32, 64 or 128.
            device: It defaults to that of the tensors that the function reads, or else to PyTorch's
                default device.
        """
        lengths = as_integer("seqlen_q", seqlen_q, 0), as_integer("seqlen_kv", seqlen_kv, 0)
        sides = _as_pair(block_size)
        if sides[0] not in BLOCK_SIZES or sides[1] not in BLOCK_SIZES:
            raise ValueError(f"block_size is {block_size}; expected sides among {BLOCK_SIZES}")
        if not callable(mask_mod):
            raise TypeError(f"mask_mod is a {type(mask_mod).__name__}; expected a function")
        place = torch.empty(0, device=device).device
        recorded: Any = record(None, mask_mod, place)
        if device is None and len(recorded.captured) > 0:
            place = recorded.captured[0].device
        lanes = (
            _lanes("b", "batch_size", batch_size, recorded),
            _lanes("h", "num_heads", num_heads, recorded),
        )
        text, captured, integers, reals = recorded[1:5]
        lists = list(captured), list(integers), list(reals)
        states = block_states(text, *lists, [*lanes, *lengths], list(sides), place)
        # An expanded axis stays so, as it may stand for all the queries.
        copies = tuple([unexpanded(x).clone().expand(x.shape) for x in captured])
        fixed = tuple([axis for axis in (0, 1) if varies_with("bh"[axis], text, captured)])
        return cls(*lengths, sides, states, text, copies, integers, reals, fixed)

    @classmethod
    def from_dense(
        cls,
        *,
        visible: Tensor | None = None,
        hidden: Tensor | None = None,
        block_size: BlockSize = 128,
    ) -> "BlockMask":
        """Build the mask of a boolean [sq, skv], [h, sq, skv] or [b, h, sq, skv] tensor.

        Pass it as `visible` if True means so, as in SDPA, or else as `hidden`. The mask keeps a
        copy with one bit for each pair.
        """
        if (visible is None) == (hidden is None):
            raise TypeError("from_dense takes either visible= or hidden=")
        name, dense = ("hidden", hidden) if visible is None else ("visible", visible)
        dense = _with_four_axes(name, dense, (torch.bool,))
        words = _packed(dense)
        rule = partial(_bit_at, ~words if visible is None else words)
        batch, heads, queries, keys = dense.shape
        return cls.from_mask_mod(
            rule, queries, keys, batch_size=batch, num_heads=heads, block_size=block_size
        )

    @classmethod
    def from_blocks(
        cls,
        indices: Tensor,
        seqlen_q: int,
        seqlen_kv: int,
        *,
        counts: Tensor | None = None,
        block_size: BlockSize = 128,
        mask_mod: MaskMod | None = None,
    ) -> "BlockMask":
        """Build a mask from the blocks of keys that each block of queries sees, with no sync.

        Args:
            indices: Integers of [b, h, query blocks, n], where b and h may be 1 or left out. They
                may repeat and come in any order. One that names no block, such as -1, is ignored.
            counts: [b, h, query blocks]. If given, only this many of each row's indices count.
            block_size: Any size. Multiples of 128 are the fastest.
            mask_mod: It hides more pairs within the listed blocks.
        """
        lengths = as_integer("seqlen_q", seqlen_q, 0), as_integer("seqlen_kv", seqlen_kv, 0)
        sides = _as_pair(block_size)
        listed = _listed(indices, counts, lengths, sides)
        states = torch.where(listed, CLEAR if mask_mod is None else MIXED, HIDDEN).to(torch.int8)
        return _of_states(states, mask_mod, lengths, sides)

    @classmethod
    def from_flex(cls, block_mask: "FlexBlockMask") -> "BlockMask":
        """Convert a `BlockMask` of PyTorch's FlexAttention, with no sync."""
        if not hasattr(block_mask, "kv_num_blocks"):
            raise TypeError(
                f"block_mask is a {type(block_mask).__name__}; expected PyTorch's BlockMask"
            )
        lengths, sides = block_mask.seq_lengths, _as_pair(block_mask.BLOCK_SIZE)
        mixed = _listed(block_mask.kv_indices, block_mask.kv_num_blocks, lengths, sides)
        states = torch.where(mixed, MIXED, HIDDEN)
        if block_mask.full_kv_indices is not None:
            full = block_mask.full_kv_indices, block_mask.full_kv_num_blocks
            states = torch.where(_listed(*full, lengths, sides), CLEAR, states)
        return _of_states(states.to(torch.int8), block_mask.mask_mod, lengths, sides)

    @property
    def shape(self) -> torch.Size:
        """[b, h, sq, skv], with 1 for b or h if the mask is the same along it."""
        return torch.Size((*self.states.shape[:2], self.seqlen_q, self.seqlen_kv))

    @property
    def device(self) -> torch.device:
        return self.states.device

    def to(self, device: torch.device | str | int) -> "BlockMask":
        """Return the mask on another device, with all the tensors that it reads."""
        captured = tuple(x.to(device) for x in self.captured)
        return replace(self, states=self.states.to(device), captured=captured)

    def to_dense(self) -> Tensor:
        """Return a boolean tensor of the mask's shape, which is True where the key is visible."""
        batch, heads, queries, keys = self.shape
        sequences, rows, columns = (
            torch.arange(size, device=self.device) for size in (batch, queries, keys)
        )
        if not self.shape.numel():
            return self.states.new_empty(self.shape, dtype=torch.bool)
        mods: Any = compiled(_recorded(self), torch.float32)
        inputs = inputs_at(sequences, heads, rows[None], columns[None])
        return Evaluation(mods.mask, mods, self.captured, inputs).result.expand(self.shape).clone()

    def density(self) -> float:
        """Return the share of the blocks that are not hidden. It waits for the device."""
        return float((self.states != HIDDEN).float().mean())

    def __repr__(self) -> str:
        sizes = f"shape={list(self.shape)}, block_size={self.block_size}"
        return f"BlockMask({sizes}, device='{self.device}')"


torch.export.register_dataclass(BlockMask, serialized_type_name="attn_dispatch.BlockMask")
torch.serialization.add_safe_globals([BlockMask])


def mods_of(
    q: Tensor, score_mod: ScoreMod | None, mask_mod: MaskMod | None, block_mask: BlockMask | None
) -> Recorded | None:
    """Return `Request.mods` for these arguments of `attention()`."""
    if score_mod is None and mask_mod is None and block_mask is None:
        return None
    if not isinstance(q, Tensor):  # It may be jagged or a DTensor, which is checked later.
        check_tensor("q", q)
    if block_mask is None:
        return record(score_mod, mask_mod, q.device, lse_dtype(q))
    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"block_mask is a {type(block_mask).__module__}.{type(block_mask).__name__}; expected "
            "an attn_dispatch.BlockMask, such as from BlockMask.from_flex or BlockMask.from_dense"
        )
    both = record(score_mod, mask_mod, q.device, lse_dtype(q), _recorded(block_mask))
    # The other function may hide pairs in any block.
    states = block_mask.states if mask_mod is None else block_mask.states | HIDDEN
    lengths = block_mask.seqlen_q, block_mask.seqlen_kv
    blocks = *block_mask.block_size, *lengths, *block_mask.fixed_axes
    return Recorded(*both[:2], (*both.captured, states), both.integers, both.reals, blocks)


def _recorded(mask: BlockMask) -> Recorded:
    return Recorded(None, mask.transcript, mask.captured, mask.integers, mask.reals)


def _of_states(
    states: Tensor, mask_mod: MaskMod | None, lengths: Sequence[int], sides: tuple[int, int]
) -> BlockMask:
    """Return the mask in which `mask_mod` decides within the mixed blocks, and nowhere else."""

    def rule(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        state = states[b, h, q_idx // sides[0], kv_idx // sides[1]]
        if mask_mod is None:
            return state == CLEAR
        return (state == CLEAR) | ((state == MIXED) & mask_mod(b, h, q_idx, kv_idx))

    recorded: Any = record(None, rule, states.device)
    return BlockMask(lengths[0], lengths[1], sides, states, *recorded[1:5])


def _lanes(index: str, name: str, given: int | None, recorded: Any) -> int:
    """Return the size of the mask's batch or head axis."""
    size = None if given is None else as_integer(name, given, 0)
    if not is_used(index, recorded.mask_mod):
        return 1
    if size is None:
        raise ValueError(f"mask_mod uses {index}, so the block mask needs {name}")
    return size


def _as_pair(block_size: BlockSize) -> tuple[int, int]:
    sides = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sides) != 2:
        raise TypeError(f"block_size is {block_size}; expected a number, or (queries, keys)")
    return as_integer("block_size", sides[0], 1), as_integer("block_size", sides[1], 1)


def _with_four_axes(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    check_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is a {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if not 2 <= tensor.dim() <= 4:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected 2 to 4 axes")
    return tensor[(None,) * (4 - tensor.dim())]


def _listed(
    indices: Tensor, counts: Tensor | None, lengths: Sequence[int], sides: tuple[int, int]
) -> Tensor:
    """Return [b, h, query blocks, key blocks], True for each block that is listed."""
    rows, columns = -(-lengths[0] // sides[0]), -(-lengths[1] // sides[1])
    given = _with_four_axes("indices", indices, (torch.int32, torch.int64))
    if given.size(2) != rows:
        raise ValueError(
            f"indices has shape {list(indices.shape)}; expected a row for each of {rows} blocks "
            f"of {sides[0]} queries"
        )
    is_block = (given >= 0) & (given < columns)
    if counts is not None:
        check_tensor("counts", counts)
        if counts.shape != indices.shape[:-1]:
            raise ValueError(
                f"counts has shape {list(counts.shape)}; expected {list(indices.shape[:-1])}"
            )
        is_block = is_block & (torch.arange(given.size(3), device=given.device) < counts[..., None])
    with_spare = given.new_zeros((*given.shape[:3], columns + 1), dtype=torch.bool)
    return with_spare.scatter(3, given.where(is_block, columns).long(), True)[..., :columns]


def _packed(dense: Tensor) -> Tensor:
    """Return int64 [b, h, sq, groups, 2]. A tile of keys lies in one group, which is read once."""
    spare = _GROUP - dense.size(3) % _GROUP
    padded = F.pad(dense.to(torch.uint8), (0, spare))
    as_bytes = (padded.flatten().view(torch.int64) * _GATHER_BITS >> 56).to(torch.uint8)
    return as_bytes.view(torch.int64).view(*padded.shape[:3], padded.size(3) // _GROUP, _WORDS)


def _bit_at(words: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    group = kv_idx // _GROUP
    low, high = words[b, h, q_idx, group, 0], words[b, h, q_idx, group, 1]
    word = torch.where(kv_idx & _WORD_BITS == 0, low, high)
    return (word >> (kv_idx % _WORD_BITS) & 1).bool()
