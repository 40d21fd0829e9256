import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

from attn_dispatch import scaled_dot_product_attention as sdpa
from attn_dispatch import use_backend
from tests.support import ROOT
from tests.support.drop_ins import (
    assert_as_pytorch,
    dtype_on,
    leaves,
    pytorch_in_fp64,
    share_memory,
    with_gradients,
)
from tests.support.helpers import assert_near, both_passes, targets

Q, KV = (2, 4, 9, 32), (2, 4, 12, 32)


def visible(*shape, device="cpu"):
    return torch.rand(shape, device=device) > 0.3


@targets(None)
def test_pytorchs_own_samples(backend, device):
    command = [sys.executable, "-m", "tests.support.opinfo_samples", device]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) >= 25


SHAPES = {
    "plain": (Q, KV, KV),
    "more_queries": (KV, Q, Q),
    "wider_values": (Q, KV, (2, 4, 12, 64)),
    "no_leading_axes": (Q[2:], KV[2:], KV[2:]),
    "one_leading_axis": (Q[1:], KV[1:], KV[1:]),
    "three_leading_axes": ((3, *Q), (3, *KV), (3, *KV)),
    "keys_of_one_head": (Q, (2, 1, 12, 32), (2, 1, 12, 32)),
    "keys_of_one_sequence": (Q, (1, 4, 12, 32), KV[1:]),
    "queries_broadcast": (Q[2:], KV, KV),
    "values_alone_broadcast": (Q, KV, KV[2:]),
    "each_its_own_axis": ((3, 1, 1, 9, 32), (2, 1, 12, 32), KV[1:]),
}


@targets(None)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_shapes(backend, device, shapes, is_causal):
    assert_as_pytorch(*leaves(*shapes, device=device), is_causal=is_causal)


@targets(None)
@pytest.mark.parametrize("batch", [(), (2,), (3, 2)])
@pytest.mark.parametrize(("heads_k", "heads_v"), [(2, 2), (1, 3), (2, 6), (2, 3)])
def test_grouped_heads(backend, device, batch, heads_k, heads_v):
    shapes = [(*batch, heads, 9, 32) for heads in (6, heads_k, heads_v)]
    assert_as_pytorch(*leaves(*shapes, device=device), enable_gqa=True, is_causal=True)


MASKS = [(), (12,), (9, 12), (9, 1), (4, 9, 12), (2, 1, 1, 12), (2, 1, 1, 1), (2, 4, 9, 12)]


@targets(None)
@pytest.mark.parametrize("shape", MASKS, ids=str)
def test_boolean_masks(backend, device, shape):
    mask = visible(*shape, device=device) | (not shape)
    assert_as_pytorch(*leaves(Q, KV, KV, device=device), mask)


@targets(None)
@pytest.mark.parametrize("shape", [(9, 12), (2, 1, 1, 12), (2, 4, 9, 12)], ids=str)
def test_trained_masks(backend, device, shape):
    assert_as_pytorch(*leaves(Q, KV, KV, shape, device=device), scale=0.3)


@targets(None)
def test_an_fp32_mask_with_16_bit_inputs(backend, device):
    inputs = leaves(Q, KV, KV, device=device, dtype=torch.bfloat16)
    assert_as_pytorch(*inputs, *leaves((9, 12), device=device, dtype=torch.float32))


@targets(None)
@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_row_that_sees_nothing(backend, device, is_boolean):
    mask = visible(9, 12, device=device)
    mask[3] = False
    mask = mask if is_boolean else mask.to(dtype_on(device)).log()
    inputs = leaves(Q, KV, KV, device=device)
    assert_as_pytorch(*inputs, mask)
    assert not sdpa(*inputs, mask)[:, :, 3].any()


@targets(None)
def test_a_row_masked_by_the_lowest_finite_number(backend, device):
    q, k, v = leaves(Q, KV, KV, device=device)
    mask = q.new_zeros(9, 12)
    mask[3] = torch.finfo(mask.dtype).min
    assert_near([sdpa(q, k, v, mask).detach()], [pytorch_in_fp64(q, k, v, mask).detach()])


@targets(None)
def test_a_mask_and_is_causal_both_apply(backend, device):
    inputs, mask = leaves(Q, KV, KV, device=device), visible(9, 12, device=device)
    results = with_gradients(sdpa, *inputs, mask, is_causal=True)
    assert_near(results, with_gradients(pytorch_in_fp64, *inputs, mask.tril()))


