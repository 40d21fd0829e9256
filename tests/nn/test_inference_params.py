"""`InferenceParams` itself: its bookkeeping, its errors, and its use in graphs."""

import copy
import sys
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attn_dispatch import (
    CacheFullError,
    DotProductAttention,
    InferenceParams,
    RotaryPositionEmbedding,
    attention,
    use_backend,
)
from attn_dispatch.bench import growing
from attn_dispatch.core.fp8 import E4M3
from attn_dispatch.nn.page_pool import PagePool
from tests.support.helpers import (
    RAGGED,
    assert_near,
    half,
    int32,
    on_gpu,
    on_gpus,
    qkv,
    small_layer,
    targets,
)
from tests.support.schedules import cache_kinds


def small_cache(dtype=torch.float32, **options):
    return InferenceParams(3, 20, 4, 8, dtype, **options)


@given(st.sampled_from([1, 4]), st.lists(st.dictionaries(st.integers(0, 5), st.integers(0, 9))))
def test_no_row_belongs_to_two_sequences(page_size, steps):
    pool, owners = PagePool(24 // page_size, page_size, 3, 16), {}
    for new_tokens in steps:
        totals = {name: pool.lengths.get(name, 0) + new for name, new in new_tokens.items()}
        pages = sum(-(-total // page_size) for total in totals.values())
        if len(totals) > 3 or max(totals.values(), default=0) > 16 or pages > pool.pages:
            before = copy.deepcopy(vars(pool))
            with pytest.raises(CacheFullError):
                pool.advance(new_tokens)
            assert repr(vars(pool)) == repr(before)
            continue
        step, changes = pool.advance(new_tokens)
        assert {owners.pop(row)[0] for row in changes.freed.tolist()}.isdisjoint(totals)
        names = [name for name, new in new_tokens.items() for _ in range(new)]
        for row, *token in zip(step.rows, names, step.positions, strict=True):
            assert owners.setdefault(row, token) is token
        assert (len(pool.free_pages), len(owners)) == (pool.pages - pages, sum(totals.values()))
        for (name, total), line in zip(totals.items(), step.table, strict=True):
            for at in range(total):
                assert owners[line[at // page_size] * page_size + at % page_size] == [name, at]
            assert not total or set(line) == set(line[: -(-total // page_size)])


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        ({"a": 1, "b": 1, "c": 1, "d": 1}, CacheFullError, "max_batch_size=3"),
        ({"a": 15}, CacheFullError, "'a' would have 21 tokens"),
        ({"a": 3, "c": 9}, CacheFullError, "need 6 pages"),
        ({"a": 1, "b": -1}, ValueError, r"step_dict\['b'\] is -1"),
        ({"a": 1.0}, TypeError, "expected an integer"),
        ({torch.tensor(1): 1}, TypeError, "tensor for an id"),
        ([("a", 1)], TypeError, "step_dict is a list"),
    ],
)
@torch.no_grad()
def test_a_step_that_is_refused_changes_nothing(step, error, words):
    layer, x = small_layer(), torch.randn(2, 7, 32)
    cache = small_cache(is_paged=True, page_size=4, total_num_pages=5)
    cache.pre_step({"a": 6, "b": 6})
    layer(x[:, :6], inference_params=cache)
    with pytest.raises(error, match=words):
        cache.pre_step(step)
    assert (cache.sequences, cache.num_free_pages) == ({"a": 6, "b": 6}, 1)
    cache.pre_step({"a": 1, "b": 1})
    torch.testing.assert_close(layer(x[:, 6:], inference_params=cache), layer(x)[:, 6:])


@cache_kinds
@torch.no_grad()
def test_rewinding_takes_back_draft_tokens_and_failed_steps(is_paged):
    layer, x = small_layer(), torch.randn(2, 9, 32)
    cache = small_cache(is_paged=is_paged, page_size=2, total_num_pages=10)
    drafts = x.clone()
    drafts[0, 3:], drafts[1, 7:] = 5, 5
    cache.pre_step({"a": 9, "b": 9})
    layer(drafts, inference_params=cache)
    for bad in ({"a": 6, "b": 10}, {"c": 0}, {"a": -1}):
        with pytest.raises(ValueError, match=r"cannot drop|at least 0"):
            cache.rewind(bad)
    cache.rewind({"a": 6, "b": 2})
    assert (cache.sequences, cache.num_free_pages) == ({"a": 3, "b": 7}, 4 if is_paged else 1)
    with pytest.raises(ValueError, match="call pre_step"):
        layer(x, inference_params=cache)

    step, rest = {"b": 2, "a": 2}, torch.stack((x[1, 7:], x[0, 3:5]))
    cache.pre_step(step)
    layer(rest * torch.nan, inference_params=cache)
    cache.rewind(step)
    cache.pre_step(step)
    whole = layer(x)
    expected = torch.stack((whole[1, 7:], whole[0, 3:5]))
    torch.testing.assert_close(layer(rest, inference_params=cache), expected)


@torch.no_grad()
def test_a_copy_goes_on_by_itself():
    layer, x, cache = small_layer(), torch.randn(1, 5, 32), small_cache()
    cache.pre_step({"a": 4})
    layer(x[:, :4], inference_params=cache)
    with torch.inference_mode():
        twin = copy.deepcopy(cache)
    cache.reset()
    twin.pre_step({"a": 1})
    with torch.inference_mode():
        torch.testing.assert_close(layer(x[:, 4:], inference_params=twin), layer(x)[:, 4:])


def test_a_step_may_take_the_pages_that_it_frees():
    cache = small_cache(is_paged=True, page_size=4, total_num_pages=5)
    cache.pre_step({"a": 20})
    cache.pre_step({"b": 20})
    cache.reset()
    assert (cache.sequences, cache.num_free_pages) == ({}, 5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"is_paged": True}, ValueError, "page_size is None"),
        ({"is_paged": True, "page_size": 24}, ValueError, "expected one of 1, 2, 4"),
        ({"is_paged": True, "page_size": 512}, ValueError, "page_size is 512"),
        ({"is_paged": True, "page_size": 4, "total_num_pages": 0}, ValueError, "total_num_pages"),
        ({"dtype": torch.int8}, ValueError, "dtype is torch.int8"),
        ({"qkv_format": "bsh"}, ValueError, "qkv_format"),
        ({"k_descale": 2.0}, ValueError, "expected an FP8 one"),
        ({"dtype": E4M3, "k_descale": 0.0}, ValueError, "expected a positive number"),
        ({"dtype": E4M3, "v_descale": {1: torch.ones(3)}}, ValueError, r"v_descale\[1\]"),
        ({"dtype": E4M3, "v_descale": "auto"}, TypeError, "v_descale is a str"),
    ],
)
def test_bad_constructor_arguments(options, error, words):
    with pytest.raises(error, match=words):
        small_cache(**options)


@pytest.mark.parametrize(
    ("sizes", "arguments", "error", "words"),
    [
        ({"b": 1}, {}, ValueError, "expected the 2 that pre_step named"),
        ({"b": 4}, {}, ValueError, "max_batch_size=3"),
        ({"sq": 2}, {}, ValueError, "pre_step named 3"),
        ({"skv": 9}, {}, ValueError, "only the step's new tokens"),
        ({"dtype": torch.float64}, {}, TypeError, "inference_params has torch.float32"),
        ({}, {"cu_seqlens_q": int32([0, 3, 6])}, ValueError, r"expected \[0, 3, 4\]"),
        ({}, {"cu_seqlens_kv": int32([0, 3])}, ValueError, "cu_seqlens_kv is"),
        ({}, {"cu_seqlens_q_padded": int32([0, 3, 6])}, ValueError, "takes no gaps"),
        ({}, {"max_seqlen_q": 2}, ValueError, "expected at least 3"),
    ],
)
def test_a_call_that_is_not_the_step(sizes, arguments, error, words):
    cache, module = small_cache(), DotProductAttention(4, 8, qkv_format="bshd")
    cache.pre_step({"a": 3, "b": 1})
    with pytest.raises(error, match=words):
        module(*qkv(**{"sq": 3, "d": 8, **sizes}).values(), inference_params=cache, **arguments)


def test_misuse_that_would_give_wrong_answers():
    cache, x = small_cache(), torch.randn(1, 3, 32)
    first, second = small_layer(), small_layer()
    with pytest.raises(ValueError, match="call pre_step"):
        first(x, inference_params=cache)
    cache.pre_step({"a": 3})
    with pytest.raises(ValueError, match=r"made for \(4, 8, 8\)"):
        small_layer(num_gqa_groups=2)(x, inference_params=cache)
    out = first(x, inference_params=cache)
    with pytest.raises(ValueError, match="its own layer_number"):
        second(x, inference_params=cache)
    with pytest.raises(RuntimeError, match="passes no gradients"):
        out.sum().backward()
    with pytest.raises(ValueError, match="holds 2 positions"):
        first(x, inference_params=cache, rotary_pos_emb=RotaryPositionEmbedding(8)(2))
    torch.testing.assert_close(out, first(x))


def test_transformer_engines_way_to_call():
    """Offsets of the new tokens, a padding mask type, and batches padded to the maximum."""
    layer, x = small_layer(self_attn_mask_type="padding_causal"), torch.randn(3, 6, 32)
    cache = InferenceParams(3, 8, 4, 8, torch.float32, 8, True, 6, 4, 5, "bshd")
    cache.allocate_memory(1, "cpu")
    whole = layer(x, self_attn_mask_type="causal")
    for start, stop in ((0, 5), (5, 6)):
        cache.pre_step({7: stop - start, 3: stop - start})
        offsets = int32([0, 1, 2, 2]) * (stop - start)
        lengths = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets.clone()}
        out = layer(
            x[:, start:stop], inference_params=cache, max_seqlen_q=5, max_seqlen_kv=8, **lengths
        )
        torch.testing.assert_close(out[:2], whole[:2, start:stop])


def test_positions_in_each_format():
    cache = small_cache(qkv_format="thd")
    cache.pre_step({"a": 4, "b": 2})
    cache.pre_step({"b": 1, "c": 0, "a": 2})
    padded = [[2, 0], [0, 0], [4, 5]]
    assert cache.positions(torch.empty(4)).tolist() == [2, 4, 5, 0]
    assert cache.positions(torch.empty(200)).tolist() == [2, 4, 5] + [0] * 197
    assert cache.positions(torch.empty(3, 2), "bshd").tolist() == padded
    assert cache.positions(torch.empty(2, 3, 32), "sbhd").T.tolist() == padded


def test_inference_mode_and_autocast():
    layer, x = small_layer(), torch.randn(1, 5, 32)
    with torch.autocast("cpu"):
        with torch.inference_mode():
            cache = small_cache(torch.bfloat16)
            cache.pre_step({0: 4})
            layer(x[:, :4], inference_params=cache)
        cache.pre_step({0: 1})
        with torch.no_grad():
            assert_near([layer(x[:, 4:], inference_params=cache)], [layer(x)[:, 4:]])


@torch.no_grad()
def test_an_fp8_cache_saturates_and_has_descales_by_layer():
    cache = small_cache(E4M3, v_descale={1: 1.0, 2: torch.tensor([1.0, 2, 4, 8])})
    cache.pre_step({0: 1})
    q, v = torch.ones(1, 1, 4, 8), torch.full((1, 1, 4, 8), 2048.0)
    first, second, third = (DotProductAttention(4, 8, layer_number=n) for n in (1, 2, 3))
    assert first(q, q, v, inference_params=cache)[0, 0, ::8].tolist() == [448] * 4
    assert second(q, q, v, inference_params=cache)[0, 0, ::8].tolist() == [448, 896, 1792, 2048]
    with pytest.raises(ValueError, match="no entry for layer_number=3"):
        third(q, q, v, inference_params=cache)


class Model:
    """Two layers with RoPE, and twin caches: one for the run under test, one for eager calls."""

    def __init__(self, device, qkv_format, is_paged, dtype=None):
        options = {"num_gqa_groups": 2, "kv_channels": 64, "attn_input_format": qkv_format}
        options |= {"device": device, "params_dtype": half(device)}
        self.layers = [small_layer(layer_number=number, **options) for number in (1, 2)]
        self.angles = RotaryPositionEmbedding(64)(3000).to(device)
        self.cache, self.twin = (
            InferenceParams(4, 3000, 2, 64, dtype or half(device), is_paged=is_paged, page_size=16)
            for _ in range(2)
        )
        self.device, self.qkv_format = device, qkv_format

    def __call__(self, x, cache):
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles, inference_params=cache)
        return x

    def begin(self, step):
        """Gives a batch of the full size."""
        for cache in (self.cache, self.twin):
            cache.pre_step(step)
        most = max(step.values())
        shape = (max(sum(step.values()), 4),) if self.qkv_format == "thd" else (4, most)
        return torch.randn(*shape, 32, dtype=half(self.device), device=self.device)


def serving_steps(long):
    yield {"a": 9, "b": 30}
    yield from [{"a": 1, "b": 1}] * 4
    yield {"b": 1, "c": long, "d": 2, "a": 1}
    yield from [{"d": 1, "c": 1, "a": 1, "b": 1}, {"c": 1}, {"e": 1, "c": 1, "f": 0}] * 2


@on_gpus(*RAGGED)
@cache_kinds
@pytest.mark.parametrize("qkv_format", ["bshd", "thd"])
@torch.no_grad()
def test_one_cuda_graph_serves_every_decode_step(backend, device, is_paged, qkv_format, ran):
    model, graph = Model(device, qkv_format, is_paged), None
    with use_backend(backend):
        for step in serving_steps(2500):
            x = model.begin(step)
            expected = model(x, model.twin)
            if max(step.values()) > 1:
                model(x, model.cache)
                continue
            if graph is None:
                graph, static = torch.cuda.CUDAGraph(), x.clone()
                with torch.cuda.graph(graph):
                    out = model(static, model.cache)
            static.copy_(x)
            graph.replay()
            assert torch.equal(out, expected)
    assert backend is None or set(ran) == {(backend, "forward")}


@on_gpus(None)
@torch.no_grad()
def test_what_cannot_be_captured_says_so(backend, device):
    model = Model(device, "bshd", True)
    x = model.begin({"a": 1})
    model(x, model.twin)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="run the step once"):
            model(x, model.cache)
        with pytest.raises(RuntimeError, match="before each replay"):
            model.twin.pre_step({"a": 1})


