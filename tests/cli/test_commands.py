import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from attn_dispatch import Platform, __version__, configs
from attn_dispatch.backends import registry
from attn_dispatch.bench.runner import run_workload
from attn_dispatch.bench.workload_files import find_workloads, shipped_workloads
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.cli import app, common
from attn_dispatch.core.timing import copy_bandwidth

OWN_SHAPE = "bench --seqlen 128 --heads 4 --kv-heads 2 --repeats 1"
EVERYDAY = find_workloads([str(configs.ROOT / "everyday_workloads.toml")], torch.device("cpu"))
WORKLOADS = shipped_workloads() | {workload.name: workload for workload in EVERYDAY}


def run(command, exit_code=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout) if "--json" in command else result.output


def test_version():
    assert run("--version") == f"{__version__}\n"


def test_report_gives_real_import_errors():
    backends = run("report --json")["backends"]
    assert backends["unfused"]["usable"]
    assert backends["unfused"]["versions"] == {"torch": torch.__version__}
    assert backends["flash4"]["import_error"] == registry.import_error("flash4")
    assert "pip install" in backends["flash4"]["install"]
    assert "Capabilities on" in run("report")


@pytest.mark.parametrize("triton", [None, "3.5.0", "3.6.0"])
def test_report_on_a_cpu_suggests_only_installations_that_would_help(triton, monkeypatch):
    libraries = (("torch", "2.11.0"), *[("triton", triton)] * bool(triton))
    monkeypatch.setattr(
        common, "platform_for", lambda _: Platform(device="cpu", libraries=libraries)
    )
    (problem,) = run("report --json")["backends"]["triton"]["problems"]
    assert "TRITON_INTERPRET=1" in problem
    assert ("pip install" in problem) == (triton != "3.6.0")


def test_report_on_a_cpu_suggests_no_library_for_gpus(monkeypatch):
    monkeypatch.setattr(common, "platform_for", lambda _: Platform.current("cpu"))
    monkeypatch.setattr(registry, "import_error", {"flash2": "lost"}.get)
    assert "To install" not in run("report")
    monkeypatch.setattr(registry, "import_error", {"triton": "lost"}.get)
    assert "To install" in run("report")


def test_report_for_another_gpu():
    found = run("report --gpu a100 --json")
    assert found["platform"]["sm"] == 80
    assert [name for name, state in found["backends"].items() if not state["usable"]] == ["hopper"]
    assert found["matrix"]["cudnn_torch"]["supports"]["sequences"] == ["dense"]
    assert "no_backward_on_sm8x" in run("report --gpu a100")
    assert "no_backward_on_sm8x" not in run("report --gpu h100")


def test_explain():
    found = run("explain --gpu h100 --format thd --gaps --window 1023 0 --kv-heads 8 --json")
    assert found["backend"] == found["available"][0] == "hopper"
    assert {reason["field"] for reason in found["rejected"]["cudnn_torch"]} == {
        "qkv_format",
        "sequences",
        "mask",
    }
    own_lengths = run("explain --gpu h100 --format thd --own-key-lengths --json")
    assert own_lengths["rejected"]["flash4"][0]["field"] == "diagonal"
    assert run("explain --gpu h100 --fp8-cache --inference --json")["backend"] == "triton"
    assert "has no backward pass on Ampere" in run("explain --gpu sm86")


def test_explain_batch_invariance_and_shared_prefixes():
    table = run("explain --gpu h100 --batch-invariant --deterministic --seqlen 8192 --head-dim 128")
    assert "hopper forward, flash4 backward" in table
    assert "runs backward" in table
    found = run("explain --gpu h100 --paged --shared-prefix --inference --json")
    assert found["params"]["has_shared_prefix"]


def test_explain_across_ranks():
    found = run("explain --gpu h100 --cp-size 8 --cp-comm-type a2a+p2p --cp-size-a2a 4 --json")
    assert found["context_parallel"] == "a2a+p2p over 8 ranks, 4 of which exchange heads"
    assert found["backend"] == "hopper"
    assert "a bias needs whole sequences" in run("explain --cp-size 2 --bias", exit_code=1)


def test_explain_exits_1_without_a_backend():
    found = run("explain --gpu h100 --backend flash --dtype fp64 --json", exit_code=1)
    assert found["backend"] is None
    assert set(found["rejected"]) == set(registry.BUILT_IN)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("report --gpu voodoo", "expected a100"),
        ("explain --kv-heads 5", "multiple of"),
        ("explain --cp-comm-type a2a", "needs --cp-size"),
        ("explain --cp-size 4 --cp-size-a2a 2", "needs --cp-comm-type a2a"),
        ("explain --shared-prefix", "needs --paged"),
        ("explain --dtype int4", "--dtype is 'int4'"),
        ("explain --mask casual", "expected one of no_mask"),
        ("bench gpt5", "expected one of gpt2"),
        ("bench --only nobody", "--only is 'nobody'"),
        ("bench gpt2 --heads 3", "add --seqlen"),
        ("bench --seqlen 1 --page-size 16", "need --inference"),
        ("bench --seqlen 1 --inference --fp8 q", "'kv' or 'qkv'"),
        ("bench gpt2 --plot chart.docx", "expected a .png"),
        ("bench gpt2 --plot chart.png --only triton", "must keep both"),
        ("bench --seqlen 0", "--seqlen"),
        (f"bench --seqlen 8 --window {2**63}", "--window"),
        ("bench --seqlen 8 --kv-heads 5", "--kv-heads is 5"),
    ],
)
def test_bad_usage_exits_2(command, words):
    assert words in run(command, exit_code=2)


