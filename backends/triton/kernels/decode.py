"""The forward pass of a step: a few queries over many keys, or any mix of such and longer ones.

A tile holds the queries of a whole KV group, and `splits` shares the keys among the programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.arguments import UNSPECIALIZED, Arguments
from attn_dispatch.backends.triton.device.addressing import NO_VIEW, Config, Seqlens, View, view_of
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.fp8 import Descales, descales_of, value_descale
from attn_dispatch.backends.triton.device.group_steps import attend_steps
from attn_dispatch.backends.triton.device.groups import (
    live_tokens,
    store_lse,
    store_output,
    token_and_head,
)
from attn_dispatch.backends.triton.device.pairs import Pairs
from attn_dispatch.backends.triton.device.ptx import await_earlier_kernels, let_next_kernel_start
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    TileRange,
    listed_tiles,
    step_count,
)
from attn_dispatch.backends.triton.device.scoring import Scoring
from attn_dispatch.backends.triton.device.splits import (
    Batch,
    Split,
    find_items,
    find_share,
    find_split,
    item_range,
    step_range,
    whole_item,
)
from attn_dispatch.backends.triton.kernels import merge, splits
from attn_dispatch.backends.triton.kernels.merge import (
    Parts,
    finalize_split,
    note_cut,
    note_no_cut,
    store_part,
    store_part_lse,
)
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import (
    WARPGROUP_ROWS,
    Tile,
    decode_tile_of,
    finds_edges,
    has_values_in_keys,
    overlap_options,
)
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of

MIXED_FEATURES = frozenset(
    {"paged", "lengths", "packed", "softcap", "alibi", "sinks", "qk_descale", "v_descale"}
    | {"shared_prefix", "deterministic", "batch_invariant", "lse"}
)
"""With any other, long chunks are better off in the forward kernel."""

_MAX_TOKENS = 127
_MAX_MASKED_TOKENS = 63
"""More queries than this fill a tile of the forward kernel, which skips what a mask hides."""
_WIDEST_OTHER_KERNEL = 512
_NARROWEST_TILE = 16
_LANES = 8
_FEW_SEQUENCES, _MANY_SEQUENCES = tl.constexpr(32), tl.constexpr(512)


def is_decoding(call: Call) -> bool:
    """Tell whether the decode kernel runs a call. Neither grad mode nor more keys change that."""
    if call.q.size(3) > _WIDEST_OTHER_KERNEL or has_few_queries(call):
        return True
    return may_be_mixed(call) and decode_tile_of(call)[0].own >= WARPGROUP_ROWS


def has_few_queries(call: Call) -> bool:
    params, tokens = call.params, call.queries.max_length
    has_bare_mask = call.hidden is not None or (params.has_mask_mod and not call.has_block_mask)
    most = _MAX_MASKED_TOKENS if has_bare_mask else _MAX_TOKENS
    is_step = tokens == 1 or (tokens <= most and tokens < call.keys.max_length)
    return is_step and not (params.attention_dropout or params.return_max_logit)


def may_be_mixed(call: Call) -> bool:
    """Tell whether sequences may each add their own number of tokens to a cache of many keys."""
    params = call.params
    is_uneven = call.used_q is not None if call.starts_q is None else splits.has_few_tokens(call)
    has_long_keys = params.band.bottom_right and params.max_seqlen_kv >= 2 * params.max_seqlen_q
    is_step = params.batch_size > 1 and is_uneven and (params.is_paged or has_long_keys)
    return is_step and call.q.element_size() <= 2 and features_of(call) <= MIXED_FEATURES


def values_for(arguments: Arguments, tile: Tile) -> View:
    """Return v as `attend_steps` takes it."""
    call, v = arguments.call, arguments.qkv[2]
    if has_values_in_keys(call):
        return NO_VIEW
    if call.v.element_size() == 1 and tile.own < WARPGROUP_ROWS:
        return view_of(_in_pairs(call.v, call.q.dtype), v.padding, v.page_table)
    return v


def decode(arguments: Arguments, out: View, lse: Tensor, sinks: Tensor | None) -> None:
    call, (q, k, _) = arguments.call, arguments.qkv
    tile, programs = decode_tile_of(call)
    schedule = splits.schedule_for(call, tile, programs, max(call.k.size(2), _LANES))
    parts = merge.empty_parts(call, schedule)
    launch(
        decode_kernel,
        (schedule.programs(call),),
        *(q, k, values_for(arguments, tile), out, lse, sinks, descales_of(call), parts, *schedule),
        FINDS_EDGES=finds_edges(call, tile),
        **overlap_options(call),
        summary=arguments.summary_of_step(tile),
        **arguments.for_kernel(tile, owns_keys=False, is_decoding=True),
    )
    merge.merge(call, schedule, tile, parts, out, lse)


def _in_pairs(v: Tensor, query_dtype: torch.dtype) -> Tensor:
    """FP8 values as int16, two columns to an element, where their layout allows that.

    The tensor cores take values transposed, and a GPU transposes bytes only one at a time.
    """
    *outer, last = v.stride()
    is_even = not (outer[0] | outer[1] | outer[2] | v.size(3) | int(v.storage_offset())) % 2
    fits = last == 1 and is_even and v.size(3) > _NARROWEST_TILE and query_dtype != torch.float32
    return v.view(torch.int16) if fits else v


@triton.jit(do_not_specialize=(*UNSPECIALIZED, *splits.UNSPECIALIZED))
def decode_kernel(
    q_view: View, k_view: View, v_view: View, out_view: View,
    lse: tl.tensor, sinks: tl.tensor, descales: Descales, parts: Parts,
    lanes: int, shares: int, items: int, smallest_share: int, most_steps: int, part_rows: int,
    FINDS_EDGES: tl.constexpr, OVERLAPS: tl.constexpr, summary: Summary,
    scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs, dropout: Dropout,
    seqlens_q: Seqlens, seqlens_kv: Seqlens,
    rows_q: int, rows_kv: int, longest_q: int, longest_kv: int, sequences: int, heads: int,
    left: int, right: int, bottom_right: int, config: Config,
) -> None:  # fmt: skip
    if OVERLAPS:
        await_earlier_kernels()
        let_next_kernel_start()
    batch = Batch(
        seqlens_q.starts, seqlens_q.used, seqlens_kv.starts, seqlens_kv.used,
        rows_q, rows_kv, longest_q, longest_kv, sequences, heads, left, right, bottom_right,
        lanes, most_steps,
    )  # fmt: skip
    if shares == 0:
        share = whole_item(batch, items)
    elif sequences <= _FEW_SEQUENCES:  # Every program waits for this, so it has a short version.
        share = find_share(
            batch, shares, smallest_share, tl.arange(0, _FEW_SEQUENCES), True, config
        )
    else:
        some = tl.arange(0, _MANY_SEQUENCES)
        share = find_share(batch, shares, smallest_share, some, False, config)
    note_no_cut(parts, shares)

    unit = share.first_unit
    # Hoisted addresses would spill.
    for index in tl.range(share.first_sequence, share.stop_sequence, disable_licm=True):
        of_sequence = find_items(batch, tl.cast(index, tl.int32), config)
        first_item, stop_item = item_range(batch, share, of_sequence, unit, config)
        for item in tl.range(first_item, stop_item, disable_licm=True):
            split = find_split(batch, share, of_sequence, unit, item, config)
            tile, steps, listed = split.tile, split.steps, None
            if summary is not None:
                # Shares are cut as if no key were hidden. Each takes that part of those in sight.
                listed = _visible_tiles(summary, hidden, split, config)
                steps = step_count(listed, True)
            first_step, stop_step = step_range(split, steps)
            out, row_max, row_sum = attend_steps(
                q_view, k_view, v_view, tile, split.lowest, first_step, stop_step,
                listed, summary, descales, scoring, mods, bias, hidden, config, FINDS_EDGES,
            )  # fmt: skip

            token, head = token_and_head(tile, tl.arange(0, config.OWN), config.GROUP)
            live = live_tokens(q_view, tile.queries, token)
            row_lse, remainder, final_scale = finalize_split(
                split, row_max, row_sum, live, head, sinks, scoring
            )
            final_scale *= value_descale(descales, tile.head_kv)
            out = tl.where(live[:, None], out, 0.0) * final_scale[:, None]
            if split.is_whole:
                store_output(out_view, tile, out, config.GROUP, 0, config.DIM_V)
                store_lse(lse, tile, heads, row_lse, config.GROUP)
            else:
                store_part(parts, part_rows, split, out, config.GROUP, 0, 0, config.DIM_V)
                store_part_lse(parts, part_rows, split, row_lse, remainder, config.GROUP, 0)
                note_cut(parts, share, split)
        unit += of_sequence.units


@triton.jit
def _visible_tiles(summary: Summary, hidden: Pairs, split: Split, config: Config) -> TileRange:
    """Return the tiles of keys that a block mask leaves of these steps. All of them are edges."""
    tile, begin = split.tile, split.lowest // config.OTHER
    stop = tl.minimum(split.lowest + split.steps * config.OTHER, tile.band.other_length)
    end = tl.where(split.steps > 0, tl.cdiv(stop, config.OTHER), begin)
    return listed_tiles(
        begin, begin, begin, end, hidden, summary, tile.queries, tile.head_kv, 0 * end, config
    )