@on_gpus(None)
@pytest.mark.parametrize("qkv_format", ["bshd", "thd"])
@torch.no_grad()
def test_no_step_waits_for_the_gpu(backend, device, qkv_format):
    model = Model(device, qkv_format, True, E4M3)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            outs = [model(model.begin(step), model.cache) for step in serving_steps(200)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(out.isfinite().all() for out in outs)


@targets(None)
@pytest.mark.parametrize("qkv_format", ["bshd", "thd"])
@torch.no_grad()
def test_compiled_steps(backend, device, qkv_format, graphs):
    model = Model(device, qkv_format, True)
    for number in (1, 2):
        model.cache.allocate_memory(number, device)
    compiler = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(model.__call__, fullgraph=True, **compiler)
    for step in serving_steps(50):
        x = model.begin(step)
        assert_near([compiled(x, model.cache).clone()], [model(x, model.twin)])
    assert graphs() <= 3


@torch.no_grad()
def test_a_compiled_first_step_allocates_outside_the_graph(graphs):
    model = Model("cpu", "bshd", False)
    compiled = torch.compile(model.__call__, backend="eager")
    for step in ({"a": 5}, {"a": 1}):
        x = model.begin(step)
        assert_near([compiled(x, model.cache)], [model(x, model.twin)])


@torch.no_grad()
def test_misuse_is_refused_in_compiled_code(graphs):
    model = Model("cpu", "bshd", False)
    compiled, x = torch.compile(model.__call__, backend="eager"), model.begin({"a": 5})
    compiled(x, model.cache)
    model.cache.reset()
    with pytest.raises(ValueError, match="call pre_step"):
        compiled(x, model.cache)
    model.layers[1].self_attention.core_attention.layer_number = 1
    with pytest.raises(ValueError, match="its own layer_number"):
        compiled(model.begin({"a": 5}), model.cache)


def builds(stack):
    """Mocks that count what Triton, cuDNN's frontend and FA4 compile."""
    import triton

    spies = [stack.enter_context(patch.object(triton.knobs.runtime, "jit_post_compile_hook"))]
    for module, name in (
        ("attn_dispatch.backends.cudnn.graphs", "_supported_graph"),
        ("cutlass.cute", "compile"),
    ):
        if owner := sys.modules.get(module):
            spies.append(stack.enter_context(patch.object(owner, name, wraps=getattr(owner, name))))
    return spies


@pytest.mark.parametrize(
    ("backend", "device", "keys"),
    [
        on_gpu(backend, keys, label=f"-{keys}")
        for backend in (None, "flash4", "cudnn_frontend")
        for keys in ("contiguous", "paged", "concatenated")
        if backend is None or keys != "concatenated"
    ],
)
def test_growing_lengths_build_nothing(backend, device, keys, ran):
    if keys == "concatenated":
        tensors = qkv(b=1, sq=1, skv=2000, hkv=2, dtype=half(device), device=device)
        q, k, v = tensors.values()

        def decode(length):
            attention(q, k[:, :length].clone(), v[:, :length].clone())
    else:
        decode = growing.with_cache(2000, torch.device(device), backend, 16 * (keys == "paged"))
    decode(1)
    with ExitStack() as stack:
        spies = builds(stack)
        for length in range(2, 2001):
            decode(length)
    assert not any(spy.called for spy in spies)
    assert ran == [(backend or "triton", "forward")] * 2000


def test_the_growing_benchmark_runs(capsys):
    growing.main(5)
    assert capsys.readouterr().out.count("3 steps") == 4
