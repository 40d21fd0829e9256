"""What is special to our own kernels: tile ranges, bounds, and compiling for other GPUs."""

import json
import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_dispatch.core.call import Sequences
from attn_dispatch.core.mask import Band
from attn_dispatch.testing.calls import call_of
from tests.helpers import HAS_GPU, assert_right, half, int32, packed, qkv

pytest.importorskip("triton")

from attn_dispatch.backends import dead_rows
from attn_dispatch.backends.triton import backend
from attn_dispatch.backends.triton.clear import clear_rows
from attn_dispatch.backends.triton.tiles import Tile, Tiles

DEVICE = "cuda" if HAS_GPU else "cpu"
SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
TENSOR_MEMORY_COLUMNS = 512

pytestmark = [pytest.mark.gpu] if HAS_GPU else []
sides = st.one_of(st.just(-1), st.integers(0, 70))
length_pairs = st.lists(st.tuples(st.integers(0, 90), st.integers(0, 90)), min_size=1, max_size=3)


@pytest.mark.parametrize("shape", [(16, 32), (32, 16)])
@settings(max_examples=15)
@given(length_pairs, sides, sides, st.booleans())
def test_any_band_over_many_small_tiles(shape, lengths, left, right, bottom_right):
    lengths_q, lengths_kv = map(list, zip(*lengths, strict=True))
    arguments = packed(lengths_q, lengths_kv, 3, DEVICE, h=1, d=16, dtype=half(DEVICE))
    arguments |= {"window_size": (left, right), "bottom_right_diagonal": bottom_right}
    with patch.object(backend, "tiles_of", return_value=Tiles(*[Tile(*shape, 4, 2)] * 3)):
        assert_right("triton", arguments)


@settings(max_examples=40)
@given(length_pairs, sides, sides, st.booleans(), st.sampled_from([None, 0, 5]))
def test_both_ways_to_clear_dead_rows_match_the_definition(lengths, left, right, corner, gap):
    own, other = zip(*lengths, strict=True)
    starts = None if gap is None else list(accumulate([gap, *(size + gap for size in own)]))
    shape = (len(own), 90) if starts is None else (1, starts[-1] + 2)
    expected = torch.ones(shape, dtype=torch.bool)
    for index, (size, other_size) in enumerate(lengths):
        for row in range(size):
            pasts = [j - row - (other_size - size) * corner for j in range(other_size)]
            meets = any((left < 0 or x >= -left) and (right < 0 or x <= right) for x in pasts)
            expected[(index, row) if starts is None else (0, starts[index] + row)] = not meets

    own = Sequences(starts and int32(starts, DEVICE), int32(own, DEVICE), 90)
    other, band = Sequences(None, int32(other, DEVICE), 90), Band(left, right, corner)
    out = torch.ones(*shape, 3, 200, device=DEVICE)
    lse = torch.ones(shape[0], 3, shape[1], device=DEVICE)
    clear_rows(own, other, band, [out], lse)
    assert torch.equal(out.cpu() == 0, expected[:, :, None, None].expand(out.shape))
    assert torch.equal(lse.cpu() == -torch.inf, expected[:, None].expand(lse.shape))
    assert torch.equal(dead_rows.dead_mask(own, other, band, out).cpu(), expected)


@pytest.mark.parametrize("offsets", [[0, 50, 10**6], [-900, 30, 20], [2**31 - 1, 0, 40]])
def test_wrong_offsets_read_nothing_outside_the_tensors(offsets):
    arguments = packed([20, 20], device=DEVICE, h=1, d=16, dtype=half(DEVICE))
    for name in "qkv":
        fenced = arguments[name].new_full((2040, 1, 16), torch.nan)
        arguments[name] = fenced[1000:1040].copy_(arguments[name])
    wrong = int32(offsets, DEVICE)
    call = call_of(**arguments)._replace(starts_q=wrong, starts_kv=wrong)
    with patch.object(backend, "empty_rows", lambda like, *_: torch.zeros_like(like)):
        assert backend.forward(call).out.isfinite().all()


def test_gqa_and_strided_inputs_are_not_copied():
    q, k, v = qkv(b=1, h=6, d=16, dtype=half(DEVICE), device=DEVICE)["q"].split([4, 1, 1], dim=2)
    call = call_of(q=q, k=k, v=v)
    with patch.object(backend, "view_of", wraps=backend.view_of) as views:
        backend.forward(call)
    pointers = [view.args[0].data_ptr() for view in views.call_args_list[:3]]
    assert pointers == [q.data_ptr(), k.data_ptr(), v.data_ptr()]


@pytest.mark.parametrize("sm", SHARED_MEMORY_KIB)
def test_compiles_offline_within_the_gpu_and_once_for_all_lengths(sm):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.offline_compile", str(sm)],
        cwd=Path(__file__).parents[1],
        env={**env, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    names = {kernel["name"] for kernel in found["kernels"]}
    assert names == {"forward_kernel", "dq_kernel", "dkdv_kernel", "_clear_kernel"}
    for kernel in found["kernels"]:
        assert kernel["shared"] <= SHARED_MEMORY_KIB[sm] * 1024, kernel
        assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, kernel
    assert found["recompiled_for_new_lengths"] == []
