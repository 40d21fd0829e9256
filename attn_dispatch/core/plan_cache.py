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
from attn_dispatch.core.signature import Condition, key_of

T = TypeVar("T")
Conditions = Callable[[Tensor], Sequence[Condition]]

CAPACITY = 4096
_CROWD = CAPACITY // 64


@dataclass(slots=True)
class _Entry:
    value: Any
    query_shape: Hashable
    last_use: int


_entries: dict[Hashable, _Entry] = {}
_recent: defaultdict[Hashable, Recent[Any]] = defaultdict(Recent)
_clock = count()


def find(kind: Hashable, values: Sequence[Any], conditions: Conditions) -> Any:
    """Return what `keep` has stored for such values under the present conditions, or None.

    `conditions` is asked with the first of the values, and only if no guard knows them.
    """
    if (recent := _recent.get(kind)) is not None and (found := recent.find(values)) is not None:
        return found
    asked = conditions(values[0])
    if (entry := _entries.get((kind, key_of(values, asked)))) is None:
        return None
    entry.last_use = next(_clock)  # To move it to the end would hash the long key again.
    _recent[kind].missed(entry.value, values, asked)
    return entry.value


def keep(kind: Hashable, values: Sequence[Any], conditions: Conditions, found: T) -> T:
    """Store something for `find`, unless the values have no signature. The first is a tensor."""
    if (key := key_of(values, asked := conditions(values[0]))) is None:
        return found
    if (kind, key) in _entries:
        _recent.pop(kind, None)  # A guard may lead to what this replaces.
    if len(_entries) >= CAPACITY:
        _evict()
    _entries[kind, key] = _Entry(found, values[0].shape, next(_clock))
    _recent[kind].add(found, values, asked)
    return found


def forget_plans() -> None:
    _entries.clear()
    _recent.clear()


def _evict() -> None:
    """Drop an eighth at once, so that the sorting is rare."""
    in_use = {id(x) for recent in _recent.copy().values() for x in recent.things}
    items = _entries.copy().items()  # other threads may be adding to it
    for _, entry in items:
        if id(entry.value) in in_use:  # A guard finds it without a look at its entry.
            entry.last_use = next(_clock)
    sizes = Counter(entry.query_shape for _, entry in items)
    ranked = sorted(items, key=lambda item: (sizes[item[1].query_shape] < _CROWD, item[1].last_use))
    for key, _ in ranked[: CAPACITY // 8]:
        _entries.pop(key, None)
    _recent.clear()
