import json
import os

import pytest
from typer.testing import CliRunner

from attn_dispatch.bench import first_calls


def test_a_stall_and_a_change_of_backend_are_reported():
    calls = first_calls.Calls([2.7, 0.004, 14.9, 0.003], ["triton"] * 2 + ["flash4"] * 2)
    assert str(calls) == (
        "first call 2.70 s; longest of 3 later ones 14.900 s (call 3); last 3.00 ms; "
        "triton from call 1; flash4 from call 3"
    )


def test_each_contender_gets_empty_caches_and_then_its_own_warm_ones(monkeypatch):
    found = []

    def process(_command, env, text):
        assert "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR" not in env
        caches = env["TRITON_CACHE_DIR"], env["XDG_CACHE_HOME"]
        found.append([len(os.listdir(folder)) for folder in caches])
        for folder in caches:
            os.makedirs(f"{folder}/kernel", exist_ok=True)
        return f"a library's greeting\n{json.dumps([[1, 2], []])}\n"

    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "the user's")
    monkeypatch.setattr(first_calls.subprocess, "check_output", process)
    result = CliRunner().invoke(first_calls.app, [], catch_exceptions=False)
    assert found == [[0, 0], [1, 1]] * 2
    assert result.output.splitlines()[-1].startswith("SDPA, warm caches: first call 1.00 s")


@pytest.mark.slow
@pytest.mark.parametrize(("contender", "routed"), [("attention()", 5), ("SDPA", 0)])
def test_a_fresh_process_times_each_call(contender, routed, tmp_path):
    calls = first_calls.in_a_fresh_process(contender, 0, str(tmp_path))
    assert (len(calls.seconds), len(calls.backends)) == (5, routed)
