"""The kernels around attention in an eager layer, against the plain forms in fp64."""

import copy
import random
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_dispatch import (
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
    apply_rotary_pos_emb,
)
from attn_dispatch.core.torch_compat import hooks
from attn_dispatch.nn import fusion, kv_cache
from attn_dispatch.nn.activations import ACTIVATIONS
from attn_dispatch.nn.norms import Normalization
from tests.support.helpers import assert_near, half, int32, results_of, small_layer, targets
from tests.support.schedules import cache_kinds

pytest.importorskip("triton")
pytestmark = targets("triton")

LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "num_gqa_groups": 2}
FORWARD = ["HeadFusion", "_NormOfSum", "Activation"]


@contextmanager
def kernels(are_used=True):
    """Yield the steps that ran as kernels, in order. On a CPU those run in Triton's interpreter."""
    seen, find = [], fusion._kernel

    def spy(run, step, *rest):
        if (kernel := find(run, step, *rest)) is not None:
            seen.append(type(step).__name__)
        return kernel

    registry = SimpleNamespace(has_triton=lambda _device: are_used)
    with (
        patch.object(fusion, "registry", registry),
        patch.object(fusion, "_kernel", spy),
        patch.object(hooks, "sys", SimpleNamespace(modules={})),  # whatever other tests import
    ):
        yield seen


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    results = [results] if torch.is_tensor(results) else list(results)
    grads = [torch.arange(x.numel(), device=x.device).view(x.shape).cos().half() for x in results]
    grads = [grad.bfloat16().to(x.dtype) for grad, x in zip(grads, results, strict=True)]
    return [x.detach() for x in (*results, *torch.autograd.grad(results, inputs, grads))]


def assert_fused_and_right(function, inputs, steps):
    """The first run is recorded, and the second replayed."""
    with kernels(False):
        plain = with_gradients(function, inputs)
    exact = with_gradients(function, [x.double() for x in inputs])
    exact = [x.to(like.dtype) for x, like in zip(exact, plain, strict=True)]
    for _ in range(2):
        with kernels() as seen:
            assert_near(with_gradients(function, inputs), exact, plain)
        assert seen == steps


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(backend, device, name):
    x = 5 * torch.randn(3, 2, 2 * 1030, device=device).to(half(device))
    x[0, 0, :6] = x[0, 0, 1030:1036] = torch.tensor([0, 7, -7, 30, -30, 1e-3])
    x[x.abs() == 7] *= 1.01  # Versions of PyTorch differ on a clamp's slope right at its bound.
    steps = [] if name in ("gelu", "relu", "silu") else ["Activation"] * 2
    assert_fused_and_right(ACTIVATIONS[name], [x.transpose(0, 1)], steps)


