"""What an eager step asks of the host, counted in ops, and the shortcuts that keep it little."""

import pickle
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attn_dispatch import CacheFullError, DotProductAttention, InferenceParams
from attn_dispatch.dispatch import plan
from attn_dispatch.nn import cached_attention, kv_cache
from attn_dispatch.nn.step_buffers import POSITIONS, ROWS
from attn_dispatch.parallel import attention as across
from tests.support.helpers import assert_near, half, on_gpus, targets
from tests.support.schedules import cache_kinds
from tests.support.spies import Ops

CPU = torch.device("cpu")


def with_kernel(is_used):
    """On a CPU the kernel runs in Triton's interpreter."""
    return patch.object(kv_cache, "registry", SimpleNamespace(has_triton=lambda _device: is_used))


def decode_inputs(qkv_format, rows, **options):
    """Slices of one projection, with values of another size than the keys."""
    tokens = {"bshd": (rows, 1), "sbhd": (1, rows), "thd": (rows,)}[qkv_format]
    return torch.randn(*tokens, 2, 16 + 16 + 24, **options).split((16, 16, 24), -1)


def decoder(qkv_format, is_paged, dtype=torch.float32):
    cache = InferenceParams(4, 40, 2, 16, dtype, 24, is_paged=is_paged, page_size=4)
    return DotProductAttention(2, (16, 24), qkv_format=qkv_format), cache


@targets("triton")
@cache_kinds
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "thd"])
@torch.no_grad()
def test_the_kernel_stores_what_indexing_would(backend, device, is_paged, qkv_format):
    dtype = half(device)
    (module, cache), (_, twin) = (decoder(qkv_format, is_paged, dtype) for _ in range(2))
    steps = [{"a": 1, "b": 1}] * 4 + [{"b": 1, "c": 0, "a": 1, "d": 1}, {"d": 1, "e": 1}] * 2
    for step in steps:
        qkv, outs = decode_inputs(qkv_format, 4, dtype=dtype, device=device), []
        for each in (cache, twin):
            each.pre_step(step)
            with with_kernel(each is cache):
                outs.append(module(*qkv, inference_params=each))
        assert torch.equal(*outs)
        for ours, indexed in zip(cache._cache._layers[1], twin._cache._layers[1], strict=True):
            assert torch.equal(ours.rows[:-1], indexed.rows[:-1])
            assert not ours.rows[-1].any()  # Only indexing writes padding to the spare row.


@targets("triton")
@cache_kinds
@torch.no_grad()
def test_the_kernel_stores_what_indexing_would_in_a_latent_cache(backend, device, is_paged):
    options = {"is_paged": is_paged, "page_size": 4, "is_latent": True}
    cache, twin = (InferenceParams(4, 40, 1, 576, half(device), 512, **options) for _ in range(2))
    module = DotProductAttention(2, (576, 512), 1, qkv_format="bshd", backend="unfused")
    for step in [{"a": 1, "b": 1}] * 5 + [{"b": 1, "c": 0, "a": 1, "d": 1}]:
        q, k = torch.randn(4, 1, 3, 576, dtype=half(device), device=device).split((2, 1), 2)
        for each in (cache, twin):
            each.pre_step(step)
            with with_kernel(each is cache):
                module(q, k, k[..., :512], inference_params=each)
        (ours,), (indexed,) = cache._cache._layers[1], twin._cache._layers[1]
        assert torch.equal(ours.rows[:-1], indexed.rows[:-1])
        assert not ours.rows[-1].any()


@cache_kinds
@torch.no_grad()
def test_a_decode_step_takes_one_copy_one_append_and_one_call(is_paged, monkeypatch):
    (module, cache), qkv = decoder("bshd", is_paged), decode_inputs("bshd", 2)
    monkeypatch.setattr(cached_attention, "attend", lambda request, _caller: request.q)
    with with_kernel(True), patch("attn_dispatch.backends.triton.kernels.append.append") as append:
        for _ in range(2):
            with Ops() as of_step:
                cache.pre_step({"a": 1, "b": 1})
            with Ops() as of_layer:
                module(*qkv, inference_params=cache)
    assert [name for name in of_step.names if name not in ("slice", "lift_fresh")] == ["copy_"]
    assert append.call_count == 2
    assert set(of_layer.names) <= {"clone", "_unsafe_view"}  # These flatten the stand-in's result.


