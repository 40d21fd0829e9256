"""What a rank computes at each step, and which rows it sends for the others. No communication."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attn_dispatch.core.chunks import Array, Chunks, rows_of
from attn_dispatch.core.pieces import Kind, Piece, Rule, gathered_pieces, ring_pieces

Rows = slice | Tensor
"""Some rows of a [batch, rows, heads, dim] tensor, none of them twice."""

_KEPT = 32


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
    source: int
    received: int
    """How many of the source's rows some query here sees. Only those travel."""
    blocks: tuple[Block, ...]
    target: int
    sent: Rows


class Order(NamedTuple):
    """Of several ranks' rows: from rank after rank to the sequences' own order, and back."""

    by_position: Tensor
    by_rank: Tensor


@lru_cache(maxsize=_KEPT)
def ring_steps(job: Job) -> tuple[Step, ...]:
    """Near ranks come first, from both sides, as they hold the keys of a window."""
    queries, keys, rule, rank, device = job
    own = tuple(_block(x, device) for x in ring_pieces(queries, keys, rule, rank, rank))
    steps = [Step(rank, keys.rows, own, rank, slice(0, keys.rows))]
    for shift in sorted(range(1, keys.ranks), key=lambda shift: min(shift, keys.ranks - shift)):
        source, target = (rank - shift) % keys.ranks, (rank + shift) % keys.ranks
        pieces = ring_pieces(queries, keys, rule, rank, source)
        received = _seen(pieces, keys.rows)
        blocks = tuple(_block(piece, device, received.cumsum() - 1) for piece in pieces)
        sent = np.flatnonzero(_seen(ring_pieces(queries, keys, rule, target, rank), keys.rows))
        steps.append(Step(source, int(received.sum()), blocks, target, _as_rows(sent, device)))
    return tuple(steps)


@lru_cache(maxsize=_KEPT)
def gathered_blocks(job: Job) -> tuple[Block, ...]:
    *arguments, device = job
    return tuple(_block(piece, device) for piece in gathered_pieces(*arguments))  # type: ignore[arg-type]


@lru_cache(maxsize=_KEPT)
def order_of(chunks: Chunks, ranks: range, device: torch.device) -> Order:
    by_position = np.concatenate([chunks.places(rank) for rank in ranks]).argsort(kind="stable")
    return Order(to_device(by_position, device), to_device(by_position.argsort(), device))


def take(tensor: Tensor, rows: Rows, axis: int = 1) -> Tensor:
    if isinstance(rows, slice):
        return tensor.narrow(axis, rows.start, rows.stop - rows.start)
    return tensor.index_select(axis, rows)


def count(rows: Rows) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else rows.numel()


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is kept, and autograd may save it later
        return torch.from_numpy(array).to(device, non_blocking=True)


def _seen(pieces: list[Piece], rows: int) -> np.ndarray:
    seen = np.zeros(rows, bool)
    for piece in pieces:
        seen[piece.keys.rows()] = True
    return seen


def _block(piece: Piece, device: torch.device, renumbered: Array | None = None) -> Block:
    kind, queries, keys, gap = piece
    key_rows = keys.rows() if renumbered is None else renumbered[keys.rows()]
    starts_q, starts_kv = (
        to_device(np.append(0, span.length.cumsum()).astype(np.int32), device)
        for span in (queries, keys)
    )
    distances = None
    if gap is not None:
        sequences = np.arange(gap.size).repeat(queries.length)
        distances = to_device(np.stack((rows_of(gap, queries.length, -1), sequences)), device)
    return Block(
        kind,
        _as_rows(queries.rows(), device),
        _as_rows(key_rows, device),
        (int(queries.length.max()), int(keys.length.max())),
        (starts_q, starts_kv),
        distances,
    )


def _as_rows(rows: Array, device: torch.device) -> Rows:
    if (np.diff(rows) != 1).any():
        return to_device(rows, device)
    first = int(rows[0]) if rows.size else 0
    return slice(first, first + rows.size)
