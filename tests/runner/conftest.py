import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUN = "-m", "attn_dispatch", "run"
PRELUDE = """\
import torch
import torch.nn.functional as F

def attend(*shape, device="cpu", **options):
    q = torch.randn(shape or (1, 2, 8, 16), device=device)
    return F.scaled_dot_product_attention(q, q, q, **options)

"""


class Folder:
    """A working directory with scripts, in which Python runs as a user would start it."""

    def __init__(self, path):
        self.path = path
        self.env = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
        self.env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, sys.path)])

    def write(self, name, source, prelude=""):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source))

    def python(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.path, env=self.env, capture_output=True, text=True, timeout=300
        )

    def run(self, *arguments):
        return self.python(*RUN, *arguments)

    def reports(self, source, *flags):
        """The JSON reports of a script that succeeds. The main process's is the last."""
        self.write("script.py", source, PRELUDE)
        return reports_of(self.run("--json", *flags, "script.py"))

    def report(self, source, *flags):
        (report,) = self.reports(source, *flags)
        return report


def reports_of(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stderr.splitlines() if line.startswith('{"rank"')]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
