"""The online softmax of the forward kernels, which keeps each row's running max and sum."""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.scoring import Scoring, logit_scale

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def exponents(scores: tl.tensor, scoring: Scoring) -> tl.tensor:
    return scores * (logit_scale(scoring) * _LOG2_E) if scoring.in_base_e is None else scores


@triton.jit
def power(exponent: tl.tensor, scoring: Scoring) -> tl.tensor:
    return tl.exp2(exponent if scoring.in_base_e is None else exponent * _LOG2_E)


@triton.jit
def to_exponent(logit: tl.tensor, scoring: Scoring) -> tl.tensor:
    return logit * _LOG2_E if scoring.in_base_e is None else logit


@triton.jit
def to_logit(exponent: tl.tensor, scoring: Scoring) -> tl.tensor:
    return exponent * _LN_2 if scoring.in_base_e is None else exponent


@triton.jit
def tile_weights(scores: tl.tensor, scoring: Scoring, shift: tl.tensor) -> tl.tensor:
    if scoring.in_base_e is None:
        shifted = tl.fma(scores, logit_scale(scoring) * _LOG2_E, shift * -1.0)
    else:
        shifted = scores - shift
    return power(shifted, scoring)


@triton.jit
def finite(shift: tl.tensor) -> tl.tensor:
    """Replace a row max of -inf by 0, so that a row without keys gets weights of 0 and not NaN."""
    return tl.where(shift == float("-inf"), 0.0, shift)


@triton.jit
def online_softmax(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scoring: Scoring, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the tile's weights, the scale for earlier ones, and the new row max and row sum."""
    new_max = tl.maximum(row_max, exponents(tl.max(scores, 1), scoring))
    shift = finite(new_max) if EDGE or scoring.in_base_e is not None else new_max
    weights = tile_weights(scores, scoring, shift[:, None])
    row_scale = power(row_max - shift, scoring)
    return weights, row_scale, new_max, row_sum * row_scale + tl.sum(weights, 1)


@triton.jit
def join_rows(
    row_max: tl.tensor, row_sum: tl.tensor, its_max: tl.tensor, its_sum: tl.tensor, scoring: Scoring
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Join two softmaxes. Return the scale for each one's output, and the row max and row sum."""
    new_max = tl.maximum(row_max, its_max)
    old, new = power(row_max - finite(new_max), scoring), power(its_max - finite(new_max), scoring)
    return old, new, new_max, row_sum * old + its_sum * new


@triton.jit
def finalize(
    row_max: tl.tensor, row_sum: tl.tensor, live: tl.tensor, scoring: Scoring
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each row's largest logit, its LSE, and the factor that normalizes its output."""
    row_max = tl.where(live, to_logit(row_max, scoring), float("-inf"))
    row_sum = tl.where(live & (row_sum != 0), row_sum, 1.0)
    return row_max, row_max + tl.log(row_sum), 1 / row_sum


@triton.jit
def add_sink(
    sink: tl.tensor, lse: tl.tensor, final_scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    new_max = tl.maximum(lse, sink)
    key_mass = tl.exp(lse - finite(new_max))
    row_sum = tl.maximum(key_mass + tl.exp(sink - finite(new_max)), 1.0)
    return new_max + tl.log(row_sum), final_scale * key_mass / row_sum
