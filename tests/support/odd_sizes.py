"""Runs our kernels on odd sizes, for compute-sanitizer.

python -m tests.support.odd_sizes [BACKEND [KIND]]
"""

import sys

import torch

from attn_dispatch import Platform, attention, quantize_fp8
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import evaluate
from tests.support.helpers import grad_for, int32, packed, qkv


def generated(backend, case):
    for draw, longest in enumerate((3, 77, 203), 1):
        sizes = {"longest": longest, "draw": draw, "batch_size": 3}
        arguments, *grads = conformance.inputs_for(backend, case, torch.device("cuda"), **sizes)
        yield arguments | {"backend": backend}, *grads


def wrong_offsets(backend, has_bias):
    """Nothing checks them on a GPU, and the kernels must stay in bounds all the same."""
    arguments = packed([21, 19], h=3, d=24, dtype=torch.bfloat16, device="cuda")
    bias = torch.randn(2, 1, 21, 21, device="cuda")
    arguments |= {"attention_mask": bias > 1, "backend": backend} | (
        {"bias": bias} if has_bias else {}
    )
    for offsets in ([0, 39, 40], [0, 50, 10**6], [-900, 30, 20], [2**31 - 1, 0, 40]):
        wrong = {"cu_seqlens_q": int32(offsets, "cuda"), "dropout_p": 0.1}
        yield arguments | wrong, grad_for(arguments)


def many_tiles(backend):
    """Each persistent program gets several tiles, and so reuses its buffers and barriers."""
    for dim in (64, 128, 256):
        arguments = packed(
            [150, 7, 130] * 6, h=32, hkv=16, d=dim, dtype=torch.bfloat16, device="cuda"
        )
        arguments |= {"attn_mask_type": "padding_causal", "backend": backend}
        yield arguments, grad_for(arguments)


def whole_groups(backend):
    """A deterministic call keeps a group's heads in one tile, so the wide kernel uses no sums."""
    for dim, dim_v in ((256, 256), (192, 128), (136, 136)):
        arguments = qkv(3, 333, 301, 32, 16, dim, dim_v, torch.bfloat16, "cuda")
        yield arguments | {"deterministic": True, "backend": backend}, grad_for(arguments)


def shared_queries(backend):
    """So few keys have so many queries that several programs share out those of each tile."""
    for dim in (40, 128, 256):
        sizes = {"h": 2, "hkv": 1, "d": dim, "dtype": torch.bfloat16, "device": "cuda"}
        for arguments in (qkv(1, 4201, 77, **sizes), packed([4201, 0, 9], [77, 5, 131], **sizes)):
            yield arguments | {"backend": backend}, grad_for(arguments)


def fp8(backend):
    """On `hopper`, q and k stay in FP8 only together, and at a head size that 32 divides."""
    for names, dim in (("qkv", 64), ("qkv", 96), ("qkv", 256), ("qkv", 80), ("kv", 128)):
        sizes = {"h": 32, "hkv": 16, "d": dim, "dtype": torch.bfloat16, "device": "cuda"}
        for arguments in (qkv(3, 333, 301, **sizes), packed([150, 7, 130] * 6, **sizes)):
            for name in names:
                arguments[name], arguments[f"{name}_descale"] = quantize_fp8(arguments[name])
            yield arguments | {"backend": backend}, None


def vendor_helpers():
    """The kernels that clear a vendor's dead rows and sum its sinks' gradient."""
    for heads in (3, 17):
        arguments = packed([21, 0, 19], spare=3, h=heads, d=24, dtype=torch.bfloat16, device="cuda")
        arguments |= {"sinks": torch.randn(heads, device="cuda"), "backend": "flash_torch"}
        yield arguments, grad_for(arguments)


def kinds_of(backend):
    # With a bias, `hopper` leaves its backward pass to `triton`.
    yield wrong_offsets(backend, has_bias=backend == "triton")
    yield vendor_helpers() if backend == "triton" else many_tiles(backend)
    yield shared_queries(backend)
    yield fp8(backend)
    if backend == "hopper":
        yield whole_groups(backend)
    for case in conformance.claimed_cases(backend, Platform.current(), quick=True):
        yield generated(backend, case)


def main(backend="triton", picked=None):
    kinds = [*kinds_of(backend)]
    calls = [
        inputs for kind in kinds[picked : None if picked is None else picked + 1] for inputs in kind
    ]
    for inputs in calls:
        evaluate(attention, *inputs)
    torch.cuda.synchronize()
    print(f"{len(calls)} calls")


if __name__ == "__main__":
    main(*sys.argv[1:2], *map(int, sys.argv[2:]))
