"""Common masks, each as a `mask_mod` for `attention()`, `BlockMask` or FlexAttention.

A kernel computes what depends on only one index once per row or column. So each recipe does its
arithmetic on one index at a time, and leaves only comparisons for the pairs.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core.errors import as_integer
from attn_dispatch.core.mods.recorded import MaskMod
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.core.tracing import is_traced

__all__ = [
    "neighbourhood",
    "prefix_lm",
    "shared_prefix",
    "sliding_tiles",
    "tile_order",
    "tree_drafts",
]

_MOST_AXES = 3


def prefix_lm(prefix_length: int | Tensor) -> MaskMod:
    """Return a causal mask in which every query also sees the whole prefix.

    Args:
        prefix_length: One length, or [b] with one for each sequence.
    """
    lengths = _checked_lengths(prefix_length)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        last = _length_of(lengths, b) - 1
        return kv_idx <= torch.where(q_idx < last, last, q_idx)

    return mask_mod


def shared_prefix(answer_ids: Tensor) -> MaskMod:
    """Return a causal mask in which several answers see one prefix, but not each other.

    Args:
        answer_ids: [s] or [b, s]. It is 0 for the tokens of the prefix, and any other number for
            those of an answer.
    """
    _check_table("answer_ids", answer_ids)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        of_query, of_key = _read(answer_ids, b, q_idx), _read(answer_ids, b, kv_idx)
        return (kv_idx <= q_idx) & ((of_key == 0) | (of_key == of_query))

    return mask_mod


def tree_drafts(parents: Tensor, prefix_length: int | Tensor = 0) -> MaskMod:
    """Return a mask in which each draft token sees the prefix, its ancestors and itself.

    The queries are the drafts alone: query i is draft i, and its own key is `prefix_length + i`.
    Any keys after the last draft are hidden. Nothing here waits for a GPU.

    Args:
        parents: [n] or [b, n]. Each draft's parent is an earlier draft, or -1 if the draft follows
            the prefix directly. Only a CPU checks that; elsewhere any other value counts as -1.
        prefix_length: The keys before the drafts: one length, or [b] with one for each sequence.
    """
    _check_table("parents", parents)
    lengths, drafts = _checked_lengths(prefix_length), parents.size(-1)
    if isinstance(lengths, Tensor) and parents.dim() == 2 and len(lengths) != len(parents):
        raise ValueError(
            f"prefix_length has {len(lengths)} lengths; expected {len(parents)}, one for each tree"
        )
    ranks, sizes = _in_preorder(_checked_parents(parents))
    # A key is visible to a range of ranks. Two more columns stand for the keys before and after.
    firsts, stops = F.pad(ranks, (1, 1)), F.pad(F.pad(ranks + sizes, (1, 0), value=drafts), (0, 1))

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        rank = _read(ranks, b, q_idx)
        column = _clamp(kv_idx - _length_of(lengths, b) + 1, 0, drafts + 1)
        return (_read(firsts, b, column) <= rank) & (rank < _read(stops, b, column))

    return mask_mod


def neighbourhood(
    shape: int | Sequence[int], window: int | Sequence[int], dilation: int | Sequence[int] = 1
) -> MaskMod:
    """Return NATTEN's mask, in which each token of a grid sees the window around it.

    At a border the window shifts inward, so every query sees the same number of keys.

    Args:
        shape: The grid's 1 to 3 sizes. The sequence is this grid in row-major order.
        window: The keys seen along each axis. An even window has one more before than after.
        dilation: The step between those keys along each axis.
    """
    sizes = _as_shape(shape)
    windows, steps = _per_axis("window", window, sizes), _per_axis("dilation", dilation, sizes)
    if any(width * step > size for width, step, size in zip(windows, steps, sizes, strict=True)):
        raise ValueError(
            f"window is {window} and dilation is {dilation}; expected their product to be at "
            f"most the shape, {shape}"
        )

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return _are_neighbours(q_idx, kv_idx, sizes, windows, steps)

    return mask_mod


def sliding_tiles(
    shape: int | Sequence[int],
    tile: int | Sequence[int],
    window: int | Sequence[int],
    text_tokens: int = 0,
) -> MaskMod:
    """Return the mask of sliding-tile attention, in which each tile sees the tiles around it.

    At a border the window shifts inward. The tokens must be in the order of `tile_order`.

    Args:
        shape: The grid's 1 to 3 sizes, in tokens.
        tile: A tile's sizes, in tokens. If it holds a multiple of 128, no block is partly hidden.
        window: The tiles seen along each axis.
        text_tokens: The tokens after the grid, which see and are seen by all.
    """
    counts, sides = _tiling(shape, tile)
    windows, has_text = _per_axis("window", window, counts), _as_text(text_tokens) > 0
    if any(width > count for width, count in zip(windows, counts, strict=True)):
        raise ValueError(f"window is {window}; expected at most {counts}, as it counts tiles")
    tiles, tokens, steps = prod(counts), prod(sides), (1,) * len(counts)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        q_tile, kv_tile = q_idx // tokens, kv_idx // tokens
        is_near = _are_neighbours(q_tile, kv_tile, counts, windows, steps)
        return is_near | (q_tile >= tiles) | (kv_tile >= tiles) if has_text else is_near

    return mask_mod


def tile_order(
    shape: int | Sequence[int],
    tile: int | Sequence[int],
    text_tokens: int = 0,
    *,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Return the indices that put the tokens of a row-major grid in the order of its tiles.

    `x[:, order]` is then ready for `sliding_tiles`, and `out[:, order.argsort()]` undoes that.
    Text tokens stay where they are, after the grid.
    """
    counts, sides = _tiling(shape, tile)
    tokens, axes = prod(counts) * prod(sides), 2 * len(counts)
    indices = torch.arange(tokens + _as_text(text_tokens), device=device)
    grid = indices[:tokens].view([x for pair in zip(counts, sides, strict=True) for x in pair])
    by_tile = grid.permute(*range(0, axes, 2), *range(1, axes, 2))
    return torch.cat((by_tile.flatten(), indices[tokens:]))


