"""`use_backend`, and carrying it into the recompute of activation checkpointing."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import (
    in_backward,
    may_be_in_function,
    may_have_saved_tensors_hooks,
    running_node_number,
)
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.names import parse_names

Names = tuple[str, ...]

_REMEMBERED_CHANGES = 4096
_ONLY_UNSCOPED: frozenset[Names] = frozenset({()})


class _Block(NamedTuple):
    names: Names
    opened_in_backward: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack = [_Block((), False)]
        self.changes: deque[tuple[int, Names]] = deque(maxlen=_REMEMBERED_CHANGES)
        """Pairs of an autograd sequence number and the backends forced from that number on."""

    def note_change(self, names: Names) -> None:
        if not (torch.compiler.is_dynamo_compiling() or in_backward()):
            self.changes.append((private.next_node_number(), names))


_thread = _Thread()
_memories: WeakValueDictionary[int, "ScopeMemory"] = WeakValueDictionary()
# Tokens start above any tensor size, which a compiler might take to be the same symbol.
_tokens = count(2**40)


def may_be_recomputed() -> bool:
    """Tell whether a checkpoint may be open: saved-tensor hooks or an autograd function."""
    return may_have_saved_tensors_hooks() or may_be_in_function()


class Scope(ContextDecorator):
    """A `use_backend` block. Its state is thread-local, so it is reentrant and thread-safe."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def _recreate_cm(self) -> "Scope":
        return Scope(self._names)  # Dynamo enters only a block that it saw being made

    def __enter__(self) -> None:
        _thread.note_change(self._names)
        _thread.stack.append(_Block(self._names, in_backward()))

    def __exit__(self, *_exception: object) -> None:
        _thread.stack.pop()
        _thread.note_change(scoped_names())


class ScopeMemory:
    """A module's latest decision, and the scopes of its forward passes.

    A recompute runs outside the user's block, and finds its forward's scope here.
    """

    def __init__(self, is_per_layer: bool = True) -> None:
        self.decision: Decision | None = None
        self.token = private.DynamicInt(next(_tokens)) if is_per_layer else next(_tokens)
        """This object's id in a graph. A layer's is dynamic, so that layers share compiled code."""
        _memories[int(self.token)] = self
        self._seen: set[Names] = set()
        self._changes: deque[tuple[int, Names]] = deque()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of a module has no forward passes to recompute.
        return ScopeMemory, (), {"decision": self.decision}

    @staticmethod
    def of(token: int | None) -> "ScopeMemory | None":
        return None if token is None else _memories.get(token)

    def has_no_scope(self) -> bool:
        """Tell whether this call has no scope, and `recall` has nothing to note or restore."""
        if _thread.stack[-1].names:
            return False
        if self._seen == _ONLY_UNSCOPED:
            return True
        return () in self._seen and not (may_be_recomputed() or in_backward())

    def recall(self) -> AbstractContextManager[None]:
        """Return a context to enter around each forward pass. In a recompute it restores scope."""
        if not in_backward():
            self._seen.add(names := scoped_names())
            # Only these calls store their thread's log, or any other thread's would displace it.
            if names or may_be_recomputed():
                self._changes = _thread.changes
            return nullcontext()
        if _thread.stack[-1].opened_in_backward:
            return nullcontext()
        if len(self._seen) == 1:
            return Scope(next(iter(self._seen)))
        # The node that asks for the recompute was made within the checkpointed forward pass.
        made = running_node_number()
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
    """Keep the forward's backend in a recompute: a `context_fn` for `torch.utils.checkpoint`."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    if get_proxy_mode() is not None:
        # A graph holds the override itself, and its tracer takes only dispatch modes.
        return create_selective_checkpoint_contexts([])
    return nullcontext(), Scope(scoped_names())
