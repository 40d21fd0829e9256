"""The selector: matrix, routing and cache, asked about named GPUs from any machine."""

import copy
import pickle
import sys
import warnings
from dataclasses import replace
from itertools import product

import pytest
import torch
from pydantic import ValidationError

from attn_dispatch import (
    AttentionParams,
    NoBackendError,
    Platform,
    SlowPathWarning,
    attention,
    get_attention_backend,
    last_decision,
    use_backend,
)
from attn_dispatch.backends import registry
from attn_dispatch.selection import history, matrix, reporting, selector
from tests.support.helpers import assert_right, both_passes, qkv, targets
from tests.support.spies import replace_passes

H100 = Platform.named("h100")
LLAMA = AttentionParams(
    batch_size=2,
    num_heads=32,
    num_gqa_groups=8,
    max_seqlen_q=3000,
    head_dim_qk=128,
    attn_mask_type="causal",
)
SMALL_HEADS = {"head_dim_qk": 64, "head_dim_v": 64, "max_seqlen_q": 1500, "max_seqlen_kv": 1500}
LONG = {"max_seqlen_q": 9000, "max_seqlen_kv": 9000}
SHORT = {"max_seqlen_q": 600, "max_seqlen_kv": 600, "batch_size": 16}
BIAS = {"core_attention_bias_type": "post_scale_bias"}
FP32 = {"qkv_dtype": torch.float32, "kv_dtype": torch.float32}


def decide(platform=H100, **changes):
    return get_attention_backend(replace(LLAMA, **changes), platform)


def with_libraries(platform, **versions):
    libraries = dict(platform.libraries) | {k.replace("_", "-"): v for k, v in versions.items()}
    return replace(platform, libraries=tuple(item for item in libraries.items() if item[1]))


PLAIN_H100 = with_libraries(H100, flash_attn=None, flash_attn_4=None, nvidia_cudnn_frontend=None)


@pytest.mark.parametrize(
    ("platform", "changes", "forward", "backward"),
    [
        (H100, {}, "hopper", "hopper"),
        (H100, {"is_training": False}, "hopper", None),
        (H100, LONG, "hopper", "hopper"),
        (H100, LONG | {"attn_mask_type": "no_mask", "num_gqa_groups": 32}, "hopper", "hopper"),
        (H100, SMALL_HEADS, "hopper", "hopper"),
        (H100, SMALL_HEADS | LONG, "flash4", "hopper"),
        (H100, SHORT, "cudnn_torch", "triton"),
        (H100, {"max_seqlen_q": 90, "max_seqlen_kv": 90}, "triton", "triton"),
        (H100, {"max_seqlen_kv": 5000}, "hopper", "hopper"),
        (H100, {"head_dim_qk": 192}, "hopper", "cudnn_torch"),
        (H100, {"head_dim_qk": 256, "head_dim_v": 256}, "flash4", "hopper"),
        (H100, {"window_size": (100, 0), "batch_size": 8}, "hopper", "triton"),
        (PLAIN_H100, LONG | {"head_dim_qk": 192}, "hopper", "cudnn_torch"),
        (H100, {"batch_size": 70000}, "hopper", "hopper"),
        (H100, {"qkv_dtype": torch.float64, "kv_dtype": torch.float64}, "unfused", "unfused"),
        (PLAIN_H100, LONG, "hopper", "hopper"),
        (PLAIN_H100, SHORT | {"varying_seqlens": True}, "hopper", "triton"),
        (PLAIN_H100, LONG | {"deterministic": True}, "hopper", "hopper"),
        (H100, LONG | {"deterministic": True}, "hopper", "flash4"),
        (with_libraries(PLAIN_H100, triton="3.10.0"), {}, "cudnn_torch", "cudnn_torch"),
        (Platform.named("A100"), {}, "flash_torch", "flash_torch"),
        (Platform.named("rtx4090"), {"attn_mask_type": "padding"}, "triton", "triton"),
        (Platform.named("b200"), {}, "flash4", "flash4"),
        (Platform.named("rtx4090"), {"head_dim_v": 200}, "flash2", "flash2"),
        (Platform.named("a100"), {"softcap": 30}, "flash2", "flash2"),
        (Platform.named("a100"), BIAS, "triton", "triton"),
        (H100, BIAS, "triton", "triton"),
        (H100, {"softcap": 30}, "hopper", "hopper"),
        (H100, {"core_attention_bias_type": "alibi"}, "hopper", "hopper"),
        (H100, {"alibi_slopes_shape": (2, 32)}, "hopper", "hopper"),
        (H100, {"softmax_type": "learnable"}, "hopper", "hopper"),
        (H100, {"softmax_type": "learnable", "num_heads": 8}, "hopper", "triton"),
        (H100, {"attention_dropout": 0.1}, "hopper", "hopper"),
        (H100, {"window_size": (2, 0)}, "triton", "triton"),
        (H100, FP32, "triton", "triton"),
        (H100, FP32 | {"head_dim_qk": 192, "head_dim_v": 192}, "sdpa_torch", "sdpa_torch"),
        (Platform.named("sm101"), {"head_dim_qk": 200}, "triton", "triton"),
        (Platform.named("sm120"), {}, "flash_torch", "flash_torch"),
        (Platform.named("sm75"), {}, "unfused", "unfused"),
        (Platform(device="mps", libraries=H100.libraries), {}, "unfused", "unfused"),
        (Platform.current("cpu"), {}, "flash_torch", "flash_torch"),
    ],
)
def test_routing(platform, changes, forward, backward):
    decision = decide(platform, **changes)
    assert (decision.backend, decision.backward_backend) == (forward, backward)
    assert decision.available[0] == forward
    assert sorted([*decision.available, *decision.rejected]) == sorted(registry.BUILT_IN)


