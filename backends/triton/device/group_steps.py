"""The loop in which a tile of a KV group's queries attends over some steps of its keys."""

import triton
import triton.language as tl

from attn_dispatch.backends.triton.device.addressing import (
    Config,
    View,
    load_keys_and_values,
    load_rows,
    tile_width,
)
from attn_dispatch.backends.triton.device.fp8 import Descales, as_operand
from attn_dispatch.backends.triton.device.groups import (
    GroupTile,
    group_pointers,
    is_edge,
    token_and_head,
)
from attn_dispatch.backends.triton.device.masking import apply_mask, load_pair_tile
from attn_dispatch.backends.triton.device.mods import MASK
from attn_dispatch.backends.triton.device.pairs import Pairs, TileCoord
from attn_dispatch.backends.triton.device.products import add_weighted, row_products
from attn_dispatch.backends.triton.device.ptx import unpack_e4m3
from attn_dispatch.backends.triton.device.schedule import Summary, TileRange, step_row
from attn_dispatch.backends.triton.device.scoring import Scoring, modify_scores
from attn_dispatch.backends.triton.device.softmax import online_softmax


@triton.constexpr_function
def leading_columns(dim: int) -> int:
    """Return the columns of a head's first part. A head of 576 has a second one of 64."""
    return 1 << dim.bit_length() >> 1 if dim > 256 else dim


@triton.jit
def attend_steps(
    q_view: View, k_view: View, v_view: View, tile: GroupTile,
    origin: tl.tensor, first_step: tl.tensor, stop_step: tl.tensor,
    listed: TileRange, summary: Summary,
    descales: Descales, scoring: Scoring, mods: tl.tuple, bias: Pairs, hidden: Pairs,
    config: Config, FINDS_EDGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Attend over some steps from the key `origin` on, or over some of the listed tiles.

    Return the sum of weighted values, the row max and the row sum. If `v_view` has no data, the
    values are the keys' first part. With `FINDS_EDGES`, only steps at a band's edge are masked.
    """
    LEADING: tl.constexpr = leading_columns(config.DIM_QK)
    REST: tl.constexpr = config.DIM_QK - LEADING
    IN_PAIRS: tl.constexpr = v_view.data is not None and v_view.data.dtype.element_ty == tl.int16
    COLUMNS: tl.constexpr = config.DIM_V // 2 if IN_PAIRS else config.DIM_V
    ALL_EDGES: tl.constexpr = (
        not FINDS_EDGES
        or hidden.data is not None
        or k_view.padding is not None
        or mods[MASK] is not None
    )
    keys, band, head_kv = tile.keys, tile.band, tile.head_kv
    token, head = token_and_head(tile, tl.arange(0, config.OWN), config.GROUP)
    q, descale = _load_queries(q_view, k_view, tile, descales, config, 0, LEADING)
    if REST:
        q_rest, rest_descale = _load_queries(q_view, k_view, tile, descales, config, LEADING, REST)

    row_max = tl.full([config.OWN], float("-inf"), tl.float32)
    row_sum = tl.zeros([config.OWN], tl.float32)
    out = tl.zeros([config.OWN, tile_width(COLUMNS)], tl.float32)
    odd = out
    for step in range(first_step, stop_step):
        if summary is None:
            key = origin + step * config.OTHER
        else:
            key = step_row(listed, summary, step, config, True)
        coord = TileCoord(tile.queries.number, head[:, None], token, key)
        if v_view.data is None:
            k = load_rows(k_view, keys, head_kv, key, config.OTHER, LEADING, True).to(q.dtype)
            v = k
        else:
            k, v = load_keys_and_values(
                k_view, v_view, keys, head_kv, key, config.OTHER, LEADING, COLUMNS, True
            )
        if REST:
            k_rest = load_rows(k_view, keys, head_kv, key, config.OTHER, REST, True, LEADING)
        biases = load_pair_tile(bias, band, coord, config.OWN, config.OTHER, True)
        flags = load_pair_tile(hidden, band, coord, config.OWN, config.OTHER, True)

        scores = row_products(q, k.to(q.dtype), config.PRECISION) * descale
        if REST:
            scores += row_products(q_rest, k_rest.to(q.dtype), config.PRECISION) * rest_descale
        scores, _ = modify_scores(scores, biases, scoring, mods, band, coord, q.dtype == tl.float32)
        if ALL_EDGES or is_edge(tile, key, config):
            scores = apply_mask(scores, band, coord, flags, mods, k_view, keys)
        weights, row_scale, row_max, row_sum = online_softmax(
            scores, row_max, row_sum, scoring, True
        )
        if IN_PAIRS:
            odd *= row_scale[:, None]
            odd = add_weighted(odd, weights, unpack_e4m3(v, True), config.PRECISION)
            v = unpack_e4m3(v, False)
        out = add_weighted(out * row_scale[:, None], weights, v.to(q.dtype), config.PRECISION)
    if IN_PAIRS:
        out = tl.interleave(out, odd)
    return out, row_max, row_sum


@triton.jit
def _load_queries(
    q_view: View, k_view: View, tile: GroupTile, descales: Descales, config: Config,
    START: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    pointers, inside = group_pointers(
        q_view, tile, config.GROUP, config.OWN, START, tile_width(COLUMNS), START + COLUMNS, False
    )
    q = tl.load(pointers, mask=inside, other=0.0)
    return as_operand(q, k_view.data, descales, tile.head_kv, False)
