"""How context parallelism deals out sequences: of 2N chunks, rank r holds r and 2N - 1 - r."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.int64]


class Place(NamedTuple):
    """Among the ranks that share each sequence."""

    rank: int
    ranks: int

    @property
    def chunks(self) -> tuple[int, int]:
        return self.rank, 2 * self.ranks - 1 - self.rank

    def positions(self, offsets: Any, size: Any) -> Any:
        """In whole sequences, of the rows that are `offsets` into this rank's two chunks."""
        early, late = self.chunks
        return offsets + size * (early + (offsets >= size) * (late - early - 1))


ALONE = Place(0, 1)


class Run(NamedTuple):
    """Consecutive rows of a buffer, one stretch for each sequence. Padding is left out."""

    row: Array
    position: Array
    """Of that row, in its sequence."""
    length: Array


@dataclass(frozen=True)
class Chunks:
    """One side of a call. A batch of equal sequences counts as one sequence."""

    ranks: int
    sizes: tuple[int, ...]
    """Of each sequence's chunks."""
    lengths: tuple[int, ...]
    """Of the whole sequences, without padding."""
    rows: int
    """Of a rank's buffer, which may go on after its last sequence."""

    def merged(self, neighbours: int) -> "Chunks":
        """Neighbouring ranks together hold what one rank of a smaller group would."""
        sizes = tuple(size * neighbours for size in self.sizes)
        return Chunks(self.ranks // neighbours, sizes, self.lengths, self.rows * neighbours)

    def halves(self, rank: int) -> tuple[Run, Run]:
        """A rank's early chunks and its late ones."""
        early, late = (chunk * self._sizes for chunk in Place(rank, self.ranks).chunks)
        return (
            Run(self._starts, early, (self._lengths - early).clip(0, self._sizes)),
            Run(self._starts + self._sizes, late, (self._lengths - late).clip(0, self._sizes)),
        )

    def shard(self, rank: int) -> Run:
        """Both halves, for work that depends only on the order of the positions."""
        early, late = self.halves(rank)
        return early._replace(length=early.length + late.length)

    def whole(self) -> Run:
        """The sequences in a buffer that holds all ranks' rows in order."""
        return Run(self._starts * self.ranks, 0 * self._starts, self._lengths)

    def places(self, rank: int) -> Array:
        """Where in that buffer each of a rank's rows lies."""
        firsts = np.stack([self.whole().row + half.position for half in self.halves(rank)], 1)
        held = rows_of(firsts.ravel(), self._sizes.repeat(2))
        spare = self.rows - held.size
        return np.concatenate((held, held.size * self.ranks + spare * rank + np.arange(spare)))

    @cached_property
    def _sizes(self) -> Array:
        return np.array(self.sizes, np.int64)

    @cached_property
    def _lengths(self) -> Array:
        return np.array(self.lengths, np.int64)

    @cached_property
    def _starts(self) -> Array:
        return 2 * (self._sizes.cumsum() - self._sizes)


def rows_of(firsts: Array, lengths: Array, step: int = 1) -> Array:
    """Every row of some stretches, one after another."""
    before = lengths.cumsum() - lengths
    return (firsts - step * before).repeat(lengths) + step * np.arange(lengths.sum())
