from functools import partial

import pytest
import torch
import transformers
from typer.testing import CliRunner

from attn_dispatch.bench import model_steps, models
from attn_dispatch.bench.model_cases import CASES, EVERYDAY
from attn_dispatch.bench.model_pairs import warmed_up
from attn_dispatch.integrations.transformers import attention_forward

CPU = torch.device("cpu")
_ENCODER = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
_DECODER = {**_ENCODER, "vocab_size": 50, "num_key_value_heads": 2, "head_dim": 16}
SIZES = {
    "gpt2": {"n_embd": 64, "n_head": 4, "vocab_size": 50},
    "bert": {**_ENCODER, "vocab_size": 50},
    "vit": {**_ENCODER, "image_size": 32, "patch_size": 8},
    "t5": {"d_model": 64, "d_ff": 32, "d_kv": 16, "num_heads": 4, "vocab_size": 50},
}


def tiny(name):
    case = CASES[name]
    changes = case.model.changes | SIZES.get(case.model.kind, _DECODER)
    lengths = (24, 9, 17) if len(set(case.lengths)) > 1 else (24,) * min(len(case.lengths), 2)
    return case._replace(model=case.model._replace(changes=changes), lengths=lengths)


def pair_of(name, mode, layers=2):
    case = tiny(name)
    return warmed_up(case, case.model.build(case.peer, CPU, layers), mode)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(models, "CASES", {name: tiny(name) for name in CASES})

    def invoke(words, exit_code=0):
        result = CliRunner().invoke(models.app, words.split(), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output if exit_code == 2 else result.stdout.splitlines()

    return invoke


@pytest.mark.parametrize("name", CASES)
def test_only_our_side_of_a_case_calls_us_and_in_every_layer(name, monkeypatch, calls):
    monkeypatch.setattr(model_steps, "_NEW_TOKENS", 2)
    theirs, ours = pair_of(name, "eager").steps.values()
    calls.clear()
    theirs()
    assert not calls
    ours()
    per_layer = 3 if name == "t5" else 2 if name.startswith("generate") else 1
    assert len(calls) == 2 * per_layer
    assert {call.seed is not None for call in calls} == {CASES[name].model.has_dropout}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["blocks", "whole"])
@pytest.mark.parametrize("name", EVERYDAY)
def test_taking_turns_compiles_nothing(name, mode, graphs, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    pair = pair_of(name, mode)
    assert graphs() >= 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert set(pair.milliseconds(CPU, 2)) == {"sdpa", "attn_dispatch"}


def test_lora_trains_only_its_own_weights():
    model = tiny("llama_lora").model.build("sdpa", CPU, 1)
    trained = [name.split(".", 4)[-1] for name, x in model.named_parameters() if x.requires_grad]
    assert trained == [f"{x}_proj.{part}.weight" for x in "qv" for part in ("down", "up")]


def test_it_prints_each_row_and_then_the_summary(run):
    *rows, summary = run("llama vit --modes eager --layers 1 --repeats 1")
    assert [row.split(":")[0] for row in rows] == ["llama, eager", "vit, eager"]
    assert all(" sdpa " in row for row in rows)
    assert summary.startswith("everyday: Speed over the built-in attention by wall time on 2")


def test_it_can_stop_after_the_warm_up(run):
    (row,) = run("train_packed --layers 1 --warm-up-only")
    assert row.startswith("train_packed, eager: warmed up")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_wrong_attention_is_not_timed_and_the_other_rows_are(name, run, monkeypatch):
    def never_causal(module, q, k, v, _mask, **options):
        return attention_forward(module, q, k, v, None, **options | {"is_causal": False})

    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping, "attn_dispatch", never_causal
    )
    wrong, right, last = run(f"{name} vit --modes eager --layers 2 --repeats 1", exit_code=1)
    assert "FAILED" in wrong
    assert "differ by" in wrong
    assert " ms on " in right
    assert last.endswith(f"{name}, eager")


@pytest.mark.parametrize(
    ("words", "named"),
    [("gpt5", "'gpt5'"), ("--modes fast", "'fast'"), ("long --modes whole", "eagerly")],
)
def test_bad_usage_exits_2(words, named, run):
    assert named in run(words, exit_code=2)
