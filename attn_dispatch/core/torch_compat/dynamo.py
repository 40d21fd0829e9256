"""Instructions to Dynamo that do not import it, which would cost an eager program seconds."""

import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import SymInt, Tensor
from torch.fx.traceback import get_current_meta

from attn_dispatch.core.torch_compat import private

F = TypeVar("F", bound=Callable[..., Any])


def at_trace_time(function: F) -> F:
    """Mark a function as `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_been_imported() -> bool:
    return "torch._dynamo" in sys.modules


@at_trace_time
def is_exporting() -> bool:
    """Tell whether this is an export. Ask outside the trace: Dynamo in torch 2.11 says True."""
    return torch.compiler.is_exporting()


def mark_static_address(tensor: Tensor) -> None:
    """Keep `mode="reduce-overhead"` from copying the tensor into a buffer of its own."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def trace_only_inline(function: Callable[..., Any]) -> None:
    """Run a function and its callees as plain Python when Dynamo has given up on the caller."""
    skip = private.FrameAction.SKIP
    private.set_frame_strategy(function.__code__, private.FrameStrategy(skip, skip))


def new_dynamic_size(at_least: int) -> SymInt:
    """Make a size that depends on data, in a fake op.

    The public method of this name breaks the graph unless it is compiled with `fullgraph=True`.
    """
    return private.new_unbacked_size(torch.library.get_ctx()._shape_env, at_least)


def is_fused_inference_op(op: object) -> bool:
    """Tell whether `op` is a fused op with which `torch.nn`'s attention modules bypass SDPA."""
    name = getattr(op, "__name__", "").removesuffix(".default")
    return name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


@at_trace_time
def has_memory_budget() -> bool:
    """Tell whether the partitioner may recompute any op to save memory, without its RNG state."""
    config, annotations = private.functorch_config, get_current_meta().get("custom", {})
    has_own_budget = any("memory_budget" in str(name) for name in annotations)
    return has_own_budget or config.activation_memory_budget < 1 or config.aggressive_recomputation


def specialized(number: Any) -> Any:
    """Return a number's value. If a tracer had made it symbolic, that ties the graph to it."""
    if torch.compiler.is_compiling() or not isinstance(number, (int, float)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        return guard_scalar(number)
    return number


def unary_steps_to(tensor: Tensor) -> tuple[str, ...]:
    """Name the operators that made a tensor of `torch.empty`'s in the graph that Dynamo builds."""
    private.comptime(_note_steps)
    return _noted_steps()


_steps: list[str] = []


def _note_steps(frame: Any) -> None:
    node = frame.get_local("tensor").as_proxy().node
    _steps.clear()
    while node.target is not torch.empty:
        if node.target not in (operator.abs, operator.pos, operator.neg, operator.invert):
            raise private.UnsupportedTorchError("compiling this mod", f"{node.target} is hidden")
        _steps.insert(0, node.target.__name__)
        node = node.args[0]


@at_trace_time
def _noted_steps() -> tuple[str, ...]:
    return tuple(_steps)


def functions_applied() -> int:
    """Count the calls of an `autograd.Function` whose `forward` Dynamo has inlined so far."""
    private.comptime(_note_contexts)
    return _noted_contexts()


_contexts = [0]


def _note_contexts(frame: Any) -> None:
    effects = frame._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    kinds = [type(x).__name__ for x in effects.id_to_variable.values()]
    _contexts[0] = kinds.count("AutogradFunctionContextVariable")


@at_trace_time
def _noted_contexts() -> int:
    return _contexts[0]


def needs_one_graph() -> bool:
    """Tell whether a graph break would be an error, in code that Dynamo is tracing."""
    private.comptime(_note_one_graph)
    return _noted_one_graph()


_one_graph = [False]


def _note_one_graph(frame: Any) -> None:
    root = frame._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.root_tx
    _one_graph[0] = root.one_graph


@at_trace_time
def _noted_one_graph() -> bool:
    return _one_graph[0]
