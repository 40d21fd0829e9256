"""What a rank computes at each step, and which rows it sends for the others. No communication."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attn_dispatch.core.chunks import Array, Chunks, rows_of
from attn_dispatch.core.pieces import Kind, Piece, Rule, gathered_pieces, step_pieces

_KEPT = 32


class Rows(NamedTuple):
    """Some rows of a [batch, rows, heads, dim] tensor, none of them twice."""

    which: slice | Tensor
    size: int
    slots: Tensor
    """For each row of the tensor, its place among these or -1."""

    @property
    def are_all(self) -> bool:
        return isinstance(self.which, slice) and self.size == self.slots.size(0)

    def of(self, tensor: Tensor, axis: int = 1) -> Tensor:
        if isinstance(self.which, slice):
            return tensor.narrow(axis, self.which.start, self.size)
        return tensor.index_select(axis, self.which)


class Job(NamedTuple):
    """All that a schedule depends on."""

    queries: Chunks
    keys: Chunks
    rule: Rule
    rank: int
    device: torch.device


class Block(NamedTuple):
    """A piece, as one kernel call."""

    kind: Kind
    queries: Rows
    keys: Rows
    seqlens: tuple[int, int]
    """The most queries and keys of any one sequence."""
    starts: tuple[Tensor, Tensor]
    distances: Tensor | None
    """For ALiBi: from each query to its sequence's first key here; then that sequence's number."""


class Step(NamedTuple):
    """Only the rows that some query sees travel."""

    blocks: tuple[Block, ...]
    received: dict[int, int]
    """How many rows come from each source. The blocks' keys are these, end to end."""
    sent: dict[int, Rows]


class Order(NamedTuple):
    """Of several ranks' rows: from rank after rank to the sequences' own order, and back."""

    by_position: Tensor
    by_rank: Tensor


@lru_cache(maxsize=_KEPT)
def ring_steps(job: Job) -> tuple[Step, ...]:
    """The first step is over the rank's own keys, all of which are at hand."""
    queries, keys, rule, rank, device = job
    own = step_pieces(queries, keys, rule, rank, [rank])
    steps = [Step(tuple(_block(piece, job, np.ones(keys.rows, bool)) for piece in own), {}, {})]
    for shifts in _shifts(keys.ranks, rule):
        sources, sent = [(rank - shift) % keys.ranks for shift in shifts], {}
        pieces = step_pieces(queries, keys, rule, rank, sources)
        held = _seen(pieces, len(sources) * keys.rows)
        counts = held.reshape(len(sources), keys.rows).sum(1).tolist()
        for target in ((rank + shift) % keys.ranks for shift in shifts):
            wanted = _seen(step_pieces(queries, keys, rule, target, [rank]), keys.rows)
            sent[target] = _rows(np.flatnonzero(wanted), keys.rows, device)
        blocks = tuple(_block(piece, job, held) for piece in pieces)
        steps.append(Step(blocks, dict(zip(sources, counts, strict=True)), sent))
    return tuple(steps)


@lru_cache(maxsize=_KEPT)
def gathered_blocks(job: Job) -> tuple[Block, ...]:
    everything = np.ones(job.keys.rows * job.keys.ranks, bool)
    pieces = gathered_pieces(job.queries, job.keys, job.rule, job.rank)
    return tuple(_block(piece, job, everything) for piece in pieces)


@lru_cache(maxsize=_KEPT)
def order_of(chunks: Chunks, ranks: range, device: torch.device) -> Order:
    by_position = np.concatenate([chunks.places(rank) for rank in ranks]).argsort(kind="stable")
    return Order(to_device(by_position, device), to_device(by_position.argsort(), device))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is kept, and autograd may save it later
        return torch.from_numpy(array).to(device, non_blocking=True)


def offsets_of(lengths: Array, device: torch.device) -> Tensor:
    return to_device(np.append(0, lengths.cumsum()).astype(np.int32), device)


def _shifts(ranks: int, rule: Rule) -> list[list[int]]:
    """For each step, how many places back its sources are.

    Two sources mostly make one kernel call, which halves the passes over the queries. Under a
    window the near ranks on both sides come first, as they may be the only ones.
    """
    shifts = list(range(1, ranks))
    if not rule.ignores_distance:
        shifts.sort(key=lambda shift: min(shift, ranks - shift))
    return [shifts[at : at + 2] for at in range(0, len(shifts), 2)]


def _seen(pieces: list[Piece], rows: int) -> np.ndarray:
    seen = np.zeros(rows, bool)
    for piece in pieces:
        seen[piece.key_rows()] = True
    return seen


def _block(piece: Piece, job: Job, held: np.ndarray) -> Block:
    """`held` marks the keys that will be at hand, in a tensor of their own."""
    (kind, queries, _, gap, _), device = piece, job.device
    key_lengths = piece.key_lengths
    distances = None
    if gap is not None:
        sequences = np.arange(gap.size).repeat(queries.length)
        distances = to_device(np.stack((rows_of(gap, queries.length, -1), sequences)), device)
    return Block(
        kind,
        _rows(queries.rows(), job.queries.rows, device),
        _rows(held.cumsum()[piece.key_rows()] - 1, int(held.sum()), device),
        (int(queries.length.max()), int(key_lengths.max())),
        (offsets_of(queries.length, device), offsets_of(key_lengths, device)),
        distances,
    )


def _rows(rows: Array, of: int, device: torch.device) -> Rows:
    slots = np.full(of, -1, np.int32)
    slots[rows] = np.arange(rows.size)
    first = int(rows[0]) if rows.size else 0
    index = (
        to_device(rows, device) if (np.diff(rows) != 1).any() else slice(first, first + rows.size)
    )
    return Rows(index, rows.size, to_device(slots, device))
