import json
import os
import subprocess
import sys
from functools import partial
from itertools import accumulate

import pytest
import torch

from attn_dispatch import NoBackendError, Platform, TransformerLayer, attention, last_decision
from attn_dispatch.backends import registry
from attn_dispatch.selection import matrix
from attn_dispatch.testing.conformance import deviations
from attn_dispatch.testing.inputs import Inputs
from tests.support import ROOT

HAS_GPU = torch.cuda.is_available()
CPU_BACKENDS = ("flash_torch", "unfused") if HAS_GPU else ("flash_torch", "triton", "unfused")
FUSED = tuple(name for name in registry.BUILT_IN if name != "unfused")
OURS = ("triton", "hopper")
VENDORS = tuple(name for name in FUSED if name not in OURS)
FLASH = registry.FAMILIES["flash"]
EVERY = (None, *registry.BUILT_IN)
"""None stands for automatic routing."""
RAGGED = tuple(name for name in EVERY if name != "cudnn_torch")
"""These take lengths, and read pages, as which even a contiguous cache is given."""

traced = partial(torch.compile, fullgraph=True, backend="aot_eager")


def on_gpu(backend, *values, label=""):
    """A parameter set that needs a GPU, and the backend's optional library."""
    marks = [pytest.mark.gpu]
    if HAS_GPU and backend:
        absent = next(matrix.platform_objections(backend, Platform.current()), None)
        marks.append(pytest.mark.skipif(absent is not None, reason=str(absent)))
    return pytest.param(backend, "cuda", *values, marks=marks, id=f"{backend}-cuda{label}")


def targets(*names):
    """Parametrize `backend` and `device` over everywhere the named backends run; by default all."""
    names = names or registry.BUILT_IN
    cpu = [pytest.param(name, "cpu") for name in names if name in (*CPU_BACKENDS, None)]
    return pytest.mark.parametrize(("backend", "device"), cpu + [on_gpu(name) for name in names])


def on_gpus(*names):
    return pytest.mark.parametrize(("backend", "device"), [on_gpu(name) for name in names])


def compile_offline(script, *arguments):
    """The answer of one of the scripts here that compile for a GPU, in a process without one."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", f"tests.support.{script}", *map(str, arguments)],
        cwd=ROOT,
        env={**env, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def half(device):
    """bf16, but for a CPU, where Triton's interpreter multiplies it wrongly."""
    return torch.float16 if device == "cpu" else torch.bfloat16


def qkv(b=2, sq=8, skv=None, h=4, hkv=None, d=64, dv=None, dtype=torch.float32, device="cpu"):
    skv, hkv = sq if skv is None else skv, hkv or h
    shapes = {"q": (b, sq, h, d), "k": (b, skv, hkv, d), "v": (b, skv, hkv, dv or d)}
    return {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in shapes.items()}


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def packed(lengths, lengths_kv=None, spare=0, device="cpu", **sizes):
    """The arguments of a thd call, with `spare` rows after the last sequence."""
    rows = sum(lengths) + spare, sum(lengths_kv or lengths) + spare
    arguments = {name: x[0] for name, x in qkv(1, *rows, device=device, **sizes).items()}
    for side, each in (("q", lengths), ("kv", lengths_kv)):
        if each:
            arguments[f"cu_seqlens_{side}"] = int32([0, *accumulate(each)], device)
            arguments[f"max_seqlen_{side}"] = max(each)
    return {**arguments, "qkv_format": "thd"}


def grad_for(arguments):
    q = arguments["q"]
    return torch.randn(*q.shape[:-1], arguments["v"].size(-1), device=q.device).to(q.dtype)


def assert_right(backend, arguments, grad_out="random", *more):
    """The output and all gradients meet the accuracy rule."""
    grad_out = grad_for(arguments) if isinstance(grad_out, str) else grad_out
    found = deviations(backend, Inputs(arguments, grad_out, *more))
    assert_acceptable(found)


def assert_acceptable(found):
    faults = [str(deviation) for deviation in found if not deviation.is_acceptable]
    assert not faults, "; ".join(faults)


def both_passes(backend):
    """For None, as the latest call was routed."""
    forward = backend or last_decision().backend
    return [(forward, "forward"), (backend or last_decision().backward_backend, "backward")]


def right_or_refused(backend, arguments, ran, refused_by=(), grad="random", *more):
    """Only the backends named may refuse."""
    ran.clear()
    try:
        assert_right(backend, arguments, grad, *more)
    except NoBackendError:
        assert backend in refused_by
        assert not ran
    else:
        assert set(ran) == set(both_passes(backend))


def attend_with(backend):
    return partial(attention, backend=backend)


DROPOUT = tuple(name for name in EVERY if name != "flash4")
with_dropout = pytest.mark.parametrize(
    ("backend", "device"),
    [(name, "cpu") for name in (None, *CPU_BACKENDS) if name != "flash_torch"]
    + [on_gpu(name) for name in DROPOUT],
)


def dropout_probe(device):
    """With q = 0 and v the identity, the output is the matrix of weights."""
    v = torch.eye(60, dtype=half(device), device=device)[None, :, None].repeat(2, 1, 2, 1)
    return {"q": v.new_zeros(2, 64, 4, 60), "k": v, "v": v, "dropout_p": 0.3}


def check_probe(out, grad_v):
    """The backward pass dropped the weights that the output shows."""
    of_each_key = out.float().sum(1).unflatten(1, (2, 2)).sum(2).mT
    torch.testing.assert_close(grad_v[..., 0].float(), of_each_key, atol=0.03, rtol=0)


def small_layer(size=32, heads=4, **options):
    """bshd, without dropout, and with every parameter far from its initial value."""
    defaults = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "bshd"}
    layer = TransformerLayer(size, size + 16, heads, **defaults | options)
    for parameter in layer.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=size**-0.5)
    return layer


def results_of(run, module, x, *arguments, **options):
    """The output, then the gradients of x and of the module's parameters."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    out = run(x, *arguments, **options)
    out.backward(torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(out.dtype))
    return [out.detach().clone(), x.grad.clone(), *(p.grad.clone() for p in module.parameters())]


def assert_near(results, expected, plain=None):
    """Up to the rounding of a few operations, measured against each result's largest value.

    As in the accuracy rule, twice the error of any `plain` results is allowed too.
    """
    floor = max(float(x.abs().max()) for x in expected) / 10  # the keys' bias has a gradient of 0
    for result, right, rival in zip(results, expected, plain or expected, strict=True):
        eps = torch.finfo(right.dtype).eps * (4 if right.element_size() == 2 else 64)
        atol = eps * max(float(right.abs().max()), floor)
        atol += 2 * float((rival - right).abs().max())
        torch.testing.assert_close(result, right, atol=atol, rtol=0)
