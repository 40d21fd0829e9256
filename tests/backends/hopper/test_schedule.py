"""How heads are cut into parts, which kernel serves a call, and in what order tiles are dealt."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_dispatch.testing.calls import call_of
from tests.support.helpers import HAS_GPU, int32, qkv

pytest.importorskip("triton")

import triton
import triton.language as tl

from attn_dispatch.backends.hopper import descriptors, passes, schedule
from attn_dispatch.backends.hopper.device import columns
from attn_dispatch.backends.hopper.device.sums import slot_of
from attn_dispatch.backends.triton.device.addressing import Seqlens, find_sequence
from attn_dispatch.backends.triton.device.schedule import numbered_tile, program_count

DEVICE = "cuda" if HAS_GPU else "cpu"
BLOCK = 64


def plain(function, *arguments):
    return getattr(found := function(*arguments), "value", found)


def outline(b=1, sq=4096, skv=None, h=32, hkv=8, d=128, **options):
    """A call whose tensors have their sizes and no memory."""
    one = qkv(1, 1, 1, 1, 1, d, dtype=torch.bfloat16)
    sizes = {"q": (b, sq, h, d), "k": (b, skv or sq, hkv, d), "v": (b, skv or sq, hkv, d)}
    return call_of(**{x: one[x].expand(sizes[x]).requires_grad_() for x in one}, **options)


@pytest.fixture(autouse=True)
def _an_h100s_cores(monkeypatch):
    monkeypatch.setattr(schedule, "cores", lambda _device: 132)


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_parts_tile_a_head_and_none_leaves_its_box(dim):
    parts = range(plain(columns.part_count, dim))
    widths = [plain(columns.part_width, dim, part) for part in parts]
    starts = [plain(columns.part_start, dim, part) for part in parts]
    box, whole = plain(columns.box_width, dim), plain(columns.padded_width, dim)
    assert [*starts, whole] == [0, *accumulate(widths)]
    assert dim <= whole <= box * plain(columns.box_count, dim)
    for start, width in zip(starts, widths, strict=True):
        assert (width.bit_count(), start % width, width % 16) == (1, 0, 0)
        assert start % box + width <= box
    if dim <= 128:
        assert sum(plain(columns.dq_block_width, dim, rank) for rank in (0, 1)) == whole


@pytest.mark.parametrize(("dim", "whole"), [(40, 48), (72, 80), (80, 80), (96, 96), (192, 192)])
def test_common_heads_cost_no_more_than_the_next_multiple_of_16(dim, whole):
    assert plain(columns.padded_width, dim) == whole


@triton.jit(do_not_specialize=("per_bundle", "in_last", "rows", "sequences", "heads"))
def list_tiles(found, seqlens, per_bundle, in_last, rows, sequences, heads, BLOCK: tl.constexpr):
    number, count = tl.program_id(0), tl.num_programs(0)
    index, head, first = numbered_tile(
        number, count, per_bundle, seqlens, rows, sequences, heads, BLOCK, True, in_last
    )
    sequence = find_sequence(seqlens, index, sequences, rows, rows)
    tl.store(found + 4 * number, index)
    tl.store(found + 4 * number + 1, head)
    tl.store(found + 4 * number + 2, first)
    tl.store(
        found + 4 * number + 3, slot_of(seqlens, sequence, sequences, head, heads, BLOCK) + first
    )


@pytest.mark.parametrize("is_packed", [False, True])
@settings(max_examples=8)
@given(
    st.lists(st.integers(0, 200), min_size=1, max_size=3),
    st.integers(1, 3),
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
)
def test_each_tile_has_one_number_and_a_slot_of_its_own(is_packed, lengths, heads, bundles):
    lengths = lengths if is_packed else [lengths[0] + 1] * len(lengths)
    rows = sum(lengths) + 1 if is_packed else lengths[0]
    starts = int32([0, *accumulate(lengths)], DEVICE) if is_packed else None
    count = program_count(rows, len(lengths), heads, BLOCK, is_packed)
    found = torch.empty(count, 4, dtype=torch.int32, device=DEVICE)
    list_tiles[(count,)](found, Seqlens(starts, None), *bundles, rows, len(lengths), heads, BLOCK)
    busy = [tile for tile in found.tolist() if tile[2] < lengths[tile[0]]]
    assert sorted(tile[:3] for tile in busy) == [
        [index, head, first]
        for index, length in enumerate(lengths)
        for head in range(heads)
        for first in range(0, length, BLOCK)
    ]
    slots = {tile[3] for tile in busy}
    assert len(slots) == len(busy)
    assert slots <= set(range(0, count * BLOCK, BLOCK))


@pytest.mark.parametrize(
    ("sizes", "is_dynamic"),
    [
        ({"sq": 2048, "attn_mask_type": "causal"}, False),
        ({"b": 4, "sq": 512, "skv": 8192, "attn_mask_type": "causal_bottom_right"}, False),
        ({"b": 4, "attn_mask_type": "causal"}, True),
        ({"sq": 2048, "attn_mask_type": "padding", "seqlens_q": int32([7])}, True),
        ({"sq": 256, "attn_mask_type": "padding", "seqlens_q": int32([7])}, False),
    ],
)
def test_only_small_calls_of_known_lengths_do_without_the_counter(sizes, is_dynamic):
    assert schedule.forward_order(outline(**sizes), 128).is_dynamic == is_dynamic


@pytest.mark.parametrize(
    ("sizes", "heads"),
    [
        ({"b": 16, "sq": 1024}, 4),
        ({"b": 1, "sq": 1024}, 1),
        ({"b": 4, "sq": 4096}, 2),
        ({"b": 4, "sq": 32768}, 1),
        ({"b": 64, "sq": 3000, "h": 28, "hkv": 4}, 1),
        ({"b": 32, "sq": 1024, "hkv": 4}, 8),
        ({"b": 32, "sq": 1024, "hkv": 4, "attn_mask_type": "causal"}, 4),
    ],
)
def test_a_group_is_split_if_its_tiles_are_too_few_or_too_large(sizes, heads):
    assert schedule.backward_split(outline(**sizes), 128) == (heads, 1)


@pytest.mark.parametrize(
    ("sizes", "shares"),
    [
        ({"sq": 20000, "skv": 300, "h": 8}, 11),
        ({"sq": 20000, "skv": 300, "h": 8, "deterministic": True}, 1),
        ({"sq": 20000, "skv": 300, "h": 8, "attn_mask_type": "causal"}, 1),
        ({"sq": 600, "skv": 300, "h": 8}, 1),
        ({"sq": 20000, "skv": 2048, "h": 8}, 1),
    ],
)
def test_many_queries_over_few_keys_are_shared_out(sizes, shares):
    assert schedule.backward_split(outline(**sizes), 128) == (1, shares)


@pytest.mark.parametrize(
    ("sizes", "heads", "tiles"),
    [
        ({"b": 12, "sq": 512, "attn_mask_type": "causal"}, 1, (8 * 4, 2 * 132)),
        ({"b": 12, "sq": 8192, "attn_mask_type": "causal"}, 1, (32, 2 * 132)),
        ({"sq": 512, "attn_mask_type": "causal"}, 1, (8 * 4, 32 * 4)),
        ({"b": 12, "sq": 512, "attn_mask_type": "causal"}, 2, (48 * 4, 48 * 4)),
        ({"b": 12, "sq": 8192, "attn_mask_type": "causal"}, 2, (4 * 64, 4 * 64)),
        ({"b": 12, "sq": 512}, 1, (8 * 4, 8 * 4)),
    ],
)
def test_backward_bundles_are_large_only_to_even_out_the_end_or_for_several_heads(
    sizes, heads, tiles
):
    order = schedule.backward_order(outline(**sizes), 128, schedule.Split(heads, 1))
    assert (order.per_bundle, order.in_last) == tiles


def test_the_last_bundle_is_doubled_only_to_even_out_uneven_tiles():
    masked = outline(b=4, mask_mod=lambda b, h, i, j: j <= i)
    orders = {
        schedule.forward_order(outline(b=4), 128): 1,
        schedule.forward_order(outline(b=4, attn_mask_type="causal"), 128): 2,
        schedule.backward_order(outline(b=4), 128, schedule.Split(1, 1)): 1,
        schedule.backward_order(masked, 128, schedule.Split(1, 1)): 2,
    }
    assert [order.in_last / order.per_bundle for order in orders] == [*orders.values()]


@pytest.mark.parametrize(
    ("options", "has_kernel"),
    [
        ({}, True),
        ({"softcap": 30.0, "dropout_p": 0.1}, True),
        ({"sinks": torch.zeros(32, requires_grad=True)}, True),
        ({"h": 8, "sinks": torch.zeros(8, requires_grad=True)}, False),
        ({"deterministic": True}, False),
        ({"window_size": (7, 7)}, False),
        ({"sq": 9, "skv": 900, "attn_mask_type": "causal"}, False),
        ({"sq": 9, "skv": 900, "attn_mask_type": "causal_bottom_right"}, True),
    ],
)
def test_the_portable_kernels_take_what_five_products_cannot(options, has_kernel):
    assert passes.suits_five_products(outline(**options).params, False) == has_kernel


def test_a_descriptor_starts_at_its_tensor_and_a_small_one_gets_room():
    """For a box that is out of bounds, the hardware touches the 128 KiB after that address."""
    lengths = {"attn_mask_type": "padding", "seqlens_q": int32([5, 7], DEVICE)}
    for rows, is_copied in ((9, True), (900, False)):
        call = call_of(**qkv(sq=rows, dtype=torch.float16, device=DEVICE), **lengths)
        base = descriptors.of_rows(call.q, call.queries, BLOCK).descriptor.base
        assert (base.data_ptr() != call.q.data_ptr()) == is_copied
        assert base.untyped_storage().nbytes() >= 128 * 1024
        assert torch.equal(base, call.q)


def test_a_tensor_of_32_gib_is_left_to_the_portable_kernels():
    fits, too_large = (torch.empty(b, 2**20, 16, 128, device="meta") for b in (7, 8))
    assert descriptors.can_describe(fits)
    assert not descriptors.can_describe(too_large)
