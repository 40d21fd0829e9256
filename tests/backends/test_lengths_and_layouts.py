"""Inputs of the kinds that have broken attention kernels, on each backend that takes them."""

import pytest
import torch

from attn_dispatch import (
    attention,
    last_decision,
)
from attn_dispatch.testing.accuracy import Reference, evaluate
from attn_dispatch.testing.cases import STORAGES, Case
from attn_dispatch.testing.conformance import inputs_for, poison_free_memory
from tests.support.helpers import (
    EVERY,
    FLASH,
    FUSED,
    RAGGED,
    VENDORS,
    assert_acceptable,
    assert_right,
    attend_with,
    both_passes,
    grad_for,
    half,
    int32,
    on_gpus,
    packed,
    qkv,
    right_or_refused,
    targets,
)


@targets(*RAGGED)
@pytest.mark.parametrize("d", [128, 256])
@pytest.mark.parametrize("swap", [False, True])
def test_empty_sequences(backend, device, d, swap, ran):
    lengths = [[0, 90, 40, 0], [70, 100, 40, 130]][:: -1 if swap else 1]
    assert_right(backend, packed(*lengths, h=2, hkv=1, d=d, dtype=half(device), device=device))
    assert ran == both_passes(backend)


@targets(*RAGGED)
def test_rows_before_and_after_the_sequences_are_zero(backend, device, ran):
    arguments = packed([100, 140], spare=16, h=2, dtype=half(device), device=device)
    arguments["cu_seqlens_q_padded"] = int32([7, 110, 250], device)
    assert_right(backend, arguments)
    for result in evaluate(
        attention, {**arguments, "backend": backend}, grad_for(arguments)
    ).values():
        assert not torch.cat([result[:7], result[107:110], result[250:]]).any()
    assert set(ran) == set(both_passes(backend))


@targets(*RAGGED)
@pytest.mark.parametrize("side", ["q", "kv"])
def test_lengths_on_one_side_only(backend, device, side, ran):
    arguments = qkv(b=3, sq=40, skv=150, h=2, dtype=half(device), device=device)
    arguments |= {f"seqlens_{side}": int32([33, 0, 1], device)}
    arguments["attn_mask_type"] = "padding_causal_bottom_right"
    right_or_refused(backend, arguments, ran)


@targets(*RAGGED)
def test_packed_single_queries(backend, device, ran):
    arguments = packed([1, 0, 1], [50, 7, 200], spare=2, hkv=2, dtype=half(device), device=device)
    assert_right(backend, {**arguments, "attn_mask_type": "causal_bottom_right"})
    assert ran == both_passes(backend)


@targets(*EVERY)
@pytest.mark.parametrize(("sq", "skv"), [(1, 1), (1, 8), (3, 8), (8, 3), (8, 1)])
@pytest.mark.parametrize("mask", ["causal", "causal_bottom_right"])
def test_diagonals(backend, device, sq, skv, mask, ran):
    arguments = qkv(sq=sq, skv=skv, h=2, dtype=half(device), device=device)
    refused_by = [*FLASH, "cudnn_torch"]
    refused_by += ["cudnn_frontend"] if sq == skv else []
    right_or_refused(backend, {**arguments, "attn_mask_type": mask}, ran, refused_by)


@targets(*RAGGED)
@pytest.mark.parametrize(
    "window", [(0, 0), (127, 0), (128, 0), (159, 0), (160, 0), (2**40, 0), (0, -1)]
)
def test_window_edges(backend, device, window, ran):
    arguments = qkv(b=1, sq=160, h=1, dtype=half(device), device=device)
    right_or_refused(backend, {**arguments, "window_size": window}, ran)


@targets(*EVERY)
@pytest.mark.parametrize("layout", ["broadcast", "transposed", "sliced"])
def test_output_gradient_layouts(backend, device, layout, ran):
    arguments = {**qkv(sq=48, h=2, dtype=half(device), device=device), "attn_mask_type": "causal"}
    grad = grad_for(arguments)
    assert_right(backend, arguments, grad)  # a plan made for this layout must not get the next
    layouts = {
        "broadcast": grad[0, 0, 0, 0].expand_as(grad),
        "transposed": grad.transpose(1, 2).contiguous().transpose(1, 2),
        "sliced": torch.cat([grad, grad], 3)[..., 64:],
    }
    assert_right(backend, arguments, layouts[layout])
    assert ran == both_passes(backend) * 2


@on_gpus(None, *FUSED)
@pytest.mark.parametrize("storage", STORAGES[1:])
@pytest.mark.parametrize("heads", ["mha", "mqa"])
@pytest.mark.parametrize(
    "layout",
    [("bshd", "dense"), ("sbhd", "padded"), ("bhsd", "dense"), ("thd", "packed_with_gaps")],
    ids="-".join,
)
def test_every_storage_reaches_the_kernel(backend, device, storage, heads, layout, ran):
    """At a head size that needs no padding, as the padded copy would hide the strides."""
    case = Case("bfloat16", *layout, "causal", "either", heads, "equal", (64, 64), storage)
    arguments, grad, *_ = inputs_for(backend, case, torch.device(device))
    right_or_refused(
        backend, arguments, ran, ["cudnn_torch"] if "dense" not in layout else [], grad
    )