@pytest.mark.parametrize("batch", [(3, 1, 2), (1, 5, 1), (1, 1, 1), (3, 5, 2), (5, 2)], ids=str)
@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_mask_is_not_repeated_over_batch_axes(batch, is_expanded, calls):
    *inputs, mask = leaves(*[(3, 5, 2, 2, 4, 8)] * 3, (*batch, 2, 4, 4))
    assert_as_pytorch(*inputs, mask.expand(3, 5, 2, 2, 4, 4) if is_expanded else mask)
    assert all(share_memory(call.bias, mask) for call in calls)


@pytest.mark.parametrize("heads", [4, 1])
def test_inputs_are_not_copied(heads, calls):
    q, k, v, bias = leaves(Q, (2, heads, 12, 32), (2, heads, 12, 32), (9, 12))
    sdpa(q, k, v, bias)
    (call,) = calls
    assert all(map(share_memory, (call.q, call.k, call.v, call.bias), (q, k, v, bias)))
    assert (call.params.num_gqa_groups, call.params.core_attention_bias_shape) == (heads, "11ss")


@pytest.mark.parametrize("rows", [1, 9])
def test_a_mask_over_keys_is_a_padding_mask(rows, calls):
    assert_as_pytorch(*leaves(Q, KV, KV), visible(2, 1, 1, 12).expand(2, 1, rows, 12))
    assert [call.params.mask_tensor for call in calls] == ["padding"]


@targets("flash_torch")
def test_flash_takes_a_causal_call_with_more_keys(backend, device, ran, calls):
    with use_backend(backend):
        assert_as_pytorch(*leaves(Q, KV, KV, device=device), is_causal=True)
    assert ran == both_passes(backend)
    assert calls[0].params.is_square


@targets(None)
@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 3)])
def test_a_causal_bias_is_structure(backend, device, make, diagonal, calls):
    inputs = leaves(Q, KV, KV, device=device)
    mask = torch.ones(9, 12, dtype=torch.bool, device=device).tril(diagonal)
    results = with_gradients(sdpa, *inputs, attn_mask=make(9, 12))
    assert_near(results, with_gradients(pytorch_in_fp64, *inputs, mask))
    assert [(call.params.mask_tensor, call.bias) for call in calls] == [(None, None)]


@pytest.mark.parametrize("scale", [0.0, -0.5, 2, torch.tensor(0.25)])
def test_scales(scale):
    assert_as_pytorch(*leaves(Q, KV, KV, dtype=torch.float64), scale=scale)


@targets(None)
def test_dropout_keeps_its_share_of_the_weights(backend, device):
    v = torch.eye(32, dtype=dtype_on(device), device=device).expand(2, 4, 32, 32)
    weights = sdpa(torch.zeros_like(v), v, v, None, 0.25).float()
    kept = weights[weights != 0]
    assert kept.numel() / weights.numel() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / 24), atol=0, rtol=0.01)


def test_dropout_of_everything():
    out, *grads = with_gradients(sdpa, *leaves(Q, KV, KV, (9, 12)), dropout_p=1.0)
    assert out.shape == Q
    assert not any(x.any() for x in (out, *grads))


@targets(None)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("empty", ["b", "h", "q", "k", "d", "v"])
def test_empty_sizes(backend, device, empty, is_causal):
    sizes = dict(zip("bhqkdv", (2, 4, 9, 12, 32, 32), strict=True)) | {empty: 0}
    shapes = [[sizes[axis] for axis in axes] for axes in ("bhqd", "bhkd", "bhkv")]
    inputs = leaves(*shapes, device=device)
    out, *grads = with_gradients(sdpa, *inputs, is_causal=is_causal)
    assert list(out.shape) == [sizes[axis] for axis in "bhqv"]
    if empty == "d":  # all scores are 0
        expected = pytorch_in_fp64(*inputs, is_causal=is_causal, scale=1.0)
        assert_near([out], [expected.detach()])
    else:
        assert not any(x.any() for x in (out, *grads))


@targets(None)
def test_autocast(backend, device):
    q, k, mask = leaves(Q, KV, (9, 12), device=device, dtype=torch.float32)
    (v,) = leaves(KV, device=device, dtype=torch.float16)
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(q, k, v, mask)
    expected = pytorch_in_fp64(*(x.bfloat16() for x in (q, k, v, mask)))
    assert_near([out.detach()], [expected.detach()])


