"""Tracing a transcript with `make_fx`, into a `Program`.

PyTorch's own decompositions, type promotion and autograd thus give each operation its meaning.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from attn_dispatch.core.mods import transcript
from attn_dispatch.core.mods.program import COMPARISONS, OPERATIONS, Node, Program
from attn_dispatch.core.mods.transcript import Line
from attn_dispatch.core.torch_compat import private

_COPIES = (
    *("alias", "clone", "detach", "lift_fresh_copy", "view_of", "broadcast_in_dim", "expand"),
    *("view", "reshape", "squeeze", "unsqueeze", "convert_element_type"),
)
"""On one element, these at most change the dtype."""
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILL_ARGUMENTS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
_UNDECOMPOSED = ("floor_divide", "remainder")
"""A kernel does these in fewer steps than their decompositions take."""
_RENAMED = {
    "shift_left": "bitwise_left_shift",
    "shift_right_arithmetic": "bitwise_right_shift",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "erf_inv": "erfinv",
}


class UnsupportedLineError(NotImplementedError):
    """Its arguments are the number of a transcript's line that cannot be compiled, and why."""


@lru_cache(maxsize=1024)
def program_of(text: str, float_dtype: torch.dtype) -> Program:
    """Return the program of a transcript, which computes its floats in this dtype."""
    lines = transcript.lines_of(text)
    return _tracing_thread(os.getpid()).submit(_program_or_fault, lines, float_dtype).result()


@cache
def _tracing_thread(_process: int) -> ThreadPoolExecutor:
    """It has none of the caller's modes, and autograd works there even within an op.

    It must stay alive: without a GPU, PyTorch crashes once a thread that made fake tensors ends.
    """
    return ThreadPoolExecutor(1, "attn_dispatch_tracing")


def _program_or_fault(lines: list[Line], float_dtype: torch.dtype) -> Program:
    try:
        return _traced(lines, float_dtype)
    except Exception:
        for number in range(len(lines)):  # The shortest part that fails ends in the culprit.
            try:
                _traced(lines[: number + 1], float_dtype)
            except Exception as error:
                raise UnsupportedLineError(number, str(error).splitlines()[0]) from None
        raise


def _traced(lines: list[Line], float_dtype: torch.dtype) -> Program:
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    given = [at for at, line in enumerate(lines) if line.is_given]
    is_score = lines[0].rest[0] == "score"
    examples = [lines[at].example(float_dtype, "cpu") for at in given]
    reads = [at for at in given if lines[at].word == "read"]
    trained = [
        at
        for at, x in zip(given, examples, strict=True)
        if is_score and x.is_floating_point() and (at == 0 or at in reads)
    ]

    def function(*inputs: Tensor) -> list[Any]:
        leaves = [
            x.detach().requires_grad_(at in trained) for at, x in zip(given, inputs, strict=True)
        ]
        values = transcript.run(lines, iter(leaves))
        result = _result(lines[-1], values[-1], float_dtype if is_score else torch.bool)
        slopes: Any = [None] * len(trained)
        if result.requires_grad:
            by = [values[at] for at in trained]
            slopes = torch.autograd.grad(result, by, torch.ones_like(result), allow_unused=True)
        indices = [[_index(values[int(x)]) for x in lines[at].rest[2:]] for at in reads]
        return [result, *slopes, *(x for of_read in indices for x in of_read)]

    # Some of autograd's formulas work in place, which a second trace undoes.
    functional = torch.func.functionalize(make_fx(function, tracing_mode="fake")(*examples))
    graph: Any = make_fx(functional, _decompositions(), tracing_mode="fake")(*examples)
    result, *rest = graph.graph.output_node().args[0]
    slopes, indices = dict(zip(trained, rest, strict=False)), iter(rest[len(trained) :])
    builder, placeholders = _Builder(graph), {}
    for at, placeholder in zip(given, graph.graph.find_nodes(op="placeholder"), strict=True):
        own = [next(indices) for _ in lines[at].rest[2:]]
        placeholders[at] = builder.add_given(placeholder, lines[at], own)
    slope = builder.operand(slopes.pop(0) or 0.0, float_dtype) if is_score else None
    read_slopes = [(placeholders[at], builder.node(x)) for at, x in slopes.items() if x is not None]
    result = builder.node(result)
    has_detach = any(line.word.endswith(".detach") for line in lines)
    return Program(tuple(builder.nodes), result, slope, tuple(read_slopes), has_detach)


