"""`unfused` beyond the conformance cases: features together, many blocks, dropout and memory."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from attn_dispatch import Platform, attention
from attn_dispatch.backends.unfused import blocks
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import evaluate
from attn_dispatch.testing.cases import make_inputs
from tests.helpers import assert_right, grad_for, int32, packed, qkv, targets

CPU = torch.device("cpu")
CASES = [
    case
    for case in conformance.claimed_cases("unfused", Platform.current(CPU), seed=1)
    if case.qkv_dtype in ("float32", "float64")
]
EXTRAS = {
    "softcap": ["softcap"],
    "bias_grad": ["bias"],
    "alibi": ["alibi_slopes"],
    "sinks_grad": ["sinks"],
    "padding_mask": ["attention_mask"],
    "max_logit": ["return_max_logit"],
}


@settings(max_examples=80)
@given(
    st.sampled_from(CASES), st.sets(st.sampled_from(sorted(EXTRAS))), st.sampled_from([1, 10**5])
)
def test_features_combine_across_many_blocks(case, features, budget):
    case = case._replace(head_dims=(8, 5), feature="lse_grad")
    arguments, *rest = make_inputs(case, CPU, longest=60, filler=torch.nan)
    for feature in features:
        other = make_inputs(case._replace(feature=feature), CPU, longest=60, filler=0).arguments
        arguments |= {name: other[name] for name in EXTRAS[feature]}
    with patch.object(blocks, "CPU_BLOCK_ELEMENTS", budget):
        assert_right("unfused", arguments, *rest)


def test_nan_behind_a_padding_mask_does_not_matter():
    arguments = qkv()
    padding = torch.rand(2, 8) > 0.5
    for tensor in arguments.values():
        tensor[padding] = torch.nan
    assert_right("unfused", {**arguments, "attention_mask": (padding, padding)})


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_masked_by_a_finite_bias_still_has_weights_that_sum_to_1(low):
    arguments, bias = qkv(b=1, sq=16, h=1), torch.zeros(16, 16)
    bias[:3] = low
    results = evaluate(attention, {**arguments, "bias": bias}, torch.ones(1, 16, 1, 64))
    torch.testing.assert_close(results["dv"].sum(1), torch.full((1, 1, 64), 16.0))


def test_a_generous_max_seqlen_costs_nothing():
    saved, arguments = [], packed([4, 6]) | {"max_seqlen_q": 2**22, "dropout_p": 0.1}
    arguments["q"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), print):
        attention(**arguments)
    assert max(saved) == arguments["q"].numel()


def test_fp8_cache_under_bf16_queries():
    arguments = qkv(hkv=2, dtype=torch.bfloat16)
    arguments |= {name: arguments[name].to(torch.float8_e4m3fn) for name in "kv"}
    arguments |= {"k_descale": torch.tensor(0.5), "v_descale": torch.tensor([2.0, 3.0])}
    assert attention(**arguments).dtype == torch.bfloat16
    assert_right("unfused", arguments, None)


def test_a_page_shared_by_two_sequences_gets_both_gradients():
    arguments = qkv(b=3, skv=4)
    arguments |= {"page_table": int32([[0, 1], [0, 2], [2, -1]]), "seqlens_kv": int32([8, 6, 4])}
    assert_right("unfused", arguments)


@targets("unfused")
def test_dropout_keeps_its_share_and_rescales(backend, device):
    q, v = torch.zeros(2, 64, 4, 64, device=device), torch.eye(64, device=device)
    v = v[None, :, None].expand(2, 64, 4, 64)

    def draw():
        return attention(q, q, v, dropout_p=0.3, backend=backend).transpose(1, 2)

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    kept = first != 0
    torch.testing.assert_close(first[kept], torch.full_like(first[kept], 1 / 64 / 0.7))
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.01)
    for other in (second != 0, *(kept.roll(1, axis) for axis in range(4))):
        assert (kept & other).float().mean().item() == pytest.approx(0.49, abs=0.015)


@pytest.mark.parametrize("is_packed", [False, True])
def test_dropout_gradients_use_the_forward_mask(is_packed):
    sizes = {"h": 2, "hkv": 1, "d": 2, "dtype": torch.float64}
    arguments = packed([18, 3], **sizes) if is_packed else qkv(b=1, sq=18, **sizes)
    inputs = [arguments.pop(name).requires_grad_() for name in "qkv"]
    inputs.append(torch.randn(2, dtype=torch.float64, requires_grad=True))

    def attend(q, k, v, sinks):
        torch.manual_seed(3)
        return attention(q, k, v, sinks=sinks, dropout_p=0.4, return_lse=True, **arguments)

    with patch.object(blocks, "CPU_BLOCK_ELEMENTS", 1):
        assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


def test_no_temporary_is_as_large_as_the_scores():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    arguments = qkv(b=1, sq=4096, h=2, d=4) | {"backend": "unfused"}
    with Largest() as largest:
        evaluate(attention, arguments, grad_for(arguments))
    assert 0 < largest.elements <= blocks.CPU_BLOCK_ELEMENTS < 4096**2 / 4
