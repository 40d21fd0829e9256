"""Masks and documents are worked out ahead of the layers, however those are compiled."""

import pytest
import torch
import transformers as hf
from torch.overrides import TorchFunctionMode

from attn_dispatch.integrations.transformers import attention, set_position_packing
from tests.support.packed_batches import (
    ROWS,
    SPELLINGS,
    assert_documents_are_apart,
    each_alone,
    packed_batch,
)
from tests.support.small_models import assert_same, batch, logits_and_gradients, twins

pytestmark = pytest.mark.usefixtures("_no_hub_kernels")

PACKINGS = (ROWS, ((10, 1, 1), (3, 3, 6)), ((5, 7), (12,)), ((2,) * 6, (4, 4, 4)))
ONES, COUNTED = torch.ones(3, 12, dtype=torch.long), torch.arange(12)[None]
PLAIN = (
    {},
    {"attention_mask": ONES},
    {"position_ids": COUNTED},
    {"attention_mask": ONES, "position_ids": COUNTED},
)
MASK_WORK = ("document_", "cumsum", "arange", "invert")


class Compiler:
    """A backend that runs graphs as they are, and keeps their code."""

    def __init__(self):
        self.code = []

    def __call__(self, graph, _inputs):
        self.code.append(graph.print_readable(print_output=False))
        return graph

    def blocks(self, model, **options):
        for block in model.modules():
            if isinstance(block, hf.GradientCheckpointingLayer):
                block.compile(backend=self, fullgraph=True, **options)
        return model

    def whole(self, model):
        return torch.compile(model, backend=self, fullgraph=True)

    def inlined(self, model):
        """The model's hooks are part of this graph, so they cannot read a value."""
        return torch.compile(lambda **inputs: model(**inputs), backend=self, fullgraph=True)

    def mentions(self, *words):
        return any(word in code for code in self.code for word in words)


@pytest.fixture
def compiler(graphs):
    return Compiler()


def llamas(mode="no_cache", device="cpu", **changes):
    ours, eager = twins("llama", device, use_cache=mode == "cache", **changes)
    if mode == "checkpointed":
        ours.train().gradient_checkpointing_enable()
    return ours, eager


def forms(calls):
    return {(x.params.qkv_format, x.params.has_seqlens, x.params.mask_tensor) for x in calls}


def assert_as_eager(ours, eager, inputs, run=None):
    counted = inputs.get("attention_mask")
    expected = logits_and_gradients(eager, inputs, counted)
    assert_same(logits_and_gradients(ours, inputs, counted, run), expected)


@pytest.mark.parametrize("mode", ["cache", "no_cache", "checkpointed"])
def test_plain_attention_stays_plain_in_compiled_blocks(mode, compiler, calls):
    ours, eager = llamas(mode)
    compiler.blocks(ours)
    for extra in PLAIN:
        assert_as_eager(ours, eager, {"input_ids": batch()["input_ids"], **extra})
    assert forms(calls) == {("bhsd", False, None)}
    assert not compiler.mentions(*MASK_WORK)
    # With a cache, transformers' own code tells the layers apart.
    assert len(compiler.code) == (2 if mode == "cache" else 1)


@pytest.mark.parametrize("mode", ["cache", "no_cache", "checkpointed"])
def test_plain_attention_stays_plain_in_a_whole_graph(mode, compiler, calls):
    ours, eager = llamas(mode, num_hidden_layers=1)
    run = compiler.whole(ours)
    for extra in (PLAIN[0], PLAIN[3]):
        assert_as_eager(ours, eager, {"input_ids": batch()["input_ids"], **extra}, run)
    assert forms(calls) == {("bhsd", False, None)}
    assert not compiler.mentions("document_")


def test_a_graph_for_ones_never_takes_padding_and_one_for_padding_takes_ones(compiler, calls):
    ours, eager = llamas(num_hidden_layers=1)
    run, inputs = compiler.whole(ours), batch()
    for padding in ("none", "left", "none", "right"):
        inputs["attention_mask"].copy_(batch(padding)["attention_mask"])
        assert_as_eager(ours, eager, inputs, run)
    assert [call.params.mask_tensor for call in calls] == [None, "padding", "padding", "padding"]
    assert len(compiler.code) == 2


