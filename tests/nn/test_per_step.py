"""The layers of a step share their angles, and never get stale ones."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_dispatch import InferenceParams, RotaryPositionEmbedding
from attn_dispatch.nn import per_step
from tests.support.helpers import int32, small_layer
from tests.support.spies import Ops


def stack(**options):
    layers = [small_layer(layer_number=1 + n, backend="unfused", **options) for n in range(3)]

    def run(x, **call):
        for layer in layers:
            x = layer(x, **call)
        return x

    return run, layers


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("attn_input_format", ["sbhd", "thd"])
@torch.no_grad()
def test_positions_and_cosines_are_worked_out_once_in_each_step(attn_input_format, is_cached):
    run, _ = stack(attn_input_format=attn_input_format)
    x, call = torch.randn(3, 2, 32), {"rotary_pos_emb": RotaryPositionEmbedding(8)(16)}
    if attn_input_format == "thd":
        x, call["cu_seqlens_q"] = x.flatten(0, 1), int32([0, 3, 6])
    if is_cached:
        call["inference_params"] = cache = InferenceParams(2, 16, 4, 8, torch.float32)
    for _ in range(2):
        if is_cached:
            cache.pre_step({"a": 3, "b": 3})
        with Ops() as ops:
            run(x, **call)
        assert ops.names.count("cos") == 1
        assert ops.names.count("searchsorted") <= 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_new_offsets_and_angles_in_the_same_tensors_are_followed(mode):
    run, layers = stack(attn_input_format="thd")
    with mode():
        x, offsets = torch.randn(6, 32), int32([0, 2, 6])
        call = {"rotary_pos_emb": torch.randn(6, 1, 1, 8), "cu_seqlens_q": offsets}

        def assert_as_with_copies(function):
            found = function(x, **call)
            assert torch.equal(found, function(x, **{name: y.clone() for name, y in call.items()}))

        run(x, **call)
        offsets.numpy()[1] = 4  # PyTorch does not see this write between two steps.
        assert_as_with_copies(run)
        for change in (lambda: offsets[1].fill_(1), lambda: call["rotary_pos_emb"].mul_(2)):
            layers[0](x, **call)
            change()
            assert_as_with_copies(layers[1])


def test_a_recompute_leaves_nothing_for_the_next_step():
    _, (first, second, _) = stack()
    x, angles = torch.randn(1, 4, 32), torch.randn(4, 1, 1, 8)
    out = first(x, rotary_pos_emb=angles)
    checkpoint(second, out, rotary_pos_emb=angles, use_reentrant=False).sum().backward()
    angles.data.mul_(2)
    assert torch.equal(first(x, rotary_pos_emb=angles), first(x, rotary_pos_emb=angles.clone()))
    torch.utils.swap_tensors(angles, angles.clone())  # It refuses a tensor with a weak reference.


def test_nothing_outlives_the_angles():
    run, _ = stack()
    gc.collect()
    before, angles = len(per_step._entries), RotaryPositionEmbedding(8)(16)
    run(torch.randn(1, 4, 32), rotary_pos_emb=angles)
    assert len(per_step._entries) > before
    del angles
    assert len(per_step._entries) == before