@pytest.mark.parametrize("platform", [H100, PLAIN_H100])
@pytest.mark.parametrize("cause", ["varying_seqlens", "deterministic"])
def test_no_fitted_route_leads_to_a_plan_per_length(platform, cause):
    for dim, length, batch in product((40, 64, 128, 256), (200, 1000, 9000), (4, 64)):
        sizes = {"head_dim_qk": dim, "max_seqlen_q": length, "batch_size": batch}
        decision = get_attention_backend(AttentionParams(**sizes, **{cause: True}), platform)
        assert not {decision.backend, decision.backward_backend} & {*registry.FAMILIES["cudnn"]}
    assert "cuDNN" in decide(PLAIN_H100, **SHORT, **{cause: True}).why
    assert "cuDNN" not in decide(max_seqlen_q=9, max_seqlen_kv=9, **{cause: True}).why


def test_a_rejection_gives_all_its_reasons():
    decision = decide(qkv_dtype=torch.float32, kv_dtype=torch.float32, softcap=30, head_dim_qk=300)
    reasons = {reason.field: reason for reason in decision.rejected["flash_torch"]}
    assert set(reasons) == {"qkv_dtype", "head_dim_qk", "softcap"}
    assert reasons["qkv_dtype"].asked == "float32"
    assert reasons["qkv_dtype"].supported == ("float16", "bfloat16")
    assert "head_dim_qk=300 is not supported (supported: up to 256)" in decision.explain()


def test_versions_decide():
    (reason,) = decide(with_libraries(H100, flash_attn_4="4.0.0b9")).rejected["flash4"]
    assert (reason.field, reason.asked) == ("flash-attn-4", "4.0.0b9")
    assert "pip install" in str(decide(PLAIN_H100).rejected["flash4"][0])
    b200, decode = Platform.named("b200"), {"max_seqlen_q": 1, "is_training": False}
    assert "cudnn_frontend" in decide(b200, **decode).rejected
    assert "cudnn_frontend" in decide(with_libraries(b200, cudnn="9.26.0"), **decode).available


def test_a_broken_library_is_a_rejection_that_quotes_its_error(tmp_path, monkeypatch):
    (tmp_path / "broken_kernels.py").write_text("raise OSError('undefined symbol: _ZN2at')")
    monkeypatch.setattr(sys.modules[registry.__package__], "__path__", [str(tmp_path)])
    monkeypatch.setitem(registry._MODULES, "flash4", "broken_kernels")
    monkeypatch.setattr(registry, "load", registry.load.__wrapped__)
    monkeypatch.setattr(registry, "import_error", registry.import_error.__wrapped__)
    with use_backend("flash4"), pytest.raises(NoBackendError, match="OSError: undefined symbol"):
        decide(replace(H100, local_device=torch.device("cpu")))


