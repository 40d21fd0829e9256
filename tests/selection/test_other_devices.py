"""What runs on other GPUs, builds and library versions than those at hand."""

from dataclasses import replace

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention.bias import causal_lower_right

from attn_dispatch import (
    AttentionParams,
    Platform,
    attention,
    get_attention_backend,
    intercept_sdpa,
    last_decision,
    use_backend,
)
from attn_dispatch import scaled_dot_product_attention as sdpa
from attn_dispatch.backends import registry
from attn_dispatch.core.torch_compat import kernels
from tests.support.drop_ins import assert_as_pytorch, leaves
from tests.support.helpers import assert_right, on_gpus, qkv

LARGE = {"batch_size": 4, "max_seqlen_q": 4096, "attn_mask_type": "causal"}
ROCM = Platform(device="rocm", libraries=(("torch", "2.11.0"), ("triton", "3.6.0")))


def having(gpu, **versions):
    """A named GPU with other versions of some libraries, and without those given as None."""
    platform = Platform.named(gpu)
    libraries = dict(platform.libraries) | {x.replace("_", "-"): y for x, y in versions.items()}
    return replace(platform, libraries=tuple((x, y) for x, y in libraries.items() if y))


def on_windows(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    absent = tuple(kernels.absent_kernels(kernels.kernel_swaps()).items())
    bare = having(gpu, triton=None, flash_attn=None, flash_attn_4=None, nvidia_cudnn_frontend=None)
    return replace(bare, absent_kernels=absent)


def decision_on(platform, **fields):
    return get_attention_backend(AttentionParams(**LARGE | fields), platform)


EVERYDAY = pytest.mark.parametrize(
    "fields",
    [
        {},
        {"qkv_dtype": torch.float32},
        {"num_gqa_groups": 4, "attention_dropout": 0.1},
        {"mask_tensor": "padding"},
        {"core_attention_bias_type": "post_scale_bias", "core_attention_bias_requires_grad": True},
        {"window_size": (127, 0)},
        {"qkv_format": "thd"},
        {"max_seqlen_q": 1, "max_seqlen_kv": 900, "has_seqlens": True, "is_training": False},
    ],
    ids=lambda fields: "+".join(fields),
)


@EVERYDAY
@pytest.mark.parametrize("gpu", ["t4", "v100", "rocm", "windows"])
def test_a_gpu_without_faster_kernels_gets_the_memory_efficient_one(gpu, fields, monkeypatch):
    if gpu == "windows":
        platform = on_windows("rtx4090", monkeypatch)
    else:
        platform = ROCM if gpu == "rocm" else Platform.named(gpu)
    decision = decision_on(platform, **{"qkv_dtype": torch.float16} | fields)
    assert decision.backend == "sdpa_torch"
    assert decision.backward_backend in ("sdpa_torch", None)


@EVERYDAY
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "rtx5090"])
def test_other_gpus_get_something_faster_but_on_windows_nothing_slower(gpu, fields, monkeypatch):
    assert decision_on(Platform.named(gpu), **fields).backend not in ("sdpa_torch", "unfused")
    decision = decision_on(on_windows(gpu, monkeypatch), **fields)
    assert decision.backend in ("sdpa_torch", "cudnn_torch")
    assert "no flash kernel" in str(decision.rejected["flash_torch"][0])


@pytest.mark.parametrize(
    ("dims", "cudnn", "expected"),
    [
        ((192, 128), "9.19.0", {"flash4", "cudnn_frontend", "cudnn_torch"}),
        ((256, 256), "9.19.0", {"flash4"}),
        ((256, 256), "9.24.0", {"flash4", "cudnn_frontend", "cudnn_torch"}),
        ((192, 192), "9.19.0", set()),
        ((160, 160), "9.24.0", set()),
    ],
)
def test_blackwell_gets_the_vendors_wide_heads(dims, cudnn, expected):
    decision = decision_on(having("b200", cudnn=cudnn), head_dim_qk=dims[0], head_dim_v=dims[1])
    assert set(decision.available) & {"flash4", *registry.FAMILIES["cudnn"]} == expected
    assert decision.backend == ("flash4" if expected else "triton")


@pytest.mark.parametrize(
    ("gpu", "cudnn", "fields", "is_served"),
    [
        ("h100", "9.15.0", {}, False),
        ("h100", "9.12.0", {"attention_dropout": 0.5}, False),
        ("h100", "9.15.1", {}, True),
        ("h100", "9.19.0", {"attention_dropout": 0.1}, True),
        ("h100", "9.24.0", {"attention_dropout": 0.1}, False),
        ("b200", "9.19.0", {"attention_dropout": 0.1}, False),
        ("b200", "9.24.0", {"attention_dropout": 0.125}, True),
        ("h100", "9.19.0", {"head_dim_qk": 160}, True),
        ("h100", "9.24.0", {"head_dim_qk": 160}, False),
        ("h100", "9.24.0", {"head_dim_qk": 192}, False),
        ("h100", "9.24.0", {"head_dim_qk": 160, "is_training": False}, True),
        ("h100", "9.24.0", {"head_dim_qk": 192, "head_dim_v": 128}, True),
        ("h100", "9.24.0", {"head_dim_qk": 256}, True),
    ],
)
def test_cudnn_keeps_to_pytorchs_own_guards(gpu, cudnn, fields, is_served):
    available = decision_on(having(gpu, cudnn=cudnn), **fields).available
    assert [name in available for name in registry.FAMILIES["cudnn"]] == [is_served] * 2


