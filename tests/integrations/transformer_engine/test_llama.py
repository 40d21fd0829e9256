"""A Llama whose decoder layers are swapped for TransformerEngine's, as its tutorial does."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import attn_dispatch.integrations.transformer_engine as te
from attn_dispatch.integrations.transformer_engine.attention import RotaryPositionEmbedding
from tests.integrations.transformer_engine.support import DEVICE, NO_DROPOUT, scrambled

SOURCES = {
    "self_attention.layernorm_qkv.layer_norm_weight": ["input_layernorm"],
    "self_attention.layernorm_qkv.query_weight": ["self_attn.q_proj"],
    "self_attention.layernorm_qkv.key_weight": ["self_attn.k_proj"],
    "self_attention.layernorm_qkv.value_weight": ["self_attn.v_proj"],
    "self_attention.proj.weight": ["self_attn.o_proj"],
    "layernorm_mlp.layer_norm_weight": ["post_attention_layernorm"],
    "layernorm_mlp.fc1_weight": ["mlp.gate_proj", "mlp.up_proj"],
    "layernorm_mlp.fc2_weight": ["mlp.down_proj"],
}


class Block(te.pytorch.TransformerLayer):
    def __init__(self, config, _layer_index):
        sizes = config.hidden_size, config.intermediate_size, config.num_attention_heads
        llama = {"bias": False, "normalization": "RMSNorm", "activation": "swiglu", **NO_DROPOUT}
        groups, eps = config.num_key_value_heads, config.rms_norm_eps
        super().__init__(*sizes, groups, eps, attn_input_format="bshd", **llama)
        self.angles = RotaryPositionEmbedding(config.head_dim)(config.max_position_embeddings)
        self.masks = []

    def forward(self, hidden_states, attention_mask, **_others):
        self.masks.append(attention_mask)
        return super().forward(hidden_states, attention_mask, rotary_pos_emb=self.angles)


def in_our_names(tensors):
    """Translate a Llama's weights or gradients."""
    ours = {name: x for name, x in tensors.items() if ".layers." not in name}
    for layer in ("model.layers.0", "model.layers.1"):
        for name, sources in SOURCES.items():
            ours[f"{layer}.{name}"] = torch.cat([tensors[f"{layer}.{x}.weight"] for x in sources])
    return ours


@pytest.mark.filterwarnings("error:attention_mask")
@pytest.mark.parametrize(
    ("implementation", "dtype"), [("sdpa", torch.bool), ("eager", torch.float)]
)
def test_logits_and_gradients_match_on_a_right_padded_batch(implementation, dtype, monkeypatch):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, attn_implementation=implementation
    )
    theirs = scrambled(LlamaForCausalLM(config)).to(DEVICE)
    monkeypatch.setattr(modeling_llama, "LlamaDecoderLayer", Block)
    with te.fp8_model_init(enabled=False):
        ours = LlamaForCausalLM(config).to(DEVICE)
    ours.load_state_dict(in_our_names(theirs.state_dict()))

    tokens = torch.randint(50, (3, 11), device=DEVICE)
    is_token = (torch.arange(11) < torch.tensor([[11], [7], [2]])).to(DEVICE)
    batch = {"attention_mask": is_token.long(), "labels": tokens.where(is_token, -100)}
    expected = theirs(tokens, **batch, use_cache=False)
    with te.fp8_autocast(enabled=False):
        result = ours(tokens, **batch, use_cache=False)
    assert ours.model.layers[0].masks[0].dtype == dtype
    close = {"atol": 2e-5, "rtol": 1e-4}
    torch.testing.assert_close(result.logits[is_token], expected.logits[is_token], **close)
    (result.loss + expected.loss).backward()
    gradients = [{name: x.grad for name, x in model.named_parameters()} for model in (ours, theirs)]
    torch.testing.assert_close(gradients[0], in_our_names(gradients[1]), **close)
