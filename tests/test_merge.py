"""`merge_attention`, by PyTorch's ops and by the fused kernel."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from attn_dispatch import attention, merge_attention
from attn_dispatch.backends import registry
from attn_dispatch.backends.triton.kernels import row_sums
from attn_dispatch.core.layout import FORMATS, from_rows
from attn_dispatch.testing.oracle import textbook_attention
from tests.support.helpers import half, int32, qkv, targets
from tests.support.spies import launches_of


@pytest.fixture
def launches(backend, monkeypatch):
    """The kernel's launches. For `triton` a CPU takes the kernel too, in the interpreter."""
    if backend == "triton":
        monkeypatch.setattr(registry, "has_triton", lambda _device: True)
    with launches_of(row_sums) as names:
        yield names


def random_parts(count, device="cpu", dtype=torch.float32, shift=0.0):
    """In bshd. Row 0 has no key in any part, and row 1 none in the first."""
    outs = torch.randn(count, 2, 7, 3, 20, device=device).to(dtype)
    lses = torch.randn(count, 2, 3, 7, device=device) * 2 + shift
    lses[..., 0] = lses[0, ..., 1] = -torch.inf
    return list(outs), list(lses.double() if dtype == torch.float64 else lses)


def exact(outs, lses):
    lses = torch.stack(lses).double()
    weights = lses.softmax(0).nan_to_num().mT[..., None]
    return (torch.stack(outs).double() * weights).sum(0), lses.logsumexp(0)


def assert_exact(results, outs, lses):
    """Within fp32's error and one rounding."""
    (out, lse), (right, right_lse) = results, exact(outs, lses)
    assert (out.dtype, lse.dtype) == (outs[0].dtype, lses[0].dtype)
    rounding = torch.finfo(out.dtype).eps / 2
    torch.testing.assert_close(out.double(), right, rtol=rounding, atol=3e-6)
    torch.testing.assert_close(lse.double(), right_lse, rtol=1e-6, atol=1e-6)


@targets(None, "triton")
@pytest.mark.parametrize("qkv_format", FORMATS)
def test_parts_of_the_keys_give_the_whole(backend, device, qkv_format, launches):
    """The last part is causal, so that its first queries see none of its keys."""
    rows = qkv(1 if qkv_format == "thd" else 2, 9, 30, hkv=2, device=device)
    rows = {name: x.requires_grad_(backend is None) for name, x in rows.items()}

    def attend(function, start, stop, mask_type):
        k, v = (from_rows(rows[name][:, start:stop], qkv_format) for name in "kv")
        options = {"qkv_format": qkv_format, "attn_mask_type": mask_type}
        if qkv_format == "thd":
            options["cu_seqlens_q"] = int32([0, 9], device)
            options["cu_seqlens_kv"] = int32([0, stop - start], device)
        return function(from_rows(rows["q"], qkv_format), k, v, **options)[:2]

    ours, causal = partial(attention, return_lse=True, backend="unfused"), "causal_bottom_right"
    parts = [attend(ours, *keys, "no_mask") for keys in pairwise((0, 5, 22))]
    parts += [attend(ours, 22, 30, causal)]
    merged = merge_attention(*zip(*parts, strict=True), qkv_format=qkv_format)
    whole = attend(textbook_attention, 0, 30, causal)
    torch.testing.assert_close(merged, whole)
    assert len(launches) == (backend == "triton")
    if backend is None:
        grads = [torch.randn_like(x) for x in whole]
        found, right = (torch.autograd.grad(x, [*rows.values()], grads) for x in (merged, whole))
        torch.testing.assert_close(found, right, atol=3e-5, rtol=1e-5)


