"""A model that hides its positions keeps documents apart, and one we cannot serve says so."""

import copy
import pickle
import sys
import warnings

import pytest
import torch
import transformers as hf
from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention
from transformers.models.kosmos2.modeling_kosmos2 import Kosmos2ImageToTextProjection
from transformers.models.splinter.modeling_splinter import SplinterSelfAttention

from attn_dispatch.integrations.transformers import documents, positions
from tests.support.packed_batches import assert_documents_are_apart, packed_batch
from tests.support.small_models import assert_same, batch, logits_and_gradients, twins


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("spelling", ["defaults", "all_ones"])
@pytest.mark.parametrize(
    "name", ["ministral3", "llama4_text", "gpt_bigcode", "persimmon", "modernbert", "distilbert"]
)
def test_documents_in_positions_that_the_layers_are_not_given(name, spelling):
    rows = ((5, 3, 2, 2), (10, 2))  # Llama 4's chunks count from the start of the row.
    assert_documents_are_apart(*twins(name), packed_batch(rows, "cpu", spelling), rows)


def test_documents_under_a_mask_that_the_model_rewrites():
    (ours, eager), inputs = twins("doge"), packed_batch()
    assert_documents_are_apart(ours, eager, inputs)
    inputs = batch("holes")
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1) * inputs["attention_mask"]
    assert_same(*(logits_and_gradients(x, inputs, inputs["attention_mask"]) for x in (ours, eager)))


def test_positions_follow_a_switch_a_copy_and_a_pickle():
    _, eager = twins("gpt_bigcode")
    ours, inputs = copy.deepcopy(eager), packed_batch()
    for _ in range(2):
        ours.set_attn_implementation("attn_dispatch")
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_documents_are_apart(model, eager, inputs)
    ours.set_attn_implementation("eager")
    assert torch.equal(ours(**inputs).logits, eager(**inputs).logits)


def test_positions_that_are_passed_without_their_name():
    (ours, _), inputs = twins("modernbert"), packed_batch()
    by_place = ours.model(inputs["input_ids"], None, inputs["position_ids"])
    assert torch.equal(by_place[0], ours.model(**inputs)[0])


def test_a_part_that_is_given_no_positions_does_not_take_the_outer_models():
    (ours, eager), inputs = twins("persimmon"), packed_batch()
    outer = {positions.KEYWORD: (inputs.pop("position_ids"), None)}
    assert_same([ours.model(**inputs, **outer)[0]], [eager.model(**inputs)[0].detach()])


@pytest.mark.filterwarnings("error:.*position_ids")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_hidden_positions_in_a_full_graph(checkpointed, graphs, monkeypatch):
    monkeypatch.setattr(positions, "_REACHED", set())
    ours, eager = twins("persimmon", num_hidden_layers=1)
    if checkpointed:
        ours.config.use_cache = False
        ours.train().gradient_checkpointing_enable()
    run = torch.compile(ours, fullgraph=True, backend="eager")
    inputs = packed_batch(spelling="all_ones" if checkpointed else "defaults")
    assert_documents_are_apart(ours, eager, inputs, run=run)


def test_only_a_prompt_with_positions_is_searched_for_documents(monkeypatch):
    searches, split_at = [], documents.split_at
    monkeypatch.setattr(documents, "split_at", lambda *x: searches.append(x) or split_at(*x))
    ours, _ = twins("persimmon")
    ours(**batch("left"))
    assert searches == []
    ours.generate(**batch("left"), max_new_tokens=4, min_new_tokens=4)
    assert len(searches) == 1


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("name", ["deberta-v2", "lfm2"])
def test_documents_that_cannot_be_kept_apart_warn(name):
    ours, _ = twins(name)
    with pytest.warns(UserWarning, match="Give each its own row"):
        ours(**packed_batch())
    with warnings.catch_warnings(action="error", category=UserWarning):
        ours(**packed_batch(((12,), (12,))))


