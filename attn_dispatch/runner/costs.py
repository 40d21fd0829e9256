"""What each pass of a call costs the device and the host, as it would within a model.

Called back to back, Python code finds the CPU's caches warm, and seems several times cheaper than
it is between a model's other operations. So the host is timed on a stack of small layers.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attn_dispatch.core.timing import (
    Step,
    device_ms,
    in_turns,
    medians_at_one_pace,
    synced_ms,
    wait_for,
)
from attn_dispatch.runner.pace import Cost

_LAYERS, _WIDTH, _TOKENS = 4, 64, 8
_BUDGET_MS, _FEWEST_REPEATS = 1200, 3
_MOST_DEVICE_REPEATS, _MOST_HOST_REPEATS = 15, 41
_HEAD_START_MS = 3
"""More than the host takes for both passes."""
_LONG_CALL_MS = 20
"""Beside a longer call the host's time does not matter."""


class Contender(NamedTuple):
    forward: Callable[[], Tensor]
    trained: list[Tensor]
    grad_out: Tensor | None

    @classmethod
    def of(
        cls, forward: Callable[[], Tensor], inputs: Iterable[object], grad_out: Tensor | None
    ) -> "Contender":
        """Run it once, and draw the output's gradient if the given one does not fit."""
        out, trained = forward(), [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
        if not trained:
            return cls(forward, [], None)
        if grad_out is None or grad_out.shape != out.shape:
            grad_out = torch.randn_like(out)
        torch.autograd.grad(out, trained, grad_out)
        return cls(forward, trained, grad_out)

    def alone(self, goes_backward: bool) -> None:
        # A backward pass gets its own forward pass, as a second one may find work already done.
        out = self.forward()
        if goes_backward:
            torch.autograd.grad(out, self.trained, self.grad_out)


class _Layer(nn.Module):
    """It gives the host about the work of a transformer's layer, and the device next to none."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(_WIDTH), nn.RMSNorm(_WIDTH)])
        self.linears = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        to_q, to_k, to_v, to_out, up, down = self.linears
        normed = self.norms[0](x)
        q, k, v = (to(normed).unflatten(2, (2, -1)).transpose(1, 2) for to in (to_q, to_k, to_v))
        mixed = torch.cat(q.chunk(2, 3)[::-1], 3) * k.float().sigmoid().to(k.dtype) + v
        x = x + to_out(mixed.transpose(1, 2).reshape(x.shape))
        return x + down(F.gelu(up(self.norms[1](x))))


def costs_of(contenders: Sequence[Contender], device: torch.device) -> list[tuple[Cost, ...]]:
    """Return each contender's cost of the forward pass, and if it is trained, of the backward."""
    on_device = _device_ms(contenders, device)
    if min(passes[0] for passes in on_device) >= _LONG_CALL_MS:
        return [tuple(map(Cost, passes)) for passes in on_device]
    # A CPU is both, and noise must not make a call seem faster among others than alone.
    join = (lambda *ms: Cost(max(ms))) if device.type == "cpu" else Cost
    pairs = zip(on_device, _host_ms(contenders, device), strict=True)
    return [tuple(map(join, *pair)) for pair in pairs]


def _device_ms(contenders: Sequence[Contender], device: torch.device) -> list[list[float]]:
    depths = (False, True) if contenders[0].trained else (False,)
    steps = {(at, x): partial(each.alone, x) for at, each in enumerate(contenders) for x in depths}
    repeats = _repeats(steps.values(), device, _MOST_DEVICE_REPEATS)
    ms = device_ms(steps, device, repeats, _HEAD_START_MS)
    return [
        [max(ms[at, x] - x * ms[at, False], 0.0) for x in depths] for at in range(len(contenders))
    ]


def _host_ms(contenders: Sequence[Contender], device: torch.device) -> list[list[float]]:
    """Return by how much each pass of each contender makes a layer slower on the host."""
    is_trained = bool(contenders[0].trained)
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    layer = _Layer().to(device, dtype).requires_grad_(is_trained)
    x = torch.zeros(1, _TOKENS, _WIDTH, dtype=dtype, device=device)
    steps = {at: partial(_step_ms, layer, x, each) for at, each in enumerate([*contenders, None])}
    for step in steps.values():
        step()
    taken = in_turns(steps, _repeats(steps.values(), device, _MOST_HOST_REPEATS))
    passes = [
        medians_at_one_pace({at: [ms[which] for ms in turns] for at, turns in taken.items()})
        for which in range(1 + is_trained)
    ]
    bare = len(contenders)
    return [[max(ms[at] - ms[bare], 0.0) / _LAYERS for ms in passes] for at in range(bare)]


def _step_ms(layer: _Layer, x: Tensor, contender: Contender | None) -> tuple[float, float]:
    """Time both passes of one step. A forward pass is faster if no backward pass came before it."""
    wait_for(x.device)
    outs, began = [], time.perf_counter()
    for _ in range(_LAYERS):
        x = layer(x)
        if contender is not None:
            outs.append(contender.forward())
    turned = time.perf_counter()
    if x.requires_grad:
        # Autograd takes nodes in the reverse order of their making, so here too they take turns.
        _, trained, grad_out = contender or (None, [], None)
        inputs = [*layer.parameters(), *trained]
        torch.autograd.grad([x, *outs], inputs, [x.detach(), *(grad_out for _ in outs)])
    return (turned - began) * 1e3, (time.perf_counter() - turned) * 1e3


def _repeats(steps: Iterable[Step], device: torch.device, most: int) -> int:
    round_ms = sum(synced_ms(step, device) for step in steps)
    return min(max(int(_BUDGET_MS / round_ms), _FEWEST_REPEATS), most)
