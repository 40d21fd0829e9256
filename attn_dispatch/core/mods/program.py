"""`Program`: a function and its derivatives, as a list of simple elementwise operations."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
OPERATIONS = frozenset(
    {"add", "sub", "mul", "true_divide", "floor_divide", "trunc_divide", "remainder", "fmod", "pow"}
    | {"neg", "abs", "sign", "reciprocal", "maximum", "minimum", "fmax", "fmin", "where", "cast"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"}
    | {"bitwise_left_shift", "bitwise_right_shift", "signbit", *COMPARISONS}
    | {"floor", "ceil", "round", "trunc", "sqrt", "rsqrt", "hypot"}
    | {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv", "lgamma"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2"}
    | {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
"""Each has the meaning of PyTorch's function of its name, on operands of one dtype.

`cast` converts to the node's dtype, and `trunc_divide` divides integers toward zero.
"""
_JUMPS = ("floor", "ceil", "round", "trunc", "sign", "floor_divide", "remainder", "fmod")


class Node(NamedTuple):
    operation: str
    """One of `OPERATIONS`, or input, integer, long, real, constant or read."""
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    """The numbers of earlier nodes. Those of a read are its indices."""
    detail: Any = None
    """An input's name, a constant's value, or the place of a number or a tensor in the call's."""


@dataclass(frozen=True, eq=False)
class Program:
    """Calls with the same transcript share one, so it is compared by identity."""

    nodes: tuple[Node, ...]
    result: int
    slope: int | None
    """The result's derivative by the score. A mask has none."""
    read_slopes: tuple[tuple[int, int], ...]
    """Each read of floats that the result depends on, and the result's derivative by it."""
    has_detach: bool = False
    """The slopes honour a `detach()`, but the nodes no longer show it."""

    def needed_for(self, wanted: Iterable[int]) -> list[int]:
        """Return the nodes that these depend on and themselves, each after its operands."""
        needed = set(wanted)
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.nodes[number].operands)
        return sorted(needed)

    @cached_property
    def inputs_of(self) -> tuple[frozenset[str], ...]:
        """For each node, the names of the function's arguments that it depends on."""
        found: list[frozenset[str]] = []
        for node in self.nodes:
            own = frozenset([node.detail] if node.operation == "input" else [])
            found.append(own.union(*(found[x] for x in node.operands)))
        return tuple(found)

    @cached_property
    def decisive(self) -> frozenset[int]:
        """The nodes in which a rounding error could change a choice, an index or a whole number."""
        jumps = (x for x in self.nodes if x.operation in _JUMPS or not x.dtype.is_floating_point)
        needed = self.needed_for(operand for node in jumps for operand in node.operands)
        return frozenset(x for x in needed if "score" not in self.inputs_of[x])

    def depends_on(self, name: str) -> bool:
        return name in self.inputs_of[self.result]
