"""Small random diffusers models against their default attention, and the backend's arguments."""

import copy
import pickle

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from diffusers.models.attention_processor import AttnProcessor
from torch.nn.attention.flex_attention import create_block_mask

import attn_dispatch.integrations.diffusers  # noqa: F401
from attn_dispatch import BlockMask
from tests.support.helpers import on_gpus, targets
from tests.support.small_models import assert_same

NAME = "attn_dispatch"
SIZES = {"num_attention_heads": 2, "attention_head_dim": 16}
TEXT = torch.arange(7) < torch.tensor([[7], [3]])


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
        **SIZES,
    )
    inputs = {"hidden_states": torch.randn(2, 16, 4), "pooled_projections": torch.randn(2, 8)}
    return model, inputs | {"img_ids": torch.rand(16, 3), "txt_ids": torch.zeros(7, 3)}


def wan():
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=8, freq_dim=16, ffn_dim=32, num_layers=1, **SIZES
    )
    return model, {"hidden_states": torch.randn(2, 4, 3, 4, 4)}


def sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=8,
        caption_projection_dim=32,
        pooled_projection_dim=8,
        pos_embed_max_size=8,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
        **SIZES,
    )
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8), "pooled_projections": torch.randn(2, 8)}
    return model, inputs


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=8,
        axes_dims_rope=(8, 4, 4),
        **SIZES,
    )
    inputs = {"hidden_states": torch.randn(2, 16, 16), "img_shapes": [(1, 4, 4)] * 2}
    return model, inputs | {"encoder_hidden_states_mask": TEXT}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, {"sample": torch.randn(2, 4, 4, 4), "encoder_attention_mask": TEXT}


CALLS = {flux: 2, wan: 2, sd3: 3, qwen_image: 2, unet: 2}
"""Each model has this many attention layers."""


def twins(make, device="cpu"):
    """(ours, the default, their inputs)."""
    default, inputs = make()
    inputs |= {"encoder_hidden_states": torch.randn(2, 7, 8), "timestep": torch.tensor([1.0, 5])}
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    ours = copy.deepcopy(default.to(device))
    ours.set_attention_backend(NAME)
    default.set_attention_backend("native")  # Some releases would follow the latest choice.
    return ours, default, inputs


def output_and_gradients(model, inputs, run=None):
    model.zero_grad()
    out = (model if run is None else run)(**inputs, return_dict=False)[0]
    out.backward(torch.arange(out.numel(), device=out.device).sin().view(out.shape))
    return [out.detach(), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]


