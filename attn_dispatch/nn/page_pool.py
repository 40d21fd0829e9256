"""The host-side record of which pages of a KV cache belong to which sequence."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import repeat
from operator import add
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from attn_dispatch.core.call import MOST_SHARING_TOKENS
from attn_dispatch.core.errors import as_integer
from attn_dispatch.nn.shared_prefixes import choose_prefixes

Integers = np.ndarray[Any, np.dtype[np.int64]]
_READ_AHEAD = 256
"""A kernel may look up the pages of a whole tile, past its sequence's end."""
_SMALL_TABLE = 2**14
"""A table of up to this many entries is sent in whole rows, which a device takes in one copy."""


class CacheFullError(ValueError, RuntimeError):
    """A step or a fork needs more sequences, tokens or pages than there are. Nothing changed."""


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
    prefixes: Sequence[int] = ()
    """The leading tokens that each sequence reads with a group. It is empty without forks."""
    saved_reads: int = 0
    """The rows that the step need not read if it reads each group's prefix once."""


_NOTHING = np.zeros(0, np.int64)


class RowChanges(NamedTuple):
    """What an update does to every layer: it reads `sources`, erases `freed`, and fills `targets`.

    The order matters, as a freed row may also be a source or a target.
    """

    freed: Integers = _NOTHING
    sources: Integers = _NOTHING
    targets: Integers = _NOTHING


class _Groups(NamedTuple):
    prefixes: dict[int, int]
    """The prefix of each sequence that was considered, in tokens, by slot."""
    saved_reads: int


NO_STEP = Step([], [], np.zeros((0, 0), np.int32), [], [])
NO_CHANGES = RowChanges()


