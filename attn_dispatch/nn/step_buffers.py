"""A decoding step on one device, in tensors that keep their addresses for CUDA graphs."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core.plain import writable
from attn_dispatch.core.torch_compat.dynamo import mark_static_address
from attn_dispatch.nn.page_pool import PagePool, Step

ROWS, POSITIONS = 0, 1
_NEW, _TOTAL, _PREFIX, _OFFSETS, _LINES = 2, 3, 4, 5, 6
"""The lines hold the `ROWS` and `POSITIONS` of each sequence's first new token, then these."""
_LARGEST_UNPINNED = 64 << 10
"""CUDA takes up to this many bytes from ordinary memory at once, without waiting for the GPU."""


def as_static(tensor: Tensor) -> Tensor:
    """Make a tensor writable in any mode, and keep `mode="reduce-overhead"` from copying it."""
    tensor = writable(tensor)
    mark_static_address(tensor)
    return tensor


def static_zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return as_static(torch.zeros(shape, dtype=dtype, device=device))


def staged(values: Any, device: torch.device) -> Tensor:
    """Make a tensor that can be copied to the device while earlier steps still run."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    needs_pinning = values.nbytes > _LARGEST_UNPINNED and device.type == "cuda"
    return tensor.pin_memory() if needs_pinning else tensor


class StepBuffers:
    """The current step's lengths, page table, cache rows and positions on one device.

    Sequences and tokens beyond the step's are empty: they have position 0 and go to `spare_row`.
    All but the table lie in one tensor, so that a step usually takes one copy.
    """

    def __init__(self, pool: PagePool, step: Step, device: torch.device) -> None:
        self.spare_row, self.device = pool.pages * pool.page_size, device
        self._width = pool.max_sequences // 4 * 4 + 4  # aligns each line to 16 bytes
        self._tokens_from = _LINES * self._width
        self._words = static_zeros(
            self._tokens_from + 2 * (self.spare_row + 1), dtype=torch.int32, device=device
        )
        """The lines, with a word for each sequence, and then each new token's row and position."""
        pages = pool.pages_for(pool.max_length)
        self.table = static_zeros(pool.max_sequences, pages, dtype=torch.int32, device=device)
        self.clear()
        self.load(step)

    def clear(self) -> None:
        """Reset the buffers that `load` overwrites only in part."""
        self.table.zero_()
        self._of_tokens(ROWS).fill_(self.spare_row)
        self._of_tokens(POSITIONS).zero_()
        self._tokens_in_use, self._loaded_table = 0, None

    def load(self, step: Step) -> None:
        new, total, table, rows, positions, prefixes, _ = step
        count, tokens, width, start = len(new), len(rows), self._width, self._tokens_from
        offsets = list(accumulate(new, initial=0))
        words = np.zeros(start + 2 * max(tokens, self._tokens_in_use), np.int32)
        words[start : start + 2 * tokens : 2] = rows
        words[start + 1 : start + 2 * tokens : 2] = positions
        if tokens < self._tokens_in_use:
            words[start + 2 * tokens :: 2] = self.spare_row
        self._tokens_in_use = tokens

        if new.count(1) < count:
            firsts = list(zip(offsets, new, strict=False))
            rows = [rows[at] if n else self.spare_row for at, n in firsts]
            positions = [positions[at] if n else 0 for at, n in firsts]
        for line, values in enumerate((rows, positions, new, total)):
            words[line * width : line * width + count] = values
        if prefixes:
            words[_PREFIX * width : _PREFIX * width + count] = prefixes
        words[count:width] = self.spare_row
        words[_OFFSETS * width : _OFFSETS * width + count + 1] = offsets
        words[_OFFSETS * width + count : start] = tokens

        self._words[: len(words)].copy_(staged(words, self.device), non_blocking=True)
        if table is not self._loaded_table:
            corner = self.table[: table.shape[0], : table.shape[1]]
            corner.copy_(staged(table, self.device), non_blocking=True)
            self._loaded_table = table

    def new_lengths(self, sequences: int) -> Tensor:
        return self._line(_NEW, sequences)

    def total_lengths(self, sequences: int) -> Tensor:
        return self._line(_TOTAL, sequences)

    def prefix_lengths(self, sequences: int) -> Tensor:
        return self._line(_PREFIX, sequences)

    def new_offsets(self, sequences: int) -> Tensor:
        return self._line(_OFFSETS, sequences + 1)

    def first_positions(self) -> Tensor:
        """Return the position of each sequence's first new token, for a batch of any size."""
        return self._line(POSITIONS, self._width)

    def of_packed(self, which: int, tokens: int) -> Tensor:
        """Return the `ROWS` or `POSITIONS` of a packed batch, as [tokens]."""
        known = self._of_tokens(which)
        if tokens <= known.size(0):
            return known[:tokens]
        return F.pad(known, (0, tokens - known.size(0)), value=self.spare_row * (which == ROWS))

    def of_padded(self, which: int, sequences: int, tokens: int) -> Tensor:
        """Return the `ROWS` or `POSITIONS` of a padded batch, as [sequences, tokens]."""
        if tokens == 1:
            return self._line(which, sequences)[:, None]
        within = torch.arange(tokens, device=self.device)
        packed = self.new_offsets(sequences)[:-1, None] + within
        packed = packed.where(within < self.new_lengths(sequences)[:, None], self.spare_row)
        return self._of_tokens(which)[packed]

    def _line(self, line: int, length: int) -> Tensor:
        return self._words[line * self._width : (line + 1) * self._width][:length]

    def _of_tokens(self, which: int) -> Tensor:
        return self._words[self._tokens_from + which :: 2]
