"""Finding out, without a sync, whether a program's layers wait for the GPU or for the host."""

import random
import threading
import time
from collections import Counter
from collections.abc import Container, Hashable
from statistics import fmean
from typing import NamedTuple

import torch

from attn_dispatch.core.timing import delay_gpu

_FEWEST_CALLS_BETWEEN = 8
_PROBES_PER_DOUBLING = 32
_MOST_LAYERS_IN_A_ROW = 3
_LONGEST_DELAY_MS = 6.0
_DELAYED_SHARE = 0.05
"""The probes hold the GPU back for about this share of the time."""


class Cost(NamedTuple):
    """What one pass of a call takes, in milliseconds. On a CPU it is all the device's."""

    device: float
    host: float = 0.0

    def scaled(self, on_device: float, on_host: float) -> "Cost":
        return Cost(self.device * on_device, self.host * on_host)


class Balance(NamedTuple):
    """How the host and the GPU kept up with each other between one call and the next."""

    behind: float
    """The share of calls at which the GPU had a whole layer's work waiting."""
    idle_ms: float
    """At the others, the host's time less the GPU's, per call. It may be negative."""


def saved_ms(ours: Cost, theirs: Cost, balance: Balance | None) -> float:
    """Predict by how much a program that ran with our pass would have been slower with theirs."""
    if balance is None:
        return max(theirs) - max(ours)
    on_gpu, on_host = theirs.device - ours.device, theirs.host - ours.host
    # A layer takes as long as the slower of the two, and the change may make that the other one.
    if_level = max(balance.idle_ms + on_host, on_gpu) - max(balance.idle_ms, 0)
    return balance.behind * on_gpu + (1 - balance.behind) * if_level


class _Mark(NamedTuple):
    event: torch.cuda.Event
    seconds: float
    """The host's time, less what the probes have taken."""
    call: int


class _Finding(NamedTuple):
    call: int
    key: Hashable
    layer: tuple[_Mark, _Mark] | None
    """The two ends of a layer that the GPU ran without gaps, or None if it was behind anyway."""


class Pace:
    """Now and then it probes a few calls in a row. From one call to the next of its key is a layer.

    If the GPU has not reached a call when the host is a layer further, the GPU is behind. Otherwise
    it is held back for a moment, so that events can time its work on the next layers alone.
    """

    def __init__(self) -> None:
        self._calls, self._next_call, self._next_seconds = 0, _FEWEST_CALLS_BETWEEN, 0.0
        self._findings: list[_Finding] = []
        self._lock, self._random = threading.Lock(), random.Random(0)
        self._stream: torch.cuda.Stream | None = None
        self._marks: dict[Hashable, _Mark] = {}
        """The open probe's latest call of each key."""
        self._layers: Counter[Hashable] = Counter()
        self._delay_ms = self._own_seconds = 0.0

    def note_call(self, key: Hashable, device: torch.device, since: float) -> None:
        """Note a call. The host's time from `since` on is ours, and not the program's."""
        self._calls += 1
        if self._calls >= self._next_call:
            self._advance(key, device, since)
        self._own_seconds += time.perf_counter() - since

    def balance(self, keys: Container[Hashable]) -> Balance | None:
        """Sum up the findings, without the warm-up's if there are others. It waits for the GPU."""
        if not (found := [x for x in self._findings if x.key in keys]):
            return None
        layers = [x.layer for x in [x for x in found if x.call > self._calls // 4] or found]
        idle = [_idle_ms(*layer) for layer in layers if layer is not None]
        # The work that one layer leaves in the GPU's queue fills the gaps of the next.
        return Balance(1 - len(idle) / len(layers), fmean(idle or [0.0]))

    def _advance(self, key: Hashable, device: torch.device, now: float) -> None:
        if now < self._next_seconds:
            self._skip_calls()
            return
        with self._lock, torch.cuda.device(device):
            if not self._probe(key, now - self._own_seconds):
                self._skip_calls()
                rest_ms = self._delay_ms / _DELAYED_SHARE * self._random.uniform(0.5, 1.5)
                self._next_seconds = now + rest_ms / 1e3
                self._stream, self._marks, self._delay_ms = None, {}, 0.0
                self._layers.clear()

    def _probe(self, key: Hashable, now: float) -> bool:
        """Take the probe one call further, and tell whether it needs another."""
        stream = torch.cuda.current_stream()
        self._stream = self._stream or stream
        if torch.cuda.is_current_stream_capturing() or stream != self._stream:
            return False
        if (earlier := self._marks.get(key)) is None:
            self._marks[key] = self._mark(now)
        elif not earlier.event.query():
            self._marks[key] = mark = self._mark(now)
            layer = (earlier, mark) if self._delay_ms else None
            self._findings.append(_Finding(self._calls, key, layer))
            self._layers[key] += 1
        elif self._delay_ms:
            return False  # The GPU has caught up.
        else:
            self._delay_ms = min(2e3 * (now - earlier.seconds), _LONGEST_DELAY_MS)
            delay_gpu(self._delay_ms)
            self._marks = {key: self._mark(now)}
        return self._layers[key] < _MOST_LAYERS_IN_A_ROW

    def _skip_calls(self) -> None:
        """Skip a random number, so that the probes do not keep meeting the same layer."""
        gap = _FEWEST_CALLS_BETWEEN + self._calls // _PROBES_PER_DOUBLING
        self._next_call = self._calls + self._random.randrange(gap // 2, gap * 3 // 2)

    def _mark(self, now: float) -> _Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return _Mark(event, now, self._calls)


def _idle_ms(first: _Mark, second: _Mark) -> float:
    second.event.synchronize()
    on_host, on_gpu = (second.seconds - first.seconds) * 1e3, first.event.elapsed_time(second.event)
    return (on_host - on_gpu) / (second.call - first.call)