def test_a_nan_passes_the_bounds_of_an_activation(backend, device):
    x = torch.randn(5, 24, device=device)
    x[0, 0] = x[1, 12] = torch.nan
    for name in ("reglu", "clamped_swiglu"):
        with kernels():
            assert ACTIVATIONS[name](x).isnan().nonzero().tolist() == [[0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("kind", "is_zero_centered", "shape", "is_wide"),
    [
        ("RMSNorm", False, (3, 4096), False),
        ("RMSNorm", True, (7, 5, 50), False),
        ("LayerNorm", False, (600, 768), True),
        ("LayerNorm", True, (2, 1, 8192), False),
    ],
)
def test_a_norm_with_and_without_its_residual(
    backend, device, kind, is_zero_centered, shape, is_wide
):
    norm, dtype = Normalization(kind, 0.0, is_zero_centered), half(device)
    x, update = (torch.randn(2, *shape, device=device) + 2).to(dtype)
    parameters = torch.randn(1 + (kind == "LayerNorm"), shape[-1], device=device)
    parameters = parameters if is_wide else parameters.to(dtype)

    def of_sum(x, update, weight, bias=None):
        return norm.of_sum(x, update, weight, bias)

    assert_fused_and_right(of_sum, [x, update, *parameters], ["_NormOfSum"] * 2)
    steps = ["_NormOfSum"] * 2 * (is_wide or is_zero_centered)
    assert_fused_and_right(lambda x, w, b=None: norm(x, w, b), [x, *parameters], steps)


def test_what_the_kernels_do_not_take_is_left_to_pytorch(backend, device):
    norm, ones = Normalization("RMSNorm", 1e-5), partial(torch.ones, device=device)
    with kernels() as seen:
        for x, update in [(ones(2, 8200),) * 2, (ones(0, 8),) * 2, (ones(2, 8), ones(8))]:
            torch.testing.assert_close(norm.of_sum(x, update, ones(x.size(-1)), None), (2 * x, x))
        with pytest.raises(RuntimeError, match="shape"):
            norm.of_sum(ones(2, 8), ones(2, 8), ones(4), None)
        odd = torch.randn(3, 1, 1, 7, device=device)
        assert torch.equal(apply_rotary_pos_emb(odd, 0 * ones(3, 1, 1, 4)), odd)
    assert not seen


@pytest.mark.parametrize(
    ("tensor_format", "dim", "rotary", "interleaved"),
    [
        ("sbhd", 128, 128, False),
        ("bhsd", 80, 32, False),
        ("thd", 22, 6, True),
        ("bshd", 10, 4, False),
    ],
)
def test_rope_alone(backend, device, tensor_format, dim, rotary, interleaved):
    sizes = {"b": 2, "s": 5, "h": 11, "d": 2 * dim, "t": 7}
    x = torch.randn([sizes[axis] for axis in tensor_format], device=device)[..., ::2]
    options = {"start_positions": int32([90_000, 3], device), "interleaved": interleaved}
    options["cu_seqlens"] = int32([0, 3, 7], device) if tensor_format == "thd" else None
    # The two columns of a pair have angles of their own here.
    angles = torch.arange(90_005, device=device)[:, None, None, None] * torch.rand(rotary).to(
        device
    )
    rope = partial(apply_rotary_pos_emb, freqs=angles, tensor_format=tensor_format, **options)
    assert_fused_and_right(rope, [x], ["HeadFusion"] * 2)


def test_rope_rounds_once(backend, device):
    x = torch.randn(50, 1, 2, 64, device=device).to(half(device))
    angles = RotaryPositionEmbedding(64).to(device)(50, 100_000)
    with kernels() as seen:
        found = apply_rotary_pos_emb(x, angles)
    assert seen == ["HeadFusion"]
    assert (found == apply_rotary_pos_emb(x.double(), angles).to(x)).float().mean() > 0.999


def attention_module(seed, device):
    rng = random.Random(seed)
    options = {
        "qkv_format": ["bshd", "sbhd", "thd"][seed % 3],
        "qk_norm_type": [None, "RMSNorm", "LayerNorm", "L2Normalization"][seed % 4],
        "qk_norm_before_rope": seed % 8 < 4,
        "num_gqa_groups": rng.choice([1, 2, 2, 6]),
        "fuse_qkv_params": seed % 5 > 0,
        "qkv_weight_interleaved": rng.random() < 0.7,
        "rotary_pos_interleaved": rng.random() < 0.3,
    }
    dim = rng.choice([16, 40, 256])
    module = MultiheadAttention(32, 6, dim, 0.0, device=device, backend="unfused", **options)
    for parameter in module.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.2)
    rope = RotaryPositionEmbedding(
        dim, rng.choice([0.5, 1]), interleaved=module.rotary_pos_interleaved
    )
    return module, None if seed % 7 == 6 else rope.to(device)(16)


@pytest.mark.parametrize("seed", range(14))
def test_splitting_qk_norm_and_rope_are_one_kernel(backend, device, seed):
    module, angles = attention_module(seed, device)
    x, call = torch.randn(2, 3, 32, device=device), {"rotary_pos_emb": angles}
    if module.qkv_format == "thd":
        x, call["cu_seqlens_q"] = x.flatten(0, 1), int32([0, 2, 6], device)
    twin = copy.deepcopy(module).double()
    exact = [result.float() for result in results_of(twin, twin, x.double(), **call)]
    with kernels(False):
        plain = results_of(module, module, x, **call)
    for _ in range(2):
        with kernels() as seen:
            assert_near(results_of(module, module, x, **call), exact, plain)
        assert seen == ["HeadFusion"] * 2


