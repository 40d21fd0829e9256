"""Calls that are very large, or whose sizes keep changing. All need a GPU."""

import random
import sys

import pytest
import torch

from attn_dispatch import (
    NoBackendError,
    attention,
    last_decision,
)
from attn_dispatch.backends import registry
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import (
    EVERY,
    RAGGED,
    VENDORS,
    assert_acceptable,
    assert_right,
    attend_with,
    both_passes,
    grad_for,
    int32,
    on_gpu,
    on_gpus,
    packed,
    qkv,
)


@on_gpus(*EVERY)
@pytest.mark.parametrize("many", ["batch", "heads", "packed"])
def test_grid_limits(backend, device, many, ran):
    count = 70000
    dense = qkv(b=count, h=1, d=16, dtype=torch.bfloat16, device=device)
    dense["grad"] = grad_for(dense)
    view, back, extra = {
        "batch": (lambda x: x, lambda x: x, {}),
        "heads": (lambda x: x.transpose(0, 2), lambda x: x.transpose(0, 2), {}),
        "packed": (
            lambda x: x.flatten(0, 1),
            lambda x: x.unflatten(0, (count, 8)),
            {"qkv_format": "thd", "cu_seqlens_q": int32(range(0, 8 * count + 1, 8), device)},
        ),
    }[many]
    arguments = {name: view(dense[name]) for name in "qkv"} | extra
    if backend in VENDORS:
        with pytest.raises(NoBackendError, match="up to 65535"):
            attention(**arguments, backend=backend)
        return
    results = evaluate(attend_with(backend), arguments, view(dense["grad"]))
    assert ran == both_passes(backend or "triton")

    sample = [0, 1, 65535, 65536, count - 1]
    reference = Reference({name: dense[name][sample] for name in "qkv"}, dense["grad"][sample])
    found = reference.compare({name: back(x)[sample] for name, x in results.items()})
    assert_acceptable(found)


@on_gpus(*EVERY)
def test_offsets_beyond_32_bits(backend, device, ran):
    arguments = qkv(b=1, sq=4224, h=2, dtype=torch.bfloat16, device=device)
    wide = torch.empty(1, 4224, 2**13, 64, dtype=torch.bfloat16, device=device)
    views = {
        name: view.copy_(arguments[name])
        for name, view in zip("qkv", wide.split(2, 2), strict=False)
    }
    assert_right(backend, {**views, "attn_mask_type": "causal"})
    assert ran == both_passes(backend)


@on_gpus(None, "triton")
def test_every_feature_beyond_the_grid_limit(backend, device, ran):
    count, sample = 70000, [0, 65535, 65536, 69999]
    arguments = qkv(b=count, h=1, d=16, dtype=torch.bfloat16, device=device)
    arguments["attention_mask"] = torch.rand(count, 1, 8, 8, device=device) > 0.7
    arguments["bias"] = torch.randn(count, 1, 8, 8, device=device)
    arguments["alibi_slopes"] = torch.rand(count, 1, device=device)
    grad = grad_for(arguments)
    results = evaluate(attend_with(backend), arguments, grad)
    reference = Reference({name: x[sample] for name, x in arguments.items()}, grad[sample])
    assert_acceptable(reference.compare({name: x[sample] for name, x in results.items()}))
    assert ran == both_passes("triton")


@on_gpus(None, "triton", "hopper", "unfused")
def test_a_mask_of_more_than_2_to_the_32_elements(backend, device, ran):
    arguments = qkv(b=1, sq=66000, h=1, dtype=torch.bfloat16, device=device)
    grad, at = grad_for(arguments), torch.arange(66000, device=device)
    causal = evaluate(attend_with("triton"), {**arguments, "attn_mask_type": "causal"}, grad)
    arguments |= {"attention_mask": at[:, None] < at, "attn_mask_type": "arbitrary"}
    ran.clear()
    for name, result in evaluate(attend_with(backend), arguments, grad).items():
        for part in (slice(0, 512), slice(-512, None)):  # the last rows are far smaller
            expected = causal[name][:, part]
            assert (result[:, part] - expected).abs().max() <= expected.abs().max() / 32
    assert ran == both_passes(backend or "hopper")


def peak_bytes(backend, arguments):
    """Of both passes, beyond the inputs."""
    grad = grad_for(arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = evaluate(attend_with(backend), arguments, grad)
    assert all(result.isfinite().all() for result in results.values())
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("backend", "device", "kind"),
    [
        on_gpu(backend, kind, label=f"-{kind}")
        for backend, kinds in {
            None: ("key_mask", "key_bias", "dropout", "fp32", "d512"),
            "triton": ("key_mask", "dense_mask", "key_bias", "dropout", "fp32", "d512"),
            "hopper": ("dense_mask",),  # Routing would change the backend between the two lengths.
        }.items()
        for kind in kinds
    ],
)
def test_memory_is_linear_in_the_length(backend, device, kind, ran):
    def peak(s):
        dtype, d = (
            torch.float32 if kind == "fp32" else torch.bfloat16,
            512 if kind == "d512" else 64,
        )
        # With fewer KV heads the short call would share out its queries, in fixed scratch.
        arguments = qkv(b=1, sq=s, h=16, hkv=8, d=d, dtype=dtype, device=device)
        at = torch.arange(s, device=device)
        if kind == "dense_mask":
            arguments["attention_mask"] = (at[:, None] // 300 != at // 300)[None, None]
        else:
            arguments["attention_mask"] = at[None] < s // 5
        if kind == "key_bias":
            arguments["bias"] = torch.randn(1, 1, 1, s, device=device)
        return peak_bytes(backend, {**arguments, "dropout_p": 0.1 * (kind == "dropout")})

    assert 8 < peak(16384) / peak(1638) < 11
    assert set(ran) == set(both_passes(backend or "triton"))


def builds():
    """How many kernels and plans this process has made."""
    count = 0
    if "triton" in sys.modules:
        from attn_dispatch.backends.hopper.kernels import forward as hopper
        from attn_dispatch.backends.triton.kernels import forward as portable

        for kernel in (portable.forward_kernel, hopper.forward_kernel):
            count += sum(len(caches[0]) for caches in kernel.device_caches.values())
    if registry.import_error("cudnn_frontend") is None:
        from attn_dispatch.backends.cudnn import graphs

        count += graphs.build.cache_info().misses
    return count


@on_gpus(None, "triton", "flash_torch", "flash2", "flash4")
def test_decoding_through_2000_lengths_builds_little(backend, device):
    arguments = qkv(sq=1, skv=2000, hkv=2, dtype=torch.bfloat16, device=device)
    before = builds()
    for length in range(1, 2001):
        step = arguments | {name: arguments[name][:, :length] for name in "kv"}
        out = attention(**step, attn_mask_type="causal_bottom_right", backend=backend)
        if length % 333 == 1:
            assert_acceptable(Reference(step).compare({"out": out}))
    assert backend in (None, last_decision().backend)
    assert builds() - before <= 2


@on_gpus(*(name for name in RAGGED if name != "unfused"))
def test_500_packings_build_little(backend, device):
    rng, before = random.Random(0), builds()
    for number in range(500):
        lengths = [rng.randint(0, 500) for _ in range(rng.randint(2, 12))]
        arguments = packed(lengths, dtype=torch.bfloat16, device=device)
        arguments["attn_mask_type"] = "causal"
        out = attention(**arguments, backend=backend)
        if number % 100 == 0:
            assert_acceptable(Reference(arguments).compare({"out": out}))
    assert backend in (None, last_decision().backend)
    assert builds() - before <= 8
