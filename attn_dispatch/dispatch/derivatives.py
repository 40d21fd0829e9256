"""Which kernels evaluate a `Derivative`. Those of the first order are fused."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.backends.contract import Forward
from attn_dispatch.backends.unfused.derivatives import Unfused
from attn_dispatch.core.call import Call
from attn_dispatch.core.derivative import CAPTURED, LSE, OUT, SINKS, Q, Step, Tensors, name_of
from attn_dispatch.core.features import features_of
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.plain import as_plain
from attn_dispatch.core.profiling import named_derivative
from attn_dispatch.core.recording import run_or_replay
from attn_dispatch.dispatch import sinks
from attn_dispatch.dispatch.form import Form, Inputs
from attn_dispatch.dispatch.passes import has_no_scores, on_device, with_lse
from attn_dispatch.dispatch.prepared import Prepared, device_state
from attn_dispatch.dispatch.select import select
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.reporting import announce
from attn_dispatch.selection.scope import Names, Scope, ScopeMemory, scoped_names
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import current_settings

JVP_FEATURES = frozenset(
    {"lengths", "packed", "paged", "padding_mask", "arbitrary_mask", "bias", "alibi", "softcap"}
    | {"sinks", "dropout", "deterministic", "lse", "score_mod", "mask_mod", "shared_prefix"}
)
"""With only these, one kernel gives the forward pass's results together with their tangents."""
_OF_THE_FORWARD_PASS = frozenset({"max_logit", "batch_invariant"})
"""These bear on no tangent, so the forward pass runs for them beside that kernel."""
_WIDEST_JVP_HEAD = 256
WHY_FUSED_JVP = "its kernel finds the output and its tangent in one pass"


@dataclass(frozen=True, kw_only=True)
class Routed(Unfused):
    """It chooses backends when it is evaluated, as only then is the size of the batch known."""

    plan_for: Callable[[Decision, Form, Inputs], Prepared]
    backend: Any
    """The `backend` argument."""
    scope: Names
    """The names of `use_backend` at the call, which a backward pass may have outlived."""
    caller: ScopeMemory | None = None
    decided: tuple[AttentionParams, Decision] | None = None
    """An ordinary forward pass has decided already, for as long as no `vmap` changes the batch."""
    rng_state: Tensor | None = None

    def evaluate(self, arguments: Tensors) -> Tensors:
        arguments = [as_plain("a tensor under a transform", x) for x in arguments]
        steps, call = self.steps, self.call_in(arguments)
        with (
            on_device(call.q),
            nullcontext() if self.scope == scoped_names() else Scope(self.scope),
        ):
            if not steps:
                return self._forward(call, self._decision(call, is_announced=True))
            if len(steps) == 1:
                first_order = self._jvp if steps[0].is_forward else self._backward
                return first_order(call, steps[0], arguments)
            return self._unfused(call, arguments)

    def _decision(self, call: Call, is_announced: bool = False) -> Decision:
        if self.decided is not None and self.decided[0] is call.params:
            return self.decided[1]
        backend, settings = self.dropped_by or self.backend, current_settings()
        if is_announced:
            return select(call, backend, settings, self.caller)
        return decide(call.params, Platform.current(call.q.device), settings, backend, "call")

    def _plan(self, call: Call, decision: Decision) -> Prepared:
        form = Form(with_lse(self.params), self.scale, mods=self.mods)
        return self.plan_for(decision, form, call.tensors)

    def _forward(self, call: Call, decision: Decision) -> Tensors:
        result = self._plan(call, decision).forward(call.tensors)
        return result.out, result.lse, result.max_logit

    def _backward(self, call: Call, step: Step, arguments: Tensors) -> Tensors:
        given = dict(zip(step.of, arguments[-step.added :], strict=True))
        saved = Forward(arguments[OUT], arguments[LSE], self.rng_state)
        grad_out = given[OUT] if OUT in given else torch.zeros_like(saved.out)
        plan = self._plan(call, self._decision(call))
        grads = plan.backward(call.tensors, saved, grad_out, given.get(LSE))
        return [
            getattr(grads, name_of(at)) if at < CAPTURED else grads.captured[at - CAPTURED]
            for at in step.by
        ]

    def _unfused(self, call: Call, arguments: Tensors) -> Tensors:
        results = super().evaluate(arguments)
        if not all(step.is_forward for step in self.steps):
            return results
        return *self._forward(call, self._decision(call, is_announced=True)), *results[Q:]

    def _jvp(self, call: Call, step: Step, arguments: Tensors) -> Tensors:
        decision = self._decision(call)
        if max(step.by) > SINKS or (name := _jvp_backend(call, decision)) is None:
            return self._unfused(call, arguments)
        given = dict(zip(step.by, arguments[-step.added :], strict=True))
        tangents = [
            given[at].to(arguments[at].dtype) if at in given else None for at in range(Q, SINKS + 1)
        ]
        form = Form(with_lse(self.params), self.scale, mods=self.mods)
        inputs, run = (*call.tensors, *tangents), partial(_fused_jvp, name, form, len(call.tensors))
        with named_derivative(name, "jvp", call):
            out, lse, *of_results = run_or_replay((name, "jvp", form), inputs, run, device_state)
        is_bound = decision.forced_by and decision.backend != name
        if is_bound or features_of(call) & _OF_THE_FORWARD_PASS:
            return *self._forward(call, self._decision(call, is_announced=True)), *of_results
        if decision.backend != name:
            decision = replace(decision, backend=name, why=WHY_FUSED_JVP, decided_by="rule")
        announce(decision, self.caller)
        return out, lse, None, *of_results


def _jvp_backend(call: Call, decision: Decision) -> str | None:
    """Name the backend whose kernel finds the tangents, or return None to leave them to unfused."""
    fits = call.k.element_size() > 1 and max(call.q.size(3), call.v.size(3)) <= _WIDEST_JVP_HEAD
    if not fits or has_no_scores(call) or features_of(call) - JVP_FEATURES - _OF_THE_FORWARD_PASS:
        return None
    if decision.backend in registry.WRITTEN_IN_TRITON and decision.forced_by:
        return decision.backend
    if decision.backend == "unfused" or not registry.has_triton(call.q.device):
        return "triton" if decision.backend == "triton" else None
    # To force a backend that has no forward mode binds only the two passes that it has.
    for name in ("hopper", "triton"):
        if all(reason.field == "backend" for reason in decision.rejected.get(name, ())):
            return name
    return None


def _fused_jvp(name: str, form: Form, count: int, *tensors: Any) -> Tensors:
    module = import_module(f"attn_dispatch.backends.{name}.jvp")
    call = form.call_of(tensors[:count])
    result, *tangents = module.jvp(call, module.Tangents(*tensors[count:]))
    result = result if call.sinks is None else sinks.absorb(call, result, call.sinks)
    return result.out, result.lse, *tangents
