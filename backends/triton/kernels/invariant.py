"""The batch-invariant forward pass, in which a query's arithmetic follows from its own keys alone.

Every call has the same tile. Steps and *segments* of them are counted from a sequence's first key,
and taken in order. Each segment has a softmax of its own, which is then added to the total. A step
or a segment that a query does not see multiplies its sums by exactly 1 and adds exactly 0, so it
does not matter which other queries are in its tile.

Few queries cannot fill the GPU. Their segments are computed by separate programs and stored as they
are, and a second launch adds them up by the same operations.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.arguments import UNSPECIALIZED, Arguments
from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    View,
    find_sequence,
    tile_width,
)
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.fp8 import Descales, descales_of, value_descale
from attn_dispatch.backends.triton.device.group_steps import attend_steps
from attn_dispatch.backends.triton.device.groups import (
    GroupTile,
    key_range,
    live_tokens,
    store_lse,
    store_output,
    token_and_head,
)
from attn_dispatch.backends.triton.device.masking import find_band
from attn_dispatch.backends.triton.device.pairs import Pairs
from attn_dispatch.backends.triton.device.schedule import assign_tile, program_count
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.softmax import add_sink, finalize, join_rows
from attn_dispatch.backends.triton.kernels.decode import values_for
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import Tile, cores, finds_edges, invariant_tile_of
from attn_dispatch.core.call import Call

SEGMENT_KEYS = 2048
_MOST_SCRATCH_BYTES, _MOST_TOKENS = 256 << 20, 64
_ROWS_TO_ADD_UP, _ADDED_COLUMNS = 16, tl.constexpr(1024)
"""A program that adds segments up has this many rows, and loads this many columns ahead."""
_PROGRAMS_PER_CORE = 32
"""Beyond this, a program takes several segments, as most of a cache's capacity is often unused."""
_WHOLE, _STORES, _ADDS_UP = map(tl.constexpr, range(3))


class Segments(NamedTuple):
    """The segments of the queries, which are [sequences, few tokens, heads]."""

    out: Any
    """The sums of weighted values are fp32 [queries, segments, d_v]."""
    rows: Any
    """Each row max and row sum are fp32 [queries, segments, 2]."""


