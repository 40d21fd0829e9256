"""Running conformance cases in worker processes, which compile side by side and may crash."""

import faulthandler
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import Any, Literal, NamedTuple

import torch

from attn_dispatch.backends import registry
from attn_dispatch.core.memory import is_out_of_memory
from attn_dispatch.selection.decision import NoBackendError
from attn_dispatch.selection.platform import Platform
from attn_dispatch.testing import conformance
from attn_dispatch.testing.accuracy import Deviation
from attn_dispatch.testing.calls import latest_backends
from attn_dispatch.testing.cases import REALISTIC, Case
from attn_dispatch.testing.inputs import Inputs

_QUICK_REFUSALS = 3
_ROUTED_LENGTH = 1536
_PATIENCE_SECONDS = 600
_NOTE_LENGTH = 400
_TURNS = 2
"""The second turn runs new values through the plan that the first left, as a model's steps do."""


class Check(NamedTuple):
    backend: str | None
    """None leaves the choice to the routing, which may pair two backends."""
    case: Case
    device: str
    sizes: dict[str, int]
    beside_sdpa: bool = False
    """PyTorch's own SDPA runs the same call, and neither may disturb the other."""

    @property
    def measure(self) -> Callable[[str | None, Inputs], list[Deviation]]:
        if self.beside_sdpa:
            return conformance.deviations_beside_sdpa
        if "tangents" in self.case.features:
            return conformance.deviations_of_tangents
        if self.case.values == "dominant_key" and "is_training" in self.case.features:
            return conformance.deviations_with_dominant_key
        return conformance.deviations

    def script(self) -> str:
        """Write a program that repeats this check, and fails if the answer is wrong."""
        fields = "".join(f"    {name}={value!r},\n" for name, value in self.case._asdict().items())
        sizes = "".join(f"{name}={size}, " for name, size in self.sizes.items()) + "turn=turn"
        call = f"conformance.{self.measure.__name__}({self.backend!r}, inputs)"
        return (
            "import torch\n"
            "from attn_dispatch.testing import conformance\n"
            "from attn_dispatch.testing.cases import Case\n\n"
            f"device = torch.device({self.device!r})\n"
            f"case = Case(\n{fields})\n"
            "found = []\n"
            f"for turn in range({_TURNS}):\n"
            "    # inputs.arguments are those of attn_dispatch.attention()\n"
            f"    inputs = conformance.inputs_for({self.backend!r}, case, device, {sizes})\n"
            f"    found += {call}\n"
            'print(*found, sep="\\n")\n'
            "raise SystemExit(not all(deviation.is_acceptable for deviation in found))\n"
        )


class Verdict(NamedTuple):
    status: Literal["pass", "refused", "WRONG", "untested"]
    """A kernel that raises, crashes or hangs is WRONG too. Untested is for want of memory."""
    note: str = ""
    suspects: tuple[str, ...] = ()
    spoils_process: bool = False


def checks_for(backend: str, platform: Platform, seed: int, quick: bool) -> list[Check]:
    claimed = conformance.claimed_cases(backend, platform, seed, quick)
    refused = conformance.refused_cases(backend, platform, seed)
    cases = claimed + refused[: _QUICK_REFUSALS if quick else None]
    checks = [Check(backend, case, str(platform.local_device), {}) for case in cases]
    checks += kernel_checks(backend, platform, seed)
    return checks + realistic_checks(backend, platform, seed, quick)


