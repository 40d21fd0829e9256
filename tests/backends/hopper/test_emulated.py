"""The Hopper kernels' logic on a CPU: their schedules, barriers, addresses and arithmetic."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from attn_dispatch import Platform, attention
from attn_dispatch.dispatch import derivatives
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import evaluate
from tests.support.derivatives import assert_derivative_right, tangents
from tests.support.helpers import HAS_GPU, assert_right, grad_for, int32, packed, qkv
from tests.support.spies import launches_of, replace_passes

pytest.importorskip("triton")

from attn_dispatch.backends.hopper import gradients, launch, schedule
from attn_dispatch.backends.hopper.backend import BACKEND
from attn_dispatch.backends.hopper.kernels import forward
from attn_dispatch.backends.triton.kernels import invariant

pytestmark = pytest.mark.skipif(HAS_GPU, reason="Triton compiles in this process")

CASES = conformance.claimed_cases("hopper", Platform.named("h100"), quick=True)
HALF = torch.float16  # The interpreter has no bf16.


@pytest.fixture(autouse=True)
def _hopper_as_triton(monkeypatch):
    """The matrix gives `hopper` no CPU, so its passes run under the name of the portable ones."""
    own = {name: getattr(BACKEND, name) for name in ("forward", "backward", "head_dims")}
    replace_passes(monkeypatch, "triton", **own)


@pytest.fixture
def launched():
    with launches_of(launch, gradients) as names:
        yield names


@pytest.mark.parametrize("case", CASES, ids=str)
def test_what_is_claimed_is_right(case, launched):
    case = case._replace(qkv_dtype=case.qkv_dtype.replace("bfloat16", "float16"))
    assert_right(
        "triton", *conformance.inputs_for("hopper", case, torch.device("cpu"), longest=140)
    )
    # test_steps.py asserts which kernels the other cases run on.
    may_be_a_step = {"paged", "few_queries", "batch_invariant"} & set(case.features)
    assert "forward_kernel" in launched or may_be_a_step or max(case.head_dims) > 256


@pytest.mark.parametrize(
    ("dim", "split"),
    [(24, (2, 1)), (80, (1, 1)), (40, (1, 2)), (96, (2, 1)), (136, (2, 1)), (136, (1, 2))],
)
def test_one_program_streams_through_long_short_and_empty_tiles(dim, split, launched):
    arguments = packed([150, 0, 20], [130, 9, 0], spare=3, h=2, hkv=1, d=dim, dtype=HALF)
    arguments["attn_mask_type"] = "padding_causal"
    with patch.object(schedule, "backward_split", return_value=schedule.Split(*split)):
        assert_right("triton", arguments)
    assert ("wide_kernel" if dim > 128 else "backward_kernel") in launched
    assert launched.count("read_out_kernel") == (dim <= 128 or split != (2, 1))


@pytest.mark.parametrize("dim", [24, 80])
def test_the_kernel_of_forward_mode_streams_through_such_tiles_too(dim, launched, monkeypatch):
    monkeypatch.setattr(derivatives, "_jvp_backend", lambda *_: "hopper")
    monkeypatch.setattr(derivatives, "run_or_replay", lambda _kind, given, run, _: run(*given))
    arguments = packed([150, 0, 20], [270, 9, 0], spare=3, h=2, hkv=1, d=dim, dtype=HALF)
    arguments |= {"attn_mask_type": "causal_bottom_right", "sinks": torch.randn(2)}
    assert_derivative_right(tangents, None, {**arguments, "return_lse": True})
    assert launched == ["jvp_kernel"]


def test_few_queries_zero_the_sums_of_many_keys(launched):
    with patch.object(schedule, "backward_split", return_value=schedule.Split(1, 1)):
        assert_right("triton", qkv(b=1, sq=20, skv=400, h=2, hkv=1, d=16, dtype=HALF))
    assert "backward_kernel" in launched


@pytest.mark.parametrize("options", [{"deterministic": True}, {"dropout_p": 0.2, "softcap": 9.0}])
def test_wide_heads_have_their_own_kernel_for_dk_and_dv(options, launched):
    arguments = qkv(b=1, sq=130, skv=70, h=2, hkv=1, d=192, dv=64, dtype=HALF)
    assert_right("triton", arguments | options)
    assert "wide_kernel" in launched


def test_a_fixed_deal_covers_every_tile(monkeypatch):
    monkeypatch.setattr(schedule, "cores", lambda _device: 2)
    monkeypatch.setattr(launch, "cores", lambda _device: 1)
    arguments = qkv(b=1, sq=200, h=2, d=16, dtype=HALF) | {"attn_mask_type": "causal"}
    orders, order_of = [], schedule.forward_order
    monkeypatch.setattr(
        schedule, "forward_order", lambda *x: orders.append(order_of(*x)) or orders[0]
    )
    assert_right("triton", arguments, None)
    assert (orders[0].count, orders[0].is_dynamic) == (8, False)


def test_keys_beyond_the_length_stay_out_of_dq(launched):
    """They score 0, which is far above an LSE of -200, so unmasked their weights would be inf."""
    arguments = qkv(b=1, sq=64, skv=100, h=1, d=16, dtype=HALF)
    arguments["q"][..., 0], arguments["k"][..., 0] = 30, -30
    arguments |= {"seqlens_q": int32([64]), "seqlens_kv": int32([70]), "attn_mask_type": "padding"}
    assert_right("triton", arguments)
    assert "backward_kernel" in launched


def test_rows_that_a_score_mod_masks_by_a_finite_number_keep_their_gradients(launched):
    def results(backend):
        attend = partial(attention, backend=backend, return_lse=True, attn_mask_type="causal")
        return evaluate(attend, arguments | {"return_lse": True}, grad_out, grad_lse)

    arguments = qkv(b=1, sq=100, h=1, d=16, dtype=HALF)
    arguments["score_mod"] = lambda s, b, h, i, j: torch.where(i < 80, s, s - 2.0**40)
    grad_out, grad_lse = grad_for(arguments), torch.randn(1, 1, 100)
    found, expected = results("triton"), results("unfused")
    torch.testing.assert_close(found["dv"], expected["dv"], atol=0.01, rtol=0.01)
    assert "backward_kernel" in launched


def test_nan_behind_a_key_mask_stays_out(launched):
    arguments = qkv(b=1, sq=40, h=1, d=16, dtype=HALF) | {"attn_mask_type": "arbitrary"}
    arguments["attention_mask"] = (torch.arange(40) % 3 == 1).view(1, 1, 1, 40)
    arguments["k"][:, 1::3] = arguments["v"][:, 1::3] = torch.nan
    assert attention(**arguments, backend="triton").isfinite().all()
    assert not launched


@pytest.mark.parametrize("window", [None, (200, 0)])
def test_batch_invariant_segments_are_joined_across_tiles(window, launched, monkeypatch):
    """Only a GPU shows that the bits are the portable kernel's."""
    monkeypatch.setattr(invariant, "SEGMENT_KEYS", 128)
    arguments = packed([300, 0, 70], h=1, d=64, dtype=HALF) | {"batch_invariant": True}
    assert_right("triton", arguments | {"attn_mask_type": "causal", "window_size": window}, None)
    assert launched == ["forward_kernel"]


def test_a_missing_release_is_reported_and_does_not_hang(monkeypatch):
    """This shows that the emulator would notice such a fault."""
    monkeypatch.setattr(forward, "release", lambda *_: None)
    with pytest.raises(Exception, match="wait for each other"):
        attention(**qkv(b=1, sq=128, skv=320, h=1, d=16, dtype=HALF), backend="triton")
