"""Naming each pass and its backend in the traces of `torch.profiler`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from attn_dispatch.core.call import Call
from attn_dispatch.core.torch_compat import private


class _Thread(threading.local):
    is_in_pass = False


_thread = _Thread()
derivative_watchers: set[Callable[[str, str, Call], None]] = set()
"""`attn-dispatch run` counts here the derivatives that are no pass of a plan."""


@contextmanager
def named(backend: str, which: str) -> Iterator[None]:
    """Mark a pass, unless a compiled op around it has. Hot paths ask `is_profiling` first."""
    if _thread.is_in_pass:
        yield
        return
    _thread.is_in_pass = True
    try:
        # The public `record_function` runs an op, which a recording would take for a step.
        with private.profiled_range(f"attn_dispatch::{backend} {which}"):
            yield
    finally:
        _thread.is_in_pass = False


def named_derivative(backend: str, which: str, call: Call) -> AbstractContextManager[None]:
    """Mark a JVP or a higher order, and tell the watchers of it."""
    for watch in derivative_watchers:
        watch(backend, which, call)
    return named(backend, which)
