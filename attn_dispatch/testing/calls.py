"""Looking behind `attention()`: the `Call` that it made, and the backends that it chose."""

from typing import Any

from attn_dispatch import functional
from attn_dispatch.core.call import Call
from attn_dispatch.core.request import draw_seed
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.dispatch.plan import plan_for


def call_of(backend: str = "unfused", **arguments: Any) -> Call:
    """Return the checked call that `attention()` would hand to `backend`."""
    request = normalize(functional.request_of(**arguments, backend=backend))
    plan, inputs = plan_for(request)
    call = plan.form.call_of(inputs)
    return call._replace(seed=draw_seed(call.q.device)) if request.dropout_p else call


def latest_backends() -> tuple[str, ...]:
    """Return the forward backend of this thread's latest call, and any other backward one."""
    decision = functional.last_decision()
    both = (decision.backend, decision.backward_backend) if decision else ()
    return tuple(dict.fromkeys(filter(None, both)))