def test_a_bad_variable_exits_2(monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_BACKEND", "quick")
    assert "ATTN_DISPATCH_BACKEND names 'quick'" in run("explain", exit_code=2)


def test_a_reason_that_the_terminal_cannot_show(tmp_path, monkeypatch):
    (tmp_path / "routes.toml").write_text(
        'routes = [{forward = "triton", reason = "für"}]', "utf-8"
    )
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", str(tmp_path / "routes.toml"))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "attn_dispatch", "explain", "--gpu", "h100"]
    assert subprocess.check_output(command).startswith(b"triton on h100 (sm90): f?r")


def test_bench_times_a_users_shape():
    (record,) = run(f"{OWN_SHAPE} --only dispatcher,unfused,peer:sdpa --json")["workloads"]
    assert (record["workload"]["seqlen"], record["workload"]["kv_heads"]) == (128, 2)
    ours, unfused, sdpa = record["results"]
    assert (ours["note"], unfused["status"], sdpa["vs_best_peer"]) == ("flash_torch", "ok", 1)
    assert ours["vs_best_peer"] == pytest.approx(sdpa["total_ms"] / ours["total_ms"])
    assert ours["wall_vs_sdpa"] == pytest.approx(sdpa["wall_ms"] / ours["wall_ms"])
    assert "wall ms" in run(f"{OWN_SHAPE} --only dispatcher")
    assert "softcap is not supported" in run(f"{OWN_SHAPE} --softcap 5 --only flash", exit_code=1)


def test_bench_gives_decoding_as_a_share_of_the_copy_bandwidth():
    flags = "--seqlen 2 --seqlen-kv 100 --page-size 16 --fp8 kv --inference --repeats 1"
    (result,) = run(f"bench {flags} --only dispatcher --json")["workloads"][0]["results"]
    cache_bytes_per_second = 100 * 16 * 128 / result["total_ms"] * 1e3
    device = torch.device(Platform.current().local_device)
    assert result["vs_copy"] == pytest.approx(cache_bytes_per_second / copy_bandwidth(device))


def test_bench_does_not_time_a_wrong_answer(monkeypatch):
    right = registry.load("unfused")
    wrong = right._replace(forward=lambda call: right.forward(call._replace(scale=1.0)))
    monkeypatch.setattr(registry, "load", lambda name: wrong)
    (result,) = run(f"{OWN_SHAPE} --only unfused --json", exit_code=1)["workloads"][0]["results"]
    assert (result["status"], result["total_ms"]) == ("wrong", None)
    assert "out is off by" in result["note"]


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_means_the_same_to_us_and_to_sdpa(name, monkeypatch):
    monkeypatch.setattr("attn_dispatch.bench.workloads._CPU_SEQLEN", 128)
    workload = WORKLOADS[name].scaled_down()
    ours, sdpa = run_workload(workload, ["dispatcher", "peer:sdpa"], torch.device("cpu"), 1, print)
    assert ours.status == "ok", ours.note
    is_beyond_sdpa = workload.softcap or workload.sinks or workload.page_size or workload.fp8
    assert sdpa.status == ("unsupported" if is_beyond_sdpa else "ok"), sdpa.note


def test_bench_sums_up_and_draws_a_file_of_workloads(tmp_path):
    sizes = "seqlen = 64\nheads = 2\nhead_dim = 64\n"
    (tmp_path / "a.toml").write_text(f"[a]\n{sizes}[b]\n{sizes}batch = 2\n[c]\n{sizes}sinks = true")
    flags = f"--only dispatcher,peer:sdpa --repeats 1 --plot {tmp_path}/a.svg --json"
    found = run(f"bench {tmp_path}/a.toml {flags}")
    first, second, _ = (record["results"][0]["vs_best_peer"] for record in found["workloads"])
    for summary in found["summaries"]:
        assert (summary["workloads"], summary["lowest"]) == (2, min(first, second))
        assert summary["geometric_mean"] == pytest.approx((first * second) ** 0.5)
    assert len(found["summaries"]) == 2
    by_wall = [record["results"][0]["wall_vs_sdpa"] for record in found["workloads"][:2]]
    assert [(x["against"], x["clock"], x["lowest"]) for x in found["wall_summaries"]] == [
        (against, "wall", min(by_wall)) for against in ("the best peer", "SDPA")
    ]
    assert f"{first:.2f}x" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("colour = 1", "[mine] unknown key colour"),
        ("kv_heads = 3", "[mine] kv_heads is 3"),
        ("lengths = [4, 2]", "expected 1 lengths"),
        ("packed = [4, 2]\nbias = true", "packed does not go with bias"),
        ("page_size = 16", "need train = false"),
        ("softcap = inf", "finite"),
        ("packed = [4, 2]\nbatch = 2", "batch is 2"),
        ("=", "line 5"),
        ("window = false", "[mine] window: False is not a number"),
        ("dropout = false", "dropout: False is not a number"),
        ("softcap = true", "softcap: True is not a number"),
        ("batch = 'two'", "batch: Input should be a valid integer"),
        ("lengths = [true]", "lengths.0: True is not a number"),
        ("window = -1", "window: Input should be greater than or equal to 0"),
        ("seqlen_kv = 4294967296", "seqlen_kv: Input should be less than"),
        ("packed = [4, 2]", "seqlen is 8, but packed has 6 tokens"),
        ("packed = []", "packed is an empty list"),
        ("cached = [9]", "cached does not fit"),
        ("name = 'yours'", "name is 'yours'"),
    ],
)
def test_a_malformed_workload_exits_2(tmp_path, fields, words):
    (tmp_path / "a.toml").write_text(f"[mine]\nseqlen = 8\nheads = 4\nhead_dim = 8\n{fields}")
    assert words in run(f"bench {tmp_path}/a.toml", exit_code=2)


