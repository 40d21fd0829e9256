"""A call under `torch.func` or forward mode. Our ops have no rules for those, so it goes around."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from attn_dispatch.core.errors import warn
from attn_dispatch.core.precision import autocast_dtype
from attn_dispatch.core.request import Request
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import needs_one_graph
from attn_dispatch.core.torch_compat.transforms import open_transforms
from attn_dispatch.core.tracing import always_recomputed, is_graph_traced, never_compiled
from attn_dispatch.dispatch.transforms import run_transformed
from attn_dispatch.ops.decomposed import decomposed
from attn_dispatch.selection.scope import ScopeMemory

_PURPOSE = "a graph of torch.func or forward mode"


def attend_transformed(request: Request, caller: ScopeMemory | None) -> Sequence[Any]:
    """Return the output, the LSE and the largest logits. A graph breaks here if it may."""
    # A break would lose the tangents of dual tensors, whereas a transform then runs eagerly.
    if torch.compiler.is_dynamo_compiling() and (
        needs_one_graph() or not private.is_in_func_transform()
    ):
        warn(
            f"attention keeps all of its scores in {_PURPOSE}; for fused kernels, "
            "use torch.func and leave out fullgraph=True",
            stacklevel=1,
        )
        return _by_plain_operations(request)
    return _attend(request, caller)


@never_compiled
def _attend(request: Request, caller: ScopeMemory | None) -> Sequence[Any]:
    if is_graph_traced() or "Functionalize" in open_transforms():
        return _by_plain_operations(request)
    with always_recomputed(), nullcontext() if caller is None else caller.recall():
        return run_transformed(request, caller)


def _by_plain_operations(request: Request) -> Sequence[Any]:
    """Compute in fp32, as SDPA's MATH backend does: scores in 16 bits lose digits or overflow."""
    q = request.q
    with torch.autocast(q.device.type, enabled=False) if autocast_dtype(q) else nullcontext():
        return decomposed(request, _PURPOSE, is_differentiated=True)
