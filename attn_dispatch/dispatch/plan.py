"""Plans: the checks, the selection and the host's work, done once for all calls of a signature."""

from typing import cast

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward
from attn_dispatch.core.call import Call
from attn_dispatch.core.derivative import Tensors
from attn_dispatch.core.plain import plain_request
from attn_dispatch.core.plan_cache import find, forget_plans, keep
from attn_dispatch.core.request import Request, Trained, trained_in
from attn_dispatch.core.signature import State, read_state, signature_of
from attn_dispatch.core.torch_compat.autograd import in_backward
from attn_dispatch.dispatch import followed_backward
from attn_dispatch.dispatch.binding import Binding, binding_of
from attn_dispatch.dispatch.derivatives import Routed
from attn_dispatch.dispatch.describe import describe
from attn_dispatch.dispatch.form import Form, Inputs
from attn_dispatch.dispatch.passes import with_lse
from attn_dispatch.dispatch.prepared import Prepared, device_state
from attn_dispatch.dispatch.select import is_provisional, select
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.history import CALLS_UNTIL_STEADY, seqlens_vary
from attn_dispatch.selection.reporting import announce
from attn_dispatch.selection.scope import ScopeMemory, may_be_recomputed, scoped_names
from attn_dispatch.selection.settings import Settings, current_settings

_WITH_OWN_MASK = "with its own mask"


class Plan(Prepared):
    """A decision, and the prepared passes of its backends."""

    __slots__ = ("binding", "calls_until_steady", "decision")

    def __init__(self, decision: Decision, form: Form, binding: Binding | None = None) -> None:
        name = cast(str, decision.backend)
        super().__init__(form, name, decision.backward_backend or name)
        self.decision, self.binding = decision, binding
        self.calls_until_steady = CALLS_UNTIL_STEADY if form.params.varying_seqlens else -1
        """Varying lengths count as steady after this many more calls. A negative never ends."""

    def announce_again(self, caller: ScopeMemory | None) -> bool:
        """Count and announce one more call, or return False if it has to be decided anew."""
        # A recompute must keep the kernel of its forward pass.
        if self.calls_until_steady == 1 and not (may_be_recomputed() or in_backward()):
            return False
        self.calls_until_steady -= 1
        announce(self.decision, caller)
        return True

    def followed_backward(self, inputs: Inputs, saved: Forward, grads: Tensors) -> Tensors:
        """Run the backward pass such that it can be differentiated or mapped in turn."""
        form, (name, backward_name) = self.form, self.backends
        forward = Routed(
            form.params, form.scale, form.mods, len(inputs), steps=(),
            dropped_by=name if form.params.attention_dropout else None,
            plan_for=plan_for_inputs, decided=(form.params, self.decision),
            backend=backward_name if self.decision.forced_by else None, scope=(),
        )  # fmt: skip
        return followed_backward.gradients(forward, form, inputs, saved, grads)


_plan_type = Plan


def make_plans_as(kind: type[Plan]) -> None:
    """Make all later plans of this subclass, through which `attn-dispatch run` sees each call."""
    global _plan_type
    _plan_type = kind
    forget_plans()


def plan_for(
    request: Request,
    caller: ScopeMemory | None = None,
    trained: Trained | None = None,
    has_own_mask: bool = False,
) -> tuple[Plan, Inputs]:
    """Return the plan and the checked inputs of a normalized request, and announce the decision.

    An op passes `trained`, and an eager call does not, so the two never share a plan. An op's plan
    always gives the LSE, as its graph may yet be trained. `Form` explains `has_own_mask`.
    """
    kind = _WITH_OWN_MASK if has_own_mask else trained
    if (plan := find(kind, request, selection_state)) is not None:
        inputs = plan.binding.bind(request)
        if plan.announce_again(caller):
            return plan, inputs
        # The history has not seen the plan's calls. Once it has, the decision may be another.
        call = plan.form.call_of(inputs)
        seqlens_vary(call.q.shape, call.k.shape, CALLS_UNTIL_STEADY)

    state = selection_state(request.q)  # Another thread may change it while this one selects.
    settings = cast(Settings, state[current_settings])
    call, form, inputs = _described(request, trained, settings)
    form = form._replace(has_own_mask=has_own_mask)
    decision = select(call, request.backend, settings, caller)
    may_skip_checks = not settings.check and not is_provisional(call, settings)
    if may_skip_checks and signature_of(request) and (binding := binding_of(call, request)):
        return keep(kind, request, state, _plan_type(decision, form, binding)), inputs
    return plan_for_inputs(decision, form, inputs), inputs


def plan_for_inputs(decision: Decision, form: Form, inputs: Inputs) -> Plan:
    """Return the plan of a call that is checked and decided, such as a context-parallel piece."""
    # Decisions are cached, and the plan keeps this one alive.
    kind = id(decision), form
    found = find(kind, inputs, device_state)
    return found or keep(kind, inputs, device_state(inputs[0]), _plan_type(decision, form))


def checked_inputs(request: Request, trained: Trained, settings: Settings) -> tuple[Form, Inputs]:
    """Return the form and the inputs for a backward op, which must not announce a decision."""
    if (plan := find(kind=trained, values=request, state_of=selection_state)) is not None:
        return plan.form, plan.binding.bind(request)
    return _described(request, trained, settings)[1:]


def _described(
    request: Request, trained: Trained | None, settings: Settings
) -> tuple[Call, Form, Inputs]:
    request, is_op = plain_request(request), trained is not None
    call = describe(request, trained or trained_in(request), settings)
    params = with_lse(call.params) if is_op else call.params
    form = Form(params, call.scale, request.qkv_format, has_fixed_strides=is_op, mods=call.mods)
    return call, form, (request.q, request.k, request.v, *call.tensors[3:])


def selection_state(q: Tensor) -> State:
    """Read all that the checks and the selection go by, besides the request."""
    is_deterministic = torch.are_deterministic_algorithms_enabled
    return {**read_state(current_settings, scoped_names, is_deterministic), **device_state(q)}
