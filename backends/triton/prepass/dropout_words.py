"""This kernel draws the random words, one for each query and each key, that dropout multiplies."""

import torch
import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import even_rows
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.call import Call

_HALF_RANGE = 2**31
_SPARE_WORDS = 256  # a whole tile, so that no load needs a mask
_BLOCK = 1024


def dropout_of(call: Call) -> Dropout | None:
    if call.seed is None:
        return None
    batch, rows = call.key_rows
    count = _query_words(call) + batch * call.k.size(2) * even_rows(rows, call.starts_kv)
    blocks = -(-(count + _SPARE_WORDS) // _BLOCK)
    words = call.q.new_empty(blocks * _BLOCK, dtype=torch.int32)
    launch(_words_kernel, (blocks,), words, call.seed, _BLOCK)
    rate = call.params.attention_dropout
    threshold = min(rate * 2 - 1, 1 - 2**-24) * _HALF_RANGE
    return Dropout(words, words[_query_words(call) :], threshold, 1 / (1 - rate))


def _query_words(call: Call) -> int:
    """Rounded up, so that the keys' words are aligned alike for every length."""
    batch, rows, heads, _ = call.q.shape
    return -(-batch * heads * even_rows(rows, call.starts_q) // 4) * 4


@triton.jit
def _words_kernel(words: tl.tensor, seed: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + at, tl.randint(tl.load(seed), at).to(tl.int32, bitcast=True) | 1)
