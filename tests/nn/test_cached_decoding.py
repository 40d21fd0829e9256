"""Decoding step by step gives what one pass over the whole sequence gives."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_dispatch import (
    DotProductAttention,
    InferenceParams,
    NoBackendError,
    RotaryPositionEmbedding,
    use_backend,
)
from attn_dispatch.core.fp8 import E4M3, round_to_fp8
from attn_dispatch.testing.accuracy import Reference
from tests.support.helpers import (
    HAS_GPU,
    RAGGED,
    assert_acceptable,
    assert_near,
    half,
    int32,
    on_gpus,
    qkv,
    small_layer,
    targets,
)
from tests.support.schedules import (
    PAGE_SIZES,
    cache_kinds,
    lengths_of,
    run_schedule,
    schedules,
    tight_cache,
)

HEADS, HEADS_KV, DIM = 4, 2, 64
LONGEST_CHUNK = {"cpu": 40, "cuda": 700}
OWN_KERNELS = (None, "triton", "unfused")
examples = settings(max_examples=8 if HAS_GPU else 4)


def page_sizes(is_paged, backend):
    """Triton compiles for each size, so it gets them all in one test only."""
    return (
        st.sampled_from(PAGE_SIZES if backend not in (None, "triton") else [16])
        if is_paged
        else st.none()
    )


def random_sequences(schedule, dtype, device, *shapes):
    return {
        name: [torch.randn(length, *shape, dtype=dtype, device=device) for shape in shapes]
        for name, length in lengths_of(schedule).items()
    }


def check_core(module, schedule, device, page_size, qkv_format, spare=0, fp8=False, **meaning):
    """Against the oracle, by the accuracy rule."""
    dtype, shapes = half(device), [(heads, DIM) for heads in (HEADS, HEADS_KV, HEADS_KV)]
    descales = (
        {"k_descale": torch.tensor([0.02, 0.5]), "v_descale": torch.tensor([0.1])} if fp8 else {}
    )
    cache = tight_cache(
        schedule, HEADS_KV, DIM, E4M3 if fp8 else dtype, page_size=page_size, **descales
    )
    inputs = random_sequences(schedule, dtype, device, *shapes)
    forward = partial(module, qkv_format=qkv_format, inference_params=cache)
    if "alibi_slopes" in meaning:
        slopes = meaning["alibi_slopes"]
        forward = partial(forward, core_attention_bias_type="alibi", alibi_slopes=slopes)
    with torch.no_grad():
        outputs = run_schedule(schedule, cache, qkv_format, inputs, forward, spare)
    for name, tensors in inputs.items():
        whole = {part: x[None] for part, x in zip("qkv", tensors, strict=True)}
        for label, descale in descales.items():
            whole[label] = descale.to(device)
            whole[label[0]] = round_to_fp8(whole[label[0]], whole[label][:, None], E4M3)
        reference = Reference({**whole, "attn_mask_type": "causal", **meaning})
        assert_acceptable(reference.compare({"out": outputs[name].view(whole["q"].shape)}))


@targets(*RAGGED)
@cache_kinds
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "bhsd", "thd"])
@examples
@given(data=st.data())
def test_any_schedule(backend, device, is_paged, qkv_format, ran, data):
    schedule = data.draw(schedules(LONGEST_CHUNK[device]))
    page_size, spare = data.draw(page_sizes(is_paged, backend)), data.draw(st.integers(0, 2))
    module = DotProductAttention(HEADS, DIM, HEADS_KV, backend=backend)
    check_core(module, schedule, device, page_size, qkv_format, spare)
    assert backend is None or set(ran) <= {(backend, "forward")}
    assert module.last_decision.backend == (backend or module.last_decision.backend)


@targets("triton")
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_every_page_size(backend, device, page_size, ran):
    long = 300 if device == "cpu" else 2100
    schedule = [{"a": 5, "b": 33}, {"b": 1, "c": 3}, {"c": long, "b": 2}, {"b": 1, "c": 1}]
    module = DotProductAttention(HEADS, DIM, HEADS_KV, backend=backend)
    check_core(module, schedule, device, page_size, "thd")
    assert set(ran) == {(backend, "forward")}


@targets(*OWN_KERNELS)
@cache_kinds
@pytest.mark.parametrize("fp8", [False, True], ids=["16_bits", "fp8"])
@examples
@given(data=st.data())
def test_window_sinks_softcap_and_alibi(backend, device, is_paged, fp8, ran, data):
    schedule, left = data.draw(schedules(LONGEST_CHUNK[device])), data.draw(st.integers(0, 30)) ** 2
    meaning = {"window_size": (left, 0), "softcap": 5.0}
    module = DotProductAttention(
        HEADS, DIM, HEADS_KV, softmax_type="learnable", backend=backend, **meaning
    )
    meaning["sinks"] = module.to(device).softmax_offset.detach().normal_()
    meaning["alibi_slopes"] = torch.rand(HEADS, device=device) / 8
    check_core(module, schedule, device, 16 if is_paged else None, "thd", 1, fp8, **meaning)
    assert backend is None or set(ran) <= {(backend, "forward")}


@on_gpus("flash4", "flash2", "flash_torch", "cudnn_frontend")
@cache_kinds
@examples
@given(data=st.data())
def test_window_and_sinks_on_the_vendors(backend, device, is_paged, ran, data):
    schedule, left = data.draw(schedules(LONGEST_CHUNK[device])), data.draw(st.integers(0, 20)) ** 2
    options = {"window_size": (left, 0), "softmax_type": "off-by-one", "backend": backend}
    module = DotProductAttention(HEADS, DIM, HEADS_KV, **options)
    meaning = {"window_size": (left, 0), "sinks": torch.zeros(HEADS, device=device)}
    check_core(module, schedule, device, 16 if is_paged else None, "bshd", **meaning)
    assert set(ran) <= {(backend, "forward")}


@targets(*RAGGED)
@cache_kinds
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "thd"])
@settings(max_examples=3)
@given(data=st.data())
@torch.no_grad()
def test_a_stack_of_layers(backend, device, is_paged, qkv_format, ran, data):
    schedule, dtype = data.draw(schedules(LONGEST_CHUNK[device], steps=4)), half(device)
    options = {"num_gqa_groups": HEADS_KV, "kv_channels": DIM, "attn_input_format": qkv_format}
    options |= {"fuse_qkv_params": data.draw(st.booleans()), "device": device}
    options["qk_norm_type"] = data.draw(st.sampled_from([None, "RMSNorm"]))
    layers = [small_layer(layer_number=n, params_dtype=dtype, **options) for n in (1, 2)]
    page_size = data.draw(page_sizes(is_paged, backend))
    cache = tight_cache(schedule, HEADS_KV, DIM, dtype, page_size=page_size)
    angles = RotaryPositionEmbedding(DIM)(cache.max_sequence_length).to(device)

    def forward(x, layers=layers, **arguments):
        for layer in layers:
            x = layer(x, rotary_pos_emb=angles, **arguments)
        return x

    inputs = random_sequences(schedule, dtype, device, (32,))
    ran.clear()
    with use_backend(backend):
        outputs = run_schedule(
            schedule, cache, qkv_format, inputs, partial(forward, inference_params=cache), 1
        )
    assert backend is None or set(ran) <= {(backend, "forward")}
    exact = [copy.deepcopy(layer).double() for layer in layers]
    for name, (x,) in inputs.items():
        if len(x):
            packing = {"cu_seqlens_q": int32([0, len(x)], device)} if qkv_format == "thd" else {}
            whole = x if packing else x.unsqueeze(qkv_format.index("b"))
            assert_near(
                [outputs[name]], [forward(whole.double(), exact, **packing).view(x.shape).to(dtype)]
            )


@targets(*RAGGED)
@cache_kinds
@torch.no_grad()
def test_a_freed_slot_does_not_affect_its_next_user(backend, device, is_paged, ran):
    module = DotProductAttention(HEADS, DIM, HEADS_KV, qkv_format="bshd", backend=backend)
    paging = {"is_paged": is_paged, "page_size": 16}
    used, fresh = (InferenceParams(2, 256, HEADS_KV, DIM, half(device), **paging) for _ in "ab")
    step = partial(qkv, h=HEADS, hkv=HEADS_KV, dtype=half(device), device=device)
    used.pre_step({"bad": 256, "worse": 200})
    module(*(x * torch.nan for x in step(sq=256).values()), inference_params=used)
    for tokens in (130, 1, 3):
        tensors, outs = step(sq=tokens).values(), []
        for cache in (used, fresh):
            cache.pre_step({"a": tokens, "b": 1})
            outs.append(module(*tensors, inference_params=cache))
        assert torch.equal(*outs)
    assert backend is None or set(ran) == {(backend, "forward")}


@targets(*RAGGED)
@cache_kinds
@torch.no_grad()
def test_nan_stays_in_its_own_sequence(backend, device, is_paged, ran):
    module = DotProductAttention(HEADS, DIM, HEADS_KV, qkv_format="bshd", backend=backend)
    cache = InferenceParams(3, 48, HEADS_KV, DIM, half(device), is_paged=is_paged, page_size=16)
    tensors = qkv(b=3, sq=40, h=HEADS, hkv=HEADS_KV, dtype=half(device), device=device)
    for x in tensors.values():
        x[0] = x[2] = torch.nan
    cache.pre_step({"bad": 40, "good": 19, "worse": 40})
    assert module(*tensors.values(), inference_params=cache)[1].isfinite().all()
    assert backend is None or set(ran) == {(backend, "forward")}


@on_gpus("cudnn_torch")
def test_a_backend_without_lengths_is_refused(backend, device, ran):
    cache = InferenceParams(2, 16, 4, DIM, half(device))
    cache.pre_step({0: 8, 1: 8})
    module = DotProductAttention(4, DIM, qkv_format="bshd", backend=backend)
    with pytest.raises(NoBackendError, match="paged"):
        module(*qkv(dtype=half(device), device=device).values(), inference_params=cache)
    assert not ran


@pytest.mark.parametrize("qkv_format", ["bshd", "thd"])
@torch.no_grad()
def test_a_decoder_caches_its_self_attention(qkv_format):
    layer = small_layer(layer_type="decoder", attn_input_format=qkv_format).double()
    x, memory = torch.randn(2, 2, 9, 32).double()
    call = {"rotary_pos_emb": RotaryPositionEmbedding(8)(9), "encoder_output": memory}
    shape, packing = (lambda x: x), {}
    if qkv_format == "thd":
        shape, packing = partial(torch.flatten, end_dim=1), {"cu_seqlens_q": int32([0, 9, 18])}
        call |= {"encoder_output": shape(memory), "cu_seqlens_kv": int32([0, 9, 18])}
    whole, cache = (
        layer(shape(x), **call, **packing).view(x.shape),
        InferenceParams(2, 9, 4, 8, x.dtype),
    )
    for part, right in zip(x.split([5, 1, 3], 1), whole.split([5, 1, 3], 1), strict=True):
        cache.pre_step(dict.fromkeys("ab", part.size(1)))
        torch.testing.assert_close(layer(shape(part), **call, inference_params=cache), shape(right))
    with pytest.raises(ValueError, match="cross-attention takes no causal mask, window or ALiBi"):
        layer(shape(part), **call, inference_params=cache, enc_dec_window_size=(2, 2))


@targets("triton", "unfused")
@torch.no_grad()
def test_a_bias_and_a_mask_go_by_position(backend, device):
    module = DotProductAttention(4, 16, qkv_format="bshd", backend=backend)
    tensors, bias = (
        qkv(sq=12, d=16, device=device).values(),
        torch.randn(1, 4, 12, 12, device=device),
    )
    left_padding = torch.arange(12, device=device) < torch.tensor([[0], [3]], device=device)
    forward = partial(module, core_attention_bias_type="post_scale_bias")
    whole = forward(*tensors, left_padding, core_attention_bias=bias)
    cache = InferenceParams(2, 40, 4, 16, torch.float32, is_paged=True, page_size=4)
    for start, stop in ((0, 7), (7, 8), (8, 12)):
        cache.pre_step(dict.fromkeys("ab", stop - start))
        step = partial(forward, *(x[:, start:stop] for x in tensors), inference_params=cache)
        out = step(left_padding[:, :stop], core_attention_bias=bias[:, :, start:stop, :stop])
        torch.testing.assert_close(out, whole[:, start:stop])
    with pytest.raises(ValueError, match="cover the cached keys too, 12 in all"):
        step(left_padding[:, 8:], core_attention_bias=bias[:, :, 8:])
    with pytest.raises(ValueError, match="cover the cached keys too"):
        step(left_padding[:, 11:], core_attention_bias=bias[:, :, 8:])
