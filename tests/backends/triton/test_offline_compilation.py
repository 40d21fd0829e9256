"""Our kernels compile for GPUs that are not here, and fit them."""

import pytest

from tests.support.helpers import compile_offline

pytest.importorskip("triton")
pytestmark = pytest.mark.offline

SHARED_MEMORY_KIB = {89: 99, 90: 227, 100: 227}
TENSOR_MEMORY_COLUMNS = 512


@pytest.mark.parametrize("sm", SHARED_MEMORY_KIB)
def test_every_tile_fits_the_gpu(sm):
    """sm80 gets the same code as sm89, and has more room."""
    found = compile_offline("offline_compile", sm, "needs")
    kinds = "forward", "decode", "dq", "dkdv", "dbias", "jvp"
    assert {f"{kind}_kernel" for kind in kinds} <= {need["kernel"] for need in found}
    for need in found:
        row, room = need["row"], SHARED_MEMORY_KIB[sm]
        if room == 99 and row.get("fp32") and 512 in row["head_dims"]:
            room = room if need["kernel"] == "forward_kernel" else 163  # a limit in the matrix
        assert need["shared"] <= room * 1024, need
        assert need["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, need


@pytest.mark.parametrize("sm", [80, 100])
def test_all_features_together_assemble(sm):
    assert {"dbias_kernel", "decode_kernel"} <= set(
        compile_offline("offline_compile", sm, "assembled")
    )


def test_new_lengths_compile_nothing():
    assert compile_offline("offline_compile", 90, "recompiled") == []


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_padding_and_pages_leave_the_batch_invariant_products_as_they_are(sm):
    for plain, padded, paged in compile_offline("offline_compile", sm, "invariant_layouts"):
        assert plain
        assert plain == padded == paged


@pytest.mark.parametrize("sm", [80, 100])
def test_the_kernels_around_attention_assemble_once_and_with_wide_stores(sm):
    found = compile_offline("offline_layer", sm)
    assert len(found["assembled"]) == 6
    assert set(found["narrow"]) <= {"_sums_kernel"}  # It stores only a norm's parameters.
    assert not found["recompiled"]
