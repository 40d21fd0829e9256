"""Compiles the kernels around attention for one GPU, without that GPU, and prints their names."""

import json
import re
import sys
from types import SimpleNamespace

import torch

from attn_dispatch import InferenceParams, RotaryPositionEmbedding, TransformerLayer
from attn_dispatch.nn import fusion
from tests.support.offline_compile import compile_instead_of_launching

LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "fuse_qkv_params": True}
LAYERS = (
    (1.0, LLAMA),
    (
        0.5,
        {"activation": "clamped_swiglu", "qk_norm_type": "LayerNorm", "zero_centered_gamma": True},
    ),
    (
        0.5,
        LLAMA | {"activation": "geglu", "qk_norm_type": "RMSNorm", "rotary_pos_interleaved": True},
    ),
)


def run(rotary_percent, options, tokens):
    layer = TransformerLayer(
        1024, 512, 8, 2, params_dtype=torch.bfloat16, backend="unfused", **options
    )
    angles = RotaryPositionEmbedding(128, rotary_percent)(64)
    x = torch.zeros(tokens, 1, 1024, dtype=torch.bfloat16)
    layer(x, rotary_pos_emb=angles).sum().backward()
    cache = InferenceParams(1, 64, 2, 128, torch.bfloat16)
    cache.pre_step({"a": tokens})
    with torch.no_grad():
        layer(x, rotary_pos_emb=angles, inference_params=cache)


def main(sm):
    compiled = []
    compile_instead_of_launching(sm, compiled)
    fusion.registry = SimpleNamespace(has_triton=lambda _device: True)
    for layer in LAYERS:
        run(*layer, 16)
    first = {kernel.hash: kernel for kernel in compiled}
    run(*LAYERS[0], 7)
    narrow = r"st\.global\.b16"
    return {
        "assembled": sorted({x.name for x in first.values() if x.asm["cubin"]}),
        "narrow": [x.name for x in first.values() if re.search(narrow, x.asm["ptx"])],
        "recompiled": [x.name for x in compiled if x.hash not in first],
    }


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