@on_gpus(None)
@cache_kinds
@pytest.mark.parametrize("qkv_format", ["bshd", "thd"])
@torch.no_grad()
def test_growing_keys_keep_their_plan_and_replays(backend, device, is_paged, qkv_format):
    from triton import JITFunction

    module, cache = decoder(qkv_format, is_paged, half(device))
    qkv = decode_inputs(qkv_format, 3, dtype=half(device), device=device)

    def decode(steps):
        for _ in range(steps):
            cache.pre_step({"a": 1, "b": 1, "c": 1})
            out = module(*qkv, inference_params=cache)
        return out

    first = decode(3)
    with (
        patch.object(plan, "describe", side_effect=AssertionError("checked again")),
        patch.object(JITFunction, "run", side_effect=AssertionError("launched from Python")),
    ):
        torch.testing.assert_close(decode(30), first)  # All of its values are the same.


@given(
    st.lists(
        st.tuples(st.booleans(), st.dictionaries(st.integers(0, 3), st.sampled_from([0, 1, 1, 5])))
    )
)
def test_the_buffers_hold_each_step_whatever_came_before(updates):
    params = InferenceParams(3, 16, 1, 8, torch.float32, is_paged=True, page_size=2)
    cache = params._cache
    buffers = cache.buffers_on(CPU)
    for rewinds, step in (update for update in updates for _ in range(2)):
        if rewinds:
            params.rewind({name: min(n, 3) for name, n in params.sequences.items()})
        try:
            params.pre_step(step)
        except CacheFullError:
            continue
        spare, totals = [0] * (3 - len(step)), list(params.sequences.values())
        assert buffers.new_lengths(3).tolist() == [*step.values(), *spare]
        assert buffers.new_offsets(3).diff().tolist() == [*step.values(), *spare]
        assert buffers.total_lengths(3).tolist() == [*totals, *spare]
        places = [
            [(int(line[at // 2]) * 2 + at % 2, at) for at in range(total - new, total)]
            for line, new, total in zip(buffers.table, step.values(), totals, strict=False)
        ]
        nowhere = buffers.spare_row, 0
        packed = [place for of_sequence in places for place in of_sequence]
        firsts = [(*of_sequence, nowhere)[0] for of_sequence in places]
        for which in (ROWS, POSITIONS):
            for found, expected in (
                (buffers.of_packed(which, 20), packed),
                (buffers.of_padded(which, 3, 1)[:, 0], firsts),
            ):
                expected = expected + [nowhere] * (len(found) - len(expected))
                assert found.tolist() == [place[which] for place in expected]


@torch.no_grad()
def test_a_copy_has_views_of_its_own():
    (module, cache), qkv = decoder("bshd", True), decode_inputs("bshd", 1)
    cache.pre_step({"a": 1})
    module(*qkv, inference_params=cache)
    twin, qkv = pickle.loads(pickle.dumps(cache)), decode_inputs("bshd", 1)
    for each in (cache, twin):
        each.pre_step({"a": 1})
    assert torch.equal(*(module(*qkv, inference_params=each) for each in (twin, cache)))


@targets(None)
def test_slopes_and_sinks_are_made_once_and_serve_any_mode(backend, device, monkeypatch):
    module = DotProductAttention(7, 16, softmax_type="off-by-one", qkv_format="bshd")
    x = torch.randn(1, 5, 7, 16, dtype=half(device), device=device, requires_grad=True)
    with torch.inference_mode():
        expected = module(x, x, x, core_attention_bias_type="alibi")
    out = module(x, x, x, core_attention_bias_type="alibi")
    out.sum().backward()
    assert_near([out], [expected])
    monkeypatch.setattr(across, "attend", lambda request, _caller: request.q)
    with Ops() as ops:
        module(x, x, x, core_attention_bias_type="alibi")
    assert ops.names == ["view"]
