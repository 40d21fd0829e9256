"""Options and scores at the edge of what fp32 holds, and lengths beyond their tensors."""

import sys

import pytest
import torch

from attn_dispatch import attention
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import (
    EVERY,
    RAGGED,
    assert_acceptable,
    assert_right,
    attend_with,
    both_passes,
    grad_for,
    half,
    int32,
    on_gpu,
    packed,
    qkv,
    targets,
)


@targets(*EVERY)
@pytest.mark.parametrize("softcap", [torch.finfo(torch.float32).max, sys.float_info.max])
def test_a_huge_softcap_is_no_cap(backend, device, softcap, ran):
    arguments = qkv(b=1, sq=24, h=2, dtype=half(device), device=device)
    grad = grad_for(arguments)
    results = evaluate(attend_with(backend), arguments | {"softcap": softcap}, grad)
    assert_acceptable(Reference(arguments, grad).compare(results))
    assert ran == both_passes(backend)


@targets("triton", "hopper", "unfused")
@pytest.mark.parametrize(
    "option",
    [{"softcap": 1e19}, {"softcap": 1e-300}, {"softmax_scale": 1e-300}, {"softmax_scale": -1e-42}],
    ids=str,
)
def test_factors_that_fp32_barely_holds(backend, device, option):
    arguments = qkv(b=1, sq=24, h=2, dtype=half(device), device=device) | option
    arguments |= {"attn_mask_type": "causal", "alibi_slopes": torch.rand(2, device=device)}
    grad = grad_for(arguments)
    exact, results = (
        Reference(arguments, grad).exact,
        evaluate(attend_with(backend), arguments, grad),
    )
    for name, right in exact.items():  # textbook attention gives NaN here, and so no bound
        torch.testing.assert_close(results[name].double(), right, atol=0.03, rtol=0.02)


@targets(*RAGGED)
def test_huge_bounds_on_the_lengths(backend, device):
    arguments = packed([20, 9], h=2, dtype=half(device), device=device)
    arguments |= {"max_seqlen_q": sys.maxsize, "window_size": (sys.maxsize, sys.maxsize)}
    assert_right(backend, arguments)


def equal_low_scores(queries, keys, device):
    """Every score is exactly -2e6, so the right output is a plain mean of the visible values."""
    arguments = qkv(b=1, sq=queries, skv=keys, h=1, d=16, device=device)
    arguments["q"].zero_()[..., 0], arguments["k"][..., 0] = 2000, -1000
    return arguments | {"softmax_scale": 1.0, "attn_mask_type": "causal_bottom_right"}


@targets(None, "triton", "unfused")
@pytest.mark.parametrize(("queries", "keys"), [(5, 40), (1, 1300), (5, 1300), (300, 700)])
def test_pieces_merge_exactly_at_very_low_scores(backend, device, queries, keys):
    assert_right(backend, equal_low_scores(queries, keys, device), None)


@pytest.mark.parametrize("size", [1, 32])
def test_a_cpus_gradients_at_very_low_scores(size):
    arguments = equal_low_scores(5, 40, "cpu") | {"bias": torch.zeros(5, 40)}
    arguments["q"] *= size
    assert_right("flash_torch", arguments, "random", None, ("bias",))


@pytest.mark.parametrize(
    ("backend", "device", "pages"),
    [
        on_gpu(backend, pages, label=f"-{pages}")
        for backend in RAGGED
        for pages in ((0, 1, 4) if backend in RAGGED else (0,))
    ],
)
def test_lengths_beyond_the_keys_stay_in_bounds(backend, device, pages):
    arguments = qkv(b=3, sq=20, skv=64, h=2, dtype=torch.bfloat16, device=device)
    if pages:
        arguments |= {name: arguments[name].view(3 * pages, -1, 2, 64) for name in "kv"}
        arguments["page_table"] = int32(list(range(3 * pages)), device).view(3, -1)
    out = attention(**arguments, seqlens_kv=int32([2**30, -5, 40], device), backend=backend)
    clamped = arguments | {"seqlens_kv": int32([64, 0, 40], device)}
    assert_acceptable(Reference(clamped).compare({"out": out}))
