"""Finding the plan of an eager SDPA call by SDPA's own arguments, so that no check is repeated.

Between a model's other operations the CPU's caches are cold. The drop-in's checks, followed by
those of `attention()`, would then take the host longer than the whole of PyTorch's call.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.plan_cache import find, keep
from attn_dispatch.core.precision import cast_operand
from attn_dispatch.core.signature import State, read_state, signature_of
from attn_dispatch.core.tracing import outside_graphs
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.dispatch.plan import plan_for, selection_state
from attn_dispatch.integrations import SCOPES
from attn_dispatch.integrations.sdpa.arguments import Given, Options, as_stored, request_of

Operands = tuple[Tensor, Tensor, Tensor, Tensor | None]

_KIND = "scaled_dot_product_attention"
_AUTOCAST = {
    kind: (partial(torch.is_autocast_enabled, kind), partial(torch.get_autocast_dtype, kind))
    for kind in ("cuda", "cpu")
}


class _Known(NamedTuple):
    plan: Any
    options: Options
    autocast: torch.dtype | None


@outside_graphs
def repeat(given: Given) -> Tensor | None:
    """Run a call like one that was kept, or return None if there was none."""
    if (known := find(_KIND, given, _state)) is None or not known.plan.announce_again(SCOPES):
        return None
    (q, k, v, mask), (plan, options, dtype) = given[:4], known
    if mask is not None:
        mask = as_stored(mask, 4)
    if dtype is not None:
        q, k, v, mask = (cast_operand(x, dtype) for x in (q, k, v, mask))
    inputs = plan.binding.bind(request_of(q, k, v, mask, options))
    out: Tensor = plan.run(plan.form.seeded(inputs))[0]
    return out


@outside_graphs
def can_keep(given: Given) -> bool:
    """Tell whether the signature of these arguments says all that matters about them."""
    if signature_of(given) is None or any(isinstance(x, Tensor) for x in given[4:]):
        return False  # It does not hold the value of an option that is given as a tensor.
    # Without grad mode it omits `requires_grad`, which decides if an expanded tensor is shrunk.
    tensors = (x for x in given[:4] if x is not None and x.is_floating_point())
    return torch.is_grad_enabled() or not any(0 in x.stride() for x in tensors)


@outside_graphs
def attend_and_keep(
    given: Given, operands: Operands, options: Options, autocast: torch.dtype | None
) -> Tensor:
    """Run a checked call, whose operands differ from the given ones only as `repeat` makes them."""
    state = _state(given[0])
    request = request_of(*operands, options)
    normalized = normalize(request)
    plan, inputs = plan_for(normalized, SCOPES, has_own_mask=True)
    if plan.binding is not None and normalized.q is request.q:  # A negative scale goes into q.
        pairs = zip(operands, given, strict=False)
        casts = any(x is not None and x.dtype != y.dtype for x, y in pairs)
        keep(_KIND, given, state, _Known(plan, options, autocast if casts else None))
    return plan.run(plan.form.seeded(inputs))[0]


def _state(query: Tensor) -> State:
    autocast = _AUTOCAST["cuda" if query.is_cuda else "cpu"]
    modes = read_state(torch.is_grad_enabled, torch.is_inference_mode_enabled, *autocast)
    return {**selection_state(query), **modes}
