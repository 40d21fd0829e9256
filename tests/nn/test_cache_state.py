"""A KV cache stays usable after an interrupt, and when it is copied or changes its grad mode."""

import copy
import io
import pickle
import sys
from contextlib import suppress
from itertools import count, product
from pathlib import Path

import pytest
import torch

from attn_dispatch import DotProductAttention, InferenceParams, RotaryPositionEmbedding, nn
from attn_dispatch.core.fp8 import E4M3
from tests.support.helpers import half, on_gpus, small_layer

SOURCES = str(Path(nn.__file__).parent)
ATTEND = DotProductAttention(1, 8, qkv_format="thd").eval()


def new_cache(dtype=torch.float32, heads=1, **options):
    options = {"is_paged": True, "page_size": 2, "total_num_pages": 8, **options}
    return InferenceParams(3, 12, heads, 8, dtype, **options)


def attend(cache, x):
    return ATTEND(x, x, x, inference_params=cache)


def used_cache(**options):
    """Its sequences hold NaN, which no later sequence may meet."""
    cache = new_cache(**options)
    cache.pre_step({"a": 5, "b": 4, "c": 3})
    attend(cache, torch.full((12, 1, 8), torch.nan))
    return cache


def is_interrupted(action, cache, line):
    """Raise KeyboardInterrupt before the given line that `action` runs in the modules' package."""
    lines = count()

    def trace(frame, event, _argument):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(SOURCES) else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action(cache)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def tensors_of(cache):
    (buffers,) = cache._cache._buffers.values()
    return [*(store.rows for store in cache._cache._layers[1]), buffers._words]


def assert_as_new(cache, new):
    """`new` is allocated, and has had no step."""
    assert (cache.sequences, cache.num_free_pages) == ({}, new.num_free_pages)
    assert all(map(torch.equal, tensors_of(cache), tensors_of(new)))
    cache.pre_step({"a": 6, "b": 6, "d": 4})
    assert (len(set(cache._cache.step.rows)), cache.num_free_pages) == (16, 0)


UPDATES = {
    "pre_step": lambda cache: cache.pre_step({"b": 2, "d": 3}),
    "rewind": lambda cache: cache.rewind({"a": 4, "c": 1}),
    "reset": lambda cache: cache.reset(),
    "allocate_memory": lambda cache: cache.allocate_memory(2, "cpu"),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("is_paged", [True, False])
def test_reset_repairs_an_interrupt_at_any_line(update, is_paged):
    used, new = used_cache(is_paged=is_paged), new_cache(is_paged=is_paged)
    new.allocate_memory(1, "cpu")
    for line in count():
        cache = copy.deepcopy(used)
        addresses = [x.data_ptr() for x in tensors_of(cache)]
        if not is_interrupted(update, cache, line):
            break
        cache.reset()
        assert [x.data_ptr() for x in tensors_of(cache)] == addresses
        assert_as_new(cache, new)
    assert line > 10


@pytest.mark.parametrize(
    "update",
    [
        lambda cache: cache.fork("b", "c"),
        lambda cache: cache.pre_step({"a": 1, "b": 2}),
        lambda cache: cache.rewind({"a": 4, "b": 1}),
    ],
    ids=["fork", "pre_step", "rewind"],
)
def test_an_interrupt_among_forks_changes_nothing_or_stops_steps_until_a_reset(update):
    used, done, new = new_cache(), new_cache(), new_cache()
    for cache in (used, done):
        cache.pre_step({"a": 5})
        attend(cache, torch.full((5, 1, 8), torch.nan))
        cache.fork("a", "b")
        cache.pre_step({"a": 0, "b": 0})
    update(done)
    new.allocate_memory(1, "cpu")
    for line in count():
        if not is_interrupted(update, cache := copy.deepcopy(used), line):
            break
        if cache._cache.pool.is_changing:
            with pytest.raises(RuntimeError, match="interrupted halfway"):
                cache.fork("a", "d")
        else:
            assert cache.sequences in (used.sequences, done.sequences)
        cache.reset()
        assert_as_new(cache, new)
    assert line > 10


def half_updated(cache):
    def fail(_changes, _device):
        raise KeyboardInterrupt

    cache._cache._change_rows = fail
    with suppress(KeyboardInterrupt):
        cache.pre_step({"b": 2, "d": 3})
    del cache._cache._change_rows
    return cache


def test_the_repair_may_be_interrupted_too():
    broken, new = half_updated(used_cache()), new_cache()
    new.allocate_memory(1, "cpu")
    for line in count():
        if not is_interrupted(UPDATES["reset"], cache := copy.deepcopy(broken), line):
            break
        cache.reset()
        assert_as_new(cache, new)
    assert line > 10


@pytest.mark.parametrize("dtype", [torch.float32, E4M3], ids=str)
def test_a_half_updated_cache_refuses_steps_until_it_is_reset(dtype):
    cache, new, x = half_updated(used_cache(dtype=dtype)), new_cache(dtype), torch.randn(5, 1, 8)
    for use in (UPDATES["pre_step"], UPDATES["rewind"], lambda cache: attend(cache, x)):
        with pytest.raises(RuntimeError, match=r"interrupted halfway: call reset\(\)"):
            use(cache)
    cache.reset()
    for each in (cache, new):
        each.pre_step({"a": 3, "b": 2})
    assert torch.equal(attend(cache, x), attend(new, x))


@on_gpus(None)
@torch.inference_mode()
def test_a_cuda_graph_outlives_a_copy_and_a_repair(backend, device):
    x = torch.randn(2, 1, 8, dtype=half(device), device=device)
    cache = new_cache(x.dtype)
    cache.pre_step({"a": 1, "c": 1})
    expected = attend(cache, x)
    cache, graph = copy.deepcopy(cache), torch.cuda.CUDAGraph()
    attend(cache, x)
    with torch.cuda.graph(graph):
        out = attend(cache, x)
    half_updated(cache).reset()
    cache.pre_step({"e": 1, "f": 1})
    graph.replay()
    assert torch.equal(out, expected)


def saved_and_loaded(value, device=None):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, device, weights_only=False)


