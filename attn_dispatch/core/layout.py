"""Tensor formats, and the one layout that backends see: [batch, rows, heads, dim]."""

from collections.abc import Sequence

import torch
from torch import Tensor

FORMATS = ("bshd", "sbhd", "bhsd", "thd")


def kv_format_of(qkv_format: str, is_paged: bool) -> str:
    """Return the format of k and v. A pool of pages is [pages, page size, heads, dim]."""
    return "bshd" if is_paged else qkv_format


def to_rows(tensor: Tensor, qkv_format: str) -> Tensor:
    """View a tensor as [batch, rows, heads, dim]. Packed tokens become a batch of one."""
    if qkv_format == "sbhd":
        return tensor.transpose(0, 1)
    if qkv_format == "bhsd":
        return tensor.transpose(1, 2)
    return tensor.unsqueeze(0) if qkv_format == "thd" else tensor


def from_rows(tensor: Tensor, qkv_format: str) -> Tensor:
    """View a [batch, rows, heads, dim] tensor in `qkv_format`. This undoes `to_rows`."""
    return tensor.squeeze(0) if qkv_format == "thd" else to_rows(tensor, qkv_format)


def dense_strides(like: Tensor, dim: int) -> tuple[int, ...]:
    """Return dense strides in the order of `like`'s outer axes, for a head size of `dim`."""
    strides = [1, 1, 1, 1]
    given = like.stride()
    for axis in sorted((2, 1, 0), key=given.__getitem__):
        strides[axis] = dim
        dim *= max(like.size(axis), 1)
    return tuple(strides)


def empty_rows(like: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a result in `like`'s memory order, so that the caller's reshape needs no copy."""
    batch, rows, heads, own_dim = like.shape
    shape = batch, rows, heads, dim or own_dim
    if like.is_contiguous():
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty_strided(shape, dense_strides(like, shape[3]), dtype=dtype)


def in_order_of(result: Tensor, like: Tensor) -> Tensor:
    """Return `result` with the strides that `empty_rows` gives. Copy it only if they differ."""
    strides = dense_strides(like, result.size(3))
    pairs = zip(result.shape, result.stride(), strides, strict=True)
    if all(size == 1 or given == promised for size, given, promised in pairs):
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


def unexpanded(tensor: Tensor) -> Tensor:
    """Undo `expand`: return a view with size 1 on each axis whose stride is 0."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of elements from a tensor's first in memory to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
