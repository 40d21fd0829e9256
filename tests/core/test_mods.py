"""Recording a user's functions: what is reused, what never goes stale, and what is refused."""

import math
import multiprocessing
from types import SimpleNamespace

import pytest
import torch

from attn_dispatch import (
    AttentionParams,
    BlockMask,
    NoBackendError,
    Platform,
    attention,
    get_attention_backend,
)
from attn_dispatch.core.mods.recorded import record
from attn_dispatch.dispatch.plan import plan_for
from attn_dispatch.functional import request_of
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import assert_right, packed, qkv, traced

TABLE = torch.randn(4, 8)
SHIFT = 0


def scaled(factor, table=TABLE):
    return lambda s, b, h, i, j: s * factor + table[h, j]


def test_a_fresh_lambda_with_new_values_keeps_the_plan():
    arguments = qkv()
    plans = {
        plan_for(request_of(**arguments, score_mod=scaled(2.0, x)))[0] for x in (TABLE, -TABLE)
    }
    assert len(plans) == 1


def test_other_numbers_and_sizes_keep_the_program():
    mods = scaled(2.0), scaled(0.1, torch.randn(9, 99))
    assert len({call_of(**qkv(), score_mod=x).mods.score for x in mods}) == 1


def test_one_function_sees_each_change_of_what_it_reads(monkeypatch):
    state, arguments = SimpleNamespace(period=2, gain=1.0, table=TABLE), qkv()

    def score_mod(s, b, h, i, j):
        return s * state.gain + state.table[h, (j + SHIFT) % state.period]

    for change in ({}, {"period": 3}, {"gain": 2}, {"gain": 0.5}, {"table": TABLE.exp()}, None):
        vars(state).update(change or {})
        monkeypatch.setitem(globals(), "SHIFT", int(change is None))
        assert_right(None, arguments | {"score_mod": score_mod})


def test_a_zero_keeps_its_sign():
    arguments = qkv()
    for zero in (0.0, -0.0, 0.0):
        arguments["mask_mod"] = lambda b, h, i, j, zero=zero: (i + 1) / zero > 0
        assert attention(**arguments).any() == (math.copysign(1, zero) > 0)


def test_integers_divide_in_fp32_whatever_the_default_dtype():
    arguments = qkv() | {"score_mod": lambda s, b, h, i, j: s + (i + j + 2001).div(7).sqrt()}
    torch.set_default_dtype(torch.bfloat16)
    try:
        attention(**arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_right(None, arguments)


def test_indices_count_within_each_packed_sequence():
    arguments = packed([3, 5])
    out = attention(**arguments, mask_mod=lambda b, h, i, j: j == b + 1)
    torch.testing.assert_close(out, arguments["v"][[1] * 3 + [5] * 5])


def test_an_update_in_place_is_an_ordinary_operation():
    def score_mod(s, b, h, i, j):
        s += TABLE[h, j]
        return s.mul_(2)

    arguments = qkv()
    expected = attention(**arguments, bias=2 * TABLE[:, None], softmax_scale=2 / 8)
    torch.testing.assert_close(attention(**arguments, score_mod=score_mod), expected)


def wraps_in_place(s, b, h, i, j):
    small = j.to(torch.int8)
    small += j * 40
    return s + small / 50


def partly_without_gradients(s, b, h, i, j):
    with torch.no_grad():
        frozen = s.sigmoid() * GAINS[j]
    return s + frozen * GAINS.exp()[i]


GAINS, WHOLE = torch.linspace(-1, 1, 8).requires_grad_(), torch.arange(8)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s + (i / 3).to(WHOLE) * j / 4,
        lambda s, b, h, i, j: s + (i / 3).type_as(WHOLE) * j / 4,
        lambda s, b, h, i, j: s + (i * 30000).to(TABLE[h]) * (j * 30000) / 1e10,
        wraps_in_place,
        partly_without_gradients,
    ],
)
def test_a_function_means_what_it_does_on_tensors(score_mod, is_compiled):
    x, positions = torch.randn(1, 8, 1, 4, requires_grad=True), torch.arange(8, dtype=torch.int32)
    rows = x[0, :, 0]
    scores = score_mod(rows @ rows.T / 2, 0, 0, positions[:, None], positions)

    def run(x):
        return attention(x, x, x, score_mod=score_mod)[0, :, 0]

    torch.compiler.reset()
    found, expected = (
        (out, *torch.autograd.grad(out.square().sum(), (x, GAINS), allow_unused=True))
        for out in ((traced(run) if is_compiled else run)(x), scores.softmax(1) @ rows)
    )
    torch.testing.assert_close(found, expected)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_of_the_users_is_refused_and_not_lost(is_compiled):
    def run(x):
        return attention(Reversal.apply(x), x, x, score_mod=lambda s, *_: Reversal.apply(s))

    torch.compiler.reset()
    x, run = qkv()["q"], traced(run) if is_compiled else run
    with torch.no_grad():
        torch.testing.assert_close(run(x), attention(x, x, x))
    with pytest.raises(Exception, match="its backward would be lost"):
        run(x)


