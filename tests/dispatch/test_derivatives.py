"""Forward mode, `torch.func` and higher orders, against the oracle."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

from attn_dispatch import Platform, SlowPathWarning, attention, last_decision, use_backend
from attn_dispatch.backends.unfused import blocks
from attn_dispatch.backends.unfused.derivatives import Unfused
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import textbook
from tests.support.derivatives import (
    as_function,
    assert_derivative_right,
    gradients,
    noise_like,
    penalty_gradients,
    summed,
    tangents,
)
from tests.support.helpers import (
    HAS_GPU,
    OURS,
    assert_near,
    both_passes,
    check_probe,
    dropout_probe,
    half,
    int32,
    on_gpu,
    on_gpus,
    packed,
    qkv,
    targets,
)
from tests.support.spies import launches_of


def cases_of(*backends):
    """Every value that these backends claim, but for FP8, which has no derivatives."""
    places = [
        (name, "cpu")
        for name in backends
        if name == "unfused" or (name, HAS_GPU) == ("triton", False)
    ]
    places += [(name, "cuda") for name in backends if HAS_GPU and name != "unfused"]
    found = [
        on_gpu(name, case, label=f"-{number:02}-{case}")
        if device == "cuda"
        else pytest.param(name, device, case, id=f"{name}-cpu-{number:02}-{case}")
        for name, device in places
        for number, case in enumerate(
            conformance.claimed_cases(name, Platform.current(device), quick=True)
        )
        if case.kv_dtype.itemsize > 1
    ]
    return pytest.mark.parametrize(("backend", "device", "case"), found)


def arguments_of(backend, device, case):
    longest = 200 if device == "cuda" else 40
    return conformance.inputs_for(backend, case, torch.device(device), longest=longest).arguments


def fused_only():
    return patch.object(Unfused, "evaluate", side_effect=AssertionError("it ran on unfused"))


@cases_of("unfused", *OURS)
def test_tangents_are_right(backend, device, case):
    arguments = arguments_of(backend, device, case)
    if backend == "unfused" or max(case.head_dims) > 256:
        assert_derivative_right(tangents, backend, arguments)
    else:
        names = [x for x in ("q", "k", "v", "bias", "sinks") if arguments.get(x) is not None]
        with fused_only():
            assert_derivative_right(tangents, backend, arguments, names)
    assert last_decision().backend == backend


@cases_of("unfused")
def test_second_order_gradients_are_right(backend, device, case, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 1 << 11)
    assert_derivative_right(penalty_gradients, backend, arguments_of(backend, device, case))


def looped(function, primals):
    return [torch.stack(x) for x in zip(*map(function, *primals), strict=True)]


@cases_of("unfused")
def test_per_sample_gradients_are_those_of_a_loop(backend, device, case):
    arguments = {**arguments_of(backend, device, case), "dropout_p": 0.0}
    function, (q, *shared) = as_function(partial(attention, backend=backend), arguments)
    samples = torch.stack((q, q * 2))

    def of_one(q):
        return gradients(function, (q, *shared))

    def by_autograd(q):
        leaves = [x.detach().requires_grad_() for x in (q, *shared)]
        return torch.autograd.grad(summed(function)(*leaves), leaves)

    assert_near(vmap(of_one)(samples), looped(by_autograd, [samples]))


@targets(None, "flash_torch", "sdpa_torch", "cudnn_torch", "cudnn_frontend", *OURS)
def test_per_sample_gradients_take_one_run_of_each_fused_pass(backend, device, ran):
    q, k, v = (x[:, None] for x in qkv(3, 24, h=2, dtype=half(device), device=device).values())
    attend = partial(attention, attn_mask_type="causal", backend=backend)
    with fused_only():
        found = vmap(lambda *x: gradients(lambda *x: (attend(*x),), x))(q, k, v)
    assert ran == both_passes(backend)
    assert last_decision().backend != "unfused"

    def oracle(q, k, v):
        return textbook(q=q, k=k, v=v, attn_mask_type="causal")

    exact, plain = (
        looped(lambda *x: gradients(lambda *x: (oracle(*x),), x), primals)
        for primals in ((q.double(), k.double(), v.double()), (q, k, v))
    )
    assert_near(found, [x.to(q.dtype) for x in exact], plain)


MAPPED = {
    "bias": lambda: torch.randn(3, 4, 8, 8),
    "attention_mask": lambda: torch.rand(3, 2, 8) < 0.3,
    "alibi_slopes": lambda: torch.rand(3, 4),
    "seqlens_kv": lambda: int32([[8, 1], [2, 5], [3, 3]]),
    "sinks": lambda: torch.randn(3, 4),
}


@pytest.mark.parametrize("name", MAPPED)
def test_any_tensor_may_differ_between_samples(name, calls):
    arguments, samples = qkv(), MAPPED[name]()
    found = vmap(lambda x: attention(**arguments, **{name: x}, return_lse=True))(samples)
    assert [call.q.size(0) for call in calls] == ([2] * 3 if name == "sinks" else [6])
    assert_near(
        found, looped(lambda x: textbook(**arguments, **{name: x}, return_lse=True), [samples])
    )


def test_offsets_may_differ_between_samples_without_a_bound():
    x, samples = torch.randn(8, 2, 8), int32([[0, 1, 8], [0, 5, 8]])
    given = {"q": x, "k": x, "v": x, "qkv_format": "thd"}
    found = vmap(lambda offsets: attention(**given, cu_seqlens_q=offsets))(samples)
    assert_near([found], looped(lambda x: [textbook(**given, cu_seqlens_q=x)], [samples]))


def test_a_mask_from_inference_mode_may_be_used_outside_it():
    with torch.inference_mode():
        slopes, mask = torch.rand(4), torch.rand(2, 1, 8, 8) < 0.2
    arguments = {**qkv(d=8), "alibi_slopes": slopes, "attention_mask": mask}
    assert_derivative_right(tangents, "unfused", arguments)


def test_a_mod_sees_each_samples_own_sequence_numbers():
    (q, k, v), mod = qkv().values(), lambda b, h, i, j: j <= i + b
    samples = torch.stack((q, -q))
    found = vmap(lambda q: attention(q, k, v, mask_mod=mod))(samples)
    assert_near([found], looped(lambda q: [textbook(q=q, k=k, v=v, mask_mod=mod)], [samples]))


def _of_tangents(function):
    return lambda x: jvp(function, (x,), noise_like([x]))[1]


def _with_duals(function):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    return tangent


def _loss(function):
    return lambda x: function(x).sin().sum()


def _gradient(function):
    return lambda x: torch.autograd.grad(_loss(function)(x.requires_grad_()), x, create_graph=True)[
        0
    ]


COMPOSITIONS = {
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": lambda f: hessian(_loss(f)),
    "jacrev_of_jacrev": lambda f: jacrev(jacrev(_loss(f))),
    "jacrev_of_jacfwd": lambda f: jacrev(jacfwd(_loss(f))),
    "jacfwd_of_jacfwd": lambda f: jacfwd(jacfwd(_loss(f))),
    "third_order": lambda f: _of_tangents(grad(_loss(_of_tangents(f)))),
    "duals": _with_duals,
    "duals_over_autograd": lambda f: _with_duals(_gradient(f)),
    "autograd_over_duals": lambda f: _gradient(_with_duals(f)),
    "autograd_over_grad": lambda f: _gradient(grad(_loss(f))),
    "autograd_thrice": lambda f: _gradient(_gradient(_gradient(f))),
    "vectorized_jacobian": lambda f: partial(torch.autograd.functional.jacobian, f, vectorize=True),
    "vectorized_hessian": lambda f: partial(
        torch.autograd.functional.hessian, _loss(f), vectorize=True
    ),
    "forward_jacobian_of_one_sequence": lambda f: partial(
        torch.autograd.functional.jacobian,
        lambda x: f(x[:1]),
        vectorize=True,
        strategy="forward-mode",
    ),
    "forward_hessian": lambda f: partial(
        torch.autograd.functional.hessian,
        _loss(f),
        vectorize=True,
        outer_jacobian_strategy="forward-mode",
    ),
    "jvp_in_inference_mode": lambda f: torch.inference_mode()(_of_tangents(f)),
    "double_backward_jvp": lambda f: lambda x: torch.autograd.functional.jvp(f, x, x.cos())[1],
    "linearize": lambda f: lambda x: torch.func.linearize(f, x)[1](x.cos()),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.filterwarnings("ignore:.*(get_attr|performance drop|jit.script)")
@pytest.mark.parametrize("has_features", [False, True], ids=["plain", "features"])
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_transforms_compose(name, has_features):
    """A plain call is left to PyTorch's derivative, and any other to ours."""
    x = torch.randn(2, 3, 2, 2, dtype=torch.float64)
    hidden = torch.ones(3, 3).triu(1) > 0

    def ours(x):
        options = {"bias": x[:1, :, 0, 0], "softcap": 3.0} if has_features else {}
        return attention(x, x, x.cos(), attn_mask_type="causal", **options)

    def by_hand(x):
        scores = torch.einsum("bihd,bjhd->bhij", x, x) / 2**0.5
        scores = 3 * (scores / 3).tanh() + x[:1, :, 0, 0] if has_features else scores
        weights = scores.masked_fill(hidden, -1e9).exp()
        return torch.einsum("bhij,bjhd->bihd", weights / weights.sum(3, keepdim=True), x.cos())

    found, expected = (COMPOSITIONS[name](function)(x.clone()) for function in (ours, by_hand))
    torch.testing.assert_close(found, expected)


