"""Looking behind `attention()`: the `Call` that it made, and the backends that it chose."""

from typing import Any

from attn_dispatch import functional
from attn_dispatch.core.call import Call
from attn_dispatch.core.plain import plain_request
from attn_dispatch.core.request import draw_seed, trained_in
from attn_dispatch.dispatch.describe import describe
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.dispatch.plan import plan_for
from attn_dispatch.selection.settings import current_settings


def call_of(backend: str | None = None, **arguments: Any) -> Call:
    """Return the checked call that `attention()` would hand over. A `backend` must accept it."""
    request = normalize(functional.request_of(**arguments, backend=backend))
    if backend is None:
        call = describe(plain_request(request), trained_in(request), current_settings())
    else:
        plan, inputs = plan_for(request)
        call = plan.form.call_of(inputs)
    return call._replace(seed=draw_seed(call.q.device)) if request.dropout_p else call


def latest_backends() -> tuple[str, ...]:
    """Return the forward backend of this thread's latest call, and any other backward one."""
    decision = functional.last_decision()
    both = (decision.backend, decision.backward_backend) if decision else ()
    return tuple(dict.fromkeys(filter(None, both)))
