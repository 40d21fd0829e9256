"""From dot products to weights, in base 2. Every pass gets its scores here."""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.masking import Reach, visible

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def tile_scores(
    own: tl.tensor,
    other: tl.tensor,
    reach: Reach,
    first: tl.tensor,
    other_first: tl.tensor,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """-inf where hidden. Not yet scaled: the scale joins the exponent's subtraction, as one FMA."""
    scores = tl.dot(own, tl.trans(other))
    if EDGE:
        seen = visible(reach, first, other_first, own.shape[0], other.shape[0])
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def tile_weights(scores: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return tl.exp2(scores * (scale * LOG2_E) - shift)


@triton.jit
def finite(shift: tl.tensor) -> tl.tensor:
    """A row that sees no key is not shifted: its weights are exp(-inf) = 0, not NaN."""
    return tl.where(shift == float("-inf"), 0.0, shift)
