"""Reading the pages that several sequences start with once for all of them.

Sequences with the same prefix form a group, under the first of them as its *leader*. One call takes
each group's queries as one sequence over the prefix, another takes each sequence's own keys, and a
last kernel merges the two. All of it is worked out on the device, from the page table itself.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.contract import Forward, ForwardPass
from attn_dispatch.backends.triton.device.addressing import (
    Seqlens,
    Sequence,
    View,
    find_sequence,
    statistics_offset,
    tile_width,
    view_of,
)
from attn_dispatch.backends.triton.device.groups import row_offsets
from attn_dispatch.backends.triton.device.ptx import await_earlier_kernels, let_next_kernel_start
from attn_dispatch.backends.triton.device.softmax import finite
from attn_dispatch.backends.triton.launch import launch
from attn_dispatch.backends.triton.tiles import overlap_options
from attn_dispatch.core.call import MOST_SHARING_TOKENS, Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.mask import OPEN

FEATURES = frozenset(
    {"shared_prefix", "paged", "lengths", "packed", "softcap", "sinks", "qk_descale", "v_descale"}
    | {"deterministic", "lse"}
)
"""With only these, a score depends on neither the key's position nor the query's sequence."""

_AT_ONCE, _HEADS_AT_ONCE = tl.constexpr(256), tl.constexpr(16)
_ALONE = tl.constexpr(2**30)


class Groups(NamedTuple):
    """Each of these is int32, with an entry for each sequence."""

    leaders: Any
    shared_keys: Any
    own_keys: Any
    places: Any
    """The row of the sequence's first query among those of all groups."""
    starts: Any
    """The first row of the group that the sequence leads. One more entry has the end."""


def are_read_once(call: Call) -> bool:
    """Tell whether a call has prefixes of which every query sees every key."""
    if call.prefix_lengths is None or call.params.batch_size < 2:
        return False
    left, right, bottom_right = call.params.band
    return left == OPEN and (right == OPEN or bottom_right) and features_of(call) <= FEATURES


def forward(call: Call, attend: ForwardPass) -> Forward:
    """`attend` runs the two calls, which have no prefixes."""
    q, params, table = call.q, call.params, cast(Tensor, call.page_table).contiguous()
    sequences, tokens = params.batch_size, min(call.queries.max_length, MOST_SHARING_TOKENS)
    groups = Groups(*(q.new_empty(sequences + n, dtype=torch.int32) for n in (0, 0, 0, 0, 1)))
    # It is written while other kernels run, so it must not take the place of their scratch.
    gathered = q.new_empty(1, min(q.shape[:2].numel(), sequences * tokens), *q.shape[2:])
    own_table, overlaps = torch.empty_like(table), overlap_options(call)
    of_queries = Seqlens(call.starts_q, call.used_q), q.size(1), tokens
    launch(
        _find_groups_kernel,
        (sequences,),
        *(groups, table, own_table, call.prefix_lengths, Seqlens(None, call.used_kv)),
        *(table.size(1), call.k.size(1), int(params.band.right != OPEN), *of_queries),
        OVERLAPS=overlaps["OVERLAPS"],
    )
    params = replace(params, has_shared_prefix=False)
    alone = call._replace(params=params, prefix_lengths=None)
    own = attend(alone._replace(page_table=own_table, used_kv=groups.own_keys))

    grid, sizes = (sequences, tokens), (*of_queries, gathered.size(1), q.size(2))
    launch(
        _gather_kernel, grid, groups, view_of(q), view_of(gathered), *sizes, q.size(3), **overlaps
    )
    of_groups = {"starts_q": groups.starts, "used_q": None, "used_kv": groups.shared_keys}
    params = replace(params, qkv_format="thd", max_seqlen_q=gathered.size(1), **_UNMASKED)
    shared = attend(alone._replace(params=params, q=gathered, sinks=None, **of_groups))
    results = view_of(own.out), own.lse, view_of(shared.out), shared.lse
    launch(_join_kernel, grid, groups, *results, *sizes, call.v.size(3), **overlaps)
    return own


