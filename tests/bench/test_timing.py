from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

from attn_dispatch.core import timing


class Machine:
    """A host and a device with a queue between them, on a clock that only they advance."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.log = []

    def step(self, name, host_ms, device_ms):
        def run():
            self.now += host_ms / 1e3
            self.busy_until = max(self.busy_until, self.now) + device_ms / 1e3
            self.log.append(name)

        return run

    def wait(self, _device):
        self.now = max(self.now, self.busy_until)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(torch.accelerator, "synchronize", machine.wait)
    return machine


def test_the_slower_of_the_host_and_the_device_sets_the_wall_time(machine):
    steps = {"host": machine.step("host", 0.5, 0.1), "device": machine.step("device", 0.1, 0.5)}
    taken = timing.wall_ms(steps, torch.device("cuda"), 5)
    assert taken == pytest.approx(dict.fromkeys(steps, 0.5 + 0.1 / 34))
    assert len(list(groupby(machine.log))) > 5


def test_a_long_step_runs_once_in_each_turn(machine):
    taken = timing.wall_ms({"long": machine.step("long", 1, 50)}, torch.device("cuda"), 3)
    assert (taken["long"], len(machine.log)) == (pytest.approx(51), 4)


def test_a_change_of_the_hosts_speed_between_turns_leaves_the_ratio_alone():
    # The host slows down in the middle of the third turn.
    taken = timing.medians_at_one_pace({"a": [10, 10, 10, 20, 20], "b": [11, 11, 22, 22, 22]})
    assert taken["b"] / taken["a"] == pytest.approx(1.1)
    assert 10 <= taken["a"] <= 20
