"""Under ATTN_DISPATCH_BATCH_INVARIANT, a drop-in's call is batch invariant or is refused."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from attn_dispatch import (
    DotProductAttention,
    NoBackendError,
    intercept_sdpa,
    last_decision,
    scaled_dot_product_attention,
)
from attn_dispatch.integrations.flash_attn import flash_attn_with_kvcache
from attn_dispatch.integrations.flex_attention import flex_attention
from tests.support.helpers import HAS_GPU, int32
from tests.support.small_models import WINDOW, batch, twins

DEVICE = "cuda" if HAS_GPU else "cpu"
pytestmark = [pytest.mark.gpu] if HAS_GPU else []


@pytest.fixture(autouse=True)
def _variable(_clean_start, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_BATCH_INVARIANT", "1")


def intercepted(x):
    with intercept_sdpa():
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    "run",
    [
        lambda x: scaled_dot_product_attention(x, x, x, x[:, :1, :1, :2] > 0),
        intercepted,
        lambda x: flex_attention(x, x, x),
        lambda x: flash_attn_with_kvcache(x, x, x, cache_leftpad=int32([1], DEVICE)),
        lambda x: DotProductAttention(2, 16, qkv_format="bshd")(x, x, x),
    ],
)
def test_the_drop_ins_and_the_modules_follow_the_variable(run, calls):
    run(torch.randn(1, 2, 2, 16, device=DEVICE))
    assert [call.params.batch_invariant for call in calls] == [True]
    assert last_decision().backend == "triton"


@pytest.mark.usefixtures("_no_fused_backend")
def test_no_call_falls_back_to_pytorchs_sdpa(monkeypatch):
    x, (model, _) = torch.randn(1, 2, 4, 16), twins("llama")
    for run in (lambda: scaled_dot_product_attention(x, x, x), lambda: model(**batch())):
        with pytest.raises(NoBackendError, match="ATTN_DISPATCH_BATCH_INVARIANT is on"):
            run()
        with monkeypatch.context() as patch:
            patch.delenv("ATTN_DISPATCH_BATCH_INVARIANT")
            run()
        assert last_decision().backend == "sdpa"


def test_an_additive_mask_is_refused():
    x, (model, _) = torch.randn(1, 2, 4, 16, device=DEVICE), twins("llama", DEVICE)
    mask, ids = x.new_zeros(1, 1, 4, 4), torch.ones(1, 4, dtype=torch.long, device=DEVICE)
    with pytest.raises(NotImplementedError, match="Pass a boolean padding mask"):
        scaled_dot_product_attention(x, x, x, mask)
    with pytest.raises(NotImplementedError, match="Pass a boolean padding mask"):
        model(ids, attention_mask=mask)


def test_a_model_may_not_make_a_bias_of_its_mask():
    model, _ = twins("llama", DEVICE)

    def scale_mask(_layer, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] * 1.0}

    model.model.layers[0].self_attn.register_forward_pre_hook(scale_mask, with_kwargs=True)
    with pytest.raises(NotImplementedError, match="makes a bias of its mask"):
        model(**batch("left", DEVICE))


def test_torchs_module_may_not_keep_its_own_attention(calls):
    module = torch.nn.MultiheadAttention(32, 2, device=DEVICE)
    x = torch.randn(4, 1, 32, device=DEVICE)
    with intercept_sdpa():
        module(x, x, x, need_weights=False)
        with pytest.raises(NotImplementedError, match="unless need_weights=False"):
            module(x, x, x)
    assert [call.params.batch_invariant for call in calls] == [True]


@torch.no_grad()
def test_a_cache_that_has_dropped_keys_is_refused_and_one_that_keeps_them_is_served(calls):
    model, eager = twins("mistral", DEVICE, num_hidden_layers=1)
    ids = batch(device=DEVICE, length=WINDOW + 3)["input_ids"][:1]

    def last_step(cache):
        cache = model(ids[:, :-1], past_key_values=cache, use_cache=True).past_key_values
        return model(ids[:, -1:], past_key_values=cache).logits[:, 0]

    with pytest.raises(NotImplementedError, match=r"Pass past_key_values=DynamicCache\(\)"):
        last_step(None)
    logits = last_step(hf.DynamicCache())
    assert calls[-1].k.size(1) == ids.size(1)
    torch.testing.assert_close(logits, eager(ids).logits[:, -1], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_blooms_alibi_has_one_form_whatever_the_padding(calls):
    model, _ = twins("bloom", DEVICE, n_layer=1)
    for padding in ("none", "right", "left"):
        model(**batch(padding, DEVICE))
    assert [(x.params.has_bias, x.params.has_alibi) for x in calls] == [(True, False)] * 3
