"""Timing on a GPU or a CPU. Contenders take turns, so that clock drift affects all alike."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import ceil
from operator import truediv
from statistics import geometric_mean, median
from typing import TypeVar

import torch

from attn_dispatch.core.torch_compat import private

Step = Callable[[], object]
K = TypeVar("K")
T = TypeVar("T")

_FLUSH_BYTES = 256 << 20
_CYCLES_PER_MS = 2_000_000
_BURST = 10
_TURN_MS = 20
_SETTLING_SECONDS = 0.05
_GPU_COPY_BYTES, _CPU_COPY_BYTES = 1 << 30, 1 << 26


def device_ms(
    steps: Mapping[K, Step], device: torch.device, repeats: int, head_start_ms: int = 12
) -> dict[K, float]:
    """Return each step's median time in milliseconds, after one warm-up round.

    The GPU waits before each step, so that the host runs ahead as it does in a model.
    """
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    clock = partial(_gpu_ms, flush, head_start_ms) if flush.is_cuda else _host_ms
    taken = in_turns({key: partial(clock, step) for key, step in steps.items()}, repeats + 1)
    return {key: median(times[1:]) for key, times in taken.items()}


def wall_ms(
    steps: Mapping[K, Step], device: torch.device, repeats: int, turn_ms: float = _TURN_MS
) -> dict[K, float]:
    """Return each step's median wall time in milliseconds, after one warm-up round.

    In each turn a step runs back to back for about `turn_ms`, and then the device is waited for.
    So the slower of the host and the device sets the time.
    """
    clocks = {}
    for key, step in steps.items():
        calls = max(ceil(turn_ms / synced_ms(step, device)), 1)
        clocks[key] = partial(synced_ms, step, device, calls)
    return medians_at_one_pace(in_turns(clocks, repeats))


def medians_at_one_pace(taken: Mapping[K, Sequence[float]]) -> dict[K, float]:
    """Return the median of each key's times, after scaling every turn to the median turn's pace.

    A host can change its speed twofold between turns, and plain medians may fall on either side.
    """
    paces = [geometric_mean(turn) for turn in zip(*taken.values(), strict=True)]
    return {key: median(map(truediv, x, paces)) * median(paces) for key, x in taken.items()}


def synced_ms(step: Step, device: torch.device, calls: int = 1) -> float:
    """Return the milliseconds per call of calls made back to back, until the device is done."""
    wait_for(device)
    began = time.perf_counter()
    for _ in range(calls):
        step()
    wait_for(device)
    return (time.perf_counter() - began) * 1e3 / calls


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def in_turns(clocks: Mapping[K, Callable[[], T]], turns: int) -> dict[K, list[T]]:
    """Read each clock once in each turn, in an order that changes."""
    taken: dict[K, list[T]] = {key: [] for key in clocks}
    order = list(clocks)
    for turn in range(turns):
        random.Random(turn).shuffle(order)
        for key in order:
            taken[key].append(clocks[key]())
    return taken


@cache
def copy_bandwidth(device: torch.device) -> float:
    """Measure the bytes per second that a large copy reads and writes."""
    size = _GPU_COPY_BYTES if device.type == "cuda" else _CPU_COPY_BYTES
    source, target = torch.ones(2, size // 4, device=device)
    return 2e3 * size / device_ms({0: partial(target.copy_, source)}, device, _BURST)[0]


def _gpu_ms(flush: torch.Tensor, head_start_ms: int, step: Step) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush.zero_()  # evicts L2
    delay_gpu(head_start_ms)
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def delay_gpu(ms: float) -> None:
    """Hold the current stream back for about this long, while the host goes on."""
    private.spin_on_gpu(int(ms * _CYCLES_PER_MS))


def _host_ms(step: Step) -> float:
    began = time.perf_counter()
    step()
    return (time.perf_counter() - began) * 1e3


def host_us(step: Step, device: torch.device) -> float | None:
    """Return a step's median host time in microseconds, queued back to back; None on a CPU."""
    if device.type != "cuda":
        return None
    taken = [_host_ms(step) for _ in range(_BURST)]
    torch.cuda.synchronize(device)
    return median(taken) * 1e3


def peak_mib(step: Step, device: torch.device) -> float | None:
    """Return the peak MiB that a step allocates beyond its inputs, or None on a CPU."""
    if device.type != "cuda":
        return None
    # Autograd's thread may hold an earlier step's gradients for a moment after it has returned.
    time.sleep(_SETTLING_SECONDS)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20
