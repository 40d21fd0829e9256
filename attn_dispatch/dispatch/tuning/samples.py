"""A call to measure: a real one's sizes, strides, lengths and masks, with random values."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import dense_strides, unexpanded
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.profile import Section

_DRAWN = ("q", "k", "v", "bias")
_MOST_ROOM = 4


def outline(call: Call) -> Call:
    """Put q, k, v and the bias on the meta device, and drop the pages that the call never reads."""
    layouts = {name: hollow(x) for name in _DRAWN if (x := getattr(call, name)) is not None}
    sinks = None if call.sinks is None else call.sinks.detach()
    call = call._replace(**layouts, sinks=sinks, seed=None)  # type: ignore[arg-type]
    if call.page_table is None:
        return call
    pages, table = call.page_table.unique(return_inverse=True)
    k, v = (pool.new_empty(len(pages), *pool.shape[1:]) for pool in (call.k, call.v))
    return call._replace(k=k, v=v, page_table=table.to(call.page_table.dtype))


def drawn(call: Call, generator: torch.Generator) -> Call:
    """Fill an outline with random values on the generator's device."""
    # A sharp softmax would let rounding pass for a wrong answer.
    spread = {"q": min(1.0, call.q.size(3) ** -0.5 / call.scale)}
    tensors: dict[str, Any] = {
        name: random_like(x, generator, spread.get(name, 1.0))
        for name in _DRAWN
        if (x := getattr(call, name)) is not None
    }
    return call._replace(**tensors)


def random_like(like: Tensor, generator: torch.Generator, spread: float = 1.0) -> Tensor:
    dtype = like.dtype if like.element_size() > 1 else torch.bfloat16
    values = torch.empty(_span(like), dtype=dtype, device=generator.device)
    values.normal_(std=spread, generator=generator)
    return values.to(like.dtype).as_strided(like.shape, like.stride())


def save(call: Call, platform: Platform, path: Path) -> None:
    """Write an outline. The file appears whole or not at all."""
    draft = path.with_suffix(".new")
    torch.save((Section.of(platform).model_dump(), asdict(call.params), *call[1:]), draft)
    draft.replace(path)


def load(path: Path) -> tuple[Call, Section]:
    """Return an outline on the CPU, and the platform that it was seen on."""
    platform, params, *rest = torch.load(path, map_location="cpu", weights_only=True)
    return Call(AttentionParams(**params), *rest), Section(**platform)


def moved(call: Call, device: torch.device) -> Call:
    """Copy an outline's real tensors. Those that were expanded, or one and the same, still are.

    It does not wait for a GPU, so read copies on the CPU only after a sync.
    """
    copies = {
        id(x): unexpanded(x).to(device, non_blocking=True, copy=True).expand(x.shape)
        for x in call
        if isinstance(x, Tensor) and not x.is_meta
    }
    return Call._make(copies.get(id(value), value) for value in call)


def hollow(tensor: Tensor) -> Tensor:
    """Keep only the layout. A small part of a large tensor, such as a cache, loses its gaps."""
    has_room = _span(tensor) <= _MOST_ROOM * tensor.numel()
    strides = tensor.stride() if has_room else dense_strides(tensor, tensor.size(3))
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")


def _span(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum(max(size - 1, 0) * stride for size, stride in axes)