def _are_neighbours(
    query: Tensor, key: Tensor, sizes: Sequence[int], windows: Sequence[int], steps: Sequence[int]
) -> Tensor:
    axes = _coordinates(query, sizes), _coordinates(key, sizes), sizes, windows, steps
    return reduce(operator.and_, [_in_window(*axis) for axis in zip(*axes, strict=True)])


def _coordinates(index: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    inner = []
    for size in sizes[:0:-1]:
        inner.append(index % size)
        index = index // size
    return [index, *inner[::-1]]


def _in_window(query: Tensor, key: Tensor, size: int, width: int, step: int) -> Tensor:
    if step == 1:
        first = _clamp(query - width // 2, 0, size - width)
    else:
        # Positions of one remainder form an axis of their own. Those axes are laid end to end.
        remainder = query % step
        own_size = (size - remainder + (step - 1)) // step
        first = remainder * size + _clamp(query // step - width // 2, 0, own_size - width)
        key = key % step * size + key // step
    return (first <= key) & (key < first + width)


def _clamp(value: Tensor, low: Any, high: Any) -> Tensor:
    """Do as `torch.clamp`, which FlexAttention's FLASH back end refuses in torch 2.11."""
    return torch.where(value < low, low, torch.where(value > high, high, value))


def _in_preorder(parents: Tensor) -> tuple[Tensor, Tensor]:
    """Return each draft's rank in a depth-first walk, and the size of its subtree."""
    own = torch.arange(parents.size(-1), device=parents.device)
    above = torch.where(parents < 0, own, parents)
    # Row i marks draft i and its ancestors. Each round doubles how far up it reaches.
    lineage, reach = (own[:, None] == own).expand(*parents.shape, -1), 1
    while reach < len(own):
        lineage = lineage | lineage.gather(-2, above[..., None].expand_as(lineage))
        above, reach = above.gather(-1, above), 2 * reach
    sizes = lineage.sum(-2)
    is_elder_sibling = (parents[..., None] == parents[..., None, :]) & (own[:, None] > own)
    after_parent = (is_elder_sibling * sizes[..., None, :]).sum(-1) + 1
    return (lineage * after_parent[..., None, :]).sum(-1).int() - 1, sizes.int()


def _checked_parents(parents: Tensor) -> Tensor:
    is_valid = (parents >= -1) & (parents < torch.arange(parents.size(-1), device=parents.device))
    if parents.is_cpu and not is_traced() and not is_valid.all():
        place = (~is_valid).nonzero()[0].tolist()
        raise ValueError(
            f"parents{place} is {int(parents[tuple(place)])}; expected an earlier draft, or -1"
        )
    return parents.long().where(is_valid, -1)


def _read(table: Tensor, b: Tensor, index: Tensor) -> Tensor:
    return table[index] if table.dim() == 1 else table[b, index]


def _length_of(lengths: int | Tensor, b: Tensor) -> Any:
    """A kernel compares in 32 bits faster, and a copy made earlier would miss later writes."""
    return lengths[b].int() if isinstance(lengths, Tensor) else lengths


def _checked_lengths(lengths: int | Tensor) -> int | Tensor:
    if not isinstance(lengths, Tensor):
        return as_integer("prefix_length", lengths, 0)
    _check_table("prefix_length", lengths, "[b]", 1)
    return lengths


def _check_table(name: str, table: Tensor, form: str = "[n] or [b, n]", most_axes: int = 2) -> None:
    check_tensor(name, table)
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is a {table.dtype}; expected torch.int32 or torch.int64")
    if not 1 <= table.dim() <= most_axes or table.numel() == 0:
        raise ValueError(f"{name} has shape {list(table.shape)}; expected {form}, and not empty")


def _as_text(text_tokens: int) -> int:
    return as_integer("text_tokens", text_tokens, 0)


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
    if not 1 <= len(sizes) <= _MOST_AXES:
        raise ValueError(f"shape is {shape}; expected 1 to {_MOST_AXES} sizes")
    return tuple([as_integer("shape", size, 1) for size in sizes])


def _per_axis(name: str, value: int | Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    values = value if isinstance(value, (tuple, list)) else (value,) * len(sizes)
    if len(values) != len(sizes):
        raise ValueError(f"{name} is {value}; expected a number, or {len(sizes)} as in the shape")
    return tuple([as_integer(name, x, 1) for x in values])


def _tiling(
    shape: int | Sequence[int], tile: int | Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the number of tiles along each axis, and a tile's sizes."""
    sizes = _as_shape(shape)
    sides = _per_axis("tile", tile, sizes)
    if any(size % side for size, side in zip(sizes, sides, strict=True)):
        raise ValueError(f"tile is {tile}; expected sizes that divide the shape, {shape}")
    return tuple([size // side for size, side in zip(sizes, sides, strict=True)]), sides