def test_a_newer_cudnn_frontend_is_turned_down_with_the_reason():
    decision = decision_on(having("h100", nvidia_cudnn_frontend="1.35.1"))
    assert "Python engines" in str(decision.rejected["cudnn_frontend"][0])
    assert "cudnn_frontend" in decision_on(having("h100", nvidia_cudnn_frontend="1.29.1")).available


@pytest.fixture
def swap_flash():
    """Activate another implementation, which like FlashAttention-3 has no dropout."""
    library = torch.library.Library("aten", "IMPL")

    class Handle:
        remove = library._destroy

    def refuse(*_args, **_options):
        raise RuntimeError("dropout_p must be 0")

    def register():
        library.impl("_flash_attention_forward", refuse, "CUDA")
        return Handle()

    torch_attention.register_flash_attention_impl("other", register_fn=register)
    yield lambda: torch_attention.activate_flash_attention_impl("other")
    torch_attention.restore_flash_attention_impl()


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
def test_swapped_kernels_are_noticed(swap_flash):
    swap_flash()
    assert "('other')" in kernels.absent_kernels(kernels.kernel_swaps())["flash"]
    assert "enable_cudnn_sdp_python" in kernels.absent_kernels((None, True))["cudnn"]


@on_gpus(None)
@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
def test_routing_leaves_flash_torch_once_its_kernels_are_swapped(
    backend, device, swap_flash, monkeypatch
):
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "triton")
    arguments = qkv(sq=64, dtype=torch.bfloat16, device=device) | {"dropout_p": 0.1}
    assert_right(backend, arguments)
    assert last_decision().backend == "flash_torch"
    swap_flash()
    assert_right(backend, arguments)
    assert "has replaced its kernels" in str(last_decision().rejected["flash_torch"][0])


@pytest.mark.parametrize(
    ("capability", "hip", "expected"),
    [((7, 5), None, False), ((9, 4), "7.0", False), ((8, 0), None, True)],
)
def test_small_passes_launch_triton_only_where_it_runs(capability, hip, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert registry.has_triton.__wrapped__(torch.device("cuda", 0)) == expected


@on_gpus("sdpa_torch")
def test_sdpa_torch_needs_no_triton(backend, device, monkeypatch):
    monkeypatch.setattr(registry, "has_triton", lambda _device: False)
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", None)
    arguments = qkv(sq=70, h=16, dtype=torch.float16, device=device)
    lengths, sinks = torch.tensor([70, 31], device=device), torch.randn(16, device=device)
    assert_right(backend, arguments | {"seqlens_q": lengths, "seqlens_kv": lengths, "sinks": sinks})


@pytest.mark.usefixtures("_no_fused_backend")
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("mask", ["none", "boolean", "float"])
@pytest.mark.parametrize("leading", [(2, 4), (4,)])
def test_the_drop_in_uses_pytorchs_sdpa_where_nothing_is_fused(is_causal, mask, leading, ran):
    q, k, v = leaves((*leading, 6, 8), *[(*leading[:-1], 2, 9, 8)] * 2)
    mask = {"none": None, "boolean": torch.rand(6, 9) > 0.3, "float": torch.randn(6, 9)}[mask]
    options = {"is_causal": is_causal, "enable_gqa": True}
    out = sdpa(q, k, v, mask, **options)
    assert not ran
    assert last_decision().summary().startswith("sdpa on mps: no fused backend runs")
    with use_backend("unfused"):
        torch.testing.assert_close(out, sdpa(q, k, v, mask, **options))
    assert ran == [("unfused", "forward")]


@pytest.mark.usefixtures("_no_fused_backend")
def test_pytorchs_sdpa_is_reached_when_intercepted_and_compiled(graphs, ran, monkeypatch):
    tensors = leaves((2, 2, 3, 8), (2, 2, 7, 8), (2, 2, 7, 8))
    assert_as_pytorch(*tensors, ours=torch.compile(sdpa, fullgraph=True, backend="aot_eager"))
    pytorchs = intercept_sdpa()(torch.nn.functional.scaled_dot_product_attention)
    assert_as_pytorch(*tensors, ours=pytorchs)
    out = sdpa(*tensors, causal_lower_right(3, 7))
    assert not ran
    expected = attention(*tensors, qkv_format="bhsd", attn_mask_type="causal_bottom_right")
    torch.testing.assert_close(out, expected)
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "unfused")
    sdpa(*tensors)
    assert last_decision().backend == "unfused"


@pytest.mark.usefixtures("_no_fused_backend")
def test_pytorchs_sdpa_is_reached_once_ours_has_taken_its_name(monkeypatch):
    tensors = (*leaves((1, 2, 3, 8), (1, 2, 7, 8), (2, 2, 7, 8)), torch.rand(2, 1, 3, 7) > 0.2)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    out = sdpa(*tensors)
    assert last_decision().backend == "sdpa"
    with use_backend("unfused"):
        torch.testing.assert_close(out, sdpa(*tensors))
