"""DTensors get the answer that the whole tensors get, and communicate only where they must."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from attn_dispatch import attention, intercept_sdpa, last_decision, use_backend
from attn_dispatch.integrations.sdpa import function as sdpa
from attn_dispatch.testing.accuracy import textbook
from tests.support.drop_ins import with_gradients
from tests.support.helpers import assert_near, int32, packed, qkv, traced
from tests.support.ranks import on_ranks

HAS_SECOND_ORDER = torch.__version__ >= "2.13"


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def results_of(attend, arguments, place=lambda name, x: x):
    names = [name for name in ("q", "k", "v", "bias", "sinks") if name in arguments]
    leaves = {name: place(name, arguments[name].clone()).requires_grad_() for name in names}
    with CommDebugMode() as watcher:
        results = attend(**arguments | leaves)
    results = [whole(x) for x in (results if isinstance(results, tuple) else [results])]
    loss, leaves = sum(x.sin().sum() for x in results[:2]), list(leaves.values())
    grads = torch.autograd.grad(loss, leaves, create_graph=HAS_SECOND_ORDER)
    if HAS_SECOND_ORDER:
        grads += torch.autograd.grad(sum(whole(x).sin().sum() for x in grads), leaves)
    return [x.detach() for x in (*results, *map(whole, grads))], watcher.get_total_counts()


def check(mesh, placements, arguments, attend=attention, oracle=textbook, is_local=True):
    def place(name, x):
        is_split = name == "q" or (name in "kv" and x.shape == arguments["q"].shape)
        if name in "qkv":
            return distribute_tensor(x, mesh, placements if is_split else [Replicate()] * mesh.ndim)
        return x

    found, collectives = results_of(attend, arguments, place)
    assert_near(found, results_of(oracle, arguments)[0])
    assert (collectives == 0) == is_local


def intercepted(q, k, v, **options):
    with intercept_sdpa():
        return F.scaled_dot_product_attention(q, k, v, **options)


def pytorchs(q, k, v, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, **options)


def on_two_ranks():
    mesh = init_device_mesh("cpu", (2,))
    features = {
        "bias": torch.randn(4, 8, 8),
        "sinks": torch.randn(4),
        "alibi_slopes": torch.rand(3, 4),
        "seqlens_kv": int32([8, 3, 5]),
        "attention_mask": torch.rand(3, 8) < 0.2,
        "return_lse": True,
        "return_max_logit": True,
    }
    for placement in (Shard(0), Shard(2), Replicate()):
        for heads_kv in (4, 2, 1):
            check(mesh, [placement], qkv(3, hkv=heads_kv, d=8) | features)
    check(mesh, [Shard(0)], qkv(1, d=8), is_local=False)
    check(mesh, [Shard(1)], packed([3, 5], d=8))
    check(mesh, [Shard(1)], qkv(d=8), is_local=False)
    check(mesh, [Shard(2)], qkv(h=6, hkv=3, d=8), is_local=False)
    check(mesh, [Shard(2)], {**qkv(d=8), "mask_mod": lambda b, h, i, j: j <= i + h}, is_local=False)
    for placement in (Shard(0), Shard(1)):
        arguments = {**qkv(sq=4, d=8), "attn_mask": torch.randn(2, 1, 4, 4)}
        check(mesh, [placement], arguments, intercepted, pytorchs)
    tokens = distribute_tensor(torch.randn(2, 4, 8, 8), mesh, [Shard(2)])
    with patch.object(sdpa, "pytorchs_sdpa") as native:
        assert intercepted(tokens, tokens, tokens) is native.return_value

    x = distribute_tensor(plain := torch.randn(2, 8, 4, 8), mesh, [Shard(2)])
    out = traced(lambda x: attention(x, x, x))(x)
    assert out.placements == x.placements
    assert_near([out.full_tensor()], [attention(plain, plain, plain)])
    with pytest.raises(TypeError, match="k is a DTensor"):
        attention(plain, x, x)

    x.requires_grad_()
    if not HAS_SECOND_ORDER:
        with pytest.raises(NotImplementedError, match="DTensors has no second-order"):
            torch.autograd.grad(attention(x, x, x).sum(), x, create_graph=True)
    with sdpa_kernel(SDPBackend.MATH), patch.object(sdpa, "pytorchs_sdpa") as native:
        heads_first = x.transpose(1, 2)
        assert intercepted(heads_first, heads_first, heads_first) is native.return_value


def on_a_square():
    mesh = init_device_mesh("cpu", (2, 2))
    for placements in ([Shard(0), Shard(2)], [Shard(2), Shard(2)]):
        check(mesh, placements, {**qkv(d=8), "bias": torch.randn(2, 1, 8, 8), "return_lse": True})


def on_a_gpu():
    mesh, arguments = init_device_mesh("cuda", (1,)), qkv(dtype=torch.float16, device="cuda")
    tensors = [arguments[name].requires_grad_() for name in "qkv"]

    def sharded(*tensors):
        with use_backend("triton"):
            out = attention(*(DTensor.from_local(x, mesh, [Shard(2)]) for x in tensors))
        assert out.placements == (Shard(2),)
        return out.to_local()

    def exact(q, k, v):
        return textbook(q=q.double(), k=k.double(), v=v.double()).half()

    assert_near(with_gradients(sharded, *tensors), with_gradients(exact, *tensors))
    assert last_decision().backend == "triton"


@pytest.mark.gpu
def test_dtensors_over_nccl_with_one_rank():
    on_ranks(1, on_a_gpu, backend="nccl")


def test_sequences_or_heads_are_split_among_ranks():
    on_ranks(2, on_two_ranks)


def test_a_mesh_may_have_two_axes():
    on_ranks(4, on_a_square)
