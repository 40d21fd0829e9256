"""Writing the device functions of a call's programs.

For `lambda score, b, h, q_idx, kv_idx: score + table[kv_idx]` the first of them is:

    def score(mods, at, score, EXACT: tl.constexpr):
        v0 = at.other.to(tl.int32)
        v1 = read(mods[3], offset_of(v0, decode(mods[4]), decode(mods[5])), tl.float32)
        v2 = score + v1
        v3 = full([], 1.0, tl.float32)
        return v2, v3
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from attn_dispatch.backends.triton.device.mods import FUNCTIONS
from attn_dispatch.backends.triton.mods.bounds import POSITIONS, Bounds, bounds_of, has_bounds
from attn_dispatch.backends.triton.mods.operations import constant, expression, type_name
from attn_dispatch.core.mods.program import Node, Program

LOW_BITS = 28
"""A long integer is passed in three parts of this many bits, each of which fits in an int32."""


class Tiling(NamedTuple):
    """How a kernel's tiles lie among the scores."""

    owns_keys: bool = False
    is_aligned: bool = True
    """Whether a tile has one head, and each of its sides begins at a multiple of its size."""


class Slot(NamedTuple):
    """A member of the kernels' `mods` argument."""

    kind: str
    """It is data, size, stride, sums or numel for a tensor; or integer, long or real."""
    number: int
    part: int = 0
    """A tensor's axis, or the part of a long integer."""


def score_function(program: Program, tiling: Tiling, slots: list[Slot]) -> list[str]:
    """Write the function that returns a tile's new scores, and their derivative by the old."""
    writer = _Writer(program, tiling, slots)
    assert program.slope is not None
    results = f"{writer.value(program.result)}, {writer.value(program.slope)}"
    return writer.function("(mods, at, score, EXACT: tl.constexpr)", f"return {results}")


def mask_function(program: Program, tiling: Tiling, slots: list[Slot]) -> list[str]:
    writer = _Writer(program, tiling, slots)
    return writer.function("(mods, at)", f"return {writer.value(program.result)}")


def scatter_function(
    program: Program, tiling: Tiling, slots: list[Slot], trained: Sequence[bool]
) -> list[str]:
    """Write the function that adds a tile's part to the gradients of the captured tensors."""
    writer = _Writer(program, tiling, slots)
    for read, slope in program.read_slopes:
        if trained[program.nodes[read].detail]:
            writer.scatter(program.nodes[read], slope)
    return writer.function("(mods, at, score, grads, counts, EXACT: tl.constexpr)", "return")


