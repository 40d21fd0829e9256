"""A call's mods, as the `mods` argument of a kernel."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch.backends.triton.device import elementwise, ptx
from attn_dispatch.backends.triton.device import mods as on_device
from attn_dispatch.backends.triton.device.mods import NO_MODS, encode
from attn_dispatch.backends.triton.mods import source
from attn_dispatch.backends.triton.mods.source import LOW_BITS, Slot, Tiling
from attn_dispatch.core.mods.program import Program
from attn_dispatch.core.mods.recorded import Mods

Sums = Sequence[Tensor | None]
"""The flat fp32 gradient of each captured tensor, or None for one that is not trained."""


def argument_of(
    mods: Mods | None, captured: Sequence[Tensor], tiling: Tiling, sums: Sums = ()
) -> tuple[Any, ...]:
    if mods is None:
        return NO_MODS
    trained = tuple(x is not None for x in sums)
    functions, slots = _functions(mods.score, mods.mask, tiling, trained if any(trained) else ())
    return *functions, *(_filled(slot, mods, captured, sums) for slot in slots)


@lru_cache(maxsize=1024)
def _functions(
    score: Program | None, mask: Program | None, tiling: Tiling, trained: tuple[bool, ...]
) -> tuple[tuple[Any, ...], list[Slot]]:
    slots: list[Slot] = []
    bodies = (
        score and source.score_function(score, tiling, slots),
        mask and source.mask_function(mask, tiling, slots),
        score and trained and source.scatter_function(score, tiling, slots, trained),
    )
    return tuple(tl.constexpr(_jitted(*body)) if body else None for body in bodies), slots


@cache
def _jitted(parameters: str, *lines: str) -> Any:
    """The same text gives the same function, under the same name in Triton's cache on disk."""
    body = "\n    ".join([f"{parameters}:", *lines])
    name = f"mod_{hashlib.sha256(body.encode()).hexdigest()[:24]}"
    text, path = f"def {name}{body}\n", f"<attn_dispatch {name}>"
    # Triton reads a function's source with `inspect`, which looks here.
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    names = vars(ptx) | vars(elementwise) | vars(on_device)
    exec(compile(text, path, "exec"), names)
    return triton.jit(names[name])


def _filled(slot: Slot, mods: Mods, captured: Sequence[Tensor], sums: Sums) -> Any:
    kind, number, part = slot
    if kind == "real":
        return mods.reals[number]
    if kind == "integer":
        return encode(mods.integers[number])
    if kind == "long":
        rest = mods.integers[number] >> LOW_BITS * part
        return encode(rest if part == 2 else rest % 2**LOW_BITS)
    tensor = captured[number]
    if kind in ("data", "sums"):
        return tensor if kind == "data" else sums[number]
    if kind == "numel":
        return encode(tensor.numel())
    return encode(tensor.size(part) if kind == "size" else tensor.stride(part) * tensor.itemsize)
