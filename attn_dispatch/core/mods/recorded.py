"""A call's functions: as they were recorded for a request, and as a backend gets them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.mods.lowering import UnsupportedLineError, program_of
from attn_dispatch.core.mods.program import Program
from attn_dispatch.core.mods.stand_ins import call_with_stand_ins
from attn_dispatch.core.mods.symbols import Captured, Transcriber
from attn_dispatch.core.torch_compat.dynamo import at_trace_time

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

CLEAR, HIDDEN, MIXED = 1, 2, 3
"""A block's state has one bit for having visible pairs, and one for having hidden ones."""


class Recorded(NamedTuple):
    """The transcripts of a request's functions, and all that they read. The ops take these."""

    score_mod: str | None
    mask_mod: str | None
    captured: Sequence[Tensor]
    """With a block mask, the last of these is its int8 [b, h, query blocks, key blocks] states."""
    integers: Sequence[int]
    reals: Sequence[float]
    blocks: Sequence[int] = ()
    """A block mask has the queries and the keys of one block, and then those of the whole mask."""


NO_MODS = Recorded(None, None, (), (), ())


class Mods(NamedTuple):
    """A checked call's functions. Their tensors are `Call.captured`."""

    score: Program | None
    mask: Program | None
    integers: tuple[int, ...]
    reals: tuple[float, ...]
    block_size: tuple[int, ...] = ()
    """It is given with a block mask, whose states only say what `mask` would give in each block."""
    trained: tuple[bool, ...] = ()
    """Whether each tensor needs its gradient."""


def record(
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    device: torch.device,
    float_dtype: torch.dtype = torch.float32,
    earlier: Recorded = NO_MODS,
) -> Recorded:
    """Run the functions on symbols, and raise if either cannot be compiled.

    A key is visible if both `mask_mod` and any `earlier` mask say so.
    """
    captured = Captured(device, float_dtype, *earlier[2:5])
    score = None if score_mod is None else _transcript("score_mod", score_mod, captured, None)
    mask = earlier.mask_mod
    if mask_mod is not None:
        mask = _transcript("mask_mod", mask_mod, captured, mask)
    lists = captured.tensors, captured.integers, captured.reals
    return Recorded(score, mask, tuple(lists[0]), tuple(lists[1]), tuple(lists[2]))


@at_trace_time
def is_used(name: str, transcript: str) -> bool:
    """Tell whether the result of a recorded mask depends on one of its arguments."""
    return program_of(transcript, torch.float32).depends_on(name)


def compiled(recorded: Recorded, float_dtype: torch.dtype, trained: Sequence[bool] = ()) -> Mods:
    """A mask computes in fp32 whatever the call's dtype, as it did when its states were found."""
    score = recorded.score_mod and program_of(recorded.score_mod, float_dtype)
    mask = recorded.mask_mod and program_of(recorded.mask_mod, torch.float32)
    numbers = tuple(recorded.integers), tuple(recorded.reals), tuple(recorded.blocks[:2])
    return Mods(score or None, mask or None, *numbers, tuple(trained))


def _transcript(kind: str, function: Any, captured: Captured, earlier: str | None) -> str:
    if not callable(function):
        raise TypeError(f"{kind} is a {type(function).__name__}; expected a function")
    text = _run(function, Transcriber(kind, captured, earlier))
    if (fault := _fault_in(text, captured.score_dtype)) is not None:
        # The second run raises from within the function, so the error can name the line.
        _run(function, Transcriber(kind, captured, earlier, fault))
        raise NotImplementedError(f"{kind} cannot be compiled: {fault[1]}")
    return text


def _run(function: Any, transcriber: Transcriber) -> str:
    symbols = transcriber.inputs()
    if torch.compiler.is_dynamo_compiling():
        return transcriber.finish(call_with_stand_ins(function, symbols))
    return transcriber.finish(function(*symbols))


@at_trace_time
def _fault_in(text: str, float_dtype: torch.dtype) -> tuple[Any, ...] | None:
    return _fault_found_by_tracing(text, float_dtype)


@lru_cache(maxsize=1024)
def _fault_found_by_tracing(text: str, float_dtype: torch.dtype) -> tuple[Any, ...] | None:
    """The search is slow, and a caller that has a fallback meets the same fault on every call."""
    try:
        program_of(text, float_dtype)
    except UnsupportedLineError as error:
        return error.args
    return None
