"""Cutting a call into blocks of scores, and moving rows between a block and the full tensors."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.call import Call, Sequences

CPU_BLOCK_ELEMENTS = 1 << 21
GPU_BLOCK_ELEMENTS = 1 << 25
_MIN_ROWS, _MAX_BANDED_ROWS = 16, 256


class Rows:
    """Positions `span`, a slice or [n], of the sequences `batch`, whether dense, packed or paged.

    A `shift` of [b] moves the span of each sequence by itself, and may move it out of bounds.
    """

    def __init__(
        self,
        call: Call,
        batch: slice,
        span: slice | Tensor,
        shift: Tensor | None = None,
        *,
        keys: bool,
    ) -> None:
        sequences, tensor = (call.keys, call.k) if keys else (call.queries, call.q)
        padding = call.padding_kv if keys else call.padding_q
        self.span = span if shift is None and isinstance(span, slice) else None
        if isinstance(span, slice):
            positions = torch.arange(span.start, span.stop, device=tensor.device)[None]
        else:
            positions = span[None]

        self.valid: Tensor | None = None
        """[b, n], or None when every row is."""
        if shift is not None:
            wanted = positions + shift[:, None]
            positions = wanted.clamp(0, sequences.max_length - 1)
            self.valid = positions == wanted
        self.positions = positions
        """[b, n], or [1, n] without a shift."""
        if sequences.starts is not None or sequences.used is not None:
            self._keep(positions < _lengths(call, sequences)[batch, None])
        if padding is not None:
            self._keep(~padding[batch].take_along_dim(positions, 1))

        self.index: tuple[slice | Tensor, slice | Tensor] = (batch, span)
        if keys and call.page_table is not None:
            page_count, page_size = tensor.shape[:2]
            pages = call.page_table[batch].take_along_dim(positions // page_size, 1).long()
            self.index = (pages.clamp(0, page_count - 1), (positions % page_size).expand_as(pages))
        elif sequences.starts is not None:
            rows = (sequences.starts[batch, None] + positions).clamp(0, tensor.size(1) - 1)
            self.index = (torch.zeros_like(rows), rows)
        elif shift is not None:
            own = torch.arange(batch.start, batch.stop, device=tensor.device)
            self.index = (own[:, None], positions)

    def read(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Read [b, h, n, d] from a [batch, rows, h, d] tensor, with 0 in the invalid rows."""
        return self._zero_invalid(tensor[self.index].to(dtype)).transpose(1, 2)

    def add_to(self, tensor: Tensor, values: Tensor) -> None:
        """Add values to the rows that `read` reads.

        Invalid rows may alias valid ones, so they add 0.
        """
        values = self._zero_invalid(values.transpose(1, 2)).to(tensor.dtype)
        first, second = self.index
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            tensor.index_put_((first, second), values, accumulate=True)
        else:
            tensor[self.index] += values

    def _keep(self, valid: Tensor) -> None:
        self.valid = valid if self.valid is None else self.valid & valid

    def _zero_invalid(self, rows: Tensor) -> Tensor:
        return rows if self.valid is None else torch.where(self.valid[:, :, None, None], rows, 0)


