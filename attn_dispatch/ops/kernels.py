"""What the ops do when they run. Each finds its plan then, so a graph is tied to no backend."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.backends.contract import Forward
from attn_dispatch.core.recording import as_step
from attn_dispatch.core.request import Request, Trained
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.transforms import any_has_tangent_in_op
from attn_dispatch.core.tracing import is_captured
from attn_dispatch.dispatch.form import Inputs, position_of, with_seed
from attn_dispatch.dispatch.plan import Plan, checked_inputs, plan_for, plan_for_inputs
from attn_dispatch.ops import schema
from attn_dispatch.ops.schema import Context, Results
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.scope import Scope, ScopeMemory, scoped_names
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import current_settings

R = TypeVar("R")

_HIDDEN = position_of("hidden")
_NO_SCOPE = nullcontext()
_IN_THE_NOTE = -1
"""It fills the op's dropout state where the real one is another package's, kept in a `_Note`."""


class _Note(NamedTuple):
    """What a forward pass knew, kept on the host so that reading it costs no sync."""

    trained: Trained
    plan: Plan
    rng_state: Tensor | None
    """A state is kept here only if it is on the host, or another package's, of any shape.

    Any other would stay alive in the memory pool of a CUDA graph.
    """


_NOTE = "attn_dispatch_note"
"""This attribute of the LSE's storage holds it. After a copy, the backward op decides anew."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.watchers: list[Any] = []
        """Each has an `on_op` method, which is called whenever a forward op runs."""


thread = _Thread()


def forward(request: Request, context: Context) -> Results:
    """Run the forward pass of the request's plan, and leave that plan for the backward op."""
    trained = Trained.of(context.trained)
    plan, inputs = choose(
        context.scope, context.caller, lambda caller: plan_for(request, caller, trained)
    )
    results, rng_state = run_forward(plan, inputs, context)
    leave_note(results[1], trained, plan, rng_state)
    return results


def choose(scope: str | None, token: int | None, find: Callable[..., R], *arguments: Any) -> R:
    """Begin a forward op: return `find(caller, *arguments)`, under the overrides of its context."""
    for watcher in thread.watchers:
        watcher.on_op()
    caller = ScopeMemory.of(token)
    if not scope and caller is not None and caller.has_no_scope():
        return find(caller, *arguments)
    with _scope(scope, caller):
        return find(caller, *arguments)


def run_forward(
    plan: Plan, inputs: Inputs, context: Context
) -> tuple[tuple[Tensor, Tensor, Tensor | None, Tensor | None], Tensor | None]:
    """Return the forward op's results, and the dropout state if the note must hold it."""
    out, lse, rng_state, max_logit, _, _ = plan.forward(_for_op(inputs, context))
    name = plan.backends[0]
    is_noted = rng_state is not None and (rng_state.is_cpu or name not in registry.BUILT_IN)
    packed = None if context.seed is None else _packed_state(name, context.seed, rng_state)
    return (out, lse, max_logit, packed), rng_state if is_noted else None


def leave_note(lse: Tensor, trained: Trained, plan: Plan, rng_state: Tensor | None) -> None:
    setattr(lse.untyped_storage(), _NOTE, _Note(trained, plan, rng_state))


def replayable_plan(lse: Tensor, trained: Trained) -> Plan | None:
    """Return the noted plan, if it and the arguments' signature decide all that `backward` does."""
    note = getattr(lse.untyped_storage(), _NOTE, None)
    plan = _noted_plan(note, trained)
    return plan if plan and plan.binding and note and note.rng_state is None else None


