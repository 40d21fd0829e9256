"""Forks share pages, and each of them still gives what its whole sequence gives."""

import copy
import random
from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from attn_dispatch import CacheFullError, DotProductAttention, InferenceParams
from attn_dispatch.core.fp8 import E4M3, round_to_fp8
from attn_dispatch.nn import kv_cache, page_pool
from attn_dispatch.nn.shared_prefixes import choose_prefixes
from attn_dispatch.testing.accuracy import Reference
from tests.nn.test_cache_state import COPIES
from tests.nn.test_inference_params import Model
from tests.support import DATA
from tests.support.helpers import assert_acceptable, assert_near, half, on_gpus, targets
from tests.support.schedules import MAX_BATCH, cache_kinds, run_step, serve_at_random

CPU = torch.device("cpu")
ATTEND = DotProductAttention(1, 8, qkv_format="thd").eval()


@pytest.fixture
def _any_saving_pays(monkeypatch):
    monkeypatch.setattr(kv_cache, "MIN_SAVED_BYTES", 1)


def paging(page_size, pages=None):
    return {"is_paged": page_size is not None, "page_size": page_size, "total_num_pages": pages}


def small_cache(page_size=4, pages=None, sequences=4, dtype=torch.float32):
    return InferenceParams(sequences, 40, 1, 8, dtype, **paging(page_size, pages))


@torch.no_grad()
def feed(cache, step, x=None):
    cache.pre_step(step)
    x = torch.randn(sum(step.values()), 1, 8) if x is None else x
    return ATTEND(x, x, x, inference_params=cache)


def prefixes_of(cache):
    return cache._cache.buffers_on(CPU).prefix_lengths(len(cache.sequences)).tolist()


def assert_nothing_is_left(cache):
    cache.pre_step({})
    pool = cache._cache.pool
    assert sorted(pool.free_pages) == list(range(pool.pages))
    assert (cache.num_free_pages, pool._shares, pool._other_owners.any()) == (pool.pages, 0, False)
    for stores in cache._cache._layers.values():
        assert not any(store.rows[:-1].float().any() for store in stores)


KINDS = {
    "contiguous": (None, False, False),
    "pages_of_1": (1, False, False),
    "pages_of_4": (4, False, False),
    "pages_of_16": (16, False, False),
    "fp8_contiguous": (None, True, False),
    "fp8_paged": (16, True, False),
    "latent_contiguous": (None, False, True),
    "latent_paged": (16, False, True),
    "latent_fp8": (16, True, True),
}


def check_schedule(backend, device, kind, qkv_format, seed, steps, calls):
    page_size, fp8, is_latent = KINDS[kind]
    heads_kv, dim_k, dim_v = (1, 576, 512) if is_latent else (2, 64, 64)
    dtype, chunk = half(device), 40 if device == "cpu" else 700
    options = paging(page_size, page_size and 4 * chunk // page_size) | {"is_latent": is_latent}
    descale = torch.full((1,), 0.1, device=device)
    if fp8:
        options |= {"k_descale": 0.1, "v_descale": None if is_latent else 0.1}
    sizes = MAX_BATCH, 3 * chunk, heads_kv, dim_k
    cache = InferenceParams(*sizes, E4M3 if fp8 else dtype, dim_v, **options)
    module = DotProductAttention(
        4, (dim_k, dim_v), heads_kv, qkv_format=qkv_format, backend=backend
    )
    shapes = (4, dim_k), (heads_kv, dim_k), (heads_kv, dim_v)
    of_tokens, hints = [torch.empty(0, *x, dtype=dtype, device=device) for x in shapes], []

    def forward(q, k, v):
        out = module(q, k, k[..., :dim_v] if is_latent else v, inference_params=cache)
        hints.append(calls[-1].prefix_lengths is not None)
        return out

    for step, tokens in serve_at_random(cache, seed, steps, chunk):
        made = sum(step.values())
        of_tokens = [torch.cat((x, x.new_empty(made, *x.shape[1:]).normal_())) for x in of_tokens]
        fed = [tokens[name][len(tokens[name]) - new :] for name, new in step.items()]
        outs = run_step([[x[new] for x in of_tokens] for new in fed], qkv_format, forward, 1)
        for held, new, out in zip(tokens.values(), fed, outs, strict=True):
            if not new:
                continue
            q, k, v = of_tokens[0][new], of_tokens[1][held], of_tokens[2][held]
            whole = {"q": q[None], "k": k[None], "v": (k[..., :dim_v] if is_latent else v)[None]}
            for part in "kv" * fp8:
                whole |= {
                    part: round_to_fp8(whole[part], descale, E4M3),
                    f"{part}_descale": descale,
                }
            reference = Reference({**whole, "attn_mask_type": "causal_bottom_right"})
            assert_acceptable(reference.compare({"out": out.view(1, len(new), 4, dim_v)}))
    assert any(hints) == (page_size is not None)
    assert_nothing_is_left(cache)


@targets(None)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("qkv_format", "seed"), [("thd", 0), ("bshd", 1)])
@pytest.mark.usefixtures("_any_saving_pays")
@torch.no_grad()
def test_random_forks_equal_whole_sequences(backend, device, kind, qkv_format, seed, calls):
    check_schedule(backend, device, kind, qkv_format, seed, 16, calls)


