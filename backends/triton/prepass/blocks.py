"""The states of a `mask_mod`'s blocks, and from those, the states of a kernel's tiles."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, find_sequence
from attn_dispatch.backends.triton.device.masking import find_band
from attn_dispatch.backends.triton.device.mods import MASK, Indices
from attn_dispatch.backends.triton.device.schedule import band_tiles
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.mods.argument import argument_of
from attn_dispatch.backends.triton.mods.source import Tiling
from attn_dispatch.backends.triton.prepass.masks import SOME_HIDDEN, SOME_VISIBLE
from attn_dispatch.core.call import Call
from attn_dispatch.core.mods.recorded import Mods

_SIDE = 64
"""A `mask_mod` that comes without a block mask is evaluated in blocks of this size."""
_BLOCKS_PER_PROGRAM = tl.constexpr(16)
_SCAN_WIDTH = tl.constexpr(256)
_DENSE = Seqlens(None, None)


class Blocks(NamedTuple):
    states: Tensor
    """They are int8 [b, h, own blocks, other blocks]. One that lies outside the band may be 0."""
    sides: tuple[int, ...]
    lengths: tuple[int, ...]

    def transposed(self) -> "Blocks":
        return Blocks(self.states.mT, self.sides[::-1], self.lengths[::-1])


def blocks_of(call: Call, mods: Mods) -> Blocks:
    """Return the call's block mask, or evaluate its `mask_mod` within the band."""
    params, lengths = call.params, (call.queries.max_length, call.keys.max_length)
    if call.has_block_mask:
        return Blocks(call.captured[-1], mods.block_size, lengths)
    mask: Any = mods.mask
    seqlens = Seqlens(call.starts_q, call.used_q), Seqlens(call.starts_kv, call.used_kv)
    is_ragged = any(x is not None for side in seqlens for x in side)
    is_per_sequence = mask.depends_on("b") or (is_ragged and params.band.bottom_right)
    lanes = (
        params.batch_size if is_per_sequence else 1,
        params.num_heads if mask.depends_on("h") else 1,
    )
    states = call.q.new_empty((*lanes, *(-(-x // _SIDE) for x in lengths)), dtype=torch.int8)
    sequences = (
        (*seqlens, call.q.size(1), call.key_rows[1])
        if is_per_sequence
        else (_DENSE, _DENSE, *lengths)
    )
    sides = (min(x, sum(lengths)) for x in params.band.reach(sum(lengths)))
    band = *sides, int(params.band.bottom_right)
    _evaluate(
        states, mods._replace(block_size=(_SIDE, _SIDE)), call.captured, sequences, lengths, band
    )
    return Blocks(states, (_SIDE, _SIDE), lengths)


def fill_states(
    states: Tensor, mods: Mods, captured: tuple[Tensor, ...], seqlen_q: int, seqlen_kv: int
) -> None:
    """Fill [b, h, query blocks, key blocks], for blocks of `mods.block_size`."""
    lengths = seqlen_q, seqlen_kv
    _evaluate(states, mods, captured, (_DENSE, _DENSE, *lengths), lengths, (*lengths, 0))


def _evaluate(
    states: Tensor,
    mods: Mods,
    captured: tuple[Tensor, ...],
    sequences: tuple[Any, ...],
    lengths: tuple[int, ...],
    band: tuple[int, ...],
) -> None:
    argument = argument_of(mods._replace(score=None), captured, Tiling())
    config = Config._make(map(tl.constexpr, (1, 0, 0, None, *mods.block_size)))
    grid = states.shape[:3].numel(), -(-states.size(3) // _BLOCKS_PER_PROGRAM.value)
    sizes = *sequences, *lengths, *states.shape[:2], *band
    launch(_evaluate_kernel, grid, states, argument, *sizes, config)


@triton.jit(
    do_not_specialize=(
        *("rows_q", "rows_kv", "longest_q", "longest_kv", "sequences", "heads"),
        *("left", "right", "bottom_right"),
    )
)
def _evaluate_kernel(
    states: tl.tensor, mods: tl.tuple, seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    down, across = tl.cdiv(longest_q, config.OWN), tl.cdiv(longest_kv, config.OTHER)
    lane, first = tl.program_id(0) // down, tl.program_id(0) % down * config.OWN
    queries = find_sequence(seqlens_q, lane // heads, sequences, rows_q, longest_q)
    keys = find_sequence(seqlens_kv, lane // heads, sequences, rows_kv, longest_kv)
    band = find_band(left, right, bottom_right, queries.length, keys.length)
    begin, _, _, end = band_tiles(band, first, config)
    # A block at an end repeats the last position, which changes no state.
    own = tl.minimum(first + tl.arange(0, config.OWN), queries.length - 1)[:, None]
    start = tl.program_id(1) * _BLOCKS_PER_PROGRAM
    blocks, found = (
        start + tl.arange(0, _BLOCKS_PER_PROGRAM),
        tl.zeros([_BLOCKS_PER_PROGRAM], tl.int32),
    )
    for block in range(tl.maximum(begin, start), tl.minimum(end, start + _BLOCKS_PER_PROGRAM)):
        key = tl.cast(block, tl.int32) * config.OTHER
        other = tl.minimum(key + tl.arange(0, config.OTHER), keys.length - 1)[None, :]
        visible = mods[MASK](mods, Indices(queries.number, lane % heads, own, other, first, key))
        state = tl.where(visible, SOME_VISIBLE, SOME_HIDDEN)
        if len(state.shape) > 0:
            state = tl.min(tl.min(state, 1)) | tl.max(tl.max(state, 1))
        found = tl.where(blocks == block, state, found)
    tl.store(states + tl.program_id(0).to(tl.int64) * across + blocks, found, mask=blocks < across)


def tile_states(blocks: Blocks, more: Tensor | None, own: int, other: int, group: int) -> Tensor:
    """Return the states of tiles, where each `group` heads share a row.

    `more` has those of a second mask, which hides pairs too.
    """
    batch, heads = blocks.states.shape[:2]
    group = min(group, heads)
    shape = batch, heads // group, -(-blocks.lengths[0] // own), -(-blocks.lengths[1] // other)
    states = blocks.states.new_empty(shape if more is None else tuple(map(max, shape, more.shape)))
    launch(
        _tile_states_kernel,
        (states.shape[:3].numel(),),
        *(states, blocks.states, *_strides(blocks.states), more, *_strides(more)),
        *(states.size(1), group, *blocks.lengths, *blocks.sides, own, other),
    )
    return states


def _strides(states: Tensor | None) -> list[int]:
    return [0 if states is None or states.size(x) == 1 else states.stride(x) for x in range(4)]


@triton.jit(
    do_not_specialize=(
        *("batch_stride", "head_stride", "own_stride", "other_stride"),
        *("more_batch_stride", "more_head_stride", "more_own_stride", "more_other_stride"),
        *("groups", "group", "own_rows", "other_rows", "own_side", "other_side"),
    )
)
def _tile_states_kernel(
    states: tl.tensor,
    blocks: tl.tensor, batch_stride: int, head_stride: int, own_stride: int, other_stride: int,
    more: tl.tensor,
    more_batch_stride: int, more_head_stride: int, more_own_stride: int, more_other_stride: int,
    groups: int, group: int, own_rows: int, other_rows: int, own_side: int, other_side: int,
    OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    down, across, row = tl.cdiv(own_rows, OWN), tl.cdiv(other_rows, OTHER), tl.program_id(0)
    sequence, lane = (row // down // groups).to(tl.int64), (row // down % groups).to(tl.int64)
    top = row % down * OWN // own_side
    height = (tl.minimum(row % down * OWN + OWN, own_rows) - 1) // own_side + 1 - top
    for start in range(0, across, _SCAN_WIDTH):
        tile = tl.minimum(start + tl.arange(0, _SCAN_WIDTH), across - 1)
        last = (tl.minimum(tile * OTHER + OTHER, other_rows) - 1) // other_side
        state = tl.zeros([_SCAN_WIDTH], tl.int8)
        for each in range(group * height):
            head, own = lane * group + each // height, (top + each % height).to(tl.int64)
            corner = blocks + sequence * batch_stride + head * head_stride + own * own_stride
            for step in range(tl.cdiv(OTHER - 1, other_side) + 1):
                block = tl.minimum(tile * OTHER // other_side + step, last)
                state |= tl.load(corner + block.to(tl.int64) * other_stride)
        if more is not None:
            at = sequence * more_batch_stride + lane * more_head_stride
            second = tl.load(
                more + at + (row % down).to(tl.int64) * more_own_stride + tile * more_other_stride
            )
            state = state & second & SOME_VISIBLE | (state | second) & SOME_HIDDEN
        tl.store(states + row.to(tl.int64) * across + tile, state)
