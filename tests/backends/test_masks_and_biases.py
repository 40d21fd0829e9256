"""Hard inputs for masks, biases, sinks and the other things that change scores."""

from functools import partial

import pytest
import torch

from attn_dispatch import (
    attention,
    last_decision,
)
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import (
    EVERY,
    FLASH,
    RAGGED,
    VENDORS,
    attend_with,
    both_passes,
    grad_for,
    half,
    int32,
    on_gpus,
    packed,
    qkv,
    right_or_refused,
    targets,
)

NO_BIAS = (*FLASH, "cudnn_torch")
NO_MASK = (*NO_BIAS, "cudnn_frontend")
NO_ALIBI = ("flash4", "flash_torch", "cudnn_torch", "sdpa_torch")


@targets(*EVERY)
@pytest.mark.parametrize("by", ["mask", "bias"])
def test_rows_that_see_nothing(backend, device, by, ran):
    arguments = qkv(dtype=half(device), device=device)
    hidden = (torch.arange(8, device=device) >= 5)[:, None].repeat(1, 8)
    if by == "mask":
        arguments |= {"attention_mask": hidden, "attn_mask_type": "arbitrary"}
    else:
        arguments["bias"] = arguments["q"].new_zeros(8, 8).masked_fill(hidden, -torch.inf)
    refused_by = NO_MASK if by == "mask" else NO_BIAS
    frozen = ("bias",) * (device == "cpu" and backend == "flash_torch")
    right_or_refused(
        backend, arguments, ran, refused_by if device == "cuda" else (), "random", None, frozen
    )
    if ran:
        results = evaluate(attend_with(backend), arguments, grad_for(arguments), None, frozen)
        assert not results["out"][:, 5:].any()
        assert not results["dq"][:, 5:].any()


@targets(None, "triton", "unfused")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_masked_by_a_finite_bias_has_weights_that_sum_to_1(backend, device, dtype, low, ran):
    arguments = qkv(b=1, sq=80, h=1, dtype=dtype, device=device)
    arguments["bias"] = torch.zeros(80, 80, device=device)
    arguments["bias"][:3] = low
    results = evaluate(attend_with(backend), arguments, torch.ones_like(arguments["q"]))
    mean = arguments["v"].mean(1, keepdim=True).expand(-1, 3, -1, -1)
    torch.testing.assert_close(results["out"][:, :3], mean, atol=1e-3, rtol=0)
    totals = results["dv"].float().sum(1)
    torch.testing.assert_close(totals, torch.full_like(totals, 80), atol=0.05, rtol=0)
    assert ran == both_passes(backend)


