"""A latent cache stores only the keys, and passes their first columns as the values."""

import pytest
import torch

from attn_dispatch import DotProductAttention, InferenceParams, MultiheadAttention
from attn_dispatch.core.fp8 import E4M3
from tests.nn.test_cache_state import COPIES
from tests.support.helpers import assert_near, half, targets
from tests.support.schedules import cache_kinds

DIM_K, DIM_V = 24, 16
MODULE = DotProductAttention(4, (DIM_K, DIM_V), 1, qkv_format="bshd")


def new_cache(dtype=torch.float32, dims=(DIM_K, DIM_V), **options):
    options = {"is_latent": True, "page_size": 16, **options}
    return InferenceParams(2, 40, 1, dims[0], dtype, dims[1], **options)


def inputs(tokens, dim=DIM_K, **options):
    return torch.randn(2, tokens, 4, dim, **options), torch.randn(2, tokens, 1, dim, **options)


def attend(q, k, cache):
    return MODULE(q, k, k[..., :DIM_V], inference_params=cache)


def assert_one_cache_is_read(call):
    assert (call.v.data_ptr(), call.v.stride()) == (call.k.data_ptr(), call.k.stride())


@cache_kinds
@pytest.mark.parametrize("dtype", [torch.float32, E4M3], ids=str)
@pytest.mark.parametrize("duplicate", ["itself", "deepcopy", "torch_save"])
@torch.no_grad()
def test_it_gives_what_two_caches_give_and_stays_a_view(is_paged, dtype, duplicate, calls):
    descale = 0.5 if dtype == E4M3 else None
    latent = new_cache(dtype, is_paged=is_paged, k_descale=descale)
    plain = new_cache(
        dtype, is_paged=is_paged, is_latent=False, k_descale=descale, v_descale=descale
    )
    for tokens in (17, 1, 1, 3):
        latent, (q, k) = COPIES[duplicate](latent), inputs(tokens)
        for cache in (latent, plain):
            cache.pre_step({"a": tokens, "b": 1})
        expected = attend(q, k, plain)
        torch.testing.assert_close(attend(q, k, latent), expected)
        assert_one_cache_is_read(calls[-1])
    assert [store.rows.size(-1) for store in latent._cache._layers[1]] == [DIM_K]


@targets(None)
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", id="under_inductor")])
@pytest.mark.parametrize("fp8", [False, True], ids=["16_bits", "fp8"])
@torch.no_grad()
def test_compiled_code_passes_the_view(backend, device, compiler, fp8, calls, graphs):
    module = DotProductAttention(4, (576, 512), 1, qkv_format="bshd", backend=backend)
    cache, twin = (
        new_cache(E4M3 if fp8 else half(device), (576, 512), is_paged=True) for _ in "ab"
    )
    cache.allocate_memory(1, device)

    def step(q, k, cache):
        return module(q, k, k[..., :512], inference_params=cache)

    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for _ in range(3):
        q, k = inputs(2, 576, dtype=half(device), device=device)
        for each in (cache, twin):
            each.pre_step({"a": 2, "b": 1})
        expected = step(q, k, twin)
        calls.clear()
        assert_near([compiled(q, k, cache)], [expected])
        assert_one_cache_is_read(calls[-1])
    assert graphs() == 1


@torch.inference_mode()
def test_autocast_and_axes_of_one_do_not_hide_the_view():
    cache, (q, k) = new_cache(torch.bfloat16), inputs(1)
    cache.pre_step({"a": 1, "b": 1})
    with torch.autocast("cpu"):
        out = MODULE(q, k, k[:, 0, 0, :DIM_V].view(2, 1, 1, DIM_V), inference_params=cache)
    assert torch.equal(out[..., :DIM_V], k[:, :, 0, :DIM_V].bfloat16())


@pytest.mark.parametrize(
    "values_of",
    [
        lambda k: k[..., :DIM_V].clone(),
        lambda k: k[..., -DIM_V:],
        lambda k: k[:, :1, :, :DIM_V].expand(-1, 3, -1, -1),
    ],
    ids=["copy", "last_columns", "other_strides"],
)
def test_values_that_it_would_ignore_are_refused(values_of):
    cache, (q, k) = new_cache(), inputs(3)
    cache.pre_step({"a": 3, "b": 3})
    with pytest.raises(ValueError, match=r"expected key_layer\[..., :head_dim_v\]"):
        MODULE(q, k, values_of(k), inference_params=cache)
    assert not cache._cache._layers


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_multihead_attention_is_refused(is_compiled, graphs):
    cache = new_cache()
    module = MultiheadAttention(32, 4, DIM_K, num_gqa_groups=1, qkv_format="bshd")
    forward = torch.compile(module, backend="eager") if is_compiled else module
    cache.pre_step({"a": 3})
    with pytest.raises(ValueError, match="MultiheadAttention and TransformerLayer never pass"):
        forward(torch.randn(1, 3, 32), inference_params=cache)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dims": (24, None)}, ValueError, "expected less than head_dim_k=24"),
        ({"dims": (24, 32)}, ValueError, "head_dim_v is 32"),
        ({"dtype": E4M3, "v_descale": 1.0}, ValueError, "the values use k_descale"),
        ({"is_latent": "yes"}, TypeError, "is_latent"),
    ],
)
def test_bad_constructor_arguments(options, error, words):
    with pytest.raises(error, match=words):
        new_cache(**options)
