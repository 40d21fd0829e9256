"""The two numbers per query that the dQ kernel leaves for the dK/dV kernel.

The shift is the LSE in base 2, and delta is out . dout - dlse. Every thread of the dK/dV kernel
reads them on every step, so they are packed into one int64, and sequences start on even rows: a
16-byte load then fetches two queries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.addressing import Sequence
from attn_dispatch.core.call import Call


def empty_row_terms(call: Call) -> Tensor:
    batch, rows, heads, _ = call.q.shape
    pairs = rows // 2 + (call.params.batch_size if call.params.is_packed else 1)
    return call.q.new_empty((batch, heads, 2 * pairs), dtype=torch.int64)


@triton.jit
def locate_row_terms(
    terms: tl.tensor,
    starts: tl.tensor,
    queries: Sequence,
    index: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to the sequence's first query in head 0, and the stride between heads."""
    pairs = rows // 2 + (1 if starts is None else sequences)
    first_pair = queries.batch * heads * pairs if starts is None else queries.start // 2 + index
    return terms + 2 * first_pair, 2 * pairs.to(tl.int64)


@triton.jit
def store_row_terms(
    terms: tl.tensor, rows: tl.tensor, length: tl.tensor, shift: tl.tensor, delta: tl.tensor
) -> None:
    low = shift.to(tl.uint32, bitcast=True).to(tl.int64)
    high = delta.to(tl.int32, bitcast=True).to(tl.int64)
    tl.store(terms + rows, high << 32 | low, mask=rows < (length + 1) // 2 * 2)


@triton.jit
def load_row_terms(
    terms: tl.tensor, first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.arange(0, ROWS)
    if EDGE:
        words = tl.load(terms + first + rows, mask=rows < (length + 1) // 2 * 2 - first, other=0)
    else:
        words = tl.load(terms + first + rows)
    low, high = words.to(tl.int32), (words >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
