"""Small tensors that depend on no input, made once instead of in each eager call."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.tracing import is_captured, is_traced

Make = Callable[[int, torch.dtype, torch.device], Tensor]

_kept: dict[Hashable, Tensor] = {}
"""Nothing is dropped, as a CUDA graph may hold the address."""


def constant(make: Make, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `make(size, dtype, device)`, which the caller must not change."""
    if is_traced() or private.is_in_func_transform():
        return make(size, dtype, device)
    # Another stream could read it before it is written.
    stream = private.raw_stream(device.index) if device.type == "cuda" else None
    key = make, size, dtype, device, stream
    if (found := _kept.get(key)) is None:
        if is_captured(device):  # A capture computes nothing.
            return make(size, dtype, device)
        with torch.inference_mode(False):  # A later call may save it for its backward pass.
            found = _kept.setdefault(key, make(size, dtype, device))
    return found
