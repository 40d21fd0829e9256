"""`use_backend`, and carrying it into the recompute of activation checkpointing."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator, nullcontext

from attn_dispatch.selection.names import parse_names


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[str, ...]] = [()]


_thread = _Thread()


class Scope(ContextDecorator):
    """Holds no state of its own, so it can be entered again, and by several threads."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def __enter__(self) -> None:
        _thread.stack.append(self._names)

    def __exit__(self, *_exception: object) -> None:
        _thread.stack.pop()


def scoped_names() -> tuple[str, ...]:
    return _thread.stack[-1]


def use_backend(backend: str | Sequence[str] | None) -> Scope:
    """Force a backend, a family or an ordered list on this thread, within a `with` block.

    The innermost block wins, and None lifts those around it. It also works as a decorator.
    """
    return Scope(() if backend is None else parse_names("use_backend", backend))


def checkpoint_context_fn() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A `context_fn` for `torch.utils.checkpoint`: the recompute keeps the forward's backend."""
    return nullcontext(), Scope(scoped_names())
