"""A `mask_mod`, evaluated into bits once for all heads.

Within an attention kernel each head would evaluate it again, and with few registers to spare. Bits
also let one compiled attention kernel serve every mask.
"""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.mods import MASK, Indices
from attn_dispatch.backends.triton.device.pairs import Pairs
from attn_dispatch.backends.triton.device.ptx import WORD_BITS
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.mods.argument import argument_of
from attn_dispatch.backends.triton.mods.source import Tiling
from attn_dispatch.backends.triton.prepass.blocks import Blocks
from attn_dispatch.backends.triton.prepass.masks import SOME_HIDDEN, SOME_VISIBLE, empty_bits
from attn_dispatch.core.call import Call
from attn_dispatch.core.mods.program import Program
from attn_dispatch.core.mods.recorded import Mods

_SMALL_BYTES = 8 << 20
_TILES_PER_PROGRAM = tl.constexpr(2)


def suits_bits(call: Call, blocks: Blocks, step_rows: int) -> bool:
    """All heads must share the bits, and those must not make the call's memory quadratic."""
    mask, (batch, heads) = cast(Program, cast(Mods, call.mods).mask), blocks.states.shape[:2]
    if heads > 1 or mask.depends_on("h") or step_rows % WORD_BITS.value:
        return False
    if batch < call.params.batch_size and mask.depends_on("b"):
        return False
    return batch * blocks.lengths[0] * blocks.lengths[1] // 8 <= max(call.q.nbytes, _SMALL_BYTES)


def pack_mod(
    call: Call, states: Tensor, lengths: tuple[int, ...], own: int, other: int, owns_keys: bool
) -> tuple[Pairs, Tensor]:
    """Return the bits of the tiles that are not hidden, and the tiles' exact states.

    A tile that is smaller than a block may turn out to be clear or hidden where the block is mixed.
    """
    bits, exact = empty_bits(states, states.size(0), 1, *lengths), torch.empty_like(states)
    # The kernel has a word's positions on the first axis, so that each thread packs its own words.
    mask = argument_of(
        cast(Mods, call.mods)._replace(score=None), call.captured, Tiling(not owns_keys)
    )
    grid = (states.shape[:3].numel() * -(-states.size(3) // _TILES_PER_PROGRAM.value),)
    launch(_pack_mod_kernel, grid, bits, exact, states, mask, *lengths, own, other)
    return bits, exact


@triton.jit(do_not_specialize=("own_rows", "other_rows"))
def _pack_mod_kernel(
    bits: Pairs, exact: tl.tensor, states: tl.tensor, mods: tl.tuple,
    own_rows: int, other_rows: int, OWN: tl.constexpr, OTHER: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(own_rows, OWN), tl.cdiv(other_rows, OTHER)
    lines = tl.num_programs(0) // tl.cdiv(across, _TILES_PER_PROGRAM)
    line, start = tl.program_id(0) % lines, tl.program_id(0) // lines * _TILES_PER_PROGRAM
    sequence, first = line // down, line % down * OWN
    rows, row = first + tl.arange(0, OWN), line.to(tl.int64) * across
    words = bits.data + sequence.to(tl.int64) * bits.batch_stride + rows
    for tile in range(start, tl.minimum(start + _TILES_PER_PROGRAM, across)):
        state, key = tl.load(states + row + tile).to(tl.int32), tl.cast(tile, tl.int32) * OTHER
        if state & SOME_VISIBLE:
            found = tl.zeros([OWN], tl.int32)
            for column in range(key, tl.minimum(key + OTHER, other_rows), WORD_BITS):
                other_first, word = tl.cast(column, tl.int32), tl.zeros([OWN], tl.int32)
                if state & SOME_HIDDEN:
                    word = _word(mods, sequence, first, other_first, own_rows, other_rows, OWN)
                found |= tl.where(word != -1, SOME_VISIBLE, 0) | tl.where(word != 0, SOME_HIDDEN, 0)
                at = (other_first // WORD_BITS).to(tl.int64) * bits.other_stride
                tl.store(words + at, word, mask=rows < bits.own_size)
            if state & SOME_HIDDEN:
                state = tl.min(found) | tl.max(found)
        tl.store(exact + row + tile, state)


@triton.jit
def _word(
    mods: tl.tuple, sequence: tl.tensor, first: tl.tensor, other_first: tl.tensor,
    own_rows: tl.tensor, other_rows: tl.tensor, OWN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile at an end repeats the last position, which changes no state."""
    bit = tl.arange(0, WORD_BITS)[:, None]
    other = tl.minimum(other_first + bit, other_rows - 1)
    own = tl.minimum(first + tl.arange(0, OWN), own_rows - 1)[None, :]
    visible = mods[MASK](mods, Indices(sequence, 0 * sequence, other, own, other_first, first))
    return tl.xor_sum(tl.where(visible, tl.zeros([WORD_BITS, OWN], tl.int32), 1 << bit), 0)
