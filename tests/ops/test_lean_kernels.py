"""Compiled ops are replayed whole, and still follow all that may change between two calls."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from attn_dispatch import DotProductAttention, attention, last_decision, use_backend
from attn_dispatch.dispatch import plan
from attn_dispatch.ops.call_site import CallSite
from attn_dispatch.selection import history
from tests.support.helpers import assert_near, half, on_gpus, qkv, targets, traced

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("graphs")


def seeded_step(attend, device, **sizes):
    """Return a function that gives the same results for the same seed."""

    def run(seed):
        torch.manual_seed(seed)
        tensors = [
            x.requires_grad_() for x in qkv(dtype=half(device), device=device, **sizes).values()
        ]
        out = attend(*tensors)
        return out, *torch.autograd.grad(out, tensors, out.sin())

    return run


@targets("triton")
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.25}, {"return_max_logit": True}], ids=str)
def test_a_later_call_unpacks_nothing(backend, device, options, ran):
    def attend(q, k, v):
        results = attention(q, k, v, backend=backend, **options)
        return results[0] * results[1].max() if "return_max_logit" in options else results

    run = seeded_step(traced(attend), device)
    run(0)
    with patch.object(CallSite, "unpack", None):
        results = run(1)
    assert ran == [(backend, "forward"), (backend, "backward")] * 2
    assert_near(results, seeded_step(attend, device)(1))


@on_gpus("flash4", "flash_torch", "cudnn_frontend", "cudnn_torch")
def test_a_vendors_op_is_replayed_whole(backend, device):
    attend = partial(attention, attn_mask_type="causal", backend=backend)
    run = seeded_step(traced(lambda q, k, v: attend(q, k, v)), device, sq=40)
    run(0)
    run(0)  # A run in which FA4 loads a kernel is not recorded.
    with patch.object(CallSite, "unpack", None):
        results = run(1)
    assert last_decision().backend == backend
    assert_near(results, seeded_step(attend, device, sq=40)(1))


@targets("triton")
def test_layers_share_a_replay_and_keep_their_own_decisions(backend, device):
    layers = [DotProductAttention(4, 64, qkv_format="bshd") for _ in range(3)]
    runs = [seeded_step(traced(layer), device) for layer in layers]
    with use_backend(backend):
        expected = runs[0](0)
        with patch.object(CallSite, "unpack", None):
            assert_near(runs[1](0), expected)
    with use_backend("unfused"):
        runs[2](0)
    assert [layer.last_decision.backend for layer in layers] == [backend, backend, "unfused"]


@targets("triton")
def test_a_replay_follows_the_variables(backend, device, monkeypatch):
    run = seeded_step(traced(attention), device)
    for name in (backend, backend, "unfused", backend):
        monkeypatch.setenv("ATTN_DISPATCH_BACKEND", name)
        run(0)
        assert last_decision().backend == name


@targets("triton")
def test_a_replay_reads_a_mask_that_was_refilled_unseen(backend, device):
    arguments = qkv(b=1, sq=200, h=1, dtype=half(device), device=device)
    mask = torch.zeros(1, 1, 200, 200, dtype=torch.bool, device=device)
    attend = traced(attention)
    for visible in (200, 1, 130, 200):
        mask.data.copy_(torch.arange(200) >= visible)
        out = attend(**arguments, attention_mask=mask, backend=backend)
        assert torch.equal(
            out, attention(**arguments, attention_mask=mask.clone(), backend=backend)
        )


@targets("triton")
def test_a_replay_is_for_one_value_of_a_symbolic_size(backend, device):
    def attend(q, k, v, left):
        return attention(q, k, v, window_size=(left, 0), backend=backend)

    graph = traced(attend, dynamic=True)
    for left in (2, 5, 2, 5):
        results, expected = (
            seeded_step(lambda *x, f=f, left=left: f(*x, left), device)(left)
            for f in (graph, attend)
        )
        assert_near(results, expected)


@on_gpus("flash_torch")
def test_varying_lengths_become_steady_in_a_graph(backend, device, calls, monkeypatch):
    history.forget_shapes()
    for module in (plan, history):
        monkeypatch.setattr(module, "CALLS_UNTIL_STEADY", 5)

    def twice(arguments, left):
        """The two ops differ in their strings, and share a plan."""
        attend = partial(attention, **arguments, backend=backend)
        return attend(window_size=(left, 0)) + attend(window_size=(7, 0))

    graph = traced(twice, dynamic=True)
    for rows in (*range(20, 28), *[30] * 4):
        graph(qkv(sq=rows, dtype=half(device), device=device), 7)
    assert [call.params.varying_seqlens for call in calls[16:]] == [True] * 5 + [False] * 3
