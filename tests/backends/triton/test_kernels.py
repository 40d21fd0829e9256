"""What is special to our own kernels: tile ranges, bounds and the summaries of masks."""

import gc
import weakref
from itertools import accumulate, product
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_dispatch import attention
from attn_dispatch.core.call import Sequences
from attn_dispatch.core.mask import Band
from attn_dispatch.testing.accuracy import evaluate
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import HAS_GPU, assert_right, grad_for, half, int32, packed, qkv
from tests.support.spies import replanned

pytest.importorskip("triton")

from attn_dispatch.backends.adapters import dead_rows
from attn_dispatch.backends.triton import passes
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.kernels import bias_gradient
from attn_dispatch.backends.triton.kernels.clear import clear_rows
from attn_dispatch.backends.triton.kernels.row_dots import row_dots
from attn_dispatch.backends.triton.prepass import masks
from attn_dispatch.backends.triton.tiles import Tile, Tiles
from tests.support.fences import forward_between_fences, wrong_offsets

DEVICE = "cuda" if HAS_GPU else "cpu"

pytestmark = [pytest.mark.gpu] * HAS_GPU
sides = st.one_of(st.just(-1), st.integers(0, 70))
length_pairs = st.lists(st.tuples(st.integers(0, 90), st.integers(0, 90)), min_size=1, max_size=3)


@pytest.mark.parametrize("shape", [(16, 32), (32, 16)])
@settings(max_examples=15)
@given(length_pairs, sides, sides, st.booleans())
def test_any_band_over_many_small_tiles(shape, lengths, left, right, bottom_right):
    lengths_q, lengths_kv = map(list, zip(*lengths, strict=True))
    arguments = packed(lengths_q, lengths_kv, 3, DEVICE, h=1, d=16, dtype=half(DEVICE))
    arguments |= {"window_size": (left, right), "bottom_right_diagonal": bottom_right}
    with replanned(passes, "tiles_of", return_value=Tiles(*[Tile(*shape, 4, 2)] * 4)):
        assert_right("triton", arguments)


@pytest.mark.parametrize("has_dv_kernel", [False, True])
@settings(max_examples=6)
@given(length_pairs, sides, sides, st.integers(2, 4))
def test_programs_share_out_the_queries_of_a_tile_of_keys(
    has_dv_kernel, lengths, left, right, shares
):
    lengths_q, lengths_kv = map(list, zip(*lengths, strict=True))
    arguments = packed(lengths_q, lengths_kv, 3, DEVICE, h=2, hkv=1, d=24, dtype=half(DEVICE))
    tiles = Tiles(*[Tile(32, 16, 4, 2)] * (4 + has_dv_kernel))
    with (
        replanned(passes, "tiles_of", return_value=tiles),
        patch.object(passes, "share_count", return_value=shares),
    ):
        assert_right("triton", arguments | {"window_size": (left, right)})


@pytest.mark.parametrize("form", ["plain", "lengths", "key_mask", "mask"])
def test_many_queries_over_few_keys_are_shared_out(form):
    arguments = qkv(b=1, sq=1100, skv=40, h=4, hkv=1, d=16, dtype=half(DEVICE), device=DEVICE)
    hidden = torch.rand(1, 1, 1100, 40, device=DEVICE) < 0.3
    hidden[:, :, 200:700] = True
    arguments |= {
        "plain": {},
        "lengths": {"seqlens_q": int32([900], DEVICE), "seqlens_kv": int32([33], DEVICE)},
        "key_mask": {"attention_mask": hidden[:, :, :1], "attn_mask_type": "arbitrary"},
        "mask": {"attention_mask": hidden, "attn_mask_type": "arbitrary"},
    }[form]
    with replanned(passes, "add_shares", wraps=passes.add_shares) as added:
        assert_right("triton", arguments)
    assert [call.args[0].size(1) for call in added.call_args_list[:2]] == [8, 8]


@settings(max_examples=40)
@given(length_pairs, sides, sides, st.booleans(), st.sampled_from([None, 0, 5]))
def test_both_ways_to_clear_dead_rows_match_the_definition(lengths, left, right, corner, gap):
    own, other = zip(*lengths, strict=True)
    starts = None if gap is None else list(accumulate([gap, *(size + gap for size in own)]))
    shape = (len(own), 90) if starts is None else (1, starts[-1] + 2)
    expected = torch.ones(shape, dtype=torch.bool)
    for index, (size, other_size) in enumerate(lengths):
        for row in range(size):
            pasts = [j - row - (other_size - size) * corner for j in range(other_size)]
            meets = any((left < 0 or x >= -left) and (right < 0 or x <= right) for x in pasts)
            expected[(index, row) if starts is None else (0, starts[index] + row)] = not meets

    own = Sequences(starts and int32(starts, DEVICE), int32(own, DEVICE), 90)
    other, band = Sequences(None, int32(other, DEVICE), 90), Band(left, right, corner)
    out = torch.ones(*shape, 3, 200, device=DEVICE)
    lse = torch.ones(shape[0], 3, shape[1], device=DEVICE)
    clear_rows(own, other, band, [out], lse)
    assert torch.equal(out.cpu() == 0, expected[:, :, None, None].expand(out.shape))
    assert torch.equal(lse.cpu() == -torch.inf, expected[:, None].expand(lse.shape))
    assert torch.equal(dead_rows.dead_mask(own, other, band, out).cpu(), expected)


