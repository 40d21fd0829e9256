"""Getting at the `Call` behind some arguments, to drive a backend directly."""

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
