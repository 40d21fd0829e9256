"""Tensors whose memory does not hold their values: each is served, or refused by name."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention.bias import causal_lower_right

from attn_dispatch import DotProductAttention, attention, scaled_dot_product_attention
from attn_dispatch.integrations.flash_attn import flash_attn_func
from attn_dispatch.testing.accuracy import Reference, evaluate
from tests.support.helpers import (
    EVERY,
    assert_acceptable,
    attend_with,
    grad_for,
    half,
    int32,
    qkv,
    targets,
)

DISGUISES = {
    "negated": lambda x: torch._neg_view(-x),
    "collective": AsyncCollectiveTensor,
}
with_bias = targets(None, "triton", "unfused")


def call(device, **sizes):
    return qkv(b=1, sq=24, h=2, dtype=half(device), device=device, **sizes)


@targets(None, "triton", "unfused")
def test_a_gradient_with_its_negative_bit_set(backend, device):
    arguments = qkv(b=1, sq=24, h=2, device=device)
    x, weights = torch.randn(2, *arguments["q"].shape, device=device)
    reference = Reference(arguments, -weights)
    for _ in range(2):
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in arguments.items()}
        out = attention(**leaves, backend=backend)
        (torch.complex(x, out).conj() * torch.complex(0 * x, -weights)).real.sum().backward()
        results = {f"d{name}": leaf.grad for name, leaf in leaves.items()}
        assert_acceptable(reference.compare({"out": out.detach(), **results}))


@targets(*EVERY)
@pytest.mark.parametrize("disguise", DISGUISES)
def test_inputs_and_gradients_in_disguise(backend, device, disguise):
    arguments = call(device)
    grad = grad_for(arguments)
    reference, attend = Reference(arguments, grad), attend_with(backend)
    evaluate(attend, arguments, grad)  # leaves plans for plain tensors of this form
    assert_acceptable(reference.compare(evaluate(attend, arguments, DISGUISES[disguise](grad))))
    for name in "qv":
        disguised = arguments | {name: DISGUISES[disguise](arguments[name])}
        assert_acceptable(reference.compare(evaluate(attend, disguised, grad)))
        for _ in range(2):
            assert_acceptable(Reference(arguments).compare(evaluate(attend, disguised)))


@with_bias
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", ["bias", "sinks", "alibi_slopes", "seqlens_kv"])
def test_other_arguments_in_disguise(backend, device, disguise, name):
    values = torch.rand((24, 24) if name == "bias" else 2, device=device)
    arguments = call(device) | {name: int32([9], device) if name == "seqlens_kv" else values}
    attention(**arguments, backend=backend)
    out = attention(**arguments | {name: DISGUISES[disguise](arguments[name])}, backend=backend)
    assert_acceptable(Reference(arguments).compare({"out": out}))


@targets(*EVERY)
def test_lazy_zeros(backend, device):
    arguments = call(device)
    zeros = torch._efficientzerotensor(arguments["k"].shape, dtype=half(device), device=device)
    out = attention(**arguments | {"k": zeros}, backend=backend)
    assert_acceptable(Reference(arguments | {"k": 0 * arguments["k"]}).compare({"out": out}))


@with_bias
@pytest.mark.parametrize("name", ["q", "v", "bias"])
def test_a_freed_storage_is_refused(backend, device, name):
    arguments = call(device) | {"bias": torch.randn(2, 24, 24, device=device)[1]}
    attention(**arguments, backend=backend)
    arguments[name].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=f"{name} is a tensor whose storage was freed"):
        attention(**arguments, backend=backend)


@with_bias
def test_a_storage_that_is_freed_before_the_backward_pass_is_refused(backend, device):
    arguments = call(device) | {"bias": torch.randn(24, 24, device=device)}
    arguments["q"].requires_grad_()
    out = attention(**arguments, backend=backend)
    arguments["bias"].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="a saved tensor is a tensor whose storage was freed"):
        out.sum().backward()


@targets(None)
def test_a_causal_bias_is_refused_by_name(backend, device):
    arguments = qkv(h=2, device=device)
    with pytest.raises(TypeError, match=r"bias is a CausalBias.*causal_bottom_right"):
        attention(**arguments, bias=causal_lower_right(8, 8))


@targets(None)
def test_a_dtensor_beside_a_plain_query_is_refused_by_name(backend, device):
    from torch.distributed.tensor import DTensor, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        q = call(device)["q"]
        spread = DTensor.from_local(q, init_device_mesh(device, (1,)))
        module = DotProductAttention(2, 64, qkv_format="bshd")
        for attend in (attention, scaled_dot_product_attention, flash_attn_func, module):
            with pytest.raises(TypeError, match=r"is a DTensor.*to_local"):
                attend(q, q, spread)
    finally:
        dist.destroy_process_group()
