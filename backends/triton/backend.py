"""`triton`: our own kernels."""

import torch
import triton

from attn_dispatch.backends.contract import Backend, Passes
from attn_dispatch.backends.triton import passes

if torch.cuda.is_available() and not triton.knobs.runtime.interpret:
    # Triton builds a driver stub with the host's C compiler. Without one, this import should fail.
    triton.runtime.driver.active.get_current_target()

_PASSES = Passes(passes.forward, passes.backward, is_replayable=True)
BACKEND = Backend(passes.forward, passes.backward, clamps_lengths=True, prepare=lambda _: _PASSES)
