"""A kernel that only applies a `score_mod` to one tile, and stores what it gives."""

import torch
import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.mods import SCORE, indices_of
from attn_dispatch.backends.triton.device.pairs import TileCoord
from attn_dispatch.backends.triton.mods.argument import argument_of
from attn_dispatch.backends.triton.mods.source import Tiling
from attn_dispatch.core.mods.recorded import compiled, record


@triton.jit(do_not_specialize=("b", "h", "first", "other_first"))
def _kernel(scores, results, mods, b, h, first, other_first, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    indices = indices_of(TileCoord(b, h, first, other_first), SIDE, SIDE)
    modified, slopes = mods[SCORE](mods, indices, tl.load(scores + at), True)
    tl.store(results + at, modified)
    tl.store(results + SIDE * SIDE + at, slopes)


def probe(score_mod, scores, b, h, first=0, other_first=0):
    """The new scores of a square tile, and their derivative by the old."""
    recorded, results = record(score_mod, None, scores.device), scores.new_empty(2, *scores.shape)
    mods = argument_of(compiled(recorded, torch.float32), recorded.captured, Tiling())
    _kernel[(1,)](scores, results, mods, b, h, first, other_first, scores.size(0))
    return results
