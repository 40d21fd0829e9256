"""`use_backend`, and carrying it into the recompute of activation checkpointing."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from typing import NamedTuple

import torch
from torch._C._autograd import _get_sequence_nr

from attn_dispatch.selection.names import parse_names

Names = tuple[str, ...]

_REMEMBERED_CHANGES = 4096


class _Block(NamedTuple):
    names: Names
    opened_in_backward: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack = [_Block((), False)]
        self.changes: deque[tuple[int, Names]] = deque(maxlen=_REMEMBERED_CHANGES)
        """The names in force from each autograd sequence number on."""

    def note_change(self) -> None:
        if not _in_backward():
            self.changes.append((_get_sequence_nr(), self.stack[-1].names))


_thread = _Thread()


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Scope(ContextDecorator):
    """Holds no state of its own, so it can be entered again, and by several threads."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def __enter__(self) -> None:
        _thread.stack.append(_Block(self._names, _in_backward()))
        _thread.note_change()

    def __exit__(self, *_exception: object) -> None:
        _thread.stack.pop()
        _thread.note_change()


class ScopeMemory:
    """Lets a module's recompute, which runs outside the user's block, find its forward's scope."""

    def __init__(self) -> None:
        self._seen: set[Names] = set()
        self._changes: deque[tuple[int, Names]] = deque()

    def __reduce__(self) -> tuple[type["ScopeMemory"], tuple[()]]:
        return ScopeMemory, ()  # a copy of a module has no forward passes behind it

    def recall(self) -> AbstractContextManager[None]:
        """Enter this around each forward pass. One within a backward pass is a recompute."""
        if not _in_backward():
            self._seen.add(scoped_names())
            self._changes = _thread.changes
            return nullcontext()
        if _thread.stack[-1].opened_in_backward:
            return nullcontext()
        if len(self._seen) == 1:
            return Scope(next(iter(self._seen)))
        # The node that asks for the recompute was made within the checkpointed forward pass.
        node = torch._C._current_autograd_node()
        made = _get_sequence_nr() if node is None else node._sequence_nr()
        earlier = [names for since, names in list(self._changes) if since <= made]
        return Scope(earlier[-1] if earlier else ())


def scoped_names() -> Names:
    return _thread.stack[-1].names


def use_backend(backend: str | Sequence[str] | None) -> Scope:
    """Force a backend, a family or an ordered list on this thread, within a `with` block.

    The innermost block wins, and None lifts those around it. It also works as a decorator.
    """
    return Scope(() if backend is None else parse_names("use_backend", backend))


def checkpoint_context_fn() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A `context_fn` for `torch.utils.checkpoint`: the recompute keeps the forward's backend."""
    return nullcontext(), Scope(scoped_names())
