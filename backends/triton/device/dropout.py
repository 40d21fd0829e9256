"""Dropout that any kernel can regenerate, whatever its tiles, for one multiplication per weight.

Each query and each key has a random odd word, and a weight is kept if their product, modulo 2^32,
is high enough. An odd factor permutes the words, so the draws along any row or column are
independent; across rows this is multiply-shift hashing with a random multiplier.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import Sequence, even_offset
from attn_dispatch.backends.triton.device.ptx import zero_if_below
from attn_dispatch.backends.triton.device.tensors import arange


class Dropout(NamedTuple):
    query_words: Any
    """The queries' words are [batch, heads, even rows], as are the keys' for their own heads."""
    key_words: Any
    threshold: float
    gain: float


@triton.jit
def load_words(
    dropout: Dropout,
    sequence: Sequence,
    head: tl.tensor,
    heads: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> tl.tensor:
    words = 0
    if dropout is not None:
        pointer = dropout.key_words if OF_KEYS else dropout.query_words
        pointer += even_offset(sequence, head, heads) + 2 * (
            tl.minimum(first, sequence.length) // 2
        )
        words = tl.load(pointer + arange(0, ROWS))
    return words


@triton.jit
def apply_dropout(
    values: tl.tensor, dropout: Dropout, own_words: tl.tensor, other_words: tl.tensor
) -> tl.tensor:
    """Zero the dropped values. The kept ones are scaled up later, by `rescale`."""
    if dropout is not None:
        draws = tl.mul(own_words[:, None], other_words[None, :], sanitize_overflow=False)
        values = zero_if_below(values, draws, tl.cast(dropout.threshold, tl.int32))
    return values


@triton.jit
def scale_kept(values: tl.tensor, dropout: Dropout) -> tl.tensor:
    return values if dropout is None else values * dropout.gain
