"""ALiBi as a window: the distance beyond which a head's keys are too faint to count.

No logit is above `scale |q| |k| - slope * distance`, and a query's own key sets a floor under its
row sum. Beyond the horizon, all keys together hold less than 2^-32 of any query's weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.addressing import Seqlens, View, find_sequence, load_rows
from attn_dispatch.backends.triton.device.masking import find_band
from attn_dispatch.backends.triton.device.scoring import Scoring, slope_of
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of

FEATURES = frozenset(
    {"alibi", "lengths", "packed", "paged", "softcap", "sinks", "dropout"}
    | {"deterministic", "lse", "max_logit", "v_descale"}
)
"""With these, a query still sees its own key, and the bound on the other logits holds."""

_LOG_FAINT = tl.constexpr(22.2)
_WORTHWHILE = tl.constexpr(64)
"""With a smaller slope times length, too few keys fade to pay for reading q and k."""
_UNBOUNDED = tl.constexpr(2**29)
_MOST_PARTS = tl.constexpr(32)
_ROWS, _ROWS_PER_PART = 32, 128


def horizons_of(call: Call, q: View, k: View, scoring: Scoring) -> Tensor | None:
    """Return the int32 [b, h] horizons, or None without ALiBi or with a feature that voids them."""
    if call.alibi_slopes is None or not features_of(call) <= FEATURES:
        return None
    params, lanes = call.params, (call.params.batch_size, call.params.num_heads)
    parts = min(-(-call.keys.max_length // _ROWS_PER_PART), _MOST_PARTS.value)
    extremes = call.q.new_empty((*lanes, 3, _MOST_PARTS.value), dtype=torch.float32)
    horizons = call.q.new_empty(lanes, dtype=torch.int32)
    launch(
        _extremes_kernel,
        (horizons.numel(), parts),
        *(q, k, extremes, scoring),
        *(Seqlens(call.starts_q, call.used_q), Seqlens(call.starts_kv, call.used_kv)),
        *(call.q.size(1), call.key_rows[1], *lanes, int(params.band.bottom_right)),
        *(params.num_heads // params.num_gqa_groups, call.q.size(3), _ROWS),
    )
    launch(_horizons_kernel, (horizons.numel(),), horizons, extremes, scoring, lanes[1], parts)
    return horizons


@triton.jit(do_not_specialize=("rows_q", "rows_kv", "sequences", "heads", "bottom_right"))
def _extremes_kernel(
    q_view: View, k_view: View, extremes: tl.tensor, scoring: Scoring,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, sequences: int, heads: int, bottom_right: int,
    GROUP: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Find the largest |q|^2, |k|^2, and -q.k of a query and its own key, over some of the rows."""
    lane, begin, stride = tl.program_id(0), tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    index, head = lane // heads, lane % heads
    queries = find_sequence(seqlens_q, index, sequences, rows_q, rows_q)
    keys = find_sequence(seqlens_kv, index, sequences, rows_kv, rows_kv)
    band = find_band(0, 0, bottom_right, queries.length, keys.length)
    has_own_keys = queries.length <= keys.length
    can_fade = has_own_keys & (slope_of(scoring, index, head) * keys.length > _WORTHWHILE)

    of_q, of_k = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    deficit = tl.full([ROWS], tl.where(can_fade, 0.0, float("inf")), tl.float32)
    for first in tl.range(begin, keys.length * can_fade, stride, num_stages=3):
        q = load_rows(q_view, queries, head, first, ROWS, DIM, True).to(tl.float32)
        k = load_rows(k_view, keys, head // GROUP, first, ROWS, DIM, True).to(tl.float32)
        of_q, of_k = tl.maximum(of_q, tl.sum(q * q, 1)), tl.maximum(of_k, tl.sum(k * k, 1))
        if band.diagonal != 0:
            own = load_rows(k_view, keys, head // GROUP, first + band.diagonal, ROWS, DIM, True)
            k = own.to(tl.float32)
        deficit = tl.maximum(deficit, -tl.sum(q * k, 1))
    extremes += lane.to(tl.int64) * 3 * _MOST_PARTS + tl.program_id(1)
    tl.store(extremes, tl.max(of_q))
    tl.store(extremes + _MOST_PARTS, tl.max(of_k))
    tl.store(extremes + 2 * _MOST_PARTS, tl.max(deficit))


@triton.jit(do_not_specialize=("heads", "parts"))
def _horizons_kernel(
    horizons: tl.tensor, extremes: tl.tensor, scoring: Scoring, heads: int, parts: int
) -> None:
    lane, part = tl.program_id(0), tl.arange(0, _MOST_PARTS)
    extremes += lane.to(tl.int64) * 3 * _MOST_PARTS + part
    of_q = tl.max(tl.load(extremes, mask=part < parts, other=0.0))
    of_k = tl.max(tl.load(extremes + _MOST_PARTS, mask=part < parts, other=0.0))
    deficit = tl.max(tl.load(extremes + 2 * _MOST_PARTS, mask=part < parts, other=0.0))
    slope = tl.maximum(slope_of(scoring, lane // heads, lane % heads), 1e-30)
    # The keys beyond a distance, on both sides, weigh at most 2 / slope times a key at it.
    lead = scoring.scale * (tl.sqrt(of_q) * tl.sqrt(of_k) + deficit)
    distance = (lead + _LOG_FAINT + tl.log(1 + 2 / slope)) / slope + 1
    tl.store(horizons + lane, tl.where(distance < _UNBOUNDED, distance, _UNBOUNDED).to(tl.int32))
