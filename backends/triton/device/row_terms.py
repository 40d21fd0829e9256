"""The numbers per query that the dQ kernel leaves for the kernels after it.

The shift is the LSE as an exponent, and delta is out . dout - dlse. Every thread of the dK/dV
kernel reads them on every step, so they are packed into one int64: a 16-byte load then fetches two
queries.

With a bias or a `score_mod` there is also a norm, which makes the weights sum to at most 1. They
would not in a row masked by -1e9, whose LSE has no digits left for the number of its keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.tensors import arange, full


class RowTerms(NamedTuple):
    words: Any
    norms: Any


@triton.jit
def store_row_terms(
    terms: RowTerms,
    offset: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    shift: tl.tensor,
    delta: tl.tensor,
    norm: tl.tensor,
) -> None:
    low = shift.to(tl.uint32, bitcast=True).to(tl.int64)
    high = delta.to(tl.int32, bitcast=True).to(tl.int64)
    inside = rows < (length + 1) // 2 * 2
    tl.store(terms.words + offset + rows, high << 32 | low, mask=inside)
    if terms.norms is not None:
        tl.store(terms.norms + offset + rows, norm, mask=inside)


@triton.jit
def load_row_terms(
    terms: RowTerms,
    offset: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Shift, delta and norm."""
    rows = arange(0, ROWS)
    inside = rows < (length + 1) // 2 * 2 - first if EDGE else full([ROWS], 1, tl.int1)
    words = tl.load(terms.words + (offset + first) + rows, mask=inside, other=0)
    norm = full([ROWS], 1.0, tl.float32)
    if terms.norms is not None:
        norm = tl.load(terms.norms + (offset + first) + rows, mask=inside, other=0.0)
    low, high = words.to(tl.int32), (words >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True), norm