def test_a_score_mod_with_detach_has_tangents_and_refuses_a_second_order():
    def straight_through(score, b, h, i, j):
        return (score + (score.round() - score).detach()).sin()

    arguments = {**qkv(d=4, dtype=torch.float64), "score_mod": straight_through}
    assert_derivative_right(tangents, None, arguments)
    with pytest.raises(NotImplementedError, match="detach"):
        penalty_gradients(*as_function(attention, arguments))


@targets(None, *OURS)
def test_a_jvp_over_a_vmap_is_one_call(backend, device):
    q, k, v = (x[:, None] for x in qkv(3, h=2, d=16, dtype=half(device), device=device).values())
    attend = partial(attention, backend=backend)
    mapped = tangents(lambda *x: (vmap(attend)(*x),), (q, k, v))
    whole = tangents(lambda *x: (attend(*x),), (q[:, 0], k[:, 0], v[:, 0]))
    torch.testing.assert_close([x[:, 0] for x in mapped], list(whole), atol=0, rtol=0)


@targets(*OURS)
@pytest.mark.parametrize("names", ["qkv", "q", "k", "v"])
def test_meanflow_trains_through_the_output_on_fused_kernels(backend, device, names, ran):
    def step(function, primals):
        leaves = tuple(x.detach().requires_grad_() for x in primals)
        (out,), (tangent,) = jvp(function, leaves, noise_like(leaves))
        return out.detach(), *torch.autograd.grad((out - tangent.detach()).square().sum(), leaves)

    arguments = qkv(1, 40, h=2, hkv=1, d=16, dtype=half(device), device=device)
    with fused_only():
        assert_derivative_right(step, backend, arguments, list(names))
    assert ran == [(backend, "backward")]  # The kernel of the tangent gave the output too.


