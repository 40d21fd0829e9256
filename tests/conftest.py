import faulthandler
import os
import re
import sys
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from attn_dispatch import Platform
from attn_dispatch.core.plan_cache import forget_plans
from attn_dispatch.selection import slow_start
from attn_dispatch.selection.settings import VARIABLES
from tests.support import interpreter
from tests.support.spies import on_forward, passes_run

TIERS = tomllib.loads(Path(__file__).with_name("tiers.toml").read_text())
GPU_TEST_SECONDS = 600

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        interpreter.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for mark, patterns in TIERS.items():
        for item in items:
            if any(re.search(pattern, item.nodeid) for pattern in patterns):
                item.add_marker(mark)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_runtest_logfinish():
    """A faulting kernel spoils its process's CUDA context, so let xdist start a new worker."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
        if torch.cuda.memory_reserved() > 1 << 30:  # The other workers need this memory too.
            torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _deadline_on_a_gpu(request):
    """A wrong barrier hangs a kernel for good, and only the end of its process stops it."""
    if request.node.get_closest_marker("gpu"):
        faulthandler.dump_traceback_later(GPU_TEST_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def _clean_start(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ATTN_DISPATCH_PROFILE", "off")
    monkeypatch.setattr(slow_start, "_is_warm", True)  # so that small calls reach flash4's routes
    torch.manual_seed(0)
    forget_plans()


@pytest.fixture
def _no_fused_backend(monkeypatch):
    """The CPU passes for a device that only `unfused` serves."""
    mps = replace(Platform.current("cpu"), device="mps")
    monkeypatch.setattr("attn_dispatch.selection.platform._detect", lambda *_: mps)


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """The path of the profile in force, which is yet to be written."""
    monkeypatch.setenv("ATTN_DISPATCH_PROFILE", str(tmp_path / "profile.json"))
    return tmp_path / "profile.json"


@pytest.fixture
def graphs():
    """A function that tells how many graphs Dynamo has made during the test."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    yield lambda: counters["stats"]["unique_graphs"]
    torch.compiler.reset()


@pytest.fixture
def ran(monkeypatch):
    """The (backend, pass) of each run of a prepared pass during the test, in order."""
    with passes_run() as runs:
        yield runs
        monkeypatch.undo()  # first, as it may have patched the registry on top of the spy


@pytest.fixture
def calls():
    """The `Call` of each forward pass of a plan during the test, compiled or not."""
    made = []
    with on_forward(lambda _plan, call: made.append(call)):
        yield made
