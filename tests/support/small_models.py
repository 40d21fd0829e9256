"""Small random transformers models, each beside a twin with eager attention."""

import copy

import torch
import transformers as hf

from attn_dispatch.integrations.transformers import swap_bloom_attention

VOCABULARY, WINDOW = 97, 5
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
_DECODER = {**_TOKENS, **_SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_WINDOWED = {**_DECODER, "sliding_window": WINDOW}
IMAGE, IMAGE_TOKENS = VOCABULARY - 1, 4
_TOWER = {
    **_SIZES,
    "model_type": "siglip_vision_model",
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 8,
    "patch_size": 4,
    "vision_use_head": False,
}
_CONFIGS = {
    "llama": _DECODER,
    "mistral": _WINDOWED,
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {
        **_WINDOWED,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "llama4_text": {
        **_DECODER,
        "attention_chunk_size": WINDOW,
        "intermediate_size_mlp": 48,
        "moe_layers": [],
    },
    "gemma3": {
        "text_config": {**_WINDOWED, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _TOWER,
        "mm_tokens_per_image": IMAGE_TOKENS,
        "image_token_index": IMAGE,
    },
    "paligemma": {
        "text_config": {**_DECODER, "model_type": "gemma"},
        "vision_config": _TOWER,
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "projection_dim": 64,
        "image_token_index": IMAGE,
    },
    "gpt2": {**_TOKENS, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "codegen": {**_TOKENS, "n_embd": 64, "n_layer": 1, "n_head": 4, "rotary_dim": 8},
    "gptj": {**_TOKENS, "n_embd": 64, "n_layer": 1, "n_head": 4, "rotary_dim": 8},
    "falcon": {**_TOKENS, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4},
    "mpt": {**_TOKENS, "d_model": 64, "n_layers": 1, "n_heads": 4},
    "gpt_bigcode": {**_TOKENS, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "ministral3": _DECODER,
    "persimmon": {**_TOKENS, **_SIZES, "num_attention_heads": 4},
    "doge": _DECODER,
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
    "gemma4_text": {
        **_WINDOWED,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "git": {
        **_TOKENS,
        **_SIZES,
        "num_attention_heads": 4,
        "vision_config": {**_SIZES, "num_attention_heads": 4, "image_size": 16, "patch_size": 4},
    },
    "distilbert": {**_TOKENS, "dim": 64, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    "deberta-v2": {**_TOKENS, **_SIZES, "num_attention_heads": 4},
    "longt5": {**_TOKENS, "d_model": 64, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 4},
    "bloom": {**_TOKENS, "hidden_size": 96, "n_layer": 2, "n_head": 6},
    "bert": {**_TOKENS, **_SIZES, "num_attention_heads": 4},
    "modernbert": {
        **_TOKENS,
        **_SIZES,
        "num_attention_heads": 4,
        "local_attention": 6,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    "vit": {**_SIZES, "num_attention_heads": 4, "image_size": 16, "patch_size": 4},
    "t5": {**_TOKENS, "d_model": 64, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "whisper": {
        **_TOKENS,
        "d_model": 64,
        "num_mel_bins": 8,
        "max_source_positions": 12,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
        },
    },
}
_KINDS = {
    "gemma3": hf.AutoModelForImageTextToText,
    "paligemma": hf.AutoModelForImageTextToText,
    "bert": hf.AutoModelForMaskedLM,
    "modernbert": hf.AutoModelForMaskedLM,
    "distilbert": hf.AutoModelForMaskedLM,
    "deberta-v2": hf.AutoModelForMaskedLM,
    "longt5": hf.AutoModelForSeq2SeqLM,
    "vit": hf.AutoModelForImageClassification,
    "t5": hf.AutoModelForSeq2SeqLM,
    "whisper": hf.AutoModelForSpeechSeq2Seq,
}


def twins(name, device="cpu", **changes):
    """(ours, eager), with weights large enough for attention to matter."""
    config = hf.AutoConfig.for_model(name, **copy.deepcopy(_CONFIGS[name]) | changes)
    kind = _KINDS.get(name, hf.AutoModelForCausalLM)
    eager = kind.from_config(copy.deepcopy(config), attn_implementation="eager")
    for key, parameter in eager.named_parameters():
        if parameter.dim() > 1:
            parameter.detach().normal_(std=0.04 if name == "t5" else 0.15)
        elif key.endswith("sinks"):
            parameter.detach().normal_()
    if name == "bloom":
        ours = swap_bloom_attention(copy.deepcopy(eager))
    else:
        ours = kind.from_config(config, attn_implementation="attn_dispatch")
        ours.load_state_dict(eager.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


def batch(padding="none", device="cpu", length=12, vocabulary=VOCABULARY):
    """Three rows of ids, and a tokenizer's mask for them."""
    index, lengths = torch.arange(length), torch.tensor([[length], [length - 5], [3]])
    mask = {
        "none": index < length + 0 * lengths,
        "right": index < lengths,
        "left": index >= length - lengths,
        "holes": (index < lengths - 2) | (index >= length - 2),
    }[padding].long()
    ids = torch.randint(3, vocabulary, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def logits_and_gradients(model, inputs, counted=None, run=None):
    """At the `counted` positions, for a loss that weighs every logit differently."""
    model.zero_grad()
    logits = (model if run is None else run)(**inputs).logits
    logits = logits if counted is None else logits[counted.bool()]
    weights = torch.arange(logits.numel(), device=logits.device).sin().view(logits.shape)
    (logits * weights).sum().backward()
    return [logits.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


def assert_same(results, expected, tolerance=1e-4):
    """Relative to each result's largest value. Some gradients are 0 but for rounding."""
    floor = max(float(x.abs().max()) for x in expected[1:] or expected) / 100
    for at, (result, right) in enumerate(zip(results, expected, strict=True)):
        largest = max(float(right.abs().max()), floor * (at > 0))
        torch.testing.assert_close(result, right, atol=tolerance * largest, rtol=0)