@targets(*EVERY)
@pytest.mark.parametrize(
    ("name", "refused_by"),
    [
        ("padding", (*NO_MASK, "hopper")),
        ("bias", NO_BIAS),
        ("softcap", ("flash_torch", "cudnn_frontend", "cudnn_torch", "sdpa_torch")),
        ("sinks", ()),
        ("alibi", NO_ALIBI),
        ("alibi_per_sequence", (*NO_ALIBI, "cudnn_frontend")),
        ("dropout", ("flash4",)),
        ("max_logit", VENDORS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_is_applied_or_refused(backend, device, name, refused_by, ran):
    arguments = qkv(sq=48, h=2, dtype=half(device), device=device)
    normal = partial(torch.randn, device=device)
    arguments |= {
        "padding": {"attention_mask": normal(2, 48) > 0},
        "bias": {"bias": normal(1, 2, 48, 48).to(half(device))},
        "softcap": {"softcap": 1.0},
        "sinks": {"sinks": normal(2) + 3},
        "alibi": {"alibi_slopes": normal(2).abs()},
        "alibi_per_sequence": {"alibi_slopes": normal(2, 2).abs()},
        "dropout": {"dropout_p": 0.3},
        "max_logit": {"return_max_logit": True},
    }[name]
    refused_by = refused_by if device == "cuda" else ["flash_torch"]
    right_or_refused(backend, {**arguments, "attn_mask_type": "causal"}, ran, refused_by)


@targets(None, "cudnn_frontend", "sdpa_torch", "triton", "unfused")
@pytest.mark.parametrize("shape", ["11ss", "b1ss", "1hss", "bhss", "b11s", "1hs1", "1111"])
def test_a_broadcast_bias_gets_a_gradient_of_its_own_shape(backend, device, shape, ran):
    arguments = qkv(sq=37, skv=43, dtype=half(device), device=device)
    sizes = [1 if axis == "1" else size for axis, size in zip(shape, (2, 4, 37, 43), strict=True)]
    arguments["bias"] = torch.randn(sizes, device=device).to(half(device))
    right_or_refused(backend, arguments, ran, [] if shape.endswith("ss") else ["cudnn_frontend"])


@targets(None, "sdpa_torch", "triton", "hopper", "unfused")
@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (1, 1, 1, 43), (2, 2, 1, 43), (2, 1, 37, 1)])
@pytest.mark.parametrize("expand", [False, True])
def test_a_broadcast_mask(backend, device, shape, expand, ran):
    arguments = qkv(sq=37, skv=43, h=2, hkv=1, dtype=half(device), device=device)
    mask = (torch.arange(torch.Size(shape).numel(), device=device) % 3 == 1).view(shape)
    arguments["attention_mask"] = mask.expand(2, 2, 37, 43) if expand else mask
    is_padding = mask.shape[1:] == arguments["attention_mask"].shape[1:] == (1, 1, 43)
    right_or_refused(backend, arguments, ran, ["hopper"] * is_padding)


@targets(None, "triton", "unfused")
def test_nan_behind_a_padding_mask_does_not_matter(backend, device, ran):
    arguments = qkv(sq=150, h=1, dtype=half(device), device=device)
    padding = torch.rand(2, 150, device=device) > 0.8
    padding[0, :70], padding[1, 70:] = True, False
    for tensor in arguments.values():
        tensor[padding] = torch.nan
    arguments |= {"attention_mask": (padding, padding), "attn_mask_type": "padding_causal"}
    right_or_refused(backend, arguments, ran)


@targets(None, "triton", "unfused")
def test_a_page_shared_by_two_sequences_gets_both_gradients(backend, device, ran):
    arguments = qkv(b=3, skv=4, dtype=half(device), device=device)
    arguments["page_table"] = int32([[0, 1], [0, 2], [2, -1]], device)
    right_or_refused(backend, {**arguments, "seqlens_kv": int32([8, 6, 4], device)}, ran)


@targets(*RAGGED)
@pytest.mark.parametrize("dv", [128, 192])
def test_packed_sinks(backend, device, dv, ran):
    lengths = [3, 300, 300] if device == "cuda" else [3, 70, 70]
    arguments = packed(lengths, h=2, d=192, dv=dv, dtype=half(device), device=device)
    arguments |= {"attn_mask_type": "causal", "sinks": 8 + torch.randn(2, device=device) / 4}
    right_or_refused(backend, arguments, ran, ["flash_torch"] if device == "cpu" else [])


@targets(*EVERY)
def test_extreme_sinks(backend, device, ran):
    arguments = qkv(sq=24, dtype=half(device), device=device)
    arguments["sinks"] = torch.tensor([-torch.inf, -200, 0, 200], device=device)
    right_or_refused(backend, arguments, ran, (), "random", None, ("sinks",))


@on_gpus(*EVERY)
def test_sink_gradient_does_not_come_from_the_rounded_output(backend, device, ran):
    arguments = qkv(b=1, sq=40, h=2, dtype=torch.bfloat16, device=device)
    arguments["sinks"], grad = torch.randn(2, device=device), grad_for(arguments)
    dsinks = evaluate(attend_with(backend), arguments, grad)["dsinks"]
    exact = Reference(arguments, grad).exact["dsinks"]
    torch.testing.assert_close(dsinks, exact.float(), atol=2e-5, rtol=2e-5)
    assert ran == both_passes(backend)


@on_gpus(*RAGGED)
def test_trained_sinks_of_many_heads(backend, device, ran):
    arguments = qkv(b=3, sq=150, h=16, hkv=2, dtype=torch.bfloat16, device=device)
    lengths = int32([150, 0, 37], device)
    arguments |= {"seqlens_q": lengths, "seqlens_kv": lengths, "attn_mask_type": "causal"}
    right_or_refused(backend, {**arguments, "sinks": 3 * torch.randn(16, device=device)}, ran)


@targets("triton", "unfused")
def test_a_mask_hides_an_infinite_bias(backend, device, ran):
    arguments = qkv(sq=40, h=1, dtype=half(device), device=device)
    hidden = torch.rand(1, 1, 40, 40, device=device) > 0.5
    arguments |= {"attention_mask": hidden, "bias": torch.where(hidden, torch.inf, 0.0)}
    right_or_refused(backend, arguments, ran)


@targets("flash4", "flash2", "triton", "unfused")
def test_each_softcap_is_its_own(backend, device, ran):
    arguments = qkv(sq=40, h=2, dtype=half(device), device=device)
    for softcap in (0.5, 50.0):
        right_or_refused(backend, {**arguments, "softcap": softcap, "softmax_scale": 0.5}, ran)


@targets("triton")
def test_a_large_softcap_keeps_fp32_accuracy(backend, device, ran):
    right_or_refused(backend, {**qkv(sq=40, h=2, device=device), "softcap": 1e4}, ran)


@on_gpus(None, "flash2", "cudnn_frontend", "triton")
def test_causal_alibi_has_the_true_lse_far_into_a_sequence(backend, device):
    arguments = qkv(b=1, sq=8192, h=1, dtype=torch.bfloat16, device=device)
    arguments |= {"attn_mask_type": "causal", "alibi_slopes": torch.full((1,), 2.0, device=device)}
    exact = Reference({**arguments, "return_lse": True}).exact["lse"]
    lse = attention(**arguments, return_lse=True, backend=backend)[1]
    torch.testing.assert_close(lse, exact.float(), atol=1e-4, rtol=0)
    assert backend in (None, last_decision().backend)


@on_gpus("triton")
def test_fp32_follows_torchs_matmul_precision(backend, device):
    arguments = qkv(sq=128, device=device)
    exact, errors = Reference(arguments).exact["out"], []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors.append((attention(**arguments, backend=backend) - exact).abs().max())
    assert errors[1] < 2e-6 < errors[0] < 2e-4
