"""A call, as the arguments that every attention kernel takes."""

from functools import cache, cached_property
from typing import Any, cast

import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device.addressing import Config, Seqlens, View, view_of
from attn_dispatch.backends.triton.device.pairs import Pairs, pairs_of
from attn_dispatch.backends.triton.device.products import invariant_precision_of, precision_of
from attn_dispatch.backends.triton.device.schedule import Summary
from attn_dispatch.backends.triton.device.scoring import scoring_of
from attn_dispatch.backends.triton.mods.argument import Sums, argument_of
from attn_dispatch.backends.triton.mods.source import Tiling
from attn_dispatch.backends.triton.prepass.bias_copy import BiasCopy, is_worth_copying
from attn_dispatch.backends.triton.prepass.blocks import Blocks, blocks_of, tile_states
from attn_dispatch.backends.triton.prepass.dropout_words import dropout_of
from attn_dispatch.backends.triton.prepass.horizon import horizons_of
from attn_dispatch.backends.triton.prepass.masks import (
    build_summary,
    cached_per_mask,
    is_worth_packing,
    pack_bits,
    padding_summary,
    states_of,
    summary_of,
)
from attn_dispatch.backends.triton.prepass.mod_bits import pack_mod, suits_bits
from attn_dispatch.backends.triton.tiles import Tile
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.mods.recorded import Mods

# Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16, unless it is listed
# in `do_not_specialize`. That option does not reach the members of a tuple, so these stay flat: in
# an aggregate, a new length or window would compile a new kernel.
UNSPECIALIZED = (
    *("rows_q", "rows_kv", "longest_q", "longest_kv", "sequences", "heads"),
    *("left", "right", "bottom_right"),
)
_ALL_QUERIES_OF_A_STEP = 128


