"""A call's functions: as they were recorded for a request, and as a backend gets them."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.mods.lowering import UnsupportedLineError, program_of
from attn_dispatch.core.mods.program import Program
from attn_dispatch.core.mods.stand_ins import call_with_stand_ins
from attn_dispatch.core.mods.symbols import Captured, Symbol, Transcriber, users_line
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time, functions_applied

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
    """A block mask has the queries and keys of one block and of the whole, then its fixed axes."""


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


def varies_with(name: str, transcript: str, captured: Sequence[Tensor]) -> bool:
    """Tell whether a mask may change with an argument. It cannot by indexing an axis of size 1."""
    axes = _axes_indexed_by(name, transcript)
    return axes is None or any(captured[number].size(axis) != 1 for number, axis in axes)


@at_trace_time
def _axes_indexed_by(name: str, transcript: str) -> tuple[tuple[int, int], ...] | None:
    """Return each (tensor, axis) that an argument indexes, or None if the mask computes with it."""
    return _axes_found_in_program(name, transcript)


@lru_cache(maxsize=1024)
def _axes_found_in_program(name: str, transcript: str) -> tuple[tuple[int, int], ...] | None:
    program = program_of(transcript, torch.float32)
    uses = [
        (node, axis)
        for node in (program.nodes[at] for at in program.needed_for([program.result]))
        for axis, operand in enumerate(program.nodes[at] for at in node.operands)
        if (operand.operation, operand.detail) == ("input", name)
    ]
    if any(node.operation != "read" for node, _ in uses):
        return None
    return tuple((node.detail, axis) for node, axis in uses)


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
    symbols, is_dynamo = transcriber.inputs(), torch.compiler.is_dynamo_compiling()
    call = call_with_stand_ins if is_dynamo else _call_on_symbols
    if not transcriber.is_differentiated:
        return transcriber.finish(call(function, symbols))
    count = functions_applied if is_dynamo else private.next_node_number
    before = count()
    result = call(function, symbols)
    # In eager mode, an operation on a trained tensor makes a node too.
    if count() != before and (is_dynamo or _applies_a_function(function, transcriber.captured)):
        raise NotImplementedError(
            "score_mod cannot use a torch.autograd.Function, as its backward would be lost: "
            "write the gradient with detach(), as in x + (x.round() - x).detach()"
        )
    return transcriber.finish(result)


def _call_on_symbols(function: Any, symbols: list[Symbol]) -> Any:
    try:
        return function(*symbols)
    except (TypeError, RuntimeError) as error:
        if re.search(r"\b(Symbol|Slice)\b", str(error)) is None:
            raise
        raise NotImplementedError(
            f"{symbols[0].transcriber.kind} cannot use a value in the way shown above: pass single "
            f"values to PyTorch's operations, or index each axis of a tensor{users_line(error)}"
        ) from error


def _applies_a_function(function: Any, captured: Captured) -> bool:
    """Without gradients, only an `autograd.Function` still makes a node."""
    spare, before = Captured(captured.device, captured.score_dtype), private.next_node_number()
    with torch.no_grad():
        function(*Transcriber("score_mod", spare, None).inputs())
    return private.next_node_number() != before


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
