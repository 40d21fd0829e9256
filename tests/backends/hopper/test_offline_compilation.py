"""The Hopper kernels compile without a GPU, fit one, and keep their products asynchronous."""

import pytest

from tests.support.helpers import compile_offline

pytest.importorskip("triton")
pytestmark = pytest.mark.offline

SHARED_BYTES, RESERVED_BYTES, REGISTERS = 228 * 1024, 1024, 65536
SPILLS_PER_STEP = 4
"""A plain step may store or fetch a few spilled scalars. The smallest tile has 16 registers."""


def test_every_shape_fits_a_core_and_a_plain_one_spills_no_tile():
    found = compile_offline("offline_hopper", "needs")
    assert {need["kernel"] for need in found} == {
        "forward_kernel",
        "backward_kernel",
        "wide_kernel",
        "jvp_kernel",
        "step_kernel",
        "latent_kernel",
    }
    for need in found:
        assert need["programs"] * (need["shared"] + RESERVED_BYTES) <= SHARED_BYTES, need
        assert need["programs"] * need["threads"] * need["registers"] <= REGISTERS, need
        # ptxas warns when it serializes the products or ignores the warps' shares of registers.
        assert not need["warnings"], need
        assert not need["compares_a_negation"], need
        _, extras, _ = need["call"]
        assert len(need["spills"]) >= 2, need  # Each has loops for edges, or for two warpgroups.
        assert extras or max(need["spills"]) <= SPILLS_PER_STEP, need


def test_the_batch_invariant_kernels_sum_a_row_in_the_same_order():
    """It is the one part of their arithmetic that the compiler chooses."""
    names, layouts = zip(*compile_offline("offline_hopper", "row_sums"), strict=True)
    assert set(names) == {"forward_kernel", "invariant_kernel"}
    assert len(set(layouts)) == 1


def test_new_lengths_compile_nothing():
    assert compile_offline("offline_hopper", "recompiled") == []


def test_a_rehearsal_compiles_just_the_kernels_that_the_passes_launch():
    loaded, launched = compile_offline("offline_hopper", "rehearsed")
    assert len(loaded) == 4
    assert loaded == launched