def test_a_graph_for_plain_positions_never_takes_packed_ones(compiler, calls):
    ours, eager = llamas(num_hidden_layers=1)
    run = compiler.whole(ours)
    for rows in (((12,), (12,)), *PACKINGS[:2]):
        assert_documents_are_apart(ours, eager, packed_batch(rows), rows, run)
    assert [call.params.qkv_format for call in calls] == ["bhsd", "thd", "thd"]
    assert len(compiler.code) == 2


@pytest.mark.parametrize("mode", ["no_cache", "checkpointed"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_compiled_blocks_share_one_graph_for_every_packing(spelling, mode, compiler, calls):
    ours, eager = llamas(mode)
    compiler.blocks(ours, dynamic=False if mode == "checkpointed" else None)
    for rows in PACKINGS:
        assert_documents_are_apart(ours, eager, packed_batch(rows, "cpu", spelling), rows)
    assert forms(calls) == {("thd", True, None)}
    assert not compiler.mentions(*MASK_WORK)
    assert len(compiler.code) == 1


@pytest.mark.parametrize("name", ["gpt2", "bert", "gpt_bigcode"])
def test_other_models_in_compiled_blocks(name, compiler, calls):
    ours, eager = twins(name, use_cache=False)
    compiler.blocks(ours)
    assert_as_eager(ours, eager, batch("none"))
    assert_as_eager(ours, eager, batch("right"))
    assert_documents_are_apart(ours, eager, packed_batch(spelling="all_ones"))
    assert forms(calls) == {("bhsd", False, None), ("bhsd", True, None), ("thd", True, None)}
    assert not compiler.mentions(*MASK_WORK)


def test_a_model_within_a_larger_graph_needs_no_dense_mask(compiler, calls):
    ours, eager = llamas("checkpointed", num_hidden_layers=1)
    run = compiler.inlined(ours)
    assert_as_eager(ours, eager, {"input_ids": batch()["input_ids"]}, run)
    assert forms(calls) == {("bhsd", False, None)}
    calls.clear()
    inputs = packed_batch(spelling="all_ones")
    assert_documents_are_apart(ours, eager, inputs, run=run)
    mask = torch.tensor([[1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0], [1] * 6 + [0] + [1] * 5])
    inputs["attention_mask"] = mask
    expected = logits_and_gradients(ours, inputs, mask)
    assert_same(logits_and_gradients(ours, inputs, mask, run), expected)
    assert forms(calls) == {("thd", True, "padding")}
    assert len(compiler.code) == 2


def test_documents_in_a_graph_whose_batch_size_is_dynamic_only_for_the_tokens(compiler):
    (ours, eager), inputs = llamas("cache", num_hidden_layers=1), packed_batch()
    torch._dynamo.maybe_mark_dynamic(inputs["input_ids"], 0)
    assert_documents_are_apart(ours, eager, inputs, run=compiler.whole(ours))


def test_a_graph_finds_the_longest_document_once(compiler, calls):
    ours, eager = llamas()
    inputs = packed_batch(spelling="offsets")
    del inputs["max_length_q"], inputs["max_length_k"]
    assert_documents_are_apart(ours, eager, inputs, run=compiler.whole(ours))
    assert forms(calls) == {("thd", True, None)}
    assert compiler.code[0].count("= torch.ops.attn_dispatch.document_offsets") == 1


def test_lora_in_compiled_blocks(compiler, calls):
    peft = pytest.importorskip("peft")
    models = []
    for model in llamas():
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
        )
        models.append(peft.get_peft_model(model, config))
    compiler.blocks(models[0])
    assert_as_eager(*models, batch())
    assert forms(calls) == {("bhsd", False, None)}


@pytest.mark.parametrize("way", ["hook", "patch"])
def test_positions_that_are_added_after_our_hook_count(way, compiler, calls):
    (ours, eager), inputs = llamas(), packed_batch(spelling="all_ones")
    added, forward = {"position_ids": inputs.pop("position_ids")}, ours.model.forward
    if way == "hook":
        ours.model.register_forward_pre_hook(lambda _, x, kw: (x, kw | added), with_kwargs=True)
    else:
        ours.model.forward = lambda **keywords: forward(**keywords | added)
    assert_documents_are_apart(compiler.blocks(ours), eager, inputs)
    assert forms(calls) == {("thd", True, None)}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_fails_tells_nothing_about_the_next(error):
    def fail(*_):
        raise error

    (ours, eager), inputs = llamas("cache"), packed_batch()
    with ours.model.layers[0].register_forward_pre_hook(fail), pytest.raises(error):
        ours(inputs["input_ids"])
    logits = ours.lm_head(ours.model.forward(**inputs).last_hidden_state)
    assert_same([logits], each_alone(eager, inputs["input_ids"], sum(ROWS, ()))[:1])


class TensorWork(TorchFunctionMode):
    """Collects the names of the functions that return a tensor."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) or func.__name__ in ("tolist", "item", "__bool__"):
            self.names.add(func.__name__)
        return result


def wrap_attention(monkeypatch, around):
    def wrapped(*args, **kwargs):
        with around():
            return attention.attention_forward(*args, **kwargs)

    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "attn_dispatch", wrapped)


def run_everyday_batches(model, device):
    for padding in ("none", "right", "left"):
        model(**batch(padding, device))
    for spelling in SPELLINGS:
        model(**packed_batch(ROWS, device, spelling))
    if model.can_generate():
        model.generate(**batch("left", device), max_new_tokens=3, min_new_tokens=3)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "bert"])
def test_a_layer_only_takes_views_around_its_call(name, monkeypatch):
    work = TensorWork()
    wrap_attention(monkeypatch, lambda: work)
    monkeypatch.setattr(attention, "attend", lambda request, _caller: request.q)
    run_everyday_batches(twins(name)[0], "cpu")
    assert work.names == {"transpose", "flatten", "unflatten", "contiguous"}


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["eager", "blocks"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_no_layer_waits_for_the_gpu(name, how, graphs):
    model = twins(name, "cuda", use_cache=False)[0].bfloat16()
    blocks = [x for x in model.modules() if isinstance(x, hf.GradientCheckpointingLayer)]
    for block in blocks if how == "blocks" else ():
        block.forward = torch.compile(block.forward, backend="aot_eager")
    for _ in range(2):  # First calls compile, and may wait.
        run_everyday_batches(model, "cuda")
    watched = []
    for block in blocks:
        block.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        block.register_forward_hook(lambda *_: watched.append(torch.cuda.set_sync_debug_mode(0)))
    try:
        run_everyday_batches(model, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert len(watched) >= 7 * len(blocks) > 0


@pytest.mark.parametrize("spelling", ["defaults", "no_cache", "all_ones"])
@pytest.mark.parametrize("name", ["llama", "mistral", "llama4_text", "doge", "bert", "bloom"])
def test_the_switch_leaves_a_row_whole(name, spelling):
    (ours, eager), inputs = twins(name), packed_batch(spelling=spelling)
    assert set_position_packing(ours, False) is ours
    # Beside a mask, eager attention reads no documents from the positions either.
    expected = logits_and_gradients(eager, inputs | {"attention_mask": ONES[:2]})
    assert_same(logits_and_gradients(ours, inputs), expected)


def test_the_switch_is_saved_spares_offsets_and_turns_back(tmp_path, compiler, calls):
    ours, eager = llamas(num_hidden_layers=1)
    set_position_packing(ours, False).save_pretrained(tmp_path)
    ours = hf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="attn_dispatch")
    run = compiler.inlined(ours)
    run(**packed_batch())
    assert forms(calls) == {("bhsd", False, None)}
    assert not compiler.mentions("document_")
    assert_documents_are_apart(ours, eager, packed_batch(spelling="offsets"))
    assert_documents_are_apart(set_position_packing(ours, True), eager, packed_batch(), run=run)


def test_the_switch_refuses_what_it_cannot_set():
    with pytest.raises(TypeError, match="expected a transformers model"):
        set_position_packing(torch.nn.Linear(1, 1), False)
    with pytest.raises(TypeError, match="expected True or False"):
        set_position_packing(llamas()[0], "off")
