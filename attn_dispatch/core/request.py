"""`Request`: the arguments of `attention()` as they were given, and the one table of them."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from attn_dispatch.core.errors import (
    as_finite,
    as_flag,
    as_integer,
    as_probability,
    as_softcap,
    as_words,
    is_integer,
)
from attn_dispatch.core.mask import as_window
from attn_dispatch.core.mods.recorded import Recorded

_WIDEST_WINDOW = 2**62


class Argument(NamedTuple):
    """How the ops, autocast and autograd treat one argument."""

    schema_type: str
    """Its type in an op's schema."""
    convert: Callable[[str, Any], Any] | None = None
    """Given the name and a value, it returns the value with that type, or raises."""
    autocast: bool = False
    differentiable: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.schema_type.startswith("Tensor")


def arguments_of(table: type) -> dict[str, Argument]:
    hints = get_type_hints(table, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def _as_length(name: str, value: Any) -> Any:
    """Leave the sign to the op, as a tracer cannot compare a length that depends on data."""
    value = value.item() if isinstance(value, Tensor) else value
    return value if is_integer(value) else as_integer(name, value, 0)


def _as_sides(_name: str, value: Any) -> list[Any]:
    return [min(x, _WIDEST_WINDOW) if isinstance(x, int) else x for x in as_window(value) or ()]


_OPERAND = Argument("Tensor", autocast=True, differentiable=True)
_FROZEN_TENSOR = Argument("Tensor?")
_LENGTH = Argument("SymInt?", _as_length)
_SWITCH = Argument("bool", lambda _name, value: bool(value))
_OPTIONAL_SWITCH = Argument("bool?", as_flag)
_NAMES = Argument("str?", lambda name, value: ",".join(as_words(name, value)))


class Request(NamedTuple):
    """The arguments, before any check. A new one goes at the end, and needs a default."""

    q: Annotated[Tensor, _OPERAND]
    k: Annotated[Tensor, _OPERAND]
    v: Annotated[Tensor, _OPERAND]
    bias: Annotated[Tensor | None, Argument("Tensor?", autocast=True, differentiable=True)] = None
    sinks: Annotated[Tensor | None, Argument("Tensor?", differentiable=True)] = None
    alibi_slopes: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    attention_mask: Annotated[Tensor | Sequence[Tensor] | None, _FROZEN_TENSOR] = None
    seqlens_q: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    seqlens_kv: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    cu_seqlens_q: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    cu_seqlens_kv: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    cu_seqlens_q_padded: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    cu_seqlens_kv_padded: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    page_table: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    q_descale: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    k_descale: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    v_descale: Annotated[Tensor | None, _FROZEN_TENSOR] = None
    max_seqlen_q: Annotated[int | None, _LENGTH] = None
    max_seqlen_kv: Annotated[int | None, _LENGTH] = None
    qkv_format: Annotated[str, Argument("str")] = "bshd"
    attn_mask_type: Annotated[str, Argument("str")] = "no_mask"
    window_size: Annotated[Sequence[int] | None, Argument("SymInt[]?", _as_sides)] = None
    bottom_right_diagonal: Annotated[bool | None, _OPTIONAL_SWITCH] = None
    softcap: Annotated[float | None, Argument("float?", lambda _name, x: as_softcap(x))] = None
    softmax_scale: Annotated[float | None, Argument("float?", as_finite)] = None
    dropout_p: Annotated[float, Argument("float", as_probability)] = 0.0
    deterministic: Annotated[bool | None, _OPTIONAL_SWITCH] = None
    return_lse: Annotated[bool, _SWITCH] = False
    return_max_logit: Annotated[bool, _SWITCH] = False
    backend: Annotated[str | Sequence[str] | None, _NAMES] = None
    mods: Annotated[Recorded | None, Argument("Recorded?")] = None
    """It stands for `score_mod`, `mask_mod` and `block_mask`. Ops of their own take its fields."""
    batch_invariant: Annotated[bool | None, _OPTIONAL_SWITCH] = None
    seqlens_prefix: Annotated[Tensor | None, _FROZEN_TENSOR] = None


ARGUMENTS: dict[str, Argument] = arguments_of(Request)
DIFFERENTIABLE = tuple(name for name, argument in ARGUMENTS.items() if argument.differentiable)
"""A backward pass returns their gradients in this order."""
DIFFERENTIABLE_COUNT = len(DIFFERENTIABLE)
"""Those arguments come first in a request, among a plan's inputs, and among their gradients."""
AUTOCAST = tuple(name for name, argument in ARGUMENTS.items() if argument.autocast)
_POSITIONS = {name: at for at, name in enumerate(Request._fields)}


def amended(request: Request, **changes: Any) -> Request:
    """Replace fields. In torch 2.11, Dynamo loses the result of `_replace` at a graph break."""
    values: list[Any] = list(request)
    for name, value in changes.items():
        values[_POSITIONS[name]] = value
    return Request(*values)


class Trained(NamedTuple):
    """What needs a gradient. It is passed to an op, inside which the tensors no longer tell."""

    anything: bool
    bias: bool
    sinks: bool
    captured: tuple[bool, ...] = ()
    """There is a flag for each tensor that the request's mods read."""

    @classmethod
    def of(cls, flags: Sequence[bool]) -> "Trained":
        return cls(flags[0], flags[1], flags[2], tuple(flags[3:]))


def trained_in(request: Request) -> Trained:
    return Trained.of(trained_flags(request))


def trained_flags(request: Request) -> list[bool]:
    """Return what `Trained.of` takes."""
    captured = [] if request.mods is None else [x.requires_grad for x in request.mods.captured]
    trains = True in [_is_trained(x) for x in request[:DIFFERENTIABLE_COUNT]] + captured
    bias, sinks = _is_trained(request.bias), _is_trained(request.sinks)
    return [trains and torch.is_grad_enabled(), bias, sinks, *captured]


def _is_trained(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def draw_seed(device: torch.device) -> Tensor:
    """Draw a `Call.seed` from the device's generator, without a sync."""
    return torch.randint(2**62, (4,), device=device)
