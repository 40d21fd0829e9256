"""A call of a known signature runs through a kept plan, and must be none the worse for it."""

import gc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from attn_dispatch import attention, last_decision, use_backend
from attn_dispatch.backends import Backend, Passes, registry
from attn_dispatch.core.layout import from_rows
from attn_dispatch.dispatch import autograd
from attn_dispatch.dispatch import plan as plans
from attn_dispatch.dispatch.form import Form
from attn_dispatch.testing.conformance import deviations
from attn_dispatch.testing.inputs import Inputs
from tests.support.forms import forms
from tests.support.helpers import (
    CPU_BACKENDS,
    assert_acceptable,
    assert_right,
    grad_for,
    int32,
    packed,
    qkv,
    targets,
)


@pytest.fixture
def checks(monkeypatch):
    """One entry for each time that a request goes through all the checks."""
    seen, describe = [], plans.describe
    monkeypatch.setattr(plans, "describe", lambda *args: seen.append(1) or describe(*args))
    return seen


@targets(None)
@pytest.mark.parametrize("name", forms("cpu"))
def test_new_values_of_a_known_form(backend, device, name, checks):
    assert_right(backend, forms(device)[name])
    checks.clear()
    assert_right(backend, forms(device)[name])
    assert bool(checks) == (device == "cpu" and name in ("lengths", "packed", "decode"))


def test_a_numpy_scalar_is_an_option_like_any_number(checks):
    arguments = qkv()
    for scale in (0.25, 0.5):
        expected = attention(**arguments, softmax_scale=scale)
        checks.clear()
        for _ in range(3):
            assert torch.equal(attention(**arguments, softmax_scale=np.float64(scale)), expected)
        assert len(checks) <= 1


def test_a_compiled_backward_pass_finds_its_plan_outside_the_scope(checks, graphs):
    attend = torch.compile(attention, fullgraph=True, backend="aot_eager")
    arguments = {name: x.requires_grad_() for name, x in qkv().items()}
    for _ in range(3):
        checks.clear()
        with use_backend("unfused"):
            out = attend(**arguments)
        out.sum().backward()
    assert (checks, graphs()) == ([], 1)


def test_masks_that_start_at_one_address_may_have_storages_of_different_sizes():
    padding = np.arange(8)[None] >= 6
    pair = torch.from_numpy(padding[:, :4]), torch.from_numpy(padding)
    arguments = {"q": torch.randn(1, 4, 2, 8), **dict.fromkeys("kv", torch.randn(1, 8, 2, 8))}
    first, second = (attention(**arguments, attention_mask=pair) for _ in range(2))
    keys = arguments["k"][:, :6]
    assert torch.equal(first, second)
    torch.testing.assert_close(second, attention(arguments["q"], keys, keys))


@pytest.mark.parametrize(
    ("valid", "malformed", "message"),
    [
        ({"softcap": 1}, {"softcap": True}, "softcap"),
        ({"window_size": (3, 0)}, {"window_size": (3.0, 0)}, "window_size"),
        ({"window_size": (3, 0)}, {"window_size": (3, False)}, "window_size"),
        ({"seqlens_kv": int32([8, 3])}, {"seqlens_kv": int32([9, 3])}, "length of 9"),
        ({"bias": torch.ones(8, 8)}, {"bias": torch.ones(8, 8).to_sparse()}, "sparse"),
        ({"alibi_slopes": torch.ones(4)}, {"alibi_slopes": torch.ones(4).requires_grad_()}, "gets"),
        ({}, {"attention_mask": (None, None)}, "attention_mask"),
        ({}, {"k": torch.zeros(2, 8, 4, 64).half()}, "dtypes"),
    ],
)
def test_a_valid_call_lets_no_malformed_one_through(valid, malformed, message):
    attention(**qkv() | valid)
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**qkv() | malformed)


def test_a_known_form_still_follows_overrides(monkeypatch):
    arguments, chosen = qkv(), []

    def choose():
        attention(**arguments)
        chosen.append(last_decision().backend)

    choose()
    use_backend("unfused")(choose)()
    choose()
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "unfused")
    choose()
    assert chosen == ["flash_torch", "unfused"] * 2


def test_tensors_that_were_one_may_part():
    arguments, (first, second) = qkv(), torch.rand(2, 2, 8) < 0.4
    for pair in ((first, first), (first, second), (second, second)):
        assert_right(None, arguments | {"attention_mask": pair, "window_size": (2, 0)})


@targets("flash_torch", "cudnn_torch", "cudnn_frontend", "flash4", "sdpa_torch")
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "bhsd"])
@pytest.mark.parametrize("mask_type", ["no_mask", "causal"])
def test_a_plain_call_goes_straight_to_the_kernel(
    backend, device, qkv_format, mask_type, monkeypatch
):
    """It is replayed, or else needs neither the general forward pass nor our autograd function."""
    if is_pytorchs_own := backend.endswith("_torch"):
        module = f"attn_dispatch.backends.{backend.removesuffix('_torch')}.{backend}"
        monkeypatch.setattr(f"{module}.forward", None)
        monkeypatch.setattr(autograd, "_apply", None)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    for turn in range(3):
        if turn == 2 and not is_pytorchs_own:
            monkeypatch.setattr(Form, "call_of", None)
        tensors = qkv(sq=40, hkv=2, dtype=dtype, device=device)
        arguments = {name: from_rows(x, qkv_format).contiguous() for name, x in tensors.items()}
        arguments |= {"qkv_format": qkv_format, "attn_mask_type": mask_type}
        q = arguments["q"]
        shifted = torch.randn(q.numel() + 1, dtype=dtype, device=device)[1:].view(q.shape)
        strided = shifted.clone().transpose(1, 2).contiguous().transpose(1, 2)
        grads = shifted, strided, shifted[:1, :1].expand(q.shape)
        for grad in (None, *grads) if backend.endswith("torch") else (None,):
            assert_right(backend, arguments, grad)
            assert last_decision().backend == backend


