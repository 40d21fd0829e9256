"""The cache of `flash_attn_with_kvcache`: where each sequence lies, reading it and adding to it."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import as_integer
from attn_dispatch.core.tensors import as_rows, check_integer, check_tensor
from attn_dispatch.ops.compiling import is_traced


class Cache:
    """Slots and pages alike: a slot is a sequence's only page."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, slots: Tensor | None, pages: Tensor | None
    ) -> None:
        for name, tensor in (("k_cache", k), ("v_cache", v)):
            check_tensor(name, tensor, q.device)
            if tensor.dtype != q.dtype:
                raise TypeError(f"{name} has dtype {tensor.dtype}; expected q's, {q.dtype}")
        as_rows(q, k, v, "bshd", paged=True)
        self.k, self.v, self.batch_size = k, v, q.size(0)
        self.table = self._as_table(slots, pages)
        self.capacity = k.size(1) * (1 if self.table is None else self.table.size(1))

    def count_new(self, k: Tensor | None, v: Tensor | None) -> int:
        """The tokens that each sequence gains."""
        if k is None and v is None:
            return 0
        if k is None or v is None:
            raise ValueError("only one of k and v is given; expected both or neither")
        for name, new, stored in (("k", k, self.k), ("v", v, self.v)):
            check_tensor(name, new, stored.device)
            if new.dtype != stored.dtype:
                raise TypeError(f"{name} has dtype {new.dtype}; expected q's, {stored.dtype}")
            if new.shape != (self.batch_size, *k.shape[1:2], *stored.shape[2:]):
                raise ValueError(
                    f"{name} has shape {list(new.shape)}; expected [{self.batch_size}, new tokens, "
                    f"{stored.size(2)}, {stored.size(3)}], with as many tokens in k as in v"
                )
        return k.size(1)

    def as_lengths(self, cache_seqlens: int | Tensor | None, new: int) -> int | Tensor:
        """Before the new tokens, for which there must be room."""
        if cache_seqlens is None:
            if new:
                raise ValueError("k and v need cache_seqlens, which says where they go")
            return self.capacity
        if isinstance(cache_seqlens, Tensor):
            self._check_per_sequence("cache_seqlens", cache_seqlens)
        else:
            cache_seqlens = as_integer("cache_seqlens", cache_seqlens, 0)
        why = f"the cache holds {self.capacity} tokens per sequence, and {new} are new"
        check_range("cache_seqlens", cache_seqlens, self.capacity - new, why)
        return cache_seqlens

    def positions(self, first: int | Tensor, count: int) -> Tensor:
        """[b, count]"""
        steps = torch.arange(count, device=self.k.device).expand(self.batch_size, count)
        return steps + (first[:, None] if isinstance(first, Tensor) else first)

    def as_arguments(
        self, lengths: int | Tensor, leftpad: Tensor | None, masks_unused: bool
    ) -> dict[str, Any]:
        """Those of `attention()` that read the cache in place.

        flash-attn allows NaN in unused rows. Only backends that allow it too take a mask.
        """
        k, v, width, seqlens = self.k, self.v, self.capacity, None
        if self.table is None and k.size(0) > self.batch_size:
            k, v = k[: self.batch_size], v[: self.batch_size]
        if isinstance(lengths, Tensor):
            seqlens = lengths
        elif self.table is None:
            k, v, width = k[:, :lengths], v[:, :lengths], lengths
        else:
            seqlens = self.table.new_full((self.batch_size,), lengths)
        arguments = {"k": k, "v": v, "seqlens_kv": seqlens, "page_table": self.table}
        if leftpad is not None:
            self._check_per_sequence("cache_leftpad", leftpad)
            check_range("cache_leftpad", leftpad, self.capacity, "it is a position in the cache")
            arguments["attention_mask"] = self.positions(0, width) < leftpad[:, None]
        elif masks_unused and seqlens is not None:
            arguments["attention_mask"] = self.positions(0, width) >= seqlens[:, None]
        return arguments

    def write(self, positions: Tensor, k: Tensor, v: Tensor) -> None:
        if self.table is None:
            pages = torch.arange(self.batch_size, device=k.device)[:, None]
        elif self.table.size(1) == 1:
            pages = self.table
        else:
            page_size = self.k.size(1)
            pages, positions = self.table.gather(1, positions // page_size), positions % page_size
        self.k[pages, positions] = k
        self.v[pages, positions] = v

    def _as_table(self, slots: Tensor | None, pages: Tensor | None) -> Tensor | None:
        stored = self.k.size(0)
        if pages is not None:
            if slots is not None:
                raise ValueError("block_table and cache_batch_idx are both given; expected one")
            check_integer("block_table", pages, self.k.device)
            if pages.dim() != 2 or pages.size(0) != self.batch_size:
                raise ValueError(
                    f"block_table has shape {list(pages.shape)}; "
                    f"expected [{self.batch_size}, pages per sequence]"
                )
            return pages
        if slots is not None:
            self._check_per_sequence("cache_batch_idx", slots)
            check_range("cache_batch_idx", slots, stored - 1, f"k_cache holds {stored} sequences")
            return slots[:, None]
        if stored < self.batch_size:
            raise ValueError(f"k_cache holds {stored} sequences; q has {self.batch_size}")
        return None

    def _check_per_sequence(self, name: str, values: Tensor) -> None:
        check_integer(name, values, self.k.device)
        if values.shape != (self.batch_size,):
            raise ValueError(f"{name} has shape {list(values.shape)}; expected [{self.batch_size}]")


def check_range(name: str, values: int | Tensor, most: int, why: str) -> None:
    """Values on a GPU go unchecked: to read them would cost a sync."""
    if isinstance(values, Tensor) and (not values.is_cpu or is_traced()):
        return
    for value in values.tolist() if isinstance(values, Tensor) else [values]:
        if not 0 <= value <= most:
            raise ValueError(f"{name} holds {value}; expected 0 to {most}, as {why}")
