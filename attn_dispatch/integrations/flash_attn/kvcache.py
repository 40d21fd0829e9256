"""`flash_attn_with_kvcache`: turn the new tokens, store them, and attend over the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.mask import as_window
from attn_dispatch.core.precision import widened
from attn_dispatch.core.request import Request
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.core.tracing import is_traced, outside_graphs
from attn_dispatch.dispatch.normalize import normalize
from attn_dispatch.dispatch.plan import plan_for
from attn_dispatch.functional import attend
from attn_dispatch.integrations.flash_attn.bounds import in_range
from attn_dispatch.integrations.flash_attn.cache import Cache
from attn_dispatch.integrations.flash_attn.options import Options, as_plain, without_autocast
from attn_dispatch.nn.rotation import rotate
from attn_dispatch.selection.history import FEW_QUERIES
from attn_dispatch.selection.scope import scoped_names
from attn_dispatch.selection.settings import current_settings


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v into a cache, and run `flash_attn_func` over it. No gradients flow.

    Args:
        q: [b, sq, h, d].
        k_cache, v_cache: [slots, capacity, h_kv, d], or with `block_table` [pages, page size,
            h_kv, d]. A call that is refused leaves them as they were.
        k, v: [b, new tokens, h_kv, d], stored from position `cache_seqlens` on.
        rotary_cos, rotary_sin: [at least the capacity, rotary size / 2]. They turn k and q from
            position `cache_seqlens` on. Without `causal` or a window, all queries take that one.
        cache_seqlens: An int or [b]: where the cached tokens end. None is a full cache.
        cache_batch_idx: [b], the slot of each sequence. By default they take the first b.
        cache_leftpad: [b], where the cached tokens start.
        block_table: [b, pages per sequence].
        rotary_interleaved: Pairs neighbours, and not the two halves.
        num_splits: 0 or 1. Either way the backend decides whether to split the keys.
        return_softmax_lse: Also return the log-sum-exp, [b, h, sq].
    """
    if num_splits not in (0, 1):
        raise ValueError(f"num_splits is {num_splits!r}; expected 0 or 1: backends pick their own")
    check_tensor("q", q)
    options = Options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    cache = Cache(q, k_cache, v_cache, cache_batch_idx, block_table)
    new = cache.count_new(k, v)
    lengths = cache.as_lengths(cache_seqlens, new)

    with torch.no_grad(), without_autocast(q):
        if rotary_cos is not None or rotary_sin is not None:
            if k is None:
                raise ValueError("rotary_cos and rotary_sin need k and v, the new tokens")
            rotary = _Rotary(rotary_cos, rotary_sin, rotary_interleaved, cache)
            steps = q.size(1) if _is_ordered(options, cache.capacity) else 1
            first = lengths if steps <= new else rotary.with_room(lengths, steps)
            q, k = rotary.turn(q, first, steps), rotary.turn(k, lengths, new)
        ends = lengths + new if new else lengths
        stored = cache.as_arguments(ends, cache_leftpad, _may_meet_vendor_kernel(q))
        request = options.request(q, return_lse=return_softmax_lse, **stored)
        if k is not None and v is not None:
            if not is_traced():
                _raise_if_refused(request)
            cache.write(lengths, cache_seqlens, k, v)
        return attend(request)


class _Rotary:
    def __init__(self, cos: Any, sin: Any, interleaved: bool, cache: Cache) -> None:
        dim = cache.k.size(3)
        for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
            check_tensor(name, table, cache.k.device)
            if not table.is_floating_point():
                raise TypeError(f"{name} has dtype {table.dtype}; expected a floating-point dtype")
            is_alike = table.dim() == 2 and table.shape == cos.shape
            if not is_alike or table.size(0) < cache.capacity or not 0 < table.size(1) <= dim // 2:
                raise ValueError(
                    f"{name} has shape {list(table.shape)}; expected both tables to have one "
                    f"shape, [at least {cache.capacity} positions, at most {dim // 2} pairs]"
                )
        self._tables, self._interleaved, self._cache = (cos, sin), interleaved, cache

    def with_room(self, first: int | Tensor, steps: int) -> int | Tensor:
        """Check that the tables cover the queries, which may run past the end of the cache."""
        most = self._tables[0].size(0) - steps
        return in_range("cache_seqlens", first, most, "rotary_cos must cover every query")

    def turn(self, x: Tensor, first: int | Tensor, steps: int) -> Tensor:
        """Rotate x from position `first` on, which must leave `steps` positions in the tables."""
        positions = self._cache.positions(first, steps)
        cos, sin = (self._for_pairs(widened(table[positions])) for table in self._tables)
        return rotate(x, (cos, sin), self._interleaved)

    def _for_pairs(self, rows: Tensor) -> Tensor:
        """Spread [b, s, pairs] over [b, s, 1, rotary size]."""
        return torch.stack((rows, rows), 3 if self._interleaved else 2).flatten(2)[:, :, None]


def _is_ordered(options: Options, capacity: int) -> bool:
    """Tell whether there is a band. To flash-attn, a side that spans the whole cache is open."""
    sides = as_window(as_plain(options.window_size)) or ()
    return options.causal or any(0 <= side < capacity for side in sides)


def _may_meet_vendor_kernel(q: Tensor) -> bool:
    """Tell whether routing may pick a vendor's kernel. It gives short steps to `triton`."""
    if not q.is_cuda or q.size(1) <= FEW_QUERIES or scoped_names():
        return False
    return is_traced() or not current_settings().forced


@outside_graphs
def _raise_if_refused(request: Request) -> None:
    """Do all that `attention()` does, short of running a kernel."""
    plan_for(normalize(request))
