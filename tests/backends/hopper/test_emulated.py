"""The Hopper kernels' logic on a CPU: their schedules, barriers, addresses and arithmetic."""

import pytest
import torch

from attn_dispatch import Platform
from attn_dispatch.testing import conformance
from tests.support.helpers import HAS_GPU, assert_right
from tests.support.spies import replace_passes

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="Triton compiles in this process")

CASES = conformance.claimed_cases("hopper", Platform.named("h100"), quick=True)


@pytest.fixture(autouse=True)
def _hopper_as_triton(monkeypatch):
    """The matrix gives `hopper` no CPU, so its passes run under the name of the portable ones."""
    from attn_dispatch.backends.hopper.backend import BACKEND

    passes = {name: getattr(BACKEND, name) for name in ("forward", "backward", "head_dims")}
    replace_passes(monkeypatch, "triton", **passes)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_what_is_claimed_is_right(case):
    case = case._replace(qkv_dtype="float16")  # The interpreter has no bf16.
    assert_right(
        "triton", *conformance.inputs_for("hopper", case, torch.device("cpu"), longest=140)
    )
