"""The Triton decode kernel: any way that a step's keys are shared out gives the same answer."""

import random
from itertools import accumulate, islice
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_dispatch import AttentionParams, Platform, attention, get_attention_backend, quantize_fp8
from attn_dispatch.testing import conformance
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import HAS_GPU, assert_acceptable, assert_right, half, int32, packed, qkv
from tests.support.spies import replanned

pytest.importorskip("triton")

from attn_dispatch.backends.triton.kernels import decode
from attn_dispatch.backends.triton.tiles import Tile, decode_tile_of
from tests.support.fences import forward_between_fences, wrong_offsets

DEVICE = "cuda" if HAS_GPU else "cpu"

pytestmark = [pytest.mark.gpu] * HAS_GPU


@settings(max_examples=25 if HAS_GPU else 10)  # The interpreter takes seconds for each.
@given(
    lengths=st.lists(st.tuples(st.integers(0, 13), st.integers(0, 200)), min_size=1, max_size=4),
    shares=st.integers(2, 12),
    window=st.tuples(st.sampled_from([-1, -1, 5, 70]), st.sampled_from([-1, 0, 3])),
    bottom_right=st.booleans(),
)
def test_any_cut_of_any_band(schedules, lengths, shares, window, bottom_right):
    lengths_q, lengths_kv = map(list, zip((2, 50), *lengths, strict=True))
    arguments = packed(lengths_q, lengths_kv, 3, DEVICE, h=6, hkv=2, d=16, dtype=half(DEVICE))
    arguments |= {"window_size": window, "bottom_right_diagonal": bottom_right, "return_lse": True}
    arguments["sinks"] = torch.randn(6, device=DEVICE)
    with replanned(decode, "decode_tile_of", return_value=(Tile(16, 16, 4, 2), 8 * shares)):
        assert_right("triton", arguments, None)
    assert schedules[-1].shares


@pytest.mark.parametrize("sequences", [32, 33])
def test_the_short_and_the_long_plan(schedules, sequences):
    arguments = qkv(sequences, 1, 70, 2, 1, 16, dtype=half(DEVICE), device=DEVICE)
    assert_right(
        "triton", {**arguments, "seqlens_kv": torch.randint(70, (sequences,), device=DEVICE)}, None
    )
    assert schedules[0].shares


def few_queries():
    cases = conformance.random_cases("triton", Platform.current(DEVICE), seed=5)
    wanted = (x for x in cases if "few_queries" in x.features)
    of_other_kernels = {"dropout", "max_logit", "batch_invariant"}
    usable = (x for x in wanted if not of_other_kernels & set(x.features))
    return list(islice(usable, 48 if HAS_GPU else 14))


@pytest.mark.parametrize("case", few_queries(), ids=str)
def test_any_features_with_their_keys_cut(case, schedules):
    for draw in range(1, 5 if HAS_GPU else 2):
        sizes = {"longest": random.Random(draw).randint(1, 2500) if HAS_GPU else 130, "draw": draw}
        inputs = conformance.inputs_for("triton", case, torch.device(DEVICE), batch_size=3, **sizes)
        assert_acceptable(conformance.deviations("triton", inputs))
    assert any(schedule.shares for schedule in schedules)


@pytest.mark.skipif(not HAS_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("fp8", [False, True], ids=["16_bits", "fp8"])
@pytest.mark.parametrize(
    ("tokens", "heads", "heads_kv", "dims"),
    [
        (1, 32, 8, (128, 128)),
        (1, 5, 5, (64, 64)),
        (7, 28, 4, (128, 128)),
        (100, 16, 2, (128, 128)),
        (17, 4, 2, (64, 64)),
        (16, 8, 2, (64, 32)),
        (40, 6, 2, (32, 64)),
        (3, 8, 1, (256, 256)),
        (2, 48, 1, (512, 512)),
        (1, 16, 16, (192, 128)),
    ],
)
def test_long_and_uneven_sequences(tokens, heads, heads_kv, dims, fp8):
    lengths = [20_011, 0, 130, 1, 7000, 513]
    arguments = qkv(6, tokens, 20_011, heads, heads_kv, *dims, half(DEVICE), DEVICE)
    for name in "kv" * fp8:
        arguments[name], arguments[f"{name}_descale"] = quantize_fp8(arguments[name], heads_kv)
    arguments |= {"attn_mask_type": "causal_bottom_right", "return_lse": True}
    assert_right("triton", {**arguments, "seqlens_kv": int32(lengths, DEVICE)}, None)
    first = {**arguments, **{name: arguments[name][:1] for name in "qkv"}}
    assert_right("triton", first, None)
    outs = [attention(**first, backend="triton")[0] for _ in range(20)]
    assert all(torch.equal(outs[0], out) for out in outs)


@pytest.mark.skipif(not HAS_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("sequences", [512, 513, 1300])
def test_more_sequences_than_are_looked_at_at_once(sequences):
    arguments = qkv(sequences, 1, 2100, 2, 1, 16, dtype=half(DEVICE), device=DEVICE)
    arguments["seqlens_kv"] = torch.randint(2100, (sequences,), device=DEVICE)
    ours, plain = (attention(**arguments, backend=name) for name in ("triton", "unfused"))
    torch.testing.assert_close(ours, plain, atol=0.02, rtol=0.02)


def test_gradients_follow_a_decoded_forward_pass(schedules):
    arguments = qkv(sq=3, skv=150, hkv=2, d=16, dtype=half(DEVICE), device=DEVICE)
    assert_right("triton", {**arguments, "sinks": torch.randn(4, device=DEVICE)})
    assert schedules[0].shares


@wrong_offsets
def test_wrong_offsets_read_nothing_outside_the_tensors(offsets, schedules):
    assert forward_between_fences([2, 2], [20, 20], offsets, DEVICE).isfinite().all()
    assert schedules


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_the_tile_and_the_backend_do_not_change_as_the_keys_grow(sm):
    tiles, backends = set(), set()
    for keys in accumulate([1, 1, 5, 57, 1000, 60_000]):
        arguments = qkv(b=1, sq=1, skv=keys, h=2, d=16, dtype=half(DEVICE), device=DEVICE)
        with patch("attn_dispatch.backends.triton.tiles.architecture", return_value=sm):
            tiles.add(decode_tile_of(call_of(**arguments)))
        params = AttentionParams(
            batch_size=64, max_seqlen_q=1, max_seqlen_kv=keys, is_training=False
        )
        backends.add(get_attention_backend(params, Platform.named(f"sm{sm}")).backend)
    assert (len(tiles), backends) == (1, {"triton"})
