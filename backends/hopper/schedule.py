"""The order in which a persistent kernel's programs take their tiles.

Tiles are numbered in bundles of heads, with the longest tiles of a bundle first. Small bundles keep
what their tiles share in L2, and large ones leave enough short tiles to even out the end. Only the
last bundle has to do that, so it may be larger than the others.
"""

from typing import NamedTuple

from attn_dispatch.backends.hopper.tiles import is_wide
from attn_dispatch.backends.triton.device.schedule import program_count
from attn_dispatch.backends.triton.tiles import cores
from attn_dispatch.core.call import Call
from attn_dispatch.core.mask import OPEN

_FORWARD_BUNDLE_BYTES = 16 << 20
_BACKWARD_BUNDLE_BYTES = 64 << 20
_MASKED_BACKWARD_BUNDLE_BYTES = 16 << 20
_SMALL_BACKWARD_BUNDLE_BYTES = 4 << 20
_LAST_TILES_PER_CORE = 2
"""A long tile and a short one for each core even out the end. With more, their queries leave L2."""
_BACKWARD_TILE_BYTES = 8 << 20
_MOST_HEADS_IN_A_BAND = 4
"""Tiles in a band start at different queries. With more heads, what they share leaves L2."""
_SEQUENCES_PER_BUNDLE = 48
"""A backward bundle has at most this many sequences, each counted with one tile's heads."""
_FEW_TILES_PER_CORE = 8
_ENOUGH_TILES_PER_CORE = 4
_QUERIES_PER_START, _QUERIES_PER_SUMS = 256, 512
"""To start and store a tile takes as long as this many of its queries, and so do a call's sums."""


class Order(NamedTuple):
    count: int  # type: ignore[assignment]
    """The number of tiles."""
    per_bundle: int
    in_last: int
    """The number of tiles in the last bundle."""
    is_dynamic: bool
    """Whether programs take tiles as they come, or by a fixed deal, which needs no counter."""


class Split(NamedTuple):
    """The queries that one backward tile walks over."""

    heads: int
    shares: int
    """Each head's queries are cut into this many shares, of which a tile has one."""


def forward_order(call: Call, block: int, room: int = _FORWARD_BUNDLE_BYTES) -> Order:
    (_, rows, heads, _), params = call.q.shape, call.params
    count = program_count(rows, params.batch_size, heads, block, call.starts_q is not None)
    bundles = -(-(call.k.nbytes + call.v.nbytes) // room)
    # A fixed deal evens out one run of tiles from long to short, if the host knows their lengths.
    is_fair = _has_even_tiles(call) or (bundles == 1 and _knows_lengths(call))
    per_core = count / cores(call.q.device)
    is_fixed = per_core <= 1 or (is_fair and per_core < _FEW_TILES_PER_CORE)
    return _order(count, bundles, not is_fixed, doubles_last=not (is_fixed or is_fair))


def jvp_order(call: Call, block: int) -> Order:
    """Tiles take three times as long as the forward pass's, so uneven ones get larger bundles."""
    return forward_order(call, block, _FORWARD_BUNDLE_BYTES * (1 if _has_even_tiles(call) else 2))


def backward_split(call: Call, block: int) -> Split:
    """Spread a tile of keys over several programs, where that pays and their order may vary."""
    group = call.q.size(2) // call.k.size(2)
    if call.params.deterministic:
        return Split(group, 1)
    heads = _heads_per_tile(call, block)
    return Split(heads, _shares(call, block) if heads == 1 else 1)


def _shares(call: Call, block: int) -> int:
    """Find the number of shares that ends soonest, if all tiles walk over all of their queries."""
    if call.params.band.is_bounded:
        return 1
    tiles, places = _key_tiles(call, block) * call.q.size(2), cores(call.q.device)
    queries = call.q.shape[:2].numel() // call.params.batch_size

    def duration(shares: int) -> float:
        rounds = -(-tiles * shares // places)
        return rounds * (queries / shares + _QUERIES_PER_START) + _QUERIES_PER_SUMS * (shares > 1)

    most = min(_ENOUGH_TILES_PER_CORE * places // tiles + 1, queries // _QUERIES_PER_START)
    return min(range(1, most + 1), key=duration, default=1)


def _heads_per_tile(call: Call, block: int) -> int:
    """Return how many of a group's query heads one backward tile walks over.

    With all of them, dK and dV need no sums in memory. That pays while there are enough tiles for
    the GPU, and the queries that neighbouring tiles share stay in L2.
    """
    heads, group = call.q.size(2), call.q.size(2) // call.k.size(2)
    by_count = _key_tiles(call, block) * heads // (_ENOUGH_TILES_PER_CORE * cores(call.q.device))
    by_bytes = _BACKWARD_TILE_BYTES // (call.queries.max_length * _bytes_per_query(call))
    is_staggered = call.params.band.is_bounded and not _has_even_tiles(call)
    by_band = _MOST_HEADS_IN_A_BAND if is_staggered else group
    most = max(min(by_count, by_bytes, by_band, group), 1)
    return next(count for count in range(most, 0, -1) if group % count == 0)


def backward_order(call: Call, block: int, split: Split) -> Order:
    heads = split.heads
    count = _key_tiles(call, block) * call.q.size(2) // heads * split.shares
    total, is_even = call.q.shape[:3].numel() * _bytes_per_query(call), _has_even_tiles(call)
    if _knows_lengths(call) and heads == 1 and not is_even:
        order = _order(count, -(-total // _SMALL_BACKWARD_BUNDLE_BYTES), True, doubles_last=False)
        to_even_out = min(_LAST_TILES_PER_CORE * cores(call.q.device), count)
        return order._replace(in_last=max(order.in_last, to_even_out))
    room = _SMALL_BACKWARD_BUNDLE_BYTES if is_even else _BACKWARD_BUNDLE_BYTES
    if _knows_lengths(call):  # Short sequences even out in a bundle that still fits in L2.
        room = min(room, _SEQUENCES_PER_BUNDLE * heads * call.q.size(1) * _bytes_per_query(call))
    elif _is_masked(call):
        room = _MASKED_BACKWARD_BUNDLE_BYTES
    return _order(count, -(-total // room), True, doubles_last=_is_masked(call))


def _order(count: int, bundles: int, is_dynamic: bool, doubles_last: bool) -> Order:
    per_bundle = -(-count // bundles)
    return Order(count, per_bundle, min(per_bundle << doubles_last, count), is_dynamic)


def _key_tiles(call: Call, block: int) -> int:
    return program_count(
        call.k.size(1), call.params.batch_size, 1, block, call.starts_kv is not None
    )


def _bytes_per_query(call: Call) -> int:
    """Count a head of q and of dO, and any fp32 sums of dQ."""
    return (2 if is_wide(call) else 6) * call.q.size(3) + 2 * call.v.size(3)


def _is_masked(call: Call) -> bool:
    return call.hidden is not None or call.params.has_mask_mod


def _knows_lengths(call: Call) -> bool:
    return not (call.params.is_ragged or _is_masked(call)) and call.alibi_slopes is None


def _has_even_tiles(call: Call) -> bool:
    """Tell whether no tile is more than twice as long as another."""
    band, rows_q, rows_kv = call.params.band, call.q.size(1), call.k.size(1)
    sees_most = band.right == OPEN or (band.bottom_right and rows_kv >= 2 * rows_q)
    return _knows_lengths(call) and band.left == OPEN and sees_most
