"""Compiles every tile row for one GPU, without that GPU, and prints what each kernel needs.

It runs as a process of its own, as Triton is either compiler or interpreter for a whole process.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from attn_dispatch import AttentionParams
from attn_dispatch.backends.triton import backend
from attn_dispatch.core.call import Call

# (head sizes, window, sequences): each row of the tile table, with the three layouts among them.
VARIANTS = [
    ((64, 64), None, "padded"),
    ((128, 128), None, "packed"),
    ((192, 128), (127, 0), "dense"),
    ((256, 256), None, "dense"),
]


class Driver:
    def __init__(self, sm):
        self.target = GPUTarget("cuda", sm, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0


def compile_instead_of_launching(sm, compiled):
    run = triton.JITFunction.run

    def compile_only(self, *args, **kwargs):
        compiled.append(run(self, *args, **{**kwargs, "warmup": True}))

    triton.runtime.driver.set_active(Driver(sm))
    triton.JITFunction.run = compile_only
    backend.architecture = lambda _device: sm


def both_passes(dims, window, sequences, rows=256, tiles=None):
    params = AttentionParams(
        qkv_format="thd" if sequences == "packed" else "bshd",
        num_heads=8,
        num_gqa_groups=2,
        max_seqlen_q=rows,
        window_size=window,
    )
    q, k, v = (
        torch.empty(1, rows, heads, dim, dtype=torch.bfloat16)
        for heads, dim in ((8, dims[0]), (2, dims[0]), (2, dims[1]))
    )
    numbers = torch.zeros(2, dtype=torch.int32)
    names = {"dense": (), "padded": ("used_q", "used_kv"), "packed": ("starts_q", "starts_kv")}
    call = Call(params, 0.1, q, k, v, **dict.fromkeys(names[sequences], numbers))
    saved = backend.forward(call, tiles)
    backend.backward(call, saved, saved.out, None, tiles)


def main(sm):
    compiled = []
    compile_instead_of_launching(sm, compiled)
    for variant in VARIANTS:
        both_passes(*variant)
    kernels = {kernel.hash: kernel for kernel in compiled}
    for variant in VARIANTS:
        for rows in (1, 7, 16, 1001):
            both_passes(*variant, rows)
    needs = [
        {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0,
        }
        for kernel in kernels.values()
    ]
    recompiled = {kernel.name for kernel in compiled if kernel.hash not in kernels}
    print(json.dumps({"kernels": needs, "recompiled_for_new_lengths": sorted(recompiled)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
