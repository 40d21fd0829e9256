"""What the kernels do with mods beyond the conformance cases: skipping, extremes and gradients."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch

from attn_dispatch import BlockMask, NoBackendError, attention, last_decision
from attn_dispatch.backends.unfused import block_states
from attn_dispatch.core.mods.recorded import compiled, record
from attn_dispatch.testing.accuracy import Reference, evaluate
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import (
    assert_acceptable,
    assert_right,
    grad_for,
    half,
    int32,
    qkv,
    targets,
)
from tests.support.spies import replanned

ours = targets("triton", "hopper")
SIDE_ON_CPU = 64
"""The interpreter is slow, and its tiles are no larger."""
every = targets("unfused", "triton", "hopper")


@ours
@pytest.mark.parametrize("is_step", [False, True])
def test_hidden_blocks_are_never_read(backend, device, is_step, ran):
    assert_hidden_blocks_are_not_read(backend, device, is_step, has_padding=False)
    assert {name for name, _ in ran} == {backend}


@targets("triton")
@pytest.mark.parametrize("is_step", [False, True])
def test_hidden_blocks_are_never_read_beside_a_padding_mask(backend, device, is_step, ran):
    assert_hidden_blocks_are_not_read(backend, device, is_step, has_padding=True)
    assert {name for name, _ in ran} == {backend}


def assert_hidden_blocks_are_not_read(backend, device, is_step, has_padding):
    """A weight of 0 times NaN would be NaN. Three queries run on the decode kernel."""
    side = 128 if is_step or device == "cuda" else SIDE_ON_CPU
    queries, keys = 3 if is_step else 2 * side, 3 * side
    arguments = qkv(1, queries, keys, h=2, hkv=1, d=16, dtype=half(device), device=device)
    indices = int32([[2, 0], [0, 2]][: 1 if is_step else 2], device)
    arguments["block_mask"] = BlockMask.from_blocks(indices, queries, keys, block_size=side)
    if has_padding:
        arguments["attention_mask"] = torch.arange(keys, device=device)[None] > keys - 9
    grad = None if is_step else grad_for(arguments)
    reference = Reference(arguments, grad)
    for name in "kv":
        arguments[name][:, side : 2 * side] = torch.nan
    found = evaluate(partial(attention, backend=backend), arguments, grad)
    assert_acceptable(reference.compare(found))


@ours
def test_the_backward_pass_never_reads_queries_that_see_no_block(backend, device):
    side = 128 if device == "cuda" else SIDE_ON_CPU
    arguments = qkv(1, 2 * side, h=1, d=16, dtype=half(device), device=device)
    arguments["mask_mod"] = lambda b, h, i, j: (i >= side) & (j <= i)
    grad = grad_for(arguments)
    arguments["q"][:, :side] = grad[:, :side] = torch.nan
    results = evaluate(partial(attention, backend=backend), arguments, grad)
    assert all(results[name].isfinite().all() for name in ("out", "dk", "dv"))


@targets("triton")
@pytest.mark.parametrize("window", [None, (700, 0)])
@pytest.mark.parametrize("block_size", [16, (2, 200)])
def test_a_decode_step_over_blocks_chosen_for_each_head(backend, device, window, block_size):
    """The keys are long enough to be split, and each split takes a part of the visible tiles."""
    arguments = qkv(2, 2, 1200, h=4, hkv=2, d=16, dtype=half(device), device=device)
    indices = torch.randint(-1, 1200 // 16, (2, 4, 1, 9), device=device)
    indices = indices if block_size == 16 else indices % 7
    arguments |= {
        "block_mask": BlockMask.from_blocks(indices, 2, 1200, block_size=block_size),
        "seqlens_kv": int32([1200, 901], device),
        "attn_mask_type": "causal_bottom_right",
        "window_size": window,
        "return_lse": True,
    }
    assert_right(backend, arguments, None)


@every
@pytest.mark.parametrize("shift", [2**32, -(2**32), 99])
def test_an_index_out_of_range_reads_the_last_element(backend, device, shift):
    arguments = qkv(1, 16, h=1, d=16, dtype=half(device), device=device) | {"backend": backend}
    last = torch.arange(16, device=device) == 15
    out = attention(**arguments, mask_mod=lambda b, h, i, j: last[j.long() + shift] & (j == i))
    assert torch.equal(out, arguments["v"])


def finite_mask(s, b, h, i, j):
    return torch.where((i > 9) & (j < i), s, -1e9)


@every
def test_rows_that_a_finite_score_masks_attend_evenly(backend, device):
    arguments = qkv(1, 130, h=1, d=16, dtype=half(device), device=device)
    grad = torch.zeros_like(arguments["q"])
    grad[:, 0] = 130
    results = evaluate(partial(attention, backend=backend, score_mod=finite_mask), arguments, grad)
    torch.testing.assert_close(results["out"][:, 0], arguments["v"].mean(1), atol=0.01, rtol=0)
    torch.testing.assert_close(results["dv"], torch.ones_like(grad), atol=0.01, rtol=0)


@every
@pytest.mark.parametrize("is_trained", [False, True])
def test_nan_in_hidden_pairs_reaches_no_gradient(backend, device, is_trained):
    def decay(s, b, h, i, j, power, safe):
        distance = i - j + 1.0
        return s * (distance.clamp(min=1) if safe else distance).sqrt() ** power.half()[0]

    arguments = qkv(1, 70, h=1, d=16, dtype=half(device), device=device)
    arguments["attn_mask_type"], grad = "causal", grad_for(arguments)
    power = torch.tensor([-1.0], device=device) if is_trained else int32([-1], device)
    raw, safe = (
        evaluate(
            partial(attention, backend=backend),
            arguments | {"score_mod": partial(decay, power=power, safe=safe)},
            grad,
        )
        for safe in (False, True)
    )
    assert ("dpower" in raw) == is_trained
    torch.testing.assert_close(raw, safe, atol=0.02, rtol=0.02)


@every
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_only_a_captured_tensor_is_trained_and_it_is_read_twice(backend, device, dtype):
    arguments = qkv(1, 40, h=2, d=16, dtype=torch.float16, device=device)
    table = torch.randn(40, 2, dtype=dtype, device=device, requires_grad=True)
    view, grad = table.T, grad_for(arguments)
    with_bias = attention(**arguments, bias=view[:, :, None] * view[:, None], backend="unfused")
    score_mod = lambda s, b, h, i, j: s + view[h, i] * view[h, j]  # noqa: E731
    with_mod = attention(**arguments, score_mod=score_mod, backend=backend)
    found, expected = (torch.autograd.grad(x, table, grad)[0] for x in (with_mod, with_bias))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@ours
def test_a_deterministic_call_trains_captured_tensors_on_unfused(backend, device):
    arguments = qkv(1, 16, d=16, dtype=half(device), device=device) | {"deterministic": True}
    gain = torch.ones(4, device=device, requires_grad=True)
    arguments["score_mod"] = lambda s, b, h, i, j: s * gain[h]
    with pytest.raises(NoBackendError, match="no fixed order"):
        attention(**arguments, backend=backend)
    attention(**arguments)
    assert last_decision().backend == "unfused"
    gain.requires_grad_(False)
    assert_right(backend, arguments)


@targets("triton")
@pytest.mark.parametrize("sides", [(16, 16), (32, 128), (128, 64)])
@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: (i + 40 * b >= j) & (i - j < 99 * h + 50),
        lambda b, h, i, j: i // 128 == j // 128,
        lambda b, h, i, j: j < 150,
    ],
)
def test_the_kernel_finds_the_states_that_pytorch_does(backend, device, sides, mask_mod):
    from attn_dispatch.backends.triton.prepass import blocks

    recorded = record(None, mask_mod, torch.device(device))._replace(blocks=sides)
    shape = 2, 2, -(-130 // sides[0]), -(-300 // sides[1])
    found = [torch.zeros(shape, dtype=torch.int8, device=device) for _ in range(2)]
    for states, module in zip(found, (blocks, block_states), strict=True):
        module.fill_states(states, compiled(recorded, torch.float32), (), 130, 300)
    assert torch.equal(*found)
    assert found[0].unique().numel() > 1


@ours
@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_mask_is_right_in_bits_and_within_the_kernel(backend, device, has_blocks):
    """The lengths end within a word, and the sequences differ in their masks."""
    from attn_dispatch.backends.triton import arguments as of_kernels

    arguments = qkv(2, 150, 201, h=2, hkv=1, d=16, dtype=half(device), device=device)
    ids = (torch.arange(201, device=device) + int32([[0], [30]], device)) // 70

    def mask_mod(b, h, i, j):
        return (ids[b, i] == ids[b, j]) & (j % 9 != 0) | (j // 32 == 5)

    if has_blocks:
        mask = BlockMask.from_mask_mod(mask_mod, 150, 201, batch_size=2, device=device)
    arguments |= {"block_mask": mask} if has_blocks else {"mask_mod": mask_mod}
    pack_mod = Mock(wraps=of_kernels.pack_mod)
    with replanned(of_kernels, "pack_mod", pack_mod):
        assert_right(backend, arguments)
        assert {call.args[-1] for call in pack_mod.call_args_list} == {False, True}
    with replanned(of_kernels, "suits_bits", lambda *_: False):
        assert_right(backend, arguments)


@pytest.mark.parametrize(
    ("tokens", "heads", "mask_mod", "has_bits"),
    [
        (8192, 1, lambda b, h, i, j: j <= i, True),
        (16384, 1, lambda b, h, i, j: j <= i, False),
        (16384, 16, lambda b, h, i, j: j <= i, True),
        (256, 16, lambda b, h, i, j: j <= i + h, False),
    ],
)
def test_bits_are_shared_by_all_heads_and_keep_memory_linear(tokens, heads, mask_mod, has_bits):
    pytest.importorskip("triton")
    from attn_dispatch.backends.triton.prepass.blocks import Blocks
    from attn_dispatch.backends.triton.prepass.mod_bits import suits_bits

    call = call_of(**qkv(1, tokens, h=heads, d=64, dtype=torch.float16), mask_mod=mask_mod)
    blocks = Blocks(torch.empty(1, 1, 1, 1), (64, 64), (tokens, tokens))
    assert suits_bits(call, blocks, 64) == has_bits
