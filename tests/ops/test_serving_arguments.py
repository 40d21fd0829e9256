"""`batch_invariant`, `seqlens_prefix` and a latent cache reach the backend, however it is run."""

from functools import partial

import pytest
import torch

from attn_dispatch import attention
from attn_dispatch.backends import Passes, registry
from attn_dispatch.core.recording import as_step
from attn_dispatch.testing.accuracy import textbook
from tests.support.helpers import HAS_GPU, int32, qkv, traced
from tests.support.spies import replanned

DEVICE = "cuda" if HAS_GPU else "cpu"
pytestmark = [pytest.mark.gpu] if HAS_GPU else []


class Layer(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, tensors):
        return attention(**tensors, **self.options)


def built(how, layer, tensors):
    torch.compiler.reset()
    if how == "exported":
        return torch.export.export(layer, (tensors,)).module()
    return traced(layer) if how == "compiled" else layer


every_way = pytest.mark.parametrize("how", ["eager", "compiled", "exported"])


def trained():
    tensors = qkv(1, 16, h=2, d=16, dtype=torch.float16, device=DEVICE)
    return {name: x.requires_grad_() for name, x in tensors.items()}


@every_way
@pytest.mark.parametrize("is_copied", [False, True])
def test_only_the_forward_pass_is_batch_invariant(how, is_copied, ran, calls):
    """A copy of the saved tensors loses the forward op's plan, so the backward op decides anew."""
    tensors = trained()
    layer = Layer(batch_invariant=True, backend=["flash_torch", "triton"])
    run = built(how, layer, tensors)
    with torch.autograd.graph.saved_tensors_hooks(
        torch.clone if is_copied else lambda x: x, lambda x: x
    ):
        out = run(tensors)
    grads = torch.autograd.grad(out.sum(), list(tensors.values()))
    assert ran == [("triton", "forward"), ("flash_torch", "backward")]
    assert [call.params.batch_invariant for call in calls] == [True]
    expected = torch.autograd.grad(textbook(**tensors).sum(), list(tensors.values()))
    torch.testing.assert_close(grads, expected, atol=1e-2, rtol=1e-2)


@every_way
def test_the_variable_is_read_as_the_call_runs(how, calls, monkeypatch):
    tensors = trained()
    run = built(how, Layer(), tensors)
    for value in "0", "0", "1", "1", "0":
        monkeypatch.setenv("ATTN_DISPATCH_BATCH_INVARIANT", value)
        run(tensors)
    assert [call.params.batch_invariant for call in calls] == [False, False, True, True, False]


@every_way
@pytest.mark.parametrize("backend", ["triton", "unfused"])
def test_the_shared_prefix_reaches_any_backend_and_changes_no_result(how, backend, calls):
    tensors = qkv(4, 16, h=2, d=16, device=DEVICE) | {
        "q": torch.randn(2, 1, 2, 16, device=DEVICE),
        "page_table": int32([[0, 1], [0, 3]], DEVICE),
        "seqlens_kv": int32([20, 31], DEVICE),
    }
    expected = textbook(**tensors)
    hints = [torch.tensor([x, 99, y], device=DEVICE)[::2] for x, y in ((16, 16), (32, 3))]
    run = built(how, Layer(backend=backend), tensors | {"seqlens_prefix": hints[0]})
    for hint in hints:
        out = run(tensors | {"seqlens_prefix": hint})
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
        lengths = calls[-1].prefix_lengths
        assert (lengths.dtype, lengths.stride()) == (torch.int32, (1,))
        assert lengths.tolist() == hint.tolist()
        assert calls[-1].params.has_shared_prefix


@pytest.fixture
def latent_runs():
    """For each forward pass: whether v was a view of k as it was prepared, and as it ran."""
    runs, unfused = [], registry.load("unfused")

    def is_view(k, v):
        return k.data_ptr() == v.data_ptr() and k.stride() == v.stride()

    def prepare(call):
        was_view = is_view(call.k, call.v)

        def forward(call):
            as_step(lambda k, v: runs.append((was_view, is_view(k, v))), call.k, call.v)
            return unfused.forward(call)

        return Passes(forward, unfused.backward, is_replayable=True)

    with replanned(registry, "load", lambda _name: unfused._replace(prepare=prepare)):
        yield runs


def latent_step(q, k, holder):
    return attention(q, k, (k if holder is None else holder)[..., :512], backend="unfused")


def given_values(q, k, v):
    return attention(q, k, v, backend="unfused")


@pytest.mark.parametrize("is_sliced_outside", [False, True])
@pytest.mark.parametrize("how", ["eager", "autocast", "aot_eager", "inductor"])
def test_values_that_are_a_view_of_the_keys_stay_one_and_get_their_own_plan(
    how, is_sliced_outside, latent_runs
):
    run = given_values if is_sliced_outside else latent_step
    if how == "autocast":
        run = torch.autocast(DEVICE, torch.bfloat16)(run)
    elif how != "eager":
        torch.compiler.reset()
        run = torch.compile(run, fullgraph=True, backend=how)
    new = partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
    turns = [True, True, True, False, False, False, True, False]
    for is_view in turns:
        q, k, other = new(2, 1, 4, 576), new(2, 24, 1, 576), new(2, 24, 1, 576)
        v = (k if is_view else other)[..., :512]  # Only the address tells the two apart.
        out = run(q, k, v) if is_sliced_outside else run(q, k, None if is_view else other)
        expected = textbook(q=q.float(), k=k.float(), v=v.float())
        torch.testing.assert_close(out.float(), expected, atol=2e-2, rtol=2e-2)
    assert latent_runs == [(x, x) for x in turns]
