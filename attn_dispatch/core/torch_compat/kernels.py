"""Detection of PyTorch's CUDA kernels that are missing from this build or were swapped out."""

import torch
from torch.nn import attention

Swaps = tuple[str | None, bool]

# The second switch came with torch 2.16.
SWAPS = attention.current_flash_attention_impl, getattr(attention, "cudnn_sdp_python_enabled", bool)
"""These read the switches that swap kernels."""


def kernel_swaps() -> Swaps:
    return SWAPS[0](), SWAPS[1]()


def absent_kernels(swaps: Swaps) -> dict[str, str]:
    """Map "flash" and "cudnn" to a reason, if that kernel is missing or was swapped out."""
    (flash_impl, is_cudnn_swapped), absent = swaps, {}
    if flash_impl is not None:
        absent["flash"] = f"activate_flash_attention_impl({flash_impl!r}) has replaced its kernels"
    elif not torch.backends.cuda.is_flash_attention_available():
        absent["flash"] = "this build of PyTorch has no flash kernel"
    if flash_impl == "CUDNN":  # older cuDNN frontends swap both kernels this way
        absent["cudnn"] = absent["flash"]
    elif is_cudnn_swapped:
        absent["cudnn"] = "enable_cudnn_sdp_python() has replaced its kernels"
    return absent
