"""The wheel, built from the source archive and used away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import ROOT

PACKAGED = (".py", ".toml")


def test_the_wheel_is_complete_and_works_on_its_own(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == [
        "attn_dispatch"
    ]
    expected = {
        Path(folder, name).relative_to(ROOT)
        for folder, _, names in os.walk(ROOT / "attn_dispatch", followlinks=True)
        for name in names
        if name.endswith(PACKAGED)
    }
    assert {
        path.relative_to(site) for path in site.rglob("*") if path.suffix in PACKAGED
    } == expected

    code = (
        "import attn_dispatch, torch; from attn_dispatch.cli import main; "
        "q = torch.ones(1, 2, 1, 8); print(attn_dispatch.attention(q, q, q).sum()); "
        "print(attn_dispatch.__file__); main()"
    )
    command = [sys.executable, "-c", code, "explain", "--gpu", "h100"]
    total, location, choice, *_ = subprocess.check_output(command, cwd=site, text=True).splitlines()
    assert (total, Path(location).parent.parent) == ("tensor(16.)", site)
    assert choice.startswith("hopper on h100 (sm90): of those that can")
