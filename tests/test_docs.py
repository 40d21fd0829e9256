import re
import runpy
import subprocess
import sys

import pytest

import attn_dispatch
from attn_dispatch.selection import tables
from attn_dispatch.selection.settings import VARIABLES
from attn_dispatch.selection.traits import Traits
from tests.support import DATA, ROOT
from tests.support.ranks import on_ranks

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}


def run_examples(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        exec(block, namespace)
    assert namespace["out"].isfinite().all()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.download] * (name == "tutorial.md"))
        for name in sorted(PAGES)
        if "```python" in PAGES[name]
    ],
)
def test_the_examples_run(page):
    on_ranks(4, run_examples, page) if page == "parallel.md" else run_examples(page)


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reference = "".join(page.read_text() for page in (tmp_path / "reference").iterdir())
    found = set(re.findall(r'id="attn_dispatch\.(?:nn\.)?(\w+)"', reference))
    assert found >= set(attn_dispatch.__all__)


def test_the_matrix_page_is_current():
    assert PAGES["matrix.md"] == tables.markdown() + "\n", "run `make docs`"


def test_every_variable_and_trait_is_described():
    assert not [name for name in (*VARIABLES, *Traits._fields) if name not in PAGES["overrides.md"]]


def test_the_example_config_is_the_one_that_is_tested():
    assert (DATA / "config_v1.toml").read_text() in PAGES["overrides.md"]


def test_the_demo_finds_every_answer_right(capsys):
    assert runpy.run_path(str(ROOT / "examples/demo.py"))["main"]() == 0
    assert "unfused" in capsys.readouterr().out
