"""What the lean ops do when they run: they replay the released ops' kernels whole.

The replays are kept in the cache of plans under the ops' own arguments, so a later call need not
even unpack those.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from attn_dispatch.core.plan_cache import find, keep
from attn_dispatch.core.profiling import named
from attn_dispatch.core.recording import Recording, run_or_replay
from attn_dispatch.core.signature import signature_of
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import may_have_tangents
from attn_dispatch.dispatch.form import Inputs
from attn_dispatch.dispatch.plan import Plan, plan_for, selection_state
from attn_dispatch.dispatch.prepared import device_state
from attn_dispatch.ops import kernels
from attn_dispatch.ops.call_site import CallSite, call_site_of
from attn_dispatch.ops.schema import Context, Results
from attn_dispatch.selection.scope import ScopeMemory

Finish = Callable[[Results], Sequence[Tensor]]
"""It gives a kernel's results the form that an op returns."""
_Finished = tuple[Sequence[Tensor], Tensor | None]
"""A forward op's results, and the dropout state for its note."""


class _Forward(NamedTuple):
    plan: Plan
    run: Callable[[Sequence[Tensor]], _Finished]


def forward(
    finish: Finish, first: Tensor, others: list[Tensor], sizes: list[int], arguments: str
) -> Sequence[Tensor]:
    site, tensors = call_site_of(arguments), (first, *others)
    if may_have_tangents():
        kernels.refuse_duals(tensors)
    kind, token = site.kind_and_token(sizes)
    given = kind, site, tensors, sizes, finish
    plan, run = kernels.choose(site.scope, token, _forward_for, *given)
    if private.is_profiling():
        run = named(plan.backends[0], "forward")(run)
    results, rng_state = run(tensors)
    kernels.leave_note(results[1], site.trained, plan, rng_state)
    return results


def _forward_for(
    caller: ScopeMemory | None,
    kind: Hashable,
    site: CallSite,
    tensors: Sequence[Tensor],
    sizes: list[int],
    finish: Finish,
) -> _Forward:
    known = find(kind, tensors, selection_state)
    if known is not None and known.plan.announce_again(caller):
        return known
    state, (_, request, context) = selection_state(tensors[0]), site.unpack(tensors, sizes)
    plan, inputs = plan_for(request, caller, site.trained)
    if plan.binding is None or signature_of(tensors) is None:
        return _Forward(plan, lambda _tensors: _forward(plan, inputs, context, finish))
    recording = Recording(partial(_bound_forward, plan, site, sizes, finish))
    return keep(kind, tensors, state, _Forward(plan, recording.run))


def _bound_forward(
    plan: Any, site: CallSite, sizes: list[int], finish: Finish, tensors: Sequence[Tensor]
) -> _Finished:
    _, request, context = site.unpack(tensors, sizes)
    return _forward(plan, plan.binding.bind(request), context, finish)


def _forward(plan: Plan, inputs: Inputs, context: Context, finish: Finish) -> _Finished:
    results, rng_state = kernels.run_forward(plan, inputs, context)
    return finish(results), rng_state


def backward(
    finish: Finish, first: Tensor, others: list[Tensor], sizes: list[int], arguments: str
) -> Sequence[Tensor]:
    site, tensors = call_site_of(arguments), (first, *others)
    if may_have_tangents():
        kernels.refuse_duals(tensors)
    run = partial(_backward, site, sizes, finish)
    if (plan := kernels.replayable_plan(tensors[site.lse_at], site.trained)) is None:
        return run(*tensors)
    replay: Any = run_or_replay
    if private.is_profiling():
        replay = named(plan.backends[1], "backward")(replay)
    return replay((plan, site.kind_and_token(sizes)[0]), tensors, run, device_state)


def _backward(
    site: CallSite, sizes: list[int], finish: Finish, *tensors: Tensor
) -> Sequence[Tensor]:
    return finish(kernels.backward(*site.unpack(tensors, sizes)))
