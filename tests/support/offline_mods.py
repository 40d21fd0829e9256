"""Compiles kernels with mods for an H100, without one, and prints what it found.

It runs as a process of its own, as Triton is either compiler or interpreter for a whole process.
"""

import json
import re
import sys
from unittest.mock import patch

import torch
import triton.language as tl

from attn_dispatch.backends.hopper.gluon import gl, jit
from attn_dispatch.backends.triton import passes
from attn_dispatch.backends.triton.device.mods import SCORE, indices_of
from attn_dispatch.backends.triton.device.pairs import TileCoord
from tests.support import offline_hopper, probe_kernel
from tests.support.offline_compile import (
    HEADS,
    both_passes,
    compares_a_negation,
    compile_instead_of_launching,
    make_call,
    with_mods,
)
from tests.support.operations import EXPRESSIONS, as_function, tensors

AT_ONCE = 12


@jit
def _gluon_probe(scores, results, mods, b, h, first, other_first, SIDE: tl.constexpr):
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, SIDE, gl.SliceLayout(1, LAYOUT))[:, None]
    at = rows * SIDE + gl.arange(0, SIDE, gl.SliceLayout(0, LAYOUT))[None, :]
    indices = indices_of(TileCoord(b, h, first, other_first), SIDE, SIDE)
    given = gl.load(scores + at)
    modified, slopes = mods[SCORE](mods, indices, given, False)
    gl.store(results + at, given * slopes + modified)


def operations(compiled):
    """Every operation assembles in both languages."""
    for start in range(0, len(EXPRESSIONS), AT_ONCE):
        total = " + ".join(f"({x})" for x in EXPRESSIONS[start : start + AT_ONCE])
        arguments = as_function(total, **tensors()), torch.empty(16, 16), 2, 2, 3, 3
        probe_kernel.probe(*arguments)
        with patch.object(probe_kernel, "_kernel", _gluon_probe):
            probe_kernel.probe(*arguments)
    return [(x.name, compares_a_negation(x)) for x in compiled if x.asm["cubin"]]


def relative_bias(table, reach=128):
    return lambda s, b, h, i, j: s + table[h, (j - i).clamp(-reach, reach) + reach]


def prefix_lm(lengths, gap=0):
    return lambda b, h, i, j: (j < lengths[b]) | (i >= j + gap)


def needs(compiled):
    table, lengths = torch.empty(HEADS, 257), torch.ones(1, dtype=torch.int64)
    calls = (
        (128, {"mask_mod": prefix_lm(lengths), "has_blocks": False}),
        (128, {"mask_mod": lambda b, h, i, j: (j < lengths[b]) | ((i - j).abs() < 9 * h)}),
        (256, {"mask_mod": prefix_lm(lengths)}),
        (64, {"score_mod": relative_bias(table)}),
        (64, {"score_mod": relative_bias(table.clone().requires_grad_())}),
    )
    for dim, mods in calls:
        compiled.clear()
        offline_hopper.both_passes(with_mods(make_call((dim, dim)), **mods))
        passes.forward(with_mods(make_call((dim, dim), tokens=2), **mods | {"has_blocks": True}))
        for kernel in compiled:
            log, lines = offline_hopper.assembled(kernel)
            loops = offline_hopper.step_loops(lines)
            yield {
                "kernel": kernel.name,
                "dim": dim,
                "shared": kernel.metadata.shared,
                "spills": [len(re.findall(r"\b(LDL|STL)\b", loop)) for loop in loops],
                "warnings": re.findall(r"\(C75\d\d\).*", log),
                "compares_a_negation": compares_a_negation(kernel),
            }


def recompiled(compiled):
    """Fresh functions, with other numbers and with tensors of other sizes and strides."""
    known = set()
    for reach, rows in ((128, 256), (1, 16), (16, 1001), (0, 129)):
        table = (
            torch.empty(HEADS, 2 * reach + 1).mT.contiguous().mT if known else torch.empty(8, 257)
        )
        mask_mod = prefix_lm(torch.ones(rows, dtype=torch.int64), reach)
        call = make_call((16, 16), rows=rows)
        both_passes(with_mods(call, relative_bias(table.requires_grad_(), reach), mask_mod, False))
        known = known or {kernel.hash for kernel in compiled}
    return sorted({kernel.name for kernel in compiled if kernel.hash not in known})


if __name__ == "__main__":
    compile_instead_of_launching(90, kernels := [])
    answers = {"operations": operations, "needs": needs, "recompiled": recompiled}
    print(json.dumps([*answers[sys.argv[1]](kernels)]))
