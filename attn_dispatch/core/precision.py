"""The dtypes that autocast asks for, and those that sums are taken in."""

import torch
from torch import Tensor


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None where autocast is off."""
    kind = device.type
    # Dynamo cannot trace the general question in torch 2.11.
    is_available = kind in ("cuda", "cpu") or (
        kind != "meta" and torch.amp.is_autocast_available(kind)
    )
    is_on = is_available and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def as_autocast(x: Tensor) -> Tensor:
    """Autocast leaves fp64 alone."""
    dtype = autocast_dtype(x.device)
    return x if dtype is None or x.dtype == torch.float64 else x.to(dtype)


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()