@pytest.mark.parametrize("name", ["falcon", "gptj", "git", "codegen"])
def test_an_older_model_is_served_or_told_what_to_do(name, calls):
    """transformers moves these to its attention interface one by one."""
    inputs, refusal = batch("right"), None
    try:
        with warnings.catch_warnings(action="ignore"):
            results = [logits_and_gradients(model, inputs) for model in twins(name)]
    except NotImplementedError as error:
        refusal = str(error)
    if refusal is None:
        assert_same(*results)
        assert calls
    else:
        assert "cannot use attn_implementation='attn_dispatch'" in refusal
        assert "'eager'" in refusal


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_part_of_a_refused_model_that_can_be_served(calls):
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    config = hf.GitVisionConfig(**vision, attn_implementation="attn_dispatch")
    hf.GitVisionModel(config)(torch.randn(1, 3, 16, 16))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("name", "layer"),
    [("longt5", "LongT5LocalAttention"), ("deberta-v2", "DisentangledSelfAttention")],
)
def test_layers_that_never_call_us_are_named_once(name, layer):
    with pytest.warns(UserWarning, match=f"no effect on {layer} in .*'eager' or 'sdpa'") as caught:
        twins(name)
    assert sum("no effect" in str(x.message) for x in caught) == 1


def test_a_switch_names_them_too():
    with warnings.catch_warnings(action="ignore"):
        _, model = twins("longt5")
    with pytest.warns(UserWarning, match="no effect on LongT5LocalAttention"):
        model.encoder.set_attn_implementation("attn_dispatch")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["llama", "bert", "t5", "whisper", "vit", "lfm2"])
def test_a_model_that_is_served_is_built_in_silence(name):
    assert twins(name)[0].config._attn_implementation == "attn_dispatch"


def test_an_option_of_eager_attention_that_we_do_not_know_warns(monkeypatch):
    def eager(module, query, key, value, attention_mask, scaling, gate=None, **kwargs):
        raise NotImplementedError

    monkeypatch.setattr(sys.modules[hf.LlamaModel.__module__], "eager_attention_forward", eager)
    with pytest.warns(UserWarning, match="ignores gate, which eager attention takes"):
        twins("llama")


@pytest.mark.parametrize("offsets", [None, [0, 2, 5, 10]])
def test_a_sink_for_each_query(offsets):
    inputs = [torch.randn(2, 3, 5, size, requires_grad=True) for size in (8, 8, 8, 1)]
    q, k, v, sinks = inputs
    visible = torch.ones(2, 1, 5, 5, dtype=torch.bool).tril()
    if offsets:
        visible[0, :, 2:, :2] = False
    scores = (q @ k.mT / 8**0.5).masked_fill(~visible, -torch.inf)
    expected = (torch.cat((scores, sinks), -1).softmax(-1)[..., :-1] @ v).transpose(1, 2)
    packing = {"cu_seq_lens_q": torch.tensor(offsets, dtype=torch.int32)} if offsets else {}
    out, _ = hf.AttentionInterface()["attn_dispatch"](None, q, k, v, None, sinks=sinks, **packing)
    up = torch.randn_like(out)
    assert_same(*([x.detach(), *torch.autograd.grad(x, inputs, up)] for x in (out, expected)))


def test_is_causal_is_not_trusted_in_a_model_that_takes_only_eager_attention():
    """BridgeTower's layers set it wrongly, and Splinter's do not have it."""
    x = torch.randn(2, 6, 64)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "attn_implementation": "eager"}
    for eager in (
        BridgeTowerSelfAttention(hf.BridgeTowerTextConfig(**sizes), is_causal=True),
        SplinterSelfAttention(hf.SplinterConfig(**sizes)),
    ):
        ours = copy.deepcopy(eager.eval())
        ours.config._attn_implementation = "attn_dispatch"
        for run in (ours, torch.compile(ours, backend="eager", fullgraph=True)):
            torch.testing.assert_close(run(x)[0], eager(x)[0])


def test_is_causal_is_not_trusted_in_a_layer_that_is_no_decoders():
    config = hf.Kosmos2Config(
        text_config={"embed_dim": 64, "attention_heads": 4},
        vision_config={"hidden_size": 64, "num_attention_heads": 4},
        attn_implementation="eager",
    )
    eager, x = Kosmos2ImageToTextProjection(config).eval(), torch.randn(2, 6, 64)
    ours = copy.deepcopy(eager)
    ours.x_attn.config._attn_implementation = "attn_dispatch"
    ours.x_attn.is_causal = True  # as in 5.17
    torch.testing.assert_close(ours(x)[0], eager(x)[0])


def test_is_causal_holds_in_a_decoders_layer_that_is_given_no_mask():
    (ours, eager), x = twins("gpt2"), torch.randn(2, 6, 64)
    mask = torch.full((1, 1, 6, 6), -torch.inf).triu(1)
    expected = eager.transformer.h[0].attn(x, attention_mask=mask)[0]
    torch.testing.assert_close(ours.transformer.h[0].attn(x)[0], expected)
