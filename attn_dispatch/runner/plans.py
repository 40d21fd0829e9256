"""Plans that add their calls to the tally, whichever function the program called."""

import math
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from attn_dispatch.backends.contract import Forward
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import to_rows
from attn_dispatch.core.recording import unrecorded
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import in_backward
from attn_dispatch.core.torch_compat.checkpoints import callers
from attn_dispatch.core.tracing import is_captured, outside_graphs
from attn_dispatch.dispatch.autograd import HasPasses, Results
from attn_dispatch.dispatch.derivatives import WHY_FUSED_JVP
from attn_dispatch.dispatch.form import Inputs
from attn_dispatch.dispatch.plan import Plan
from attn_dispatch.dispatch.tuning import samples
from attn_dispatch.runner.peer import obstacle_to
from attn_dispatch.runner.tally import Group, Kind, Row, Sample, Shape, tally
from attn_dispatch.selection.scope import ScopeMemory

SDPA = "sdpa"
_INTEGRATIONS = "attn_dispatch.integrations."
_NOT_TIMED = "only the forward and the backward pass are timed"
_WHY_UNFUSED = "no fused kernel finds this derivative"
_KERNELS = {
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}


class _Place(NamedTuple):
    """Where in the tally a plan's calls go."""

    row: Row
    group: Group
    pairs: int
    probed: torch.device | None
    """The device, if it is a GPU whose pace is wanted."""


class TimedPlan(Plan):
    """It serves the calls that are made for timing, and takes the clock as `CountingPlan` does."""

    __slots__ = ()
    run_seconds: ClassVar[deque[float]] = deque(maxlen=128)

    def run(self, inputs: Inputs, wrapper: HasPasses | None = None) -> Results:
        began = time.perf_counter()
        results = super().run(inputs, wrapper)
        self.run_seconds.append(time.perf_counter() - began)
        return results


class CountingPlan(Plan):
    """It serves the program's calls."""

    __slots__ = ("_is_eager", "_place")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._place: _Place | None = None
        self._is_eager = False

    def run(self, inputs: Inputs, wrapper: HasPasses | None = None) -> Results:
        if (place := self._place) is None:
            self._is_eager = True
            place, began = self._find_place(inputs), time.perf_counter()
            results = super().run(inputs, wrapper)
            _note_first_call(place.group, began)
        else:
            began = time.perf_counter()
            results = super().run(inputs, wrapper)
            place.group.run_seconds.append(time.perf_counter() - began)
        ended = time.perf_counter()
        if tally.keeps_samples and (node := results[0].grad_fn) is not None:
            # A checkpoint runs the forward pass twice, and an evaluation may never go backward.
            node.register_prehook(partial(_on_backward_pass, place, self.form.qkv_format))
        _count(place, ended)
        return results

    def forward(self, inputs: Inputs) -> Forward:
        """Count the call of an op or a context-parallel piece, unless `announce_again` has."""
        if self._is_eager or (self._place is not None and self.binding is not None):
            return super().forward(inputs)
        place, began = self._place, time.perf_counter()
        result = super().forward(inputs)
        if place is None:
            place = self._find_place(inputs)
            _note_first_call(place.group, began)
        self._count_both_passes(place)
        return result

    def announce_again(self, caller: ScopeMemory | None) -> bool:
        """Count an op's later calls, which may be replayed without reaching `forward`."""
        is_kept = super().announce_again(caller)
        if is_kept and not self._is_eager and self._place is not None:
            self._count_both_passes(self._place)
        return is_kept

    def _count_both_passes(self, place: _Place) -> None:
        _count(place, time.perf_counter())
        place.group.backward_passes += self.form.params.is_training

    def _find_place(self, inputs: Inputs) -> _Place:
        def find() -> _Place:
            with private.without_dispatch_modes(), torch.no_grad():
                return self._place_of(self.form.call_of(inputs))

        self._place = unrecorded(find)
        return self._place

    def _place_of(self, call: Call) -> _Place:
        if not self._is_eager:  # Ops and transforms ask for the LSE, whatever the program did.
            call = call._replace(params=replace(call.params, return_lse=False))
        entry = "compiled" if self.form.has_fixed_strides else _entry()
        shape, device = Shape.of(call.params), call.q.device
        row = tally.row_for(Kind.of(entry, call, self.decision), shape)
        group = row.group_for(shape)
        if tally.keeps_samples and group.sample is None:
            row.obstacle = row.obstacle or obstacle_to(call, self.decision)
            if not (row.obstacle or is_captured(device)):
                outline = samples.moved(samples.outline(call), torch.device("cpu"))
                kernels = [kernel for kernel, is_enabled in _KERNELS.items() if is_enabled()]
                group.sample = Sample(outline, self.decision, kernels)
        return _Place(row, group, math.prod(shape), device if call.q.is_cuda else None)


def count_derivative(backend: str, which: str, call: Call) -> None:
    """Add a JVP or a higher order to a row of its own."""
    kind = Kind.unrouted("autograd" if in_backward() else _entry(), call)
    reason = _WHY_UNFUSED if backend == "unfused" else WHY_FUSED_JVP
    kind = kind._replace(options=(*kind.options, which), backend=backend, reason=reason)
    row = tally.row_for(kind, shape := Shape.of(call.params))
    row.obstacle, tally.has_derivatives = _NOT_TIMED, True
    tally.note_call(row.group_for(shape), math.prod(shape))


def _entry() -> str:
    """Name the drop-in that the program called, which is the innermost one on the stack."""
    for frame in callers():
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_INTEGRATIONS):
            return module.removeprefix(_INTEGRATIONS).partition(".")[0]
    return "attention"


def _note_first_call(group: Group, began: float) -> None:
    group.first_calls += 1
    group.first_seconds += time.perf_counter() - began


def _count(place: _Place, since: float) -> None:
    tally.note_call(place.group, place.pairs)
    if place.probed is not None and tally.keeps_samples:
        tally.has_captures |= torch.cuda.is_current_stream_capturing()
        tally.pace.note_call((place.row, "forward"), place.probed, since)


@outside_graphs
def _on_backward_pass(place: _Place, qkv_format: str, grads: tuple[Tensor | None, ...]) -> None:
    began = time.perf_counter()
    tally.note_backward_pass(place.group)
    if place.probed is not None:
        tally.pace.note_call((place.row, "backward"), place.probed, began)
    if place.group.grad_out is None and grads[0] is not None:
        place.group.grad_out = samples.hollow(to_rows(grads[0], qkv_format))
