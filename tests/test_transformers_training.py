"""Training transformers models: packed batches, autocast, recomputes, LoRA and compilers."""

import copy
from itertools import accumulate

import pytest
import torch
import transformers as hf

from attn_dispatch.bench import models
from attn_dispatch.integrations.transformers import documents
from tests.helpers import int32, targets
from tests.small_models import VOCABULARY, assert_same, batch, logits_and_gradients, twins

ROWS = ((7, 1, 1, 3), (2, 10))
SPELLINGS = {
    "defaults": {},
    "no_cache": {"use_cache": False},
    "all_ones": {"attention_mask": torch.ones(2, 12, dtype=torch.long), "use_cache": False},
    "offsets": {"cu_seq_lens_q": ..., "cu_seq_lens_k": ..., "max_length_q": 10, "max_length_k": 10},
}


def packed_batch(rows=ROWS, device="cpu", spelling="defaults"):
    positions = torch.tensor([[at for length in row for at in range(length)] for row in rows])
    inputs = {"input_ids": torch.randint(3, VOCABULARY, positions.shape), "position_ids": positions}
    for name, value in SPELLINGS[spelling].items():
        inputs[name] = int32([0, *accumulate(sum(rows, ()))]) if value is ... else value
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def each_alone(model, ids, lengths):
    def run():
        alone = [model(document[None]).logits[0] for document in ids.flatten().split(lengths)]
        return hf.modeling_outputs.CausalLMOutput(logits=torch.cat(alone).view(*ids.shape, -1))

    return logits_and_gradients(model, {}, run=run)


def assert_documents_are_apart(ours, eager, inputs, rows=ROWS, run=None):
    expected = each_alone(eager, inputs["input_ids"], sum(rows, ()))
    assert_same(logits_and_gradients(ours, inputs, run=run), expected)


@targets(None)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gpt2"])
def test_each_document_gives_what_it_gives_alone(backend, device, name, spelling, calls):
    assert_documents_are_apart(*twins(name, device), packed_batch(ROWS, device, spelling))
    assert [(call.params.qkv_format, call.params.batch_size) for call in calls] == [("thd", 6)] * 2


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_documents_in_an_encoder(name):
    assert_documents_are_apart(*twins(name), packed_batch(spelling="offsets"))


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_the_flattening_collator(name):
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": list(range(3, 3 + length))} for length in (9, 1, 4)])
    assert_documents_are_apart(*twins(name), inputs, [(9, 1, 4)])


@pytest.mark.parametrize("spelling", ["defaults", "no_cache", "all_ones"])
def test_documents_are_found_once_per_forward(spelling, monkeypatch):
    found, offsets = [], documents._offsets
    monkeypatch.setattr(documents, "_offsets", lambda x: found.append(x) or offsets(x))
    ours, _ = twins("llama", num_hidden_layers=3)
    if spelling != "defaults":
        ours.train().gradient_checkpointing_enable()
    logits_and_gradients(ours, packed_batch(spelling=spelling))
    assert len(found) == 1


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize(
    ("mask", "is_dense"),
    [
        ([1, 1, 1, 1, 1, 1, 1, 0, 0], False),
        ([0, 0, 1, 1, 1, 1, 1, 1, 1], False),
        ([0, 1, 1, 1, 0, 1, 1, 1, 0], False),
        ([1, 0, 1, 1, 1, 1, 0, 1, 1], True),
    ],
)
def test_documents_with_padding(mask, is_dense, has_offsets, calls):
    (ours, eager), mask = twins("llama"), torch.tensor([mask])
    positions = torch.zeros_like(mask).masked_scatter(
        mask == 1, int32([0, 1, 2, 0, 1, 2, 3]).long()
    )
    ids, count = torch.randint(3, VOCABULARY, (1, 9)), int(mask.sum())
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    if has_offsets:
        inputs["cu_seq_lens_q"] = int32([0, int(mask[0].nonzero()[3]), 9])
    expected = each_alone(eager, ids[mask == 1], (3, count - 3))
    assert_same(logits_and_gradients(ours, inputs, mask), expected)
    assert [call.hidden is not None for call in calls] == [is_dense] * 2


@pytest.mark.parametrize("spelling", ["no_cache", "offsets"])
def test_documents_under_a_mask_without_structure(spelling):
    rows = ((5, 3, 2, 2), (10, 2))  # each starts with a chunk, or ends within one
    assert_documents_are_apart(*twins("llama4_text"), packed_batch(rows, "cpu", spelling), rows)


@pytest.mark.parametrize("positions", [[4, 5, 9, 10, 30, 31], [0, 1, 2, 2, 2, 3]])
def test_positions_that_skip_or_stay_start_no_document(positions):
    inputs = {"input_ids": batch(length=6)["input_ids"], "position_ids": torch.tensor([positions])}
    assert_same(*(logits_and_gradients(model, inputs) for model in twins("llama")))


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


@targets(None)
@pytest.mark.parametrize(
    ("spelling", "checkpointed", "is_dense"),
    [
        ("defaults", False, False),
        ("no_cache", True, False),
        ("offsets", True, False),
        ("all_ones", True, True),
    ],
)
def test_one_graph_serves_every_packing(
    backend, device, spelling, checkpointed, is_dense, graphs, calls
):
    ours, eager = twins("llama", device)
    if checkpointed:
        ours.config.use_cache = False
        ours.train().gradient_checkpointing_enable()
    run = compiled(ours, device)
    for rows in (ROWS, ((3, 3, 6), (10, 1, 1)), ((12,), (12,)))[: 2 + (spelling != "offsets")]:
        assert_documents_are_apart(ours, eager, packed_batch(rows, device, spelling), rows, run)
    assert graphs() == 1
    assert {call.hidden is not None for call in calls} == {is_dense}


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


@pytest.mark.parametrize("name", ["train_packed", "train_sinks", "generate_static"])
def test_the_benchmark_compares_answers_before_times(name, monkeypatch):
    case = models.CASES[name]._replace(lengths=(9, 3))
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    changes = models.CHANGES[case.model] | sizes | {"num_attention_heads": 8, "head_dim": 8}
    monkeypatch.setitem(models.CHANGES, case.model, changes)
    monkeypatch.setattr(models, "_NEW_TOKENS", 2)
    assert set(models.compare(case, torch.device("cpu"), 1)) == {case.peer, "attn_dispatch"}
    wrong = case._replace(build=lambda *_: lambda: torch.randn(9))
    with pytest.raises(RuntimeError, match="differ"):
        models.compare(wrong, torch.device("cpu"), 1)
