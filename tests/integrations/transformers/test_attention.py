"""`attn_implementation="attn_dispatch"` gives what transformers' eager attention gives."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from transformers import masking_utils

from attn_dispatch import NoBackendError, last_decision, use_backend
from attn_dispatch.integrations.transformers import swap_bloom_attention
from tests.support.helpers import on_gpus, targets
from tests.support.small_models import WINDOW, assert_same, batch, logits_and_gradients, twins
from tests.support.spies import on_forward

DECODERS = ("llama", "mistral", "gemma2", "gpt_oss", "bloom")
GREEDY = {
    "do_sample": False,
    "max_new_tokens": 8,
    "eos_token_id": None,
    "pad_token_id": 0,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def assert_as_eager(models, inputs, counted=None):
    assert_same(*(logits_and_gradients(model, inputs, counted) for model in models))


def assert_same_tokens(models, inputs, **options):
    ours, eager = (model.generate(**inputs, **GREEDY | options) for model in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_same([torch.stack(ours.logits)], [torch.stack(eager.logits)])


@targets(None)
@pytest.mark.parametrize("name", [*DECODERS, "llama4_text", "bert", "modernbert"])
def test_logits_and_gradients(backend, device, name, ran):
    models = twins(name, device)
    for padding in ("none", "right", "left", "holes"):
        inputs = batch(padding, device)
        # A query that sees no key has no right answer. Any other does, padded or not.
        sees_keys = name in ("llama", "bert") and (name, padding) != ("llama", "left")
        assert_as_eager(models, inputs, None if sees_keys else inputs["attention_mask"])
    assert_as_eager(models, {"input_ids": inputs["input_ids"]})
    assert [which for _, which in ran].count("backward") == 5 * 2


@pytest.mark.usefixtures("_no_fused_backend")
@pytest.mark.parametrize("name", ["llama", "mistral", "bert", "modernbert", "t5"])
def test_a_device_with_nothing_fused_gets_pytorchs_sdpa(name, ran):
    models = twins(name)
    for padding in ("none", "right", "left"):
        inputs = batch(padding)
        inputs |= {"decoder_input_ids": inputs["input_ids"]} if name == "t5" else {}
        assert_as_eager(models, inputs, inputs["attention_mask"])
    if name in ("llama", "mistral"):
        positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6]])
        packed = {"input_ids": batch()["input_ids"][:1], "position_ids": positions}
        assert_as_eager(models, packed | {"use_cache": False})
        for cache, padding in (("dynamic", "none"), ("dynamic", "left"), ("static", "left")):
            assert_same_tokens(
                models, batch(padding), cache_implementation=cache, disable_compile=True
            )
    assert last_decision().backend == "sdpa"
    assert not ran


@pytest.mark.usefixtures("_no_fused_backend")
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "bloom"])
def test_what_sdpa_would_drop_stays_with_us_on_such_a_device(name, ran):
    assert_as_eager(twins(name), {"input_ids": batch()["input_ids"]})
    assert {backend for backend, _ in ran} == {"unfused"}


@targets(None)
def test_images_speech_and_relative_positions(backend, device, ran, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its convolutions round to TF32
    assert_as_eager(twins("vit", device), {"pixel_values": torch.randn(2, 3, 16, 16).to(device)})
    target = batch("right", device)
    target = {f"decoder_{name}": x for name, x in target.items()}
    whisper, speech = twins("whisper", device), {"input_features": torch.randn(3, 8, 24).to(device)}
    assert_as_eager(whisper, speech | target)
    assert_as_eager(twins("t5", device), batch("left", device) | target)
    assert [which for _, which in ran].count("backward") == 2 + 6 + 6
    for cache in ("dynamic", "static"):
        assert_same_tokens(whisper, speech, cache_implementation=cache, disable_compile=True)


@targets(None)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*DECODERS, "gpt2"])
def test_greedy_tokens(backend, device, name, cache, calls):
    models = twins(name, device)
    for padding, length in (("none", 3), ("left", 12), ("holes", 12)):
        inputs = batch(padding, device, length)
        assert_same_tokens(models, inputs, cache_implementation=cache, disable_compile=True)
    assert len(calls) == 3 * 8 * 2
    assert all(call.hidden is None for call in calls)


@on_gpus(None)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_the_layers_of_a_decode_step_share_a_plan(backend, device, name, cache):
    changes = {"n_layer": 4, "scale_attn_by_inverse_layer_idx": True} if name == "gpt2" else {}
    model = twins(name, device, **changes or {"num_hidden_layers": 4})[0].bfloat16()
    options, plans = GREEDY | {"cache_implementation": cache, "disable_compile": True}, []
    for padding in ("none", "left"):
        inputs = batch(padding, device)
        with on_forward(lambda plan, _call: plans.append(plan)):
            new, known = (torch.stack(model.generate(**inputs, **options).logits) for _ in range(2))
        assert torch.equal(new, known)
        assert len(set(plans[-4:])) == {"llama": 1, "gemma2": 2, "gpt2": 4}[name]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", [hf.DynamicCache, hf.StaticCache])
@torch.no_grad()
def test_a_prompt_in_several_pieces(name, kind):
    (ours, eager), inputs = twins(name), batch("left")
    ids, mask = inputs.values()
    cache = kind(config=ours.config, **({"max_cache_len": 20} if kind is hf.StaticCache else {}))
    pieces = [
        ours(ids[:, start:end], mask[:, :end], past_key_values=cache).logits
        for start, end in ((0, 2), (2, 4), (4, 5), (5, 9), (9, 12))
    ]
    assert_same([torch.cat(pieces, 1)[mask == 1]], [eager(**inputs).logits[mask == 1]])


def test_beams_and_generation_without_a_cache():
    for options in ({"num_beams": 3}, {"use_cache": False}):
        assert_same_tokens(twins("mistral"), batch("left"), **options)


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai-community/gpt2", hf.AutoModelForCausalLM),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM),
        ("google-bert/bert-base-uncased", hf.AutoModelForMaskedLM),
    ],
)
def test_pretrained_models(name, kind, ran):
    models = [
        kind.from_pretrained(name, attn_implementation=way, dtype=torch.float32)
        for way in ("attn_dispatch", "eager")
    ]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["The capital of France is", "A long time ago, in a galaxy that was very far away,"]
    for side in ("right", "left"):
        inputs = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        assert_as_eager(models, inputs, inputs["attention_mask"])
    assert len(ran) == 4 * models[0].config.num_hidden_layers
    if kind is hf.AutoModelForCausalLM:
        for cache in ("dynamic", "static"):
            assert_same_tokens(models, inputs, cache_implementation=cache)


@pytest.mark.parametrize(
    ("padding", "lengths", "mask"),
    [("none", False, None), ("right", True, None), ("left", False, "padding")],
)
def test_the_selector_gets_structure(padding, lengths, mask, calls):
    twins("gpt_oss")[0](**batch(padding))
    assert [call.params.band[:2] for call in calls] == [(WINDOW - 1, 0), (-1, 0)]
    for call in calls:
        assert (call.params.has_seqlens, call.params.mask_tensor) == (lengths, mask)
        assert call.params.trains_sinks
        assert call.params.num_gqa_groups == 2


def test_layers_share_one_mask(calls):
    for name in ("llama", "llama4_text"):
        calls.clear()
        twins(name)[0](**batch("left"))
        first, second = (call.hidden if name != "llama" else call.padding_kv for call in calls)
        assert first.data_ptr() == second.data_ptr()


@pytest.mark.parametrize(
    "create",
    [
        masking_utils.create_causal_mask,
        masking_utils.create_bidirectional_mask,
        masking_utils.create_sliding_window_causal_mask,
        masking_utils.create_bidirectional_sliding_window_mask,
        masking_utils.create_chunked_causal_mask,
    ],
)
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"attention_mask": torch.tensor([[1] * 9, [1] * 4 + [0] * 5])},
        {"attention_mask": torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 1], [1] * 9])},
        {"position_ids": torch.tensor([[3, 4, 5, 6, 7, 0, 0, 1, 5]])},
        {"or_mask_function": lambda b, h, q, k: k == 1},
        {"and_mask_function": lambda b, h, q, k: (q - k) % 3 != 1},
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_every_kind_of_mask_hides_what_it_hides_from_sdpa(create, extra, size):
    is_chunked = create is masking_utils.create_chunked_causal_mask
    sizes = {"attention_chunk_size" if is_chunked else "sliding_window": size}
    arguments = {"attention_mask": None, "past_key_values": None, **extra}
    masks = {
        way: create(
            SimpleNamespace(_attn_implementation=way, **sizes), torch.empty(2, 9, 1), **arguments
        )
        for way in ("attn_dispatch", "eager")
    }
    q, v = torch.zeros(2, 1, 9, 9), torch.eye(9).expand(2, 1, 9, 9)
    weights, _ = hf.AttentionInterface()["attn_dispatch"](None, q, q, v, masks["attn_dispatch"])
    hidden = q != 0 if masks["eager"] is None else masks["eager"] < 0
    assert torch.equal(weights.transpose(1, 2) == 0, hidden)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_of_the_users_own_says_all(dtype):
    (ours, eager), inputs = twins("mistral"), {"input_ids": batch()["input_ids"]}
    visible = (torch.rand(3, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    bias = torch.where(visible, 0.0, torch.finfo().min)
    inputs["position_ids"] = torch.arange(12)[None] % 5  # a tree's, say
    assert_same(
        logits_and_gradients(
            ours, inputs | {"attention_mask": visible if dtype == torch.bool else bias}
        ),
        logits_and_gradients(eager, inputs | {"attention_mask": bias}),
    )


@targets("triton", "unfused")
def test_a_backend_can_be_forced(backend, device, ran):
    with use_backend(backend):
        assert_as_eager(twins("gemma2", device), batch("right", device, 7), torch.arange(3) == 0)
    assert {name for name, _ in ran} == {backend}
    with use_backend("flash_torch"), pytest.raises(NoBackendError, match="softcap"):
        twins("gemma2", device)[0](**batch("none", device))


def test_bloom_has_slopes_and_keeps_its_checkpoints(calls):
    ours, eager = twins("bloom")
    ours(**batch("right"))
    assert [(call.params.has_alibi, call.bias) for call in calls] == [(True, None)] * 2
    assert list(ours.state_dict()) == list(eager.state_dict())
    assert_as_eager((copy.deepcopy(swap_bloom_attention(ours)), eager), batch())


def test_bloom_under_the_hooks_of_a_device_map(ran):
    hooks = pytest.importorskip("accelerate.hooks")
    _, eager = twins("bloom")
    ours = copy.deepcopy(eager)
    hooks.attach_align_device_hook(ours, execution_device="cpu")
    assert_as_eager((swap_bloom_attention(ours), eager), batch("right"))
    assert len(ran) == 4


def test_what_cannot_be_served_is_refused():
    with pytest.warns(UserWarning, match="no effect on MptAttention"):
        mpt, _ = twins("mpt")
    with pytest.raises(NotImplementedError, match="reads its attention mask itself"):
        mpt(**batch())
    _, bloom = twins("bloom")
    bloom.config._attn_implementation = "attn_dispatch"
    with pytest.raises(NotImplementedError, match="swap_bloom_attention"):
        bloom(**batch())
    with pytest.raises(ValueError, match="slow_but_exact"):
        twins("bloom", slow_but_exact=True, pretraining_tp=2)
    llama, _ = twins("llama")
    with pytest.raises(TypeError, match="expected a BLOOM model"):
        swap_bloom_attention(llama)
    with pytest.raises(NotImplementedError, match="cannot apply indices"):
        llama(**batch(), indices=torch.zeros(1))
    mask = masking_utils.create_causal_mask(llama.config, torch.empty(1, 4, 1), None, None)
    q, more_keys = torch.zeros(1, 1, 4, 8), torch.zeros(1, 1, 6, 8)
    with pytest.raises(NotImplementedError, match="reads its attention mask itself"):
        hf.AttentionInterface()["attn_dispatch"](None, q, more_keys, more_keys, mask)
