import pytest
import torch

import attn_dispatch.integrations.transformer_engine as te
from attn_dispatch import Platform
from tests.integrations.transformer_engine.support import DEVICE, randn

OURS = "hopper,triton,sdpa_torch"


def ask(**fields):
    fields = {"max_seqlen_q": 8192, "max_seqlen_kv": 8192} | fields
    return te.get_attention_backend(te.AttentionParams(**fields), platform=Platform.named("h100"))


def test_the_result_unpacks_as_transformer_engines_and_follows_its_variables(monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", OURS)
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    use_flash, version, use_fused, fused_backend, use_unfused, available = ask()
    assert (use_flash, version.major, use_fused, fused_backend) == (True, 4, False, None)
    assert (use_unfused, available) == (False, [True, False, True])
    monkeypatch.setenv("NVTE_FLASH_ATTN_V4", "0")
    assert ask().flash_attention_backend.major == 2
    assert "flash2" in ask().decision.available
    monkeypatch.setenv("NVTE_FLASH_ATTN_V2", "0")
    assert "flash2" in ask().decision.rejected
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    assert ask() == (False, None, False, None, True, [False, False, True])
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    assert ask() == (False, None, False, None, False, [False, False, False])
    assert "NVTE_UNFUSED_ATTN=0" in ask().decision.explain()
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    assert ask() == (False, None, True, 1, False, [False, True, False])


@pytest.mark.parametrize(
    ("fields", "rejected", "field"),
    [
        ({"qkv_layout": "thd_t2hd", "attn_mask_type": "padding"}, "cudnn_torch", "sequences"),
        ({"qkv_layout": "paged_kv_bshd_bshd_bshd"}, "cudnn_torch", "paged"),
        ({"attn_mask_type": "arbitrary"}, "flash2", "arbitrary_mask"),
        ({"softcap": 30.0, "attn_mask_type": "causal"}, "cudnn_torch", "softcap"),
        ({"core_attention_bias_type": "alibi"}, "cudnn_torch", "alibi"),
        ({"attention_dropout": 0.1}, "flash4", "dropout"),
        (
            {
                "core_attention_bias_type": "post_scale_bias",
                "core_attention_bias_shape": (1, 1, 9, 9),
            },
            "flash2",
            "bias",
        ),
    ],
)
def test_each_field_reaches_the_decision(fields, rejected, field):
    assert rejected in ask().decision.available
    assert field in [reason.field for reason in ask(**fields).decision.rejected[rejected]]


def test_inference_needs_no_backward_pass_and_has_no_dropout():
    assert ask().decision.backward_backend is not None
    assert ask(is_training=False, attention_dropout=0.1).decision.backward_backend is None
    assert ask(requires_backward=False).decision.backward_backend is None
    cache = te.InferenceParams(1, 8192, 16, 64, torch.bfloat16)
    step = ask(inference_params=cache, attn_mask_type="padding_causal", max_seqlen_q=1)
    assert step.decision.backward_backend is None


def test_the_answer_is_the_backend_that_runs():
    core, q = te.DotProductAttention(16, 64), randn(128, 1, 16, 64, dtype=torch.bfloat16)
    core(q.requires_grad_(), q, q)
    fields = {"qkv_layout": "sbhd_sbhd_sbhd", "attn_mask_type": "causal", "device": DEVICE}
    answer = te.get_attention_backend(te.AttentionParams(**fields))
    assert answer.decision.backend == core.last_decision.backend


@pytest.mark.parametrize(
    "fields", [{"fp8": True}, {"has_score_mod_bprop": True}, {"qkv_layout": "bshd"}]
)
def test_what_cannot_be_asked_is_refused_by_name(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} is"):
        ask(**fields)