@on_gpus(None, *FUSED)
@pytest.mark.parametrize("sliced", ["q", "k", "v", "qkv", "g"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_slices_of_a_fused_projection(backend, device, sliced, is_packed, ran):
    sizes = {"hkv": 2, "d": 128, "dtype": torch.bfloat16, "device": device}
    arguments = packed([55, 317, 0, 575], **sizes) if is_packed else qkv(sq=300, **sizes)
    arguments |= {"attn_mask_type": "causal", "g": grad_for(arguments)}
    for name in sliced:
        arguments[name] = torch.cat([arguments[name]] * 3, -2).chunk(3, -2)[1]
    grad = arguments.pop("g")
    right_or_refused(backend, arguments, ran, ["cudnn_torch"] if is_packed else [], grad)


@targets(*EVERY)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_keys_broadcast_by_a_zero_stride(backend, device, axis, ran):
    arguments = qkv(sq=24, h=2, dtype=half(device), device=device)
    k = arguments["k"].narrow(axis, 0, 1).expand_as(arguments["k"])
    assert_right(backend, {**arguments, "k": k})
    assert ran == both_passes(backend)


@targets(*EVERY)
@pytest.mark.parametrize(
    ("sq", "skv", "mask"),
    [
        (192, 192, "no_mask"),
        (192, 192, "causal"),
        (1, 128, "no_mask"),
        (256, 192, "causal"),
        (192, 128, "no_mask"),
        (70, 160, "no_mask"),
        (64, 224, "no_mask"),
        (70, 201, "no_mask"),
    ],
)
def test_very_low_scores(backend, device, sq, skv, mask, ran):
    arguments = qkv(b=1, sq=sq, skv=skv, h=2, dtype=half(device), device=device)
    arguments["q"][..., 0], arguments["k"][..., 0] = 32, -30
    refused_by = ["cudnn_torch", *(FLASH if sq > skv else [])]
    right_or_refused(backend, {**arguments, "attn_mask_type": mask}, ran, refused_by)


@targets(*EVERY)
@pytest.mark.parametrize("scale", [-0.3, 0.0, 1.0])
def test_any_softmax_scale(backend, device, scale, ran):
    arguments = qkv(sq=20, h=2, dtype=half(device), device=device)
    assert_right(backend, {**arguments, "attn_mask_type": "causal", "softmax_scale": scale})
    assert ran == both_passes(backend)


@on_gpus(None, *FUSED)
@pytest.mark.parametrize(
    "dims",
    [
        (1, 1),
        (20, 20),
        (63, 63),
        (80, 80),
        (136, 136),
        (192, 192),
        (200, 200),
        (128, 256),
        (512, 512),
    ],
)
def test_odd_head_sizes(backend, device, dims, ran):
    arguments = qkv(sq=256, h=9, hkv=3, d=dims[0], dv=dims[1], dtype=torch.bfloat16, device=device)
    refused_by = (*VENDORS, "hopper") if max(dims) > 256 else []
    right_or_refused(backend, {**arguments, "attn_mask_type": "causal"}, ran, refused_by)


@targets(*RAGGED)
def test_packed_latent_heads(backend, device, ran):
    arguments = packed([70, 3, 90], h=2, d=192, dv=128, dtype=half(device), device=device)
    right_or_refused(backend, {**arguments, "attn_mask_type": "causal"}, ran)


@targets(*RAGGED)
def test_unused_rows_are_zero_in_memory_that_held_nan(backend, device, ran):
    arguments = packed([100, 150], spare=6, h=2, dtype=half(device), device=device)
    grad = grad_for(arguments)
    poison_free_memory([grad] * 4, grad.dtype)
    results = evaluate(attend_with(backend), arguments, grad)
    assert not any(result[250:].any() for result in results.values())
    assert_acceptable(Reference(arguments, grad).compare(results))
    assert ran == both_passes(backend)


@targets(*RAGGED)
def test_a_window_of_four_has_four_equal_weights(backend, device):
    v = torch.eye(64, dtype=half(device), device=device)[None, :, None]
    weights = attention(0 * v, v, v, window_size=(3, 0), backend=backend)[0, :, 0]
    assert torch.equal(weights[3:], torch.full_like(weights, 0.25).tril().triu(-3)[3:])
    assert backend in (None, last_decision().backend)


@targets(None, "triton", "unfused")
@pytest.mark.parametrize("dropout_p", [0, 0.1])
@pytest.mark.parametrize(("s", "window"), [(1, None), (2, None), (3, None), (70, (0, 0))])
def test_gradients_over_very_few_keys(backend, device, s, window, dropout_p, ran):
    """They are tiny or 0, so the rounding of the output must not reach them."""
    for _ in range(3):
        arguments = qkv(b=1, sq=s, h=1, dtype=half(device), device=device)
        right_or_refused(backend, {**arguments, "window_size": window, "dropout_p": dropout_p}, ran)


@targets(None, "triton", "unfused")
def test_a_key_with_nearly_all_the_weight_does_not_hide_the_others(backend, device, ran):
    """As a model's first token often has. The gradients then come from the small remainder."""
    arguments = qkv(b=1, sq=40, skv=200, h=1, device=device)
    arguments["q"] *= 0.3
    arguments["q"][..., 0], arguments["k"][..., 0] = 8, 0
    arguments["k"][:, 0] = 18 * torch.eye(64, device=device)[0]
    arguments["v"] += 1
    arguments["v"][:, 0] *= 1e-3
    arguments["attention_mask"] = torch.arange(200, device=device)[None] == 5
    right_or_refused(backend, arguments, ran, (), 1024 * grad_for(arguments))


@targets(*EVERY)
@pytest.mark.parametrize("strides", [(99, 11, 1, 1), (1, 32, 8, 1)])
def test_queries_that_overlap_by_all_but_one_element(backend, device, strides, ran):
    arguments = qkv(sq=9, d=8, dtype=half(device), device=device)
    arguments["q"] = arguments["q"].as_strided((2, 9, 4, 8), strides)
    right_or_refused(backend, arguments, ran)
