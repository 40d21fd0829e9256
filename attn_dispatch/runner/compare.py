"""Timing a program's calls on us and on SDPA, and predicting what the difference does to it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from attn_dispatch.core.call import Call
from attn_dispatch.core.memory import is_out_of_memory
from attn_dispatch.core.request import draw_seed
from attn_dispatch.core.timing import wait_for
from attn_dispatch.dispatch.form import Form
from attn_dispatch.dispatch.tuning import samples
from attn_dispatch.integrations.native import pytorchs_sdpa
from attn_dispatch.runner.costs import Contender, costs_of
from attn_dispatch.runner.pace import Balance, Cost, saved_ms
from attn_dispatch.runner.peer import sdpa_arguments
from attn_dispatch.runner.plans import SDPA, TimedPlan
from attn_dispatch.runner.sdpa import replacement
from attn_dispatch.runner.tally import PASSES, Counts, Group, Kind, Row, Sample, Shape, tally
from attn_dispatch.selection.decision import Decision

_MOST_TIMED_SIZES = 4
_FEWEST_CLOCKED_CALLS = 8
_MOST_SLOWDOWN = 3.0
"""A call that seems slower still has been waiting for room in the GPU's queue."""
_NOTE_LENGTH = 200


class Timing(NamedTuple):
    """The costs of one call: of its forward pass, and if it is trained, of its backward pass."""

    shape: Shape
    ours: tuple[Cost, ...]
    sdpa: tuple[Cost, ...]


class Totals(NamedTuple):
    """The seconds of some calls: on the device with us and with SDPA, and saved by the clock."""

    ours: float = 0.0
    sdpa: float = 0.0
    saved: float = 0.0

    @classmethod
    def of(cls, parts: Sequence["Totals"]) -> "Totals":
        return cls(*map(sum, zip(*parts, strict=True)))


class Comparison(NamedTuple):
    """What was measured for one row."""

    timings: list[Timing]
    balances: tuple[Balance | None, ...]
    """There is one for each pass."""

    def totals(self, counts: Counts) -> Totals:
        """Go by the timed call that is nearest in size, and scale its time on the device."""
        if not counts.calls:
            return Totals()
        pairs = counts.pairs / counts.calls
        timing = min(self.timings, key=lambda x: abs(math.log(math.prod(x.shape) / pairs)))
        scale, parts = pairs / math.prod(timing.shape), []
        for passes, ours, sdpa, balance in zip(
            counts[:2], timing.ours, timing.sdpa, self.balances, strict=False
        ):
            ours, sdpa = ours.scaled(scale, 1), sdpa.scaled(scale, 1)
            each = ours.device, sdpa.device, saved_ms(ours, sdpa, balance)
            parts.append(Totals(*(passes * ms / 1e3 for ms in each)))
        return Totals.of(parts)


def compare(kind: Kind, row: Row) -> Comparison | str:
    """Time the sizes that make up most of a row, or say why that is not possible."""
    groups = sorted(row.groups.values(), key=lambda x: x.pairs, reverse=True)
    sampled = [(x, x.sample) for x in groups if x.sample and x.calls][:_MOST_TIMED_SIZES]
    if row.obstacle or not sampled:
        return row.obstacle or "it was first made in a CUDA graph's capture"
    try:
        with (
            torch.inference_mode(False),
            torch.autocast(kind.device.type, enabled=False),
            torch.cuda.device(kind.device if kind.device.type == "cuda" else -1),
        ):
            timings = [_timing(kind, *pair) for pair in sampled]
        return Comparison(timings, tuple(_balance(kind, row, name) for name in PASSES))
    except Exception as error:  # The report is due in any case, even after a fault on the GPU.
        problem = "out of memory" if is_out_of_memory(error) else repr(error)[:_NOTE_LENGTH]
        return f"it could not be timed: {problem}"


def _balance(kind: Kind, row: Row, name: str) -> Balance | None:
    """Go by the row's own probes, or else by those of rows that may be from the same steps."""
    is_decode = kind.lengths == "decode"
    alike = [x for other, x in list(tally.rows.items()) if (other.lengths == "decode") == is_decode]
    return tally.pace.balance([(row, name)]) or tally.pace.balance([(x, name) for x in alike])


def _timing(kind: Kind, group: Group, sample: Sample) -> Timing:
    wait_for(device := kind.device)  # The sample's masks may still be on their way.
    generator = torch.Generator(device).manual_seed(0)
    call = samples.drawn(samples.moved(sample.outline, device), generator)
    for tensor in (call.q, call.k, call.v):
        tensor.requires_grad_(call.params.is_training)
    if call.bias is not None:
        call.bias.requires_grad_(call.params.core_attention_bias_requires_grad)
    arguments = sdpa_arguments(call)
    grad_out = None if group.grad_out is None else samples.random_like(group.grad_out, generator)
    heads_first = None if grad_out is None else grad_out.transpose(1, 2)
    with sdpa_kernel(sample.sdpa_kernels):
        sdpa = Contender.of(partial(pytorchs_sdpa, **arguments), arguments.values(), heads_first)
        if kind.entry == SDPA and not (sample.decision.forced_by or call.params.is_packed):
            ours = Contender.of(partial(replacement, **arguments), arguments.values(), heads_first)
        else:
            ours = Contender.of(_planned(call, sample.decision), call.tensors, grad_out)
        TimedPlan.run_seconds.clear()
        costs = costs_of([ours, sdpa], device)
    shape, slowdown = Shape.of(call.params), _slowdown(group)
    if device.type == "cpu":  # There the calls' sizes show in their time too.
        factors = slowdown * math.prod(shape) * group.calls / group.pairs, 1.0
    else:
        factors = 1.0, slowdown
    return Timing(shape, *(tuple(x.scaled(*factors) for x in passes) for passes in costs))


def _slowdown(group: Group) -> float:
    """Return how much slower the host ran our calls in the program than it just has.

    Its caches were colder there, and other processes may have kept it busier.
    """
    if len(group.run_seconds) < _FEWEST_CLOCKED_CALLS or not TimedPlan.run_seconds:
        return 1.0
    ratio = median(list(group.run_seconds)) / median(list(TimedPlan.run_seconds))
    return min(ratio, _MOST_SLOWDOWN)


def _planned(call: Call, decision: Decision) -> Callable[[], Tensor]:
    """Make the call on the backends that it had, whatever would be chosen by now."""
    plan = TimedPlan(decision, Form(call.params, call.scale))
    if call.params.attention_dropout:
        call = call._replace(seed=draw_seed(call.q.device))
    inputs = call.tensors
    return lambda: plan.run(inputs)[0]