def test_a_workload_may_spell_its_meaning_in_other_ways(tmp_path):
    fields = "heads = 4.0\nhead_dim = '8'\nseqlen = 1e2\npacked = [60, 40]\nsoftcap = 30\ntrain = 0"
    (tmp_path / "a.toml").write_text(f"[mine]\n{fields}")
    (found,) = find_workloads([str(tmp_path / "a.toml")], torch.device("cpu"))
    assert (found.heads, found.rows, found.softcap, found.train) == (4, (100, 100), 30, False)


@pytest.mark.parametrize(
    "command",
    [
        "bench --seqlen 100000000",
        "bench --seqlen 2000000000 --batch 2000000000 --heads 2000000000",
        "bench --seqlen 2000000000 --batch 2000000000 --padded",
        "tune {folder}/a.toml --profile {folder}/profile.json",
    ],
)
def test_a_lack_of_memory_takes_one_line(command, tmp_path):
    (tmp_path / "a.toml").write_text("[a]\nbatch = 1e6\nseqlen = 1e8\nheads = 16\nhead_dim = 64")
    lines = run(command.format(folder=tmp_path), exit_code=1).splitlines()
    assert sum("out of memory" in line for line in lines) == 1


def test_any_command_may_run_out_of_memory(monkeypatch):
    monkeypatch.setattr(Platform, "named", lambda _gpu: torch.empty(2**60, dtype=torch.uint8))
    assert run("report --gpu h100", exit_code=1) == "Error: out of memory\n"


@pytest.mark.parametrize("command", ["report", "explain", "verify", "bench gpt2", "tune gpt2"])
def test_a_config_under_an_unknown_home_takes_one_line(command, monkeypatch):
    monkeypatch.setenv("ATTN_DISPATCH_CONFIG", "~typo/x.toml")
    (line,) = run(command, exit_code=2).splitlines()
    assert line.startswith("Error: ATTN_DISPATCH_CONFIG=~typo/x.toml: ")


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        ("bench ~typo/x.toml", 2),
        ("bench gpt2 --plot ~typo/x.png", 2),
        ("tune gpt2 --profile ~typo/x.json", 2),
        (f"tune gpt2 --profile {'x' * 300}.json", 2),
    ],
    ids=["workload", "plot", "profile", "long_name"],
)
def test_an_unusable_path_takes_one_line(command, exit_code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (line,) = run(command, exit_code).splitlines()
    assert command.split()[-1] in line
    assert not list(tmp_path.iterdir())


def test_the_unseen_workloads_open():
    assert (
        len(find_workloads([str(configs.ROOT / "unseen_workloads.toml")], torch.device("cpu")))
        == 40
    )


def test_the_odd_workloads_share_no_length_with_the_others():
    odd = find_workloads([str(configs.ROOT / "odd_workloads.toml")], torch.device("cpu"))
    assert all(max(workload.packed or workload.rows) % 2 for workload in odd)


def test_flops_count_visible_pairs():
    workload = Workload(name="", batch=2, seqlen=4, heads=3, head_dim=5, window=1, train=False)
    assert workload.flops() == 2 * (1 + 2 + 2 + 2) * 3 * 4 * 5


def test_verify_checks_every_usable_backend_and_the_routing(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "attn_dispatch", "verify", "--quick", "--jobs", "1", "--json"]
    found = json.loads(subprocess.check_output(command))
    passed = {case["backend"] for case in found["cases"] if case["status"] == "pass"}
    assert passed == {"flash_torch", "unfused", None}
    assert "device=cpu" in found["not_checked"]["flash4"]
    assert subprocess.run([*command, "--only", "cudnn"], capture_output=True).returncode == 1
    assert subprocess.run([*command, "--only", "flesh"], capture_output=True).returncode == 2
