"""Which tiles a persistent program works on.

One warp picks each tile and passes it through a queue. Every other role then works out the
tile's sequences and steps for itself, with the functions that the portable kernels use.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attn_dispatch.backends.hopper.device.pipeline import (
    Gate,
    acquire,
    new_gate,
    reserve,
    stage_of,
)
from attn_dispatch.backends.hopper.gluon import (
    Buffer,
    gl,
    jit,
    mbarrier,
    warpgroup_barrier,
)
from attn_dispatch.backends.triton.device.addressing import (
    Config,
    Seqlens,
    Sequence,
    View,
    find_sequence,
)
from attn_dispatch.backends.triton.device.dropout import Dropout
from attn_dispatch.backends.triton.device.masking import SequenceBand, find_band, limit_to_horizon
from attn_dispatch.backends.triton.device.pairs import Pairs
from attn_dispatch.backends.triton.device.schedule import (
    Summary,
    TileRange,
    find_tile_range,
    numbered_tile,
    step_count,
)
from attn_dispatch.backends.triton.device.scoring import Scoring

DONE = tl.constexpr(-1)
"""This sequence number ends a queue."""
_WORDS = tl.constexpr(4)


class Problem(NamedTuple):
    """The arguments that every attention kernel takes.

    Pass it on as it is: an assignment would turn the constants within it into tensors. Like any
    tuple that holds others with constants, it must end in a constant of its own. Triton 3.6 would
    otherwise silently replace the inner ones by None.
    """

    summary: Summary
    horizons: Any
    scoring: Scoring
    mods: tl.tuple
    bias: Pairs
    hidden: Pairs
    dropout: Dropout
    seqlens_q: Seqlens
    seqlens_kv: Seqlens
    rows_q: tl.tensor
    rows_kv: tl.tensor
    longest_q: tl.tensor
    longest_kv: tl.tensor
    sequences: tl.tensor
    heads: tl.tensor
    left: tl.tensor
    right: tl.tensor
    bottom_right: tl.tensor
    OWNS_KEYS: tl.constexpr


class Schedule(NamedTuple):
    count: tl.tensor
    """The number of tiles."""
    per_bundle: tl.tensor
    in_last: tl.tensor
    counter: tl.tensor
    is_dynamic: tl.tensor
    """If it is 1, programs take tiles as they come by the counter, which starts at 0."""


class Work(NamedTuple):
    """A tile of one side of a sequence, and the steps that it takes over the other side."""

    queries: Sequence
    keys: Sequence
    band: SequenceBand
    tiles: TileRange
    steps: tl.tensor
    head: tl.tensor
    first: tl.tensor


class Queue(NamedTuple):
    words: Buffer
    gate: Gate


@jit
def find_work(
    problem: Problem, own_view: View, index: tl.tensor, head: tl.tensor, heads: tl.tensor,
    first: tl.tensor, config: Config, share: tl.tensor = None, shares: tl.tensor = None,
) -> Work:  # fmt: skip
    """Find the steps of the tile that starts at `first`, for `heads` query heads from `head` on."""
    count, left, right = problem.sequences, problem.left, problem.right
    queries = find_sequence(problem.seqlens_q, index, count, problem.rows_q, problem.longest_q)
    keys = find_sequence(problem.seqlens_kv, index, count, problem.rows_kv, problem.longest_kv)
    if problem.OWNS_KEYS:
        own, own_head = keys, head // config.GROUP
        band = find_band(right, left, problem.bottom_right, keys.length, queries.length)
    else:
        own, own_head = queries, head
        band = find_band(left, right, problem.bottom_right, queries.length, keys.length)
    band = limit_to_horizon(band, problem.horizons, index, head, problem.heads, heads)
    tiles = find_tile_range(
        band, problem.hidden, problem.summary, own_view, own, own_head, first, config,
        share=share, shares=shares,
    )  # fmt: skip
    if problem.OWNS_KEYS:
        # Keys beyond the length would add to dQ, so a tile that has some is masked on every step.
        inner_end = tl.where(first + config.OWN > keys.length, tiles.inner_begin, tiles.inner_end)
        tiles = TileRange(
            tiles.begin, tiles.inner_begin, inner_end, tiles.end,
            tiles.mixed_begin, tiles.mixed_count, tiles.summary_row,
        )  # fmt: skip
    steps = step_count(tiles, True) + step_count(tiles, False)
    return Work(queries, keys, band, tiles, steps, head, first)


@jit
def new_queue(STAGES: tl.constexpr, WARPGROUPS: tl.constexpr) -> Queue:
    layout: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    words = gl.allocate_shared_memory(tl.int32, [STAGES, _WORDS], layout)
    return Queue(words, new_gate(STAGES, WARPGROUPS + 1))


@jit
def deal_tiles(
    problem: Problem, queue: Queue, schedule: Schedule, heads: tl.tensor, heads_per_tile: tl.tensor,
    config: Config,
) -> None:  # fmt: skip
    """Run the warp that picks tiles. That takes microseconds, in which no load should wait."""
    if problem.OWNS_KEYS:
        seqlens, rows, longest = problem.seqlens_kv, problem.rows_kv, problem.longest_kv
    else:
        seqlens, rows, longest = problem.seqlens_q, problem.rows_q, problem.longest_q
    number, taken, sent = tl.program_id(0), 0, 0
    while number < schedule.count:
        index, lane, first = numbered_tile(
            number, schedule.count, schedule.per_bundle, seqlens, rows, problem.sequences,
            heads // heads_per_tile, config.OWN, not problem.OWNS_KEYS, schedule.in_last,
        )  # fmt: skip
        if first < find_sequence(seqlens, index, problem.sequences, rows, longest).writable:
            _send(queue, sent, index, lane * heads_per_tile, first)
            sent += 1
        # The next `_send` needs this stage. Waiting first lets an idle program take the tile.
        reserve(queue.gate, sent)
        taken += 1
        number = _next_number(schedule, taken)
    _send(queue, sent, DONE, 0, 0)


@jit
def _next_number(schedule: Schedule, taken: tl.tensor) -> tl.tensor:
    """Return the number of a program's next tile, after it has taken this many.

    A fixed deal goes back and forth, so a program that got a long tile gets a short one next.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    if schedule.is_dynamic:
        number = programs + tl.atomic_add(schedule.counter, 1, sem="relaxed")
    else:
        number = taken * programs + tl.where(taken % 2 == 0, program, programs - 1 - program)
    return number


@jit
def _send(
    queue: Queue, turn: tl.tensor, index: tl.tensor, head: tl.tensor, first: tl.tensor
) -> None:
    """Fill a stage that is free."""
    at, stage = _word_numbers(), stage_of(queue.gate, turn)
    queue.words.index(stage).store(tl.where(at == 0, index, tl.where(at == 1, head, first)))
    warpgroup_barrier()
    mbarrier.arrive(queue.gate.full.index(stage))


@jit
def receive(queue: Queue, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the next tile's sequence, first head and first row. Release the stage afterwards."""
    at = _word_numbers()
    words = queue.words.index(acquire(queue.gate, turn)).load(at.type.layout)
    warpgroup_barrier()
    return _word(words, at == 0), _word(words, at == 1), _word(words, at == 2)


@jit
def _word_numbers() -> tl.tensor:
    """Every thread holds all of the words."""
    return gl.arange(0, _WORDS, gl.BlockedLayout([_WORDS], [32], [gl.num_warps()], [0]))


@jit
def _word(words: tl.tensor, is_wanted: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_wanted, words, 0), 0)
