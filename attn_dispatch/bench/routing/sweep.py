"""Timing each backend on random calls as `tune` does, within a time limit.

A sweep runs in rounds. In each, all workers first rehearse calls at once, which compiles their
kernels. Then they take turns to time those calls, each alone on the GPU and on the host.
"""

import math
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from attn_dispatch.bench.routing import table
from attn_dispatch.bench.routing.calls import Drawn
from attn_dispatch.bench.routing.lane import Agenda, Lane, report
from attn_dispatch.bench.routing.worker import Worker

_GPU_BYTES_PER_JOB = 5 << 30
_REHEARSAL_SECONDS = 80.0
"""A round rehearses for this long. Shorter ones lose less to a kill, and more to their ends."""
_LAST_STEP_SECONDS = 25.0
"""This much is allowed for the compilations that are under way when a rehearsal ends."""
_FIRST_SECONDS_PER_CALL = 0.25
"""This stands for the time that it takes to time a call, until a round has measured that."""
_MARGIN = 1.2


def sweep(
    path: Path,
    kinds: Iterable[list[Drawn]],
    device: torch.device,
    seconds: float | None = None,
    jobs: int | None = None,
) -> None:
    """Time the kinds' calls in order until none is left or the time is up, and write their rows."""
    limit, agenda = math.inf if seconds is None else seconds, Agenda(iter(kinds))
    clock = _Clock(limit)
    lanes = [Lane(Worker(device), agenda) for _ in range(jobs or _jobs(device))]
    table.start(path)
    try:
        while clock.can_rehearse(lanes) and not all(lane.is_done for lane in lanes):
            _rehearse(lanes, clock)
            _time(lanes, clock, path)
    finally:
        with ThreadPoolExecutor(len(lanes)) as pool:
            pool.map(Worker.stop, [lane.worker for lane in lanes])


def _jobs(device: torch.device) -> int:
    fitting = torch.cuda.mem_get_info()[0] // _GPU_BYTES_PER_JOB if device.type == "cuda" else 1
    return max(min(os.cpu_count() or 1, fitting), 1)


class _Clock:
    """The time that is left, less what it will take to time the calls that have been rehearsed."""

    def __init__(self, limit: float) -> None:
        self.limit, self.calls, self.timing_seconds = limit, 0, 0.0
        self._began = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def is_up(self) -> bool:
        return self.elapsed() >= self.limit

    def spare(self, lanes: Sequence[Lane]) -> float:
        per_call = self.timing_seconds / self.calls if self.calls else _FIRST_SECONDS_PER_CALL
        return self.limit - self.elapsed() - _MARGIN * per_call * sum(len(x.ready) for x in lanes)

    def can_rehearse(self, lanes: Sequence[Lane]) -> bool:
        return self.spare(lanes) > min(_LAST_STEP_SECONDS, self.limit / 4)


def _rehearse(lanes: Sequence[Lane], clock: _Clock) -> None:
    end = clock.elapsed() + _REHEARSAL_SECONDS

    def rehearse(lane: Lane) -> None:
        lane.rehearse(
            may_go_on=lambda: clock.elapsed() < end and clock.can_rehearse(lanes),
            must_stop=lambda: clock.spare(lanes) <= 0,
        )

    with ThreadPoolExecutor(len(lanes)) as pool:
        try:
            list(pool.map(rehearse, lanes))
        except BaseException:  # On Ctrl-C, the pool would wait for the rest of the round.
            clock.limit = 0
            raise


def _time(lanes: Sequence[Lane], clock: _Clock, path: Path) -> None:
    for lane in lanes:
        began = clock.elapsed()
        for row in lane.timed_rows(clock.is_up):
            table.append(path, row)
            clock.calls += 1
        clock.timing_seconds += clock.elapsed() - began
    report(
        f"{clock.calls} calls after {clock.elapsed():.0f} s, {clock.timing_seconds:.0f} s timing"
    )