def backward(
    given: Sequence[Any], request: Request, context: Context, is_followed: bool = False
) -> Results:
    """Run the backward pass of the forward op's plan, or decide anew if that cannot be found."""
    grad_out, grad_lse, out, lse, packed = given
    note = getattr(lse.untyped_storage(), _NOTE, None)
    packed = None if context.seed is None else packed
    plan, inputs = _backward_plan(request, context, note, packed)
    rng_state = None if packed is None else _unpacked_state(plan.backends[1], packed, note)
    saved = Forward(out, lse, rng_state)
    if is_followed:
        grads = plan.followed_backward(inputs, saved, (grad_out, grad_lse))
        extras = grads[3:]
    else:
        grads = found = plan.backward(inputs, saved, grad_out, grad_lse)
        extras = found.bias, found.sinks, *found.captured
    pairs = zip(extras, schema.trained_extras(request, context), strict=True)
    return *grads[:3], *(
        None if x is None or grad is None else grad.reshape(x.shape).contiguous()
        for grad, x in pairs
    )  # fmt: skip


def _backward_plan(
    request: Request, context: Context, note: _Note | None, rng_state: Tensor | None
) -> tuple[Plan, Inputs]:
    trained = Trained.of(context.trained)
    plan = _noted_plan(note, trained)
    # Views would take the layouts of the forward pass for granted, which offloading can change.
    if plan and plan.binding and not plan.binding.makes_views:
        return plan, _for_op(plan.binding.bind(request), context)
    settings = current_settings()
    with _scope(context.scope, ScopeMemory.of(context.caller)):
        form, inputs = checked_inputs(request, trained, settings)
        inputs = _for_op(inputs, context)
        if plan is None:
            drew = None if rng_state is None else _dropout_backend(rng_state, note)
            platform = Platform.current(request.q.device)
            decision = decide(form.params, platform, settings, drew or request.backend, "call")
            plan = plan_for_inputs(decision, form, inputs)
    return plan, inputs


def _noted_plan(note: _Note | None, trained: Trained) -> Plan | None:
    """Return the forward op's plan, if it is for training these tensors."""
    if note is None or note.trained != trained:
        return None
    return note.plan if note.plan.decision.backward_backend else None


def _for_op(inputs: Inputs, context: Context) -> Inputs:
    if (hidden := inputs[_HIDDEN]) is not None:
        # Compiled code refills its buffers with no version bump, so nothing may be kept of a mask.
        inputs = *inputs[:_HIDDEN], as_step(Tensor.detach, hidden), *inputs[_HIDDEN + 1 :]
    return inputs if context.seed is None else with_seed(inputs, context.seed)


def _scope(scope: str | None, caller: ScopeMemory | None) -> AbstractContextManager[None]:
    """Enter the traced `use_backend` block, if it was opened in the graph or this recomputes."""
    if scope is not None:
        names = tuple(scope.split(",")) if scope else ()
        if names != scoped_names():
            return Scope(names)
    return caller.recall() if caller else _NO_SCOPE


def _dropout_backend(rng_state: Tensor, note: _Note | None) -> str | None:
    """Return the backend that drew the mask. Only it can repeat that, whatever is forced by now."""
    if note is not None:
        return note.plan.decision.backend
    if is_captured(rng_state.device):
        return None
    return registry.names()[int(rng_state[-1])]


def _packed_state(name: str, seed: Tensor, state: Tensor | None) -> Tensor:
    packed = seed.new_full((schema.RNG_WORDS,), registry.names().index(name))
    if state is not None and name in registry.BUILT_IN:
        packed[:-1].copy_(state, non_blocking=True)
    elif state is not None:
        packed[:-1] = _IN_THE_NOTE
    return packed


def _unpacked_state(name: str, packed: Tensor, note: _Note | None) -> Tensor | None:
    if note is not None and (note.rng_state is not None or name not in registry.BUILT_IN):
        return note.rng_state
    message = f"{name} cannot repeat the dropout of a graph whose saved tensors were copied"
    if note is None:
        private.assert_on_device(packed[-1] == registry.names().index(name), message)
    if name in registry.BUILT_IN:
        return packed[:-1]
    if packed[0] == _IN_THE_NOTE:
        raise RuntimeError(message)
    return None


def refuse_duals(arguments: Iterable[Any]) -> None:
    """Refuse tangents that the graph's tracer did not see, as the ops would drop them."""
    if any_has_tangent_in_op(arguments):
        raise NotImplementedError(
            "attention takes no dual tensors that were made outside its compiled or exported "
            "graph; use torch.func.jvp, or call the eager model"
        )
