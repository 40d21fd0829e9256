"""Carrying a model's `position_ids` to its attention layers, which many models do not do.

A hook records them for the mask function. For layers that get no mask from it, the hook also adds
them to the keyword arguments that a model hands down, the way that `cu_seq_lens_q` travels.
"""

import inspect
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attn_dispatch.core.errors import warn
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time, trace_only_inline
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.dispatch.describe import can_sync
from attn_dispatch.integrations.transformers.inputs import begin_call, end_call
from attn_dispatch.integrations.transformers.structure import NAME, is_chosen

KEYWORD = "attn_dispatch_positions"
"""The keyword that carries (`position_ids`, the 2-D `attention_mask` or None) to the layers."""

_REACHED: set[str] = set()
"""The names of the layer classes that positions have been seen to reach."""


class _Route(NamedTuple):
    """The hooks' facts about a model. They are stored on the model, so that copies have them."""

    parameters: tuple[str, ...]
    takes_keywords: bool
    layers: str
    """The class names of the model's modules, separated by spaces."""


def carry_positions(model: nn.Module) -> None:
    """Hook a model that takes `position_ids`, unless it is hooked already."""
    parameters = inspect.signature(model.forward).parameters
    if "position_ids" not in parameters or hasattr(model, "_attn_dispatch_route"):
        return
    if "decoder_input_ids" in parameters:
        return  # Its encoder and its decoder have positions of their own, and are hooked alone.
    names = tuple(name for name, x in parameters.items() if x.kind == x.POSITIONAL_OR_KEYWORD)
    # A user's own model may hand its keywords to code that takes no unknown one.
    is_stock = type(model).forward.__module__.startswith("transformers.")
    takes_keywords = is_stock and any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    layers = " ".join({type(x).__name__ for x in model.modules()})
    vars(model)["_attn_dispatch_route"] = _Route(names, takes_keywords, layers)
    model.register_forward_pre_hook(_add_positions, with_kwargs=True)
    model.register_forward_hook(_warn_if_lost, with_kwargs=True, always_call=True)


@at_trace_time
def note_reached(layer: type) -> None:
    """Record that positions reach a class of layers, even from within a compiled checkpoint.

    Its bases count too, as wrappers such as FSDP give a built layer a subclass.
    """
    if layer.__name__ not in _REACHED:
        _REACHED.update(x.__name__ for x in layer.__mro__[:-2])


def starts_from_positions(positions: Tensor, is_token: Tensor | None = None) -> Tensor:
    """Return [b, s], True at each row's start and wherever the position returns to its lowest.

    A row whose positions fall or stay in any other way is one document. Padding is skipped.
    """
    index = torch.arange(positions.size(1), device=positions.device)
    if is_token is None:
        previous, follows, lowest = positions, index > 0, positions.amin(1, keepdim=True)
    else:
        previous = positions.gather(1, (index * is_token).cummax(1).values)
        follows = is_token & (is_token.cumsum(1) > 1)
        lowest = positions.where(is_token, positions.amax()).amin(1, keepdim=True)
    rises, is_lowest = follows & (positions > previous.roll(1, 1)), positions == lowest
    is_packed = (rises | is_lowest | ~follows).all(1, keepdim=True) & rises.any(1, keepdim=True)
    return (is_packed & follows & is_lowest) | (index == 0)


def starts_from_inputs(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Find document starts from a model's arguments. Ignore a mask that also covers a cache."""
    if mask is None or mask.dim() != 2 or mask.size(1) != positions.size(1):
        return starts_from_positions(positions)
    positions, is_token = torch.broadcast_tensors(positions, mask.to(positions.device).bool())
    return starts_from_positions(positions, is_token)


def _named(model: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = model._attn_dispatch_route.parameters
    return {**dict(zip(names, args, strict=False)), **kwargs} if args else kwargs


def _may_pack(positions: Any, mask: Any) -> bool:
    if not isinstance(positions, Tensor) or positions.dim() != 2 or positions.size(1) < 2:
        return False
    # A mask that the caller prepared is taken as complete.
    return mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)


def _runs_as_stock(model: Any) -> bool:
    """Tell whether our hook's arguments go straight to transformers' own `forward`.

    A patch or a later hook might pack the batch on the way.
    """
    is_last = list(model._forward_pre_hooks.values())[-1] is _add_positions
    return is_last and "forward" not in model.__dict__ and _has_stock_forward(type(model))


@at_trace_time
def _has_stock_forward(kind: Any) -> bool:
    """Go by the function's globals, as a wrapper copies its `__module__`."""
    return getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith("transformers.")


def _add_positions(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not is_chosen(model.config):
        return None
    caller = None if torch.compiler.is_compiling() else sys._getframe(1)
    inputs = begin_call(model, _named(model, args, kwargs), _runs_as_stock(model), caller)
    given = (None if inputs.is_unpacked else inputs.positions), inputs.mask
    if model._attn_dispatch_route.takes_keywords and _may_pack(*given):
        return args, {**kwargs, KEYWORD: given}
    if given[0] is None and KEYWORD in kwargs:
        # These positions are the outer model's, and this part of it reads other tokens.
        return args, {name: x for name, x in kwargs.items() if name != KEYWORD}
    return None


def _warn_if_lost(model: Any, _args: Any, _kwargs: dict[str, Any], output: Any) -> None:
    """End the call, and warn of a model that drops its keywords or has its own attention code."""
    inputs = end_call() if is_chosen(model.config) else None
    if inputs is None or output is None or inputs.is_unpacked:
        return
    given = inputs.positions, inputs.mask
    if not _may_pack(*given) or _reaches_any(model._attn_dispatch_route.layers):
        return
    if is_traced() or not can_sync(given[0]) or starts_from_inputs(*given)[:, 1:].any():
        warn(
            f"{type(model).__name__} does not let {NAME!r} see position_ids, so any documents "
            "packed into one row attend to each other. Give each its own row, or pass a 4-D mask",
            2,
        )


# The hooks of a model that is compiled whole then run before and after its graph, as plain Python.
with suppress(private.UnsupportedTorchError):
    trace_only_inline(_add_positions)
    trace_only_inline(_warn_if_lost)


@at_trace_time
def _reaches_any(layers: str) -> bool:
    return not _REACHED.isdisjoint(layers.split())
