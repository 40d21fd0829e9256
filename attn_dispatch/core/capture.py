"""CUDA graph capture, during which nothing may sync, and nothing kept is read again."""

import torch


def is_captured(device: torch.device) -> bool:
    """Whether work on it goes into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
