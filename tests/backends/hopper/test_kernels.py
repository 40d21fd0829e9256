"""What only a GPU shows of the Hopper kernels: programs that race each other over many tiles."""

from unittest.mock import patch

import pytest
import torch

from attn_dispatch import attention
from tests.support.helpers import assert_right, both_passes, on_gpus, packed, qkv

pytest.importorskip("triton")

from attn_dispatch.backends.hopper import schedule

LENGTHS = [700, 1, 0, 257, 128, 1300, 64, 450]


def many_tiles(dim, is_packed, device):
    sizes = {"h": 32, "hkv": 8, "d": dim, "dtype": torch.bfloat16, "device": device}
    if is_packed:
        return packed(LENGTHS, spare=5, **sizes) | {"attn_mask_type": "padding_causal"}
    return qkv(b=2, sq=1090, **sizes) | {"attn_mask_type": "causal"}


@on_gpus("hopper")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
def test_1000_forward_passes_give_the_same_bits(backend, device, dim, is_packed, ran):
    arguments = many_tiles(dim, is_packed, device) | {"backend": backend, "return_lse": True}
    first = attention(**arguments)
    differences = sum(
        (x != y).sum()
        for _ in range(999)
        for x, y in zip(attention(**arguments), first, strict=True)
    )
    assert differences == 0
    assert ran == [(backend, "forward")] * 1000


@on_gpus("hopper")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("split", [(4, 1), (2, 1), (1, 3)])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_each_program_takes_many_tiles(backend, device, dim, split, is_packed, ran):
    with patch.object(schedule, "backward_split", return_value=schedule.Split(*split)) as asked:
        assert_right(backend, many_tiles(dim, is_packed, device))
    assert asked.called
    assert set(ran) == set(both_passes(backend))


@on_gpus("hopper")
@pytest.mark.parametrize(
    "dims", [(40, 40), (64, 24), (72, 72), (48, 96), (112, 104), (136, 136), (176, 64), (64, 200)]
)
def test_heads_of_several_parts(backend, device, dims, ran):
    sizes = {"d": dims[0], "dv": dims[1], "dtype": torch.float16, "device": device}
    assert_right(backend, qkv(sq=330, skv=401, **sizes))
    assert set(ran) == set(both_passes(backend))
