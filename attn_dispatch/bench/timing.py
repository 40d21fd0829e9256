"""Timing on a GPU or a CPU. Contenders take turns, so that drift in clocks hits all alike."""

import random
import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple, TypeVar

import torch

Step = Callable[[], object]
K = TypeVar("K")

_FLUSH_BYTES = 256 << 20
_HEAD_START_CYCLES = 6_000_000  # about 3 ms


class Timing(NamedTuple):
    device_ms: float
    host_us: float | None
    """Spent in the call before it returns. None on a CPU, where that is all of it."""


def time_steps(steps: Mapping[K, Step], device: torch.device, repeats: int) -> dict[K, Timing]:
    """Medians, after a first round that is thrown away."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    samples: dict[K, list[tuple[float, float]]] = {key: [] for key in steps}
    order = list(steps)
    for turn in range(repeats + 1):
        random.Random(turn).shuffle(order)
        for key in order:
            samples[key].append(_on_gpu(steps[key], flush) if flush.is_cuda else _on_cpu(steps[key]))
    return {
        key: Timing(
            median(elapsed for elapsed, _ in taken[1:]),
            median(host for _, host in taken[1:]) if flush.is_cuda else None,
        )
        for key, taken in samples.items()
    }


def _on_gpu(step: Step, flush: torch.Tensor) -> tuple[float, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush.zero_()  # evicts L2
    torch.cuda._sleep(_HEAD_START_CYCLES)  # lets the host run ahead, as it does in a model
    start.record()
    _, host_us = _on_cpu(step)
    end.record()
    end.synchronize()
    return start.elapsed_time(end), host_us


def _on_cpu(step: Step) -> tuple[float, float]:
    began = time.perf_counter()
    step()
    seconds = time.perf_counter() - began
    return seconds * 1e3, seconds * 1e6


def peak_mib(step: Step, device: torch.device) -> float | None:
    """The most that a step allocates beyond its inputs. PyTorch tracks this on a GPU only."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20