@targets(None)
def test_a_librarys_own_refusal_narrows_the_choice(backend, device, monkeypatch):
    load, here = registry.load, replace(Platform.current(device), name="with a choosy library")
    first = decide(Platform.current(device)).backend
    choosy = load(first)._replace(refusal=lambda params: "not today")
    monkeypatch.setattr(registry, "load", lambda name: choosy if name == first else load(name))
    decision = decide(here)
    assert first not in decision.available
    assert "not today" in str(decision.rejected[first][0])


def test_a_failing_kernel_is_not_retried(monkeypatch):
    def fail(call):
        raise RuntimeError("launch failed")

    replace_passes(monkeypatch, "flash_torch", forward=fail)
    with pytest.raises(RuntimeError, match="launch failed"):
        attention(**qkv())


def test_decisions_are_cached_without_exact_lengths():
    assert decide(max_seqlen_q=3001, max_seqlen_kv=3001) is decide()
    decisions = {id(decide(max_seqlen_q=1, max_seqlen_kv=length)) for length in range(1, 2000)}
    assert len(decisions) <= 2 * (2000).bit_length()  # per power of two, with half tiles apart
    for batch_size in range(selector.DECISION_CACHE_SIZE + 10):
        decide(batch_size=batch_size)
    assert selector._answer.cache_info().currsize == selector.DECISION_CACHE_SIZE


@pytest.mark.parametrize("repeatable", [{"deterministic": True}, {"attention_dropout": 0.1}])
def test_a_repeatable_forward_ignores_grad_mode_and_history(repeatable):
    sizes = {"head_dim_qk": 192, **repeatable}
    assert decide(**sizes, is_training=False, varying_seqlens=True) is decide(**sizes)
    sizes |= {"softmax_type": "learnable", "core_attention_bias_type": "post_scale_bias"}
    without_grad = decide(**sizes, is_training=False, sinks_require_grad=False)
    assert without_grad is decide(**sizes, core_attention_bias_requires_grad=True)


def test_decode_steps_do_not_make_a_prompt_count_as_varying():
    for keys in range(2, 40):
        history.seqlens_vary(torch.Size([1, 1, 13, 7]), torch.Size([1, keys, 13, 7]))
    assert not history.seqlens_vary(*[torch.Size([1, 500, 13, 7])] * 2)


def test_lengths_count_as_varying_only_after_several():
    def vary(length):
        return history.seqlens_vary(torch.Size([1, length, 11, 7]), torch.Size([1, length, 11, 7]))

    assert [vary(length) for length in range(1, 11)] == [False] * 8 + [True] * 2
    assert not vary(1)
    assert [vary(500) for _ in range(1001)].count(True) == 999


@targets(None)
def test_routed_call_runs_what_the_decision_says(backend, device, ran):
    sizes = {"b": 8, "sq": 1536, "h": 6} if device == "cuda" else {}
    assert_right(None, qkv(**sizes, dtype=torch.bfloat16, device=device))
    decision = last_decision()
    assert ran == [both_passes(decision.backend)[0], both_passes(decision.backward_backend)[1]]


def test_slow_path_warns_once_and_only_when_large_and_unasked(monkeypatch):
    monkeypatch.setattr(reporting, "_warned", set())
    large = replace(LLAMA, qkv_dtype=torch.float64, kv_dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with use_backend("unfused"):
            reporting.warn_if_slow(get_attention_backend(large, H100), large)
        for params in (replace(large, max_seqlen_q=8), LLAMA):
            reporting.warn_if_slow(get_attention_backend(params, H100), params)
        assert not caught
        for params in (large, replace(large, batch_size=3)):
            reporting.warn_if_slow(get_attention_backend(params, H100), params)
    assert [warning.category for warning in caught] == [SlowPathWarning]
    assert "qkv_dtype=float64" in str(caught[0].message)


def test_values_can_be_hashed_copied_and_pickled():
    assert len({LLAMA, replace(LLAMA), replace(LLAMA, window_size=[4, 0])}) == 2
    assert pickle.loads(pickle.dumps(decide())) == copy.deepcopy(decide()) == decide()
    with use_backend("cudnn_torch"), pytest.raises(NoBackendError) as raised:
        decide(qkv_format="thd")
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_gqa_groups": 5}, "multiple of num_gqa_groups"),
        ({"attn_mask_type": "upper"}, "attn_mask_type is 'upper'"),
        ({"qkv_dtype": "bf16"}, "qkv_dtype is 'bf16'"),
        ({"head_dim_qk": 0}, "head_dim_qk is 0"),
    ],
)
def test_malformed_params(changes, words):
    with pytest.raises(ValueError, match=words):
        replace(LLAMA, **changes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"features": ["teleport"]}, "unknown features"),
        ({"supports": {}}, "does not declare qkv_dtype"),
        ({"supports": {"mask": ["casual"]}}, "mask is 'casual'"),
        ({"supports": {"flops": {"max": 1000}}}, "power of two"),
        ({"libraries": {"torch": "newest"}}, "Invalid specifier"),
    ],
)
def test_a_malformed_matrix_entry_is_named(change, words):
    supports = {field: [] for field in (*matrix.DECLARED, *matrix.SIZES)}
    with pytest.raises(ValidationError, match=words):
        matrix.Support(**{"libraries": {}, "features": [], "supports": supports, **change})