@wrong_offsets
def test_wrong_offsets_read_nothing_outside_the_tensors(offsets):
    assert forward_between_fences([20, 20], None, offsets, DEVICE).isfinite().all()


def test_row_dots():
    out, grad = torch.randn(2, 2, 3, 37, 20, device=DEVICE).transpose(2, 3)
    out[:, 30:], grad[:, 30:] = 0, torch.nan
    dots = row_dots(out, grad, torch.empty(2, 3, 37, device=DEVICE))
    torch.testing.assert_close(dots, (out * grad).nansum(3).mT)


def test_gqa_and_strided_inputs_are_not_copied():
    q, k, v = qkv(b=1, h=6, d=16, dtype=half(DEVICE), device=DEVICE)["q"].split([4, 1, 1], dim=2)
    call = call_of(q=q, k=k, v=v)
    pointers = [view.data.data_ptr() for view in Arguments(call).qkv]
    assert pointers == [q.data_ptr(), k.data_ptr(), v.data_ptr()]


@pytest.mark.parametrize("extra", ["bias", "attention_mask"])
def test_a_max_seqlen_that_is_too_small_reads_nothing_outside_a_bias_or_mask(extra):
    arguments = packed([20, 20], device=DEVICE, h=1, d=16, dtype=half(DEVICE))
    fenced = torch.full((200, 200), torch.nan if extra == "bias" else 0, device=DEVICE)
    fenced[:20, :20] = 0 if extra == "bias" else 1
    fenced = fenced if extra == "bias" else fenced.bool()
    call = call_of(**arguments, **{extra: fenced[None, None, :20, :20]})
    call = call._replace(starts_q=int32([0, 38, 40], DEVICE), starts_kv=int32([0, 38, 40], DEVICE))
    with patch.object(passes, "empty_rows", lambda like, *_: torch.zeros_like(like)):
        out = passes.forward(call).out
    assert out.isfinite().all() if extra == "bias" else not out.any()


def block_mask():
    """In tiles of 16: hidden, clear and mixed ones, in every order."""
    levels = torch.randint(-1, 2, (2, 1, 5, 6)).repeat_interleave(16, 2).repeat_interleave(16, 3)
    return (torch.randn(2, 1, 80, 96) < 99 * levels)[..., :75, :90].to(DEVICE)


@pytest.mark.parametrize("window", [None, (30, 9)])
def test_hidden_tiles_are_skipped_and_clear_ones_not_read(window):
    """A mask changed behind PyTorch's back shows which of its tiles the kernels look at."""
    arguments = qkv(sq=75, skv=90, h=1, d=16, dtype=half(DEVICE), device=DEVICE)
    mask, grad = block_mask(), grad_for(arguments)
    arguments |= {"attention_mask": mask, "window_size": window, "backend": "triton"}
    with replanned(passes, "tiles_of", return_value=Tiles(*[Tile(16, 16, 4, 2)] * 4)):
        assert_right("triton", arguments)
        expected = evaluate(attention, arguments, grad)
        for rows, columns in product(range(0, 75, 16), range(0, 90, 16)):
            for tile in mask.data[:, 0, rows : rows + 16, columns : columns + 16]:
                if tile.all() or (window is None and columns < 80 and rows < 64 and not tile.any()):
                    tile.logical_not_()
        torch.testing.assert_close(evaluate(attention, arguments, grad), expected, atol=0, rtol=0)


def test_a_summary_is_kept_until_its_mask_changes_or_dies():
    arguments = qkv(sq=75, skv=90, h=1, d=16, dtype=half(DEVICE), device=DEVICE)
    mask = block_mask().clone()

    def summaries():
        return [call.args[0] for call in build.call_args_list].count(masks.build_summary)

    with patch.object(masks, "_built", wraps=masks._built) as build:
        for window in (None, (20, 0), None):
            assert_right(
                "triton", {**arguments, "attention_mask": mask, "window_size": window}, None
            )
        assert summaries() == 1
        mask.logical_not_()
        assert_right("triton", {**arguments, "attention_mask": mask}, None)
        assert summaries() == 2
        with torch.inference_mode():
            unversioned = mask.clone()
            for _ in range(2):
                assert_right(
                    "triton", {**arguments, "attention_mask": unversioned.logical_not_()}, None
                )
    kept = weakref.ref(next(iter(masks._cache[mask].values())).data)
    build.reset_mock()
    del mask
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("kind", ["padding", "checked"])
def test_a_write_that_pytorch_does_not_see(kind, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_CHECK", str(kind == "checked"))
    arguments = qkv(sq=8, skv=130, h=1, d=16, dtype=half(DEVICE), device=DEVICE)
    shape = (2, 130) if kind == "padding" else (2, 1, 8, 130)
    mask = arguments["attention_mask"] = torch.zeros(shape, dtype=torch.bool, device=DEVICE)
    assert_right("triton", arguments, None)
    mask.data[..., :70] = True
    assert_right("triton", arguments, None)


@pytest.mark.parametrize("programs", [1, 4, 1024])
def test_the_bias_gradient_is_the_same_however_its_sum_is_cut(programs):
    arguments = qkv(b=3, sq=70, skv=40, h=2, d=16, dtype=half(DEVICE), device=DEVICE)
    arguments |= {"bias": torch.randn(40, device=DEVICE), "attn_mask_type": "causal"}
    with replanned(bias_gradient, "_PROGRAMS", programs):
        assert_right("triton", arguments)
