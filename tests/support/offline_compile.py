"""Compiles every row of the tile table for one GPU, without that GPU, and prints what each needs.

It runs as a process of its own, as Triton is either compiler or interpreter for a whole process.
"""

import json
import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, product
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler

from attn_dispatch import AttentionParams, BlockMask
from attn_dispatch.backends.triton import jvp, passes, tiles
from attn_dispatch.block_mask import mods_of
from attn_dispatch.core.call import Call
from attn_dispatch.core.fp8 import E4M3
from attn_dispatch.core.mods.recorded import compiled as compiled_mods

HEADS, HEADS_KV = 8, 2
DECODE_FORMS = (
    (torch.bfloat16, ["alibi", "softcap"]),
    (torch.bfloat16, ["paged"]),
    (torch.bfloat16, ["paged", "fp8"]),
    (torch.bfloat16, ["bias", "fp32_bias", "mask"]),
    (torch.float32, ["bias"]),
)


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
        return compiled[-1] if kwargs["warmup"] else None

    triton.runtime.driver.set_active(Driver(sm))
    triton.JITFunction.run = compile_only
    tiles.architecture = lambda _device: sm


@contextmanager
def without_machine_code():
    """Shared memory is laid out before LLVM and ptxas run, and they take most of the time."""

    def no_ptx(_self, _source, metadata, *_):
        metadata["name"] = "unassembled"
        return ""

    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict("os.environ", TRITON_CACHE_DIR=cache),
        patch.object(compiler.llvm, "optimize_module"),
        patch.object(compiler.CUDABackend, "make_ptx", no_ptx),
        patch.object(compiler.CUDABackend, "make_cubin", lambda *_: b""),
    ):
        yield


def compares_a_negation(kernel):
    """Tell whether a `neg` feeds a `min` or a `max`, where ptxas may drop it."""
    ptx = kernel.asm["ptx"]
    negations = re.findall(r"\bneg\.s32\s+(%r\d+),", ptx)
    compared = re.findall(r"\b(?:min|max)(?:\.relu)?\.[su]32\s+%r\d+, (\S+), (\S+);", ptx)
    return not set(negations).isdisjoint(chain(*compared))


