"""Measuring calls: ATTN_DISPATCH_AUTOTUNE and `attn-dispatch tune`."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from typer.testing import CliRunner

from attn_dispatch import Platform, attention, last_decision, quantize_fp8
from attn_dispatch.backends import registry
from attn_dispatch.cli import app
from attn_dispatch.dispatch.tuning import autotune, measure, samples
from attn_dispatch.selection.profile import read_profile
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import HAS_GPU, assert_right, half, int32, on_gpus, packed, qkv, targets
from tests.support.spies import replace_passes

SCRIPT = """
import torch
from attn_dispatch import attention
q, lengths = torch.randn(2, 40, 2, 16), torch.tensor([40, 9], dtype=torch.int32)
for _ in range(2):
    attention(q.requires_grad_(), q, q, seqlens_q=lengths, seqlens_kv=lengths)
    attention(q, q, q, attn_mask_type="causal", backend="unfused")
print("a line of its own", flush=True)
"""
needs_interpreter = pytest.mark.skipif(HAS_GPU, reason="it runs triton on a CPU")


@pytest.fixture
def measured(monkeypatch, profile):
    """With autotuning on: the trials of each measurement."""
    monkeypatch.setenv("ATTN_DISPATCH_AUTOTUNE", "1")
    made = []

    def spy(*arguments):
        made.append(measure.measure(*arguments))
        return made[-1]

    monkeypatch.setattr(autotune, "measure", spy)
    return made


def measurements_in(profile):
    return [x for section in read_profile(profile).platforms for x in section.measurements]


def kinds(device):
    sizes = {"dtype": half(device), "device": device, "hkv": 2}
    lengths, table = int32([40, 17], device), int32([[7, 2, 5], [1, 900, -1]], device)
    pool = {name: qkv(b=1000, sq=16, **sizes)[name] for name in "kv"}
    return {
        "causal": qkv(sq=40, **sizes) | {"attn_mask_type": "causal", "softmax_scale": 1.0},
        "padded": qkv(sq=40, **sizes) | {"seqlens_q": lengths, "seqlens_kv": lengths},
        "packed": packed([40, 23], **sizes),
        "paged": qkv(sq=20, **sizes) | pool | {"page_table": table, "seqlens_kv": lengths},
    }


@targets(None)
@pytest.mark.parametrize("kind", kinds("cpu"))
def test_a_call_is_measured_once_and_then_follows_the_result(
    backend, device, kind, measured, profile, ran, monkeypatch
):
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "flash4")  # it is slow to compile
    arguments, grad = kinds(device)[kind], None if kind == "paged" else "random"
    assert_right(backend, arguments, grad)
    ran.clear()
    assert_right(backend, arguments, grad)
    (trials,), (stored,) = measured, measurements_in(profile)
    assert not any(trial.has_failed for trial in trials)
    passes = [which for which in ("forward", "backward") if getattr(stored, which)]
    assert len(passes) == (2 if grad else 1)
    assert last_decision().decided_by == "measurement"
    for (name, which), expected in zip(ran, passes, strict=True):
        costs = getattr(stored, expected)
        assert (which, costs[name]) == (expected, min(costs.values()))


@on_gpus(None)
def test_measuring_dropout_leaves_the_random_stream_alone(backend, device, measured):
    arguments, results = qkv(sq=40, dtype=torch.bfloat16, device=device), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(attention(**arguments, dropout_p=0.5))
    assert {trial.backend for trial in measured[0] if trial.backward_us} >= {
        "triton",
        "flash_torch",
    }
    assert torch.equal(*results)


@on_gpus(None)
def test_nothing_is_measured_during_a_capture(backend, device, measured):
    arguments = qkv(sq=40, dtype=torch.bfloat16, device=device)
    expected = attention(**arguments, backend="flash_torch")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(**arguments)
    graph.replay()
    assert torch.equal(out, expected)
    assert not measured
    attention(**arguments)
    assert len(measured) == 1


@pytest.mark.parametrize("how", ["compiled", "checkpointed", "inference", "autocast"])
def test_measuring_inside_other_machinery(how, measured, graphs):
    q = torch.randn(1, 32, 2, 16, requires_grad=True)
    run = {
        "compiled": torch.compile(attention, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda *qkv: checkpoint(attention, *qkv, use_reentrant=False),
        "inference": torch.inference_mode()(attention),
        "autocast": torch.autocast("cpu")(attention),
    }[how]
    state = torch.get_rng_state()
    out = run(q, q, q)
    if out.requires_grad:
        out.sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    assert [trial.fault for trials in measured for trial in trials] == ["", ""]
    torch.testing.assert_close(
        out, torch.autocast("cpu", enabled=how == "autocast")(attention)(q, q, q)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "flash"},
        {"deterministic": True},
        pytest.param({"batch_invariant": True}, marks=needs_interpreter),
        {"softcap": 5.0},
        {"q": torch.ones(2, 0, 4, 64)},
    ],
)
def test_calls_that_are_not_measured(options, measured, profile):
    attention(**qkv() | options)
    assert not measured
    assert not profile.exists()


@needs_interpreter
def test_a_batch_invariant_call_is_measured_for_its_backward_pass_alone(measured, profile):
    attention(**qkv(d=16) | {"q": torch.randn(2, 8, 4, 16).requires_grad_()}, batch_invariant=True)
    (costs,) = (x.backward for x in measurements_in(profile))
    assert last_decision().backend == "triton"
    assert costs[last_decision().backward_backend] == min(costs.values())


def test_a_backend_that_is_wrong_in_small_rows_loses(measured, profile, monkeypatch):
    right = registry.load("flash_torch").forward

    def forward(call):
        result = right(call)
        result.out[:, 400:] *= 1.02
        return result

    replace_passes(monkeypatch, "flash_torch", forward=forward)
    with pytest.warns(UserWarning, match="flash_torch failed its check: wrong out"):
        attention(**qkv(b=1, sq=512, h=1), attn_mask_type="causal")
    assert last_decision().backend == "unfused"
    assert list(measurements_in(profile)[0].forward) == ["unfused"]


def test_without_memory_the_default_stays(measured, profile, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no memory")

    monkeypatch.setattr(samples, "drawn", out_of_memory)
    with pytest.warns(UserWarning, match="no memory") as warned:
        outs = [attention(**qkv(sq=length)) for length in (8, 9)]
    assert (len(outs), len(warned), last_decision().decided_by) == (2, 1, "rule")
    assert not profile.exists()


def test_without_a_file_measurements_last_for_the_process(measured, profile, monkeypatch):
    profile.write_text("")
    monkeypatch.setenv("ATTN_DISPATCH_PROFILE", str(profile / "below_a_file.json"))
    with pytest.warns(UserWarning, match="this process only"):
        attention(**qkv())
    assert last_decision().decided_by == "measurement"


def test_an_outline_holds_only_the_pages_that_are_read(tmp_path):
    arguments = kinds("cpu")["paged"]
    for name in "kv":
        arguments[name], arguments[f"{name}_descale"] = quantize_fp8(arguments[name])
    call = call_of(**arguments)
    samples.save(samples.outline(call), Platform.current("cpu"), tmp_path / "call.pt")
    sample = samples.drawn(samples.load(tmp_path / "call.pt")[0], torch.Generator())
    assert (sample.k.shape, sample.k.dtype) == ((6, 16, 2, 64), call.k.dtype)
    assert sorted(sample.page_table.flatten().tolist()) == list(range(6))
    assert sample.params == call.params


def test_an_outline_of_a_cache_holds_only_the_rows_in_use():
    cache = torch.zeros(2, 4, 4096, 64).transpose(1, 2)[:, :32]
    outline = samples.outline(call_of(**qkv() | {"k": cache, "v": cache}))
    sample = samples.drawn(outline, torch.Generator())
    assert sample.k.untyped_storage().nbytes() == cache.nbytes
    assert sample.k.transpose(1, 2).is_contiguous()


def test_measuring_does_not_rewind_what_another_thread_drew(measured, monkeypatch):
    others, drawn = [], samples.drawn
    monkeypatch.setattr(samples, "drawn", lambda *x: others.append(torch.rand(4)) or drawn(*x))
    attention(**qkv())
    assert not torch.equal(others[0], torch.rand(4))


def tune(*words, exit_code=0):
    result = CliRunner().invoke(app, ["tune", "--repeats", "1", *words], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


@pytest.fixture
def workloads(tmp_path):
    sizes = "seqlen = 32\nheads = 2\nhead_dim = 64\n"
    (tmp_path / "mine.toml").write_text(f"[plain]\n{sizes}[biased]\n{sizes}bias = true\n")
    return str(tmp_path / "mine.toml")


def test_tuning_workloads(workloads, profile, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "flash4")
    plain, biased = tune(workloads, "--json")["calls"]
    assert all(trial["forward_us"] and trial["backward_us"] for trial in plain["trials"])
    assert "nothing to choose" in biased["note"]
    assert "Measured 1 of 2" in tune(workloads)
    assert len(measurements_in(profile)) == 1
    monkeypatch.setenv("ATTN_DISPATCH_LOG", "0")  # any change makes this process read the file
    explained = CliRunner().invoke(app, "explain -b 1 -s 32 --heads 2 -d 64").output
    assert "Decided by: measurement" in explained


def test_a_crash_is_reported_and_the_others_are_kept(workloads, profile, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "flash4")
    replace_passes(monkeypatch, "flash_torch", forward=lambda _call: 1 / 0)
    assert "ZeroDivisionError" in tune(workloads, exit_code=1)
    assert "flash_torch" not in measurements_in(profile)[0].forward


def test_tuning_the_calls_of_a_command(profile):
    (call,) = tune("--run", shlex.join([sys.executable, "-c", SCRIPT]), "--json")["calls"]
    assert "padded" in call["name"]
    assert measurements_in(profile)[0].when["sequences"] == ("padded",)


def test_a_command_with_other_libraries_is_refused(profile):
    script = f"import torch; torch.__version__ = '2.12.0'{SCRIPT}"
    assert "torch was 2.12.0" in tune(
        "--run", shlex.join([sys.executable, "-c", script]), exit_code=1
    )
    assert not profile.exists()


def test_ctrl_c_ends_the_recording_and_not_the_tuning(profile):
    command = shlex.join([sys.executable, "-c", f"{SCRIPT}\nimport time; time.sleep(300)"])
    words = [sys.executable, "-u", "-m", "attn_dispatch", "tune", "--run", command]
    with subprocess.Popen(
        words,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as tuning:
        assert any(b"a line of its own" in line for line in tuning.stderr)
        os.killpg(tuning.pid, signal.SIGINT)
        tuning.communicate(timeout=200)
    assert (tuning.returncode, len(measurements_in(profile))) == (0, 1)


@pytest.mark.parametrize(
    ("words", "exit_code", "message"),
    [
        ([], 2, "name some workloads"),
        (["gpt5"], 2, "expected one of gpt2"),
        (["absent.toml"], 2, "absent.toml: [Errno 2]"),
        (["gpt2", "--profile", "."], 2, "cannot add to the profile"),
        (["--run", "'open"], 2, "No closing quotation"),
        (["--run", "no-such-program"], 1, "No such file"),
        (["--run", "false"], 1, "exited with 1"),
        (["--run", "true"], 1, "made no call"),
    ],
)
def test_bad_usage_writes_nothing(words, exit_code, message, profile):
    assert message in tune(*words, exit_code=exit_code)
    assert not profile.exists()
