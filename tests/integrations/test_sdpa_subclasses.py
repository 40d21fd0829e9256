"""A tensor subclass that defines SDPA gets the call, and the calls that it makes are ours."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from attn_dispatch import intercept_sdpa, last_decision, use_backend
from attn_dispatch import scaled_dot_product_attention as sdpa

# Before torch 2.16, AOTAutograd's graphs take no such subclass, whatever their operations.
TRACE = partial(torch.compile, backend="eager", fullgraph=True)


class Shrunk(torch.Tensor):
    """It holds a tenth of its values."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            with torch._C.DisableTorchFunctionSubclass():
                args = [10 * x if isinstance(x, cls) else x for x in args]
            return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)


class Tagged(torch.Tensor):
    """It leaves every function to PyTorch, as classes with metadata do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


class Refusing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            return NotImplemented
        return super().__torch_function__(func, types, args, kwargs)


def intercepted(*tensors, **options):
    with intercept_sdpa():
        return F.scaled_dot_product_attention(*tensors, **options)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("wrap", [lambda x: x, TRACE], ids=["eager", "traced"])
@pytest.mark.parametrize("attend", [sdpa, intercepted])
@pytest.mark.parametrize("kind", [Shrunk, Tagged])
def test_the_answer_is_the_subclasses(kind, attend, wrap):
    q, k, v = torch.randn(3, 2, 2, 8, 16)
    attend(q, k, v, is_causal=True)  # Its plan must not serve the subclass.
    tensors = q, k.as_subclass(kind), v.as_subclass(kind)
    expected = F.scaled_dot_product_attention(*tensors, is_causal=True)
    with use_backend("unfused"):
        out = wrap(lambda *tensors: attend(*tensors, is_causal=True))(*tensors)
    assert last_decision().backend == "unfused"
    assert isinstance(out, type(expected))
    assert torch.allclose(out, expected, atol=1e-4, rtol=0)


def test_a_subclass_may_refuse():
    q = torch.randn(2, 2, 8, 16)
    with pytest.raises(TypeError, match="not implemented for Refusing"):
        sdpa(q, q, q.as_subclass(Refusing))