@pytest.mark.parametrize("gpu", ["a100", "rtx4090", "h100", "b200", "rtx5090"])
@pytest.mark.parametrize("qkv_format", ["bshd", "thd"])
def test_a_paged_cache_is_not_routed_to_a_copy(gpu, qkv_format):
    for queries, keys, dim in product((1, 16, 200, 4096), (256, 32768), (72, 128)):
        sizes = {"max_seqlen_q": queries, "max_seqlen_kv": keys, "head_dim_qk": dim}
        params = AttentionParams(**sizes, qkv_format=qkv_format, is_paged=True, is_training=False)
        backend = get_attention_backend(params, Platform.named(gpu)).backend
        assert backend == "triton" or (backend in ("flash4", "hopper") and dim == 128)


@pytest.mark.parametrize(
    ("changes", "counts_as_training"),
    [
        ({"max_seqlen_q": 1}, False),
        ({"is_paged": True}, False),
        ({}, True),
        ({"max_seqlen_q": 1, "head_dim_qk": 512}, True),
        ({"max_seqlen_q": 1, "attention_dropout": 0.1}, True),
        ({"max_seqlen_q": 1, "is_training": True}, True),
    ],
)
def test_a_deterministic_latent_decode_step_is_inference(changes, counts_as_training):
    latent = {"head_dim_qk": 576, "head_dim_v": 512, "deterministic": True, "is_training": False}
    assert (decide(**latent | changes).backward_backend is not None) == counts_as_training


def test_a_shared_prefix_rejects_no_backend_and_a_route_may_test_it(tmp_path, monkeypatch):
    paged = {"is_paged": True, "is_training": False}
    assert decide(**paged, has_shared_prefix=True).rejected == decide(**paged).rejected
    config = tmp_path / "routes.toml"
    config.write_text('routes = [{when = {shared_prefix = true}, forward = "unfused"}]')
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(config))
    assert decide(**paged, has_shared_prefix=True).backend == "unfused"
    assert decide(**paged).backend != "unfused"


LATENT = {"num_gqa_groups": 1, "head_dim_qk": 576, "head_dim_v": 512}


@pytest.mark.parametrize(
    ("changes", "on_h100", "on_b200"),
    [
        ({"max_seqlen_q": 1}, "triton", "triton"),
        ({"max_seqlen_q": 64}, "hopper", "triton"),
        ({"has_seqlens_q": True}, "hopper", "flash4"),
        ({"max_seqlen_q": 1, "has_shared_prefix": True}, "hopper", "triton"),
        ({"has_shared_prefix": True}, "flash4", "flash4"),  # Long chunks share nothing.
        (LATENT | {"max_seqlen_q": 1}, "hopper", "triton"),
    ],
)
def test_the_routes_of_a_servers_steps(changes, on_h100, on_b200):
    sizes = {"batch_size": 16, "num_heads": 32, "num_gqa_groups": 8, "head_dim_qk": 128}
    sizes |= {"max_seqlen_q": 512, "max_seqlen_kv": 8192, **changes}
    step = {"attn_mask_type": "causal_bottom_right", "is_paged": True, "is_training": False}
    params = AttentionParams(**sizes, **step)
    found = [get_attention_backend(params, Platform.named(x)).backend for x in ("h100", "b200")]
    assert found == [on_h100, on_b200]
