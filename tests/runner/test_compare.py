"""`attn-dispatch run --compare`: what is timed, and the sums that follow from the times."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F

from attn_dispatch import Platform, get_attention_backend
from attn_dispatch.cli.run_report import as_text
from attn_dispatch.core.request import trained_in
from attn_dispatch.dispatch.describe import describe
from attn_dispatch.functional import request_of
from attn_dispatch.runner.compare import Comparison, Timing
from attn_dispatch.runner.pace import Balance, Cost, saved_ms
from attn_dispatch.runner.peer import obstacle_to, sdpa_arguments
from attn_dispatch.runner.report import report_of
from attn_dispatch.runner.tally import Kind, Shape, Tally
from attn_dispatch.selection.settings import current_settings
from attn_dispatch.testing import conformance
from attn_dispatch.testing.oracle import spans_of, textbook_attention
from tests.runner.conftest import ROOT, reports_of
from tests.support.helpers import qkv

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FOR_SDPA = (
    *("q", "k", "v", "qkv_format", "attn_mask_type", "window_size", "bottom_right_diagonal"),
    *("attention_mask", "bias", "softmax_scale", "seqlens", "cu_seqlens", "max_seqlen"),
)


def call_of(**arguments):
    request = request_of(**arguments)
    call = describe(request, trained_in(request), current_settings())
    return call, get_attention_backend(call.params, Platform.current("cpu"))


def test_sdpa_is_given_the_same_problem():
    cases = conformance.random_cases("unfused", Platform.current("cpu"))
    cases = (x for x in cases if "paged" not in x.features and x.kv_dtype.itemsize > 1)
    for case in islice(cases, 150):
        given = conformance.inputs_for(None, case, torch.device("cpu"), longest=20).arguments
        given = {
            name: x for name, x in given.items() if name.split("_q")[0].split("_kv")[0] in FOR_SDPA
        }
        given |= {name: given[name].double() for name in given.keys() & {*"qkv", "bias"}}
        call, decision = call_of(**given)
        assert not obstacle_to(call, decision)
        out, right = (
            F.scaled_dot_product_attention(**sdpa_arguments(call)),
            textbook_attention(**given).out,
        )
        axes = given["qkv_format"]
        right = (
            right.transpose(0, 1)[None] if axes == "thd" else torch.einsum(f"{axes}->bhsd", right)
        )
        spans = spans_of(**{**given, "v": None})[0]
        if axes == "thd":  # Empty sequences would only be work for SDPA.
            spans = [span for span in spans if span.length] or spans
        for own, queries in zip(out, spans, strict=True):
            torch.testing.assert_close(own[:, : queries.length], queries.of(right))


@pytest.mark.parametrize(
    ("sizes", "mask_type", "is_causal"),
    [({}, "causal_bottom_right", True), ({"sq": 1, "skv": 9}, "causal_bottom_right", False)],
)
def test_sdpa_gets_no_mask_where_it_needs_none(sizes, mask_type, is_causal):
    arguments = sdpa_arguments(call_of(**qkv(**sizes), attn_mask_type=mask_type)[0])
    assert (arguments["attn_mask"], arguments["is_causal"]) == (None, is_causal)


@pytest.mark.parametrize(
    ("balance", "saved"),
    [
        (Balance(behind=1, idle_ms=0), 3),  # The GPU's time counts.
        (Balance(behind=0, idle_ms=-2), 3),
        (Balance(behind=0, idle_ms=9), -0.5),  # The host's does.
        (Balance(behind=0, idle_ms=1), 2),  # The slower kernel first fills the idle time.
        (Balance(behind=0.5, idle_ms=9), 1.25),
        (None, 3),
    ],
)
def test_a_layer_takes_as_long_as_the_slower_of_host_and_gpu(balance, saved):
    assert saved_ms(Cost(device=1, host=0.75), Cost(device=4, host=0.25), balance) == saved


def test_the_prediction_leaves_out_the_warm_up(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    tally, (call, decision) = Tally(), call_of(**qkv())
    kind, shape = Kind.of("sdpa", call, decision), Shape.of(call.params)
    group = tally.row_for(kind, shape).group_for(shape)
    now[0] = 70.0
    for _ in range(100):  # Each step takes 0.3 s, and SDPA would add 0.1 s.
        tally.note_call(group, 2 * 8 * 8)
        now[0] += 0.3
        tally.note_backward_pass(group)
    # The timed call was half as large.
    timing = Timing(shape._replace(batch=1), (Cost(10), Cost(20)), (Cost(30), Cost(50)))
    report = report_of(tally, {kind: Comparison([timing], (None, None))}, ended=100.0)
    expected = {"ours_seconds": 6, "sdpa_seconds": 16, "saved_seconds": 10}
    expected |= {"run_change": -10 / 110, "step_change": -0.25}
    assert {name: report["comparison"][name] for name in expected} == pytest.approx(expected)
    text = as_text(report, for_stderr=False)
    assert "gains about 10 s, or 9.1% of the whole run" in text
    assert "a step takes 25.0% less time" in text


@pytest.mark.parametrize("device", DEVICES)
def test_the_program_keeps_its_memory_its_random_numbers_and_its_pace(folder, device):
    source = f"""
        import gc, weakref
        from torch.multiprocessing.reductions import StorageWeakRef
        from torch.utils.checkpoint import checkpoint
        import attn_dispatch

        gc.disable()
        def step(run, goes_backward=True):
            q = torch.randn(2, 2, 16, 32, device={device!r}, requires_grad=True)
            mask = torch.rand(2, 1, 16, 16, device={device!r}) < 0.7
            state = torch.get_rng_state()
            out = run(F.scaled_dot_product_attention, q, q, q, mask)
            if goes_backward:
                out.sum().backward()
            assert torch.equal(state, torch.get_rng_state())
            return [StorageWeakRef(x.untyped_storage()) for x in (q, mask, out)]

        def plainly(function, *arguments):
            return function(*arguments)

        if {device!r} == "cuda":
            with attn_dispatch.use_backend("triton"):  # It compiles, in a row of its own.
                step(plainly)
            torch.cuda.set_sync_debug_mode("error")
        for _ in range(40):
            memory = step(plainly, goes_backward=False)
            assert all(x.expired() for x in memory)
        for _ in range(20):
            step(plainly)
        if {device!r} == "cuda":
            torch.cuda.set_sync_debug_mode("default")
        step(lambda *arguments: checkpoint(*arguments, use_reentrant=False))
        q = torch.randn(1, 8, 2, 16, device={device!r})
        attn_dispatch.attention(q, q, q, softcap=3.0)
    """
    trained, *_, capped = folder.report(source, "--compare")["calls"]
    # PyTorch ends a recompute within its last call, which is not counted.
    assert (trained["count"], trained["backward_passes"]) == (61, 21)
    assert trained["options"] == ["arbitrary_mask"]
    assert list(trained["timed"][0]["sdpa_ms"]) == ["forward", "backward"]
    assert (trained["balance"]["forward"] is None) == (device == "cpu")
    assert capped["not_compared"] == "SDPA has no softcap"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("finetune", [("sdpa", 8, 8)]),
        ("denoise", [("sdpa", 8, 0), ("sdpa", 8, 0)]),
        ("translate", [("sdpa", 16, 16), ("sdpa", 8, 8)]),
    ],
    ids=["finetune", "denoise", "translate"],
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_examples_are_compared(folder, device, script, expected):
    if script == "denoise":
        pytest.importorskip("diffusers")
    if device == "cpu":
        folder.env["CUDA_VISIBLE_DEVICES"] = ""
    sizes = "--length=16", "--width=128", "--layers=2", "--batch=2", "--steps=4"
    path = ROOT / "examples" / "unmodified" / f"{script}.py"
    (report,) = reports_of(folder.run("--compare", "--json", path, *sizes))
    assert [(x["entry"], x["count"], x["backward_passes"]) for x in report["calls"]] == expected
    assert all(row["device"].startswith(device) for row in report["calls"])
    assert "Against PyTorch's SDPA, this run" in as_text(report, for_stderr=False)