_UNMASKED: dict[str, Any] = {
    "attn_mask_type": "no_mask",
    "window_size": None,
    "bottom_right_diagonal": None,
}


@triton.jit
def _claims(
    index: tl.tensor, table: tl.tensor, prefixes: tl.tensor, seqlens_kv: Seqlens,
    width: tl.tensor, page_size: tl.tensor, is_causal: tl.tensor,
    seqlens_q: Seqlens, rows_q: tl.tensor, tokens: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return how many pages a sequence may share, the last of them, and its number of keys."""
    sequences, capacity = tl.num_programs(0), width * page_size
    new = find_sequence(seqlens_q, index, sequences, rows_q, rows_q).length
    keys = find_sequence(seqlens_kv, index, sequences, capacity, capacity).length
    # A sequence keeps a key of its own, as the LSE of a row without keys may leave out the sink.
    seen_by_all = tl.minimum(tl.load(prefixes + index), keys - tl.maximum(is_causal * new, 1))
    pages = tl.where((new > 0) & (new <= tokens), tl.maximum(seen_by_all, 0) // page_size, 0)
    return pages, tl.load(table + index.to(tl.int64) * width + tl.maximum(pages - 1, 0)), keys


@triton.jit(do_not_specialize=("width", "page_size", "is_causal", "rows_q", "tokens"))
def _find_groups_kernel(
    groups: Groups, table: tl.tensor, own_table: tl.tensor, prefixes: tl.tensor,
    seqlens_kv: Seqlens, width: int, page_size: int, is_causal: int,
    seqlens_q: Seqlens, rows_q: int, tokens: int, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Find one sequence's leader, and write the table of the pages after its prefix."""
    if OVERLAPS:
        let_next_kernel_start()
    index, sequences, some = tl.program_id(0), tl.num_programs(0), tl.arange(0, _AT_ONCE)
    pages, last, keys = _claims(
        index, table, prefixes, seqlens_kv, width, page_size, is_causal, seqlens_q, rows_q, tokens
    )
    leader, others = index, 0
    for first in range(0, sequences, _AT_ONCE):
        those = tl.minimum(first + some, sequences - 1)
        their_pages, their_last, _ = _claims(
            those, table, prefixes, seqlens_kv, width, page_size, is_causal,
            seqlens_q, rows_q, tokens,
        )  # fmt: skip
        is_alike = (their_pages == pages) & (their_last == last) & (those != index)
        leader = tl.minimum(leader, tl.min(tl.where(is_alike, those, index)))
        others += tl.sum(is_alike.to(tl.int32))

    own, leaders = table + index.to(tl.int64) * width, table + leader.to(tl.int64) * width
    differences = tl.zeros([_AT_ONCE], tl.int32)
    for first in range(0, pages, _AT_ONCE):
        at = tl.minimum(first + some, pages - 1)
        differences |= tl.load(own + at) != tl.load(leaders + at)
    pages = tl.where((others > 0) & (tl.max(differences) == 0), pages, 0)
    tl.store(groups.leaders + index, tl.where(pages > 0, leader, _ALONE))
    tl.store(groups.shared_keys + index, pages * page_size)
    tl.store(groups.own_keys + index, keys - pages * page_size)
    left = tl.maximum(tl.cdiv(keys, page_size) - pages, 1)
    for first in range(0, left, _AT_ONCE):
        at = first + some
        moved = tl.load(own + tl.minimum(pages + at, width - 1))
        tl.store(own_table + index.to(tl.int64) * width + at, moved, mask=at < left)


@triton.jit
def _head_pointers(
    view: View, sequence: Sequence, token: tl.tensor, head: tl.tensor, heads: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    columns = tl.arange(0, tile_width(DIM))[None, :]
    rows = row_offsets(view, sequence, token, head)[:, None]
    pointers = view.data + (rows + columns.to(tl.int64) * view.column_stride)
    return pointers, (head < heads)[:, None] & (columns < DIM)


@triton.jit
def _all_groups(rows: tl.tensor) -> Sequence:
    return find_sequence(Seqlens(None, None), 0 * rows, 1, rows, rows)


@triton.jit(do_not_specialize=("rows_q", "tokens", "rows", "heads"))
def _gather_kernel(
    groups: Groups, q_view: View, gathered: View, seqlens_q: Seqlens, rows_q: int, tokens: int,
    rows: int, heads: int, DIM: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one token's queries to its group, where the groups follow their leaders' order."""
    if OVERLAPS:
        let_next_kernel_start()
    index, token, sequences = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    leader, place, end = tl.load(groups.leaders + index), 0, 0
    for first in range(0, sequences, _AT_ONCE):
        those = first + tl.arange(0, _AT_ONCE)
        theirs = tl.load(groups.leaders + those, mask=those < sequences, other=_ALONE)
        those = tl.minimum(those, sequences - 1)
        new = find_sequence(seqlens_q, those, sequences, rows_q, rows_q).length
        is_earlier = (theirs < leader) | ((theirs == leader) & (those < index))
        place += tl.sum(tl.where(is_earlier, new, 0))
        end += tl.sum(tl.where(theirs <= index, new, 0))
    if token == 0:
        tl.store(groups.places + index, place)
        tl.store(groups.starts + index + 1, end)
        tl.store(groups.starts, 0, mask=index == 0)

    queries = find_sequence(seqlens_q, index, sequences, rows_q, rows_q)
    if (leader != _ALONE) & (token < queries.length) & (place + token < rows):
        for first in range(0, heads, _HEADS_AT_ONCE):
            head = first + tl.arange(0, _HEADS_AT_ONCE)
            sources, inside = _head_pointers(q_view, queries, token, head, heads, DIM)
            targets, _ = _head_pointers(
                gathered, _all_groups(rows), place + token, head, heads, DIM
            )
            tl.store(targets, tl.load(sources, mask=inside), mask=inside)
    if OVERLAPS:  # It needs nothing of the call before it, but the next kernel waits only for this.
        await_earlier_kernels()


@triton.jit(do_not_specialize=("rows_q", "tokens", "rows", "heads"))
def _join_kernel(
    groups: Groups, out_view: View, lse: tl.tensor, shared_out: View, shared_lse: tl.tensor,
    seqlens_q: Seqlens, rows_q: int, tokens: int, rows: int, heads: int, DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge one token's result over its prefix into that over its own keys."""
    if OVERLAPS:
        await_earlier_kernels()
    index, token = tl.program_id(0), tl.program_id(1)
    queries = find_sequence(seqlens_q, index, tl.num_programs(0), rows_q, rows_q)
    leader, place = tl.load(groups.leaders + index), tl.load(groups.places + index) + token
    if (leader != _ALONE) & (token < queries.length) & (place < rows):
        for first in range(0, heads, _HEADS_AT_ONCE):
            head = first + tl.arange(0, _HEADS_AT_ONCE)
            targets, inside = _head_pointers(out_view, queries, token, head, heads, DIM)
            sources, _ = _head_pointers(shared_out, _all_groups(rows), place, head, heads, DIM)
            own, shared = tl.load(targets, mask=inside), tl.load(sources, mask=inside)
            at = lse + statistics_offset(queries, head, heads) + token
            own_lse = tl.load(at, mask=head < heads, other=0.0)
            its_lse = tl.load(shared_lse + head.to(tl.int64) * rows + place, head < heads, 0.0)
            most = finite(tl.maximum(own_lse, its_lse))
            of_own, of_shared = tl.exp(own_lse - most), tl.exp(its_lse - most)
            total = of_own + of_shared
            out = own * of_own[:, None] + shared * of_shared[:, None]
            out /= tl.where(total == 0, 1.0, total)[:, None]
            tl.debug_barrier()  # Several threads read each LSE, and one overwrites it.
            tl.store(targets, out.to(out_view.data.dtype.element_ty), mask=inside)
            tl.store(at, most + tl.log(total), mask=head < heads)
