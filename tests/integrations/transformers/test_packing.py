"""The documents of a packed batch do not see each other in transformers models."""

import pytest
import torch
import transformers as hf
from transformers.masking_utils import create_causal_mask

from attn_dispatch.integrations.transformers import documents
from tests.support.helpers import int32, targets
from tests.support.packed_batches import (
    ROWS,
    SPELLINGS,
    assert_documents_are_apart,
    each_alone,
    packed_batch,
)
from tests.support.small_models import VOCABULARY, assert_same, batch, logits_and_gradients, twins


@targets(None)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "gpt2"])
def test_each_document_gives_what_it_gives_alone(backend, device, name, spelling, calls):
    assert_documents_are_apart(*twins(name, device), packed_batch(ROWS, device, spelling))
    assert [(call.params.qkv_format, call.params.batch_size) for call in calls] == [("thd", 6)] * 2


@pytest.mark.parametrize(
    ("name", "spelling"), [("bert", "defaults"), ("bert", "offsets"), ("modernbert", "offsets")]
)
def test_documents_in_an_encoder(name, spelling):
    assert_documents_are_apart(*twins(name), packed_batch(spelling=spelling))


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
    ("mask", "has_holes"),
    [
        ([1, 1, 1, 1, 1, 1, 1, 0, 0], False),
        ([0, 0, 1, 1, 1, 1, 1, 1, 1], False),
        ([0, 1, 1, 1, 0, 1, 1, 1, 0], False),
        ([1, 0, 1, 1, 1, 1, 0, 1, 1], True),
    ],
)
def test_documents_with_padding(mask, has_holes, has_offsets, calls):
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
    seen = [(call.params.qkv_format, call.params.mask_tensor) for call in calls]
    assert seen == [("thd", "padding" if has_holes else None)] * 2


@pytest.mark.parametrize("spelling", ["no_cache", "offsets"])
def test_documents_under_a_mask_without_structure(spelling):
    rows = ((5, 3, 2, 2), (10, 2))  # each starts with a chunk, or ends within one
    assert_documents_are_apart(*twins("llama4_text"), packed_batch(rows, "cpu", spelling), rows)


@pytest.mark.parametrize(
    "positions",
    [
        [4, 5, 9, 10, 30, 31],
        [0, 1, 2, 2, 2, 3],
        [0, 0, 1, 1, 2, 2],
        [0, 1, 2, 3, 1, 2],
        [3, 0, 5, 1, 4, 2],
        [0, 0, 0, 0, 0, 0],
        [0.0, 0.5, 1.0, 1.5, 2.0, 2.5],
    ],
)
def test_positions_that_are_no_packing(positions):
    ids, positions = batch(length=6)["input_ids"], torch.tensor([positions])
    for name in ("llama",) if positions.is_floating_point() else ("llama", "bert"):
        models = twins(name)
        for mask in (None, torch.tensor([[1, 1, 1, 1, 1, 0]]).expand(3, 6)):
            inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
            assert_same(*(logits_and_gradients(model, inputs) for model in models))