COPIES = {
    "itself": lambda value: value,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch_save": saved_and_loaded,
}


@pytest.mark.parametrize(
    ("duplicate", "dtype"),
    [*product(COPIES, [torch.float32]), ("deepcopy", E4M3), ("torch_save", E4M3)],
    ids=str,
)
def test_a_cache_is_made_copied_and_used_in_any_modes(duplicate, dtype):
    layer, x, angles = small_layer(), torch.randn(1, 6, 32), RotaryPositionEmbedding(8)(6)

    def generate(made, copied, used, duplicate):
        with made():
            cache = new_cache(dtype, heads=4)
            cache.pre_step({"a": 4})
            layer(x[:, :4], rotary_pos_emb=angles, inference_params=cache)
        with copied():
            cache = duplicate(cache)
        with used():
            cache.rewind({"a": 1})
            cache.pre_step({"a": 3})
            out = layer(x[:, 3:], rotary_pos_emb=angles, inference_params=cache)
            cache.reset()
        return out

    expected = generate(*[torch.no_grad] * 3, COPIES["itself"])
    for modes in product((torch.inference_mode, torch.no_grad), repeat=3):
        assert torch.equal(generate(*modes, COPIES[duplicate]), expected)


@torch.no_grad()
def test_a_layer_and_its_cache_may_be_copied_within_a_step():
    layer, cache, x = small_layer(), new_cache(heads=4), torch.randn(1, 4, 32)
    cache.pre_step({"a": 4})
    expected = layer(x, inference_params=cache)
    twin, its_cache = copy.deepcopy((layer, cache))
    assert torch.equal(twin(x, inference_params=its_cache), expected)


@on_gpus(None)
def test_a_cache_is_loaded_onto_another_device(backend, device):
    cache, x = new_cache(), torch.randn(5, 1, 8)
    cache.pre_step({"a": 4})
    attend(cache, x[:4])
    with torch.inference_mode():
        moved = saved_and_loaded(cache, device)
    for each in (cache, moved):
        each.pre_step({"a": 1})
    torch.testing.assert_close(attend(moved, x[4:].to(device)).cpu(), attend(cache, x[4:]))