@targets("flash_torch", "cudnn_torch", "sdpa_torch")
def test_a_checkpoint_sees_all_that_a_plain_call_saves(backend, device, ran):
    arguments = qkv(
        sq=40, dtype=torch.float32 if device == "cpu" else torch.bfloat16, device=device
    )
    assert_right(backend, arguments)
    ran.clear()
    inputs = Inputs(arguments, grad_for(arguments))
    assert_acceptable(
        deviations(backend, inputs, partial(checkpoint, attention, use_reentrant=False))
    )
    assert ran == [(backend, "forward"), (backend, "forward"), (backend, "backward")]


@pytest.mark.parametrize("wide", ["q", "k", "v", "bias"])
def test_autocast_casts_a_single_operand_too(wide, calls):
    arguments = qkv(dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        attention(**arguments)
        attention(**arguments | {wide: arguments.get(wide, torch.ones(8, 8)).float()})
    assert getattr(calls[-1], wide).dtype == torch.bfloat16


def test_lengths_that_are_seen_often_become_steady(monkeypatch, calls):
    asked = []

    def vary(_q, _k, calls=1):
        asked.append(calls)
        return sum(asked) < 4

    def describe(*arguments, original=plans.describe):
        call = original(*arguments)
        return call._replace(params=replace(call.params, varying_seqlens=vary(None, None)))

    monkeypatch.setattr(plans, "CALLS_UNTIL_STEADY", 3)
    monkeypatch.setattr(plans, "seqlens_vary", vary)
    monkeypatch.setattr(plans, "describe", describe)
    for _ in range(6):
        attention(**qkv())
    assert [call.params.varying_seqlens for call in calls] == [True] * 3 + [False] * 3


def test_an_option_that_is_given_as_a_tensor_is_read_on_every_call(calls):
    arguments, longest = packed([3, 5]), torch.tensor(5)
    for number in (5, 7):
        attention(**arguments | {"max_seqlen_q": longest.fill_(number)})
    assert [call.params.max_seqlen_q for call in calls] == [5, 7]


@pytest.fixture
def prepared(monkeypatch):
    """Each call for which `unfused` is asked to prepare, as another package's backend would be."""
    asked, load = [], registry.load
    unfused = load("unfused")

    def prepare(call):
        asked.append(call)
        return Passes(unfused.forward, unfused.backward)

    backend = unfused._replace(forward=None, backward=None, prepare=prepare)
    monkeypatch.setattr(registry, "load", lambda x: backend if x == "unfused" else load(x))
    return asked


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", forms("cpu"))
def test_each_pass_is_prepared_once(name, is_compiled, prepared, graphs):
    attend = attention
    if is_compiled:
        attend = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        arguments = forms("cpu")[name]
        attend(
            **arguments | {"q": arguments["q"].requires_grad_()}, backend="unfused"
        ).sum().backward()
    assert (len(prepared), graphs()) == (2, is_compiled)


def test_a_backward_pass_is_prepared_for_each_layout_of_the_gradient(prepared):
    arguments = qkv()
    grad = torch.randn_like(arguments["q"])
    for each in (grad, grad.mT.contiguous().mT, grad[:1].expand(grad.shape), grad + 1):
        assert_right("unfused", arguments, each)
    assert len(prepared) == 1 + 3


def test_a_backend_that_still_passes_direct_runs_its_passes(monkeypatch):
    load = registry.load
    forward, backward, head_dims, refusal, *_ = load("unfused")
    old = Backend(forward, backward, head_dims, refusal, lambda _call: lambda q, k, v: q, True)
    monkeypatch.setattr(registry, "load", lambda x: old if x == "unfused" else load(x))
    assert_right("unfused", qkv())


def test_a_kept_plan_holds_no_tensor():
    arguments = forms("cpu")["bias"]
    for backend in CPU_BACKENDS:
        assert_right(backend, arguments, None)
        assert_right(backend, {name: arguments[name] for name in "qkv"})
    storages = [StorageWeakRef(x.untyped_storage()) for x in arguments.values()]
    del arguments
    gc.collect()
    assert all(storage.expired() for storage in storages)


@targets("triton", "flash4")
def test_dynamo_stays_out_of_an_eager_calls_backward_pass(backend, device, graphs, monkeypatch):
    """It would free a tensor whose address a launch has yet to use."""
    tensors = {x: y.requires_grad_() for x, y in qkv(dtype=torch.half, device=device).items()}
    wanted = torch.autograd.grad(attention(**tensors, backend=backend).sum(), [*tensors.values()])
    real, is_traced = plans.Plan.backward, []

    def backward(*arguments):
        is_traced.append(torch.compiler.is_dynamo_compiling())
        return real(*arguments)

    monkeypatch.setattr(plans.Plan, "backward", backward)
    loss = attention(**tensors, backend=backend).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert is_traced == [False]
    torch.testing.assert_close([x.grad for x in tensors.values()], wanted)


@targets()
def test_a_hook_may_give_saved_tensors_other_strides(backend, device):
    def reordered(x):
        return x.transpose(0, -1).contiguous().transpose(0, -1) if x.dim() else x

    tensors = {x: y.requires_grad_() for x, y in qkv(dtype=torch.half, device=device).items()}
    grads = []
    for pack in (torch.clone, reordered):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            out = attention(**tensors, backend=backend)
        grads.append(torch.autograd.grad(out, [*tensors.values()], torch.ones_like(out)))
    torch.testing.assert_close(*grads, atol=4e-3, rtol=4e-3)
