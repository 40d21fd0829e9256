"""A program under `attn-dispatch run` sees what it sees under `python`, and ends as it does."""

import json
import signal

import pytest
from typer.testing import CliRunner

from attn_dispatch.cli import app
from tests.runner.conftest import PRELUDE, reports_of

LOOK_AROUND = """
    import atexit, pickle, sys, threading

    class Own:
        pass

    def later():
        print(type(pickle.loads(pickle.dumps(Own()))) is Own)

    threading.Thread(target=lambda: threading.main_thread().join() or later()).start()
    atexit.register(later)
    print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
    print(sorted(globals()), type(__loader__), sys.excepthook is sys.__excepthook__)
    print(sys.stdout.errors, "transformers" in sys.modules)
"""


def before_report(done):
    program, title, _ = done.stderr.partition("\nattn-dispatch run: ")
    assert title, done.stderr
    return done.returncode, done.stdout, program


@pytest.mark.parametrize("target", ["app/__main__.py", "app", "-m app"])
def test_it_starts_as_python_starts_it(folder, target):
    folder.write("app/__main__.py", LOOK_AROUND)
    folder.write("app/__init__.py", "import sys; print(sys.argv)")
    command = *target.split(), "--json", "--", "-m", "--help", "two words"
    plain = folder.python(*command)
    assert plain.stdout.endswith("True\nTrue\n")
    assert before_report(folder.run(*command)) == (0, plain.stdout, "")


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("import sys; sys.exit(7)", 7),
        ("def load():\n    open('missing')\nload()", 1),
        ("x = (", 1),
    ],
    ids=["exit", "error", "syntax"],
)
def test_it_ends_as_python_ends_it(folder, source, code):
    folder.write("script.py", source)
    plain = folder.python("script.py")
    assert before_report(folder.run("script.py")) == (code, "", plain.stderr)


def test_calls_are_timed_and_reported_after_ctrl_c(folder):
    source = """
        import os, signal, sys
        attend()
        os.chdir("/")
        sys.stderr = sys.stdout
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        signal.raise_signal(signal.SIGINT)
    """
    folder.write("script.py", source, PRELUDE)
    done = folder.run("--compare", "--json", "--output", "report.json", "script.py")
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")
    (row,) = json.loads((folder.path / "report.json").read_text())["calls"]
    assert row["count"] == 1
    assert row["sdpa_seconds"] > 0


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["missing.py"], {}, "there is no file missing.py"),
        (["--output", "no/folder", __file__], {}, "expected a file that can be written"),
        ([__file__], {"ATTN_DISPATCH_BACKEND": "nothing"}, "ATTN_DISPATCH_BACKEND"),
    ],
    ids=["script", "output", "variable"],
)
def test_bad_usage_runs_nothing(arguments, env, message):
    result = CliRunner().invoke(app, ["run", *arguments], env=env, obj=(programs := []))
    assert (result.exit_code, programs) == (2, [])
    assert message in result.output


def test_a_missing_module_gets_one_line(folder):
    done = folder.run("-m", "missing.part")
    assert (done.returncode, done.stderr) == (1, "Error: there is no module named missing.part\n")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_have_the_drop_ins_and_report_their_own_calls(folder, method):
    source = f"""
        from flash_attn import flash_attn_func

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 3

            def __getitem__(self, index):
                return attend()

        if __name__ == "__main__":
            attend()
            options = dict(num_workers=1, multiprocessing_context={method!r})
            assert len(list(torch.utils.data.DataLoader(Data(), **options))) == 3
            if {method!r} == "fork":  # A worker without calls says nothing.
                assert list(torch.utils.data.DataLoader([5], **options)) == [5]
    """
    worker, main = folder.reports(source)
    assert (worker["calls"][0]["count"], main["calls"][0]["count"]) == (3, 1)
    assert worker["child"] > 0
    assert main["child"] is None


def test_each_rank_of_torchrun_reports(folder):
    source = """
        import torch.distributed as dist
        from torch.distributed.tensor import DTensor, Shard

        dist.init_process_group("gloo")
        for _ in range(1 + dist.get_rank()):
            attend()
        mesh = dist.init_device_mesh("cpu", (2,))
        # This needs no collective. PyTorch may abort if Python exits right after one on Gloo.
        local = torch.ones(1, 2, 8, 16)
        q, kv = DTensor.from_local(local, mesh, [Shard(2)]), DTensor.from_local(local, mesh)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            F.scaled_dot_product_attention(q, kv, kv)
        dist.destroy_process_group()
    """
    folder.env["GLOO_SOCKET_IFNAME"] = "lo"
    folder.write("train.py", source, PRELUDE)
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    ours = "-m", "attn_dispatch", "run", "--json", "--output", "report.json", "train.py"
    assert not reports_of(folder.python(*launch, "--nproc-per-node=2", *ours))
    for rank in range(2):
        report = json.loads((folder.path / f"report.rank{rank}.json").read_text())
        assert (report["rank"], report["calls"][0]["count"]) == (rank, 1 + rank)
        assert "its tokens are sharded" in report["stayed_on_sdpa"][0]["reason"]