class PagePool:
    """The pages of each sequence. Forks share theirs, and copy one before they write to it.

    Sequences that share a page have it at the same place, and share all earlier pages too. They may
    hold different numbers of its rows, and a row is freed when none of them holds it.
    """

    is_changing = False
    """Whether an update has passed its checks, and the cache has yet to finish applying it."""
    _step_slots: list[int] | None = None
    """The slots of the latest step's sequences, or None if `_step_table` is out of date."""
    _step_table: Any = None
    _shares = 0
    """The sum of `_other_owners`. While it is 0, no update looks for shared pages."""
    _groups: _Groups | None = None
    """The latest choice of groups, or None if a page has gained or lost an owner since."""

    def __init__(self, pages: int, page_size: int, max_sequences: int, max_length: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.max_sequences, self.max_length = max_sequences, max_length
        self.lengths: dict[Hashable, int] = {}
        self.free_pages = list(reversed(range(pages)))
        self._slots: dict[Hashable, int] = {}
        """Each sequence's row in `_table`."""
        self._free_slots = list(range(max_sequences))
        self._table = np.zeros((max_sequences, self.pages_for(max_length)), np.int32)
        self._other_owners = np.zeros(pages, np.int32)
        """Each page's reference count less one, so that taking a free page need not touch it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy. Those of earlier releases have no reference counts."""
        vars(self).update({"_other_owners": np.zeros(state["pages"], np.int32)} | state)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def advance(self, new_tokens: Mapping[Hashable, int]) -> tuple[Step, RowChanges]:
        """Return the next step and the changes that precede it, or raise before any change."""
        counts, size = _as_counts("step_dict", new_tokens), self.page_size
        new, held = list(counts.values()), list(map(self.lengths.get, counts, repeat(0)))
        total = list(map(add, held, new))
        totals = dict(zip(counts, total, strict=True))
        written = self._shared_pages_written(counts, held) if self._shares else {}
        takes_pages = any(n > -at % size for at, n in zip(held, new, strict=True)) or bool(written)
        self._check_fits(totals, takes_pages, written)

        self.is_changing, changes = True, NO_CHANGES
        slots: list[Any] = list(map(self._slots.get, counts))
        if takes_pages or slots != self._step_slots:
            if finished := [name for name in self.lengths if name not in totals]:
                changes = RowChanges(self._finish(finished))
            if written:
                changes = self._copy_on_write(written, changes.freed)
            slots = [self._grow(name, length) for name, length in totals.items()]
            width = self.pages_for(max(total, default=0) + _READ_AHEAD)
            is_small = self._table.size <= _SMALL_TABLE
            self._step_table = self._table[slots, : None if is_small else width]
            self._step_slots = slots
        self.lengths = totals

        rows: list[int] | Integers
        positions: list[int] | Integers = held
        if new.count(1) < len(new):
            rows, positions = self._locate(slots, held, new)
        else:
            # For a decode step's few numbers, NumPy's calls would take longer than this loop.
            page_at = self._table.item
            rows = [
                page_at(x, at // size) * size + at % size for x, at in zip(slots, held, strict=True)
            ]
        groups = self._group(slots, new, total) if self._shares else ((), 0)
        return Step(new, total, self._step_table, rows, positions, *groups), changes

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Start a sequence on the pages of another, or raise before any change."""
        _check_id("parent", parent)
        _check_id("child", child)
        if parent not in self.lengths:
            raise ValueError(f"parent is {parent!r}; expected the id of a sequence in the cache")
        if child in self.lengths:
            raise ValueError(f"child is {child!r}, which is in the cache; expected a new id")
        if not self._free_slots:
            raise CacheFullError(
                f"the KV cache is full: it has max_batch_size={self.max_sequences} sequences; "
                "to finish some before a fork, call pre_step with 0 tokens for each of the others"
            )
        self.is_changing, self._step_slots, self._groups = True, None, None
        self._slots[child] = slot = self._free_slots.pop()
        self._table[slot] = self._table[self._slots[parent]]
        self.lengths[child] = self.lengths[parent]
        pages = self._pages_of(child)
        self._other_owners[pages] += 1
        self._shares += len(pages)

    def rewind(self, tokens: Mapping[Hashable, int]) -> Integers:
        """Drop each named sequence's last tokens, and return the rows that nobody holds now."""
        counts = _as_counts("tokens", tokens)
        for name, count in counts.items():
            if name not in self.lengths or count > self.lengths[name]:
                held = self.lengths.get(name, "no")
                raise ValueError(f"cannot drop {count} tokens of {name!r}, which has {held} tokens")
        self.is_changing, self._step_slots = True, None
        kept = {name: self.lengths[name] - count for name, count in counts.items()}
        in_use = self._leave_shared_pages(kept) if self._shares else kept
        slots = [self._slots[name] for name in kept]
        unused = [self.lengths[name] - length for name, length in in_use.items()]
        freed, _ = self._locate(slots, list(in_use.values()), unused)
        for name, length in kept.items():
            line, end = self._table[self._slots[name]], self.pages_for(self.lengths[name])
            self.free_pages += line[self.pages_for(in_use[name]) : end][::-1].tolist()
            line[self.pages_for(length) : end] = line[0]
        self.lengths |= kept
        return freed

    def _check_fits(
        self, totals: dict[Hashable, int], takes_pages: bool, written: dict[Hashable, int]
    ) -> None:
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
        if not takes_pages or (needed := sum(map(self.pages_for, totals.values()))) <= self.pages:
            return
        if self._shares:
            needed -= self._shares_after(totals, written)
        if needed > self.pages:
            raise CacheFullError(
                f"the KV cache is full: the step's sequences need {needed} pages of "
                f"{self.page_size} tokens; expected at most total_num_pages={self.pages}"
            )

    def _shares_after(self, totals: dict[Hashable, int], written: dict[Hashable, int]) -> int:
        """Return `_shares` as it would be after a step's sequences had finished and copied."""
        left = [self._pages_of(name) for name in self.lengths if name not in totals]
        left.append(np.fromiter(written.values(), np.int32))
        pages, leavers = np.unique(np.concatenate(left), return_counts=True)
        return self._shares - int(np.minimum(leavers, self._other_owners[pages]).sum())

    def _shared_pages_written(
        self, counts: dict[Hashable, int], held: list[int]
    ) -> dict[Hashable, int]:
        """Return the page of each sequence whose first new token would go to a shared one."""
        size, page_at, others = self.page_size, self._table.item, self._other_owners.item
        return {
            name: page
            for (name, new), at in zip(counts.items(), held, strict=True)
            if new and at % size and others(page := page_at(self._slots[name], at // size))
        }

    def _copy_on_write(self, written: dict[Hashable, int], freed: Integers) -> RowChanges:
        """Move each writer's part of its shared page to a new one. The last owner stays."""
        leavers: Counter[int] = Counter()
        lengths = {}
        for name, page in written.items():
            leavers[page] += 1
            if leavers[page] <= self._other_owners[page]:
                lengths[name] = self.lengths[name]
        tails = {name: length % self.page_size for name, length in lengths.items()}
        starts = [lengths[name] - tail for name, tail in tails.items()]
        places = [self._slots[name] for name in tails], starts, list(tails.values())

        sources, _ = self._locate(*places)
        freed = np.concatenate((freed, self.rewind(tails)))
        for name, length in lengths.items():
            self._grow(name, length)
        self.lengths |= lengths
        return RowChanges(freed, sources, self._locate(*places)[0])

    def _leave_shared_pages(self, kept: dict[Hashable, int]) -> dict[Hashable, int]:
        """Give up the shared pages beyond these lengths.

        Return how many of each sequence's rows stay in use, by itself or by another.
        """
        ends, in_use = np.zeros(self.max_sequences, np.int64), dict(kept)
        ends[list(self._slots.values())] = [self.lengths[name] for name in self._slots]
        for name, length in kept.items():
            slot, pages = self._slots[name], self._pages_of(name)
            ends[slot], shared = length, self._count_shared(pages)
            if length < (shared_end := min(shared * self.page_size, self.lengths[name])):
                owners = self._table[:, shared - 1] == pages[shared - 1]
                in_use[name] = min(int(ends[owners].max()), shared_end)
                if len(left := pages[self.pages_for(length) : shared]):
                    self._other_owners[left] -= 1
                    self._shares, self._groups = self._shares - len(left), None
        return in_use

    def _group(self, slots: list[int], new: list[int], total: list[int]) -> tuple[list[int], int]:
        """Return a step's `prefixes` and `saved_reads`. A sequence that waits reads nothing."""
        page_at, others = self._table.item, self._other_owners.item
        readers = {
            slot: length
            for slot, count, length in zip(slots, new, total, strict=True)
            if 0 < count <= MOST_SHARING_TOKENS and others(page_at(slot, 0))
        }
        if self._groups is None or self._groups.prefixes.keys() != readers.keys():
            # A reader has just copied any shared page that it had not filled, so these are whole.
            lines = [self._table[slot, : self.pages_for(end)] for slot, end in readers.items()]
            pages, saved = choose_prefixes([line[: self._count_shared(line)] for line in lines])
            tokens = {slot: n * self.page_size for slot, n in zip(readers, pages, strict=True)}
            self._groups = _Groups(tokens, saved * self.page_size)
        prefixes, saved_reads = self._groups
        return [prefixes.get(slot, 0) for slot in slots], saved_reads

    def _pages_of(self, name: Hashable) -> Any:
        return self._table[self._slots[name], : self.pages_for(self.lengths[name])]

    def _count_shared(self, pages: Any) -> int:
        return int(np.count_nonzero(self._other_owners[pages]))

    def _finish(self, names: list[Hashable]) -> Integers:
        """Free these sequences, and return the rows that only they had."""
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


def _check_id(label: str, name: Any) -> None:
    if isinstance(name, Tensor):
        raise TypeError(f"{label} is a tensor, which as an id equals no other; use .item()")
    try:
        hash(name)
    except TypeError:
        raise TypeError(f"{label} is {name!r}; expected a hashable sequence id") from None


def _as_counts(label: str, counts: Any) -> dict[Hashable, int]:
    if not isinstance(counts, (dict, Mapping)):
        raise TypeError(f"{label} is a {type(counts).__name__}; expected {{sequence id: tokens}}")
    for kind in set(map(type, counts)):
        if issubclass(kind, Tensor):
            raise TypeError(f"{label} has a tensor for an id, which equals no other; use .tolist()")
    if set(map(type, counts.values())) == {int} and min(counts.values()) >= 0:
        return dict(counts)
    return {name: as_integer(f"{label}[{name!r}]", count, 0) for name, count in counts.items()}
