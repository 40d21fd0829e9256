"""What a mask does to each tile: it hides all of its pairs, some (mixed) or none (clear).

A summary depends on the mask alone, so layers share it whatever their bands and lengths.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord, load_pairs, pairs_of
from attn_dispatch.backends.triton.device.ptx import WORD_BITS
from attn_dispatch.backends.triton.device.schedule import Summary
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.call import Call
from attn_dispatch.core.mods.recorded import CLEAR, HIDDEN
from attn_dispatch.core.recording import as_step, is_made_in_run, run_or_replay
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import base_of, count_writes
from attn_dispatch.core.tracing import is_captured

R = TypeVar("R")

SOME_VISIBLE, SOME_HIDDEN = tl.constexpr(CLEAR), tl.constexpr(HIDDEN)
_SCAN_WIDTH = 256
_PADDING_SCAN_ROWS = 2048
_ENTRIES_PER_MASK = 12
_PACKED_ROWS = 128
_MAX_BITS_OVER_Q = 0.25

_cache: WeakIdKeyDictionary = WeakIdKeyDictionary()


def cached_per_mask(build: Callable[..., R], hidden: Tensor, *options: int) -> R:
    """Cache what `build` makes of a mask, while the mask lives and PyTorch sees no write to it."""
    if is_made_in_run(hidden):  # No other pass can meet it, and a miss costs more than a launch.
        return build(hidden, *options)
    return as_step(_look_up, build, hidden, *options)


def _look_up(build: Callable[..., R], hidden: Tensor, *options: int) -> R:
    # Inference tensors count no writes, and a graph must read the mask again on every replay.
    if (version := count_writes(hidden)) is None or is_captured(hidden.device):
        return _built(build, hidden, options)
    owner = base_of(hidden)
    stream = private.raw_stream(hidden.get_device()) if hidden.is_cuda else None
    contents = version, hidden.data_ptr(), hidden.shape, hidden.stride()
    key = *contents, stream, build, options
    known = _cache.get(owner, {})
    if (built := known.get(key)) is None:
        built = _built(build, hidden, options)
        current = [item for item in known.items() if item[0][0] == version]
        _cache[owner] = dict([*current, (key, built)][-_ENTRIES_PER_MASK:])
    return cast(R, built)


def _built(build: Callable[..., R], hidden: Tensor, options: tuple[int, ...]) -> R:
    return run_or_replay((build, options), (hidden,), lambda mask: build(mask, *options))


def build_summary(hidden: Tensor, own: int, other: int, group: int) -> Summary:
    """Summarize a [b, h, own rows, other rows] mask. Each `group` heads share a row of it."""
    return summary_of(states_of(hidden, own, other, group))


def states_of(hidden: Tensor, own: int, other: int, group: int) -> Tensor:
    batch, heads, own_rows, other_rows = hidden.shape
    group = min(group, heads)
    own_tiles, tiles = -(-own_rows // own), -(-other_rows // other)
    states = hidden.new_empty((batch, heads // group, own_tiles, tiles), dtype=torch.int8)
    sizes = heads // group, own_rows, other_rows, group, own, other
    launch(_states_kernel, (states.numel(),), states, pairs_of(hidden), *sizes)
    return states


def summary_of(states: Tensor) -> Summary:
    return _listed(states, 1, _SCAN_WIDTH)


def padding_summary(padding: Tensor, other: int) -> Summary:
    """Summarize a contiguous [b, other rows] mask. Each layer does so, in a single launch."""
    return _listed(padding[:, None, None], other, _PADDING_SCAN_ROWS // other)


def _listed(cells: Tensor, per_tile: int, block: int) -> Summary:
    """List the tiles of each row of `cells`, which has a state per tile or a flag per row."""
    rows, length = cells.shape[:3], cells.size(3)
    width = -(-length // per_tile) // 16 * 16 + 16  # so that no stride makes Triton compile anew
    data = cells.new_empty((*rows, 3, width), dtype=torch.int32)
    launch(_lists_kernel, (rows.numel(),), data, cells, length, width, per_tile, block)
    strides = [0 if size == 1 else data.stride(axis) for axis, size in enumerate(rows)]
    return Summary(data, strides[0], strides[1], strides[2], width)


@triton.jit(do_not_specialize=("groups", "own_rows", "other_rows"))
def _states_kernel(
    states: tl.tensor, hidden: Pairs, groups: int, own_rows: int, other_rows: int,
    GROUP: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    tiles, own_tiles = tl.cdiv(other_rows, OTHER), tl.cdiv(own_rows, OWN)
    row, other_first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * OTHER
    lane, first = row // own_tiles, row % own_tiles * OWN
    inside = (other_first + tl.arange(0, OTHER) < other_rows)[None, :]
    if hidden.own_stride is not None:
        inside = inside & (first + tl.arange(0, OWN) < own_rows)[:, None]
    some_visible, some_hidden = 0, 0
    for head in range(lane % groups * GROUP, (lane % groups + 1) * GROUP):
        coord = TileCoord((lane // groups).to(tl.int64), 0 * lane + head, first, other_first)
        values = load_pairs(hidden, coord, own_rows, other_rows, OWN, OTHER, True)
        some_visible |= tl.max(tl.where(inside & (values == 0), SOME_VISIBLE, 0))
        some_hidden |= tl.max(tl.where(values != 0, SOME_HIDDEN, 0))
    tl.store(states + tl.program_id(0), some_visible | some_hidden)


@triton.jit(do_not_specialize=("length",))
def _lists_kernel(
    data: tl.tensor, cells: tl.tensor, length: int, width: int,
    PER_TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(length, PER_TILE)
    data, cells = data + row * 3 * width, cells + row * length
    clear_count, mixed_count = 0, 0
    for start in range(0, tiles + 1, BLOCK):
        tile = start + tl.arange(0, BLOCK)
        if PER_TILE == 1:
            state = tl.load(cells + tile, mask=tile < tiles, other=0)
        else:
            at = tile[:, None] * PER_TILE + tl.arange(0, PER_TILE)[None, :]
            flags = tl.load(cells + at, mask=at < length, other=0)
            state = tl.max(tl.where((at < length) & (flags == 0), SOME_VISIBLE, 0), 1)
            state |= tl.max(tl.where(flags != 0, SOME_HIDDEN, 0), 1)
        clear = (state == SOME_VISIBLE).to(tl.int32)
        mixed = (state == SOME_VISIBLE + SOME_HIDDEN).to(tl.int32)
        clear_before = clear_count + tl.cumsum(clear) - clear
        mixed_before = mixed_count + tl.cumsum(mixed) - mixed
        tl.store(data + tile, clear_before, mask=tile <= tiles)
        tl.store(data + width + tile, mixed_before, mask=tile <= tiles)
        slot = tl.where(clear == 1, clear_before, width - 1 - mixed_before)
        tl.store(data + 2 * width + slot, tile, mask=clear + mixed == 1)
        clear_count, mixed_count = clear_count + tl.sum(clear), mixed_count + tl.sum(mixed)


def is_worth_packing(call: Call) -> bool:
    """Not if it is small already, nor if its bits would make the call's memory quadratic."""
    hidden = call.hidden
    if hidden is None or 1 in hidden.shape[2:]:
        return False
    return hidden.numel() // 8 <= _MAX_BITS_OVER_Q * call.q.nbytes


