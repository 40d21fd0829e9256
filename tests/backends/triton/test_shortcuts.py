"""Where our kernels save work: ALiBi's horizon, fp32 in two parts, masks in bits, copied biases."""

from functools import partial

import pytest
import torch

from attn_dispatch import attention
from attn_dispatch.testing.accuracy import evaluate, textbook
from attn_dispatch.testing.calls import call_of
from tests.support.helpers import HAS_GPU, assert_right, grad_for, half, int32, packed, qkv
from tests.support.spies import launches_of, replanned

pytest.importorskip("triton")

from attn_dispatch.backends.triton import arguments as triton_arguments
from attn_dispatch.backends.triton import passes
from attn_dispatch.backends.triton.arguments import Arguments
from attn_dispatch.backends.triton.device import products
from attn_dispatch.backends.triton.prepass import bias_copy
from attn_dispatch.backends.triton.prepass.bias_copy import BiasCopy
from attn_dispatch.backends.triton.prepass.masks import is_worth_packing
from attn_dispatch.backends.triton.tiles import Tile, Tiles

DEVICE = "cuda" if HAS_GPU else "cpu"
small = partial(qkv, b=1, h=2, d=16, dtype=half(DEVICE), device=DEVICE)

pytestmark = [pytest.mark.gpu] * HAS_GPU


def slopes(*values):
    return {"alibi_slopes": torch.tensor(values, device=DEVICE)}


def horizons(arguments):
    found = Arguments(call_of(**arguments)).horizons
    return None if found is None else found.tolist()


