"""Checking and timing each pass of the backends that could serve a call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from attn_dispatch.backends import registry
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.core.memory import is_out_of_memory
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.precision import widened
from attn_dispatch.core.timing import Step, device_ms, host_us
from attn_dispatch.core.torch_compat import private
from attn_dispatch.dispatch.form import Form
from attn_dispatch.dispatch.prepared import Prepared
from attn_dispatch.dispatch.tuning import samples
from attn_dispatch.selection import matrix
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.profile import Measurement, condition_for
from attn_dispatch.selection.routing import preference
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import Settings
from attn_dispatch.selection.traits import facts_of, traits_of

REPEATS = 7
_HOST_SHARE = 0.5
"""In a model the host also runs ahead under other kernels, so only this much of its time counts."""
_HEAD_START_MS = 1
"""More than the host takes for a pass."""
_RESULTS = ("out", "dq", "dk", "dv", "dbias", "dsinks")
_REFUSED = "refused: "
_NOTE_LENGTH = 300


class Trial(NamedTuple):
    backend: str
    forward_us: float | None = None
    backward_us: float | None = None
    fault: str = ""
    """Why it was not timed."""

    @property
    def has_failed(self) -> bool:
        return bool(self.fault) and not self.fault.startswith(_REFUSED)


def candidates(params: AttentionParams, platform: Platform, settings: Settings) -> list[str]:
    """Return the backends among which a profile may choose, if there are any to compare."""
    traits, available = traits_of(params), decide(params, platform, settings).available
    is_settled = available[0] in preference(facts_of(traits, platform), settings.routes).settled
    if is_settled or not traits.flops:
        return []
    # With dropout or determinism a change of length is not allowed to change the backend.
    lengths_may_vary = traits.varying_seqlens or traits.dropout or traits.deterministic
    unfit = "triton" if platform.device == "cpu" else "unfused"
    return [
        name
        for name in available
        if name in registry.BUILT_IN
        and name != unfit
        and not (lengths_may_vary and matrix.capabilities(name).plan_per_shape)
    ]


def measure(
    outline: Call,
    device: torch.device,
    names: Sequence[str],
    repeats: int = REPEATS,
    checks: bool = True,
) -> list[Trial]:
    """Check and time each backend, unseen by modes, autocast and the random generators."""
    draws = device.type == "cuda" and outline.params.attention_dropout  # as the vendors' kernels do
    with (
        private.without_dispatch_modes(),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        _keeping_random_state(device) if draws else nullcontext(),
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        sample = _Sample(outline, torch.Generator(device).manual_seed(0), checks)
        steps, faults = dict[tuple[str, int], Step](), dict[str, str]()
        for name in names:
            try:
                faults[name] = sample.refusal_of(name) or sample.fault_of(name)
                steps |= {} if faults[name] else sample.steps_of(name)
            except Exception as error:  # one backend's failure must not cost the others their turn
                if is_out_of_memory(error):
                    raise  # the others' times alone would rank it last for good
                faults[name] = f"{type(error).__name__}: {error}"[:_NOTE_LENGTH]
        timings = device_ms(steps, device, repeats, _HEAD_START_MS)
        costs = {key: _cost(steps[key], ms, device) for key, ms in timings.items()}
    return [Trial(x, costs.get((x, 0)), costs.get((x, 1)), faults[x]) for x in names]


def _cost(step: Step, ms: float, device: torch.device) -> float:
    host = host_us(step, device) if ms < _HEAD_START_MS else None
    return round(max(ms * 1e3, _HOST_SHARE * (host or 0), 0.1), 1)


def measurement_of(params: AttentionParams, trials: Sequence[Trial]) -> Measurement | None:
    """Return the profile's entry for these trials, or None if no backend was right."""
    forward = {trial.backend: trial.forward_us for trial in trials if trial.forward_us}
    backward = {trial.backend: trial.backward_us for trial in trials if trial.backward_us}
    if not forward:
        return None
    when, failed = condition_for(traits_of(params)), tuple(x.backend for x in trials if x.fault)
    return Measurement(when=when, forward=forward, backward=backward, failed=failed)


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    """Restore the GPU's generator. `fork_rng` would also rewind the CPU's under other threads."""
    state = torch.cuda.get_rng_state(device)
    try:
        yield
    finally:
        torch.cuda.set_rng_state(state, device)


class _Sample:
    def __init__(self, outline: Call, generator: torch.Generator, checks: bool) -> None:
        params = replace(outline.params, is_training=traits_of(outline.params).is_training)
        call = samples.drawn(outline._replace(params=params), generator)
        # No two backends drop the same weights, so answers are compared without dropout.
        self.checked = call._replace(params=replace(params, attention_dropout=0.0))
        seed = torch.randint(2**62, (4,), generator=generator, device=generator.device)
        self.timed = call._replace(seed=seed) if params.attention_dropout else call
        self.grad_out = samples.random_like(empty_rows(outline.q, call.v.size(3)), generator)
        self.expected = self._results("unfused") if checks else ()

    def refusal_of(self, name: str) -> str:
        refusal = registry.load(name).refusal(self.timed.params)
        return _REFUSED + refusal if refusal else ""

    def fault_of(self, name: str) -> str:
        if not self.expected:
            return ""
        q = self.checked.q
        dtype = q.dtype if matrix.capabilities(name).rounds_to_fp8 else self.checked.out_dtype
        eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)  # TF32 may be on
        results = zip(_RESULTS, self._results(name), self.expected, strict=False)
        wrong = [what for what, x, right in results if not _is_near(x, right, eps)]
        return f"wrong {', '.join(wrong)}" if wrong else ""

    def steps_of(self, name: str) -> dict[tuple[str, int], Step]:
        call = self.timed
        passes = Prepared(Form(call.params, call.scale), name, name)
        steps: list[Step] = [partial(passes.forward, call.tensors)]
        if call.params.is_training:
            saved = passes.forward(call.tensors)
            steps.append(partial(passes.backward, call.tensors, saved, self.grad_out, None))
        for step in steps:
            step()
        return {(name, number): step for number, step in enumerate(steps)}

    def _results(self, name: str) -> tuple[Tensor | None, ...]:
        call = self.checked
        passes = Prepared(Form(call.params, call.scale), name, name)
        saved = passes.forward(call.tensors)
        if not call.params.is_training:
            return (saved.out,)
        *grads, _deltas, _captured = passes.backward(call.tensors, saved, self.grad_out, None)
        return saved.out, *grads


def _is_near(result: Tensor | None, right: Tensor | None, eps: float) -> bool:
    """Compare the worst element and the whole, as most rows are far smaller than the largest."""
    if result is None or right is None:
        return right is None
    error, right = widened(result) - right, widened(right)
    worst, whole = vector_norm(error, torch.inf), vector_norm(error)
    is_near = worst <= 4 * eps * vector_norm(right, torch.inf) and whole <= 2 * eps * right.norm()
    return bool(is_near or worst <= 1e-5)
