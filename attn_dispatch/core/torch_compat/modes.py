"""Dispatch modes that are no `TorchDispatchMode`.

That class imports Dynamo on its first op, which takes seconds, and sets flags that threads share.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from attn_dispatch.core.torch_compat import private


@contextmanager
def watching(mode: object) -> Iterator[None]:
    """Send this thread's ops to `mode.__torch_dispatch__`, or none if PyTorch offers no way to."""
    if not _has_a_stack():
        yield
        return
    private.push_dispatch_mode(mode)
    try:
        yield
    finally:
        private.pop_dispatch_mode(None)


@contextmanager
def set_aside(mode: object) -> Iterator[None]:
    """Suspend the innermost block of `watching`, whose mode this is."""
    if not _has_a_stack():
        yield
        return
    private.pop_dispatch_mode(None)
    try:
        yield
    finally:
        private.push_dispatch_mode(mode)


def _has_a_stack() -> bool:
    try:
        return bool(private.push_dispatch_mode and private.pop_dispatch_mode)
    except private.UnsupportedTorchError:
        return False
