"""The dtypes that autocast asks for, and those that sums are taken in."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.torch_compat.transforms import may_be_trained


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype of autocast on the tensor's device, or None if autocast is off there."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # which is slow
    # Dynamo cannot trace the general question in torch 2.11.
    is_available = kind in ("cuda", "cpu") or (
        kind != "meta" and torch.amp.is_autocast_available(kind)
    )
    is_on = is_available and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def as_autocast(x: Tensor) -> Tensor:
    """Cast a tensor as autocast would, which leaves fp64 alone."""
    dtype = autocast_dtype(x)
    return x if dtype is None or x.dtype == torch.float64 else x.to(dtype)


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def cast_operand(tensor: Any, dtype: torch.dtype) -> Any:
    """Cast as SDPA does, which leaves fp64 alone. FP8 stays too: its descale belongs to it."""
    castable = (torch.float32, torch.float16, torch.bfloat16)
    if not isinstance(tensor, Tensor) or tensor.dtype not in castable or tensor.dtype == dtype:
        return tensor
    if may_be_trained(tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return tensor.to(dtype)
    return unexpanded(tensor).to(dtype).expand(tensor.shape)  # or a bias would grow to full size
