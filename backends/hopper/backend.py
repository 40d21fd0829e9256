"""`hopper`: our own kernels for the H100 and its kin."""

import triton

from attn_dispatch.backends import registry
from attn_dispatch.backends.adapters.alignment import whole_vectors
from attn_dispatch.backends.contract import Backend, Passes
from attn_dispatch.backends.hopper import passes

registry.load("triton")  # These kernels need all that the portable ones do, such as a C compiler.

_NO_INTERPRETER = "Gluon has no interpreter, and TRITON_INTERPRET is set"
_PASSES = Passes(passes.forward, passes.backward, is_replayable=True)
BACKEND = Backend(
    passes.forward,
    passes.backward,
    head_dims=lambda dim_qk, dim_v: (whole_vectors(dim_qk), whole_vectors(dim_v)),
    refusal=lambda _: _NO_INTERPRETER if triton.knobs.runtime.interpret else None,
    clamps_lengths=True,
    prepare=lambda _: _PASSES,
)
