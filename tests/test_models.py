"""Other libraries' weights, loaded into `TransformerLayer`, give those libraries' results."""

import pytest
import torch
from torch import nn
from transformers import GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from attn_dispatch import RotaryPositionEmbedding, TransformerLayer, thd_arguments

NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
CONCATENATED = {"fuse_qkv_params": True, "qkv_weight_interleaved": False}


def renamed(source, prefixes):
    """`prefixes` maps the start of each of the source's keys to ours."""
    return {
        ours + key.removeprefix(theirs): value
        for key, value in source.state_dict().items()
        for theirs, ours in prefixes.items()
        if key.startswith(theirs)
    }


@torch.no_grad()
def test_the_published_gpt2():
    gpt2 = GPT2LMHeadModel.from_pretrained("openai-community/gpt2", attn_implementation="eager")
    prefixes = {
        "ln_1.": "self_attention.layernorm_qkv.layer_norm_",
        "attn.c_attn.": "self_attention.layernorm_qkv.",
        "attn.c_proj.": "self_attention.proj.",
        "ln_2.": "layernorm_mlp.layer_norm_",
        "mlp.c_fc.": "layernorm_mlp.fc1_",
        "mlp.c_proj.": "layernorm_mlp.fc2_",
    }
    body, tokens = gpt2.transformer, torch.randint(50257, (2, 48))
    x = (body.wte(tokens) + body.wpe.weight[:48]).transpose(0, 1)
    for block in body.h:
        layer = TransformerLayer(768, 3072, 12, device="meta", **CONCATENATED).eval()
        state = {key: value.t() for key, value in renamed(block, prefixes).items()}
        layer.load_state_dict(state, assign=True)
        x = layer(x)
    logits = gpt2.lm_head(body.ln_f(x)).transpose(0, 1)
    torch.testing.assert_close(logits, gpt2(tokens).logits, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("attn_input_format", ["bshd", "thd"])
@torch.no_grad()
def test_a_random_llama(attn_input_format):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 99}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 500.0}
    llama = LlamaForCausalLM(
        LlamaConfig(**sizes, rope_parameters=rope, attn_implementation="eager")
    )
    prefixes = {
        "input_layernorm.": "self_attention.layernorm_qkv.layer_norm_",
        "self_attn.q_proj.": "self_attention.layernorm_qkv.query_",
        "self_attn.k_proj.": "self_attention.layernorm_qkv.key_",
        "self_attn.v_proj.": "self_attention.layernorm_qkv.value_",
        "self_attn.o_proj.": "self_attention.proj.",
        "post_attention_layernorm.": "layernorm_mlp.layer_norm_",
        "mlp.down_proj.": "layernorm_mlp.fc2_",
    }
    options = {"normalization": "RMSNorm", "layernorm_epsilon": 1e-6, "activation": "swiglu"}
    options |= {"bias": False, "attn_input_format": attn_input_format, **NO_DROPOUT}
    tokens = torch.randint(99, (2, 24))
    call = {"rotary_pos_emb": RotaryPositionEmbedding(16, rotary_base=500)(24)}
    x, documents = llama.model.embed_tokens(tokens), list(tokens)
    if attn_input_format == "thd":
        x, documents = x.flatten(0, 1), tokens.flatten().split([5, 19, 23, 1])
        call |= thd_arguments(torch.cat([torch.arange(len(one)) for one in documents]).view(2, 24))

    for block in llama.model.layers:
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            norm.weight.uniform_(0.5, 1.5)
        layer = TransformerLayer(64, 96, 4, 2, **options)
        fc1 = torch.cat((block.mlp.gate_proj.weight, block.mlp.up_proj.weight))
        layer.load_state_dict(renamed(block, prefixes) | {"layernorm_mlp.fc1_weight": fc1})
        x = layer(x, **call)
    logits = llama.lm_head(llama.model.norm(x)).view(48, 99)
    right = torch.cat([llama(one[None]).logits[0] for one in documents])
    torch.testing.assert_close(logits, right, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("norm_first", [True, False])
def test_pytorchs_decoder_layer(norm_first):
    theirs = nn.TransformerDecoderLayer(32, 4, 48, dropout=0.0, norm_first=norm_first).double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    # After the residual, each norm is the next branch's, and the last is the layer's own.
    norms = "inter_attention.layernorm_query.layer_norm_", "layernorm_mlp.layer_norm_"
    norms = (
        ("self_attention.layernorm_qkv.layer_norm_", *norms)
        if norm_first
        else (*norms, "layernorm.")
    )
    prefixes = {
        "self_attn.in_proj_": f"self_attention.{'layernorm_qkv' if norm_first else 'qkv'}.",
        "self_attn.out_proj.": "self_attention.proj.",
        "multihead_attn.out_proj.": "inter_attention.proj.",
        "linear1.": "layernorm_mlp.fc1_",
        "linear2.": "layernorm_mlp.fc2_",
        **{f"norm{number}.": name for number, name in enumerate(norms, 1)},
    }
    state = renamed(theirs, prefixes)
    for kind in ("weight", "bias"):
        parts = getattr(theirs.multihead_attn, f"in_proj_{kind}").split([32, 64])
        state[f"inter_attention.layernorm_query.{kind}"] = parts[0]
        state[f"inter_attention.key_value.{kind}"] = parts[1]
    options = {"layer_type": "decoder", "activation": "relu", "params_dtype": torch.float64}
    options |= dict.fromkeys(
        ("output_layernorm", "apply_residual_connection_post_layernorm"), not norm_first
    )
    ours = TransformerLayer(32, 48, 4, **options, **CONCATENATED, **NO_DROPOUT)
    ours.load_state_dict(state)

    x, memory = (torch.randn(length, 2, 32).double().requires_grad_() for length in (6, 9))
    padding, later = torch.arange(9) >= torch.tensor([[9], [4]]), torch.ones(6, 6).triu(1).bool()
    out = ours(
        x, encoder_output=memory, enc_dec_attn_mask=padding, enc_dec_attn_mask_type="padding"
    )
    right = theirs(x, memory, tgt_mask=later, memory_key_padding_mask=padding)
    grad = torch.randn_like(out)
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, (x, memory), grad)] for y in (out, right))
    )
