"""A call under `torch.func`'s transforms or forward mode."""

from typing import Any

import torch

from attn_dispatch.backends.unfused.derivatives import REPEATABLE_DROPOUT
from attn_dispatch.core.call import Call
from attn_dispatch.core.derivative import RESULTS, Tensors
from attn_dispatch.core.differentiation import differentiably
from attn_dispatch.core.layout import from_rows
from attn_dispatch.core.request import (
    DIFFERENTIABLE_COUNT,
    Request,
    Trained,
    draw_seed,
)
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.transforms import (
    has_tangent,
    is_trained,
)
from attn_dispatch.dispatch.derivatives import Routed
from attn_dispatch.dispatch.describe import describe, has_mapped_lengths
from attn_dispatch.dispatch.plan import plan_for_inputs
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.scope import ScopeMemory, scoped_names
from attn_dispatch.selection.selector import decide, force_of
from attn_dispatch.selection.settings import Settings, current_settings


def is_transformed(request: Request) -> bool:
    """Tell whether a transform is open, or an argument has a tangent."""
    captured = () if request.mods is None else request.mods.captured
    return private.is_in_func_transform() or any(has_tangent(x) for x in (*request, *captured))


def run_transformed(request: Request, caller: ScopeMemory | None) -> Tensors:
    """Return the output, the LSE and the largest logits of a normalized request."""
    settings = current_settings()
    call = describe(request, _trained_in(request), settings)
    if has_mapped_lengths(request):
        call = _clamped(call)
    dropped_by = None
    if call.params.attention_dropout:
        dropped_by = _dropout_backend(call, request.backend, settings)
        call = call._replace(seed=draw_seed(call.q.device))
    derivative = Routed(
        call.params, call.scale, call.mods, len(call.tensors), steps=(), dropped_by=dropped_by,
        plan_for=plan_for_inputs, backend=request.backend, scope=scoped_names(), caller=caller,
    )  # fmt: skip
    out, lse, max_logit = differentiably(derivative, (*[None] * len(RESULTS), *call.tensors))
    return from_rows(out, request.qkv_format), lse, max_logit


def _clamped(call: Call) -> Call:
    """Keep lengths in bounds that could not be checked, as is done for those on a GPU."""
    sides = call.queries, call.keys
    used_q, used_kv = (None if x.used is None else x.used.clamp(0, x.max_length) for x in sides)
    return call._replace(used_q=used_q, used_kv=used_kv)


def _trained_in(request: Request) -> Trained:
    """A wrapper's `requires_grad` tells only of its own transform."""
    captured = () if request.mods is None else request.mods.captured
    tensors = *request[:DIFFERENTIABLE_COUNT], *captured
    flags = [torch.is_grad_enabled() and is_trained(x) for x in tensors]
    return Trained.of([any(flags), *flags[3:]])


def _dropout_backend(call: Call, backend: Any, settings: Settings) -> str:
    """Choose one backend for all passes, whose mask every derivative can draw again."""
    platform = Platform.current(call.q.device)
    available = decide(call.params, platform, settings, backend, "call").available
    if name := next((name for name in available if name in REPEATABLE_DROPOUT), None):
        return name
    raise NotImplementedError(
        f"dropout under torch.func or forward mode needs one of {', '.join(REPEATABLE_DROPOUT)}; "
        f"{force_of(backend, settings) or 'the environment'} leaves only {', '.join(available)}"
    )