@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, i, j: torch.special.bessel_j0(s), "bessel_j0"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), "rand_like"),
        (lambda s, b, h, i, j: s.cumsum(0).sort(), "cumsum|sort"),
        (lambda s, b, h, i, j: s if i > j else -s, "a Python bool"),
        (lambda s, b, h, i, j: s + math.log(i), "a Python number"),
        (lambda s, b, h, i, j: s + TABLE[h], "a slice of a tensor"),
        (lambda s, b, h, i, j: s + TABLE[h, :2], "an index of type slice"),
        (lambda s, b, h, i, j: s + TABLE[h, i, j], "3 indices"),
        (lambda s, b, h, i, j: s + TABLE[h, j / 2], "must be an integer"),
        (lambda s, b, h, i, j: s + TABLE, "several elements"),
        (lambda s, b, h, i, j: TABLE.add_(s), "did not compute"),
        (lambda s, b, h, i, j: s + j.mul_(0.5), "update a torch.int32 in place"),
        (lambda s, b, h, i, j: -s if j.requires_grad else s, "the attribute requires_grad"),
        (lambda s, b, h, i, j: s * [1.0, 2.0][h], "index each axis of a tensor"),
        (lambda s, b, h, i, j: s + TABLE[h] * 2, "index each axis of a tensor"),
        (lambda s, b, h, i, j: round(s), "PyTorch's operations"),
        (lambda s, b, h, i, j: s + torch.as_tensor(j), "PyTorch's operations"),
    ],
)
def test_what_no_kernel_can_take_is_refused_by_name_with_its_line(score_mod, words):
    line = f"test_mods.py, line {score_mod.__code__.co_firstlineno}"
    with pytest.raises(NotImplementedError, match=f"(?s)score_mod cannot use.*({words}).*{line}"):
        attention(**qkv(), score_mod=score_mod)


@pytest.mark.parametrize(
    ("mods", "error", "words"),
    [
        ({"mask_mod": lambda b, h, i, j: i - j}, NotImplementedError, "must be a bool"),
        ({"score_mod": lambda s, b, h, i, j: None}, TypeError, "returned None"),
        ({"mask_mod": TABLE}, TypeError, "expected a function"),
        ({"mask_mod": scaled(1)}, TypeError, "argument"),
        ({"block_mask": TABLE}, TypeError, "expected an attn_dispatch.BlockMask"),
        ({"score_mod": scaled(1, TABLE.to("meta"))}, ValueError, "is on meta"),
        ({"score_mod": scaled(1, TABLE[:0])}, ValueError, "no element"),
        ({"score_mod": scaled(1, TABLE.to(torch.float8_e4m3fn))}, Exception, "[fF]loat8"),
    ],
)
def test_bad_mods_get_a_clear_error(mods, error, words):
    with pytest.raises(error, match=words):
        attention(**qkv(), **mods)


def test_an_empty_call_gives_captured_tensors_a_gradient_of_zero():
    table = TABLE.clone().requires_grad_()
    attention(**qkv(skv=0), score_mod=scaled(1, table)).sum().backward()
    assert torch.equal(table.grad, torch.zeros_like(table))


def test_fp64_calls_pass_gradcheck():
    x, table = torch.randn(1, 3, 2, 2).double(), TABLE[:2, :3].double()

    def run(x, table):
        return attention(x, x, x, score_mod=lambda s, b, h, i, j: torch.sin(s * table[h, j] + 0.1))

    assert torch.autograd.gradcheck(run, (x.requires_grad_(), table.requires_grad_()))


def _record_in_a_child():
    BlockMask.from_mask_mod(lambda b, h, i, j: i * 3 > j // 77, 4, 4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_can_trace():
    record(scaled(1), None, torch.device("cpu"))
    child = multiprocessing.get_context("fork").Process(target=_record_in_a_child)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("mod", ["has_score_mod", "has_mask_mod"])
@pytest.mark.parametrize(
    ("gpu", "queries", "expected"),
    [("h100", 4096, "hopper"), ("h100", 1, "triton"), ("a100", 4096, "triton")],
)
def test_mods_are_routed_to_our_kernels(mod, gpu, queries, expected):
    sizes = {"max_seqlen_q": queries, "max_seqlen_kv": 4096, "head_dim_qk": 128}
    params = AttentionParams(**sizes, is_training=queries > 1, **{mod: True})
    decision = get_attention_backend(params, Platform.named(gpu))
    assert {decision.backend, decision.backward_backend or expected} == {expected}
    with pytest.raises(NoBackendError, match="a rank's own positions"):
        get_attention_backend(AttentionParams(cp_size=2, **{mod: True}), Platform.named(gpu))
