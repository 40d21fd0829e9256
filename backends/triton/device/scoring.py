"""From dot products to weights. Every pass gets its scores here.

Scores stay unscaled for as long as they can, so that the scale joins the exponent's subtraction as
one FMA, in base 2. With a bias or a `score_mod` they are the logits themselves, in base e: a row
masked by the lowest float would overflow if scaled, and one at -1e9 would lose all its digits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.elementwise import tanh
from attn_dispatch.backends.triton.device.masking import SequenceBand
from attn_dispatch.backends.triton.device.mods import SCATTER, SCORE, indices_of
from attn_dispatch.backends.triton.device.pairs import TileCoord, own_rows
from attn_dispatch.backends.triton.device.products import row_products
from attn_dispatch.backends.triton.device.tensors import arange
from attn_dispatch.core.call import Call


class Scoring(NamedTuple):
    scale: float
    softcap: Any
    has_bias: Any
    """It is 1 or None, as a bool would not be known when compiling."""
    in_base_e: Any
    """So is this."""
    slopes: Any
    """The ALiBi slopes are None, or contiguous [b or 1, h]."""
    slopes_stride: Any


def scoring_of(call: Call) -> Scoring:
    slopes = stride = None
    if call.alibi_slopes is not None:
        slopes = call.alibi_slopes.float().contiguous()
        stride = slopes.size(1) * (slopes.size(0) > 1)
    has_bias, in_base_e = None if call.bias is None else 1, 1 if is_in_base_e(call) else None
    return Scoring(call.scale, call.params.softcap, has_bias, in_base_e, slopes, stride)


def is_in_base_e(call: Call) -> bool:
    return call.bias is not None or call.params.has_score_mod


@triton.jit
def slope_of(scoring: Scoring, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(scoring.slopes + sequence * scoring.slopes_stride + head)


@triton.jit
def logit_scale(scoring: Scoring) -> tl.tensor:
    """Return the factor that turns a dot product, or its tanh, into a logit."""
    return scoring.scale if scoring.softcap is None else scoring.softcap


@triton.jit
def tile_scores(
    own: tl.tensor,
    other: tl.tensor,
    bias: tl.tensor,
    scoring: Scoring,
    mods: tl.tuple,
    band: SequenceBand,
    coord: TileCoord,
    PRECISION: tl.constexpr,
    descale: tl.tensor = 1.0,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's scores before any mask, and their derivative by the scaled products."""
    products = row_products(own, other, PRECISION) * descale
    return modify_scores(products, bias, scoring, mods, band, coord, own.dtype == tl.float32)


@triton.jit
def modify_scores(
    scores: tl.tensor,
    bias: tl.tensor,
    scoring: Scoring,
    mods: tl.tuple,
    band: SequenceBand,
    coord: TileCoord,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Apply the softcap, the `score_mod`, the bias and ALiBi. Also return their derivative."""
    scores, derivative = _capped(scores, scoring, EXACT)
    unit = logit_scale(scoring)
    if mods[SCORE] is not None:
        at = indices_of(coord, scores.shape[0], scores.shape[1])
        modified, slopes = mods[SCORE](mods, at, scores * unit, EXACT)
        # The function may give one value for a whole row or tile.
        scores, unit, derivative = tl.where(True, modified, scores), 1.0, derivative * slopes
    if scoring.has_bias is not None:
        scores, unit = scores * unit + bias.to(tl.float32), 1.0
    if scoring.slopes is not None:
        slope = slope_of(scoring, coord.sequence, coord.head)
        diagonal = own_rows(coord, scores.shape[0]) + band.diagonal - coord.other_first
        others = arange(0, scores.shape[1]).to(tl.float32)
        distance = tl.abs(diagonal.to(tl.float32)[:, None] - others[None, :])
        scores = tl.fma(distance, slope * (-1 / unit), scores)
    return scores, derivative


@triton.jit
def _capped(
    products: tl.tensor, scoring: Scoring, EXACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    derivative = 1.0
    if scoring.softcap is not None:
        products = tanh(products * (scoring.scale / scoring.softcap), EXACT)
        derivative = 1 - products * products
    return products, derivative


@triton.jit
def add_captured_gradients(
    products: tl.tensor, dlogits: tl.tensor, counts: tl.tensor,
    scoring: Scoring, mods: tl.tuple, coord: TileCoord, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """Add the pairs that count to the gradients of the tensors that the `score_mod` reads."""
    scores, _ = _capped(products, scoring, EXACT)
    at = indices_of(coord, products.shape[0], products.shape[1])
    mods[SCATTER](mods, at, scores * logit_scale(scoring), dlogits, counts, EXACT)
