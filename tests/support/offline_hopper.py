"""Compiles the Hopper kernels without a GPU, and prints what ptxas says of each.

It runs as a process of its own, as Triton is either compiler or interpreter for a whole process.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas

from attn_dispatch.backends.hopper import jvp, passes, steps
from attn_dispatch.backends.hopper.tiles import backward_shape, forward_shape, jvp_shape
from attn_dispatch.backends.triton import passes as portable
from attn_dispatch.backends.triton import rehearsal
from tests.support.offline_compile import (
    compares_a_negation,
    compile_instead_of_launching,
    make_call,
)

SHAPES = {
    "forward_kernel": forward_shape,
    "backward_kernel": backward_shape,
    "wide_kernel": backward_shape,
}
EVERYTHING = ["softcap", "alibi", "dropout", "mask"]
CALLS = [
    *(((dim, dim), [], "dense") for dim in (64, 128, 256)),
    *(((dim, dim), [], "packed") for dim in (40, 80)),
    ((192, 128), [], "padded"),
    ((64, 64), EVERYTHING, "packed"),
    ((128, 128), EVERYTHING, "packed"),
    ((256, 256), EVERYTHING, "packed"),
    ((128, 128), ["bias", "fp32_bias"], "dense"),
    ((128, 128), ["fp8", "fp8_queries"], "dense"),
]
STEPS = [
    ((128, 128), ["paged"], "packed"),
    ((128, 128), [], "dense"),
    ((256, 256), ["paged", "softcap"], "padded"),
    ((192, 128), ["paged"], "packed"),
    ((40, 24), ["paged", "alibi"], "packed"),
    ((576, 512), ["paged", "latent"], "packed"),
    ((288, 256), ["latent"], "dense"),
]


def both_passes(call):
    saved = passes.forward(call)
    if call.bias is None and call.k.element_size() > 1:
        passes.backward(call, saved, saved.out, None)


def assembled(kernel):
    """The assembler's log, and the lines of the machine code."""
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, capture_output=True, text=True, check=True)
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        log = run(
            [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx", "-o", "kernel.cubin"]
        )
        code = run([knobs.nvidia.nvdisasm.path, "-c", "kernel.cubin"])
    return log.stderr, [line.strip() for line in code.stdout.splitlines()]


def step_loops(lines):
    """The text of each innermost loop around a product."""
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.startswith(".L_")}
    jumps = ((re.search(r"BRA.*\((\.L_\w+)\)", line), at) for at, line in enumerate(lines))
    loops = [(labels[found[1]], at) for found, at in jumps if found]
    texts = {loop: "\n".join(lines[slice(*loop)]) for loop in loops}
    # A wait that fails goes on at the kernel's end, and its jump back spans the end of its role.
    texts = {
        loop: text for loop, text in texts.items() if "HGMMA" in text and "SETMAXREG" not in text
    }
    return [
        text
        for (begin, end), text in texts.items()
        if not any(begin <= inner[0] and inner[1] < end for inner in texts)
    ]


def need_of(kernel, programs, *call):
    log, lines = assembled(kernel)
    return {
        "call": call,
        "kernel": kernel.name,
        "programs": programs,
        "threads": 32 * kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spills": [len(re.findall(r"\b(LDL|STL)\b", loop)) for loop in step_loops(lines)],
        "warnings": re.findall(r"\(C75\d\d\).*", log),
        "compares_a_negation": compares_a_negation(kernel),
    }


def needs(compiled):
    for dims, extras, sequences in CALLS:
        compiled.clear()
        both_passes(call := make_call(dims, extras=extras, sequences=sequences))
        for kernel in (x for x in compiled if x.name in SHAPES):
            programs = SHAPES[kernel.name](call).programs_per_core
            yield need_of(kernel, programs, dims, extras, sequences)
    for dim, sequences in ((64, "dense"), (128, "packed")):
        compiled.clear()
        call = make_call((dim, dim), sequences=sequences)
        jvp.jvp(call, jvp.Tangents(call.q, call.k, call.v, None, None))
        yield need_of(compiled[0], jvp_shape(call).programs_per_core, (dim, dim), [], sequences)
    for dims, extras, sequences in STEPS:
        compiled.clear()
        steps.forward(make_call(dims, extras=extras, sequences=sequences, tokens=40))
        yield need_of(compiled[0], 1, dims, sorted({*extras} - {"paged", "latent"}), sequences)


def row_sums(compiled):
    """The layout in which each batch-invariant kernel sums a step's weights."""
    for run, extras in ((passes, []), *((portable, x) for x in ([], ["paged"], ["padding"]))):
        compiled.clear()
        run.forward(make_call((128, 128), extras=["invariant", *extras]))
        code = compiled[0].asm["ttgir"]
        (name,) = set(re.findall(r"\}\) : \(tensor<64x64xf32, (#\w+)>\) -> tensor<64xf32", code))
        yield compiled[0].name, re.search(f"{name} = (.*)", code)[1]


def recompiled_for_new_lengths(compiled):
    for sequences in ("dense", "padded", "packed"):
        compiled.clear()
        both_passes(make_call((24, 24), sequences=sequences))
        known = {kernel.hash for kernel in compiled}
        for rows in (16, 17, 1001, 20_000):
            both_passes(make_call((24, 24), sequences=sequences, rows=rows))
        yield from (kernel.name for kernel in compiled if kernel.hash not in known)


def rehearsed(compiled):
    """The kernels that a rehearsal would load, and those that the passes then launch."""
    call, loaded = make_call((24, 24)), []
    with (
        patch.object(rehearsal, "_load", lambda kernel, _device: loaded.append(kernel)),
        patch("torch.cuda.current_device"),
    ):
        rehearsal.rehearse(partial(both_passes, call))
    compiled.clear()
    both_passes(call)
    return [sorted(f"{x.name} {id(x)}" for x in kernels) for kernels in (loaded, compiled)]


if __name__ == "__main__":
    compile_instead_of_launching(90, kernels := [])
    answers = {"needs": needs, "recompiled": recompiled_for_new_lengths}
    answers |= {"rehearsed": rehearsed, "row_sums": row_sums}
    print(json.dumps([*answers[sys.argv[1]](kernels)]))