def forward(arguments: Arguments, out: View, lse: Tensor, sinks: Tensor | None) -> None:
    call, (q, k) = arguments.call, map(_with_wide_padding, arguments.qkv[:2])
    tile, params, heads_kv = invariant_tile_of(call), call.params, call.k.size(2)
    count = -(-call.keys.max_length // SEGMENT_KEYS)
    few = _few_tokens(call, count)
    # A left-padded sequence starts at its first key that is not padding.
    origins = None if k.padding is None else k.padding.argmin(1)
    tensors = q, k, values_for(arguments, tile), out, lse, sinks, descales_of(call), origins

    def run(task: tl.constexpr, tile: Tile, segments: Segments) -> None:
        rows, is_packed = call.q.size(1) * params.num_heads // heads_kv, call.starts_q is not None
        tiles = program_count(rows, params.batch_size, heads_kv, tile.own, is_packed)
        at_once = min(_PROGRAMS_PER_CORE * cores(lse.device) // tiles + 2, count)
        launch(
            invariant_kernel,
            (tiles, at_once if task == _STORES else 1),
            *(*tensors, segments, count, few or -1, task, SEGMENT_KEYS // tile.other),
            FINDS_EDGES=finds_edges(call, tile),
            **arguments.for_kernel(tile, owns_keys=False, is_decoding=True),
        )

    if few:
        rows = params.batch_size * few * params.num_heads * count
        segments = Segments(lse.new_empty(rows * call.v.size(3)), lse.new_empty(2 * rows))
        run(_STORES, tile, segments)
        run(_ADDS_UP, tile._replace(own=_ROWS_TO_ADD_UP), segments)
    if few < call.queries.max_length:
        run(_WHOLE, tile, Segments(None, None))


def _with_wide_padding(view: View) -> View:
    """Triton groups a product's terms by the narrowest load that leads to it, a mask's included."""
    return view if view.padding is None else view._replace(padding=view.padding.int())


def _few_tokens(call: Call, count: int) -> int:
    """Return how many queries a sequence may have for its segments to be spread out, or 0."""
    params, tokens = call.params, call.queries.max_length
    if params.is_square or params.keys_per_query <= SEGMENT_KEYS:
        return 0
    bytes_per_token = 4 * params.batch_size * params.num_heads * count * call.v.size(3)
    most = min(_MOST_SCRATCH_BYTES // bytes_per_token, _MOST_TOKENS)
    if tokens <= most:
        return tokens
    return most if call.starts_q is not None or call.used_q is not None else 0


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "count", "few"))
def invariant_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, descales: Descales, origins: tl.tensor,
    segments: Segments, count: int, few: int, TASK: tl.constexpr, STEPS: tl.constexpr,
    FINDS_EDGES: tl.constexpr,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    index, head_kv, first = assign_tile(
        seqlens_q, rows_q, sequences, heads // config.GROUP, config.OWN, True, config.GROUP
    )
    queries = find_sequence(seqlens_q, index, sequences, rows_q, longest_q)
    if (queries.length > few) != (TASK == _WHOLE):
        return
    keys = find_sequence(seqlens_kv, index, sequences, rows_kv, longest_kv)
    band = find_band(left, right, bottom_right, queries.length, keys.length)
    tile = GroupTile(queries, keys, band, head_kv, first)
    origin = 0 * index if origins is None else tl.load(origins + index).to(tl.int32)
    lowest, stop = key_range(band, first, config)
    lowest = tl.maximum(lowest, origin)
    first_step, stop_step = (lowest - origin) // config.OTHER, tl.cdiv(stop - origin, config.OTHER)
    stop_segment = tl.where(lowest < stop, tl.cdiv(stop_step, STEPS), 0)
    if TASK != _WHOLE:
        stop_segment = tl.minimum(stop_segment, count)  # `max_seqlen_kv` may be too small.

    token, head = token_and_head(tile, tl.arange(0, config.OWN), config.GROUP)
    live, columns = live_tokens(q_view, queries, token), tl.arange(0, tile_width(config.DIM_V))
    inside = live[:, None] & (columns < config.DIM_V)[None, :]
    IN_FLIGHT: tl.constexpr = 1 + _ADDED_COLUMNS // max(tile_width(config.DIM_V), 128)
    row_max = tl.full([config.OWN], float("-inf"), tl.float32)
    row_sum = tl.zeros([config.OWN], tl.float32)
    out = tl.zeros([config.OWN, tile_width(config.DIM_V)], tl.float32)
    for segment in tl.range(
        first_step // STEPS + tl.program_id(1), stop_segment, tl.num_programs(1),
        num_stages=IN_FLIGHT if TASK == _ADDS_UP else None, disable_licm=True,
    ):  # fmt: skip
        if TASK != _WHOLE:
            at = ((queries.number * few + token) * heads + head) * count + segment
            stored = segments.out + (at[:, None] * config.DIM_V + columns[None, :])
        if TASK == _ADDS_UP:
            its_out = tl.load(stored, mask=inside, other=0.0)
            its_max = tl.load(segments.rows + 2 * at, mask=live, other=0.0)
            its_sum = tl.load(segments.rows + 2 * at + 1, mask=live, other=0.0)
        else:
            begin = tl.maximum(first_step, segment * STEPS)
            end = tl.minimum(stop_step, (segment + 1) * STEPS)
            its_out, its_max, its_sum = attend_steps(
                q_view, k_view, v_view, tile, origin, begin, end,
                None, None, descales, scoring, mods, bias, hidden, config, FINDS_EDGES,
            )  # fmt: skip
        if TASK == _STORES:
            tl.store(stored, its_out, mask=inside)
            tl.store(segments.rows + 2 * at, its_max, mask=live)
            tl.store(segments.rows + 2 * at + 1, its_sum, mask=live)
        else:
            old, new, row_max, row_sum = join_rows(row_max, row_sum, its_max, its_sum, scoring)
            out = out * old[:, None] + its_out * new[:, None]

    if TASK != _STORES:
        _, row_lse, final_scale = finalize(row_max, row_sum, live, scoring)
        if sinks is not None:
            sink = tl.load(sinks + head).to(tl.float32)
            row_lse, final_scale = add_sink(sink, row_lse, final_scale)
        final_scale *= value_descale(descales, head_kv)
        out = tl.where(live[:, None], out, 0.0) * final_scale[:, None]
        store_output(out_view, tile, out, config.GROUP, 0, config.DIM_V)
        store_lse(lse, tile, heads, row_lse, config.GROUP)
