"""The masks that a workload can have as a `mask_mod`. We and FlexAttention get the same one."""

from abc import abstractmethod
from math import prod
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from attn_dispatch import recipes
from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.mods.recorded import MaskMod
from attn_dispatch.selection.conditions import IS_NUMBER, Record

Size = Annotated[int, Field(gt=0, lt=2**31), IS_NUMBER]
"""A positive size that fits the 32 bits in which the kernels count tokens."""
_Sizes = Annotated[tuple[Size, ...], Field(min_length=1)]
_BLOCK = 128


class Mask(Record):
    """A mask of as many keys as queries, which is the same for every sequence."""

    varies_by_head: ClassVar[bool] = False

    @abstractmethod
    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod: ...

    @abstractmethod
    def visible_pairs(self, tokens: int) -> int:
        """Count them for one head of one sequence."""

    def block_mask(self, tokens: int, heads: int, device: torch.device) -> BlockMask:
        mask_mod = self.mask_mod(tokens, heads, device)
        return BlockMask.from_mask_mod(mask_mod, tokens, tokens, device=device)

    def fitted(self, tokens: int) -> int:
        """Return the nearest length that suits the mask, and raise if none does."""
        return tokens

    def scaled_down(self, divisor: int) -> Self:
        return self


class Causal(Mask):
    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod:
        return lambda b, h, q_idx, kv_idx: kv_idx <= q_idx

    def visible_pairs(self, tokens: int) -> int:
        return _triangle(tokens)


class PrefixLM(Mask):
    kind: Literal["prefix_lm"]
    prefix: Size

    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod:
        return recipes.prefix_lm(self.prefix)

    def visible_pairs(self, tokens: int) -> int:
        return _triangle(tokens) + _triangle(min(self.prefix, tokens) - 1)

    def scaled_down(self, divisor: int) -> Self:
        return self.model_copy(update={"prefix": max(self.prefix // divisor, 1)})


class _Segments(Mask):
    lengths: _Sizes

    def fitted(self, tokens: int) -> int:
        return sum(self.lengths)

    def scaled_down(self, divisor: int) -> Self:
        lengths = tuple(max(length // divisor, 1) for length in self.lengths)
        return self.model_copy(update={"lengths": lengths})

    def _ids(self, device: torch.device) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths, dtype=torch.int32)).to(device)


class Documents(_Segments):
    """Each document is causal, and sees no other."""

    kind: Literal["documents"]

    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod:
        ids = self._ids(device)
        return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (ids[q_idx] == ids[kv_idx])

    def visible_pairs(self, tokens: int) -> int:
        return sum(map(_triangle, self.lengths))


class SharedPrefix(_Segments):
    """The first length is the prefix's, and the others are the answers'."""

    kind: Literal["shared_prefix"]

    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod:
        return recipes.shared_prefix(self._ids(device))

    def visible_pairs(self, tokens: int) -> int:
        return sum(map(_triangle, self.lengths)) + self.lengths[0] * sum(self.lengths[1:])


class Neighbourhood(Mask):
    kind: Literal["neighbourhood"]
    shape: _Sizes
    window: _Sizes

    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod:
        return recipes.neighbourhood(self.shape, self.window)

    def visible_pairs(self, tokens: int) -> int:
        return tokens * prod(self.window)

    def fitted(self, tokens: int) -> int:
        recipes.neighbourhood(self.shape, self.window)  # It checks the sizes.
        return prod(self.shape)

    def scaled_down(self, divisor: int) -> Self:
        shape = _shrunk(self.shape, divisor)
        axes = zip(self.window, shape, self.shape, strict=True)
        window = tuple(-(-width * new // old) for width, new, old in axes)
        return self.model_copy(update={"shape": shape, "window": window})


class SlidingTiles(Mask):
    kind: Literal["sliding_tiles"]
    tiles: _Sizes
    """The number of tiles along each axis."""
    tile_tokens: Size
    window: _Sizes

    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod:
        # In tile order, the mask does not depend on a tile's shape.
        tile = (self.tile_tokens, *[1] * (len(self.tiles) - 1))
        shape = self.tiles[0] * self.tile_tokens, *self.tiles[1:]
        return recipes.sliding_tiles(shape, tile, self.window)

    def visible_pairs(self, tokens: int) -> int:
        return tokens * prod(self.window) * self.tile_tokens

    def fitted(self, tokens: int) -> int:
        recipes.sliding_tiles(self.tiles, 1, self.window)  # It checks the sizes.
        return prod(self.tiles) * self.tile_tokens

    def scaled_down(self, divisor: int) -> Self:
        return self.model_copy(update={"tile_tokens": max(self.tile_tokens // divisor, 1)})


class ChosenBlocks(Mask):
    """In each head, each block of 128 queries sees its own block of keys and some random ones."""

    kind: Literal["chosen_blocks"]
    blocks: Size
    varies_by_head: ClassVar[bool] = True

    def mask_mod(self, tokens: int, heads: int, device: torch.device) -> MaskMod:
        indices = self._indices(tokens, heads).to(device)
        chosen = indices.new_zeros(*indices.shape[:2], indices.size(1), dtype=torch.int32)
        chosen.scatter_(2, indices, 1)
        return lambda b, h, q_idx, kv_idx: chosen[h, q_idx // _BLOCK, kv_idx // _BLOCK] == 1

    def block_mask(self, tokens: int, heads: int, device: torch.device) -> BlockMask:
        return BlockMask.from_blocks(self._indices(tokens, heads).to(device), tokens, tokens)

    def visible_pairs(self, tokens: int) -> int:
        return tokens * self.blocks * _BLOCK

    def fitted(self, tokens: int) -> int:
        return max(tokens // _BLOCK, self.blocks) * _BLOCK

    def scaled_down(self, divisor: int) -> Self:
        return self.model_copy(update={"blocks": max(self.blocks // divisor, 1)})

    def _indices(self, tokens: int, heads: int) -> Tensor:
        rows = tokens // _BLOCK
        merits = torch.rand(heads, rows, rows, generator=torch.Generator().manual_seed(0))
        return (merits + torch.eye(rows)).topk(self.blocks).indices


NamedMask = Annotated[
    PrefixLM | Documents | SharedPrefix | Neighbourhood | SlidingTiles | ChosenBlocks,
    Field(discriminator="kind"),
]


def _triangle(side: int) -> int:
    return side * (side + 1) // 2


def _shrunk(shape: tuple[int, ...], divisor: int) -> tuple[int, ...]:
    """Halve the longest axis until the grid is about `divisor` times smaller."""
    sizes = list(shape)
    for _ in range(divisor.bit_length() - 1):
        longest = sizes.index(max(sizes))
        sizes[longest] = max(sizes[longest] // 2, 1)
    return tuple(sizes)
