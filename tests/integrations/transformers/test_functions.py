"""Rules that are no band reach the layers as one block mask, where a fused kernel would take it."""

from contextlib import contextmanager
from dataclasses import replace
from inspect import signature
from unittest.mock import patch

import pytest
import torch
from transformers import masking_utils as rules

from attn_dispatch import BlockMask, Platform, use_backend
from attn_dispatch.core.mods import lowering
from attn_dispatch.integrations.transformers import functions, masks
from attn_dispatch.selection import matrix
from tests.integrations.transformers.test_masks import (
    BLOCKS,
    CAUSAL,
    CONFIG,
    LENGTH,
    OTHERS,
    PADDING,
    mask_for,
    visible_to_attention,
)
from tests.support.helpers import HAS_GPU, targets
from tests.support.packed_batches import ROWS, each_alone, packed_batch
from tests.support.small_models import (
    IMAGE,
    IMAGE_TOKENS,
    assert_same,
    batch,
    logits_and_gradients,
    twins,
)
from tests.support.spies import on_forward

MODELS = ("llama4_text", "gemma3", "paligemma")
HAS_STATIC_CHUNKS = "block_sequence_ids" in signature(rules.create_chunked_causal_mask).parameters
NO_STATIC_CHUNKS = "this transformers cannot generate with chunks and a static cache"
UNTRACEABLE = {
    "a_slice": lambda b, h, q, k: (k <= q) | (BLOCKS[b].sum() > k),
    "a_list": lambda b, h, q, k: torch.stack([k <= q, k < 2]).any(0),
    "an_unknown_op": lambda b, h, q, k: torch.gcd(q, k) <= 1,
}


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """A CPU takes functions too, though it has no fused kernel for them."""
    real = masks.takes_functions
    monkeypatch.setattr(masks, "takes_functions", lambda x: str(x) == "cpu" or real(x))


as_on_a_gpu = pytest.mark.usefixtures("_as_on_a_gpu")


@contextmanager
def only_functions(calls):
    """Fail if a dense mask is made, or if no call has a block mask."""
    calls.clear()
    with patch.object(rules, "sdpa_mask", None):
        yield
    assert any(call.mods is not None and call.mods.block_size for call in calls)
    assert all(call.hidden is None and call.bias is None for call in calls)


def inputs_for(name, padding="none", device="cpu"):
    """Each row of a model that sees images has one, which starts after the left padding."""
    inputs = batch(padding, device, length=16, vocabulary=IMAGE)
    inputs = {key: x[:2] for key, x in inputs.items()}
    if name == "llama4_text":
        return inputs
    inputs["input_ids"][:, 6 : 6 + IMAGE_TOKENS] = IMAGE
    is_suffix = (torch.arange(16, device=device) > 10).expand(2, -1)
    kinds = inputs["input_ids"] == IMAGE if name == "gemma3" else is_suffix
    pixels = torch.randn(2, 3, 8, 8, device=device)
    return inputs | {"token_type_ids": kinds.long(), "pixel_values": pixels}


@as_on_a_gpu
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize("name", OTHERS)
def test_any_rule_hides_what_its_tensor_would(name, padding, calls):
    given = {"attention_mask": PADDING[padding]}
    with only_functions(calls):
        visible = visible_to_attention(mask_for(OTHERS[name], **given))
    assert torch.equal(visible, mask_for(OTHERS[name], "sdpa", **given))