@cache_kinds
@pytest.mark.parametrize("seed", [0, 1, 2])
@torch.inference_mode()
def test_the_same_kernel_fills_the_cache(backend, device, is_paged, seed):
    module, angles = attention_module(seed, device)
    sizes = 3, 16, module.num_gqa_groups, module.kv_channels, torch.float32
    cache, twin = (InferenceParams(*sizes, is_paged=is_paged, page_size=4) for _ in range(2))
    for step in ({"a": 3, "b": 1}, {"a": 1, "b": 1}, {"b": 1, "a": 1}, {"c": 2, "a": 0, "b": 1}):
        tokens = {"bshd": (3, max(step.values())), "thd": (sum(step.values()) + 1,)}
        tokens["sbhd"] = tokens["bshd"][::-1]
        x = torch.randn(*tokens[module.qkv_format], 32, device=device)
        cache.pre_step(step), twin.pre_step(step)
        with kernels(False):
            expected = module(x, rotary_pos_emb=angles, inference_params=twin)
        with (
            kernels() as seen,
            patch.object(kv_cache, "_scatter", side_effect=AssertionError("written again")),
            patch.object(kv_cache.KVCache, "_write_for", return_value=None),
        ):
            assert_near([module(x, rotary_pos_emb=angles, inference_params=cache)], [expected])
        assert seen == ["HeadFusion"]
        for ours, indexed in zip(cache._cache._layers[1], twin._cache._layers[1], strict=True):
            assert_near([ours.rows[:-1]], [indexed.rows[:-1]])
            assert not ours.rows[-1].any()


@torch.no_grad()
def test_a_second_module_with_one_layer_number_spoils_no_cache(backend, device):
    (module, angles), (other, _) = (attention_module(0, device) for _ in range(2))
    cache = InferenceParams(1, 16, module.num_gqa_groups, module.kv_channels, torch.float32)
    cache.pre_step({"a": 2})
    call = {"rotary_pos_emb": angles, "inference_params": cache}
    with kernels():
        module(x := torch.randn(1, 2, 32, device=device), **call)
        keys = cache._cache._layers[1][0].rows.clone()
        with pytest.raises(ValueError, match="two modules use the cache"):
            other(x, **call)
    assert torch.equal(cache._cache._layers[1][0].rows, keys)


def llama(device, **options):
    options = LLAMA | {"qk_norm_type": "RMSNorm", "fuse_qkv_params": True} | options
    layer = small_layer(device=device, backend="unfused", **options)
    run = partial(layer, rotary_pos_emb=RotaryPositionEmbedding(8).to(device)(16))
    return run, layer, torch.randn(1, 3, 32, device=device)


@pytest.mark.parametrize("is_post_norm", [False, True])
@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_a_whole_layer(backend, device, is_post_norm, use_reentrant):
    wiring = ("output_layernorm", "apply_residual_connection_post_layernorm")
    run, layer, x = llama(device, **dict.fromkeys(wiring, is_post_norm))
    with kernels(False):
        expected = results_of(run, layer, x)
    forward = FORWARD + ["_NormOfSum"] * is_post_norm
    if use_reentrant is not None:
        run = partial(checkpoint, run, use_reentrant=use_reentrant)
    with kernels() as seen:
        assert_near(results_of(run, layer, x), expected)
    assert seen == forward * (1 if use_reentrant is None else 2) + forward[::-1]


GPT = {"normalization": "LayerNorm", "activation": "gelu", "bias": True, "qk_norm_type": None}


def test_autocast_casts_no_parameter_of_a_norm(backend, device):
    run, layer, x = llama(device, normalization="LayerNorm")
    mixed = torch.autocast(device, half(device))(run)
    with kernels(False):
        exact, plain = (results_of(each, layer, x) for each in (run, mixed))
    with kernels() as seen:
        found = results_of(mixed, layer, x)
    assert seen[:4] == ["_NormOfSum", *FORWARD]
    assert [x.dtype for x in found] == [x.dtype for x in plain]
    assert_near(*([x.to(half(device)) for x in each] for each in (found, exact, plain)))


