"""The generated functions compile without a GPU, and their kernels fit one."""

import pytest

from tests.support.helpers import compile_offline

pytest.importorskip("triton")
pytestmark = pytest.mark.offline

SHARED_BYTES = 227 * 1024
SPILLS_PER_STEP = 4


def test_every_operation_assembles_in_triton_and_in_gluon():
    names, compares_a_negation = zip(*compile_offline("offline_mods", "operations"), strict=True)
    assert set(names) == {"_kernel", "_gluon_probe"}
    assert not any(compares_a_negation)


def test_kernels_with_mods_fit_and_keep_their_products_asynchronous():
    found = compile_offline("offline_mods", "needs")
    attention = {"forward", "backward", "wide", "dq", "dkdv", "decode", "rescale"}
    wanted = {f"{name}_kernel" for name in (*attention, "_evaluate", "_tile_states", "_pack_mod")}
    assert wanted <= {need["kernel"] for need in found}
    for need in found:
        assert need["shared"] <= SHARED_BYTES, need
        assert not need["warnings"], need
        assert not need["compares_a_negation"], need
        assert min(need["spills"], default=0) <= SPILLS_PER_STEP, need


def test_new_values_sizes_and_lambdas_compile_nothing():
    assert compile_offline("offline_mods", "recompiled") == []
