"""`attention()`: results, autograd, and errors that name their cause."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_dispatch import (
    attention,
    check_set_window_size,
    checkpoint_context_fn,
    last_decision,
    use_backend,
)
from attn_dispatch.core.layout import from_rows
from attn_dispatch.testing.accuracy import evaluate
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import assert_right, grad_for, int32, packed, qkv, targets

FP8 = torch.float8_e4m3fn
PAGES = {"page_table": int32([[0], [1]]), "seqlens_kv": int32([4, 4])}


def test_import_loads_no_backend_library():
    code = (
        "import sys, torch, attn_dispatch; "
        "print({'triton', 'cudnn', 'flash_attn', 'typer'} & set(sys.modules), "
        "torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() False\n"


@targets()
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd", "bhsd"])
def test_output_is_contiguous_in_the_callers_format(backend, device, qkv_format):
    rows = qkv(sq=16, h=2, dtype=torch.float16, device=device).values()
    q, k, v = (from_rows(x, qkv_format).contiguous() for x in rows)
    out = attention(q, k, v, qkv_format=qkv_format, backend=backend)
    assert (out.shape, out.stride(), last_decision().backend) == (q.shape, q.stride(), backend)


def test_extra_results_come_in_order():
    out, lse, max_logit = attention(**packed([3, 5]), return_lse=True, return_max_logit=True)
    assert (out.shape, lse.shape, max_logit.shape) == ((8, 4, 64), (4, 8), (4,))
    _, lse = attention(**qkv(dtype=torch.bfloat16), return_lse=True)
    assert (lse.shape, lse.dtype) == ((2, 4, 8), torch.float32)


@targets(None)
@pytest.mark.parametrize("sizes", [{"b": 0}, {"sq": 0, "skv": 8}, {"skv": 0}])
def test_size_zero(backend, device, sizes):
    arguments = qkv(**sizes, dtype=torch.float16, device=device)
    results = evaluate(attention, {**arguments, "return_lse": True}, grad_for(arguments))
    assert (results.pop("lse") == -torch.inf).all()
    assert results["out"].shape == arguments["q"].shape
    assert not any(result.any() for result in results.values())


def test_packed_defaults_and_int64_offsets():
    arguments = packed([3, 0, 5], spare=2)
    del arguments["max_seqlen_q"]
    assert_right(None, {**arguments, "cu_seqlens_q": arguments["cu_seqlens_q"].long()})


def test_meta_tensors_give_shapes():
    assert attention(**qkv(dv=8, device="meta"), attn_mask_type="causal").shape == (2, 8, 4, 8)


@pytest.mark.parametrize("backend", ["flash_torch", "unfused"])
def test_autocast_casts_mixed_inputs_and_leaves_the_kernel_alone(backend):
    q, k, v = qkv().values()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = attention(q, k.half(), v.bfloat16(), backend=backend)
        assert attention(q.double(), k.double(), v.double()).dtype == torch.float64
    cast = q.bfloat16(), k.half().bfloat16(), v.bfloat16()
    assert torch.equal(out, attention(*cast, backend=backend))


def test_autocast_keeps_an_expanded_bias_small():
    bias = torch.randn(2, 1, 1, 8).expand(2, 4, 8, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        cast = call_of(**qkv(), bias=bias).bias
    assert torch.equal(cast, bias.bfloat16())
    assert cast.untyped_storage().nbytes() == 2 * 8 * 2


def test_gradient_of_the_lse_alone():
    arguments = {name: x.requires_grad_() for name, x in qkv(b=1, h=1, d=4).items()}
    q, k, _ = arguments.values()
    (found,) = torch.autograd.grad(attention(**arguments, return_lse=True)[1].sum(), q)
    (expected,) = torch.autograd.grad((q[0, :, 0] @ k[0, :, 0].T / 2).logsumexp(1).sum(), q)
    torch.testing.assert_close(found, expected)


def test_a_penalty_on_a_constant_gradient_is_not_dropped():
    q = torch.randn(1, 4, 1, 8, dtype=torch.float64, requires_grad=True)

    def penalty(q):
        (grad,) = torch.autograd.grad(attention(q, q, q).sum(), q, create_graph=True)
        return q.sum() + grad.square().sum()

    assert torch.autograd.gradcheck(penalty, q)


def test_forward_mode_and_batched_gradients_agree_with_finite_differences():
    q = torch.randn(1, 4, 1, 8, dtype=torch.float64, requires_grad=True)
    checks = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(lambda q: attention(q, q, q), q, **checks)


def test_changing_the_lengths_before_backward_is_an_error():
    q, lengths = torch.randn(1, 4, 1, 8, requires_grad=True), int32([3])
    out = attention(q, q, q, seqlens_kv=lengths)
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_checkpoint_context_keeps_the_override(ran):
    q = torch.randn(1, 4, 1, 8, requires_grad=True)
    with use_backend("unfused"):
        out = checkpoint(attention, q, q, q, use_reentrant=False, context_fn=checkpoint_context_fn)
    out.sum().backward()
    assert ran == [("unfused", "forward")] * 2 + [("unfused", "backward")]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": [1.0]}, TypeError, "q is a list"),
        ({"k": torch.zeros(2, 8, 4)}, ValueError, r"k has shape \[2, 8, 4\]; expected 4 axes"),
        ({"k": torch.zeros(2, 8, 4, 64, device="meta")}, ValueError, "k is on meta"),
        ({"v": torch.zeros(2, 8, 4, 64).half()}, TypeError, "expected one dtype"),
        ({"q": torch.zeros(2, 8, 4, 64).long()}, TypeError, "q has dtype torch.int64"),
        ({"v": torch.zeros(2, 7, 4, 64)}, ValueError, "k and v to have the same"),
        ({"q": torch.zeros(3, 8, 4, 64)}, ValueError, "same batch size"),
        ({"q": torch.zeros(2, 8, 4, 32)}, ValueError, "same head size"),
        ({"q": torch.zeros(2, 8, 6, 64)}, ValueError, r"query heads \(6\) to be a multiple"),
        ({"qkv_format": "bsdh"}, ValueError, "qkv_format is 'bsdh'; expected one of bshd"),
        ({"attn_mask_type": "casual"}, ValueError, "attn_mask_type is 'casual'"),
        ({"attn_mask_type": "padding"}, ValueError, "needs seqlens_"),
        ({"attn_mask_type": "arbitrary"}, ValueError, "needs one attention_mask"),
        ({"attn_mask_type": "causal", "bottom_right_diagonal": True}, ValueError, "contradicts"),
        ({"window_size": 4}, TypeError, r"window_size is 4; expected \(left, right\)"),
        ({"window_size": (-2, 0)}, ValueError, r"window_size\[0\] is -2"),
        ({"window_size": (2.5, 0)}, TypeError, "expected an integer"),
        ({"attention_mask": torch.ones(2, 8).long()}, TypeError, "True means hidden"),
        ({"attention_mask": torch.ones(8, 8).bool()}, ValueError, "attn_mask_type='arbitrary'"),
        ({"attention_mask": torch.ones(2, 8, 8).bool()}, ValueError, "4 axes"),
        ({"bias": torch.ones(3, 8, 8)}, ValueError, r"bias has shape \[3, 8, 8\]"),
        ({"bias": torch.ones(8, 8).bool()}, TypeError, "bias has dtype torch.bool"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks has shape \[3\]; expected \[4\]"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "gets none"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"softmax_scale": float("nan")}, ValueError, "softmax_scale is nan"),
        ({"softmax_scale": torch.ones(())}, TypeError, "softmax_scale is a Tensor"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"deterministic": "no"}, TypeError, "deterministic is 'no'"),
        ({"batch_invariant": "no"}, TypeError, "batch_invariant is 'no'"),
        ({"max_seqlen_q": torch.ones(())}, TypeError, "max_seqlen_q is tensor"),
        ({"seqlens_q": [8, 8]}, TypeError, "seqlens_q is a list"),
        ({"seqlens_q": torch.ones(2)}, TypeError, "seqlens_q has dtype torch.float32"),
        ({"seqlens_kv": int32([8])}, ValueError, r"seqlens_kv has shape \[1\]; expected \[2\]"),
        ({"seqlens_kv": int32([8, 9])}, ValueError, "sequence 1 a length of 9"),
        ({"seqlens_q": int32([1, 1]), "cu_seqlens_q": int32([0, 1, 2])}, ValueError, "both given"),
        ({"cu_seqlens_q_padded": int32([0, 8, 16])}, ValueError, "only with thd"),
        ({"page_table": int32([[0], [1]])}, ValueError, "needs seqlens_kv"),
        ({"page_table": int32([[0], [2]]), "seqlens_kv": int32([1, 1])}, ValueError, "page 2"),
        ({"seqlens_prefix": int32([1, 1])}, ValueError, "only with a page_table"),
        (PAGES | {"seqlens_prefix": [1, 1]}, TypeError, "seqlens_prefix is a list"),
        (PAGES | {"seqlens_prefix": torch.ones(2)}, TypeError, "seqlens_prefix has dtype"),
        (PAGES | {"seqlens_prefix": int32([1])}, ValueError, r"seqlens_prefix has shape \[1\]"),
        (PAGES | {"seqlens_prefix": int32([0, -1])}, ValueError, "sequence 1 a length of -1"),
        (PAGES | {"seqlens_prefix": int32([9, 0])}, ValueError, "at most the 8 that the page"),
        ({"k_descale": torch.ones(())}, ValueError, "expected an FP8 one"),
        ({"backend": "flesh"}, ValueError, "backend names 'flesh'; expected one or more of flash"),
        ({"backend": 3}, TypeError, "backend is 3"),
    ],
)
def test_malformed_arguments(change, error, words, ran):
    random_state = torch.get_rng_state()
    arguments = dict.fromkeys("qkv", torch.zeros(2, 8, 4, 64))
    with pytest.raises(error, match=words):
        attention(**{**arguments, "dropout_p": 0.1, **change})
    assert not ran
    assert torch.equal(torch.get_rng_state(), random_state)


@targets(None)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cu_seqlens_q": None}, "needs cu_seqlens_q"),
        ({"cu_seqlens_q": [1, 3, 8]}, "starts at 1"),
        ({"cu_seqlens_q": [0, 5, 3]}, "never decrease"),
        ({"cu_seqlens_q": [0, 4, 9]}, "buffer of 8 tokens"),
        ({"cu_seqlens_kv": [0, 8]}, r"cu_seqlens_kv has shape \[2\]; expected \[3\]"),
        ({"cu_seqlens_q_padded": [0, 2, 8]}, "room for its real length"),
        ({"max_seqlen_q": 4}, "at most max_seqlen_q=4"),
        ({"seqlens_q": [3, 5]}, "expected cu_seqlens_q instead"),
    ],
)
def test_malformed_packing(backend, device, change, words, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_CHECK", "1" if device == "cuda" else "")
    change = {name: int32(x, device) if isinstance(x, list) else x for name, x in change.items()}
    with pytest.raises(ValueError, match=words):
        attention(**packed([3, 5], device=device) | change)


def test_fp8_with_gradients_is_refused():
    q = torch.zeros(1, 2, 1, 16).to(FP8)
    assert attention(q, q, q).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="FP8 tensors get no gradients"):
        attention(q.bfloat16().requires_grad_(), q, q)


@pytest.mark.parametrize(
    ("mask_type", "given", "expected", "warns"),
    [
        ("causal", None, (-1, 0), False),
        ("padding_causal_bottom_right", [5, 0], (5, 0), False),
        ("causal", (5, 3), (5, 0), True),
        ("causal", (-1, -1), (-1, 0), True),
        ("no_mask", None, (-1, -1), False),
        ("padding", (-1, 0), (-1, -1), True),
        ("arbitrary", (4, 0), (4, 0), False),
    ],
)
def test_check_set_window_size(mask_type, given, expected, warns, recwarn):
    assert check_set_window_size(mask_type, given) == expected
    assert len(recwarn) == warns