@as_on_a_gpu
@pytest.mark.parametrize("keyword", ["or_mask_function", "and_mask_function"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_users_own_function_sees_head_0(keyword, is_compiled, calls, graphs):
    def mask_of(config):
        own = {keyword: lambda b, h, q, k: (q + k + h + b) % 3 == 0}
        return rules.create_causal_mask(config, torch.zeros(2, LENGTH, 1), None, None, **own)

    def visible():
        return visible_to_attention(mask_of(ours))

    ours, sdpa = (type(CONFIG)(attn_implementation=x) for x in ("attn_dispatch", "sdpa"))
    with only_functions(calls):
        found = (
            torch.compile(visible, fullgraph=True, backend="eager") if is_compiled else visible
        )()
    assert torch.equal(found, mask_of(sdpa))
    assert not calls[0].mods.mask.depends_on("h")


@as_on_a_gpu
@pytest.mark.parametrize("name", UNTRACEABLE)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_rule_that_cannot_be_compiled_gets_a_tensor(name, is_compiled, calls, graphs):
    def visible():
        return visible_to_attention(mask_for(UNTRACEABLE[name], use_vmap=True))

    found = (torch.compile(visible, fullgraph=True, backend="eager") if is_compiled else visible)()
    assert torch.equal(found, mask_for(UNTRACEABLE[name], "sdpa", use_vmap=True))
    assert calls[0].mods is None


@as_on_a_gpu
def test_a_rule_that_cannot_be_compiled_is_not_traced_in_each_pass():
    mask_for(UNTRACEABLE["an_unknown_op"])
    with patch.object(lowering, "_traced") as traced:
        assert mask_for(UNTRACEABLE["an_unknown_op"]).function is None
    assert not traced.called


@as_on_a_gpu
def test_an_unknown_hint_gets_a_tensor():
    assert mask_for(OTHERS["chunks"], dilation=2).function is None


@as_on_a_gpu
@pytest.mark.parametrize("use_vmap", [False, True])
def test_a_model_that_needs_the_tensor_finds_eager_attentions(use_vmap, graphs):
    given = {"attention_mask": PADDING["left"], "use_vmap": use_vmap}
    given |= {"q_length": 4, "q_offset": LENGTH - 4}
    ours, eager = (mask_for(OTHERS["chunks"], way, **given) for way in ("attn_dispatch", "eager"))
    assert ours.function is not None
    assert torch.equal(ours + 0, eager)
    assert torch.equal(visible_to_attention(ours[:, :, 1::2], 2), eager[:, :, 1::2] == 0)
    assert (ours.to("meta") + 0).is_meta
    assert ours.to("meta").function.block_mask.device.type == "meta"

    def in_a_graph():
        return mask_for(OTHERS["chunks"], **given) + 0

    assert torch.equal(torch.compile(in_a_graph, fullgraph=True, backend="eager")(), eager)


@as_on_a_gpu
def test_a_mask_for_one_query_serves_many():
    ours, sdpa = (
        mask_for(lambda b, h, q, k: k % 2 == b, way, q_length=1)
        for way in ("attn_dispatch", "sdpa")
    )
    assert torch.equal(visible_to_attention(ours), sdpa.expand(-1, -1, LENGTH, -1))


@as_on_a_gpu
def test_the_mask_does_not_follow_later_changes_to_its_inputs():
    blocks, offset, tokens = BLOCKS.clone(), torch.tensor(1), PADDING["right"].clone()
    rule = rules.or_masks(CAUSAL, rules.blockwise_overlay(blocks))
    given = {"q_length": 1, "q_offset": offset, "attention_mask": tokens}
    ours, expected = mask_for(rule, **given), mask_for(rule, "sdpa", **given)
    blocks.zero_(), offset.add_(5), tokens.logical_not_()
    assert torch.equal(visible_to_attention(ours, 1), expected)


@as_on_a_gpu
@targets(None)
@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("name", MODELS)
def test_models_match_eager_attention(backend, device, name, padding, calls):
    (ours, eager), inputs = twins(name, device), inputs_for(name, padding, device)
    with only_functions(calls):
        results = logits_and_gradients(ours, inputs, inputs["attention_mask"])
    assert_same(results, logits_and_gradients(eager, inputs, inputs["attention_mask"]))


@as_on_a_gpu
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_all_layers_and_their_recomputes_share_one_block_mask(is_reentrant, calls):
    (ours, eager), inputs = twins("llama4_text"), inputs_for("llama4_text", "right")
    ours.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    with (
        only_functions(calls),
        patch.object(BlockMask, "from_mask_mod", wraps=BlockMask.from_mask_mod) as built,
    ):
        results = logits_and_gradients(ours, inputs, inputs["attention_mask"])
    assert (built.call_count, len(calls)) == (1, 4)
    assert_same(results, logits_and_gradients(eager, inputs, inputs["attention_mask"]))


@as_on_a_gpu
@targets(None)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", MODELS)
def test_generate(backend, device, name, cache, calls):
    if (name, cache) == ("llama4_text", "static") and not HAS_STATIC_CHUNKS:
        pytest.skip(NO_STATIC_CHUNKS)
    (ours, eager), inputs = twins(name, device), inputs_for(name, "left", device)
    options = {"min_new_tokens": 7, "max_new_tokens": 7, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"cache_implementation": cache}
    with only_functions(calls):
        logits = ours.generate(**inputs, **options).logits
    assert_same(logits, eager.generate(**inputs, **options).logits)


@as_on_a_gpu
@torch.no_grad()
def test_steps_over_a_full_window_share_a_plan():
    ours, plans = twins("llama4_text")[0], []
    cache = ours(**inputs_for("llama4_text"), use_cache=True).past_key_values
    with on_forward(lambda plan, _call: plans.append(plan)):
        for _ in range(4):
            ours(torch.full((2, 1), 5), past_key_values=cache)
    assert len(plans) > len(set(map(id, plans))) == 1


@as_on_a_gpu
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q"])
@torch.no_grad()
def test_packed_documents_join_the_function(told_by, use_cache, calls):
    """One chunk holds each row, as chunks need not start anew with a document."""
    (ours, eager), inputs = twins("llama4_text", attention_chunk_size=64), packed_batch()
    if told_by == "cu_seq_lens_q":
        inputs[told_by] = torch.tensor([0, *sum(ROWS, ())]).cumsum(0)
    with only_functions(calls):
        logits = ours(**inputs, use_cache=use_cache).logits
    with torch.enable_grad():
        assert_same([logits], each_alone(eager, inputs["input_ids"], sum(ROWS, ()))[:1])


@as_on_a_gpu
@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiled_training_takes_new_lengths(part, calls, graphs):
    ours, eager = twins("llama4_text")
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (12, 17, 21):
        inputs = batch("left", length=length) | {"use_cache": False}
        with only_functions(calls):
            results = logits_and_gradients(ours, inputs, inputs["attention_mask"])
        assert_same(results, logits_and_gradients(eager, inputs, inputs["attention_mask"]))
        if length == 17:
            made = graphs()
    assert graphs() == made


@as_on_a_gpu
@pytest.mark.parametrize("use_cache", [False, True])
def test_compiled_packing(use_cache, calls, graphs):
    (ours, eager), inputs = twins("llama4_text", attention_chunk_size=64), packed_batch()
    run = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with only_functions(calls):
        logits = run(**inputs, use_cache=use_cache).logits.detach()
    assert_same([logits], each_alone(eager, inputs["input_ids"], sum(ROWS, ()))[:1])


@pytest.mark.skipif(HAS_GPU, reason="Triton runs on a CPU only in its interpreter")
@torch.no_grad()
def test_compiled_code_asks_what_serves_the_device(calls, graphs):
    ours, inputs = twins("llama4_text", num_hidden_layers=1)[0], inputs_for("llama4_text")
    run = torch.compile(ours, fullgraph=True, backend="eager")
    expected = run(**inputs).logits
    assert calls[0].mods is None
    with only_functions(calls), use_backend("triton"):
        assert_same([run(**inputs).logits], [expected])


@as_on_a_gpu
@torch.no_grad()
def test_compiled_image_blocks(calls, graphs):
    (ours, eager), inputs = twins("gemma3"), inputs_for("gemma3")
    del inputs["pixel_values"]
    with only_functions(calls):
        logits = torch.compile(ours, fullgraph=True, backend="eager")(**inputs).logits
    assert_same([logits], [eager(**inputs).logits])


@as_on_a_gpu
@pytest.mark.skipif(not HAS_STATIC_CHUNKS, reason=NO_STATIC_CHUNKS)
@torch.no_grad()
def test_a_static_caches_steps_share_a_graph(calls, graphs):
    (ours, eager), inputs = twins("llama4_text"), inputs_for("llama4_text", "left")
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static"}
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    with only_functions(calls):
        logits = ours.generate(**inputs, **options).logits
    assert_same(logits, eager.generate(**inputs, **options).logits)
    assert graphs() <= 3


@torch.no_grad()
def test_a_cpu_keeps_the_tensor_and_its_fused_kernel(ran):
    twins("llama4_text")[0](**inputs_for("llama4_text"))
    assert set(ran) == {("flash_torch", "forward")}


def test_functions_need_a_fused_backend_that_may_run(monkeypatch):
    gpu = replace(Platform.current("cpu"), device="cuda", sm=90)
    monkeypatch.setattr(Platform, "current", lambda _device: gpu)
    monkeypatch.setattr(matrix, "platform_objections", lambda *_: ())
    monkeypatch.setattr(functions, "_fuses_masks", functions._fuses_masks.__wrapped__)
    for forced, expected in ((None, True), ("triton", True), ("flash", False), ("unfused", False)):
        with use_backend(forced):
            assert functions.takes_functions("cuda") == expected
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "triton,hopper")
    assert not functions.takes_functions("cuda")


@targets("triton")
def test_the_kernels_run_a_models_rule(backend, device, calls):
    (ours, eager), inputs = twins("gemma3", device), inputs_for("gemma3", "left", device)
    with only_functions(calls), use_backend(backend):
        results = logits_and_gradients(ours, inputs, inputs["attention_mask"])
    assert_same(results, logits_and_gradients(eager, inputs, inputs["attention_mask"]))
