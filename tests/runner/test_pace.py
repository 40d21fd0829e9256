"""The probes tell a program that waits for the GPU from one that waits for the host."""

from contextlib import nullcontext

import pytest
import torch

from attn_dispatch.runner import pace
from attn_dispatch.runner.pace import Pace


class Machine:
    """A host that queues work on a GPU, by a clock of its own in milliseconds."""

    def __init__(self, monkeypatch):
        self.now = self.gpu_is_free_at = self.delayed = 0.0
        monkeypatch.setattr(pace.time, "perf_counter", lambda: self.now / 1e3)
        monkeypatch.setattr(pace, "delay_gpu", self.delay)
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(self))
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: "default")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def work(self, host, gpu):
        self.gpu_is_free_at = max(self.gpu_is_free_at, self.now) + gpu
        self.now += host

    def delay(self, ms):
        self.delayed += ms
        self.work(0, ms)

    def sync(self):
        self.now = max(self.now, self.gpu_is_free_at)

    def call(self, probed, key):
        self.now += 0.04  # Counting the call must not count as the program's time either.
        probed.note_call(key, None, since=(self.now - 0.04) / 1e3)

    def run(self, host, gpu, syncs_each_layer=False):
        """Run steps of 12 layers, each with two kinds of call."""
        probed = Pace()
        for _ in range(60):
            for _ in range(12):
                for key, share in (("self", 0.75), ("cross", 0.25)):
                    self.call(probed, key)
                    self.work(host / 2, gpu * share)
                if syncs_each_layer:
                    self.sync()
            self.work(8, 8)
            self.sync()
        return probed


class Event:
    def __init__(self, machine):
        self.machine = machine

    def record(self):
        self.machine.now += 0.03  # A probe's own time must not count as the program's.
        self.at = max(self.machine.now, self.machine.gpu_is_free_at)

    def query(self):
        return self.at <= self.machine.now

    def synchronize(self):
        self.machine.sync()

    def elapsed_time(self, later):
        return later.at - self.at


@pytest.mark.parametrize("gpu", [0.1, 0.9])
def test_the_idle_time_of_a_gpu_that_waits_for_the_host(monkeypatch, gpu):
    machine = Machine(monkeypatch)
    probed = machine.run(host=1.0, gpu=gpu)
    assert 0 < machine.delayed < 0.06 * machine.now
    for key in ("self", "cross"):
        assert probed.balance([key]) == pytest.approx((0, (1 - gpu) / 2))


def test_a_gpu_that_is_behind(monkeypatch):
    behind, idle_ms = Machine(monkeypatch).run(host=1.0, gpu=3.0).balance(["self"])
    assert behind > 0.7
    assert idle_ms <= 0


def test_layers_of_two_kinds_both_count(monkeypatch):
    machine, probed = Machine(monkeypatch), Pace()
    for gpu in ([0.9] * 4 + [0.6] * 8) * 200:
        machine.call(probed, "self")
        machine.work(1.0, gpu)
    assert probed.balance(["self"]) == pytest.approx((0, 0.3), abs=0.05)


def test_a_run_that_ends_before_a_second_probe_goes_by_the_first(monkeypatch):
    machine, probed = Machine(monkeypatch), Pace()
    for gpu in [0.5] * 16 + [0.0] * 64:
        machine.call(probed, "self")
        machine.work(2 * gpu, gpu)
    assert probed.balance(["self"]) == pytest.approx((0, 0.5))


def test_nothing_is_concluded_if_each_layer_waits_for_the_gpu(monkeypatch):
    probed = Machine(monkeypatch).run(host=1.0, gpu=0.5, syncs_each_layer=True)
    assert probed.balance(["self", "cross"]) is None
