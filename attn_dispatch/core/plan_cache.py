"""The one cache of plans and prepared passes, which evicts those that were least recently used.

A growing decode needs a new plan for each step, and would in time push out all the others. So when
many entries are for queries of one shape, they are the first to go.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from torch import Tensor

from attn_dispatch.core.guards import Recent
from attn_dispatch.core.signature import State, key_of

T = TypeVar("T")

CAPACITY = 4096
_CROWD = CAPACITY // 64


@dataclass(slots=True)
class _Entry:
    value: Any
    query_shape: Hashable
    last_use: int


_entries: dict[Hashable, _Entry] = {}
_recent: defaultdict[Hashable, Recent[_Entry]] = defaultdict(Recent)
_clock = count()


def find(kind: Hashable, values: Sequence[Any], state_of: Callable[[Tensor], State]) -> Any:
    """Return what `keep` has stored for such values in the present state, or None.

    Args:
        kind: All that sets the thing apart and is not in the values, such as which pass it is.
            Things of one kind have equally many values.
        values: Tensors and options, with a tensor first.
        state_of: It reads the state. What it reads may depend on the first tensor's signature.
    """
    if (recent := _recent.get(kind)) is None or (entry := recent.find(values)) is None:
        state = state_of(values[0])
        if (entry := _entries.get((kind, key_of(values, state)))) is None:
            return None
        _recent[kind].missed(entry, values, state)
    entry.last_use = next(_clock)  # To move it to the end would hash the long key again.
    return entry.value


def keep(kind: Hashable, values: Sequence[Any], state: State, thing: T) -> T:
    """Store a thing that was made in this state, unless the values have no signature."""
    if (key := key_of(values, state)) is None:
        return thing
    if (kind, key) in _entries:
        _recent.pop(kind, None)  # A guard may lead to what this replaces.
    if len(_entries) >= CAPACITY:
        _evict()
    entry = _entries[kind, key] = _Entry(thing, values[0].shape, next(_clock))
    _recent[kind].add(entry, values, state)  # The next layer will probably ask for it.
    return thing


def forget_plans() -> None:
    _entries.clear()
    _recent.clear()


def _evict() -> None:
    """Drop an eighth at once, so that the sorting is rare."""
    items = _entries.copy().items()  # other threads may be adding to it
    sizes = Counter(entry.query_shape for _, entry in items)
    ranked = sorted(items, key=lambda item: (sizes[item[1].query_shape] < _CROWD, item[1].last_use))
    for key, _ in ranked[: CAPACITY // 8]:
        _entries.pop(key, None)
    _recent.clear()