@targets("triton")
@pytest.mark.parametrize("kind", ["pages_of_16", "fp8_paged"])
@pytest.mark.usefixtures("_any_saving_pays")
@torch.no_grad()
def test_random_forks_on_our_kernels(backend, device, kind, calls):
    check_schedule(backend, device, kind, "thd", 0, 8 if device == "cpu" else 30, calls)


@pytest.mark.parametrize("page_size", [None, 1, 2, 4, 16])
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_each_row_holds_its_token_or_zero_and_no_page_leaks(page_size, seed):
    cache = small_cache(page_size, page_size and 64 // page_size, sequences=6)
    inner, size, had_prefix = cache._cache, cache._cache.pool.page_size, False
    for step, tokens in serve_at_random(cache, seed, 150, 12):
        fed = [x for name, new in step.items() for x in tokens[name][len(tokens[name]) - new :]]
        x = torch.tensor(fed, dtype=torch.float32)[:, None, None].expand(-1, 1, 8) + 1
        inner.write(1, ATTEND, x, -x, len(step))
        table, expected, pages = inner.buffers_on(CPU).table.tolist(), {}, {}
        for (name, held), line in zip(tokens.items(), table, strict=False):
            pages[name] = line[: -(-len(held) // size)]
            assert not held or set(line) == set(pages[name])
            for at, token in enumerate(held):
                assert expected.setdefault(line[at // size] * size + at % size, token) == token
        keys, values = (store.rows[:-1, 0, 0] for store in inner._layers[1])
        assert (
            keys.tolist()
            == (-values).tolist()
            == [expected.get(n, -1) + 1 for n in range(len(keys))]
        )
        in_use = {page for line in pages.values() for page in line}
        assert sorted([*in_use, *inner.pool.free_pages]) == list(range(inner.pool.pages))

        groups = Counter()
        for (name, new), prefix in zip(step.items(), prefixes_of(cache), strict=True):
            assert not prefix or (new and prefix % size == 0 and prefix <= len(tokens[name]) - new)
            groups[tuple(pages[name][: prefix // size])] += 1
        assert all(members > 1 for shared, members in groups.items() if shared)
        readers = [np.array(pages[name], np.int32) for name, new in step.items() if new]
        saved = sum((members - 1) * len(shared) for shared, members in groups.items())
        assert inner.step.saved_reads == saved * size == choose_prefixes(readers)[1] * size
        had_prefix |= saved > 0
    assert had_prefix == (page_size is not None)
    assert_nothing_is_left(cache)


def test_a_page_is_copied_only_when_it_is_written_and_its_last_owner_writes_in_place():
    cache = small_cache(pages=5)
    feed(cache, {"a": 6})
    for parent, child in ("ab", "bc"):
        cache.fork(parent, child)
    assert (cache.sequences, cache.num_free_pages) == (dict.fromkeys("abc", 6), 3)
    for step, free in (
        ({"a": 0, "b": 0, "c": 0}, 3),
        ({"a": 1, "b": 0, "c": 0}, 2),
        ({"a": 1, "b": 1, "c": 1}, 1),
        ({"b": 1, "c": 1}, 2),
        ({"c": 0}, 3),
    ):
        feed(cache, step)
        assert cache.num_free_pages == free


def test_a_step_needs_room_for_its_copies_but_not_for_those_of_a_finished_owner():
    cache, x = small_cache(pages=2), torch.randn(7, 1, 8)
    feed(cache, {"a": 6}, x[:6])
    cache.fork("a", "b")
    before = repr(vars(cache._cache.pool))
    for step in ({"a": 1, "b": 1}, {"a": 0, "b": 1}):
        with pytest.raises(CacheFullError, match="need 3 pages"):
            cache.pre_step(step)
        assert repr(vars(cache._cache.pool)) == before
    torch.testing.assert_close(feed(cache, {"b": 1}, x[6:]), feed(small_cache(), {0: 7}, x)[6:])


def test_a_fork_in_a_contiguous_cache_counts_as_a_slot():
    cache = small_cache(None)
    feed(cache, {"a": 6, "empty": 0})
    cache.fork("a", "b")
    cache.fork("empty", "also empty")
    assert cache.num_free_pages == 2
    feed(cache, dict.fromkeys(cache.sequences, 1))
    assert cache.sequences == {"a": 7, "empty": 1, "b": 7, "also empty": 1}
    assert cache.num_free_pages == 0


@cache_kinds
def test_rewinding_erases_only_the_rows_that_nobody_holds(is_paged):
    cache = small_cache(8 if is_paged else None)
    feed(cache, {"a": 7})
    cache.fork("a", "b")
    keys = cache._cache._layers[1][0].rows
    for tokens, rows in (({"a": 5}, 7), ({"b": 3}, 4), ({"b": 4}, 2), ({"a": 2}, 0)):
        cache.rewind(tokens)
        assert int(keys[:-1, 0, 0].count_nonzero()) == rows


@cache_kinds
def test_beam_search_with_as_many_beams_as_the_cache_has_sequences(is_paged):
    cache, draw = small_cache(4 if is_paged else None, sequences=3), random.Random(0)
    beams = {0: torch.randn(5, 1, 8)}
    feed(cache, {0: 5}, beams[0])
    for step in range(1, 12):
        parents = draw.choices(list(beams), k=3)
        cache.pre_step(dict.fromkeys(parents, 0))
        names = [x if x not in parents[:n] else (step, n) for n, x in enumerate(parents)]
        for parent, name in zip(parents, names, strict=True):
            if name != parent:
                cache.fork(parent, name)
        x = torch.randn(3, 1, 8)
        beams = {name: torch.cat((beams[parents[n]], x[n, None])) for n, name in enumerate(names)}
        expected = [feed(small_cache(), {0: len(whole)}, whole)[-1] for whole in beams.values()]
        torch.testing.assert_close(feed(cache, dict.fromkeys(beams, 1), x), torch.stack(expected))
    assert_nothing_is_left(cache)


@cache_kinds
@pytest.mark.parametrize(
    ("parent", "child", "error", "words"),
    [
        ("a", "c", CacheFullError, "max_batch_size=2"),
        ("z", "c", ValueError, "parent is 'z'"),
        ("a", "b", ValueError, "child is 'b', which is in the cache"),
        ("a", "a", ValueError, "expected a new id"),
        ("a", torch.tensor(1), TypeError, "child is a tensor"),
        (["a"], "c", TypeError, "expected a hashable"),
    ],
)
@torch.no_grad()
def test_a_fork_that_is_refused_changes_nothing(is_paged, parent, child, error, words):
    cache, x = small_cache(4 if is_paged else None, sequences=2), torch.randn(9, 1, 8)
    out, before = feed(cache, {"a": 6, "b": 3}, x), repr(vars(cache._cache.pool))
    with pytest.raises(error, match=words):
        cache.fork(parent, child)
    assert repr(vars(cache._cache.pool)) == before
    assert torch.equal(ATTEND(x, x, x, inference_params=cache), out)


def test_a_fork_ends_the_step_and_a_child_that_is_left_out_is_finished():
    cache, x = small_cache(), torch.randn(1, 1, 8)
    feed(cache, {"a": 1})
    cache.fork("a", "b")
    with pytest.raises(ValueError, match="call pre_step"):
        ATTEND(x, x, x, inference_params=cache)
    cache.pre_step({"a": 0})
    assert (cache.sequences, cache._cache.pool._shares) == ({"a": 1}, 0)


@torch.no_grad()
def test_a_layer_that_is_allocated_after_a_fork_is_copied_too():
    cache, x = small_cache(), torch.randn(8, 1, 8)
    late = partial(
        DotProductAttention(1, 8, qkv_format="thd", layer_number=2), inference_params=cache
    )
    feed(cache, {"a": 0})
    cache.fork("a", "b")
    feed(cache, {"b": 6})
    late(*[x[:6]] * 3)
    cache.fork("b", "c")
    feed(cache, {"b": 1, "c": 1})
    expected = [feed(small_cache(), {0: 7}, x[[*range(6), last]])[-1] for last in (6, 7)]
    torch.testing.assert_close(late(*[x[6:]] * 3), torch.stack(expected))


@pytest.mark.parametrize("duplicate", ["deepcopy", "pickle", "torch_save"])
@pytest.mark.usefixtures("_any_saving_pays")
def test_a_copy_keeps_its_forks(duplicate):
    cache, x = small_cache(), torch.randn(3, 1, 8)
    feed(cache, {"a": 9})
    cache.fork("a", "b")
    feed(cache, {"a": 1, "b": 1})
    twin = COPIES[duplicate](cache)
    assert prefixes_of(twin) == [8, 8]
    cache.fork("b", "c")
    twin.fork("b", "c")
    twin, step = COPIES[duplicate](twin), dict.fromkeys("abc", 1)
    assert torch.equal(feed(twin, step, x), feed(cache, step, x))
    assert_nothing_is_left(twin)


@pytest.mark.parametrize("path", sorted(DATA.glob("released/*/cache_*.pt")), ids=lambda x: x.name)
@torch.no_grad()
def test_a_cache_of_an_earlier_release_may_be_forked(path):
    layer, rope, cache = torch.load(path, weights_only=False)
    forward, unforked = partial(layer, rotary_pos_emb=rope(16)), copy.deepcopy(cache)
    cache.fork("a", "b")
    cache.pre_step({"a": 1, "b": 1})
    unforked.pre_step({"a": 1})
    x = torch.randn(1, 16)
    expected = forward(x, inference_params=unforked).expand(2, 16)
    torch.testing.assert_close(forward(x.expand(2, 16), inference_params=cache), expected)
    assert not cache.is_latent
    assert_nothing_is_left(cache)


def saving_of(lines, prefixes):
    groups = Counter(tuple(line[:n]) for line, n in zip(lines, prefixes, strict=True))
    return sum((members - 1) * len(shared) for shared, members in groups.items())


@pytest.mark.parametrize("seed", range(5))
def test_no_other_groups_save_more_reads(seed):
    draw, pages = random.Random(seed), iter(random.Random(seed).sample(range(10**5), 1000))
    for _ in range(8):
        lines = [[]]
        for _ in range(5):
            parent = draw.choice(lines[-3:])
            kept = parent[: draw.choice([len(parent), draw.randint(0, len(parent))])]
            lines.append([*kept, *(next(pages) for _ in range(draw.choice([0, 1, 2, 9])))])
        draw.shuffle(lines)
        partings = [{0, *(len({*line} & {*other}) for other in lines)} for line in lines]
        prefixes, saved = choose_prefixes([np.array(line, np.int32) for line in lines])
        best = max(saving_of(lines, choice) for choice in product(*partings))
        assert saved == saving_of(lines, prefixes) == best


def test_groups_follow_the_tree_and_are_chosen_again_only_when_it_changes(monkeypatch):
    choices = []
    monkeypatch.setattr(
        page_pool, "choose_prefixes", lambda x: choices.append(x) or choose_prefixes(x)
    )
    cache = small_cache(2, sequences=6)
    feed(cache, {"a": 4})
    for child in "bc":
        cache.fork("a", child)
    feed(cache, {"a": 20, "b": 0, "c": 0})
    cache.fork("a", "d")
    everyone = dict.fromkeys("abcd", 1)
    for step, prefixes, chooses in (
        (everyone, [24, 4, 4, 24], True),
        (everyone, [24, 4, 4, 24], False),
        ({"new": 3, "d": 1, "c": 5, "b": 1, "a": 1}, [0, 24, 4, 4, 24], False),
        (everyone | {"d": 0}, [4, 4, 4, 0], True),
        ({"a": 1, "b": 0, "d": 0}, [0, 0, 0], True),
        ({"a": 1}, [0], False),
    ):
        choices.clear()
        cache.pre_step(step)
        assert (prefixes_of(cache), bool(choices)) == (prefixes, chooses)


@pytest.mark.parametrize(("spare_bytes", "is_passed"), [(0, True), (1, False)])
def test_the_hint_is_passed_only_if_it_saves_enough(spare_bytes, is_passed, calls, monkeypatch):
    cache = small_cache()
    monkeypatch.setattr(kv_cache, "MIN_SAVED_BYTES", 2 * 8 * (8 + 8) * 4 + spare_bytes)
    feed(cache, {"a": 9})
    for child in "bc":
        cache.fork("a", child)
    feed(cache, {"a": 1, "b": 1, "c": 1})
    assert prefixes_of(cache) == [8, 8, 8]
    assert (calls[-1].prefix_lengths is not None) == is_passed
    feed(cache, {"a": 1, "b": 1, "c": 0})
    assert calls[-1].prefix_lengths is None


def fork_both(model, parent, children):
    for cache, child in product((model.cache, model.twin), children):
        cache.fork(parent, child)


@targets(None)
@pytest.mark.usefixtures("_any_saving_pays")
@torch.no_grad()
def test_forks_add_one_graph_to_compiled_steps(backend, device, graphs, calls):
    model = Model(device, "thd", True)
    for number in (1, 2):
        model.cache.allocate_memory(number, device)
    compiled, hints = torch.compile(model.__call__, fullgraph=True, backend="aot_eager"), []
    x = model.begin({"a": 40})
    for cache in (model.cache, model.twin):
        model(x, cache)
    for children, names in [("", "a"), ("b", "ab"), ("cd", "dcab"), ("", "ac"), ("", "a")] * 2:
        fork_both(model, "a", children)
        x = model.begin(dict.fromkeys(names, 1))
        out = compiled(x, model.cache)
        hints.append(calls[-1].prefix_lengths is not None)
        assert_near([out], [model(x, model.twin)])
    assert hints == [False, True, True, True, False] * 2
    assert graphs() == 2


@on_gpus(None)
@pytest.mark.parametrize(
    ("kind", "captured_with_forks"),
    [("pages_of_16", True), ("pages_of_16", False), ("contiguous", True), ("fp8_paged", True)],
)
@pytest.mark.usefixtures("_any_saving_pays")
@torch.no_grad()
def test_one_cuda_graph_serves_every_mix_with_forks(backend, device, kind, captured_with_forks):
    (page_size, fp8, _), chunk, dtype = KINDS[kind], 300, half(device)
    cache = InferenceParams(4, 2000, 2, 64, E4M3 if fp8 else dtype, **paging(page_size))
    module = DotProductAttention(8, 64, 2, qkv_format="thd", backend=backend)
    static = torch.randn(4 * chunk, 12, 64, dtype=dtype, device=device)
    forward = partial(
        module, *static.split((8, 2, 2), 1), max_seqlen_q=chunk, inference_params=cache
    )

    cache.pre_step({"a": 40})
    forward()
    if captured_with_forks:
        cache.fork("a", "b")
    cache.pre_step({"a": 1, "b": 1})
    forward()
    replay, out = captured(forward)
    cache.reset()

    of_tokens, results = torch.randn(40 * 4 * chunk, 12, 64, dtype=dtype, device=device), []
    made = 0
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step, tokens in serve_at_random(cache, 0, 40, chunk):
            count = sum(step.values())
            static[:count], made = of_tokens[made : made + count], made + count
            replay()
            results.append((step, tokens, out[:count].clone()))
    finally:
        torch.cuda.set_sync_debug_mode("default")

    one = torch.ones(1, device=device)
    for step, tokens, found in results:
        for held, rows in zip(tokens.values(), found.split(list(step.values())), strict=True):
            if len(rows):
                q, k, v = of_tokens[held][None].split((8, 2, 2), 2)
                whole = {"q": q[:, -len(rows) :], "k": k, "v": v}
                for part in "kv" * fp8:
                    whole |= {part: round_to_fp8(whole[part], one, E4M3), f"{part}_descale": one}
                reference = Reference({**whole, "attn_mask_type": "causal_bottom_right"})
                assert_acceptable(reference.compare({"out": rows.view(1, -1, 8, 64)}))
    assert_nothing_is_left(cache)


def captured(forward):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = forward()
    return graph.replay, out


@on_gpus(None)
@torch.no_grad()
def test_a_fork_cannot_be_captured(backend, device):
    model = Model(device, "bshd", True)
    x = model.begin({"a": 1})
    model(x, model.cache)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1  # An empty graph would warn.
        with pytest.raises(RuntimeError, match="before each replay"):
            model.cache.fork("a", "b")
    assert model.cache.sequences == {"a": 1}