@pytest.mark.parametrize("mask", ["no_mask", "causal", "causal_bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (130, 260), (260, 130)])
def test_alibi_skips_only_faint_keys(mask, queries, keys):
    arguments = small(sq=queries, skv=keys, hkv=1) | slopes(2.0, 0.7) | {"attn_mask_type": mask}
    assert_right("triton", arguments)
    ((steep, gentle),) = horizons(arguments)
    if queries <= keys:
        assert 11 < steep < gentle < 70
    else:
        assert min(steep, gentle) > queries


def test_alibi_reads_no_value_beyond_the_horizon():
    arguments = small(sq=400, h=1) | slopes(1.0) | {"attn_mask_type": "causal"}
    expected = attention(**arguments, backend="triton")
    arguments["v"][:, 0] = torch.nan
    assert torch.equal(attention(**arguments, backend="triton")[:, 256:], expected[:, 256:])


@pytest.mark.parametrize("cause", ["strong_key", "weak_own_key", "bias", "mask", "padding"])
def test_a_far_key_that_holds_the_weight_is_not_skipped(cause):
    arguments = small(sq=200, h=1) | slopes(1.0) | {"attn_mask_type": "causal"}
    q, k, near = arguments["q"], arguments["k"], torch.arange(200, device=DEVICE) > 0
    if cause == "strong_key":
        q[..., 0], k[..., 0] = 16, 60 * ~near[:, None]
    elif cause == "weak_own_key":
        q[..., 0], k[..., 0] = 16, torch.where(near, -30, 30)[:, None]
    elif cause == "bias":
        arguments["bias"] = -300.0 * near
    else:
        arguments["attention_mask"] = (
            near[None] if cause == "padding" else near.repeat(1, 1, 200, 1)
        )
    out = attention(**arguments, backend="triton")
    torch.testing.assert_close(out[:, -1], arguments["v"][:, 0], atol=0.02, rtol=0.02)


def test_each_sequence_has_its_own_horizon_and_unused_rows_have_no_say():
    arguments = packed([150, 10, 90], spare=5, device=DEVICE, h=3, d=16, dtype=half(DEVICE))
    arguments |= slopes(1.0, 0.0, -0.01)
    arguments["k"][160:] *= 3
    arguments["k"][250:] = arguments["q"][250:] = torch.inf
    assert_right("triton", arguments)
    (plain, *flat), _short, (large, *_) = horizons(arguments)
    assert plain < large < 90 < 150 < min(flat)


@pytest.fixture
def _in_parts(monkeypatch):
    """As on a GPU. The interpreter otherwise multiplies fp32 as it is, which is quicker."""

    def precision_of(q, is_decoding):
        return products.precision_of(q, True) if is_decoding else products.IN_PARTS.value

    monkeypatch.setattr(triton_arguments, "precision_of", precision_of)


@pytest.mark.usefixtures("_in_parts")
@pytest.mark.parametrize("size", [1.0, 1e-9, 1e15])
def test_fp32_keeps_its_digits_at_any_size(size):
    arguments = small(sq=150, d=64, dtype=torch.float32) | {"attn_mask_type": "causal"}
    arguments |= {name: arguments[name] * x for name, x in (("q", size), ("k", 1 / size))}
    arguments["v"] *= size
    grad = grad_for(arguments) * 1e-12
    wide = {name: x.double() if torch.is_tensor(x) else x for name, x in arguments.items()}
    results = evaluate(partial(attention, backend="triton"), arguments, grad)
    for name, exact in evaluate(textbook, wide, grad).items():
        assert (results[name] - exact).norm() < 1e-6 * exact.norm(), name


@pytest.mark.usefixtures("_in_parts")
def test_fp32_rows_lose_no_digit_to_huge_ones_that_they_do_not_see():
    arguments = small(sq=70, dtype=torch.float32) | {"attn_mask_type": "causal"}
    attend, grad = partial(attention, backend="triton"), grad_for(arguments)
    arguments["v"][:, 3] = arguments["q"][:, 4] = grad[:, 5] = 0
    expected = evaluate(attend, arguments, grad)
    arguments["k"][:, 40:] *= 1e4
    arguments["v"][:, 40:] *= 1e25
    results = evaluate(attend, arguments, grad)
    for name in ("out", "dq"):
        assert torch.equal(results[name][:, :40], expected[name][:, :40])


@pytest.mark.usefixtures("_in_parts")
def test_a_huge_fp32_value_that_no_query_sees_overflows_nothing():
    arguments = small(sq=20, skv=40, dtype=torch.float32) | {"attn_mask_type": "causal"}
    arguments["v"][:, 30] = 1e35
    assert_right("triton", arguments)


@pytest.mark.parametrize("step", [16, 32, 128])
def test_every_bit_of_a_mask_lands_on_its_pair(step):
    arguments = small(b=2, sq=67, skv=141, hkv=1, d=40)
    mask = torch.rand(2, 2, 141, 67, device=DEVICE).mT < 0.8
    arguments |= {"attention_mask": mask, "seqlens_kv": int32([141, 97], DEVICE)}
    assert is_worth_packing(call_of(**arguments))
    with replanned(passes, "tiles_of", return_value=Tiles(*[Tile(64, step, 4, 2)] * 5)):
        assert_right("triton", arguments | {"window_size": (50, 100)})


@pytest.mark.parametrize(
    ("bias_heads", "keys", "copies"),
    [(1, 77, 4), (1, 80, 1), (8, 48, 0), (8, 77, 0)],
    ids=["unaligned", "read_often", "read_seldom", "large"],
)
def test_a_bias_is_copied_where_that_pays(bias_heads, keys, copies):
    arguments = small(sq=131, skv=keys, h=8)
    bias = torch.randn(1, bias_heads, 131, keys, device=DEVICE).to(half(DEVICE))
    with launches_of(bias_copy) as launched:
        assert_right("triton", arguments | {"bias": bias})
    assert len(launched) == copies


def test_an_expanded_and_transposed_bias_is_copied_once_over():
    bias = torch.randn(1, 1, 70, 130, device=DEVICE).mT
    copy = BiasCopy(bias.expand(3, 4, -1, -1))
    assert torch.equal(copy.aligned(False), torch.nn.functional.pad(bias, (0, 10)))
    assert torch.equal(copy.aligned(True), torch.nn.functional.pad(bias.mT, (0, 14)))
    assert copy.aligned(False).data_ptr() == copy.aligned(True).data_ptr()


@pytest.mark.parametrize("dim", [6, 20, 40, 72])
def test_head_sizes_whose_strides_are_no_multiple_of_16(dim):
    assert_right("triton", small(b=2, sq=70, h=3, hkv=1, d=dim) | {"attn_mask_type": "causal"})
    assert_right("triton", small(b=2, sq=2, skv=90, h=3, d=dim), None)
