"""`output_attentions` gives the weights that eager attention gives."""

import pytest
import torch
import transformers as hf

from attn_dispatch.integrations.transformers import attention
from tests.support.helpers import targets
from tests.support.packed_batches import ROWS, packed_batch
from tests.support.small_models import assert_same, batch, twins

# GPT-2 and Persimmon do not pass the option on to their attention function.
MODELS = ("llama", "mistral", "gemma2", "gpt_oss", "bloom", "gpt2", "persimmon", "llama4_text")


def assert_same_weights(ours, eager, counted=None):
    assert len(ours) == len(eager) > 0
    for layer, right in zip(ours, eager, strict=True):
        if counted is not None:  # A query that sees no key has no right answer.
            layer, right = (x.transpose(1, 2)[counted.bool()] for x in (layer, right))
        torch.testing.assert_close(layer, right, atol=2e-5, rtol=0)


@targets(None)
@pytest.mark.parametrize("name", [*MODELS, "bert", "modernbert"])
def test_weights_of_padded_batches(backend, device, name):
    models = twins(name, device)
    for padding in ("none", "right", "left"):
        inputs = batch(padding, device)
        ours, eager = (model(**inputs, output_attentions=True) for model in models)
        assert_same_weights(ours.attentions, eager.attentions, inputs["attention_mask"])
        assert torch.equal(ours.logits, models[0](**inputs).logits)


def test_an_encoder_a_decoder_and_their_cross_attention():
    inputs = batch("right") | {"decoder_input_ids": batch(length=7)["input_ids"]}
    ours, eager = (model(**inputs, output_attentions=True) for model in twins("t5"))
    for name in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
        assert_same_weights(ours[name], eager[name])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_weights_of_each_generated_token(cache):
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    inputs = batch("left") | options | {"cache_implementation": cache, "disable_compile": True}
    ours, eager = (
        model.generate(**inputs, output_attentions=True, return_dict_in_generate=True).attentions
        for model in twins("llama")
    )
    assert_same_weights(ours[0], eager[0], inputs["attention_mask"])
    assert_same_weights(sum(ours[1:], ()), sum(eager[1:], ()))


@pytest.mark.parametrize("spelling", ["no_cache", "offsets"])
def test_packed_documents_have_their_own_weights_on_the_diagonal(spelling):
    (ours, eager), inputs = twins("mistral"), packed_batch(spelling=spelling)
    weights = ours(**inputs, output_attentions=True).attentions[-1]
    for row, ids, lengths in zip(weights, inputs["input_ids"], ROWS, strict=True):
        alone = [eager(x[None], output_attentions=True).attentions[-1] for x in ids.split(lengths)]
        assert_same_weights(row, [torch.block_diag(*(x[0, h] for x in alone)) for h in range(4)])


def test_the_configuration_can_ask_for_them():
    (_, eager), inputs = twins("llama"), batch()
    config = hf.LlamaConfig(**{**eager.config.to_dict(), "output_attentions": True})
    ours = hf.AutoModelForCausalLM.from_config(config, attn_implementation="attn_dispatch")
    ours.load_state_dict(eager.state_dict())
    expected = eager(**inputs, output_attentions=True).attentions
    assert_same_weights(ours(**inputs).attentions, expected)


def loss_and_weights(model, inputs):
    result = model(**inputs, output_attentions=True, use_cache=False)
    return result.logits.sin().sum() + result.attentions[0].square().sum(), result.attentions


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_loss_depends_on_the_weights_as_in_eager_attention(dropout, monkeypatch):
    def drop_the_same(x, p, training=True):
        return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) >= p) / (1 - p)

    monkeypatch.setattr(torch.nn.functional, "dropout", drop_the_same)
    inputs, results = batch("right"), []
    for model in twins("llama", attention_dropout=dropout):
        loss, weights = loss_and_weights(model.train(), inputs)
        gradients = torch.autograd.grad(loss, [*weights, *model.parameters()])
        results.append([*(x.detach() for x in weights), *gradients])
    assert_same(*results)


@pytest.mark.parametrize("name", ["llama", "persimmon"])
def test_a_checkpoint_recomputes_the_same_whether_it_is_asked_or_not(name):
    inputs, models = batch("right"), twins(name)
    models[0].gradient_checkpointing_enable({"use_reentrant": False})
    losses = [loss_and_weights(model.train(), inputs)[0] for model in models]
    pairs = zip(losses, models, strict=True)
    assert_same(*(torch.autograd.grad(loss, list(model.parameters())) for loss, model in pairs))


@pytest.mark.usefixtures("graphs")
def test_a_compiled_model_that_does_not_pass_the_option_on():
    (ours, eager), inputs = twins("gpt2", n_layer=1), batch() | {"output_attentions": True}
    with torch.no_grad():
        weights = torch.compile(ours, backend="eager")(**inputs).attentions
        assert_same_weights(weights, eager(**inputs).attentions)


def test_a_call_that_does_not_ask_computes_none(monkeypatch):
    monkeypatch.setattr(attention, "with_weights", None)
    assert twins("llama")[0](**batch(), output_hidden_states=True).attentions is None