def test_the_texts_offsets_leave_images_alone():
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 100}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    config = hf.Qwen2VLConfig(
        text_config=text
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 2,
        },
        image_token_id=99,
    )
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="attn_dispatch")
    inputs = {
        "input_ids": torch.tensor([[5, 99, 99, 99, 99, 6] * 2]),
        "position_ids": (torch.arange(12) % 6).expand(4, 1, 12),
        "pixel_values": torch.randn(32, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "use_cache": False,
    }
    results = logits_and_gradients(model, inputs | {"cu_seq_lens_q": int32([0, 6, 12])})
    model.set_attn_implementation("eager")
    assert_same(results, logits_and_gradients(model, inputs))


@pytest.mark.parametrize("spelling", ["mask", "position_ids", "cu_seq_lens_q"])
def test_documents_under_a_bias(spelling):
    positions, config = torch.tensor([[0, 1, 2, 0, 1]]), twins("llama")[0].config
    told = positions if spelling == "mask" else None
    mask = create_causal_mask(config, torch.empty(1, 5, 1), None, None, told)
    given = {"position_ids": positions, "cu_seq_lens_q": int32([0, 3, 5])}
    given = {name: x for name, x in given.items() if name == spelling}
    q, v = torch.zeros(1, 1, 5, 5), torch.eye(5)[None, None]
    visible = torch.block_diag(torch.ones(3, 3), torch.ones(2, 2)).tril()
    for bias in (None, torch.randn(1, 1, 5, 5), None):
        attend = hf.AttentionInterface()["attn_dispatch"]
        weights, _ = attend(None, q, q, v, mask, position_bias=bias, **given)
        expected = (visible.log() + (0 if bias is None else bias[0, 0])).softmax(1)
        torch.testing.assert_close(weights[0, :, 0], expected)


@pytest.mark.parametrize(
    ("offsets", "mask"),
    [
        ([0, 3, 8], None),
        ([0, 8, 20], [[1] * 8, [1] * 5 + [0] * 3]),
        ([0, 5, 13], [[1] * 5 + [0] * 3, [1] * 8]),
        ([0, 8, 11, 14], [[1] * 8, [0] * 2 + [1] * 6]),
    ],
)
def test_offsets_that_do_not_fit_the_batch_are_refused(offsets, mask):
    inputs = {"cu_seq_lens_q": int32(offsets), "attention_mask": mask and torch.tensor(mask)}
    with pytest.raises(ValueError, match="expected offsets into all 2 x 8"):
        twins("llama")[0](torch.ones(2, 8, dtype=torch.long), **inputs)


@pytest.mark.parametrize("told", ["cu_seq_lens_q", "position_ids"])
@pytest.mark.parametrize("kind", ["bart", "gpt2", "bert"])
def test_cross_attention_sees_a_source_that_is_as_long_as_the_row(kind, told):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(kind, **sizes, is_decoder=True, add_cross_attention=True)
    config.decoder_layers = 1
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="attn_dispatch").eval()
    ids, source = torch.randint(3, 50, (1, 8)), {"encoder_hidden_states": torch.randn(1, 8, 32)}
    given = {"cu_seq_lens_q": int32([0, 3, 8]), "position_ids": torch.arange(8)[None] % 5}
    first = model(ids, **source, **{told: given[told]}).logits[:, :3]
    torch.testing.assert_close(first, model(ids[:, :3], **source).logits)


def test_compiled_bloom_tells_positions_from_packing(graphs):
    bloom, inputs = twins("bloom")[0], batch("right")
    compiled = torch.compile(bloom, fullgraph=True, backend="eager")
    positions = torch.arange(inputs["input_ids"].size(1)).expand_as(inputs["input_ids"])
    torch.testing.assert_close(
        compiled(**inputs, position_ids=positions).logits, bloom(**inputs).logits
    )
    with pytest.raises(RuntimeError, match="BLOOM cannot keep"):
        compiled(**inputs, position_ids=(positions % 3).expand_as(positions))


def test_packing_that_cannot_be_applied_is_refused():
    bloom, llama = twins("bloom")[0], twins("llama")[0]
    for spelling in ("defaults", "offsets"):
        with pytest.raises(NotImplementedError, match="BLOOM cannot keep"):
            bloom(**packed_batch(spelling=spelling))
    inputs = batch("left")
    bloom(**inputs, position_ids=(inputs["attention_mask"].cumsum(1) - 1).clamp(min=0))
    cache = llama(**packed_batch()).past_key_values
    with pytest.raises(NotImplementedError, match="keys from a cache"):
        llama(**packed_batch(spelling="offsets"), past_key_values=cache)


@torch.no_grad()
def test_a_users_model_gets_no_keyword_that_it_did_not_ask_for():
    class Own(hf.PreTrainedModel):
        def __init__(self, inner):
            super().__init__(inner.config)
            self.inner = inner
            self.post_init()

        def forward(self, input_ids, position_ids=None, **keywords):
            assert not keywords
            return self.inner(input_ids, position_ids=position_ids).logits

    model, ids = Own(twins("ministral3")[0]), batch()["input_ids"][:1]
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None]
    alone = model(ids[:, 5:], position_ids=positions[:, 5:])
    assert_same([model(ids, position_ids=positions)[:, 5:]], [alone])
