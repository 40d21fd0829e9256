"""`TransformerLayer` and `MultiheadAttention`: their equations, keys and arguments."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from attn_dispatch import (
    MultiheadAttention,
    NoBackendError,
    RotaryPositionEmbedding,
    TransformerLayer,
    use_backend,
)
from tests.support.helpers import EVERY, assert_near, both_passes, half, int32, small_layer, targets
from tests.support.reference_layer import ACTIVATIONS, GATES, ReferenceLayer

FLAGS = (
    *("zero_centered_gamma", "bias", "fuse_qkv_params", "qkv_weight_interleaved"),
    *("rotary_pos_interleaved", "qk_norm_before_rope"),
)
CHOICES = {
    "attn_input_format": ["sbhd", "bshd", "thd"],
    "num_gqa_groups": [1, 2, 4],
    "kv_channels": [None, 12],
    "normalization": ["LayerNorm", "RMSNorm"],
    "layernorm_epsilon": [1e-5, 0.1],
    "activation": [*ACTIVATIONS, *GATES],
    "qk_norm_type": [None, "RMSNorm", "LayerNorm", "L2Normalization"],
    "softmax_type": ["vanilla", "off-by-one", "learnable"],
    "softcap": [None, 2.0],
    "softmax_scale": [None, 0.7],
    **{flag: [False, True] for flag in FLAGS},
}
POST = {"apply_residual_connection_post_layernorm": True}
DECODER = {"layer_type": "decoder"}
WIRINGS = [
    {},
    POST,
    {"output_layernorm": True},
    {"output_layernorm": True, **POST},
    {"parallel_attention_mlp": True},
    DECODER,
    {**DECODER, **POST, "enc_dec_attn_mask_type": "padding_causal_bottom_right"},
    {**DECODER, "output_layernorm": True, "enc_dec_window_size": (2, 1)},
    {**DECODER, "enc_dec_window_size": (1, 2), "enc_dec_bottom_right_diagonal": False},
]
MASKS = [{}, {"window_size": (2, 0)}, {"self_attn_mask_type": "no_mask", "window_size": (1, 2)}]


def batched(sequences, qkv_format, side):
    """The batch, its length arguments, and a function that takes it apart again."""
    lengths = [len(x) for x in sequences]
    call = {f"cu_seqlens_{side}": int32([0, *accumulate(lengths)])}
    if qkv_format != "thd":
        batch = pad_sequence(sequences, qkv_format == "bshd", padding_value=9.0)
        axis = qkv_format.index("b")
        return batch, call, lambda x: [x.select(axis, b)[:n] for b, n in enumerate(lengths)]
    starts = [0, *accumulate(length + 2 for length in lengths)]
    call[f"cu_seqlens_{side}_padded"] = int32(starts)
    batch = torch.cat([part for x in sequences for part in (x, x.new_ones(2, x.size(1)))])
    return batch, call, lambda x: [x[at : at + n] for at, n in zip(starts, lengths, strict=False)]


@pytest.mark.parametrize("wiring", WIRINGS, ids=lambda wiring: "+".join(wiring) or "pre_norm")
@settings(max_examples=15)
@given(rng=st.randoms(use_true_random=True))
def test_each_sequence_and_gradient_is_as_the_equations_give(wiring, rng):
    options = {name: rng.choice(choices) for name, choices in CHOICES.items()}
    options |= wiring | rng.choice(MASKS)
    layer = small_layer(params_dtype=torch.float64, **options)
    reference = ReferenceLayer(dict(layer.named_parameters()), 4, **options)
    rope = RotaryPositionEmbedding(8, rng.choice([0.5, 1]), interleaved=options[FLAGS[4]])
    angles = rng.choice([None, rope(9, offset=3)])
    sequences, memories = (
        [torch.randn(length, 32, dtype=torch.float64, requires_grad=True) for length in lengths]
        for lengths in ((5, 1, 7), (9, 3, 4))
    )
    x, call, unbatched = batched(sequences, options["attn_input_format"], "q")
    if "layer_type" in options:
        call["encoder_output"], of_keys, _ = batched(memories, options["attn_input_format"], "kv")
        call |= of_keys
    meaning = {}
    if rng.random() < 0.3:
        call["core_attention_bias_type"] = "alibi"
        meaning["alibi_slopes"] = 4.0 ** -torch.arange(1, 5, dtype=torch.float64)

    ours = torch.cat(unbatched(layer(x, rotary_pos_emb=angles, **call)))
    pairs = zip(sequences, memories if "layer_type" in options else [None] * 3, strict=True)
    right = torch.cat([reference(*pair, angles, **meaning) for pair in pairs])
    leaves = [*layer.parameters(), *sequences, *(memories if "layer_type" in options else ())]
    grad = torch.randn_like(ours)
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, leaves, grad)] for out in (ours, right))
    )


def test_a_call_overrides_the_mask_and_brings_a_bias():
    layer, x = small_layer(params_dtype=torch.float64), torch.randn(1, 6, 32).double()
    options = {"self_attn_mask_type": "no_mask", "window_size": (1, 2), "softcap": 3.0}
    bias, padding = torch.randn(1, 4, 6, 6).double(), torch.tensor([[True] + [False] * 5])
    call = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    right = ReferenceLayer(layer.state_dict(), 4, **options)(x[0, 1:], bias=bias[..., 1:, 1:])
    torch.testing.assert_close(layer(x, padding, **options, **call)[0, 1:], right)


@pytest.mark.parametrize("attn_input_format", ["sbhd", "bshd"])
def test_the_decoders_lengths_do_not_cut_the_encoder(attn_input_format):
    layer = small_layer(layer_type="decoder", attn_input_format=attn_input_format)
    x, memory = torch.randn(2, 3, 3, 32)
    out = layer(x, encoder_output=memory, cu_seqlens_q=int32([0, 1, 2, 3]))
    firsts = (
        y.select(attn_input_format.index("s"), 0) for y in (out, layer(x, encoder_output=memory))
    )
    torch.testing.assert_close(*firsts)


@targets(*EVERY)
@pytest.mark.parametrize("attn_input_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(("groups", "interleaved"), [(4, True), (2, True), (2, False)])
def test_fused_qkv_reaches_the_kernels_as_views(
    backend, device, attn_input_format, groups, interleaved, calls, ran
):
    options = {"num_gqa_groups": groups, "qkv_weight_interleaved": interleaved, "kv_channels": 64}
    options |= {"attn_input_format": attn_input_format, "fuse_qkv_params": True}
    layer = small_layer(params_dtype=half(device), device=device, backend=backend, **options)
    x, call = torch.randn(10, 10, 32, dtype=half(device), device=device), {}
    if attn_input_format == "thd":
        x, call = x[:2].flatten(0, 1), {"cu_seqlens_q": int32([0, 9, 20], device)}
    elif device == "cpu":
        x = x.narrow(attn_input_format.index("b"), 0, 1)

    def results():
        out = layer(x, **call)
        return [out, *torch.autograd.grad(out.float().square().sum(), layer.parameters())]

    if (backend, attn_input_format) == ("cudnn_torch", "thd"):
        with pytest.raises(NoBackendError, match="packed is not supported"):
            results()
        return
    found = results()
    assert ran == both_passes(backend)
    # No view can pick interleaved queries out of their groups.
    if groups == 4 or not interleaved:
        assert len({tensor.untyped_storage().data_ptr() for tensor in calls[0][2:5]}) == 1
    layer.backend = "unfused"
    assert_near(found, results())


def test_an_interleaved_weight_is_used_as_it_lies():
    layer = small_layer(num_gqa_groups=2, fuse_qkv_params=True)
    weight, saved = layer.self_attention.layernorm_qkv.weight, []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(torch.randn(1, 3, 32))
    assert [x.data_ptr() for x in saved if x.numel() == weight.numel()] == [weight.data_ptr()]


def test_the_parameters_of_clamped_swiglu():
    params = {"limit": 0.5, "alpha": 2.0, "glu_linear_offset": 0.25}
    mlp = small_layer(activation="clamped_swiglu", activation_params=params).layernorm_mlp
    out, normalized = mlp(torch.randn(5, 32))
    gate, value = (normalized @ mlp.fc1_weight.T + mlp.fc1_bias).chunk(2, -1)
    gate = gate.clamp(max=0.5)
    inner = gate / (1 + torch.exp(-2 * gate)) * (value.clamp(-0.5, 0.5) + 0.25)
    torch.testing.assert_close(out, inner @ mlp.fc2_weight.T + mlp.fc2_bias)


def test_a_child_without_parameters_is_not_reset():
    layer = small_layer()
    layer.dropout = torch.nn.Dropout()
    layer.reset_parameters()
    assert not layer.layernorm_mlp.fc1_bias.any()


def shapes(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def test_the_keys_of_a_decoder_in_transformer_engines_order():
    options = {"layer_type": "decoder", "qk_norm_type": "RMSNorm", "softmax_type": "learnable"}
    layer = TransformerLayer(16, 24, 4, 2, activation="swiglu", **options)
    norms = {"q_norm.weight": (4,), "k_norm.weight": (4,)}
    rest = {"core_attention.softmax_offset": (4,), "proj.weight": (16, 16), "proj.bias": (16,)}

    def under(prefix, **entries):
        return {f"{prefix}.{name}": shape for name, shape in entries.items()}

    norm = {"layer_norm_weight": (16,), "layer_norm_bias": (16,)}
    weights, biases = (
        {"key_weight": (8, 16), "value_weight": (8, 16)},
        {"key_bias": (8,), "value_bias": (8,)},
    )
    qkv = under(
        "layernorm_qkv", **norm, query_weight=(16, 16), **weights, query_bias=(16,), **biases
    )
    query = under("layernorm_query", **norm, query_weight=(16, 16), query_bias=(16,))
    mlp = {"fc1_weight": (48, 16), "fc1_bias": (48,), "fc2_weight": (16, 24), "fc2_bias": (16,)}
    expected = under("self_attention", **norms, **qkv, **rest)
    expected |= under(
        "inter_attention", **norms, **query, **under("key_value", **weights, **biases), **rest
    )
    expected |= under("layernorm_mlp", **norm, **mlp)
    assert list(shapes(layer).items()) == list(expected.items())


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, "qkv.query_weight qkv.key_weight qkv.value_weight"),
        ({"fuse_qkv_params": True}, "qkv.weight"),
        (
            {"attention_type": "cross"},
            "query_layer.weight key_value.key_weight key_value.value_weight",
        ),
        (
            {"attention_type": "cross", "fuse_qkv_params": True},
            "query_layer.weight key_value.weight",
        ),
    ],
)
def test_the_keys_without_a_norm(options, keys):
    assert list(shapes(MultiheadAttention(16, 4, bias=False, **options))) == [
        *keys.split(),
        "proj.weight",
    ]


def test_extra_state_is_dropped_unread():
    source, target = (torch.nn.Sequential(small_layer(output_layernorm=True)) for _ in range(2))
    owners = "self_attention.qkv", "self_attention.core_attention", "layernorm_mlp", "layernorm"
    state = source.state_dict() | {f"0.{owner}._extra_state": b"no pickle" for owner in owners}
    target.load_state_dict(state)
    torch.testing.assert_close(target.state_dict(), source.state_dict())
    assert "0.layernorm._extra_state" in state


def test_defaults_and_initial_values():
    layer = TransformerLayer(
        256, 256, 4, zero_centered_gamma=True, output_layer_init_method=torch.nn.init.ones_
    )
    for name, value in layer.state_dict().items():
        if name.endswith(("proj.weight", "fc2_weight")):
            assert (value == 1).all()
        elif value.dim() == 2:
            assert value.std().item() == pytest.approx(0.023, rel=0.02)
        else:
            assert not value.any()
    core = layer.self_attention.core_attention
    assert (layer.hidden_dropout, core.attention_dropout) == (0.1, 0.1)
    assert (core.qkv_format, core.attn_mask_type) == ("sbhd", "causal")


@pytest.mark.parametrize("bias", [False, True])
def test_the_bias_and_the_normalized_input_are_returned(bias):
    options = {"input_layernorm": True, "attention_dropout": 0.0, "bias": bias}
    plain, x = MultiheadAttention(16, 4, **options), torch.randn(5, 2, 16)
    if bias:
        torch.nn.init.normal_(plain.proj.bias)
    module = MultiheadAttention(16, 4, return_bias=True, return_layernorm_output=True, **options)
    module.load_state_dict(plain.state_dict())
    out, returned, normalized = module(x)
    assert returned.numel() == 16 * bias
    torch.testing.assert_close(out + returned if bias else out, plain(x))
    torch.testing.assert_close(normalized, torch.nn.functional.layer_norm(x, [16]))


def test_zero_centered_gamma_keeps_its_digits_in_bf16():
    options = {"zero_centered_gamma": True, "input_layernorm": True}
    module = MultiheadAttention(64, 4, return_layernorm_output=True, **options).bfloat16()
    torch.nn.init.constant_(module.layernorm_qkv.layer_norm_weight, 2**-9)
    x = torch.randn(9, 2, 64).bfloat16()
    right = torch.nn.functional.layer_norm(x.double(), [64]) * (1 + 2**-9)
    assert (module(x)[1] == right.bfloat16()).float().mean() > 0.99


@pytest.mark.parametrize("attn_input_format", ["sbhd", "bshd", "thd"])
def test_drop_path_drops_whole_sequences(attn_input_format):
    options = {"drop_path_rate": 0.25, "parallel_attention_mlp": True}
    layer = small_layer(attn_input_format=attn_input_format, **options)
    x, call, unbatched = batched(list(torch.randn(400, 3, 32)), attn_input_format, "q")
    dropped, whole = (
        torch.stack(unbatched(layer.train(on)(x, **call) - x)) for on in (True, False)
    )
    kept = dropped.flatten(1).any(1)
    torch.testing.assert_close(dropped, whole * kept[:, None, None] / 0.75)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.07)


def test_hidden_dropout_acts_on_the_branches_in_training_only():
    layer, x = small_layer(hidden_dropout=0.5, parallel_attention_mlp=True), torch.randn(8, 8, 32)
    dropped, whole = layer(x) - x, layer.eval()(x) - x
    torch.testing.assert_close(dropped, whole * (dropped != 0) * 2)
    assert (dropped != 0).float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_a_pin_holds_for_both_attentions_of_one_layer(ran):
    pinned, free = small_layer(layer_type="decoder", backend="unfused"), small_layer()
    x = torch.randn(2, 8, 32)
    with use_backend("flash"):
        free(pinned(x, encoder_output=x))
    pinned.backend = None
    pinned(x, encoder_output=x)
    assert [name for name, _ in ran] == ["unfused"] * 2 + ["flash_torch"] * 3


def test_settings_can_be_changed_as_attributes():
    settings = {"self_attn_mask_type": "no_mask", "window_size": (1, 1), "softcap": 0.5}
    settings |= {"enc_dec_attn_mask_type": "causal", "enc_dec_window_size": (2, 0)}
    changed, made = small_layer(**DECODER), small_layer(**DECODER, **settings)
    made.load_state_dict(changed.state_dict())
    for name, value in settings.items():
        setattr(changed, name, value)
        assert getattr(made, name) == value
    x = torch.randn(2, 8, 32)
    assert torch.equal(changed(x, encoder_output=x), made(x, encoder_output=x))


def test_transformer_engines_harmless_arguments_pass():
    options = {"ub_tp_comm_overlap": False, "seq_length": 8, "name": "block", "softcap": 0.0}
    layer, x = small_layer(tp_size=1, set_parallel_mode=True, **options), torch.randn(2, 8, 32)
    offsets = {"cu_seqlens_q": int32([0, 8, 16]), "cu_seqlens_kv": int32([0, 8, 16])}
    out = layer(x, is_first_microbatch=True, inference_params=None, **offsets)
    torch.testing.assert_close(out, layer(x))


STATES = torch.zeros(2, 8, 32)


@pytest.mark.parametrize(
    ("options", "call", "words"),
    [
        ({"tp_size": 2}, {}, "tp_size=2"),
        ({"fuse_wgrad_accumulation": True}, {}, "fuse_wgrad_accumulation=True"),
        ({"activation": "mish"}, {}, "activation is 'mish'"),
        ({"activation_params": {"limit": 1}}, {}, "activation_params is given with"),
        ({"activation": "clamped_swiglu", "activation_params": {"beta": 1}}, {}, "is 'beta'"),
        ({"normalization": "BatchNorm"}, {}, "normalization is"),
        ({"qk_norm_type": "L1"}, {}, "qk_norm_type is"),
        ({"layernorm_epsilon": -1}, {}, "layernorm_epsilon is -1"),
        ({"attn_input_format": "bhsd"}, {}, "attn_input_format is"),
        ({"self_attn_mask_type": "casual"}, {}, "self_attn_mask_type is"),
        ({"num_gqa_groups": 3}, {}, "num_gqa_groups is 3"),
        ({"drop_path_rate": 1.0}, {}, "drop_path_rate is 1.0"),
        ({"params_dtype": torch.int8}, {}, "params_dtype is"),
        ({"init_method": "normal"}, {}, "init_method is"),
        ({"parallel_attention_mlp": True, **POST}, {}, "parallel_attention_mlp goes with none"),
        ({"attn_input_format": "thd"}, {}, r"hidden_states has shape .* expected \[t, 32\]"),
        (DECODER, {}, "encoder_output is missing"),
        (DECODER, {"encoder_output": STATES[..., 1:]}, "encoder_output has shape"),
        ({}, {"encoder_output": STATES}, "encoder_output is given"),
        ({}, {"inference_params": "cache"}, "inference_params"),
        ({}, {"cu_seqlens_kv": int32([0, 4, 8])}, "cu_seqlens_kv differs"),
        ({}, {"rotary_pos_emb": torch.zeros(7, 1, 1, 8)}, "holds 7 positions; expected at least 8"),
        ({}, {"rotary_pos_emb": torch.zeros(8, 1, 1, 10)}, "at most the head size, 8"),
        ({}, {"rotary_pos_emb": (torch.zeros(2, 8, 8),) * 2}, "not cosines and sines"),
        ({}, {"attention_mask": torch.ones(2, 8)}, "True means hidden"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        small_layer(**options)(STATES, **call)
