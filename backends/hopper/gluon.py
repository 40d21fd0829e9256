"""The parts of Gluon that we use, under one name each from Triton 3.6 to 3.9.

No other file imports Gluon, which is experimental and renames things between releases.
"""

from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy as copies
from triton.experimental.gluon.nvidia import hopper as host


@builtin
def _tma_add(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, corner, source.handle)


@builtin
def specialize(
    compute: Any, common: Any, of_warpgroups: Any, helpers: Any, registers: Any,
    large_helpers: Any = (), _semantic: Any = None, _generator: Any = None,
) -> None:  # fmt: skip
    """Run `compute(*common, *own, rank)` on each warpgroup, and each helper on one more warp.

    A helper is a function and its further arguments. A large one has a whole warpgroup.
    `registers` has the number for each thread of a warpgroup, of a helper, and of any large helper.
    """
    roles = [(compute, (*common, *own, tl.constexpr(n))) for n, own in enumerate(of_warpgroups)]
    others, large = len(roles) - 1, len(large_helpers)  # The first warpgroup is the kernel's own.
    gl.warp_specialize(
        roles + [(function, (*common, *own)) for function, *own in (*large_helpers, *helpers)],
        [4] * (others + large) + [1] * len(helpers),
        [registers[0]] * others + [registers[-1]] * large + [registers[1]] * len(helpers),
        _semantic=_semantic,
        _generator=_generator,
    )


IS_THRIFTY_WITH_REGISTERS = triton.__version__.startswith("3.6.")
"""Triton 3.9 spills in each step of a kernel that also holds its own rows in registers."""

gl = language
jit = gluon.jit
TensorDescriptor = host.TensorDescriptor

Buffer = gl.shared_memory_descriptor
Descriptor = hopper.tma.tensor_descriptor
Product = hopper.warpgroup_mma_accumulator

mbarrier = hopper.mbarrier
fence_async_shared = hopper.fence_async_shared
warpgroup_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
warpgroup_mma = hopper.warpgroup_mma
warpgroup_mma_wait = hopper.warpgroup_mma_wait
tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
tma_add = getattr(hopper.tma, "async_atomic_add", _tma_add)
tma_store_wait = hopper.tma.store_wait
async_copy = getattr(copies, "async_load", None) or copies.async_copy_global_to_shared
async_commit, async_wait = copies.commit_group, copies.wait_group
arrive_after_copies = copies.mbarrier_arrive