def kernel_checks(backend: str, platform: Platform, seed: int) -> list[Check]:
    """Return a call for each of our own kernels that drawn cases reach seldom or never."""
    if backend not in registry.WRITTEN_IN_TRITON:
        return []
    is_gpu, device = platform.device != "cpu", str(platform.local_device)
    dtype = "bfloat16" if is_gpu else "float16"
    train = Case(dtype, "bshd", "dense", "causal", "either", "gqa", "equal", (128, 128), "sliced")
    step = train._replace(diagonal="bottom_right", lengths="more_keys")
    packed = step._replace(qkv_format="thd", sequences="packed")
    latent = packed._replace(heads="mqa", head_dims=(576, 512))
    biased = train._replace(head_dims=(64, 64), bias_shape="11ss")
    # Sequences, keys and queries. The batch-invariant calls have several segments of keys.
    calls = (
        (packed._replace(features=("paged",)), 4, 1536, 300),
        (packed._replace(features=("paged", "few_queries", "shared_prefix")), 4, 1536, 4),
        (latent._replace(features=("paged", "few_queries", "latent")), 4, 1536, 4),
        (step._replace(features=("batch_invariant",)), 1, 4500, 300),
        (step._replace(features=("batch_invariant", "few_queries")), 1, 4500, 4),
        (train._replace(features=("tangents",)), 1, 600, 600),
        (train._replace(head_dims=(256, 256)), 1, 1400, 1400),
        (biased._replace(features=("is_training", "bias", "bias_grad")), 2, 300, 300),
    )
    shrink = 1 if is_gpu else 16
    return [
        Check(
            backend,
            case._replace(seed=3 * seed + 1),  # A multiple of 3 would claim a wrong prefix.
            device,
            {"batch_size": batch, "longest": keys // shrink, "shortest": max(queries // shrink, 4)},
        )
        for case, batch, keys, queries in calls
        if not conformance.objections(backend, case, platform)
    ]


def realistic_checks(
    backend: str | None, platform: Platform, seed: int, quick: bool
) -> list[Check]:
    """Return long calls on realistic values, and on a GPU one beside PyTorch's own SDPA.

    With `quick`, each kind of call gets only one kind of values.
    """
    is_gpu, device = platform.device != "cpu", str(platform.local_device)
    shrink = 1 if is_gpu else 64 if backend == "triton" else 8  # the interpreter is very slow
    dtype = "bfloat16" if is_gpu and platform.sm not in range(1, 80) else "float16"
    train = Case(
        dtype, "bshd", "dense", "causal", "either", "mha", "equal", (128, 128), "contiguous"
    )
    infer = train._replace(mask="none", lengths="more_keys", features=())
    fp8 = infer._replace(qkv_dtype="float8_e4m3fn")
    # Keys and queries. cuDNN takes FP8 only up to 1,023 keys.
    calls = (
        (fp8, 65536, 128),
        (train, 2048, 2048),
        (infer, 65536, 4),
        (fp8, 1000, 128),
        (infer, 65536, 128),
    )
    checks = [
        Check(
            backend,
            case._replace(values=values, seed=seed),
            device,
            {"batch_size": 1, "longest": keys // shrink, "shortest": max(queries // shrink, 4)},
        )
        for number, (case, keys, queries) in enumerate(calls)
        for values in ([REALISTIC[number % len(REALISTIC)]] if quick else REALISTIC)
    ]
    if is_gpu:
        sizes = {"longest": _ROUTED_LENGTH, "shortest": _ROUTED_LENGTH}
        checks.append(Check(backend, train._replace(seed=seed), device, sizes, beside_sdpa=True))
    return [
        x for x in checks if not (backend and conformance.objections(backend, x.case, platform))
    ]


def routed_checks(platform: Platform, seed: int, quick: bool) -> list[Check]:
    """Return common calls, which on a GPU are large, as only those get the fastest kernels."""
    common = Case(
        "bfloat16", "bshd", "dense", "causal", "either", "gqa", "equal", (64, 64), "sliced"
    )
    changes: list[dict[str, Any]] = [
        {},
        {"head_dims": (128, 128), "features": ("is_training", "sinks", "sinks_grad")},
        {"head_dims": (128, 128), "qkv_format": "thd", "sequences": "packed"},
        {"head_dims": (256, 256), "sequences": "padded"},
    ]
    cases = [common._replace(**change, seed=seed) for change in changes]
    sizes = {"longest": _ROUTED_LENGTH} if platform.device == "cuda" else {}
    checks = [Check(None, case, str(platform.local_device), sizes) for case in cases]
    return checks + realistic_checks(None, platform, seed, quick)


def run_checks(checks: Sequence[Check], jobs: int) -> Iterator[Verdict]:
    """Yield the verdicts in order. A worker that a kernel has crashed is replaced."""
    workers: dict[int, ProcessPoolExecutor] = {}

    def run(check: Check) -> Verdict:
        thread = threading.get_ident()
        if thread not in workers:
            workers[thread] = ProcessPoolExecutor(1, get_context("spawn"), _prepare_worker)
        try:
            verdict = workers[thread].submit(_judge, check).result()
        except BrokenProcessPool:
            verdict = Verdict("WRONG", "the process died or hung", spoils_process=True)
        if verdict.spoils_process:
            workers.pop(thread).shutdown()
        return verdict

    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(run, checks)
    finally:
        threads.shutdown(cancel_futures=True)
        for _ in ThreadPoolExecutor(jobs).map(ProcessPoolExecutor.shutdown, workers.values()):
            pass


def _prepare_worker() -> None:
    os.dup2(2, 1)  # what a library prints must not mix with the results
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def _judge(check: Check) -> Verdict:
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    backend, device = check.backend, torch.device(check.device)
    try:
        for turn in range(_TURNS):
            inputs = conformance.inputs_for(backend, check.case, device, **check.sizes, turn=turn)
            found = check.measure(backend, inputs)
            if faults := [str(deviation) for deviation in found if not deviation.is_acceptable]:
                return Verdict("WRONG", "; ".join(faults), latest_backends())
    except NoBackendError as error:
        reasons = error.decision.rejected[backend] if backend else [error.decision.why]
        return Verdict("refused", "; ".join(map(str, reasons)))
    except Exception as error:  # whatever else a kernel raises is a finding
        if is_out_of_memory(error):
            note = "out of memory: try fewer --jobs"
            return Verdict("untested", note, spoils_process=not _still_works(device))
        note = " ".join(f"{type(error).__name__}: {error}".split())[:_NOTE_LENGTH]
        return Verdict("WRONG", note, latest_backends(), not _still_works(device))
    finally:
        faulthandler.cancel_dump_traceback_later()
    return Verdict("pass", "" if backend else " + ".join(latest_backends()))


def _still_works(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device))
    except RuntimeError:
        return False
