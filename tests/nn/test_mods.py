"""The modules with `score_mod`, `mask_mod` and `block_mask`, against the same as dense tensors."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from attn_dispatch import BlockMask, DotProductAttention, InferenceParams, MultiheadAttention
from tests.support.helpers import assert_near, int32, on_gpus, results_of, small_layer, targets
from tests.support.schedules import cache_kinds, lengths_of, run_schedule, tight_cache
from tests.support.spies import on_forward

LENGTH = 12
SCHEDULE = [{"a": 5, "b": 2}, {"b": 1, "a": 1}, {"c": 4, "a": 0, "b": 3}, {"a": 1, "c": 1}]


def in_chunks(b, h, q_idx, kv_idx):
    return (q_idx // 4 == kv_idx // 4) | (kv_idx == h)


def biased_by(table):
    """The query's own position counts too, so an error common to both indices would show."""
    return lambda score, b, h, q_idx, kv_idx: score + table[h, q_idx, kv_idx]


def new_table(device="cpu"):
    return torch.randn(4, LENGTH, LENGTH, device=device, requires_grad=True)


def as_tensors(table):
    heads, index = torch.arange(4)[:, None, None], torch.arange(LENGTH)
    return {
        "attention_mask": ~in_chunks(0, heads, index[:, None], index)[None].to(table.device),
        "core_attention_bias_type": "post_scale_bias",
        "core_attention_bias": table[None],
    }


def with_gradient_of(table, *arguments, **options):
    table.grad = None
    return [*results_of(*arguments, **options), table.grad]


@targets(None)
@pytest.mark.parametrize("way", ["mask_mod", "block_mask", "checkpointed", "compiled"])
def test_a_layer_applies_them_as_it_does_tensors(backend, device, way, graphs, calls):
    layer, table = small_layer(num_gqa_groups=2, device=device), new_table(device)
    x = torch.randn(2, LENGTH, 32, device=device)
    mask = BlockMask.from_mask_mod(in_chunks, LENGTH, LENGTH, num_heads=4, device=device)
    given = {"mask_mod": in_chunks} if way == "mask_mod" else {"block_mask": mask}
    given |= {"score_mod": biased_by(table)}
    given |= {"checkpoint_core_attention": way in ("checkpointed", "compiled")}
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compiled" else layer
    results = with_gradient_of(table, run, layer, x, **given)
    assert calls[0].mods is not None
    assert_near(results, with_gradient_of(table, layer, layer, x, **as_tensors(table)))


def test_packed_sequences_count_from_their_own_starts():
    layer, x = small_layer(attn_input_format="thd"), torch.randn(LENGTH, 32)
    run = partial(layer, score_mod=biased_by(new_table()), mask_mod=in_chunks)
    alone = [run(part, cu_seqlens_q=int32([0, len(part)])) for part in x.split((5, 7))]
    torch.testing.assert_close(run(x, cu_seqlens_q=int32([0, 5, LENGTH])), torch.cat(alone))


def test_a_decoders_cross_attention_gets_none_of_them(calls):
    layer, x = small_layer(layer_type="decoder"), torch.randn(2, LENGTH, 32)
    mask = BlockMask.from_mask_mod(in_chunks, LENGTH, LENGTH, num_heads=4)
    layer(x, encoder_output=x[:, :5], score_mod=biased_by(new_table()), block_mask=mask)
    assert [call.mods is not None for call in calls] == [True, False]


def test_a_replaced_child_need_not_know_them():
    layer, x = small_layer(), torch.randn(2, LENGTH, 32)
    attention = layer.self_attention
    for child in (attention, attention.core_attention):
        with patch.object(child, "forward", wraps=child.forward) as forward:
            layer(x)
        assert {"score_mod", "mask_mod", "block_mask"}.isdisjoint(forward.call_args.kwargs)


@targets(None, "triton")
@cache_kinds
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "thd"])
@torch.no_grad()
def test_cached_decoding_equals_the_whole_sequence(backend, device, is_paged, qkv_format):
    layer, table = small_layer(attn_input_format=qkv_format, device=device), new_table(device)
    layer.backend = backend
    run = partial(layer, score_mod=biased_by(table), mask_mod=in_chunks)
    cache = tight_cache(SCHEDULE, 4, 8, torch.float32, page_size=4 if is_paged else None)
    inputs = {x: [torch.randn(n, 32, device=device)] for x, n in lengths_of(SCHEDULE).items()}
    step = partial(run, inference_params=cache)
    for name, out in run_schedule(SCHEDULE, cache, qkv_format, inputs, step, spare=1).items():
        (x,) = inputs[name]
        if qkv_format == "thd":
            expected = run(x, cu_seqlens_q=int32([0, len(x)]).to(device))
        else:
            expected = run(x.unsqueeze(qkv_format.index("b"))).flatten(0, 1)
        assert_near([out], [expected])


