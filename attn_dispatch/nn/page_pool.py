"""The host-side record of which pages of a KV cache belong to which sequence."""

from collections.abc import Hashable, Mapping
from operator import add
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from attn_dispatch.core.errors import as_integer

Integers = np.ndarray[Any, np.dtype[np.int64]]
_READ_AHEAD = 256
"""A kernel may look up the pages of a whole tile, past its sequence's end."""
_SMALL_TABLE = 2**14
"""A table of up to this many entries is sent in whole rows, which a device takes in one copy."""


class CacheFullError(ValueError, RuntimeError):
    """A step needs more sequences, tokens or pages than the cache has. Nothing has changed."""


class Step(NamedTuple):
    """A step's lengths and cache rows, in batch order. A row is page * page size + offset."""

    new: list[int]
    total: list[int]
    table: Any
    """The int32 [b, pages] page table. Spare entries repeat the sequence's own first page.

    Steps share this array for as long as it stays the same.
    """
    rows: list[int] | Integers
    """The cache rows of the new tokens, one sequence after another."""
    positions: list[int] | Integers


_NOTHING = np.zeros(0, np.int64)
NO_STEP = Step([], [], np.zeros((0, 0), np.int32), [], [])


class PagePool:
    is_changing = False
    """Whether an update has passed its checks, and the cache has yet to finish applying it."""
    _step_slots: list[int] | None = None
    """The slots of the latest step's sequences, or None if `_step_table` is out of date."""
    _step_table: Any = None

    def __init__(self, pages: int, page_size: int, max_sequences: int, max_length: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.max_sequences, self.max_length = max_sequences, max_length
        self.lengths: dict[Hashable, int] = {}
        self.free_pages = list(reversed(range(pages)))
        self._slots: dict[Hashable, int] = {}
        """Each sequence's row in `_table`."""
        self._free_slots = list(range(max_sequences))
        self._table = np.zeros((max_sequences, self.pages_for(max_length)), np.int32)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def advance(self, new_tokens: Mapping[Hashable, int]) -> tuple[Step, Integers]:
        """Return the next step and the finished sequences' rows, or raise before any change."""
        counts, size = _as_counts("step_dict", new_tokens), self.page_size
        new, held = list(counts.values()), [self.lengths.get(name, 0) for name in counts]
        total = list(map(add, held, new))
        totals = dict(zip(counts, total, strict=True))
        takes_pages = any(n > -at % size for at, n in zip(held, new, strict=True))
        self._check_fits(totals, takes_pages)

        self.is_changing, freed = True, _NOTHING
        slots: list[Any] = list(map(self._slots.get, counts))
        if takes_pages or slots != self._step_slots:
            freed = self._finish([name for name in self.lengths if name not in totals])
            slots = [self._grow(name, length) for name, length in totals.items()]
            width = self.pages_for(max(total, default=0) + _READ_AHEAD)
            is_small = self._table.size <= _SMALL_TABLE
            self._step_table = self._table[slots, : None if is_small else width]
            self._step_slots = slots
        self.lengths = totals

        if new.count(1) < len(new):
            return Step(new, total, self._step_table, *self._locate(slots, held, new)), freed
        # For a decode step's few numbers, NumPy's calls would take longer than this loop.
        page_at = self._table.item
        rows = [
            page_at(x, at // size) * size + at % size for x, at in zip(slots, held, strict=True)
        ]
        return Step(new, total, self._step_table, rows, held), freed

    def rewind(self, tokens: Mapping[Hashable, int]) -> Integers:
        """Drop each named sequence's last tokens, and return the rows that they had."""
        counts = _as_counts("tokens", tokens)
        for name, count in counts.items():
            if name not in self.lengths or count > self.lengths[name]:
                held = self.lengths.get(name, "no")
                raise ValueError(f"cannot drop {count} tokens of {name!r}, which has {held} tokens")
        self.is_changing, self._step_slots = True, None
        kept = {name: self.lengths[name] - count for name, count in counts.items()}
        slots = [self._slots[name] for name in kept]
        freed, _ = self._locate(slots, list(kept.values()), list(counts.values()))
        for name, length in kept.items():
            line = self._table[self._slots[name]]
            spare = slice(self.pages_for(length), self.pages_for(self.lengths[name]))
            self.free_pages += line[spare][::-1].tolist()
            line[spare] = line[0]
        self.lengths |= kept
        return freed

    def _check_fits(self, totals: dict[Hashable, int], takes_pages: bool) -> None:
        if len(totals) > self.max_sequences:
            raise CacheFullError(
                f"the KV cache is full: the step has {len(totals)} sequences; "
                f"expected at most max_batch_size={self.max_sequences}"
            )
        for name, total in totals.items():
            if total > self.max_length:
                raise CacheFullError(
                    f"the KV cache is full: sequence {name!r} would have {total} tokens; "
                    f"expected at most max_sequence_length={self.max_length}"
                )
        if takes_pages and (needed := sum(map(self.pages_for, totals.values()))) > self.pages:
            raise CacheFullError(
                f"the KV cache is full: the step's sequences need {needed} pages of "
                f"{self.page_size} tokens; expected at most total_num_pages={self.pages}"
            )

    def _finish(self, names: list[Hashable]) -> Integers:
        """Free these sequences, and return the rows that they had."""
        if not names:
            return _NOTHING
        freed = self.rewind({name: self.lengths[name] for name in names})
        self._free_slots += map(self._slots.pop, names)
        return freed

    def _grow(self, name: Hashable, total: int) -> int:
        """Give a sequence the pages for this length, and return its slot."""
        if name not in self._slots:
            self._slots[name] = self._free_slots.pop()
        held, needed = self.pages_for(self.lengths.get(name, 0)), self.pages_for(total)
        if needed > held:
            line = self._table[self._slots[name]]
            line[held:needed] = [self.free_pages.pop() for _ in range(held, needed)]
            if not held:
                line[needed:] = line[0]
        return self._slots[name]

    def _locate(
        self, slots: list[int], first: list[int], tokens: list[int]
    ) -> tuple[Integers, Integers]:
        """Return rows and positions for this many tokens per sequence, from position `first`."""
        lines, starts, counts = np.array((slots, first, tokens), np.int64)
        positions = np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)
        pages = self._table[np.repeat(lines, counts), positions // self.page_size]
        return pages.astype(np.int64) * self.page_size + positions % self.page_size, positions


def _as_counts(label: str, counts: Any) -> dict[Hashable, int]:
    if not isinstance(counts, (dict, Mapping)):
        raise TypeError(f"{label} is a {type(counts).__name__}; expected {{sequence id: tokens}}")
    for kind in set(map(type, counts)):
        if issubclass(kind, Tensor):
            raise TypeError(f"{label} has a tensor for an id, which equals no other; use .tolist()")
    if set(map(type, counts.values())) == {int} and min(counts.values()) >= 0:
        return dict(counts)
    return {name: as_integer(f"{label}[{name!r}]", count, 0) for name, count in counts.items()}
