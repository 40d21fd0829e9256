"""Routing by a tuned profile, and its file."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from attn_dispatch import AttentionParams, Platform, get_attention_backend
from attn_dispatch.backends import registry
from attn_dispatch.selection.profile import Measurement, ProfileError, condition_for, read_profile
from attn_dispatch.selection.profile_store import store
from attn_dispatch.selection.traits import traits_of
from tests.support import DATA

CPU = Platform.current("cpu")
CALL = AttentionParams(qkv_dtype=torch.float32, batch_size=5, max_seqlen_q=300)
RELEASED = DATA / "profile_v1.json"

pytestmark = pytest.mark.filterwarnings("error")


def measured(params=CALL, forward=None, backward=None, left_out=()):
    forward = forward or {"unfused": 1, "flash_torch": 2}
    when = condition_for(traits_of(params))
    failed = set(registry.BUILT_IN) - forward.keys() - set(left_out)
    return Measurement(when=when, forward=forward, backward=backward or {}, failed=sorted(failed))


def routed(params=CALL, platform=CPU):
    decision = get_attention_backend(params, platform)
    return decision.backend, decision.backward_backend, decision.decided_by


DEFAULT = ("flash_torch", "flash_torch", "rule")
TUNED = ("unfused", "unfused", "measurement")


@pytest.fixture
def h100(monkeypatch):
    """As if it were this machine's GPU. No kernel runs."""
    monkeypatch.setattr(registry, "import_error", lambda _name: None)
    monkeypatch.setattr(registry, "load", lambda _name, real=registry.load: real("unfused"))
    return replace(Platform.named("h100"), local_device=torch.device("cpu"))


def test_each_pass_follows_its_own_measurement(profile):
    store(profile, CPU, measured(backward={"flash_torch": 30, "unfused": 40}), replace=True)
    assert routed() == ("unfused", "flash_torch", "measurement")
    explanation = get_attention_backend(CALL, CPU).explain()
    assert "backward flash_torch 30, unfused 40" in explanation
    assert "decided by: measurement" in explanation


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"max_seqlen_q": 290, "max_seqlen_kv": 290, "batch_size": 6}, TUNED),
        ({"qkv_format": "sbhd"}, TUNED),
        ({"max_seqlen_q": 600, "max_seqlen_kv": 600}, DEFAULT),
        ({"batch_size": 8}, DEFAULT),
        ({"attn_mask_type": "causal"}, DEFAULT),
        ({"cp_size": 2, "cp_comm_type": "a2a"}, DEFAULT),
    ],
)
def test_a_measurement_stands_for_calls_of_about_its_size(profile, changes, expected):
    store(profile, CPU, measured(), replace=True)
    assert routed(replace(CALL, **changes)) == expected


def test_overrides_and_the_users_routes_come_first(profile, monkeypatch):
    store(profile, CPU, measured(), replace=True)
    monkeypatch.setenv("ATTN_DISPATCH_DISABLE", "unfused")
    assert routed() == ("flash_torch", "flash_torch", "measurement")
    monkeypatch.delenv("ATTN_DISPATCH_DISABLE")
    config = profile.with_name("routes.toml")
    config.write_text('routes = [{forward = "flash"}]')
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(config))
    assert routed() == DEFAULT
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "unfused")
    assert routed() == ("unfused", "unfused", "override")


@pytest.mark.parametrize(
    "changes",
    [
        {"max_seqlen_kv": 4},
        {"core_attention_bias_type": "post_scale_bias"},
        {"max_seqlen_q": 1, "max_seqlen_kv": 900, "has_seqlens": True, "is_training": False},
    ],
)
def test_speed_does_not_outrank_a_route_that_is_about_accuracy(profile, h100, changes):
    params = AttentionParams(**changes)
    store(profile, h100, measured(params, {"cudnn_frontend": 1, "triton": 9}), replace=True)
    assert "cudnn_frontend" in get_attention_backend(params, h100).available
    assert routed(params, h100)[::2] == ("triton", "rule")


def test_with_dropout_both_passes_count(profile, h100):
    params = AttentionParams(attention_dropout=0.1)
    costs = {"triton": 1, "flash_torch": 2}, {"triton": 9, "flash_torch": 3}
    store(profile, h100, measured(params, *costs), replace=True)
    assert routed(params, h100) == ("flash_torch", "flash_torch", "measurement")


def test_a_named_gpu_is_routed_as_shipped(profile, h100):
    store(profile, h100, measured(AttentionParams(), {"flash_torch": 1}), replace=True)
    assert routed(AttentionParams(), h100)[0] == "flash_torch"
    assert routed(AttentionParams(), Platform.named("h100")) == ("triton", "triton", "rule")