@torch.no_grad()
def test_cross_attention_in_a_step_sees_the_queries_positions():
    cross = MultiheadAttention(32, 4, None, 0, attn_mask_type="no_mask", attention_type="cross")
    x, memory = torch.randn(2, LENGTH, 2, 32)
    run = partial(cross, encoder_output=memory, score_mod=biased_by(new_table()))
    cache, steps = InferenceParams(2, LENGTH, 4, 8, torch.float32), []
    for part in x.split((7, 1, 4)):
        cache.pre_step(dict.fromkeys("ab", len(part)))
        steps.append(run(part, mask_mod=in_chunks, inference_params=cache))
    assert_near([torch.cat(steps)], [run(x, mask_mod=in_chunks)])


class Decoder:
    """A layer with mods, whose cache has a prompt in it."""

    def __init__(self, device="cpu"):
        self.x, table = torch.randn(2, LENGTH, 32, device=device), new_table(device)
        self.cache = InferenceParams(2, LENGTH, 4, 8, torch.float32)
        whole = partial(small_layer(device=device), score_mod=biased_by(table), mask_mod=in_chunks)
        self.expected, self.step = whole(self.x), partial(whole, inference_params=self.cache)
        self.cache.pre_step({"a": 3, "b": 3})
        self.step(self.x[:, :3])

    def steps(self):
        """Yield each decode step's input and right output."""
        for at in range(3, LENGTH):
            self.cache.pre_step({"a": 1, "b": 1})
            yield self.x[:, at, None].clone(), self.expected[:, at, None]


@torch.no_grad()
def test_decode_steps_share_one_plan():
    decoder, plans = Decoder(), []
    with on_forward(lambda plan, _call: plans.append(plan)):
        for x, expected in decoder.steps():
            assert_near([decoder.step(x)], [expected])
    assert len(plans) > len(set(map(id, plans))) == 1


@torch.no_grad()
def test_decode_steps_share_one_graph(graphs):
    decoder = Decoder()
    compiled = torch.compile(decoder.step, fullgraph=True, backend="aot_eager")
    for x, expected in decoder.steps():
        assert_near([compiled(x)], [expected])
    assert graphs() == 1


@on_gpus(None)
@torch.no_grad()
def test_one_cuda_graph_follows_the_positions(backend, device):
    decoder, graph = Decoder(device), torch.cuda.CUDAGraph()
    steps = decoder.steps()
    static = next(steps)[0]
    decoder.step(static)
    with torch.cuda.graph(graph):
        out = decoder.step(static)
    for x, expected in steps:
        static.copy_(x)
        graph.replay()
        assert_near([out], [expected])


def test_no_gradient_reaches_a_table_through_a_cache():
    cache, q = InferenceParams(1, LENGTH, 4, 8, torch.float32), torch.randn(3, 1, 4, 8)
    cache.pre_step({"a": 3})
    core = DotProductAttention(4, 8)
    out = core(q, q, q, inference_params=cache, score_mod=biased_by(new_table()))
    with pytest.raises(RuntimeError, match="passes no gradients"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"block_mask": "any"}, ValueError, "pass the function as mask_mod"),
        ({"mask_mod": 3}, TypeError, "mask_mod is a int; expected a function"),
        ({"mask_mod": lambda b, h, q, kv: q > 0 and kv > 0}, NotImplementedError, "Python bool"),
        ({"score_mod": lambda graph, score, tensors: score}, TypeError, "a cuDNN graph"),
        ({"score_mod": lambda score, *rest: len(3)}, TypeError, "has no len"),
        ({"score_mod_tensors": {"cap": 1}}, ValueError, "score_mod is FlexAttention's"),
    ],
)
@torch.no_grad()
def test_a_refused_step_stores_nothing(given, error, words):
    cache = InferenceParams(2, LENGTH, 4, 8, torch.float32)
    cache.pre_step({"a": 3, "b": 3})
    with pytest.raises(error, match=words):
        small_layer()(torch.randn(2, 3, 32), inference_params=cache, **given)
    assert not cache._cache._layers


def test_transformer_engines_defaults_change_nothing():
    core, q = DotProductAttention(4, 8), torch.randn(3, 1, 4, 8)
    names = "score_mod", "score_mod_bprop", "score_mod_tensors", "score_mod_bprop_tensors"
    assert torch.equal(core(q, q, q, **dict.fromkeys(names)), core(q, q, q))