def _result(line: Line, value: Any, dtype: torch.dtype) -> Tensor:
    if line.word in ("constant", "dtype"):
        return torch.ones(1)  # Only the search for a fault ends on such a line.
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_complex():
        raise TypeError("it does not give one real number")
    if line.word == "return" and dtype == torch.bool != value.dtype:
        raise TypeError(f"it is a {value.dtype}, and must be a bool that is True for a visible key")
    return value.to(dtype) if line.word == "return" else value


def _index(value: Tensor) -> Tensor:
    if value.is_floating_point() or value.dtype == torch.bool:
        raise TypeError(f"it is a {value.dtype}, and must be an integer")
    return value


@cache
def _decompositions() -> dict[Any, Any]:
    kept = {*_COPIES, *_FILLS, *_FILL_ARGUMENTS, *_UNDECOMPOSED}
    rules = {
        op: rule
        for op, rule in private.decompositions.items()
        if hasattr(op, "overloadpacket") and _name(op) not in kept and not _is_in_place(op)
    }
    return rules | {op: _CLAMPS[_name(op)] for op in rules if _name(op) in _CLAMPS}


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """PyTorch's rule compares and selects, which hides that the result only rises with x."""
    for bound, function in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            dtype = torch.result_type(x, bound)
            x = function(
                x, bound if isinstance(bound, Tensor) else x.new_full((), bound, dtype=dtype)
            )
    return x


_CLAMPS = {"clamp": _clamp, "clamp_min": _clamp, "clamp_max": lambda x, high: _clamp(x, None, high)}


def _is_in_place(op: Any) -> bool:
    return str(op).endswith("out") or (_name(op).endswith("_") and not _name(op).endswith("__"))


def _name(op: Any) -> str:
    return getattr(op, "overloadpacket", op).__name__


class _Builder:
    """It turns the nodes of a traced graph into those of a program, each of them once."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.nodes: list[Node] = []
        self._module = module
        self._numbers: dict[Any, int] = {}
        for node in module.graph.nodes:
            if hasattr(node.target, "overloadpacket") and _is_in_place(node.target):
                raise NotImplementedError("it changes a value in place")

    def add_given(self, placeholder: fx.Node, line: Line, indices: list[fx.Node]) -> int:
        dtype, (word, rest) = placeholder.meta["val"].dtype, line
        if word == "input":
            node = Node(word, dtype, detail=rest[0])
        else:
            node = Node(word, dtype, tuple(map(self.node, indices)), int(rest[0]))
        # Two reads of one element stay apart, as each has a derivative of its own.
        self.nodes.append(node)
        self._numbers[placeholder] = len(self.nodes) - 1
        return len(self.nodes) - 1

    def node(self, traced: fx.Node) -> int:
        if traced not in self._numbers:
            self._numbers[traced] = self._converted(traced)
        return self._numbers[traced]

    def operand(self, value: Any, dtype: torch.dtype) -> int:
        if not isinstance(value, fx.Node):
            exact = torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
            return self._add(Node("constant", dtype, detail=exact.to(dtype).item()))
        number = self.node(value)
        if self.nodes[number].dtype == dtype:
            return number
        return self._add(Node("cast", dtype, (number,)))

    def _converted(self, traced: fx.Node) -> int:
        dtype, arguments = traced.meta["val"].dtype, traced.args
        if traced.op == "get_attr":
            return self.operand(getattr(self._module, str(traced.target)).item(), dtype)
        name = _RENAMED.get(name := _name(traced.target), name)
        if name in _COPIES:
            return self.operand(arguments[0], dtype)
        if name in _FILLS or name in _FILL_ARGUMENTS:
            value = _FILLS[name] if name in _FILLS else arguments[_FILL_ARGUMENTS[name]]
            return self.operand(value, dtype)
        if name == "div":
            name = "true_divide" if dtype.is_floating_point else "trunc_divide"
        if name not in OPERATIONS:
            raise NotImplementedError(f"it needs {name}, which is not among the elementwise ops")
        dtypes = [dtype] * len(arguments)
        if name == "where":
            dtypes[0] = torch.bool
        elif name in (*COMPARISONS, "signbit"):
            tensor = next(x for x in arguments if isinstance(x, fx.Node))
            dtypes = [tensor.meta["val"].dtype] * len(arguments)
        return self._add(Node(name, dtype, tuple(map(self.operand, arguments, dtypes))))

    def _add(self, node: Node) -> int:
        key = repr(node)  # It tells 0.0 from -0.0, and finds NaN again.
        if key not in self._numbers:
            self._numbers[key] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[key]
