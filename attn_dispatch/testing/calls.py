"""Looking behind `attention()`: the `Call` that it made, and the backends that it chose."""

from typing import Any
from unittest.mock import patch

from attn_dispatch import functional
from attn_dispatch.core.call import Call
from attn_dispatch.ops.autograd import run


def call_of(backend: str = "unfused", **arguments: Any) -> Call:
    """Runs `attention()` once on `backend`, and gives the checked call that it was handed."""
    with patch.object(functional, "run", wraps=run) as spy:
        functional.attention(**arguments, backend=backend)
    return spy.call_args.args[0]


def latest_backends() -> tuple[str, ...]:
    """Of this thread's latest call: the forward backend, then the backward one if it differs."""
    decision = functional.last_decision()
    both = (decision.backend, decision.backward_backend) if decision else ()
    return tuple(dict.fromkeys(filter(None, both)))