@targets(None, "triton")
@pytest.mark.parametrize("shift", [0.0, 1e4, -1e6])
def test_any_number_of_parts_is_rounded_once(backend, device, shift, launches):
    for dtype in (half(device), torch.float32):
        for count in (1, 2, 4, 5, 9):
            outs, lses = random_parts(count, device, dtype, shift)
            before = [x.clone() for x in outs + lses]
            launches.clear()
            results = merge_attention(outs, lses)
            assert_exact(results, outs, lses)
            assert len(launches) == (-(-count // 4) if backend or device == "cuda" else 0)
            for result in results:
                result.zero_()
            assert all(map(torch.equal, outs + lses, before))


@targets(None, "triton")
def test_parts_may_have_any_strides_or_no_rows(backend, device, launches):
    outs, lses = random_parts(3, device)
    outs = [outs[0].mT.contiguous().mT, outs[1][:1].expand(2, -1, -1, -1), outs[2]]
    lses[1] = lses[1].mT.contiguous().mT
    assert_exact(merge_attention(outs, lses), outs, lses)
    out, lse = merge_attention([x[:, :0] for x in outs], [x[..., :0] for x in lses])
    assert (out.shape, lse.shape) == ((2, 0, 3, 20), (2, 3, 0))


@targets("triton")
def test_what_the_kernel_would_lose_is_left_to_ops(backend, device, launches):
    outs, lses = random_parts(2, device)
    batched = torch.vmap(lambda x: merge_attention([x, outs[1]], lses))(outs[0][None])
    assert_exact([x[0] for x in batched], outs, lses)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(outs[0], outs[1])
        out, _ = merge_attention([dual, outs[1]], lses)
        assert torch.autograd.forward_ad.unpack_dual(out).tangent.any()
    assert merge_attention(outs, [lses[0].clone().requires_grad_(), lses[1]])[0].requires_grad
    assert merge_attention(*random_parts(2, device, torch.float64))[1].dtype == torch.float64
    assert not launches


def test_gradients_are_right_and_0_for_rows_without_keys():
    outs, lses = random_parts(3, dtype=torch.float64)
    leaves = [x.clone().requires_grad_() for x in outs + lses]

    def merged(*tensors):
        out, lse = merge_attention(tensors[:3], tensors[3:])
        return out, lse[..., 1:]

    assert torch.autograd.gradcheck(merged, leaves, fast_mode=True)
    results = merge_attention(leaves[:3], leaves[3:])
    grads = torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results])
    assert all(x.isfinite().all() for x in grads)
    assert not any(x[:, 0].any() for x in grads[:3]) | any(x[..., 0].any() for x in grads[3:])
    assert not grads[0][:, 1].any() | grads[3][..., 1].any()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", id="under_inductor")])
def test_one_graph_serves_every_length(compiler):
    torch.compiler.reset()
    compiled = torch.compile(merge_attention, fullgraph=True, dynamic=True, backend=compiler)
    outs, lses = random_parts(3, dtype=torch.bfloat16, shift=1e4)
    for rows, stance in ((7, "default"), (5, "fail_on_recompile")):
        parts = [x[:, :rows].clone().requires_grad_() for x in outs]
        of_parts = [x[..., :rows].clone().requires_grad_() for x in lses]
        with torch.compiler.set_stance(stance):
            results = compiled(parts, of_parts)
        assert_exact(results, parts, of_parts)
        found, right = (
            torch.autograd.grad(out.float().sum(), parts + of_parts)
            for out, _ in (results, merge_attention(parts, of_parts))
        )
        torch.testing.assert_close(found, right)


OUT, LSE = torch.zeros(2, 7, 3, 20), torch.zeros(2, 3, 7)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"qkv_format": "hd"}, ValueError, "qkv_format is 'hd'"),
        ({"qkv_format": "thd"}, ValueError, "expected 3 axes for format thd"),
        ({"qkv_format": "bhsd"}, ValueError, r"lses\[0\] has shape .* expected \[2, 7, 3\]"),
        ({"outs": OUT}, TypeError, "outs is a Tensor; expected a list"),
        ({"lses": [LSE, None]}, TypeError, r"lses\[1\] is a NoneType"),
        ({"lses": [LSE]}, ValueError, "outs has 2 tensors and lses has 1"),
        ({"outs": [], "lses": []}, ValueError, "at least one part"),
        ({"outs": [OUT, OUT[:1]]}, ValueError, r"outs\[1\] has shape"),
        ({"outs": [OUT, OUT.half()]}, TypeError, r"outs\[1\] has dtype torch.float16"),
        ({"outs": [OUT.long()] * 2}, TypeError, "expected floats"),
        ({"lses": [LSE, LSE.half()]}, TypeError, "expected torch.float32 or torch.float64"),
        ({"lses": [LSE, LSE.to("meta")]}, ValueError, "is on meta"),
    ],
)
def test_malformed_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        merge_attention(**{"outs": [OUT, OUT], "lses": [LSE, LSE]} | changes)
