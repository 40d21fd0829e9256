"""The `torch.library` ops. Each checks, selects and runs, so a graph is tied to no backend."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attn_dispatch.backends import registry
from attn_dispatch.backends.contract import Forward
from attn_dispatch.core.call import Call, lse_dtype, out_dtype
from attn_dispatch.core.layout import dense_strides, from_rows, to_rows
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.request import Request, Trained
from attn_dispatch.ops import passes, schema
from attn_dispatch.ops.describe import describe, select
from attn_dispatch.ops.schema import Context
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.scope import Scope, ScopeMemory, scoped_names
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import Settings, current_settings

_RNG_WORDS = 2


class _Note(NamedTuple):
    """What a forward pass knew. As a result of the op, reading it would cost a sync."""

    trained: Trained
    params: AttentionParams
    backward_backend: str | None
    foreign_rng_state: Tensor | None
    """Another package's, which may have any shape."""


_notes: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""By the storage of the LSE. If that is copied, as by offloading, the backward op decides anew."""


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    request, context = schema.unpack(arguments)
    settings, caller = current_settings(), ScopeMemory.of(context.caller)
    call = _call(request, context, settings)
    with _scope(context):
        decision = select(call, request.backend, settings, caller)
    name = cast(str, decision.backend)
    out, lse, rng_state, max_logit, *_ = passes.forward(name, call)

    foreign, rng_state = (None, rng_state) if name in registry.BUILT_IN else (rng_state, None)
    note = _Note(Trained(*context.trained), call.params, decision.backward_backend, foreign)
    _notes[lse.untyped_storage()] = note
    if rng_state is None:
        rng_state = lse.new_zeros(0 if call.seed is None else _RNG_WORDS, dtype=torch.int64)
    out = from_rows(_laid_out(out, call.q), request.qkv_format)
    return out, lse, lse.new_empty(0) if max_logit is None else max_logit, rng_state


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    rng_state: Tensor,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    request, context = schema.unpack(arguments)
    settings, qkv_format = current_settings(), request.qkv_format
    call, note = _call(request, context, settings), _notes.get(lse.untyped_storage())
    if note and note.backward_backend and note.trained == tuple(context.trained):
        call, name = call._replace(params=note.params), note.backward_backend
    else:
        with _scope(context):
            decision = decide(call.params, Platform.current(out.device), settings, request.backend)
        name = cast(str, decision.backward_backend)
    saved = Forward(to_rows(out, qkv_format), lse, _state_for(name, rng_state, note))
    grads = passes.backward(name, call, saved, to_rows(grad_out, qkv_format), grad_lse)

    of_qkv = zip(grads[:3], (call.q, call.k, call.v), _formats(request), strict=True)
    of_rest = zip(grads[3:], _trained_extras(request, context), strict=True)
    return (
        *(from_rows(_laid_out(cast(Tensor, grad), x), axes) for grad, x, axes in of_qkv),
        *(
            lse.new_empty(0) if x is None or grad is None else grad.reshape(x.shape).contiguous()
            for grad, x in of_rest
        ),
    )


def _call(request: Request, context: Context, settings: Settings) -> Call:
    call = describe(request, Trained(*context.trained), settings)
    # Compiled code refills its buffers with no version bump, so nothing may be kept of a mask.
    hidden = None if call.hidden is None else call.hidden.detach()
    return call._replace(hidden=hidden, seed=context.seed)


def _scope(context: Context) -> AbstractContextManager[None]:
    """A traced scope that is not this thread's was opened in the graph, or the graph recomputes."""
    if context.scope is not None:
        names = tuple(filter(None, context.scope.split(",")))
        if names != scoped_names():
            return Scope(names)
    caller = ScopeMemory.of(context.caller)
    return caller.recall() if caller else nullcontext()


def _state_for(name: str, rng_state: Tensor, note: _Note | None) -> Tensor | None:
    if not rng_state.numel():
        return None
    if name in registry.BUILT_IN:
        return rng_state
    if note is None:
        raise RuntimeError(
            f"{name} cannot repeat its dropout in a compiled graph whose saved tensors were copied"
        )
    return note.foreign_rng_state


