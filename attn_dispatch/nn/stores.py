"""One layer's part of a KV cache: its storage, and the views that attention reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.fp8 import round_to_fp8
from attn_dispatch.nn.step_buffers import as_static


class Heads(NamedTuple):
    groups: int
    dim_k: int
    dim_v: int


class Store(NamedTuple):
    """One layer's keys, or its values."""

    rows: Tensor
    """The [pages * page size + 1, h_kv, d] storage. Padding goes to the last row, never read."""
    descale: Tensor | None

    def write(self, at: Tensor, new: Tensor) -> None:
        if self.descale is not None:
            new = round_to_fp8(new, self.descale[:, None], self.rows.dtype)
        self.rows[at] = new

    def change(self, freed: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Apply `RowChanges`. Vendor kernels read past a sequence's end, and 0 * NaN is NaN."""
        rows = self.rows if self.descale is None else self.rows.view(torch.uint8)
        copies = rows.index_select(0, sources) if sources.numel() else None
        if freed.numel():
            rows.index_fill_(0, freed, 0)
        if copies is not None:
            rows.index_copy_(0, targets, copies)

    def as_static(self) -> "Store":
        descale = None if self.descale is None else as_static(self.descale)
        return Store(as_static(self.rows), descale)

    def pages(self, page_size: int) -> Tensor:
        return self.rows[:-1].unflatten(0, (-1, page_size))


class Cached(NamedTuple):
    """One layer's cache and the current step, as `attention()` takes them."""

    k: Tensor
    v: Tensor
    k_descale: Tensor | None
    v_descale: Tensor | None
    page_table: Tensor
    seqlens_q: Tensor | None
    cu_seqlens_q: Tensor | None
    seqlens_kv: Tensor
    seqlens_prefix: Tensor | None
