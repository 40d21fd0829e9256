"""The first training call of a kind compiles the kernels of both passes."""

from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch

from attn_dispatch import attention
from attn_dispatch.dispatch import compile_ahead
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import (
    assert_right,
    both_passes,
    grad_for,
    half,
    on_gpus,
    packed,
    qkv,
    targets,
)

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _no_kind_seen(monkeypatch):
    monkeypatch.setattr(compile_ahead, "_kinds_seen", set())


def training_call(device):
    arguments = qkv(b=2, sq=300, h=6, hkv=2, d=56, dtype=torch.float16, device=device)
    return {name: x.requires_grad_() for name, x in arguments.items()}


@on_gpus("triton", "hopper")
def test_the_first_backward_pass_compiles_nothing(backend, device, ran):
    arguments = training_call(device)
    out = attention(**arguments, backend=backend)
    with patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError):
        out.backward(grad_for(arguments))
    assert ran == both_passes(backend)
    assert_right(backend, {name: x.detach() for name, x in arguments.items()})


@on_gpus("triton")
def test_a_forward_pass_needs_no_memory_for_a_backward_pass(backend, device, monkeypatch):
    monkeypatch.setattr(compile_ahead, "_both_passes", Mock(side_effect=torch.OutOfMemoryError))
    assert attention(**training_call(device), backend=backend).isfinite().all()
    assert compile_ahead._both_passes.call_count == 1


@targets("triton")
def test_a_rehearsal_leaves_no_recording_that_launches_nothing(backend, device):
    from attn_dispatch.backends.triton.passes import clear_between_sequences
    from attn_dispatch.backends.triton.rehearsal import rehearse

    call = call_of(**packed([16, 24], spare=8, h=2, d=16, dtype=half(device), device=device))
    out = torch.ones_like(call.q)
    clear = partial(clear_between_sequences, call.queries, call.keys, [out])
    rehearse(clear)
    assert out.all()
    clear()
    assert out.flatten(2).any(2).tolist() == [[True] * 40 + [False] * 8]
