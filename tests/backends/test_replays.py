"""A backend's replay gives what its recorded run did, on the new call's tensors."""

import pytest
import torch

from attn_dispatch import attention, quantize_fp8
from attn_dispatch.core.plan_cache import forget_plans
from attn_dispatch.dispatch.form import Form
from tests.support.forms import forms
from tests.support.helpers import assert_near, half, on_gpu, on_gpus, qkv, targets

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("graphs")

RUNS_UNTIL_REPLAYED = 2
"""A run in which FA4 loads a kernel is not recorded."""
EAGER_AND_COMPILED = pytest.mark.parametrize(
    "is_compiled", [False, True], ids=["eager", "compiled"]
)


def results_on(backend, arguments, attention=attention):
    """Return the output of a call that needs no LSE, and then the results of both passes."""
    torch.manual_seed(1)
    arguments = arguments | {"backend": backend}
    names = [x for x in ("q", "k", "v", "bias", "sinks") if x in arguments]
    if arguments["k"].element_size() == 1 or 1 in arguments["q"].shape:
        return attention(**arguments), *attention(**arguments, return_lse=True)
    trained = {name: arguments[name].detach().requires_grad_() for name in names}
    # Under these hooks, a plain call does not go to PyTorch's own derivative.
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        out = attention(**arguments | trained)
    return attention(**arguments), out, *torch.autograd.grad(out, [*trained.values()], out.sin())


def replayable_forms(device):
    known = forms(device)
    step, window = known["decode"], known["window"]
    (k, k_descale), (v, v_descale) = (quantize_fp8(step[name]) for name in "kv")
    pages = {name: step[name].view(-1, 4, 2, 64) for name in "kv"}
    table = torch.randperm(750, dtype=torch.int32, device=device).view(2, -1)
    fused = torch.randn(2, 40, 3, 4, 64, dtype=half(device), device=device).transpose(1, 3)
    return known | {
        "dropout": window | {"dropout_p": 0.25},
        "narrow_bias": known["bias"] | {"bias": known["bias"]["bias"].to(half(device))},
        "copied_bias": qkv(sq=131, dtype=half(device), device=device)
        | {"bias": torch.randn(131, 131, device=device)},
        "sinks": window | {"sinks": torch.randn(4, device=device)},
        "odd_heads": qkv(sq=40, d=20, dtype=half(device), device=device),
        "heads_first": dict(zip("qkv", fused.unbind(2), strict=True)) | {"qkv_format": "bhsd"},
        "step_heads_first": {name: step[name].transpose(1, 2) for name in "qkv"}
        | {"qkv_format": "bhsd"},
        "paged": step | pages | {"page_table": table},
        "fp8": step | {"k": k, "v": v, "k_descale": k_descale, "v_descale": v_descale},
    }


def replayed_and_expected(backend, device, name, is_compiled, monkeypatch):
    arguments = replayable_forms(device)[name]
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    attend = compiled if is_compiled else attention
    expected = results_on(backend, arguments)
    forget_plans()
    for _ in range(RUNS_UNTIL_REPLAYED if backend == "flash4" else 1):
        results_on(backend, replayable_forms(device)[name], attend)
    monkeypatch.setattr(Form, "call_of", None)  # without which no backend's own code can run
    return results_on(backend, arguments, attend), expected


@targets("triton")
@pytest.mark.parametrize("name", replayable_forms("cpu"))
@EAGER_AND_COMPILED
def test_a_replay_gives_the_same_bits(backend, device, name, is_compiled, monkeypatch):
    results = replayed_and_expected(backend, device, name, is_compiled, monkeypatch)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("backend", "device", "name"),
    [
        on_gpu(backend, name, label=f"-{name}")
        for backend, names in {
            "hopper": (
                "window",
                "lengths",
                "packed",
                "mask",
                "alibi",
                "dropout",
                "odd_heads",
                "heads_first",
            ),
            "flash4": ("window", "lengths", "packed", "sinks", "odd_heads", "heads_first"),
            "cudnn_frontend": ("window", "lengths", "packed", "sinks", "dropout", "heads_first"),
            "cudnn_torch": ("odd_heads", "heads_first"),
            "flash_torch": (
                "window",
                "lengths",
                "packed",
                "paged",
                "sinks",
                "dropout",
                "heads_first",
            ),
            "sdpa_torch": ("window", "lengths", "mask", "narrow_bias", "packed", "paged"),
        }.items()
        for name in names
    ],
)
@EAGER_AND_COMPILED
def test_a_replay_of_unordered_sums_gives_the_same_results(
    backend, device, name, is_compiled, monkeypatch
):
    """These backends' gradients are summed in no fixed order."""
    assert_near(*replayed_and_expected(backend, device, name, is_compiled, monkeypatch))


@on_gpus("triton")
def test_a_replay_needs_the_same_storage_and_precision(backend, device, monkeypatch):
    arguments = qkv(sq=40, dtype=half(device), device=device)
    k = arguments["k"]
    shifted = torch.cat((k.flatten()[:1], k.flatten()))[1:].view(k.shape)
    for keys in (arguments["v"], k, shifted, k.mT.contiguous().mT):
        arguments["k"] = keys
        out = attention(**arguments, backend=backend)
        torch.testing.assert_close(
            out, attention(**arguments, backend="unfused"), atol=0.02, rtol=0
        )
    wide = qkv(sq=40, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
        rough = attention(**wide, backend=backend)
    assert not torch.equal(rough, attention(**wide, backend=backend))