class _Writer:
    """The lines of one function so far, and the names that they have given to nodes."""

    def __init__(self, program: Program, tiling: Tiling, slots: list[Slot]) -> None:
        self._program, self._tiling, self._slots = program, tiling, slots
        own, other = ("kv_idx", "q_idx") if tiling.owns_keys else ("q_idx", "kv_idx")
        self._own, self._sides = own, {own: "own", other: "other"}
        self._lines: list[str] = []
        self._indent = ""
        self._values: dict[int, str] = {}
        self._bounds: dict[int, Bounds] = {}

    def function(self, parameters: str, last: str) -> list[str]:
        """Return the parameters, and then the lines of the body."""
        return [parameters, *self._lines, last]

    def value(self, number: int) -> str:
        if number not in self._values:
            node = self._program.nodes[number]
            is_read = node.operation == "read"
            self._values[number] = (
                self._read(number) if is_read else self._assign(self._code(number))
            )
        return self._values[number]

    def scatter(self, read: Node, slope: int) -> None:
        place = self._assign(f"0 * {self._slot('numel', read.detail)}")
        for axis, index in enumerate(read.operands):
            size = self._assign(f"decode({self._slot('size', read.detail, axis)})")
            inside = f"in_bounds({self.value(index)}, {size})"
            place = self._assign(f"{place} * {size} + {inside}.to({place}.dtype)")
        terms = f"tl.where(counts, grads * {self.value(slope)}.to(tl.float32), 0.0)"
        self._write(f"add_at({self._slot('sums', read.detail)}, {place}, {terms})")

    def _code(self, number: int) -> str:
        operation, dtype, operands, detail = self._program.nodes[number]
        if operation == "input":
            member = {"b": "sequence", "h": "head", **self._sides}.get(detail)
            return "score" if member is None else f"at.{member}.to(tl.int32)"
        if operation == "constant":
            return constant(detail, dtype)
        if operation == "real":
            return f"full([], {self._slot(operation, detail)}, {type_name(dtype)})"
        if operation in ("integer", "long"):
            parts = (self._slot(operation, detail, x) for x in range(1 + 2 * (operation == "long")))
            return " + ".join(
                f"(decode({x}).to(tl.int64) << {LOW_BITS * at})" for at, x in enumerate(parts)
            )
        if operation == "floor_divide" and (uniform := self._quotient(*operands)) is not None:
            return f"{uniform}.to({type_name(dtype)})"
        names = [*map(self.value, operands)]
        inputs = self._program.inputs_of
        is_sum = operation in ("add", "sub") and dtype == torch.int32
        if is_sum and inputs[number] >= POSITIONS and self._indent:  # It is for a rare branch.
            is_own = [inputs[x] & POSITIONS == {self._own} for x in operands]
            names = [
                f"per_step({x}, at)" if own else x for x, own in zip(names, is_own, strict=True)
            ]
        return self._applied(number, *names)

    def _applied(self, number: int, *names: str) -> str:
        nodes, may_err = self._program.nodes, number not in self._program.decisive
        return expression(nodes[number], [nodes[x] for x in nodes[number].operands], names, may_err)

    def _quotient(self, dividend: int, divisor: int) -> str | None:
        """Return the code for the number of a position's block, if a whole tile may share it."""
        position, size = self._program.nodes[dividend], self._program.nodes[divisor]
        is_position = position.operation == "input" and position.detail in POSITIONS
        if not (self._tiling.is_aligned and is_position and size.operation == "constant"):
            return None
        side = self._sides[position.detail]
        return (
            f"quotient(at.{side}, at.{side}_first, {_size_of(side)}, {size.detail})"
            if size.detail > 0
            else None
        )

    def _read(self, number: int) -> str:
        node, inputs = self._program.nodes[number], self._program.inputs_of
        varying = [x for x in node.operands if inputs[x] & POSITIONS]
        is_of_pairs = any(inputs[x] >= POSITIONS for x in varying) and self._tiling.is_aligned
        if not (is_of_pairs and all(has_bounds(self._program, x) for x in node.operands)):
            return self._assign(self._element(node, [*map(self.value, node.operands)]))
        bounds = [self._bounds_of(x) for x in node.operands]
        meet = " & ".join(f"({low} == {high})" for low, high in bounds if low != high)
        name = f"r{len(self._lines)}"
        for header, is_uniform in ((f"if {meet}:", True), ("else:", False)):
            with self._branch(header):
                indices = (
                    [low for low, _ in bounds] if is_uniform else map(self.value, node.operands)
                )
                element = self._element(node, [*indices])
                self._write(f"{name} = spread({element}, at)")
        return name

    def _element(self, read: Node, indices: list[str]) -> str:
        """The offsets of the axes are added so that the ones that vary most come last."""
        inputs, offsets = self._program.inputs_of, []
        for axis in sorted(
            range(len(indices)), key=lambda at: len(inputs[read.operands[at]] & POSITIONS)
        ):
            size, stride = (self._slot(kind, read.detail, axis) for kind in ("size", "stride"))
            offsets.append(f"offset_of({indices[axis]}, decode({size}), decode({stride}))")
        total = " + ".join(offsets) or constant(0, torch.int64)
        return f"read({self._slot('data', read.detail)}, {total}, {type_name(read.dtype)})"

    def _bounds_of(self, number: int) -> Bounds:
        node = self._program.nodes[number]
        if not self._program.inputs_of[number] & POSITIONS:
            return self.value(number), self.value(number)
        if number not in self._bounds:
            if node.operation == "input":
                side = self._sides[node.detail]
                ends = f"at.{side}_first", f"at.{side}_first + {_size_of(side)} - 1"
            else:
                operands = [self._bounds_of(x) for x in node.operands]
                ends = bounds_of(node, operands, lambda *names: self._applied(number, *names))
            low, high = (self._assign(f"({x}).to({type_name(node.dtype)})") for x in ends)
            self._bounds[number] = low, high
        return self._bounds[number]

    @contextmanager
    def _branch(self, header: str) -> Iterator[None]:
        """What is computed within a branch is forgotten after it."""
        self._write(header)
        before = self._indent, dict(self._values), dict(self._bounds)
        self._indent += "    "
        yield
        self._indent, self._values, self._bounds = before

    def _slot(self, kind: str, number: int, part: int = 0) -> str:
        if (slot := Slot(kind, number, part)) not in self._slots:
            self._slots.append(slot)
        return f"mods[{len(FUNCTIONS) + self._slots.index(slot)}]"

    def _assign(self, code: str) -> str:
        if code.isidentifier():
            return code
        self._write(f"{(name := f'v{len(self._lines)}')} = {code}")
        return name

    def _write(self, line: str) -> None:
        self._lines.append(self._indent + line)


def _size_of(side: str) -> str:
    return "at.own.shape[0]" if side == "own" else "at.other.shape[1]"
