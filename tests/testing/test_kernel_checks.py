"""The cases by which `verify` reaches each of our kernels, whatever its seed."""

import pytest
import torch

from attn_dispatch import Platform, attention, last_decision
from attn_dispatch.backends import registry
from attn_dispatch.dispatch import derivatives
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import evaluate
from attn_dispatch.testing.cases import RARE_FORMS
from attn_dispatch.testing.verification import checks_for, kernel_checks
from tests.support import ROOT
from tests.support.helpers import HAS_GPU, OURS, assert_acceptable, on_gpu
from tests.support.spies import replace_passes

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from attn_dispatch.backends.triton import tiles

CPU = torch.device("cpu")
OUT_OF_SCOPE = {"append", "row_dots", "row_sums", "rescale"}
"""These have only small kernels, which serve a cache, other backends or a `score_mod`."""


def kernel_modules(backend):
    files = (ROOT / "backends" / backend / "kernels").glob("*.py")
    names = {file.stem for file in files if "_kernel(" in file.read_text()} - OUT_OF_SCOPE
    return {f"attn_dispatch.backends.{backend}.kernels.{name}" for name in names}


def check_with(form):
    checks = kernel_checks("triton", Platform.current("cpu"), 0)
    (check,) = [check for check in checks if form in check.case.features]
    return check, conformance.inputs_for("triton", check.case, CPU, **check.sizes)


@pytest.fixture
def launched(monkeypatch):
    """The modules of the kernels that the host launches on a GPU's worth of cores. None runs."""
    modules = set()
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda x, *_, **__: modules.add(x.fn.__module__)
    )
    monkeypatch.setattr(derivatives, "run_or_replay", lambda _kind, given, run, _: run(*given))
    monkeypatch.setattr(tiles, "_INTERPRETER_CORES", 108)
    tiles.cores.cache_clear()
    yield modules
    tiles.cores.cache_clear()


@pytest.mark.skipif(HAS_GPU, reason="Triton compiles in this process")
@pytest.mark.parametrize(("backend", "gpu"), [("hopper", "h100"), ("triton", "a100")])
def test_on_a_gpu_they_would_launch_every_kernel(backend, gpu, launched, monkeypatch):
    """The matrix gives only `triton` a CPU, so the passes run under that name."""
    platform, own = Platform.named(gpu), registry.load(backend)
    replace_passes(monkeypatch, "triton", forward=own.forward, backward=own.backward)
    monkeypatch.setattr(tiles, "architecture", lambda _device: platform.sm)
    monkeypatch.setattr(derivatives, "_jvp_backend", lambda *_: backend)
    for drawn in ("claimed_cases", "refused_cases"):
        monkeypatch.setattr(conformance, drawn, lambda *_: [])
    for check in checks_for(backend, platform, 0, quick=True):
        if check.case.values == "normal":
            case = check.case._replace(qkv_dtype="float16")  # The interpreter has no bf16.
            inputs = conformance.inputs_for(backend, case, CPU, **check.sizes)
            if "tangents" in case.features:
                check.measure("triton", inputs)
            else:
                evaluate(attention, inputs.arguments | {"backend": "triton"}, inputs.grad_out)
    assert len(kernel_modules(backend)) > 5
    assert kernel_modules(backend) <= launched


@pytest.mark.skipif(HAS_GPU, reason="Triton compiles in this process")
@pytest.mark.parametrize("form", RARE_FORMS)
def test_the_interpreter_passes_the_rare_forms(form):
    check, inputs = check_with(form)
    assert_acceptable(check.measure("triton", inputs))
    assert last_decision().backend == "triton"


@pytest.mark.parametrize(
    ("backend", "device", "check"),
    [
        on_gpu(backend, check, label=f"-{check.case}")
        for backend in (OURS if HAS_GPU else ())
        for check in kernel_checks(backend, Platform.current(), 0)
    ],
)
def test_a_gpu_passes_them_all(backend, device, check):
    for turn in range(2):
        sizes = check.sizes | {"turn": turn}
        inputs = conformance.inputs_for(backend, check.case, torch.device(device), **sizes)
        assert_acceptable(check.measure(backend, inputs))
        assert last_decision().backend == backend


def test_the_prefix_that_is_claimed_is_shared():
    arguments = check_with("shared_prefix")[1].arguments
    pages = int(arguments["seqlens_prefix"][0]) // arguments["k"].size(1)
    table, lengths = arguments["page_table"], arguments["seqlens_kv"]
    assert pages > 1
    assert (table[:, :pages] == table[0, :pages]).all()
    assert (lengths > arguments["seqlens_prefix"]).sum() == 3


def test_a_wrong_tangent_shows(monkeypatch):
    def without_tangent_of_keys(k, **arguments):
        return attention(k=k.detach(), **arguments)

    monkeypatch.setattr(conformance, "attention", without_tangent_of_keys)
    check, inputs = check_with("tangents")
    wrong = [found.name for found in check.measure("unfused", inputs) if not found.is_acceptable]
    assert wrong == ["the tangent"]
