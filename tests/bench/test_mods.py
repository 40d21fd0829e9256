"""The workloads with mods, at sizes for a CPU."""

import json

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from typer.testing import CliRunner

from attn_dispatch import BlockMask
from attn_dispatch.bench import block_masks, checking, peers, runner
from attn_dispatch.bench.runner import DISPATCHER, PEERS, Result, run_workload
from attn_dispatch.bench.summary import summaries
from attn_dispatch.bench.workload_files import find_workloads, shipped_workloads
from attn_dispatch.cli import app

CPU = torch.device("cpu")
WORKLOADS = shipped_workloads("mod_workloads.toml")
SIZES = "seqlen = 256\nheads = 2\nhead_dim = 16\n"


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr("attn_dispatch.bench.workloads._CPU_SEQLEN", 256)


def small(name):
    (workload,) = find_workloads([name], CPU)
    return workload.model_copy(update={"head_dim": 16}).checked()


def run(workload, *contenders):
    return run_workload(workload, contenders, CPU, 1, lambda _stage: None)


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_no_name_hides_another():
    assert WORKLOADS.keys().isdisjoint(shipped_workloads())


@pytest.mark.parametrize("name", WORKLOADS)
def test_we_are_right_and_no_peer_ignores_the_mods(name):
    ours, *theirs = run(small(name), DISPATCHER, *PEERS)
    assert ours.status == "ok", ours.note
    assert {result.status for result in theirs} == {"unsupported"}


@pytest.mark.parametrize("name", [name for name, x in WORKLOADS.items() if x.mod_mask])
def test_flops_count_the_visible_pairs_of_the_block_mask(name):
    workload = small(name)
    visible = workload.arguments(CPU)["block_mask"].to_dense()
    pairs = int(visible.expand(workload.batch, workload.heads, -1, -1).sum())
    assert workload.flops() == pairs * 4 * workload.head_dim * 3.5


@pytest.mark.parametrize("name", [*WORKLOADS, "gptoss_sinks", "t5_bias"])
def test_each_workload_means_the_same_to_flex(name, monkeypatch):
    """Without Inductor, and once a check is gone, Flex has both passes on a CPU too."""
    compile_, workload = torch.compile, small(name)
    torch.compiler.reset()
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(
        torch, "compile", lambda f, **x: compile_(f, **x | {"backend": "aot_eager"})
    )
    monkeypatch.setitem(PEERS, "peer:flex", peers.compiled_flex)
    (result,) = run(workload.model_copy(update={"dtype": "float32"}), "peer:flex")
    assert result.status == "ok", result.note


@pytest.mark.parametrize("name", ["chosen_blocks", "shared_prompt", "relative_bias_trained"])
def test_the_oracle_may_take_a_head_in_parts(name, monkeypatch):
    monkeypatch.setattr(checking, "_MOST_PAIRS", 128 * 128)
    workload = small(name).model_copy(update={"dtype": "float32", "kv_heads": 2})
    if name == "shared_prompt":
        mask = workload.mask.model_copy(update={"lengths": (100, 56, 100)})
        workload = workload.model_copy(update={"mask": mask, "seqlen": 256})
    assert checking.Checker(workload, workload.arguments(CPU)).parts == 4
    (result,) = run(workload, DISPATCHER)
    assert result.status == "ok", result.note


def test_a_wrong_block_mask_is_not_timed(monkeypatch):
    right = BlockMask.from_blocks
    monkeypatch.setattr(BlockMask, "from_blocks", lambda indices, *x: right(indices * 0, *x))
    (result,) = run(small("chosen_blocks"), DISPATCHER)
    assert (result.status, result.total_ms) == ("wrong", None)


def test_a_trained_table_is_checked_and_timed(monkeypatch):
    workload, attention, counts = small("relative_bias_trained"), runner.attention, set()
    grad = torch.autograd.grad

    def counted(out, leaves, *rest, **options):
        counts.add(tuple(leaves[-1].shape))
        return grad(out, leaves, *rest, **options)

    def frozen(score_mod, **arguments):
        table = score_mod.keywords["table"].detach()
        return attention(**arguments, score_mod=lambda *x: score_mod(*x, table=table))

    monkeypatch.setattr(torch.autograd, "grad", counted)
    assert run(workload, DISPATCHER)[0].status == "ok"
    assert (workload.heads, 257) in counts
    monkeypatch.setattr(runner, "attention", frozen)
    assert run(workload, DISPATCHER)[0].note.startswith("dtable is off")


def test_the_summary_takes_the_better_flex_back_end_of_each_row():
    def row(*times):
        names = DISPATCHER, "peer:flex", "peer:flex_flash", "peer:fa4"
        return [Result(name, total_ms=ms) for name, ms in zip(names, times, strict=True)]

    rows = [("a", row(1, 8, 2, 1)), ("b", row(2, 16, None, 1)), ("c", row(1, None, None, 1))]
    found = summaries(rows)[-1]
    assert found[:5] == ("the better Flex back end", 2, pytest.approx(4), 2, "a")


def test_the_json_holds_the_mods(tmp_path):
    mask = "causal = false\nmask = { kind = 'prefix_lm', prefix = 9 }\nscore_mod = 'softcap'"
    (tmp_path / "a.toml").write_text(f"[a]\n{SIZES}{mask}")
    done = command("bench", tmp_path / "a.toml", "--only", DISPATCHER, "--repeats", 1, "--json")
    assert done.exit_code == 0, done.output
    (record,) = json.loads(done.stdout)["workloads"]
    assert record["workload"]["mask"] == {"kind": "prefix_lm", "prefix": 9}


def test_a_workload_with_mods_can_be_tuned(tmp_path, profile):
    (tmp_path / "a.toml").write_text(f"[a]\n{SIZES}score_mod = 'trained_relative_bias'")
    done = command("tune", tmp_path / "a.toml", "--json")
    assert done.exit_code == 0, done.output
    assert len(json.loads(done.stdout)["calls"]) == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("score_mod = 'rope'", "score_mod: Input should be 'alibi'"),
        ("score_mod = 'alibi'\nwindow = 0", "score_mod does not go with window"),
        ("score_mod = 'alibi'\nseqlen_kv = 9", "score_mod needs as many keys"),
        ("mask = {kind = 'spiral'}", "'spiral'"),
        ("mask = {kind = 'prefix_lm'}", "prefix: Field required"),
        ("mask = {kind = 'prefix_lm', prefix = 9}", "mask needs causal = false"),
        ("causal = false\nmask = {kind = 'documents', lengths = [9, 2]}", "try 11"),
        ("causal = false\nmask = {kind = 'documents', lengths = []}", "at least 1 item"),
        ("causal = false\nmask = {kind = 'chosen_blocks', blocks = 3}", "try 384"),
        ("causal = false\nmask = {kind = 'neighbourhood', shape = [8], window = [9]}", "window is"),
    ],
)
def test_malformed_mods_are_named(tmp_path, fields, words):
    (tmp_path / "a.toml").write_text(f"[a]\n{SIZES}{fields}")
    with pytest.raises(ValueError, match=words):
        find_workloads([str(tmp_path / "a.toml")], CPU)


def test_the_benchmark_of_building_a_mask_runs(capsys):
    block_masks.main([4, 2])
    assert capsys.readouterr().out.startswith("2048 tokens on ")
