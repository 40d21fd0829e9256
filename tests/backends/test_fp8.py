"""FP8: the quantising helper, the error to expect, and that it is only used when asked for."""

import pytest
import torch

from attn_dispatch import (
    AttentionParams,
    NoBackendError,
    Platform,
    attention,
    get_attention_backend,
    quantize_fp8,
)
from attn_dispatch.backends import registry
from attn_dispatch.core.fp8 import E4M3
from attn_dispatch.core.layout import from_rows, to_rows
from attn_dispatch.testing.accuracy import Reference
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import assert_acceptable, assert_right, half, on_gpus, qkv, targets


def quantized(arguments, names, groups=None):
    arguments = dict(arguments)
    for name in names:
        arguments[name], arguments[f"{name}_descale"] = quantize_fp8(arguments[name], groups)
    return arguments


@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "bhsd", "thd"])
def test_each_group_of_heads_uses_the_whole_range(qkv_format):
    rows = torch.randn(1, 9, 6, 8) * torch.tensor([1e-6, 1e-6, 1, 1, 1e6, 1e6])[:, None]
    rounded, descale = quantize_fp8(from_rows(rows, qkv_format), 3, qkv_format=qkv_format)
    assert (rounded.dtype, descale.dtype, descale.shape) == (E4M3, torch.float32, (3,))
    groups = to_rows(rounded.float(), qkv_format).unflatten(2, (3, 2))
    assert groups.abs().amax((0, 1, 3, 4)).tolist() == [448] * 3
    error = (groups - rows.unflatten(2, (3, 2)) / descale[:, None, None]).abs()
    assert (error <= groups.abs() / 16 + 2**-10).all()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.0, 0.0], [0, 0]),
        ([], []),
        ([7.0, torch.nan, -torch.inf], [7, torch.nan, -7]),
        ([2.0**-140, 0.0], [0, 0]),
    ],
)
def test_quantising_odd_values(values, expected):
    rounded, descale = quantize_fp8(torch.tensor(values))
    assert descale.shape == ()
    assert descale > 0
    torch.testing.assert_close(
        rounded.float() * descale, torch.tensor(expected).float(), equal_nan=True
    )


@pytest.mark.parametrize(
    ("tensor", "groups", "error", "words"),
    [
        (torch.ones(1, 2, 4, 8), 3, ValueError, "multiple of num_gqa_groups=3"),
        (torch.ones(2, 4, 8), 2, ValueError, "expected format bshd"),
        (torch.ones(3, dtype=torch.int32), None, TypeError, "expected floats"),
        (torch.ones(3).to(E4M3), None, TypeError, "16 bits or more"),
        (torch.ones(3, requires_grad=True), None, ValueError, "requires a gradient"),
    ],
)
def test_bad_input_to_the_helper(tensor, groups, error, words):
    with pytest.raises(error, match=words):
        quantize_fp8(tensor, groups)


@targets("cudnn_frontend", "hopper", "triton", "unfused")
@pytest.mark.parametrize("names", ["kv", "qkv"])
def test_the_error_that_the_docs_give(backend, device, names, ran):
    arguments = qkv(b=1, sq=96, hkv=2, d=128, dtype=half(device), device=device)
    exact = Reference(arguments).exact["out"]
    if (backend, names) == ("cudnn_frontend", "kv"):
        with pytest.raises(NoBackendError, match="only with FP8 queries"):
            attention(**quantized(arguments, names), backend=backend)
        return
    out = attention(**quantized(arguments, names), backend=backend)
    documented = 0.06 if backend == "cudnn_frontend" else {"kv": 0.04, "qkv": 0.05}[names]
    assert documented - 0.01 < (out - exact).norm() / exact.norm() < documented + 0.005
    assert ran == [(backend, "forward")]


@targets("hopper", "triton", "unfused")
@pytest.mark.parametrize("tokens", [1, 140])
@pytest.mark.parametrize("descale", [[0.0, 0.01], [-0.01, 0.02]])
def test_a_descale_of_any_sign(backend, device, tokens, descale):
    arguments = quantized(qkv(1, tokens, 70, hkv=2, d=32, dtype=half(device), device=device), "kv")
    arguments |= dict.fromkeys(("k_descale", "v_descale"), torch.tensor(descale, device=device))
    assert_right(backend, {**arguments, "alibi_slopes": torch.rand(4, device=device)}, None)


@on_gpus("hopper", "triton")
@pytest.mark.parametrize("tokens", [1, 140])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bf16_queries_beyond_the_range_of_fp16(backend, device, tokens, size):
    arguments = quantized(qkv(1, tokens, 70, dtype=torch.bfloat16, device=device), "kv")
    arguments["q"] *= size
    arguments["k_descale"] /= size
    assert_right(backend, arguments, None)


@on_gpus("cudnn_frontend")
def test_cudnn_without_triton(backend, device, monkeypatch):
    arguments = quantized(qkv(sq=200, hkv=2, dtype=torch.bfloat16, device=device), "qk")
    arguments = quantized(arguments, "v", groups=2)
    monkeypatch.setattr(registry, "has_triton", lambda _device: False)
    results = {"out": attention(**arguments, backend=backend)}
    assert_acceptable(Reference(arguments).compare(results, rounds_to_fp8=True))


@targets(None)
@pytest.mark.parametrize("trained", ["q", "k"])
def test_gradients_are_refused_with_the_reason(backend, device, trained):
    arguments = quantized(qkv(dtype=half(device), device=device), "kv")
    arguments[trained].requires_grad_()
    with pytest.raises(NoBackendError, match="FP8 tensors get no gradients"):
        attention(**arguments)


@targets(None)
def test_no_tensor_becomes_fp8_or_stops_being_so_unasked(backend, device):
    arguments = qkv(device=device)
    with torch.autocast(device, half(device)):
        plain, cached = call_of(**arguments), call_of(**quantized(arguments, "kv"))
    assert [x.dtype for x in (plain.k, cached.q, cached.k)] == [half(device), half(device), E4M3]


@pytest.mark.parametrize(
    ("gpu", "changes", "expected"),
    [
        ("h100", {}, "hopper"),
        ("h100", {"max_seqlen_q": 256}, "triton"),
        ("b200", {"max_seqlen_q": 512}, "triton"),
        ("h100", {"descale_per_head": True}, "hopper"),
        ("h100", {"qkv_dtype": torch.bfloat16}, "triton"),
        ("rtx4090", {}, "triton"),
        ("a100", {}, "unfused"),
    ],
)
def test_routing(gpu, changes, expected):
    fields = {"qkv_dtype": E4M3, "kv_dtype": E4M3, "max_seqlen_q": 8192, "head_dim_qk": 128}
    params = AttentionParams(**fields | changes, attn_mask_type="causal", is_training=False)
    assert get_attention_backend(params, Platform.named(gpu)).backend == expected
