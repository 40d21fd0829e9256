"""The ops' schemas, made from the table of arguments, and their arguments by name.

Exported programs store their calls, so the released arguments keep their places: the request up to
`backend`, and then the `Context`. Any later argument of the request follows, with its default.
A call with mods has a pair of ops of its own, which take the fields of `Recorded` before all that.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.mods.recorded import Recorded
from attn_dispatch.core.request import (
    ARGUMENTS,
    DIFFERENTIABLE,
    Argument,
    Request,
    arguments_of,
)

Results = tuple[Tensor | None, ...]
"""An op's results, with None for those that the call lacks."""

RNG_WORDS = 3
"""A dropout state has two words for a backend that takes no seed, then the backend's number."""


class Context(NamedTuple):
    """What an op takes besides the request."""

    query_mask: Annotated[Tensor | None, Argument("Tensor?")]
    """The first of a pair of masks. The second is `attention_mask`."""
    seed: Annotated[Tensor | None, Argument("Tensor?")]
    trained: Annotated[Sequence[bool], Argument("bool[]")]
    """The flags of `Trained.of`."""
    scope: Annotated[str | None, Argument("str?")]
    """The names of `use_backend`, as traced. None leaves them to be read when the op runs."""
    caller: Annotated[int | None, Argument("SymInt?")]
    """The token of a module's `ScopeMemory`."""


_TYPES = {name: x.schema_type for name, x in (ARGUMENTS | arguments_of(Context)).items()}
_RELEASED_COUNT = Request._fields.index("backend") + 1
_RELEASED = Request._fields[:_RELEASED_COUNT]
DEFAULTS = {name: Request._field_defaults[name] for name in Request._fields[_RELEASED_COUNT + 1 :]}

NAMES = (*_RELEASED, *Context._fields, *DEFAULTS)
"""The names of the forward op's arguments, in its order."""
_DECLARATIONS = ", ".join(
    f"{_TYPES[name]} {name}" + (f"={DEFAULTS[name]!r}" if name in DEFAULTS else "")
    for name in NAMES
)
FORWARD_RETURNS = "(Tensor, Tensor, Tensor, Tensor)"
"""These are out, lse, max_logit and rng_state. What the call lacks is an empty tensor."""
_SAVED_DECLARATIONS = "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor rng_state"
_MOD_TYPES = "str?", "str?", "Tensor[]", "SymInt[]", "float[]", "SymInt[]"
_MOD_DECLARATIONS = ", ".join(map(" ".join, zip(_MOD_TYPES, Recorded._fields, strict=True)))

SAVED = ("grad_out", "grad_lse", "out", "lse", "rng_state")
"""The names of the backward op's arguments before those of the forward op."""

_WITH_NO_MODS = (*NAMES, "mods")
_IN_ORDER = tuple(map(DEFAULTS.get, _WITH_NO_MODS))
_request_in, _context_in = (
    itemgetter(*map(_WITH_NO_MODS.index, x._fields)) for x in (Request, Context)
)


def pack(request: Request, context: Context) -> list[Any]:
    """Return the forward op's arguments. The request must hold at most one mask."""
    mods = (
        [] if request.mods is None else [list(x) if type(x) is tuple else x for x in request.mods]
    )
    return [*mods, *request[:_RELEASED_COUNT], *context, *request[_RELEASED_COUNT + 1 :]]


def unpack(arguments: tuple[Any, ...]) -> tuple[Request, Context]:
    arguments += _IN_ORDER[len(arguments) :]  # PyTorch drops defaults from the end.
    request = tuple.__new__(Request, _request_in(arguments))
    context = tuple.__new__(Context, _context_in(arguments))
    if context.query_mask is not None:
        pair: Any = context.query_mask, request.attention_mask
        request = request._replace(attention_mask=pair)
    return request, context


def _unpack_with_mods(arguments: tuple[Any, ...]) -> tuple[Request, Context]:
    request, context = unpack(arguments[len(Recorded._fields) :])
    return request._replace(mods=Recorded(*arguments[: len(Recorded._fields)])), context


class Pair(NamedTuple):
    """The schemas of a forward op and its backward op."""

    names: tuple[str, ...]
    unpack: Callable[[tuple[Any, ...]], tuple[Request, Context]]
    forward: str
    backward: str
    """It returns the gradients of the `DIFFERENTIABLE` arguments, then the captured tensors'."""


def _pair(names: tuple[str, ...], unpacker: Any, declarations: str, gradients: str) -> Pair:
    backward = f"({_SAVED_DECLARATIONS}, {declarations}) -> {gradients}"
    return Pair(names, unpacker, f"({declarations}) -> {FORWARD_RETURNS}", backward)


PLAIN = _pair(NAMES, unpack, _DECLARATIONS, f"({', '.join('Tensor' for _ in DIFFERENTIABLE)})")
WITH_MODS = _pair(
    Recorded._fields + NAMES, _unpack_with_mods, f"{_MOD_DECLARATIONS}, {_DECLARATIONS}", "Tensor[]"
)


def forward_results(results: Sequence[Any]) -> tuple[Tensor, ...]:
    """Put an empty tensor in the place of each result that the call lacks."""
    out, lse, max_logit, rng_state = results
    max_logit = lse.new_empty(0) if max_logit is None else max_logit
    return (
        out,
        lse,
        max_logit,
        lse.new_empty(0, dtype=torch.int64) if rng_state is None else rng_state,
    )


def backward_results(grads: Sequence[Tensor | None], lse: Tensor) -> tuple[Tensor, ...]:
    return tuple(lse.new_empty(0) if grad is None else grad for grad in grads)


def trained_extras(request: Request, context: Context) -> list[Tensor | None]:
    """Return the bias, the sinks and the captured tensors, with None for each that is frozen."""
    extras = request.bias, request.sinks, *(() if request.mods is None else request.mods.captured)
    return [x if flag else None for x, flag in zip(extras, context.trained[1:], strict=True)]