class Arguments:
    def __init__(self, call: Call) -> None:
        self.call = call = _simplified(call)
        self._scoring = scoring_of(call)
        self._dropout = dropout_of(call)
        self._bias_copy: BiasCopy | None = None
        self._padding_q = _contiguous(call.padding_q, call.queries.max_length)
        self._padding_kv = _contiguous(call.padding_kv, call.keys.max_length)
        table = None if call.page_table is None else call.page_table.contiguous()
        k, v = view_of(call.k, self._padding_kv, table), view_of(call.v, self._padding_kv, table)
        self.qkv = self.query_view(call.q), k, v

    def query_view(self, tensor: Tensor) -> View:
        return view_of(tensor, self._padding_q)

    def key_view(self, tensor: Tensor) -> View:
        return view_of(tensor, self._padding_kv)

    def summary(self, tile: Tile, owns_keys: bool) -> Summary | None:
        """Return the mask's summary, if it differs along the side that a program loops over."""
        call = self.call
        group = call.q.size(2) // call.k.size(2) if owns_keys else 1
        if call.params.has_mask_mod:
            return self._summary_of_blocks(tile.own, tile.other, owns_keys, group)
        if (padding := self._padding_q if owns_keys else self._padding_kv) is not None:
            # Too cheap to keep, and often refilled in ways that PyTorch does not see.
            return padding_summary(padding, tile.other)
        if call.hidden is None or call.hidden.size(2 if owns_keys else 3) == 1:
            return None
        hidden = call.hidden.mT if owns_keys else call.hidden
        return cached_per_mask(build_summary, hidden, tile.own, tile.other, group)

    def summary_of_step(self, tile: Tile) -> Summary | None:
        """Return a block mask's summary for the decode kernel, with one row for each KV group."""
        if not (call := self.call).has_block_mask:
            return None
        group = call.q.size(2) // call.k.size(2)
        return self._summary_of_blocks(_ALL_QUERIES_OF_A_STEP, tile.other, False, group)

    def _summary_of_blocks(self, own: int, other: int, owns_keys: bool, group: int) -> Summary:
        """It takes two small launches, so nothing is kept, and nothing can go stale."""
        hidden, more = self.call.hidden, None
        if (padding := self._padding_q if owns_keys else self._padding_kv) is not None:
            more = states_of(padding[:, None, None], own, other, 1)
        elif hidden is not None:
            more = cached_per_mask(states_of, hidden.mT if owns_keys else hidden, own, other, group)
        blocks = self._blocks.transposed() if owns_keys else self._blocks
        return summary_of(tile_states(blocks, more, own, other, group))

    @cached_property
    def _blocks(self) -> Blocks:
        return blocks_of(self.call, cast(Mods, self.call.mods))

    def mask_in_bits(self, owns_keys: bool) -> Pairs:
        hidden = self.call.hidden
        if hidden is None or not is_worth_packing(self.call):
            return _pairs(hidden, owns_keys)
        return cached_per_mask(pack_bits, hidden.mT if owns_keys else hidden)

    @cached_property
    def horizons(self) -> Tensor | None:
        return horizons_of(self.call, *self.qkv[:2], self._scoring)

    def _bias(self, owns_keys: bool) -> Pairs:
        bias = self.call.bias
        if bias is None or not is_worth_copying(self.call, owns_keys):
            return _pairs(bias, owns_keys)
        self._bias_copy = self._bias_copy or BiasCopy(bias)
        return pairs_of(self._bias_copy.aligned(owns_keys))

    def for_tiled_kernel(self, tile: Tile, owns_keys: bool, sums: Sums = ()) -> dict[str, Any]:
        """Return `for_kernel`'s parameters, and those by which a kernel skips hidden tiles."""
        call, mods = self.call, self.call.mods
        if mods and self._packs_mod(tile):
            blocks = self._blocks.transposed() if owns_keys else self._blocks
            states = tile_states(blocks, None, tile.own, tile.other, 1)
            hidden, states = pack_mod(call, states, blocks.lengths, tile.own, tile.other, owns_keys)
            summary: Summary | None = summary_of(states)
            mods = mods._replace(mask=None)
        else:
            summary, hidden = self.summary(tile, owns_keys), self.mask_in_bits(owns_keys)
        return self._common(tile, owns_keys, is_decoding=False) | {
            "summary": summary,
            "horizons": self.horizons,
            "hidden": hidden,
            "mods": argument_of(mods, call.captured, Tiling(owns_keys), sums),
        }

    def _packs_mod(self, tile: Tile) -> bool:
        """The bits take the place of a mask tensor, so the call must have none."""
        call = self.call
        is_alone = call.hidden is None and self._padding_q is None and self._padding_kv is None
        return call.params.has_mask_mod and is_alone and suits_bits(call, self._blocks, tile.other)

    def for_kernel(self, tile: Tile, owns_keys: bool, is_decoding: bool = False) -> dict[str, Any]:
        """Return the parameters and launch options that all attention kernels share, by name."""
        call = self.call
        return self._common(tile, owns_keys, is_decoding) | {
            "hidden": _pairs(call.hidden, owns_keys),
            "mods": argument_of(call.mods, call.captured, Tiling(owns_keys, not is_decoding)),
        }

    def _common(self, tile: Tile, owns_keys: bool, is_decoding: bool) -> dict[str, Any]:
        call, params = self.call, self.call.params
        rows_q, rows_kv = call.q.size(1), call.key_rows[1]
        unbounded = rows_q + rows_kv
        left, right = params.band.reach(unbounded)
        # A bias or a mask ends at `max_seqlen`, so no sequence may run past that.
        masks = call.bias, call.hidden, call.padding_kv
        has_extent = params.has_mask_mod or any(x is not None for x in masks)
        group = params.num_heads // params.num_gqa_groups
        is_invariant = is_decoding and params.batch_invariant
        precision = (
            invariant_precision_of(call.q) if is_invariant else precision_of(call.q, is_decoding)
        )
        return {
            "scoring": self._scoring,
            "bias": self._bias(owns_keys),
            "dropout": self._dropout,
            "seqlens_q": Seqlens(call.starts_q, call.used_q),
            "seqlens_kv": Seqlens(call.starts_kv, call.used_kv),
            "rows_q": rows_q,
            "rows_kv": rows_kv,
            "longest_q": call.queries.max_length if has_extent else rows_q,
            "longest_kv": call.keys.max_length if has_extent else rows_kv,
            "sequences": params.batch_size,
            "heads": params.num_heads,
            "left": min(left, unbounded),
            "right": min(right, unbounded),
            "bottom_right": int(params.band.bottom_right),
            "config": _config(group, call.q.size(3), call.v.size(3), precision, tile),
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            "maxnreg": tile.registers,
            # Left to itself, the compiler might fuse other pairs of operations in each kernel.
            "enable_fp_fusion": not is_invariant,
        }


@cache
def _config(group: int, dim_qk: int, dim_v: int, precision: str | None, tile: Tile) -> Config:
    return Config._make(map(tl.constexpr, (group, dim_qk, dim_v, precision, tile.own, tile.other)))


def is_key_mask(hidden: Tensor | None) -> bool:
    """Tell whether a mask is the same for all heads and queries, so that it counts as padding."""
    return hidden is not None and unexpanded(hidden).shape[1:3] == (1, 1)


def _simplified(call: Call) -> Call:
    """Convert a call's tensors to the forms that the kernels read."""
    if call.bias is not None and call.bias.element_size() not in (2, 4):
        call = call._replace(bias=unexpanded(call.bias).float())
    if call.hidden is not None:
        hidden = unexpanded(call.hidden)
        if not is_key_mask(hidden):
            return call._replace(hidden=hidden)
        padding = hidden[:, 0, 0].expand(call.params.batch_size, call.params.max_seqlen_kv)
        return call._replace(hidden=None, padding_kv=padding)
    if call.padding_q is not None and call.params.band.bottom_right:
        used_q, used_kv = call.valid_ends()
        return call._replace(used_q=used_q, used_kv=used_kv)
    return call


def _contiguous(padding: Tensor | None, longest: int) -> Tensor | None:
    return None if padding is None else padding[:, :longest].contiguous()


def _pairs(tensor: Tensor | None, transposed: bool) -> Pairs:
    return pairs_of(tensor.mT if transposed and tensor is not None else tensor)