def pack_bits(hidden: Tensor) -> Pairs:
    """Pack a [b, h, own rows, other rows] mask into bits."""
    bits, sizes = empty_bits(hidden, *hidden.shape), (*hidden.shape[1:], _PACKED_ROWS)
    launch(_pack_kernel, (bits.data.numel() // _PACKED_ROWS,), bits.data, pairs_of(hidden), *sizes)
    return bits


def empty_bits(like: Tensor, batch: int, heads: int, own_rows: int, other_rows: int) -> Pairs:
    """Allocate a bit for each pair. `other_stride` steps over words."""
    rows, words = -(-own_rows // _PACKED_ROWS) * _PACKED_ROWS, -(-other_rows // WORD_BITS.value)
    bits = like.new_empty((batch, heads, words, rows), dtype=torch.int32)
    strides = bits.stride(0) * (batch > 1), bits.stride(1) * (heads > 1)
    return Pairs(bits, *strides, 1, rows, rows, None)


@triton.jit(do_not_specialize=("heads", "own_rows", "other_rows"))
def _pack_kernel(
    bits: tl.tensor, hidden: Pairs, heads: int, own_rows: int, other_rows: int, ROWS: tl.constexpr
) -> None:
    tiles, words = tl.cdiv(own_rows, ROWS), tl.cdiv(other_rows, WORD_BITS)
    word, tile = tl.program_id(0) % words, tl.program_id(0) // words % tiles
    lane = (tl.program_id(0) // words // tiles).to(tl.int64)
    coord = TileCoord(lane // heads, lane % heads, tile * ROWS, word * WORD_BITS)
    flags = load_pairs(hidden, coord, own_rows, other_rows, ROWS, WORD_BITS, True)
    packed = tl.xor_sum((flags != 0).to(tl.int32) << tl.arange(0, WORD_BITS)[None, :], 1)
    tl.store(bits + ((lane * words + word) * tiles + tile) * ROWS + tl.arange(0, ROWS), packed)
