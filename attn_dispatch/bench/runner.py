"""Running one workload through every contender."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench import flashinfer_peer, peers
from attn_dispatch.bench.checking import Checker, leaves_of, oracle_bytes
from attn_dispatch.bench.cudnn_peer import cudnn_graphs
from attn_dispatch.bench.peers import Attend, Peer, UnsupportedError
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.core.memory import require_memory
from attn_dispatch.core.plan_cache import forget_plans
from attn_dispatch.core.timing import Step, copy_bandwidth, device_ms, host_us, peak_mib, wall_ms
from attn_dispatch.functional import attention
from attn_dispatch.selection.decision import NoBackendError
from attn_dispatch.selection.history import forget_shapes
from attn_dispatch.testing.accuracy import DIFFERENTIABLE, evaluate
from attn_dispatch.testing.calls import latest_backends

DISPATCHER, SDPA = "dispatcher", "peer:sdpa"
FLEX: dict[str, Peer] = {"peer:flex": peers.flex, "peer:flex_flash": peers.flex_flash}
FLASHINFER: dict[str, Peer] = {
    "peer:flashinfer": flashinfer_peer.flashinfer,
    "peer:flashinfer_fa2": flashinfer_peer.flashinfer_fa2,
    "peer:flashinfer_fa3": flashinfer_peer.flashinfer_fa3,
}
PEERS: dict[str, Peer] = {
    SDPA: peers.sdpa,
    **FLEX,
    "peer:fa2": peers.fa2,
    "peer:fa4": peers.fa4,
    "peer:cudnn": cudnn_graphs,
    **FLASHINFER,
}


@dataclass
class Result:
    contender: str
    status: str = "ok"
    """The status is ok, unsupported, wrong or error. Only an answer that is ok gets timed."""
    note: str = ""
    forward_ms: float | None = None
    total_ms: float | None = None
    """The time of both passes, or for inference that of the forward pass."""
    host_us: float | None = None
    tflops: float | None = None
    peak_mib: float | None = None
    vs_best_peer: float | None = None
    """The fastest peer's time over this one's: above 1 is faster."""
    vs_copy: float | None = None
    """A decode step's rate of reading the cache, over the bandwidth of a plain copy."""
    wall_ms: float | None = None
    """The time per call of calls made back to back, in which the host counts too."""
    wall_vs_sdpa: float | None = None
    """SDPA's wall time over this one's."""

    @property
    def is_our_failure(self) -> bool:
        if self.contender == DISPATCHER:
            return self.status != "ok"
        return self.contender not in PEERS and self.status in ("wrong", "error")


def run_workload(
    workload: Workload,
    contenders: Sequence[str],
    device: torch.device,
    repeats: int,
    report_stage: Callable[[str], None],
) -> list[Result]:
    report_stage("oracle")
    forget_shapes()  # each workload stands for a program of its own
    forget_plans()
    if device.type == "cuda" and not FLEX.keys().isdisjoint(contenders):
        torch.compiler.reset()  # Each workload recompiles, and past a limit Dynamo runs eagerly.
    require_memory(workload.input_bytes() + oracle_bytes(workload), device)
    arguments = workload.arguments(device)
    checker = Checker(workload, arguments)
    results = {name: Result(name) for name in contenders}
    steps: dict[tuple[str, str], Step] = {}
    for name, result in results.items():
        report_stage(f"checking {name}")
        if attend := _admit(result, workload, arguments, checker):
            step = partial(_step, attend, *leaves_of(checker.inputs, workload.train))
            steps[name, "total"] = partial(step, checker.grad_out)
            if workload.train:
                steps[name, "forward"] = partial(step, None)

    report_stage("timing")
    timings = device_ms(steps, device, repeats)
    totals = {name: timings[name, "total"] for name in results if (name, "total") in timings}
    best_peer = min((totals[name] for name in PEERS if name in totals), default=None)
    walls = wall_ms({name: steps[name, "total"] for name in totals}, device, repeats)
    for name, total in totals.items():
        result = results[name]
        result.forward_ms, result.total_ms = timings.get((name, "forward"), total), total
        result.wall_ms = walls[name]
        result.wall_vs_sdpa = walls[SDPA] / walls[name] if SDPA in walls else None
        result.host_us = host_us(steps[name, "total"], device)
        result.tflops = workload.flops() / total / 1e9
        result.peak_mib = peak_mib(steps[name, "total"], device)
        result.vs_best_peer = best_peer and best_peer / total
        if workload.is_decoding:
            result.vs_copy = workload.cache_bytes() / (total / 1e3) / copy_bandwidth(device)
    return list(results.values())


def _admit(
    result: Result, workload: Workload, arguments: dict[str, Any], checker: Checker
) -> Attend | None:
    """Return the contender's function if its answer is right, or else note why in `result`."""
    name = result.contender
    build = PEERS.get(name, partial(_ours, None if name == DISPATCHER else name))
    try:
        # No oracle knows a kernel's random mask, so the check runs without dropout.
        attend = build(workload.model_copy(update={"dropout": 0.0}), arguments)
        if faults := checker.faults(attend, is_peer=name in PEERS):
            result.status, result.note = "wrong", "; ".join(map(str, faults))
            return None
        if workload.dropout:
            attend = build(workload, arguments)
            evaluate(attend, checker.inputs, checker.grad_out)
    except NoBackendError as error:
        reasons = error.decision.rejected.get(name, [error.decision.why])
        result.status, result.note = "unsupported", "; ".join(map(str, reasons))
    except (UnsupportedError, ImportError) as error:
        result.status, result.note = "unsupported", str(error)
    except Exception as error:  # one contender's crash must not cost the others their numbers
        result.status, result.note = "error", f"{type(error).__name__}: {error}"[:300]
    else:
        if name == DISPATCHER:
            result.note = " + ".join(latest_backends())
        return attend
    return None


def _ours(backend: str | None, workload: Workload, arguments: dict[str, Any]) -> Attend:
    if backend == "triton" and arguments["q"].is_cpu:
        raise UnsupportedError("needs a GPU")
    fixed = {name: value for name, value in arguments.items() if name not in DIFFERENTIABLE}
    return partial(attention, **fixed, dropout_p=workload.dropout, backend=backend)


def _step(
    attend: Attend, inputs: dict[str, Any], leaves: list[Tensor], grad_out: Tensor | None
) -> None:
    out = attend(**inputs)
    if grad_out is not None:
        torch.autograd.grad(out, leaves, grad_out)
