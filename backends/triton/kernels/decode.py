"""The forward pass for few queries, whose time goes into reading the keys and values.

A tile holds the queries of a whole KV group, so the group reads its keys once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from attn_dispatch.backends.triton.arguments import UNSPECIALIZED, Arguments
from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    Sequence,
    View,
    find_sequence,
    group_pointers,
    live_tokens,
    load_keys_and_values,
    statistics_offset,
    tile_width,
    token_and_head,
    view_of,
)
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.fp8 import (
    Descales,
    as_operand,
    descales_of,
    value_descale,
)
from attn_dispatch.backends.triton.device.masking import (
    SequenceBand,
    apply_mask,
    find_band,
    load_pair_tile,
)
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.ptx import unpack_e4m3
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    TileRange,
    listed_tiles,
    step_count,
    step_row,
)
from attn_dispatch.backends.triton.device.scoring import Scoring, tile_scores
from attn_dispatch.backends.triton.device.softmax import add_sink, finalize, finite, online_softmax
from attn_dispatch.backends.triton.kernels import splits
from attn_dispatch.backends.triton.kernels.splits import (
    MAX_ITEMS,
    Parts,
    find_share,
    slot_of,
    store_part,
)
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import decode_tile_of
from attn_dispatch.core.call import Call

_MAX_TOKENS = 127
_MAX_MASKED_TOKENS = 63
"""More queries than this fill a tile of the forward kernel, which skips what a mask hides."""
_WARP_GROUP_ROWS = 64
"""From here on the tensor cores read the values from shared memory, in either order."""
_NARROWEST_TILE = 16
_FEW_ITEMS = tl.constexpr(32)
_ALL_UNITS = tl.constexpr(2**30)


def is_decoding(call: Call) -> bool:
    """Tell whether the decode kernel runs a call. Neither grad mode nor more keys change that."""
    params, tokens = call.params, call.queries.max_length
    has_bare_mask = call.hidden is not None or (params.has_mask_mod and not call.has_block_mask)
    most = _MAX_MASKED_TOKENS if has_bare_mask else _MAX_TOKENS
    is_step = tokens == 1 or (tokens <= most and tokens < call.keys.max_length)
    return is_step and not (params.attention_dropout or params.return_max_logit)


def decode(arguments: Arguments, out: View, lse: Tensor, sinks: Tensor | None) -> None:
    call, (q, k, v) = arguments.call, arguments.qkv
    tile, programs = decode_tile_of(call)
    schedule = splits.schedule_for(call, tile, programs)
    parts = splits.empty_parts(call, schedule)
    if call.v.element_size() == 1 and tile.own < _WARP_GROUP_ROWS:
        v = view_of(_in_pairs(call.v, call.q.dtype), v.padding, v.page_table)
    launch(
        decode_kernel,
        ((schedule.shares or call.params.batch_size * schedule.tiles) * call.k.size(2),),
        *(q, k, v, out, lse, sinks, descales_of(call), parts, call.queries.max_length),
        shares=schedule.shares,
        smallest_share=schedule.smallest_share,
        OVERLAPS=splits.overlaps_launches(call),
        summary=arguments.summary_of_step(tile),
        **arguments.for_kernel(tile, owns_keys=False, is_decoding=True),
    )
    splits.merge(call, schedule, tile, parts, out, lse)


def _in_pairs(v: Tensor, query_dtype: torch.dtype) -> Tensor:
    """FP8 values as int16, two columns to an element, where their layout allows that.

    The tensor cores take values transposed, and a GPU transposes bytes only one at a time.
    """
    *outer, last = v.stride()
    is_even = not (outer[0] | outer[1] | outer[2] | v.size(3) | int(v.storage_offset())) % 2
    fits = last == 1 and is_even and v.size(3) > _NARROWEST_TILE and query_dtype != torch.float32
    return v.view(torch.int16) if fits else v


@triton.jit(do_not_specialize=(*UNSPECIALIZED, "tokens", "shares", "smallest_share"))
def decode_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, descales: Descales, parts: Parts,
    tokens: int, shares: int, smallest_share: int, OVERLAPS: tl.constexpr, summary: Summary,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    """Attend for at most `tokens` queries per sequence.

    `splits` defines items, units and shares.
    """
    if OVERLAPS:
        gdc_launch_dependents()
    # Neighbouring programs read the heads of the same rows.
    heads_kv = heads // config.GROUP
    share, head_kv = tl.program_id(0) // heads_kv, tl.program_id(0) % heads_kv
    tiles = tl.cdiv(tokens * config.GROUP, config.OWN)
    first_item, stop_item, start, size = share, share + 1, 0 * share, 0 * share + _ALL_UNITS
    # The plan is on every program's critical path, so a small batch gets a short version of it.
    is_few = (sequences * tiles <= _FEW_ITEMS).to(tl.int32)
    for IS_FEW in tl.static_range(2):
        if (shares > 0) & (is_few == IS_FEW):
            every = tl.arange(0, _FEW_ITEMS if IS_FEW else MAX_ITEMS)
            indices = tl.minimum(every // tiles, sequences - 1)
            all_queries = find_sequence(seqlens_q, indices, sequences, rows_q, longest_q)
            all_keys = find_sequence(seqlens_kv, indices, sequences, rows_kv, longest_kv)
            bands = find_band(left, right, bottom_right, all_queries.length, all_keys.length)
            _lowest, all_steps = _key_range(bands, every % tiles, config)
            units = tl.where(every < sequences * tiles, all_steps + 1, 0)
            first_item, stop_item, start, size = find_share(share, units, shares, smallest_share)

    last_share = share
    for item in tl.range(first_item, stop_item, disable_licm=True):  # hoisted addresses would spill
        queries = find_sequence(seqlens_q, item // tiles, sequences, rows_q, longest_q)
        keys = find_sequence(seqlens_kv, item // tiles, sequences, rows_kv, longest_kv)
        band = find_band(left, right, bottom_right, queries.length, keys.length)
        lowest, steps = _key_range(band, item % tiles, config)
        token, head = token_and_head(
            item % tiles * config.OWN + tl.arange(0, config.OWN), head_kv, config.GROUP
        )
        coord = TileCoord(queries.number, head[:, None], token, lowest)
        first_step, stop_step = tl.maximum(-start - 1, 0), tl.minimum(size - start - 1, steps)
        listed = None
        if summary is not None:
            # Shares are cut as if no key were hidden. Each takes that part of the visible tiles.
            listed = _visible_tiles(summary, hidden, queries, head_kv, band, lowest, steps, config)
            count = step_count(listed, True).to(tl.int64)
            first_step = (first_step * count // tl.maximum(steps, 1)).to(tl.int32)
            stop_step = (stop_step * count // tl.maximum(steps, 1)).to(tl.int32)
        out, row_lse, remainder, final_scale = _attend(
            q_view, k_view, v_view, queries, keys, band, coord, head, head_kv,
            first_step, stop_step, listed, summary, descales, scoring, mods, bias, hidden, config,
        )  # fmt: skip

        begins_it = start >= 0
        if sinks is not None:
            sink = tl.where(begins_it, tl.load(sinks + head).to(tl.float32), float("-inf"))
            with_sink, final_scale = add_sink(sink, row_lse, final_scale)
            row_lse, remainder = with_sink, tl.where(with_sink == row_lse, remainder, 0.0)
        out *= (final_scale * value_descale(descales, head_kv))[:, None]
        start += steps + 1
        if begins_it & (start <= size):
            written = token < queries.writable
            targets, inside = group_pointers(out_view, queries, token, head, written, config.DIM_V)
            tl.store(targets, out.to(out_view.data.dtype.element_ty), mask=inside)
            tl.store(lse + statistics_offset(queries, head, heads) + token, row_lse, mask=written)
        else:
            slot = slot_of(share, item, begins_it, shares, sequences * tiles)
            lane, part_rows = (
                slot * heads_kv + head_kv,
                tl.minimum(tokens * config.GROUP, config.OWN),
            )
            store_part(parts, lane, part_rows, out, row_lse, remainder, config.DIM_V)
            last_share = tl.where(begins_it, share + (start - 1) // size, share)

    if (shares > 0) & (head_kv == 0):
        tl.store(parts.cuts + 2 * share, stop_item - 1)
        tl.store(parts.cuts + 2 * share + 1, last_share)


@triton.jit
def _key_range(band: SequenceBand, tile: tl.tensor, config: Config) -> tuple[tl.tensor, tl.tensor]:
    """Return the lowest key that a tile's queries see, and the steps from there to the highest."""
    first = tile * config.OWN // config.GROUP
    last = tl.minimum((tile * config.OWN + config.OWN - 1) // config.GROUP, band.own_length - 1)
    lowest = tl.maximum(first + band.low, 0)
    stop = tl.minimum(last + band.high + 1, band.other_length)
    return lowest, tl.where(first <= last, tl.cdiv(tl.maximum(stop - lowest, 0), config.OTHER), 0)


@triton.jit
def _visible_tiles(
    summary: Summary, hidden: Pairs, queries: Sequence, head_kv: tl.tensor, band: SequenceBand,
    lowest: tl.tensor, steps: tl.tensor, config: Config,
) -> TileRange:  # fmt: skip
    """Return the tiles of keys that a block mask leaves of these steps. All of them are edges."""
    begin = lowest // config.OTHER
    stop = tl.minimum(lowest + steps * config.OTHER, band.other_length)
    end = tl.where(steps > 0, tl.cdiv(stop, config.OTHER), begin)
    return listed_tiles(
        begin, begin, begin, end, hidden, summary, queries, head_kv, 0 * end, config
    )


@triton.jit
def _attend(
    q_view: View, k_view: View, v_view: View, queries: Sequence, keys: Sequence, band: SequenceBand,
    origin: TileCoord, head: tl.tensor, head_kv: tl.tensor,
    first_step: tl.tensor, stop_step: tl.tensor, listed: TileRange, summary: Summary,
    descales: Descales, scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs,
    config: Config,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Attend over some steps from `origin`, or over some of the listed tiles.

    Returns the output, its LSE, the LSE's rounding error, and the factor that normalizes it.
    """
    IN_PAIRS: tl.constexpr = v_view.data.dtype.element_ty == tl.int16
    COLUMNS: tl.constexpr = config.DIM_V // 2 if IN_PAIRS else config.DIM_V
    live = live_tokens(q_view, queries, origin.first)
    pointers, inside = group_pointers(q_view, queries, origin.first, head, live, config.DIM_QK)
    q = tl.load(pointers, mask=inside, other=0.0)
    q, descale = as_operand(q, k_view.data, descales, head_kv, False)

    row_max = tl.full([config.OWN], float("-inf"), tl.float32)
    row_sum = tl.zeros([config.OWN], tl.float32)
    out = tl.zeros([config.OWN, tile_width(COLUMNS)], tl.float32)
    odd = out
    for step in range(first_step, stop_step):
        if summary is None:
            key = origin.other_first + step * config.OTHER
        else:
            key = step_row(listed, summary, step, config, True)
        coord = TileCoord(origin.sequence, origin.head, origin.first, key)
        k, v = load_keys_and_values(
            k_view, v_view, keys, head_kv, key, config.OTHER, config.DIM_QK, COLUMNS, True
        )
        biases = load_pair_tile(bias, band, coord, config.OWN, config.OTHER, True)
        flags = load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True)

        scores, _ = tile_scores(
            q, k.to(q.dtype), biases, scoring, mods, band, coord, config.PRECISION, descale
        )
        scores = apply_mask(scores, band, coord, flags, mods, k_view, keys)
        weights, row_scale, row_max, row_sum = online_softmax(
            scores, row_max, row_sum, scoring, True
        )
        weights = weights.to(q.dtype)
        if IN_PAIRS:
            odd = tl.dot(weights, unpack_e4m3(v, True), odd * row_scale[:, None])
            v = unpack_e4m3(v, False)
        out = tl.dot(
            weights, v.to(q.dtype), out * row_scale[:, None], input_precision=config.PRECISION
        )
    if IN_PAIRS:
        out = tl.interleave(out, odd)
    row_max, lse, final_scale = finalize(row_max, row_sum, live, scoring)
    remainder = (finite(row_max) - finite(lse)) - tl.log(final_scale)
    return tl.where(live[:, None], out, 0.0), lse, remainder, final_scale