def test_a_zero_bubble_schedule_gets_every_gradient(backend, device):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    run, layer, x = llama(device)
    with kernels(False):
        expected = torch.autograd.grad(run(x).square().sum(), layer.parameters())
    with kernels(), patch.object(hooks, "sys", sys):
        loss = run(x.requires_grad_()).square().sum()
        _, groups = stage_backward_input([loss], None, [x], layer.parameters())
        stage_backward_weight(layer.parameters(), groups)
    assert_near([each.grad for each in layer.parameters()], expected)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_may_be_removed_before_a_recompute(backend, device, is_global):
    run, layer, x = llama(device)
    register, hooked = layer.layernorm_mlp.register_forward_hook, []
    if is_global:
        register = torch.nn.modules.module.register_module_forward_hook

    def watched(x):
        with register(lambda module, *_: hooked.append(module)):
            return checkpoint(run, x, use_reentrant=False)

    with kernels():
        assert_near(results_of(watched, layer, x), results_of(run, layer, x))
    assert (layer.self_attention.k_norm in hooked) == is_global
    with kernels() as seen:
        run(x)
    assert seen == FORWARD


@pytest.mark.parametrize(
    "name",
    [
        "layernorm_mlp",
        *(f"self_attention.{x}" for x in ("layernorm_qkv", "q_norm", "k_norm", "core_attention")),
    ],
)
@torch.no_grad()
def test_a_hook_sees_and_changes_what_it_would_without_kernels(backend, device, name):
    run, layer, x = llama(device)
    seen, outs = [], []

    def before(_module, arguments):
        return tuple(2 * x + 1 if torch.is_tensor(x) else x for x in arguments)

    layer.get_submodule(name).register_forward_pre_hook(before)
    layer.get_submodule(name).register_forward_hook(lambda *hooked: seen.append(hooked[1][0]))
    for are_used in (False, True):
        cache = InferenceParams(1, 16, 2, 8, torch.float32)
        cache.pre_step({"a": 3})
        with kernels(are_used) as steps:
            outs.append(run(x, inference_params=cache))
    assert "HeadFusion" in steps
    assert_near([outs[1], seen[1]], [outs[0], seen[0]])


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("options", [{}, GPT | {"fuse_qkv_params": False}])
def test_second_order_and_batched_gradients_are_plain(backend, device, options, is_mixed):
    _, layer, x = llama(device, **options)
    layer.self_attention.core_attention = _Product()
    angles, inputs = (
        torch.randn(3, 1, 1, 8, device=device),
        [x.requires_grad_(), *layer.parameters()],
    )

    def results(is_mixed):
        with torch.autocast(device, torch.float16, is_mixed):
            out = layer(x, rotary_pos_emb=angles).float()
        rows = torch.stack((out.detach(), torch.ones_like(out)))
        batched = torch.autograd.grad(out, inputs, rows, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(out.square().mean(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)
        return [[grad.detach().to(dtype) for grad in each] for each in (batched, first, second)]

    dtype = torch.float16 if is_mixed else torch.float32
    with kernels(False):
        exact, plain = results(False), results(is_mixed)
    with kernels() as seen:
        for three in zip(results(is_mixed), exact, plain, strict=True):
            assert_near(*three)
    assert {*seen} >= {*FORWARD[:2]}


class _Product(torch.nn.Module):
    def forward(self, q, k, v, *_, **_options):
        return (q * (k + v).repeat(1, 1, 2, 1)).flatten(2)


def test_angles_may_be_trained_overwritten_or_made_in_inference_mode(backend, device):
    _, layer, x = llama(device)
    angles = torch.randn(3, 1, 1, 8, device=device)
    with kernels(False):
        expected = results_of(layer, layer, x, rotary_pos_emb=angles.requires_grad_())
    of_angles, angles.grad = angles.grad, None
    with torch.inference_mode():
        frozen = angles.clone()

    def overwriting(x):
        out = layer(x, rotary_pos_emb=(own := angles.detach().clone()))
        own.zero_()
        return out

    with kernels():
        assert_near(results_of(layer, layer, x, rotary_pos_emb=angles), expected)
        assert_near([angles.grad], [of_angles])
        assert_near(results_of(layer, layer, x, rotary_pos_emb=frozen), expected)
        assert_near(results_of(overwriting, layer, x), expected)


def test_disabling_triton_leaves_the_plain_forms(backend, device, monkeypatch):
    run, layer, x = llama(device)
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "triton")
    with kernels() as seen:
        results_of(run, layer, x)
    assert not seen