def _formats(request: Request) -> tuple[str, str, str]:
    kv_format = request.qkv_format if request.page_table is None else "bshd"
    return request.qkv_format, kv_format, kv_format


def _trained_extras(request: Request, context: Context) -> tuple[Tensor | None, Tensor | None]:
    trained = Trained(*context.trained)
    return request.bias if trained.bias else None, request.sinks if trained.sinks else None


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    """With the strides that the fake ops promise, which few results need a copy for."""
    strides = dense_strides(like, result.size(3))
    pairs = zip(result.shape, result.stride(), strides, strict=True)
    if all(size == 1 or given == promised for size, given, promised in pairs):
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _fake_rows(like: Tensor, qkv_format: str, dim: int, dtype: torch.dtype) -> Tensor:
    rows = to_rows(like, qkv_format)
    empty = rows.new_empty_strided((*rows.shape[:3], dim), dense_strides(rows, dim), dtype=dtype)
    return from_rows(empty, qkv_format)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    request, context = schema.unpack(arguments)
    q = request.q
    batch, rows, heads, _ = to_rows(q, request.qkv_format).shape
    return (
        _fake_rows(q, request.qkv_format, request.v.size(-1), out_dtype(q)),
        q.new_empty((batch, heads, rows), dtype=lse_dtype(q)),
        q.new_empty(heads if request.return_max_logit else 0, dtype=lse_dtype(q)),
        q.new_empty(0 if context.seed is None else _RNG_WORDS, dtype=torch.int64),
    )


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    lse, (request, context) = arguments[3], schema.unpack(arguments[5:])
    qkv = zip(request[:3], _formats(request), strict=True)
    extras = _trained_extras(request, context)
    return (
        *(_fake_rows(x, axes, x.size(-1), x.dtype) for x, axes in qkv),
        *(lse.new_empty(0) if x is None else x.new_empty(x.shape) for x in extras),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    request, context = schema.unpack(inputs)
    out, lse, max_logit, rng_state = output
    # An exported graph may be trained in other tensors than those it was traced with.
    for name, needed in zip(Request._fields[5:], ctx.needs_input_grad[5:], strict=False):
        if needed:
            raise ValueError(f"{name} requires a gradient, but gets none; pass {name}.detach()")
    context = context._replace(trained=[True, *ctx.needs_input_grad[3:5]])
    inputs = (*inputs[: -len(context)], *context)
    ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(
        out, lse, rng_state, *(x if isinstance(x, Tensor) else None for x in inputs)
    )
    ctx.mark_non_differentiable(max_logit, rng_state, *(() if request.return_lse else (lse,)))
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_others: None
) -> tuple[Tensor | None, ...]:
    out, lse, rng_state, *saved = ctx.saved_tensors
    inputs = [
        constant if x is None else x for x, constant in zip(saved, ctx.constants, strict=True)
    ]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grads = attention_backward(grad_out, grad_lse, out, lse, rng_state, *inputs)
    return tuple(grads[at] if needed else None for at, needed in enumerate(ctx.needs_input_grad))


def _define(name: str, kernel: Any, fake: Any, signature: str, *tags: torch.Tag) -> Any:
    op = torch.library.custom_op(
        f"attn_dispatch::{name}",
        kernel,
        mutates_args=(),
        schema=signature,
        tags=(torch.Tag.needs_exact_strides, *tags),
    )
    op.register_fake(fake)
    if kernel is _forward:
        op.register_autograd(_differentiate, setup_context=_save)
    return getattr(torch.ops.attn_dispatch, name).default


attention = _define("attention", _forward, _fake_forward, schema.FORWARD)
# The flash kernels and `cudnn_torch` take no seed, and draw from the generator. With this tag a
# compiled recompute restores it for them.
attention_dropout = _define(
    "attention_dropout", _forward, _fake_forward, schema.FORWARD, torch.Tag.nondeterministic_seeded
)
attention_backward = _define("attention_backward", _backward, _fake_backward, schema.BACKWARD)
