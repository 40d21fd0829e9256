"""From dot products to weights. Every pass gets its scores here.

Scores stay unscaled for as long as they can, so that the scale joins the exponent's subtraction as
one FMA, in base 2. With a bias they are the logits themselves, in base e: a row masked by the
lowest float would overflow if scaled, and one at -1e9 would lose all its digits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.masking import SequenceBand
from attn_dispatch.backends.triton.device.pairs import TileCoord, own_rows
from attn_dispatch.backends.triton.device.products import row_products
from attn_dispatch.backends.triton.device.ptx import INTERPRETED, tanh_approx
from attn_dispatch.backends.triton.device.tensors import arange
from attn_dispatch.core.call import Call


class Scoring(NamedTuple):
    scale: float
    softcap: Any
    has_bias: Any
    """It is 1 or None, as a bool would not be known when compiling."""
    slopes: Any
    """The ALiBi slopes are None, or contiguous [b or 1, h]."""
    slopes_stride: Any


def scoring_of(call: Call) -> Scoring:
    slopes = stride = None
    if call.alibi_slopes is not None:
        slopes = call.alibi_slopes.float().contiguous()
        stride = slopes.size(1) * (slopes.size(0) > 1)
    return Scoring(
        call.scale, call.params.softcap, None if call.bias is None else 1, slopes, stride
    )


@triton.jit
def slope_of(scoring: Scoring, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(scoring.slopes + sequence * scoring.slopes_stride + head)


@triton.jit
def logit_scale(scoring: Scoring) -> tl.tensor:
    """Return the factor that turns a dot product, or its tanh, into a logit."""
    return scoring.scale if scoring.softcap is None else scoring.softcap


@triton.jit
def _tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT or INTERPRETED:
        # Near 0 the closed form cancels, and a large cap would magnify its error.
        square = x * x
        series = 62 / 2835 - square * (1382 / 155925)
        series = ((series * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
        fading = tl.exp(-2 * tl.abs(x))
        closed = tl.where(x < 0, -1.0, 1.0) * (1 - fading) / (1 + fading)
        result = tl.where(square < 0.125, x + x * square * series, closed)
    else:
        result = tanh_approx(x)
    return result


@triton.jit
def tile_scores(
    own: tl.tensor,
    other: tl.tensor,
    bias: tl.tensor,
    scoring: Scoring,
    band: SequenceBand,
    coord: TileCoord,
    PRECISION: tl.constexpr,
    descale: tl.tensor = 1.0,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's scores before any mask, and the derivative of their softcap."""
    products = row_products(own, other, PRECISION) * descale
    return modify_scores(products, bias, scoring, band, coord, own.dtype == tl.float32)


@triton.jit
def modify_scores(
    scores: tl.tensor,
    bias: tl.tensor,
    scoring: Scoring,
    band: SequenceBand,
    coord: TileCoord,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Apply the softcap, the bias and ALiBi to dot products. Also return the cap's derivative."""
    unit, dcap = logit_scale(scoring), 1.0
    if scoring.softcap is not None:
        scores = _tanh(scores * (scoring.scale / scoring.softcap), EXACT)
        dcap = 1 - scores * scores
    if scoring.has_bias is not None:
        scores, unit = scores * unit + bias.to(tl.float32), 1.0
    if scoring.slopes is not None:
        slope = slope_of(scoring, coord.sequence, coord.head)
        diagonal = own_rows(coord, scores.shape[0]) + band.diagonal - coord.other_first
        others = arange(0, scores.shape[1]).to(tl.float32)
        distance = tl.abs(diagonal.to(tl.float32)[:, None] - others[None, :])
        scores = tl.fma(distance, slope * (-1 / unit), scores)
    return scores, dcap