@targets(None)
@pytest.mark.parametrize("make", CALLS)
def test_a_model_matches_its_default_attention(backend, device, make, ran):
    ours, default, inputs = twins(make, device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = output_and_gradients(default, inputs)
        assert not ran
        assert_same(output_and_gradients(ours, inputs), expected)
    assert [which for _, which in ran] == ["forward"] * CALLS[make] + ["backward"] * CALLS[make]


def test_padded_text_is_a_key_mask(calls):
    ours, _, inputs = twins(qwen_image)
    ours(**inputs)
    assert len(calls) == CALLS[qwen_image]
    for call in calls:
        assert (call.hidden, call.bias, call.padding_q) == (None, None, None)
        assert call.padding_kv.shape == (2, 7 + 16)


@pytest.mark.parametrize("make", [flux, sd3])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_recomputes_are_ours_too(make, is_compiled, calls, graphs):
    ours, default, inputs = twins(make)
    ours.enable_gradient_checkpointing()
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours
    assert_same(output_and_gradients(ours, inputs, run), output_and_gradients(default, inputs))
    assert len(calls) == 2 * CALLS[make]


@pytest.mark.parametrize("make", [flux, sd3])
@torch.no_grad()
def test_the_choice_is_copied_and_can_be_undone(make, calls):
    ours, _, inputs = twins(make)
    for undo in (
        lambda x: x.reset_attention_backend(),
        lambda x: x.set_attention_backend("native"),
    ):
        for model in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
            calls.clear()
            model(**inputs)
            undo(model)
            model(**inputs)
            assert len(calls) == CALLS[make]


@torch.no_grad()
def test_diffusers_own_block_takes_the_name(calls):
    _, default, inputs = twins(flux)
    default.reset_attention_backend()
    with attention_backend(NAME):
        default(**inputs)
    assert len(calls) == CALLS[flux]


def test_a_processor_that_cannot_be_switched_is_named():
    model = unet()[0]
    model.set_attn_processor(AttnProcessor())
    with pytest.warns(UserWarning, match="no effect on AttnProcessor,"):
        model.set_attention_backend(NAME)
    model.set_attention_backend("native")


def near(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx).abs() <= 2


@pytest.mark.parametrize("kind", ["ours", "flex"])
def test_a_block_mask_goes_where_a_mask_tensor_would(kind, calls):
    ours, default, inputs = twins(wan)
    mask = BlockMask.from_mask_mod(near, 12, 12)
    given = mask if kind == "ours" else create_block_mask(near, None, None, 12, 12, "cpu")
    for model, each in ((ours, given), (default, mask.to_dense())):
        model.blocks[0].attn1.register_forward_pre_hook(
            lambda _layer, args, each=each: (*args[:2], each, *args[3:])
        )
    assert_same(output_and_gradients(ours, inputs), output_and_gradients(default, inputs))
    assert [call.mods is not None for call in calls] == [True, False]


def test_flux_hands_a_block_mask_to_its_layers(calls):
    (ours, default, inputs), mask = twins(flux), BlockMask.from_mask_mod(near, 7 + 16, 7 + 16)
    results = (
        output_and_gradients(model, inputs | {"joint_attention_kwargs": {"attention_mask": each}})
        for model, each in ((ours, mask), (default, mask.to_dense()))
    )
    assert_same(*results)
    assert [call.mods is not None for call in calls] == [True, True]


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize(
    "given",
    [
        {"is_causal": True},
        {"scale": 0.7},
        {"enable_gqa": True},
        {"attn_mask": TEXT},
        {"attn_mask": torch.ones(5, 7).tril().bool()},
        {"attn_mask": torch.linspace(-2, 2, 14).view(2, 7)},
        {"attn_mask": torch.linspace(-2, 2, 140).view(4, 5, 7)},
    ],
    ids=["causal", "scale", "gqa", "keys", "pairs", "added_to_keys", "added_to_pairs"],
)
def test_arguments_mean_what_they_do_to_native(given, return_lse, calls):
    q, (k, v) = torch.randn(2, 5, 4, 8), torch.randn(2, 2, 7, 2 if "enable_gqa" in given else 4, 8)
    more = {"attention_kwargs": {"return_lse": return_lse}}
    out = dispatch_attention_fn(q, k, v, **given, **more, backend=NAME)
    expected = dispatch_attention_fn(q, k, v, **given, backend="native")
    torch.testing.assert_close(out[0] if return_lse else out, expected)
    assert len(calls) == 1


def test_the_lse_has_its_heads_last():
    q, k = torch.randn(2, 5, 4, 8), torch.randn(2, 7, 4, 8)
    more = {"attention_kwargs": {"return_lse": True}}
    lse = dispatch_attention_fn(q, k, k, scale=1.0, **more, backend=NAME)[1]
    torch.testing.assert_close(lse, torch.einsum("bqhd,bkhd->bqhk", q, k).logsumexp(3))


@pytest.mark.parametrize("return_lse", [False, True])
def test_dropout_is_applied(return_lse, calls):
    q, more = torch.randn(2, 5, 4, 8), {"attention_kwargs": {"return_lse": return_lse}}
    dispatch_attention_fn(q, q, q, dropout_p=0.25, **more, backend=NAME)
    assert calls[0].params.attention_dropout == 0.25


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"parallel_config": object()}, NotImplementedError, "context parallelism"),
        ({"attention_kwargs": {"window_size": (1, 1)}}, NotImplementedError, "window_size"),
        ({"attention_kwargs": {"softcap": 5.0}}, NotImplementedError, "softcap"),
        ({"attention_kwargs": {"deterministic": True}}, NotImplementedError, "deterministic"),
        ({"attn_mask": torch.ones(3, 3)}, ValueError, "attn_mask has shape"),
        ({"query": torch.ones(5, 4, 8)}, ValueError, r"query has shape \[5, 4, 8\]"),
    ],
)
def test_what_is_not_served_is_refused_by_name(given, error, words):
    operands = dict.fromkeys(("query", "key", "value"), torch.randn(2, 5, 4, 8))
    with pytest.raises(error, match=words):
        dispatch_attention_fn(**operands | given, backend=NAME)


@on_gpus(None)
def test_a_padded_call_does_not_wait_for_the_gpu(backend, device):
    q, mask = torch.randn(2, 7, 4, 64, device=device, dtype=torch.bfloat16), TEXT.to(device)
    first = dispatch_attention_fn(q, q, q, mask, backend=NAME)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = dispatch_attention_fn(q, q, q, mask, backend=NAME)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
