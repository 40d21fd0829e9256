"""Helpers to run out of memory early, and to recognize that error."""

import torch

_BEYOND_ANY_DEVICE = 2**60
_MESSAGES = ("DefaultCPUAllocator", "out of memory", "_ALLOC_FAILED")
"""What the CPU's allocator, the CUDA driver, and cuBLAS or cuDNN say."""


def require_memory(size: int, device: torch.device) -> None:
    """Raise now if `size` bytes cannot be allocated.

    An operating system refuses one request for more than it has. But it grants the same amount in
    parts, and kills the process that fills them. A GPU refuses in either case.
    """
    if size >= _BEYOND_ANY_DEVICE:  # torch's own count of the bytes might overflow
        raise MemoryError
    if device.type == "cpu":
        torch.empty(size, dtype=torch.uint8, device=device)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means out of memory. Only torch's GPU allocator has a type for it."""
    says_so = isinstance(error, RuntimeError) and any(words in str(error) for words in _MESSAGES)
    return says_so or isinstance(error, (torch.OutOfMemoryError, MemoryError))
