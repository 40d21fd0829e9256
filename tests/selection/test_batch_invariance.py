"""Routing under batch invariance: one forward backend for a layer, and the usual backward one."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from attn_dispatch import AttentionParams, NoBackendError, Platform, get_attention_backend
from attn_dispatch.backends import registry
from attn_dispatch.selection import matrix, selector, slow_start
from attn_dispatch.selection.profile import Measurement, condition_for
from attn_dispatch.selection.profile_store import store
from attn_dispatch.selection.traits import traits_of

H100 = Platform.named("h100")
LLAMA = AttentionParams(
    batch_size=4,
    num_heads=32,
    num_gqa_groups=8,
    max_seqlen_q=4096,
    head_dim_qk=128,
    attn_mask_type="causal_bottom_right",
    batch_invariant=True,
)
STEP = {"max_seqlen_q": 1, "is_paged": True, "is_training": False}
CALLS = [
    {"max_seqlen_q": length, "max_seqlen_kv": length, "is_training": trains, **more}
    for length, trains, more in product(
        (4, 300, 4096, 32768),
        (False, True),
        ({}, {"qkv_format": "thd"}, {"varying_seqlens": True}, {"deterministic": True}),
    )
]


def routed(platform=H100, **changes):
    decision = get_attention_backend(replace(LLAMA, **changes), platform)
    return decision.backend, decision.backward_backend


@pytest.fixture
def routes(tmp_path, monkeypatch):
    def use(text):
        (tmp_path / "routes.toml").write_text(f"routes = [{text}]")
        monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(tmp_path / "routes.toml"))

    return use


@pytest.fixture
def _a_second_backend(monkeypatch):
    """`flash4` stands for a plug-in that declares the feature too, and reads no pages."""
    real = matrix.capabilities
    cuda = real("flash4").devices["cuda"]
    features = *(x for x in cuda.features if x != "paged"), "batch_invariant"
    devices = {"cuda": cuda.model_copy(update={"features": features})}
    changed = real("flash4").model_copy(update={"devices": devices})
    monkeypatch.setattr(matrix, "capabilities", lambda x: changed if x == "flash4" else real(x))
    selector._answer.cache_clear()
    yield
    selector._answer.cache_clear()


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
def test_our_kernels_run_forward_and_the_usual_backend_backward(gpu, is_warm, monkeypatch):
    monkeypatch.setattr(slow_start, "_is_warm", is_warm)
    platform, backward_backends = Platform.named(gpu), set()
    for call in [*CALLS, STEP]:
        _, usual = routed(platform, **call, batch_invariant=False)
        assert routed(platform, **call) == ("hopper" if gpu == "h100" else "triton", usual)
        backward_backends.add(usual)
    assert backward_backends > {None, "triton"}


def test_triton_stands_in_for_hopper_as_their_bits_are_the_same():
    assert routed(mask_tensor="padding")[0] == "triton"


def test_a_latent_prefill_without_gradients_may_be_deterministic_too():
    latent = {"num_gqa_groups": 1, "head_dim_qk": 576, "head_dim_v": 512}
    assert routed(**latent, deterministic=True, is_training=False) == ("hopper", None)


def test_a_forced_list_serves_each_pass_by_its_first_that_can(monkeypatch):
    for forced, backward in (("flash4,triton", "flash4"), ("triton,flash4", "triton")):
        monkeypatch.setenv("ATTN_DISPATCH_BACKEND", forced)
        assert routed() == ("triton", backward)
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "flash4")
    with pytest.raises(NoBackendError, match="could run on triton, hopper: change ATTN_DISPATCH_B"):
        routed()


def test_the_variable_decides_unless_the_argument_does(monkeypatch):
    assert routed(**STEP, batch_invariant=None)[0] == "triton"
    monkeypatch.setenv("ATTN_DISPATCH_BATCH_INVARIANT", "On")
    assert routed(**STEP, batch_invariant=None)[0] == "hopper"
    assert routed(**STEP, batch_invariant=False)[0] == "triton"
    monkeypatch.setenv("ATTN_DISPATCH_BATCH_INVARIANT", "mostly")
    with pytest.raises(ValueError, match="ATTN_DISPATCH_BATCH_INVARIANT is 'mostly'"):
        routed()


def test_it_does_not_imply_determinism():
    traits = traits_of(replace(LLAMA, is_training=False))
    assert not traits.deterministic
    assert not traits.is_training


@pytest.mark.parametrize("gpu", ["t4", "h100"])
def test_without_triton_the_error_names_the_switch(gpu):
    changes = {"qkv_dtype": torch.float64, "kv_dtype": torch.float64} if gpu == "h100" else {}
    with pytest.raises(NoBackendError, match="ATTN_DISPATCH_BATCH_INVARIANT is on") as caught:
        routed(Platform.named(gpu), **changes)
    assert [x.field for x in caught.value.decision.rejected["unfused"]] == ["batch_invariant"]


@pytest.mark.parametrize("mode", ["p2p", "all_gather", "a2a"])
def test_context_parallelism_refuses_it(mode, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_BATCH_INVARIANT", "1")
    with pytest.raises(NoBackendError, match="so it is not batch invariant"):
        routed(cp_size=2, cp_comm_type=mode, batch_invariant=None)
    assert routed(cp_size=2, cp_comm_type=mode, batch_invariant=False)[0]


@pytest.mark.usefixtures("_a_second_backend")
@pytest.mark.parametrize(
    "when",
    ["seqlen_q = { min = 1024 }", "batch_size = 4", "is_training = true", 'sequences = "dense"'],
)
def test_a_route_that_tells_a_layers_calls_apart_orders_only_the_backward_pass(when, routes):
    routes(f'{{ when = {{ {when} }}, forward = "flash4", backward = "flash_torch" }}')
    assert routed() == ("hopper", "flash_torch")


@pytest.mark.usefixtures("_a_second_backend")
def test_a_layers_backend_refuses_a_call_and_no_other_takes_it(routes):
    assert {routed(**call)[0] for call in [*CALLS, STEP]} == {"hopper"}
    routes('{ when = { head_dim = { min = 128 }, batch_invariant = true }, forward = "flash4" }')
    assert routed()[0] == "flash4"
    with pytest.raises(NoBackendError, match="flash4 has this layer's batch-invariant calls"):
        routed(**STEP)
    assert routed(**STEP, head_dim_qk=64, head_dim_v=64)[0] == "hopper"
    # It serves no call of a layer in fp32, so all of those go to the next backend.
    assert routed(qkv_dtype=torch.float32, kv_dtype=torch.float32)[0] == "triton"


@pytest.mark.usefixtures("_a_second_backend")
def test_a_profile_orders_only_the_backward_pass(profile, monkeypatch):
    monkeypatch.setattr(registry, "import_error", lambda _name: None)
    monkeypatch.setattr(registry, "load", lambda _name, real=registry.load: real("unfused"))
    local = replace(H100, local_device=torch.device("cpu"))
    measurement = Measurement(
        when=condition_for(traits_of(LLAMA)),
        forward={"flash4": 1, "flash_torch": 2, "hopper": 3},
        backward={"flash_torch": 1, "flash4": 2, "hopper": 3},
        failed=("triton", "cudnn_frontend", "cudnn_torch"),
    )
    store(profile, local, measurement, replace=True)
    assert routed(local, batch_invariant=False) == ("flash4", "flash_torch")
    assert routed(local) == ("hopper", "flash_torch")
