"""A later call of the SDPA drop-in skips the checks, and must still do all that the first did."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attn_dispatch import last_decision, use_backend
from attn_dispatch import scaled_dot_product_attention as sdpa
from attn_dispatch.integrations import SCOPES
from attn_dispatch.integrations.sdpa import arguments as sdpa_arguments
from tests.support.drop_ins import assert_as_pytorch, leaves, pytorch_in_fp64, with_gradients
from tests.support.helpers import assert_near, half, targets

Q, KV = (2, 4, 9, 32), (2, 4, 12, 32)


@pytest.fixture(autouse=True)
def checks():
    """The spy on the drop-in's checks, in a process that has made calls with no scope."""
    with (
        patch.object(SCOPES, "_seen", {()}),
        patch.object(sdpa_arguments, "leading_shape", wraps=sdpa_arguments.leading_shape) as spy,
    ):
        yield spy


def visible(*shape, device="cpu"):
    return torch.rand(shape, device=device) > 0.3


MASKS = {
    "none": lambda device: None,
    "dense": lambda device: visible(2, 1, 9, 12, device=device),
    "two_axes": lambda device: visible(9, 12, device=device),
    "padding": lambda device: visible(2, 1, 1, 12, device=device).expand(2, 4, 9, 12),
    "trained": lambda device: leaves((4, 1, 12), device=device)[0].expand(4, 9, 12),
    "frozen": lambda device: torch.randn(2, 1, 1, 12, device=device).expand(2, 4, 9, 12),
}


@targets(None)
@pytest.mark.parametrize("make", MASKS.values(), ids=MASKS)
def test_later_calls_are_not_checked_again(backend, device, make, checks):
    for _ in range(3):
        assert_as_pytorch(*leaves(Q, KV, KV, device=device), make(device), scale=0.3)
    assert checks.call_count == 1


@targets(None)
@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"scale": -0.3}, {"scale": 0.0}], ids=["cut", "sign", "zero"]
)
def test_calls_whose_tensors_are_changed_on_the_way(backend, device, options):
    for _ in range(2):
        assert_as_pytorch(*leaves(Q, KV, KV, device=device), **options)


def test_an_option_in_a_tensor_is_read_each_time():
    tensors = leaves(Q, KV, KV)
    for scale in (0.1, 0.9):
        out = sdpa(*tensors, scale=torch.tensor(scale), dropout_p=torch.tensor(0.0))
        torch.testing.assert_close(out, pytorch_in_fp64(*tensors, scale=scale))


@targets(None)
def test_autocast_is_followed(backend, device, checks):
    tensors = leaves(Q, KV, KV, (9, 12), device=device, dtype=torch.float32)
    for dtype in (torch.bfloat16, torch.float16, None) * 2:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            out = sdpa(*tensors)
        expected = pytorch_in_fp64(*(x.to(dtype or x.dtype) for x in tensors))
        assert out.dtype == expected.dtype
        assert_near([out.detach()], [expected.detach()])
    assert checks.call_count == 3


def test_a_trained_mask_keeps_its_shape_without_grad_mode(calls):
    """A reentrant checkpoint runs once with grad mode and once without, on one backend."""
    q, k, v = (x.detach() for x in leaves(Q, KV, KV))
    for has_grad_mode, is_trained in ((True, False), (False, False), (False, True), (True, True)):
        mask = torch.randn(2, 1, 1, 12).expand(2, 4, 9, 12).requires_grad_(is_trained)
        with torch.set_grad_enabled(has_grad_mode):
            torch.testing.assert_close(sdpa(q, k, v, mask), pytorch_in_fp64(q, k, v, mask))
    assert [call.bias.shape for call in calls] == [(2, 1, 1, 12)] * 2 + [(2, 4, 9, 12)] * 2


def test_a_cast_in_inference_mode_costs_later_calls_no_gradient():
    tensors = leaves(Q, KV, KV, (9, 12))
    with torch.autocast("cpu", torch.bfloat16):
        with torch.inference_mode(), torch.enable_grad():
            assert not sdpa(*tensors).requires_grad
        out = sdpa(*tensors)
    assert all(x.any() for x in torch.autograd.grad(out.square().sum(), tensors))


@targets(None)
def test_each_call_draws_its_own_dropout(backend, device, checks):
    tensors = leaves(Q, KV, KV, device=device)
    drawn = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        drawn.append(sdpa(*tensors, dropout_p=0.5))
    assert torch.equal(drawn[0], drawn[2])
    assert not torch.equal(drawn[0], drawn[1])
    assert checks.call_count == 1


def test_overrides_and_tools_see_a_later_call(monkeypatch):
    q, k, v = (x.detach() for x in leaves(Q, KV, KV))
    attend = partial(sdpa, key=k, value=v)
    attend(q)
    with FlopCounterMode(display=False) as counter:
        attend(q)
    assert counter.get_total_flops() == 4 * q.numel() * k.size(2)
    tangent = torch.func.jvp(attend, (q,), (q,))[1]
    assert_near([tangent], [torch.func.jvp(partial(pytorch_in_fp64, k=k, v=v), (q,), (q,))[1]])
    with monkeypatch.context() as variables:
        variables.setenv("ATTN_DISPATCH_BACKEND", "unfused")
        attend(q)
        assert last_decision().backend == "unfused"
    attend(q)
    assert last_decision().backend == "flash_torch"
    with use_backend("unfused"):
        attend(q)
    assert last_decision().backend == "unfused"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_an_override_slows_no_later_call_and_still_reaches_its_recompute(is_reentrant, checks):
    tensors = leaves(Q, KV, KV)
    with use_backend("unfused"):
        forced = checkpoint(sdpa, *tensors, use_reentrant=is_reentrant)
    plain = checkpoint(sdpa, *tensors, use_reentrant=is_reentrant)
    checks.reset_mock()
    for _ in range(3):
        sdpa(*tensors)
    assert checks.call_count == 1
    for out, backend in ((forced, "unfused"), (plain, "flash_torch")):
        out.sum().backward()
        assert last_decision().backend == backend


@targets("triton", "hopper")
def test_a_mask_is_read_anew_and_nothing_is_kept_of_it(backend, device, monkeypatch):
    from attn_dispatch.backends.triton.prepass import masks

    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", backend)
    length = 40 if device == "cpu" else 400
    tensors = leaves(*[(1, 1, length, 64)] * 3, device=device, dtype=half(device))
    mask = torch.ones(length, length, dtype=torch.bool, device=device)
    with patch.object(masks, "_look_up", wraps=masks._look_up) as look_up:
        for diagonal in (0, length, 20):
            mask.data.fill_(True).tril_(diagonal)  # PyTorch counts no write.
            expected = with_gradients(pytorch_in_fp64, *tensors, mask)
            assert_near(with_gradients(sdpa, *tensors, mask), expected)
            if diagonal == 0:  # A kernel's first launch may be rehearsed, outside a recording.
                look_up.reset_mock()
    assert last_decision().backend == backend
    assert not look_up.called
