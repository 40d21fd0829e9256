"""What a tracer sees of a call: checks that look at no length, the seed, and one op.

Dynamo guards every function and constant that it traces, and each compiled call pays for that. So
it sees only the checks that the op's schema and fake need, and the op makes all when it runs.
"""

import json
from types import NoneType

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn_dispatch.core import tensors
from attn_dispatch.core.layout import FORMATS, kv_format_of
from attn_dispatch.core.mask import resolve_band
from attn_dispatch.core.request import ARGUMENTS, Request, amended, draw_seed, trained_in
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time, has_memory_budget, is_exporting
from attn_dispatch.core.tracing import always_recomputed
from attn_dispatch.ops import library
from attn_dispatch.ops.schema import Context, pack
from attn_dispatch.selection.scope import ScopeMemory, scoped_names

_SCHEMA_TYPES = {"float": float, "bool": bool, "str": str}


def run_as_op(request: Request, caller: ScopeMemory | None) -> tuple[Tensor, Tensor, Tensor]:
    """Call the forward op, and return the output, the LSE and the largest logits."""
    if not torch.compiler.is_compiling() and private.is_jit_tracing():
        return _run_for_jit(request)
    if request.dropout_p and torch.compiler.is_dynamo_compiling() and has_memory_budget():
        # Only the recompute of a checkpoint gets the generator back as the forward pass found it.
        return checkpoint(lambda: _run_as_op(request, caller), use_reentrant=False)
    if request.dropout_p and not torch.compiler.is_dynamo_compiling():
        library.refuse_memory_budget(request.q)
    return _run_as_op(request, caller)


def _run_as_op(request: Request, caller: ScopeMemory | None) -> tuple[Tensor, Tensor, Tensor]:
    request, query_mask = _with_one_mask(request)
    is_exported, names = is_exporting(), scoped_names()
    request = _typed(request, runs_at_once=torch.compiler.is_dynamo_compiling() and not is_exported)

    # An exported graph outlives this process, and has no guard that would notice another scope.
    context = Context(
        query_mask=query_mask,
        seed=draw_seed(request.q.device) if request.dropout_p else None,
        trained=list(trained_in(request)),
        scope=None if is_exported and not names else ",".join(names),
        caller=None if is_exported or caller is None else caller.token,
    )
    if not request.dropout_p:
        return library.attention(*pack(request, context))[:3]
    with always_recomputed():
        return library.attention_dropout(*pack(request, context))[:3]


def _run_for_jit(request: Request) -> tuple[Tensor, Tensor, Tensor]:
    """Wrap the op for `torch.jit.trace`, which cannot record all of its types of arguments."""
    if any(isinstance(side, Tensor) for side in request.window_size or ()):
        raise TypeError("window_size comes from a tensor or a size, which jit.trace would freeze")
    request, query_mask = _with_one_mask(request)
    if request.bias is None and request.attention_mask is None:
        # The trace would keep these bounds for all later offsets. No shape depends on them.
        request = amended(request, max_seqlen_q=None, max_seqlen_kv=None)
    given = {**_typed(request)._asdict(), "query_mask": query_mask}
    held = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in given.items() if name not in held and x is not None}
    op = torch.ops.attn_dispatch.attention_for_jit
    return op(list(held.values()), ",".join(held), json.dumps(options))


def _attention_for_jit(held: list[Tensor], names: str, options: str) -> tuple[Tensor, ...]:
    given = dict(zip(names.split(","), held, strict=True)) | json.loads(options)
    if (query_mask := given.pop("query_mask", None)) is not None:
        given["attention_mask"] = query_mask, given["attention_mask"]
    return _run_as_op(Request(**given), None)


def _with_one_mask(request: Request) -> tuple[Request, Tensor | None]:
    """Take the queries' mask out of a pair."""
    if (mask := request.attention_mask) is None:
        return request, None
    tensors.check_masks(mask, request.q.device)
    if isinstance(mask, Tensor):
        return request, None
    return amended(request, attention_mask=mask[1]), mask[0]


def _typed(request: Request, runs_at_once: bool = False) -> Request:
    """Give each argument the type that the op's schema has.

    Unless the graph `runs_at_once`, check the values too, as the op may run much later or never.
    """
    q, k, v, kinds = request.q, request.k, request.v, [type(x) for x in request]
    # One tensor on the meta device would send the call to the fake op, and so past all checks.
    reaches_op = runs_at_once and q.device == k.device == v.device
    if not (reaches_op and _fits_fake(kinds, request.qkv_format, q.dim(), k.dim(), v.dim())):
        tensors.as_rows(q, k, v, request.qkv_format, request.page_table is not None)
        resolve_band(request.attn_mask_type, request.window_size, request.bottom_right_diagonal)
    for name in _unsettled(kinds, runs_at_once):
        value, argument = getattr(request, name), ARGUMENTS[name]
        if argument.convert is not None:
            request = amended(request, **{name: argument.convert(name, value)})
        elif argument.is_tensor:
            tensors.check_tensor(name, value, q.device)
            if not argument.differentiable:
                tensors.check_frozen(name, value)
    return request


@at_trace_time
def _fits_fake(kinds: list[type], qkv_format: str, *dims: int) -> bool:
    """Tell whether the fake ops can work out their results, whatever else is wrong."""
    given = dict(zip(Request._fields, kinds, strict=True))
    if not (given["qkv_format"] is given["attn_mask_type"] is str and qkv_format in FORMATS):
        return False
    kv_format = kv_format_of(qkv_format, given["page_table"] is not NoneType)
    return dims == (len(qkv_format), len(kv_format), len(kv_format))


@at_trace_time
def _unsettled(kinds: list[type], runs_at_once: bool) -> tuple[str, ...]:
    """Return the arguments after q, k and v that need a closer look than one at their type."""

    def is_settled(schema_type: str, kind: type) -> bool:
        if kind is NoneType:
            return schema_type.endswith("?")
        return runs_at_once and kind is _SCHEMA_TYPES.get(schema_type.removesuffix("?"))

    given = list(zip(ARGUMENTS.items(), kinds, strict=True))[3:]
    return tuple(name for (name, x), kind in given if not is_settled(x.schema_type, kind))


_JIT_OP = "attn_dispatch::attention_for_jit"
torch.library.define(_JIT_OP, "(Tensor[] held, str names, str options) -> (Tensor, Tensor, Tensor)")
torch.library.impl(_JIT_OP, "CompositeImplicitAutograd", _attention_for_jit)