@targets("flash_torch", "sdpa_torch", "cudnn_torch", "cudnn_frontend", *OURS)
@pytest.mark.parametrize("derive", [penalty_gradients, tangents])
def test_a_forced_backend_runs_the_passes_that_it_has(backend, device, derive, ran):
    arguments = qkv(1, 24, h=2, hkv=1, d=16, dtype=half(device), device=device)
    assert_derivative_right(derive, backend, {**arguments, "attn_mask_type": "causal"})
    assert {name for name, _ in ran} == (
        {backend} if backend not in OURS or derive is not tangents else set()
    )


@targets(*OURS)
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_second_order_repeats_the_kernels_dropout(backend, device, is_packed):
    sizes = {"h": 2, "hkv": 1, "d": 16, "dtype": half(device), "device": device}
    arguments = packed([5, 0, 12], [7, 3, 9], **sizes) if is_packed else qkv(2, 9, 13, **sizes)
    assert_derivative_right(penalty_gradients, backend, {**arguments, "dropout_p": 0.4})


@on_gpus("flash_torch")
def test_a_vendors_dropout_is_refused_where_it_cannot_be_repeated(backend, device):
    arguments = {**qkv(dtype=torch.bfloat16, device=device), "dropout_p": 0.4}
    for derive in (penalty_gradients, tangents):
        with pytest.raises(NotImplementedError, match="triton"):
            derive(*as_function(partial(attention, backend=backend), arguments))


