"""The lowest and the highest value of a node within a tile, by interval arithmetic on scalars.

A relative bias clamps its index, so most tiles read one element of its table. Where the bounds of
an index meet, the kernel reads that element once and not for each pair.
"""

from collections.abc import Callable

import torch

from attn_dispatch.core.mods.program import Node, Program

Bounds = tuple[str, str]
POSITIONS = frozenset({"q_idx", "kv_idx"})

_RISING = {"add", "maximum", "minimum", "floor", "ceil", "round", "trunc", "log", "log2", "sqrt"}
_BY_A_SCALAR = ("mul", "true_divide", "floor_divide", "trunc_divide")
_OF_DIFFERENCE = {"sub": 1, "gt": 1, "ge": 1, "lt": -1, "le": -1}
"""These rise (1) or fall (-1) with their first operand, and do the opposite with the second."""


def has_bounds(program: Program, number: int) -> bool:
    node, inputs = program.nodes[number], program.inputs_of
    if "score" in inputs[number]:
        return False
    if node.operation == "input" or not inputs[number] & POSITIONS:
        return True
    varies = [bool(inputs[x] & POSITIONS) for x in node.operands]
    is_known = (
        node.operation in (*_RISING, *_OF_DIFFERENCE, "neg", "abs", "where")
        or (node.operation == "cast" and node.dtype in (torch.int32, torch.int64, torch.float32))
        or (node.operation in _BY_A_SCALAR and varies == [True, False])
        or (node.operation == "mul" and varies == [False, True])
    )
    return is_known and all(has_bounds(program, x) for x in node.operands)


def bounds_of(node: Node, operands: list[Bounds], apply: Callable[..., str]) -> Bounds:
    """Return the code for a node's bounds. `apply` gives that of its operation on some names."""
    lows, highs = zip(*operands, strict=True)
    if node.operation in (*_RISING, "cast"):
        return apply(*lows), apply(*highs)
    if node.operation in _OF_DIFFERENCE:
        ends = apply(lows[0], highs[1]), apply(highs[0], lows[1])
        return ends if _OF_DIFFERENCE[node.operation] > 0 else (ends[1], ends[0])
    if node.operation == "where":
        # The condition is the same throughout if its own bounds are.
        return (
            f"tl.minimum({apply(lows[0], *lows[1:])}, {apply(highs[0], *lows[1:])})",
            f"tl.maximum({apply(lows[0], *highs[1:])}, {apply(highs[0], *highs[1:])})",
        )
    both = f"{apply(*lows)}, {apply(*highs)}"
    if node.operation == "abs":
        nearest = f"tl.minimum(tl.maximum({lows[0]}, 0), {highs[0]}).to({lows[0]}.dtype)"
        return apply(nearest), f"tl.maximum({both})"
    return f"tl.minimum({both})", f"tl.maximum({both})"
