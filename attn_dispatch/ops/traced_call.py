"""What a tracer sees of a call: checks that look at no length, the seed, and one op.

Before each compiled call, Dynamo tests that no function or constant that it traced has changed.
So the usual options are looked at out of its sight, and it traces their checks only if one fails.
"""

import json
from types import NoneType

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn_dispatch.core import tensors
from attn_dispatch.core.errors import as_probability
from attn_dispatch.core.mask import resolve_band
from attn_dispatch.core.request import ARGUMENTS, Request, amended, draw_seed, trained_flags
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time, has_memory_budget, is_exporting
from attn_dispatch.core.tracing import always_recomputed, is_exporting_to_onnx
from attn_dispatch.ops import flops, library
from attn_dispatch.ops.decomposed import decomposed
from attn_dispatch.ops.schema import Context, pack
from attn_dispatch.selection.scope import ScopeMemory, scoped_names


def run_as_op(request: Request, caller: ScopeMemory | None) -> tuple[Tensor, Tensor, Tensor]:
    """Call the forward op, and return the output, the LSE and the largest logits."""
    if is_exporting_to_onnx():
        return decomposed(request, "ONNX")
    if not torch.compiler.is_dynamo_compiling():
        flops.register_formulas()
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
    request = _typed(request)

    # An exported graph outlives this process, and has no guard that would notice another scope.
    is_exported, names = is_exporting(), scoped_names()
    context = Context(
        query_mask=query_mask,
        seed=draw_seed(request.q.device) if request.dropout_p else None,
        trained=trained_flags(request),
        scope=None if is_exported and not names else ",".join(names),
        caller=None if is_exported or caller is None else caller.token,
    )
    if request.mods is not None:
        return library.attention_with_mods(*pack(request, context))[:3]
    if not request.dropout_p:
        return library.attention(*pack(request, context))[:3]
    with always_recomputed():
        return library.attention_dropout(*pack(request, context))[:3]


def _run_for_jit(request: Request) -> tuple[Tensor, Tensor, Tensor]:
    """Wrap the op for `torch.jit.trace`, which cannot record all of its types of arguments."""
    if request.mods is not None:
        raise NotImplementedError("torch.jit.trace cannot record mods; use torch.export")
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


def _typed(request: Request) -> Request:
    """Give each argument the type that the op's schema has. The op checks the rest when it runs."""
    q = request.q
    tensors.as_rows(q, request.k, request.v, request.qkv_format, request.page_table is not None)
    for name in _names_to_check([type(x) for x in request]):
        value, argument = getattr(request, name), ARGUMENTS[name]
        if argument.convert is not None:
            request = amended(request, **{name: argument.convert(name, value)})
        elif argument.is_tensor:
            tensors.check_tensor(name, value, q.device)
            if not argument.differentiable:
                tensors.check_frozen(name, value)
    if request.dropout_p:
        as_probability("dropout_p", request.dropout_p)
    if (diagonal := request.bottom_right_diagonal) is not None:
        diagonal = True if diagonal else False  # noqa: SIM210  # `bool` would keep it symbolic.
    if not _is_valid_band(request.attn_mask_type, diagonal):
        resolve_band(request.attn_mask_type, None, diagonal)
    return request


@at_trace_time
def _names_to_check(types: list[type]) -> tuple[str, ...]:
    """Given the types of a request's arguments, name those that need a closer look."""

    def is_fine(name: str, kind: type) -> bool:
        schema_type = ARGUMENTS[name].schema_type
        if kind is NoneType and schema_type.endswith("?"):
            return True
        if kind is float and name in ("softmax_scale", "dropout_p"):
            return True  # `normalize` checks the first, and `_typed` the second.
        if kind is bool and schema_type.startswith("bool"):
            return True
        return name in ("q", "k", "v", "qkv_format", "attn_mask_type")  # `_typed` checks these.

    pairs = zip(ARGUMENTS, types, strict=True)
    return tuple(name for name, kind in pairs if not is_fine(name, kind))


@at_trace_time
def _is_valid_band(attn_mask_type: str, bottom_right_diagonal: bool | None) -> bool:
    try:
        resolve_band(attn_mask_type, None, bottom_right_diagonal)
    except ValueError:
        return False
    return True


_JIT_OP = "attn_dispatch::attention_for_jit"
torch.library.define(_JIT_OP, "(Tensor[] held, str names, str options) -> (Tensor, Tensor, Tensor)")
torch.library.impl(_JIT_OP, "CompositeImplicitAutograd", _attention_for_jit)