@targets(None, "triton")
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(backend, device, randomness):
    probe = dropout_probe(device)
    q, k, v = (probe.pop(name)[:1] for name in "qkv")

    def summed_output(v):
        out = attention(q, k, v, **probe, backend=backend)
        return out.sum(), out

    of_one = grad(summed_output, has_aux=True)
    grad_v, out = vmap(of_one, randomness=randomness)(v.expand(2, *v.shape))
    assert torch.equal(out[0], out[1]) == (randomness == "same")
    check_probe(out[:, 0], grad_v[:, 0])
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(of_one)(v[None])


def test_a_backward_pass_keeps_the_scope_of_its_call(ran):
    q = torch.randn(1, 8, 2, 8)
    with use_backend("unfused"):
        _, pull_back = torch.func.vjp(lambda q: attention(q, q, q), q)
    pull_back(q)
    assert ran == both_passes("unfused")


def test_a_checkpoint_may_hold_a_jvp():
    def loss(q):
        out, tangent = jvp(lambda q: attention(q, q, q), (q,), (q.cos(),))
        return (out * tangent).sum()

    q = torch.randn(1, 8, 2, 8, requires_grad=True)
    found = torch.autograd.grad(checkpoint(loss, q, use_reentrant=False), q)
    assert_near(found, torch.autograd.grad(loss(q), q))


@pytest.mark.parametrize("sizes", [{"b": 0}, {"sq": 0, "skv": 4}, {"skv": 0}], ids=str)
def test_a_call_without_scores_has_derivatives_of_zero(sizes):
    function, primals = as_function(attention, qkv(**sizes))
    for derive in (tangents, gradients, penalty_gradients):
        assert not any(x.any() for x in derive(function, primals))


def test_a_tangent_that_has_no_derivative_is_refused():
    slopes = torch.ones(4)
    with pytest.raises(ValueError, match="no derivative by this alibi_slopes"):
        jvp(lambda x: attention(**qkv(), alibi_slopes=x), (slopes,), (slopes,))


@on_gpus(None)
def test_a_large_second_order_warns_and_a_jvp_takes_linear_memory(backend, device):
    function, primals = as_function(attention, qkv(1, 4096, dtype=torch.bfloat16, device=device))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tangents(function, primals)
    assert last_decision().backend in OURS
    assert torch.cuda.max_memory_allocated() - before < 8 * primals[0].nbytes
    with pytest.warns(SlowPathWarning, match="second or a higher order"):
        penalty_gradients(function, primals)


@on_gpus("hopper")
@pytest.mark.parametrize(("dim", "is_packed"), [(64, False), (128, False), (80, True)])
def test_hoppers_jvp_is_right_over_many_tiles_and_in_a_replay(backend, device, dim, is_packed):
    from attn_dispatch.backends.hopper import launch

    sizes = {"h": 16, "hkv": 4, "d": dim, "dtype": torch.bfloat16, "device": device}
    options = {"attn_mask_type": "causal_bottom_right", "return_lse": True}
    with launches_of(launch) as launched:
        for _ in range(2):
            lengths = [1500, 0, 700, 130], [1700, 5, 300, 0]
            arguments = packed(*lengths, 3, **sizes) if is_packed else qkv(2, 1300, 1500, **sizes)
            assert_derivative_right(tangents, backend, arguments | options)
    assert launched == ["jvp_kernel"]