def make_call(
    dims, dtype=torch.bfloat16, extras=(), sequences="dense", rows=256, tokens=None, groups=HEADS_KV
):
    """A call with each of `extras`, where a mask wins over padding. `tokens` are its queries."""
    params = AttentionParams(
        qkv_format="thd" if sequences == "packed" else "bshd",
        num_heads=HEADS,
        num_gqa_groups=groups,
        max_seqlen_q=tokens or rows,
        max_seqlen_kv=rows,
        softcap=30.0 if "softcap" in extras else None,
        attention_dropout=0.1 * ("dropout" in extras),
        core_attention_bias_requires_grad=True,
        batch_invariant="invariant" in extras,
    )
    sizes = (HEADS, dims[0]), (groups, dims[0]), (groups, dims[1])
    q, k, v = (torch.empty(1, rows, *size, dtype=dtype) for size in sizes)
    names = {"dense": (), "padded": ("used_q", "used_kv"), "packed": ("starts_q", "starts_kv")}
    fields = dict.fromkeys(names[sequences], torch.zeros(2, dtype=torch.int32))
    if "dropout" in extras:
        fields["seed"] = torch.zeros(4, dtype=torch.int64)
    if "alibi" in extras:
        fields["alibi_slopes"] = torch.empty(1, HEADS)
    if "bias" in extras:
        bias_dtype = torch.float32 if "fp32_bias" in extras else dtype
        fields["bias"] = torch.empty(1, HEADS, rows, rows, dtype=bias_dtype)
    if "mask" in extras:
        fields["hidden"] = torch.empty(1, 1, rows, rows, dtype=torch.bool)
    elif "padding" in extras:
        fields["padding_q"] = fields["padding_kv"] = torch.empty(1, rows, dtype=torch.bool)
    q = q[:, :tokens]
    if "fp8" in extras:
        k, v = k.to(E4M3), v.to(E4M3)
        fields["k_descale"] = fields["v_descale"] = torch.ones(HEADS_KV)
    if "fp8_queries" in extras:
        q, fields["q_descale"] = q.to(E4M3), torch.ones(1)
    if "paged" in extras:
        k, v = k.view(-1, 16, *sizes[1]), v.view(-1, 16, *sizes[2])
        fields["page_table"] = torch.zeros(1, rows // 16, dtype=torch.int32)
    if "latent" in extras:
        v = k[..., : dims[1]]
    return Call(params, 0.1, q, k, v, **fields)


def with_mods(call, score_mod=None, mask_mod=None, has_blocks=True):
    """Tensors that require a gradient get one."""
    lengths, block_mask = (call.queries.max_length, call.keys.max_length), None
    if mask_mod and has_blocks:
        block_mask = BlockMask.from_mask_mod(mask_mod, *lengths, batch_size=1, num_heads=HEADS)
    recorded = mods_of(call.q, score_mod, None if block_mask else mask_mod, block_mask)
    trained = [x.requires_grad for x in recorded.captured]
    params = replace(
        call.params,
        has_score_mod=bool(score_mod),
        has_mask_mod=bool(mask_mod),
        score_mod_requires_grad=any(trained),
    )
    mods = compiled_mods(recorded, torch.float32, trained)
    return call._replace(params=params, mods=mods, captured=tuple(recorded.captured))


def both_passes(call, chosen=None):
    saved = passes.forward(call, chosen)
    passes.backward(call, saved, saved.out, None, chosen)


def largest_calls(sm):
    """For each row that the GPU can reach, the calls that ask the most of it."""
    for row in tiles.table():
        if sm != 89 and "sm" not in row and row["forward"][0] < 64:
            continue  # too few rows for the newer tensor cores, so the code is sm89's
        dtype = torch.float32 if row.get("fp32") else torch.bfloat16
        extras = set(row.get("extras", tiles.EXTRAS))
        if len(extras) > 1:
            extras -= {"paged"}  # pages only shorten the pipeline
        groups = HEADS_KV if extras or row.get("grouped") else HEADS
        call = make_call(row["head_dims"], dtype, extras, groups=groups)
        if sm in row.get("sm", [sm]) and tiles.tiles_of(call) == tiles.tiles_in(row):
            yield row, call
            if "mask" in extras:  # too large to be packed into bits
                yield row, call._replace(hidden=call.hidden.repeat(1, 256, 1, 1))
            # Without a mask no tile's number is loaded, so more tiles of a bias are in flight.
            if "bias" in extras and row["forward"][3] > 2:
                yield row, make_call(row["head_dims"], dtype, extras - {"mask", "padding"})


def largest_forward_calls(sm):
    """Decode steps that fill each of their tiles, and FP8 keys where the tiles are largest."""
    for dim, tokens in product((128, 256, 512), (1, 8, 16, 32)):
        for dtype, extras in DECODE_FORMS:
            yield make_call((dim, dim), dtype, extras, tokens=tokens)
    for dim, extras in product((128, 256, 512), (["fp8"], ["fp8", "paged"], ["fp8", "bias"])):
        yield make_call((dim, dim), extras=extras)


def serving_calls():
    """Latent caches, and the largest heads of each batch-invariant tile."""
    for extras in (["latent"], ["latent", "paged"], ["latent", "paged", "fp8"], ["paged", "bias"]):
        yield make_call((576, 512), extras=extras, tokens=4)
    for dim, extras in product((32, 128, 256, 512), (["paged"], ["bias", "fp32_bias"])):
        for dtype in (torch.bfloat16, torch.float32):
            yield make_call((dim, dim), dtype, ["invariant", *extras], rows=4096, tokens=1)
    yield make_call((576, 512), extras=["invariant", "paged"], rows=4096, tokens=1)


def with_tangents(call):
    jvp.jvp(call, jvp.Tangents(call.q, call.k, call.v, call.bias, None))


def runs(sm):
    for dim in (64, 128, 256):
        forms = [(torch.bfloat16, ["bias", "fp32_bias"]), (torch.float32, ["bias"])]
        for dtype, extras in forms + [(torch.bfloat16, ["dropout"])] * (sm == 90):
            call = make_call((dim, dim), dtype, extras)
            yield {"form": f"jvp {dim} {dtype} {extras}"}, partial(with_tangents, call)
    for row, call in largest_calls(sm):
        yield row, partial(both_passes, call)
    seen = set()
    for call in largest_forward_calls(sm):
        tile = tiles.decode_tile_of(call) if call.q.size(1) < call.key_rows[1] else None
        form = tile, call.q.size(3), call.q.dtype, call.k.dtype, call.k.size(1), call.bias is None
        if form not in seen:
            seen.add(form)
            yield {"form": str(form)}, partial(passes.forward, call)
    for call in serving_calls():
        form = call.q.size(3), call.k.dtype, call.params.batch_invariant, call.bias is None
        is_fp32 = call.q.dtype == torch.float32
        row = {"form": str(form), "fp32": is_fp32, "head_dims": [call.q.size(3)]}
        yield row, partial(passes.forward, call)


def needs(sm, compiled):
    found = []
    with without_machine_code():
        for row, run in runs(sm):
            compiled.clear()
            run()
            found += [
                {
                    "row": row,
                    "kernel": kernel.src.name,
                    "shared": kernel.metadata.shared,
                    "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0,
                }
                for kernel in compiled
            ]
    return found


def recompiled_for_new_lengths(compiled):
    """A tensor over pairs is left out: its rows are aligned at some lengths only."""
    for sequences, extras in (("packed", ["dropout", "alibi"]), ("padded", ["padding"])):
        compiled.clear()
        both_passes(make_call((24, 16), extras=extras, sequences=sequences))
        known = {kernel.hash for kernel in compiled}
        for rows in (2, 7, 16, 1001):
            both_passes(make_call((24, 16), extras=extras, sequences=sequences, rows=rows))
        yield from (kernel.name for kernel in compiled if kernel.hash not in known)
    compiled.clear()
    for rows in (1, 2, 16, 1001, 70_000):
        passes.forward(make_call((32, 16), rows=rows, tokens=1))
    yield from (kernel.name for kernel in compiled if kernel not in compiled[:2])


def assembled(sm, compiled):
    compiled.clear()
    both_passes(make_call((32, 16), extras=tiles.EXTRAS))
    passes.forward(make_call((32, 32), extras=["paged", "alibi", "fp8" * (sm > 80)], tokens=2))
    return [kernel.name for kernel in compiled if kernel.asm["cubin"]]


def invariant_layouts(compiled):
    """For each layer and kind of call, what sets the order of the batch-invariant kernel's sums."""
    layers = ((128, 128), torch.bfloat16), ((24, 24), torch.float32), ((576, 512), torch.bfloat16)
    for dims, dtype in layers:
        found = []
        for extras in ([], ["padding"], ["paged"]):
            compiled.clear()
            with without_machine_code():
                passes.forward(make_call(dims, dtype, ["invariant", *extras]))
            layouts = re.findall(
                r"kWidth = \d+|#ttg.nvidia_mma<.*>|#ttng.tensor_memory_enc.*",
                compiled[0].asm["ttgir"],
            )
            found.append(sorted(set(layouts)))
        yield found


def main(sm, question):
    compiled = []
    compile_instead_of_launching(sm, compiled)
    answers = {
        "needs": lambda: needs(sm, compiled),
        "recompiled": lambda: sorted(set(recompiled_for_new_lengths(compiled))),
        "invariant_layouts": lambda: list(invariant_layouts(compiled)),
        "assembled": lambda: assembled(sm, compiled),
    }
    print(json.dumps(answers[question]()))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