def test_where_the_profile_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("ATTN_DISPATCH_PROFILE")
    assert routed() == DEFAULT
    store(tmp_path / "attn_dispatch" / "profile.json", CPU, measured(), replace=True)
    monkeypatch.setenv("ATTN_DISPATCH_PROFILE", "on")
    assert routed() == TUNED
    store(tmp_path / "Mine.json", CPU, measured(forward={"flash_torch": 1}), replace=True)
    (tmp_path / "config.toml").write_text('profile = "Mine.json"')
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(tmp_path / "config.toml"))
    assert routed() == ("flash_torch", "flash_torch", "measurement")
    monkeypatch.setenv("ATTN_DISPATCH_PROFILE", "Off")
    assert routed() == DEFAULT


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "no profile"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"unfused": 1.0', '"unfused": NaN'), "damaged"),
        (lambda text: text.replace('"mha"', '"many"'), "heads is 'many'"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "version 3"),
        (lambda text: text.replace(torch.__version__, "2.0.0"), "stale: torch was 2.0.0 and is"),
        (lambda text: text.replace('"name": "', '"name": "Other'), "the device was Other"),
    ],
)
def test_an_unusable_profile_gives_one_warning_and_the_default(profile, spoil, words):
    store(profile, CPU, measured(), replace=True)
    profile.write_text(spoil(profile.read_text()))
    with pytest.warns(UserWarning, match=words):
        assert routed() == DEFAULT
    assert routed(replace(CALL, batch_size=4)) == DEFAULT


def test_a_named_profile_that_is_missing_gives_a_warning(profile):
    with pytest.warns(UserWarning, match="No such file"):
        assert routed() == DEFAULT


def test_platforms_share_a_file(profile, h100):
    older = replace(CPU, libraries=(("torch", "2.0.0"),))
    store(profile, h100, measured(AttentionParams(), {"triton": 1}), replace=True)
    store(profile, CPU, measured(forward={"gone_since": 1, "unfused": 2}), replace=True)
    store(profile, older, measured(forward={"flash_torch": 1}), replace=True)
    assert routed() == TUNED
    assert routed(AttentionParams(), h100)[0] == "triton"


def test_a_measurement_is_replaced_only_when_asked(profile):
    first, second = measured(), measured(forward={"flash_torch": 1})
    assert store(profile, CPU, first, replace=False) == first
    assert store(profile, CPU, second, replace=False) == first
    assert store(profile, CPU, second, replace=True) == second
    assert read_profile(profile).platforms[0].measurements == (second,)


def test_a_measurement_without_the_default_does_not_count(profile):
    store(profile, CPU, measured(forward={"unfused": 1}, left_out=["flash_torch"]), replace=True)
    assert routed() == DEFAULT
    assert store(profile, CPU, measured(), replace=False) == measured()


def test_writers_lose_nothing_and_readers_see_whole_files(profile):
    def add(heads):
        store(profile, CPU, measured(AttentionParams(num_heads=heads)), replace=False)
        return read_profile(profile)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(1, 25)))
    assert len(read_profile(profile).platforms[0].measurements) == 24


def test_writing_keeps_what_it_cannot_read(profile):
    others = {"newer.json": '{"format_version": 3}', "a.json": '{"a": 1}', "a.toml": "[a]\nb = 1"}
    for name, text in others.items():
        profile.with_name(name).write_text(text)
        with pytest.raises(ProfileError, match=r"newer|no profile"):
            store(profile.with_name(name), CPU, measured(), replace=True)
        assert profile.with_name(name).read_text() == text
    profile.write_text("{half")
    with pytest.warns(UserWarning, match="anew"):
        store(profile, CPU, measured(), replace=True)
    assert routed() == TUNED
    assert Path(f"{profile}.damaged").read_text() == "{half"


def test_a_failed_write_leaves_the_file_whole(profile, monkeypatch):
    def full_disk(_descriptor):
        raise OSError("no space left")

    store(profile, CPU, measured(), replace=True)
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        store(profile, CPU, measured(forward={"flash_torch": 1}), replace=True)
    assert routed() == TUNED


def test_a_file_of_version_1_opens_whole(profile, h100):
    profile.write_bytes(RELEASED.read_bytes())
    (section,) = json.loads(RELEASED.read_text())["platforms"]
    platform = replace(h100, name=section["name"], libraries=tuple(section["libraries"].items()))
    gpt2 = AttentionParams(batch_size=16, num_heads=12, max_seqlen_q=1024, attn_mask_type="causal")
    (costs,) = section["measurements"]
    (upgraded,) = read_profile(profile).platforms[0].measurements
    assert upgraded.when.keys() == condition_for(traits_of(gpt2)).keys(), "raise FORMAT_VERSION"
    fastest = (min(costs[which], key=costs[which].get) for which in ("forward", "backward"))
    assert routed(gpt2, platform) == (*fastest, "measurement")


def test_a_file_of_version_1_says_nothing_of_shared_prefixes_and_is_rewritten_whole(profile):
    paged = replace(CALL, is_paged=True, is_training=False)
    shared = replace(paged, has_shared_prefix=True)
    store(profile, CPU, measured(paged), replace=True)
    old = json.loads(profile.read_text()) | {"format_version": 1}
    for trait in ("shared_prefix", "mixed_step"):
        del old["platforms"][0]["measurements"][0]["when"][trait]
    profile.write_text(json.dumps(old))
    mixed = replace(paged, has_seqlens_q=True)
    assert [routed(x)[2] for x in (paged, mixed, shared)] == ["measurement", "measurement", "rule"]
    (upgraded,) = read_profile(profile).platforms[0].measurements

    store(profile, CPU, measured(shared), replace=True)
    assert json.loads(profile.read_text())["format_version"] == 2
    assert read_profile(profile).platforms[0].measurements == (upgraded, measured(shared))


def test_a_decision_stored_before_it_had_a_source_opens():
    decision = replace(get_attention_backend(CALL, CPU))
    del decision.__dict__["decided_by"]
    assert "decided by: rule" in pickle.loads(pickle.dumps(decision)).explain()