class Block(NamedTuple):
    batch: slice
    queries: Rows
    keys: Rows
    offset: Tensor | int
    """The diagonal's offset is a number, or [b, 1, 1, 1]."""

    def cut(self, tensor: Tensor) -> Tensor:
        """Return this block's part of a tensor that broadcasts to [b, h, sq, skv]."""
        view, index = self._part(tensor)
        if self.queries.span is None and tensor.size(2) > 1:
            view = view.index_select(2, self.queries.positions[0])
        return view if index is None else view.take_along_dim(index, 3)

    def add_to(self, tensor: Tensor, values: Tensor) -> None:
        """Add values to the part that `cut` reads.

        The queries must be a slice. With shifted keys, it must be a single sequence.
        """
        view, index = self._part(tensor)
        if index is None:
            view += values.sum_to_size(view.shape)
        else:
            values = values.sum_to_size(*view.shape[:3], values.size(3))
            view.scatter_add_(3, index.expand_as(values), values)

    def _part(self, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a view, and the keys that are still to be gathered from it, if any."""
        spans = self.batch, None, self.queries.span, self.keys.span
        pairs = zip(spans, tensor.shape, strict=True)
        view = tensor[tuple(span if span and size > 1 else slice(None) for span, size in pairs)]
        is_done = self.keys.span is not None or tensor.size(3) == 1
        return view, None if is_done else self.keys.positions[:, None, None]


def blocks(call: Call) -> Iterator[Block]:
    """Blocks that each hold all the keys their queries can see. Both passes get the same ones."""
    params = call.params
    budget = CPU_BLOCK_ELEMENTS if call.q.is_cpu else GPU_BLOCK_ELEMENTS
    heads, dim = params.num_heads, max(params.head_dim_qk, params.head_dim_v)
    max_q, max_kv = call.queries.max_length, call.keys.max_length
    offsets, (left, right) = call.diagonal_offsets(), params.band.reach(max_q + max_kv)
    width = min(max_kv, min(max_q, _MAX_BANDED_ROWS) + left + right)
    rows = min(max(budget // (heads * width), _MIN_ROWS), max_q)
    if params.band.is_bounded:
        rows = min(rows, _MAX_BANDED_ROWS)
    sequences = max(budget // (heads * max(rows * width, (rows + width) * dim)), 1)
    # Windows on different diagonals are gathered, as a slice would need all the keys between them.
    shifts = offsets if isinstance(offsets, Tensor) and width < max_kv else None
    if shifts is not None and params.core_attention_bias_requires_grad:
        sequences = 1  # so that the bias's gradient is summed in a fixed order
    is_known = isinstance(offsets, int) or call.q.is_cpu

    for first in range(0, params.batch_size, sequences):
        batch = slice(first, min(first + sequences, params.batch_size))
        length_q, length_kv = _longest(call, call.queries, batch), _longest(call, call.keys, batch)
        offset = offsets if isinstance(offsets, int) else offsets[batch, None, None, None]
        lowest, highest = _extremes(offset) if is_known else (-max_q, max_kv)
        for start in range(0, length_q, rows):
            span = slice(start, min(start + rows, length_q))
            seen = slice(max(start + lowest - left, 0), min(span.stop + highest + right, length_kv))
            if seen.start >= seen.stop:
                continue
            if shifts is None:
                keys = Rows(call, batch, seen, keys=True)
            else:
                window = slice(start - left, span.stop + right)
                keys = Rows(call, batch, window, shifts[batch], keys=True)
            yield Block(batch, Rows(call, batch, span, keys=False), keys, offset)


def whole(call: Call, queries: Tensor | None = None) -> Block:
    """Return one block of all sequences and keys, with all queries or those at [n] positions."""
    params, offsets = call.params, call.diagonal_offsets()
    batch, span = slice(0, params.batch_size), slice(0, params.max_seqlen_q)
    return Block(
        batch,
        Rows(call, batch, span if queries is None else queries, keys=False),
        Rows(call, batch, slice(0, params.max_seqlen_kv), keys=True),
        offsets if isinstance(offsets, int) else offsets[:, None, None, None],
    )


def _extremes(offset: Tensor | int) -> tuple[int, int]:
    return (offset, offset) if isinstance(offset, int) else (int(offset.min()), int(offset.max()))


def _lengths(call: Call, sequences: Sequences) -> Tensor:
    return sequences.lengths(call.params.batch_size, call.q.device)


def _longest(call: Call, sequences: Sequences, batch: slice) -> int:
    """Exact on a CPU. Elsewhere a bound, as reading the lengths would cost a sync."""
    if call.q.is_cpu and call.params.is_ragged:
        return int(_lengths(call, sequences)[batch].max())
    return sequences.max_length
