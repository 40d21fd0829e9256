"""Where TransformerEngine's meaning differs from that of our own modules."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch
import attn_dispatch.integrations.transformer_engine as te
from attn_dispatch.nn import te_arguments
from tests.integrations.transformer_engine.support import DEVICE, NO_DROPOUT, randn, scrambled
from tests.support.helpers import assert_near, int32, results_of, traced

LENGTHS = int32([0, 6, 10], DEVICE)
PADDING = (torch.arange(6) >= torch.tensor([[6], [4]]))[:, None, None].to(DEVICE)
OTHER_PADDING = PADDING.flip(0)


@pytest.fixture(autouse=True)
def _nothing_was_warned_of(monkeypatch):
    monkeypatch.setattr(te_arguments, "_warned", set())


def layer_of(kind=te.TransformerLayer, **options):
    torch.manual_seed(1)
    options = NO_DROPOUT | {"attn_input_format": "bshd", "device": DEVICE} | options
    return scrambled(kind(16, 24, 4, 2, **options))


def qkv(sq=6, skv=6):
    return randn(2, sq, 2, 8), randn(2, skv, 2, 8), randn(2, skv, 2, 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mask_type", ["no_mask", "causal", "causal_bottom_right"])
@pytest.mark.parametrize(
    "ignored",
    [
        {"attention_mask": PADDING},
        {"attention_mask": randn(2, 1, 6, 6)},
        {"attention_mask": (~PADDING).flatten(1).long()},
        {"cu_seqlens_q": LENGTHS, "cu_seqlens_kv": LENGTHS.flip(0), "max_seqlen_q": 3},
        {"core_attention_bias": randn(1, 4, 6, 6)},
        {"encoder_output": randn(2, 3, 16), "enc_dec_attn_mask": PADDING},
        {"is_first_microbatch": True, "fast_zero_fill": False, "pad_between_seqs": True},
    ],
    ids=lambda ignored: next(iter(ignored)),
)
def test_what_transformer_engine_ignores_is_ignored_silently(mask_type, ignored):
    options = {"rotary_pos_emb": te.RotaryPositionEmbedding(4)(6), "self_attn_mask_type": mask_type}
    x = randn(2, 6, 16)
    expected = layer_of(attn_dispatch.TransformerLayer)(x, **options)
    assert_close(layer_of()(x, **options, **ignored), expected)


def test_self_attention_ignores_an_encoder_output():
    module, x = te.MultiheadAttention(16, 2).eval(), randn(6, 2, 16)
    assert torch.equal(module(x, None, randn(3, 2, 16)), module(x))


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal", "causal,padding"])
def test_padding_comes_from_the_lengths_or_else_from_the_mask(mask_type):
    layer, x = layer_of(self_attn_mask_type=mask_type), randn(2, 6, 16)
    alone = layer(x[1:, :4], self_attn_mask_type="causal" if "causal" in mask_type else "no_mask")
    assert_close(layer(x, PADDING)[1:, :4], alone)
    assert_close(layer(x, OTHER_PADDING, cu_seqlens_q=LENGTHS)[1:, :4], alone)


@pytest.mark.parametrize("side", ["q", "kv"])
def test_each_side_of_self_attention_takes_its_lengths_or_else_the_mask(side):
    pair = (PADDING, OTHER_PADDING)[:: 1 if side == "q" else -1]
    given, inputs = {f"cu_seqlens_{side}": LENGTHS}, qkv()
    expected = attn_dispatch.attention(*inputs, attention_mask=pair).flatten(2)
    core = te.DotProductAttention(2, 8, None, 0.0, "bshd", "padding")
    assert_close(core(*inputs, OTHER_PADDING, **given), expected)
    assert_close(traced(core)(*inputs, OTHER_PADDING[:, 0].long(), **given), expected)
    module = te.MultiheadAttention(16, 2, attn_mask_type="padding", qkv_format="bshd").eval()
    x = randn(2, 6, 16)
    assert_close(module(x, OTHER_PADDING, **given), module(x, pair))
    for other in (OTHER_PADDING.flip(-1), OTHER_PADDING[1:]):  # on the left, and for all rows
        pair = (PADDING, other)[:: 1 if side == "q" else -1]
        expected = attn_dispatch.attention(*inputs, attention_mask=pair).flatten(2)
        assert_close(core(*inputs, other, **given), expected)
        assert_close(core(*inputs, (other, other), **given), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 6), (2, 1, 6), (2, 1, 1, 6)], ids=str)
def test_the_core_takes_numbers_for_a_mask_and_the_other_modules_do_not(shape, dtype):
    mask, inputs, x = (2 * PADDING).view(shape).to(dtype), qkv(), randn(2, 6, 16)
    core = te.DotProductAttention(2, 8, None, 0.0, "bshd", "padding")
    for given in (mask, (mask, mask.clone())):
        assert_close(core(*inputs, given), core(*inputs, PADDING))
    layer = layer_of(self_attn_mask_type="padding")
    if dtype == torch.bool:
        assert_close(layer(x, mask), layer(x, PADDING))
        return
    for call in (layer, partial(layer.self_attention, cu_seqlens_q=LENGTHS)):
        with pytest.raises(TypeError, match=r"expected torch\.bool"):
            call(x, mask)


def test_a_decoder_takes_the_encoders_padding_from_its_mask_if_it_has_no_lengths():
    types = {"self_attn_mask_type": "padding_causal", "enc_dec_attn_mask_type": "padding"}
    layer, x, memory = layer_of(layer_type="decoder", **types), randn(2, 6, 16), randn(2, 6, 16)
    masks = {"encoder_output": memory, "enc_dec_attn_mask": (PADDING, OTHER_PADDING)}
    expected = layer_of(attn_dispatch.TransformerLayer, layer_type="decoder", **types)(
        x, PADDING, **masks
    )
    assert_close(layer(x, cu_seqlens_q=LENGTHS, **masks), expected)


def test_each_side_of_cross_attention_takes_its_lengths_or_else_its_mask():
    core = te.DotProductAttention(2, 8, None, 0.0, "bshd", "padding", attention_type="cross")
    inputs, left = qkv(), PADDING.flip(-1)
    expected = core(*inputs, (OTHER_PADDING, PADDING))
    assert_close(core(*inputs, (OTHER_PADDING, ~PADDING), cu_seqlens_kv=LENGTHS), expected)
    expected = core(*inputs, (PADDING, left))
    assert_close(core(*inputs, (~PADDING, left), cu_seqlens_q=LENGTHS), expected)


@pytest.mark.parametrize(
    ("mask_type", "diagonal", "shift"),
    [("no_mask", None, 3), ("no_mask", False, 0), ("causal", None, 0), ("arbitrary", None, 3)],
)
def test_windows_and_alibi_follow_transformer_engines_diagonal(mask_type, diagonal, shift):
    (q, k, v), right = qkv(sq=3), int(mask_type != "causal")
    ahead = (torch.arange(6) - torch.arange(3)[:, None] - shift).to(DEVICE)
    alibi = -torch.tensor([2**-4, 2**-8], device=DEVICE)[:, None, None] * ahead.abs()
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 + alibi
    weights = scores.masked_fill((ahead < -2) | (ahead > right), -torch.inf).softmax(-1)
    core = te.DotProductAttention(2, 8, None, 0.0, "bshd", mask_type, (2, right), diagonal)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)
    assert_close(core(q, k, v, core_attention_bias_type="alibi"), expected)


def test_an_arbitrary_type_takes_its_mask_alone_and_may_have_none():
    core, inputs = te.DotProductAttention(2, 8, None, 0.0, "bshd", "arbitrary"), qkv()
    hidden = randn(2, 1, 6, 6) > 0.5
    expected = attn_dispatch.attention(*inputs, attention_mask=hidden).flatten(2)
    assert_close(core(*inputs, hidden, cu_seqlens_q=LENGTHS), expected)
    assert_close(core(*inputs, hidden.int()), expected)
    layer, x = layer_of(self_attn_mask_type="arbitrary"), randn(2, 6, 16)
    assert_close(layer(x, hidden, cu_seqlens_q=LENGTHS), layer(x, hidden))
    assert_close(core(*inputs), attn_dispatch.attention(*inputs).flatten(2))


@pytest.mark.parametrize("mask_type", ["causal", "causal_bottom_right"])
def test_a_causal_type_overrules_the_diagonal(mask_type):
    inputs, contrary = qkv(sq=3), mask_type == "causal"
    core = te.DotProductAttention(2, 8, None, 0.0, "bshd", mask_type, None, contrary)
    expected = attn_dispatch.attention(*inputs, attn_mask_type=mask_type).flatten(2)
    assert_close(core(*inputs), expected)
    assert_close(core(*inputs, bottom_right_diagonal=contrary), expected)
    band = {"attn_mask_type": "no_mask", "window_size": (1, 1)}
    expected = attn_dispatch.attention(*inputs, **band, bottom_right_diagonal=contrary)
    assert_close(core(*inputs, **band), expected.flatten(2))


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd"])
def test_drop_path_drops_along_the_first_axis(qkv_format):
    layer, x = layer_of(attn_input_format=qkv_format, drop_path_rate=0.5), randn(40, 40, 16)
    is_dropped = (layer(x) == x).all(-1)
    assert 0 < is_dropped.sum() < is_dropped.numel()
    assert torch.equal(is_dropped.all(1), is_dropped.any(1))


def test_sinks_are_in_fp32_and_the_rest_in_params_dtype():
    layer = te.TransformerLayer(16, 24, 2, params_dtype=torch.bfloat16, softmax_type="learnable")
    wide = [name for name, x in layer.named_parameters() if x.dtype == torch.float32]
    assert wide == ["self_attention.core_attention.softmax_offset"]
    assert {x.device.type for x in layer.parameters()} == {DEVICE}
    layer(randn(6, 2, 16, dtype=torch.bfloat16)).float().square().sum().backward()
    assert layer.get_parameter(wide[0]).grad.abs().min() > 0


@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("is_paged", [False, True])
@torch.no_grad()
def test_decoding_as_transformer_engines_programs_do(qkv_format, is_paged):
    options = {"self_attn_mask_type": "padding_causal", "layer_number": 1}
    layer, angles = (
        layer_of(attn_input_format=qkv_format, **options),
        te.RotaryPositionEmbedding(4)(8),
    )
    cache = te.InferenceParams(3, 8, 2, 4, torch.float32, None, is_paged, 6, 4, 8, qkv_format)
    x, start = randn(2, 6, 16), 0
    whole = layer_of(layer_number=1)(x, rotary_pos_emb=angles)
    arrange = {"sbhd": lambda x: x.transpose(0, 1), "thd": lambda x: x.flatten(0, 1)}.get(
        qkv_format, lambda x: x
    )
    starts, of_q, of_kv = cache.get_seqlens_pre_step(), cache.cu_seqlens_q, cache.cu_seqlens_kv
    for new in (4, 1, 1):
        cache.pre_step({7: new, 9: new})
        total = start + new
        assert starts.tolist() == [start, start, 0]
        assert of_q.tolist() == [0, new, 2 * new, 2 * new]
        assert of_kv.tolist() == [0, total, 2 * total, 2 * total]
        out = layer(
            arrange(x[:, start:total]),
            PADDING,
            inference_params=cache,
            rotary_pos_emb=angles,
            cu_seqlens_q=cache.cu_seqlens_q,
            cu_seqlens_kv=cache.cu_seqlens_kv,
            max_seqlen_q=4,
            max_seqlen_kv=8,
        )
        assert_close(out, arrange(whole[:, start:total]))
        start = total


def test_rope_takes_the_context_parallel_place_by_position():
    x, angles = randn(4, 2, 2, 8), te.RotaryPositionEmbedding(8)(8)
    expected = attn_dispatch.apply_rotary_pos_emb(x, angles[2:6])
    assert_close(
        te.apply_rotary_pos_emb(x, angles, "sbhd", None, False, True, None, 2, 1), expected
    )


def test_rope_is_built_on_the_gpu_under_the_meta_device(monkeypatch):
    expected = te.RotaryPositionEmbedding(8)(4)
    monkeypatch.setattr(te.attention.rope, "as_device", lambda: torch.device(DEVICE))
    with torch.device("meta"):
        rope = te.RotaryPositionEmbedding(8)
    assert_close(rope(4), expected)


def test_resetting_every_module_keeps_rescaled_frequencies():
    with torch.device("meta"):
        rope = te.RotaryPositionEmbedding(8)
    rope.reset_parameters()
    expected = te.RotaryPositionEmbedding(8)(4)
    rope.inv_freq /= 8
    rope.reset_parameters()
    assert_close(rope(4), expected / 8)
    rope.inv_freq = rope.inv_freq.bfloat16()
    rope.reset_parameters()
    assert_close(rope(4), expected)


def test_a_layer_compiles_whole_and_can_be_copied():
    layer = layer_of(self_attn_mask_type="padding_causal", qk_norm_type="RMSNorm")
    x, options = randn(2, 6, 16), {"rotary_pos_emb": te.RotaryPositionEmbedding(4)(6)}
    options |= {"attention_mask": OTHER_PADDING, "cu_seqlens_q": LENGTHS, "max_seqlen_q": 6}
    expected = results_of(layer, layer, x, **options)
    assert_near(results_of(traced(layer), layer, x, **options), expected)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_near(results_of(twin, twin, x, **options), expected)
        assert twin.layernorm_mlp.fc2_weight.partition_dim == 1


def test_a_layer_on_the_meta_device_gets_its_weights_when_reset():
    filled = []
    options = {"layer_type": "decoder", "softmax_type": "learnable", "output_layernorm": True}
    layer = te.TransformerLayer(16, 24, 2, device="meta", init_method=filled.append, **options)
    assert all(x.is_meta for x in layer.parameters())
    assert not filled
    layer = te.TransformerLayer(16, 24, 2, device="meta", **options)
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    assert_close(layer.state_dict(), te.TransformerLayer(16, 24, 2, **options).state_dict())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_our_own_modules_apply_such_a_mask_and_warn_once(is_compiled):
    layer, x = layer_of(attn_dispatch.TransformerLayer), randn(2, 6, 16)
    run = traced(layer) if is_compiled else layer
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = layer(x, PADDING, "padding_causal")
        assert not caught
        for _ in range(2):
            assert_close(run(x, PADDING), expected)
    assert sum("TransformerEngine would ignore" in str(x.message) for x in caught) == 1


@pytest.mark.parametrize(
    "name",
    [
        *("NVTE_FLASH_ATTN_V3", "NVTE_FUSED_ATTN_USE_FAv2_BWD", "NVTE_FUSED_ATTN_BACKEND"),
        *("NVTE_APPLY_QK_LAYER_SCALING", "NVTE_MASKED_SOFTMAX_FUSION", "NVTE_BATCH_MHA_P2P_COMM"),
        *("NVTE_DPA_FP8_RECIPE", "NVTE_FP8_DPA_BWD", "NVTE_UnfusedDPA_Emulate_FP8"),
        *("NVTE_FUSED_MLA_Q_UPROJ", "NVTE_PRINT_RANK"),
    ],
)
def test_a_variable_that_is_not_followed_is_warned_of_once(name, monkeypatch):
    for variable in (name, "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_FLASH_ATTN_V4"):
        monkeypatch.setenv(variable, "1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        te.TransformerLayer(16, 24, 2, layer_type="decoder")
        te.get_attention_backend(te.AttentionParams())
    assert [str(x.message).split()[0] for x in caught] == [name]
