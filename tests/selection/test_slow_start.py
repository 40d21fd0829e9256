"""What a first call waits for, and what it logs."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from attn_dispatch import (
    AttentionParams,
    Platform,
    attention,
    get_attention_backend,
    last_decision,
    warm_up,
)
from attn_dispatch.backends import registry
from attn_dispatch.selection import slow_start
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import current_settings
from tests.support.helpers import assert_right, on_gpus, qkv

H100 = replace(Platform.named("h100"), local_device=torch.device("cpu"))
LARGE = AttentionParams(batch_size=1, max_seqlen_q=4096, head_dim_qk=128, is_training=False)
HUGE = replace(LARGE, batch_size=4)
TRAINED = replace(LARGE, num_heads=2, num_gqa_groups=2, is_training=True)


@pytest.fixture(autouse=True)
def _new_process(monkeypatch, _clean_start):
    monkeypatch.setattr(slow_start, "_is_warm", False)


@pytest.fixture
def imported(monkeypatch):
    """The backends that the selector has imported. No kernel runs."""
    names = set()
    monkeypatch.setattr(registry, "import_error", names.add)
    monkeypatch.setattr(registry, "load", lambda _name, real=registry.load: real("unfused"))
    monkeypatch.setenv("ATTN_DISPATCH_DETERMINISTIC", "0")
    current_settings()  # two changes, so that no decision is left from another test
    monkeypatch.delenv("ATTN_DISPATCH_DETERMINISTIC")
    return names


def chosen(params=LARGE, backend=None):
    decision = decide(params, H100, current_settings(), backend, "call")
    return decision.backend, decision.decided_by


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_kind_of_call_keeps_its_first_backend(imported, deterministic):
    large = replace(TRAINED, deterministic=True) if deterministic else LARGE
    first = "hopper", "first call"
    assert [chosen(large) for _ in range(3)] == [first] * 3
    assert "flash4" not in imported
    assert chosen(HUGE) == ("flash4", "rule")
    assert "flash4" in imported
    assert chosen(large) == first


def test_training_waits_for_flash4_at_a_smaller_size(imported):
    assert chosen() == ("hopper", "first call")
    assert chosen(replace(LARGE, is_training=True)) == ("flash4", "rule")


def test_an_inquiry_gets_the_answer_of_a_call_and_the_remedy(imported):
    decision = get_attention_backend(LARGE, H100)
    assert (decision.backend, decision.decided_by) == chosen()
    assert "flash4 is faster" in decision.why
    assert "warm_up()" in decision.why


def test_warming_up_starts_flash4_for_every_call_that_it_is_best_at(imported, monkeypatch):
    assert chosen()[0] == "hopper"
    monkeypatch.setattr(Platform, "current", lambda: H100)
    assert warm_up() == ("flash4",) == tuple(imported & {"flash4"})
    assert chosen() == ("flash4", "rule")


@pytest.mark.parametrize("obstacle", ["device", "variable", "import"])
def test_warming_up_leaves_out_what_cannot_run(imported, obstacle, monkeypatch):
    platform = Platform.current("cpu") if obstacle == "device" else H100
    monkeypatch.setattr(Platform, "current", lambda: platform)
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "flash4" if obstacle == "variable" else "")
    if obstacle == "import":
        monkeypatch.setattr(registry, "import_error", {"flash4": "OSError: broken"}.get)
    assert (warm_up(), imported) == ((), set())


def test_calls_that_wait_for_flash4(imported, monkeypatch, tmp_path):
    assert chosen(LARGE, backend="flash") == ("flash4", "override")
    assert chosen(
        replace(
            LARGE, max_seqlen_q=16384, max_seqlen_kv=16384, num_heads=1, num_gqa_groups=1, cp_size=2
        )
    ) == ("flash4", "rule")
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "triton,flash2")
    assert chosen(replace(LARGE, softcap=5.0, num_gqa_groups=1)) == ("flash4", "rule")
    (tmp_path / "routes.toml").write_text('routes = [{forward = "flash4"}]')
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(tmp_path / "routes.toml"))
    assert chosen(replace(LARGE, num_gqa_groups=2)) == ("flash4", "rule")


def test_a_late_import_that_fails_is_a_rejection(imported, monkeypatch):
    monkeypatch.setattr(registry, "import_error", {"flash4": "OSError: broken"}.get)
    assert chosen(HUGE) == ("hopper", "rule")


@on_gpus("flash4")
def test_both_the_stand_in_and_flash4_are_right(backend, device, ran):
    if Platform.current().sm != 90:
        pytest.skip("the routes that this expects are Hopper's")
    arguments = qkv(sq=4096, h=8, d=128, dtype=torch.bfloat16, device=device)
    for is_first in (True, False):
        ran.clear()
        assert_right(None, arguments, None)
        assert (last_decision().decided_by == "first call") == is_first
        assert (ran == [(backend, "forward")]) != is_first
        assert warm_up() == (backend,)


@on_gpus("triton", "cudnn_frontend", "flash4")
def test_a_compilation_is_logged_once(backend, device, caplog, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_LOG", "info")
    arguments = qkv(b=1, sq=77, h=7, hkv=1, d=112, dtype=torch.float16, device=device)
    for is_first in (True, False):
        caplog.clear()
        attention(**arguments, backend=backend)
        assert (f"first use: {backend}'s" in caplog.text) == is_first


@on_gpus("flash4")
def test_flash4_starts_without_dynamo_and_keeps_its_kernels_on_disk(backend, device, tmp_path):
    script = (
        "import gc, os, sys, torch, attn_dispatch\n"
        "q = torch.randn(1, 64, 1, 64, dtype=torch.float16, device='cuda')\n"
        "attn_dispatch.attention(q, q, q, backend='flash4')\n"
        "assert 'FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED' not in os.environ\n"
        "assert 'torch._dynamo' not in sys.modules and gc.isenabled()\n"
        "assert torch.compiler.disable.__module__ == 'torch.compiler'"
    )
    env = {name: x for name, x in os.environ.items() if "CUTE_DSL_CACHE" not in name}
    env["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert list((tmp_path / "attn_dispatch" / "flash4").rglob("*.o"))
