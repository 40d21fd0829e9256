"""`verify` does not call a backend wrong for running out of memory."""

import pytest
import torch

from attn_dispatch import Platform
from attn_dispatch.testing import verification
from tests.support.spies import replace_passes


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError(), "untested"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "untested"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "untested"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "WRONG"),
    ],
)
def test_only_a_lack_of_memory_leaves_a_case_untested(error, status, monkeypatch):
    def forward(_call):
        raise error

    replace_passes(monkeypatch, "unfused", forward=forward)
    check = verification.realistic_checks("unfused", Platform.current("cpu"), 0, quick=True)[0]
    assert verification._judge(check).status == status
