"""`attention_weights` gives the weights by which the oracle averages the values."""

from functools import partial
from itertools import islice

import pytest
import torch

from attn_dispatch import Platform, attention, attention_weights
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import Reference, evaluate
from attn_dispatch.testing.oracle import spans_of, textbook_attention
from tests.support.helpers import assert_acceptable, int32, packed, qkv, targets

NOT_FOR_WEIGHTS = (
    *("dropout_p", "return_lse", "return_max_logit", "deterministic", "batch_invariant"),
    "v_descale",
)
CASES = list(islice(conformance.random_cases("unfused", Platform.current("cpu")), 120))


def inputs_of(case, device):
    inputs = conformance.inputs_for("unfused", case, torch.device(device), longest=24)
    arguments = {name: x for name, x in inputs.arguments.items() if name not in NOT_FOR_WEIGHTS}
    return inputs._replace(arguments=arguments, grad_lse=None)


def by_weights(q, k, v, **options):
    """The output from the weights, whose every entry outside the sequences must be 0."""
    weights = attention_weights(q, k, **options)
    axes, pages = options.get("qkv_format", "bshd"), options.get("page_table")
    is_packed = axes == "thd"
    v = v.to(weights.dtype)
    if pages is not None:
        v = v[pages.long().clamp(0, v.size(0) - 1)].flatten(1, 2).transpose(1, 2)
    else:
        v = v.transpose(0, 1)[None] if is_packed else torch.einsum(f"{axes}->bhsd", v)
    v = v.repeat_interleave(weights.size(1) // v.size(1), 1)
    rows = q.size(0 if is_packed else axes.index("s"))
    out = v.new_zeros(1 if is_packed else weights.size(0), v.size(1), rows, v.size(3))
    for own, queries, keys in zip(weights, *spans_of(q, k, **options), strict=True):
        assert not own[:, queries.length :].any()
        assert not own[:, :, keys.length :].any()
        part = own[:, : queries.length, : keys.length]
        # The values of unseen keys, and the gradients of queries that see none, may be NaN.
        unseen, blind = (~part.detach().any(axis)[..., None] for axis in (1, 2))
        queries.of(out).copy_((part @ keys.of(v).masked_fill(unseen, 0)).masked_fill(blind, 0))
    return out[0].transpose(0, 1) if is_packed else torch.einsum(f"bhsd->{axes}", out)


@targets("unfused")
@pytest.mark.parametrize("part", range(4))
def test_every_option_and_gradient_agrees_with_the_oracle(backend, device, part):
    for case in CASES[part::4]:
        inputs = inputs_of(case, device)
        assert_acceptable(Reference(*inputs).compare(evaluate(by_weights, *inputs)))


@targets("unfused")
def test_chosen_rows_are_those_of_the_whole(backend, device):
    for case in CASES[:60]:
        options = inputs_of(case, device).arguments
        q, k, _ = (options.pop(name) for name in "qkv")
        whole = attention_weights(q, k, **options)
        last = whole.size(2) - 1
        for rows in ([last, 0, -1, last // 2], slice(None, None, 3), slice(0, 0)):
            chosen = attention_weights(q, k, rows=rows, **options)
            torch.testing.assert_close(chosen, whole[:, :, rows])


def test_each_weight_is_the_oracles():
    q, k, _ = qkv(sq=5, skv=7, h=4, hkv=2, d=8, dtype=torch.float64).values()
    options = {"attn_mask_type": "causal_bottom_right", "sinks": torch.randn(4).double()}
    identity = torch.eye(7).double()[None, :, None].expand(2, -1, 2, -1)
    expected = textbook_attention(q, k, identity, **options).out.transpose(1, 2)
    weights = attention_weights(q, k, **options)
    torch.testing.assert_close(weights, expected)
    assert weights.is_contiguous()
    assert (weights.sum(3) < 1).all()


def test_every_way_to_name_rows():
    q, k, _ = qkv(d=8).values()
    whole = attention_weights(q, k)
    for rows, expected in [
        (-1, [7]),
        (torch.tensor(2), [2]),
        (torch.tensor([3, -8], dtype=torch.int32), [3, 0]),
        (range(2), [0, 1]),
        (slice(None, 5, -1), [7, 6]),
    ]:
        torch.testing.assert_close(attention_weights(q, k, rows=rows), whole[:, :, expected])


def test_memory_is_in_proportion_to_the_rows():
    """All of these weights would take 4 TiB."""
    q = torch.randn(1, 2**20, 1, 1)
    row = attention_weights(q, q, rows=[5], attn_mask_type="causal", alibi_slopes=torch.ones(1))
    assert row.shape == (1, 1, 1, 2**20)
    assert row.count_nonzero() == 6


def test_a_score_mod_takes_no_nan_from_hidden_pairs():
    q, k, v = qkv(d=8, dtype=torch.float64).values()
    rate = torch.rand(4, dtype=torch.float64, requires_grad=True)

    def score_mod(score, b, h, i, j):
        return score * score.detach().cos() - rate[h] * torch.sqrt(i - j + 0.5)

    options = {"attn_mask_type": "causal", "score_mod": score_mod}
    q.requires_grad_()
    ours, right = (
        torch.autograd.grad(attend(q, k, v, **options).square().sum(), (q, rate))
        for attend in (by_weights, attention)
    )
    torch.testing.assert_close(ours, right)


def test_other_derivatives():
    q, k, _ = qkv(b=1, sq=3, h=1, d=2, dtype=torch.float64).values()

    def weights(q):
        return attention_weights(q, k, attn_mask_type="causal", softcap=2.0)

    assert torch.autograd.gradgradcheck(weights, q.requires_grad_())
    expected = torch.autograd.functional.jacobian(weights, q)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(weights)(q), expected)
    modified = partial(attention_weights, k=k, score_mod=lambda score, b, h, i, j: score.sin())
    assert torch.autograd.gradgradcheck(modified, q)


@pytest.mark.parametrize(
    "option",
    [
        lambda x: {"bias": x},
        lambda x: {"attention_mask": x > 0},
        lambda x: {"alibi_slopes": x[0, :, 0, 0]},
        lambda x: {"sinks": x[0, :, 0, 0]},
        lambda x: {"score_mod": lambda score, b, h, i, j: score * x[b, h, i, j]},
    ],
    ids=["bias", "mask", "alibi", "sinks", "score_mod"],
)
def test_vmap_over_an_option_alone(option):
    (q, k, _), stacked = qkv().values(), torch.randn(3, 2, 4, 8, 8)

    def weights(x):
        return attention_weights(q, k, **option(x))

    torch.testing.assert_close(torch.vmap(weights)(stacked), torch.stack([*map(weights, stacked)]))


def test_autocast_rounds_the_inputs_and_not_the_scores():
    q, k, _ = qkv().values()
    with torch.autocast("cpu", torch.bfloat16):
        weights = attention_weights(q, k)
    assert weights.dtype == torch.float32
    assert torch.equal(weights, attention_weights(q.bfloat16(), k.bfloat16()))


@pytest.mark.parametrize("sizes", [{"b": 0}, {"sq": 0, "skv": 3}, {"skv": 0}])
def test_an_empty_call_has_gradients_of_zero(sizes):
    q, k, _ = (x.requires_grad_() for x in qkv(**sizes).values())
    weights = attention_weights(q, k)
    assert weights.shape == (q.size(0), 4, q.size(1), k.size(1))
    assert not any(x.any() for x in torch.autograd.grad(weights.sum(), (q, k)))


def test_packed_sequences_are_padded_to_the_bound():
    options = packed([3, 0, 5], d=8) | {"max_seqlen_q": 6}
    q, k, _ = (options.pop(name) for name in "qkv")
    weights = attention_weights(q, k, **options)
    assert weights.shape == (3, 4, 6, 6)
    torch.testing.assert_close(weights[2:, :, :5, :5], attention_weights(q[None, 3:], k[None, 3:]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is given"),
        ({"return_lse": True}, ValueError, "return_lse is given"),
        ({"return_max_logit": True}, ValueError, "return_max_logit is given"),
        ({"backend": "triton"}, ValueError, "backend is given"),
        ({"deterministic": True}, ValueError, "deterministic is given"),
        ({"batch_invariant": True}, ValueError, "batch_invariant is given"),
        ({"v_descale": torch.ones(4)}, ValueError, "v_descale is given"),
        ({"v": None}, TypeError, "no argument 'v'"),
        ({"is_causal": True}, TypeError, "no argument 'is_causal'"),
        ({"seqlens_kv": int32([9, 1])}, ValueError, "seqlens_kv"),
        ({"rows": 8}, IndexError, "8 queries"),
        ({"rows": [-9]}, IndexError, "8 queries"),
        ({"rows": 1.0}, TypeError, "rows is"),
        ({"rows": torch.ones(8, dtype=torch.bool)}, TypeError, "rows is"),
        ({"rows": [[0]]}, TypeError, "rows is"),
    ],
)
def test_what_it_cannot_apply_is_refused(options, error, message):
    q, k, _ = qkv().values()
    attention_weights(q, k, dropout_p=0.0, return_lse=False, backend=None)
    with pytest.raises(error, match=message):
        attention_weights(q, k, **options)
