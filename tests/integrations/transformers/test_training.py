"""Training transformers models: autocast, recomputes, adapters and compilers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

from attn_dispatch import use_backend
from tests.support.helpers import targets
from tests.support.packed_batches import (
    ROWS,
    assert_documents_are_apart,
    packed_batch,
)
from tests.support.small_models import assert_same, batch, logits_and_gradients, twins


@targets(None)
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "bloom"])
def test_autocast_errs_no_more_than_eager_attention(backend, device, name, calls):
    (ours, eager), inputs = twins(name, device), batch("left", device)
    exact = logits_and_gradients(eager, inputs, inputs["attention_mask"])
    errors = []
    for model in (ours, eager):
        run = torch.autocast(device, torch.bfloat16)(model.forward)
        results = logits_and_gradients(model, inputs, inputs["attention_mask"], run)
        errors.append(sum((x - y).norm() for x, y in zip(results, exact, strict=True)))
    assert errors[0] < 1.5 * errors[1]
    assert {call.q.dtype for call in calls} == {torch.bfloat16}


@targets(None)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_repeats_documents_and_dropout(backend, device, reentrant, calls):
    plain = twins("mistral", device, attention_dropout=0.3)[0].train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, results = packed_batch(ROWS, device, "all_ones"), []
    for model in (checkpointed, plain):
        torch.manual_seed(1)
        results.append(logits_and_gradients(model, inputs))
    assert_same(*results)
    assert [call.params.attention_dropout for call in calls] == [0.3] * 6


@targets("unfused")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_keeps_its_backend(backend, device, reentrant, ran):
    model, ids = twins("llama", device)[0].train(), batch("none", device)["input_ids"]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with use_backend(backend):
        loss = model(ids, labels=ids).loss
    with ThreadPoolExecutor() as other_thread:
        other_thread.submit(twins("llama", device)[0], ids).result()
    ran.clear()
    loss.backward()
    assert ran == [(backend, "forward"), (backend, "backward")] * 2


@pytest.mark.parametrize("method", ["lora", "prefix"])
def test_peft(method, ran):
    peft = pytest.importorskip("peft")
    config = {
        "lora": peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    }[method]
    inputs, results = batch("left"), []
    for model in twins("llama"):
        torch.manual_seed(1)
        if method == "lora":
            model.train().gradient_checkpointing_enable()
        adapted = peft.get_peft_model(model, config)
        results.append(logits_and_gradients(adapted, inputs, inputs["attention_mask"]))
    assert_same(*results)
    assert [which for _, which in ran].count("backward") == 2


def compiled(model, device, **options):
    return torch.compile(model, backend="inductor" if device == "cuda" else "aot_eager", **options)


@pytest.mark.usefixtures("_no_hub_kernels")
@targets(None)
@pytest.mark.parametrize(
    ("spelling", "checkpointed"),
    [("defaults", False), ("no_cache", True), ("offsets", True), ("all_ones", True)],
)
def test_one_graph_serves_every_packing(backend, device, spelling, checkpointed, graphs, calls):
    ours, eager = twins("llama", device)
    if checkpointed:
        ours.config.use_cache = False
        ours.train().gradient_checkpointing_enable()
    run = compiled(ours, device)
    for rows in (ROWS, ((3, 3, 6), (10, 1, 1)), ((12,), (12,)))[: 2 + (spelling != "offsets")]:
        assert_documents_are_apart(ours, eager, packed_batch(rows, device, spelling), rows, run)
    assert graphs() == 1
    assert {(call.params.qkv_format, call.params.mask_tensor) for call in calls} == {("thd", None)}


@pytest.mark.parametrize("name", ["gemma2", "bloom", "bert"])
def test_padded_batches_of_any_length_in_a_full_graph(name, graphs):
    ours, eager = twins(name)
    run = compiled(ours, "cpu", fullgraph=True, dynamic=True)
    for padding, length in (("left", 13), ("right", 11)):
        inputs = batch(padding, length=length)
        counted = inputs["attention_mask"]
        expected = logits_and_gradients(eager, inputs, counted)
        assert_same(logits_and_gradients(ours, inputs, counted, run), expected)
    assert graphs() == 1


@pytest.mark.usefixtures("_no_hub_kernels")
def test_layers_that_are_compiled_one_by_one_and_checkpointed(graphs):
    ours, eager = twins("llama")
    ours.train().gradient_checkpointing_enable()
    for layer in ours.model.layers:
        layer.forward = compiled(layer.forward, "cpu", fullgraph=True)
    for spelling in ("no_cache", "all_ones"):
        assert_documents_are_apart(ours, eager, packed_batch(spelling=spelling))


@targets(None)
def test_compiled_generation_with_a_static_cache(backend, device, graphs):
    (ours, eager), inputs = twins("llama", device), batch("left", device)
    config = hf.CompileConfig(fullgraph=True)
    if device == "cpu":
        config = hf.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    options = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None}
    tokens = ours.generate(
        **inputs, **options, cache_implementation="static", compile_config=config
    )
    assert torch.equal(tokens, eager.generate(**inputs, **options))
    assert graphs() == 1