@targets(None)
def test_heads_merge_without_a_copy(backend, device):
    (packed,) = leaves((2, 9, 3, 4, 32), device=device)
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    assert sdpa(q, k, v).transpose(1, 2).is_contiguous()
    assert sdpa(q.contiguous(), k, v).is_contiguous()
    assert sdpa(q[0], k[0], v[0]).is_contiguous()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recompute_keeps_the_override(use_reentrant, ran):
    with use_backend("unfused"):
        out = checkpoint(sdpa, *leaves(Q, KV, KV), use_reentrant=use_reentrant)
    out.sum().backward()
    assert ran == [("unfused", "forward"), *both_passes("unfused")]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": [1.0]}, TypeError, "query is a list"),
        ({"query": torch.ones(32)}, ValueError, "at least 2 axes"),
        ({"key": torch.ones(2, 4, 12, 8)}, ValueError, "query and key to have the same head size"),
        ({"value": torch.ones(Q)}, ValueError, "key and value to have the same length"),
        ({"key": torch.ones(2, 2, 12, 32)}, ValueError, "need enable_gqa=True"),
        ({"key": torch.ones(2, 3, 12, 32), "enable_gqa": True}, ValueError, "to divide"),
        ({"key": torch.ones(12, 32), "enable_gqa": True}, ValueError, "3 axes, for enable_gqa"),
        ({"key": torch.ones(KV).half()}, TypeError, "query, key and value have dtypes"),
        ({"value": torch.ones(KV, device="meta")}, ValueError, "value is on meta"),
        ({"attn_mask": torch.ones(9, 12).long()}, TypeError, "attn_mask.*True means visible"),
        ({"attn_mask": torch.ones(9, 12).half()}, TypeError, "attn_mask has dtype"),
        ({"attn_mask": torch.ones(2, 12).bool()}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(1, 2, 4, 9, 12)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": causal_lower_right(3, 12)}, ValueError, "causal bias for lengths"),
        ({"attn_mask": causal_upper_left(9, 12), "is_causal": True}, ValueError, "is_causal"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"is_causal": 1}, TypeError, "is_causal is 1"),
        ({"scale": "1"}, TypeError, "^scale is a str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_pytorch_rejects(change, error, words):
    arguments = {"query": torch.ones(Q), "key": torch.ones(KV), "value": torch.ones(KV)} | change
    with pytest.raises(error, match=words):
        sdpa(**arguments)
    with sdpa_kernel(SDPBackend.MATH), pytest.raises((RuntimeError, TypeError, IndexError, error)):
        F.scaled_dot_product_attention(**arguments)


def test_nested_tensors_get_pytorchs_answer():
    rows = [torch.randn(3, 4, 8), torch.randn(5, 4, 8)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    torch.testing.assert_close(
        sdpa(x, x, x).unbind(), F.scaled_dot_product_attention(x, x, x).unbind()
    )


@targets(None)
def test_lengths_share_one_graph(backend, device, graphs):
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys in ((9, 12), (7, 20)):
        kv = (3, 2, keys, 32)
        inputs = leaves((3, 4, queries, 32), kv, kv, device=device)
        mask = visible(3, 1, 1, keys, device=device)
        assert_as_pytorch(*inputs, mask, ours=compiled, enable_gqa=True)
    assert graphs() == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_translation_compiles(dynamic, graphs):
    def model(attend, q, k, v, mask):
        shared = attend(q, k[:, :, :2], v[0, :, :1], mask, enable_gqa=True)
        return shared + attend(q[0, 0, 0], k, v, is_causal=True, scale=0.5)

    inputs = leaves((3, *Q), (3, *KV), (3, *KV), (2, 1, 9, 12))
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    expected = with_gradients(partial(model, pytorch_in_fp64), *inputs)
    assert_near(with_gradients(partial(compiled, sdpa), *inputs), expected)


def test_a_causal_bias_compiles(graphs):
    q, k, v = (x.detach() for x in leaves(Q, KV, KV))
    bias = causal_lower_right(9, 12)
    compiled = torch.compile(sdpa, fullgraph=True, backend="eager")
    assert_near([compiled(q, k, v, bias)], [F.scaled_dot_product_attention(q, k, v, bias)])


def test_a_dropout_rate_of_false_is_none():
    q = torch.randn(1, 2, 5, 8)
    assert torch.equal(sdpa(q, q, q, dropout_p=False), sdpa(q, q, q))
