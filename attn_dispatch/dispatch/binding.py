"""Picking a plan's inputs from a request without any check, as for an earlier one like it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import span
from attn_dispatch.core.request import ARGUMENTS, Request
from attn_dispatch.dispatch.form import CAPTURED, Inputs, position_of

_AFTER_QKV = position_of("v") + 1
_NOTHING_ELSE = (None,) * (CAPTURED - _AFTER_QKV)


class _Source(NamedTuple):
    """Where in a request one of the call's optional tensors comes from."""

    position: int
    part: int | None
    """Which of a pair of masks it is."""
    view: tuple[torch.Size, tuple[int, ...]] | None
    """The shape and the strides that the call gives it, if those are not its own."""
    fields: list[int]
    """The positions in the inputs that it fills."""


class Binding(NamedTuple):
    sources: tuple[_Source, ...]
    makes_views: bool

    def bind(self, request: Request) -> Inputs:
        """Return the inputs of a request that has the signature of the earlier one."""
        inputs = request[:_AFTER_QKV] + _NOTHING_ELSE
        if request.mods is not None:
            inputs += tuple(request.mods.captured)
        if not self.sources:
            return inputs
        values: list[Any] = list(inputs)
        for position, part, view, fields in self.sources:
            given: Any = request[position]
            tensor = given if part is None else given[part]
            if view and tensor.requires_grad and torch.is_grad_enabled():
                tensor = tensor.view(view[0])  # It only gains axes, and this gradient is cheaper.
            elif view:
                tensor = tensor.as_strided(*view)
            for field in fields:
                values[field] = tensor
        return values


def binding_of(call: Call, request: Request) -> Binding | None:
    """Work out where in the request each of the call's tensors came from.

    Return None if `describe` read values in tensors, or had to compute one of the call's.
    """
    given = _tensors_in(request)
    if _has_read_lengths(call, request) or not all(map(_takes_a_tensor, given)):
        return None
    sources: dict[int, _Source] = {}
    for field, tensor in enumerate(call.tensors[_AFTER_QKV:CAPTURED], _AFTER_QKV):
        if tensor is None:
            continue
        origins = [place for place, x in given.items() if _is_view(tensor, x)]
        if not origins or (len(origins) > 1 and tensor.is_floating_point()):
            return None  # Of several, one may be trained and another not.
        # The longest covers all the others.
        origin = max(origins, key=lambda place: span(given[place].shape, given[place].stride()))
        view = None if tensor is given[origin] else (tensor.shape, tensor.stride())
        sources.setdefault(id(tensor), _Source(*origin, view, [])).fields.append(field)
    return Binding(tuple(sources.values()), any(x.view for x in sources.values()))


def _tensors_in(request: Request) -> dict[tuple[int, int | None], Tensor]:
    """Return those after q, k and v, by their position and their part of a pair."""
    found: dict[tuple[int, int | None], Any] = {}
    for position, value in enumerate(request[3:], 3):
        if isinstance(value, (tuple, list)):
            found |= {(position, part): x for part, x in enumerate(value)}
        elif value is not None:
            found[position, None] = value
    return {place: x for place, x in found.items() if isinstance(x, Tensor)}


def _takes_a_tensor(place: tuple[int, int | None]) -> bool:
    """Tell a tensor argument from an option that is given as a tensor, whose value is read."""
    return ARGUMENTS[Request._fields[place[0]]].is_tensor


def _has_read_lengths(call: Call, request: Request) -> bool:
    """Lengths on a CPU are checked, and a missing `max_seqlen` is taken from them anywhere."""
    if call.q.is_cpu:
        return call.params.has_seqlens
    packed_keys = call.starts_kv is not None and request.cu_seqlens_kv is not None
    return (call.starts_q is not None and request.max_seqlen_q is None) or (
        packed_keys and request.max_seqlen_kv is None
    )


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    return tensor.data_ptr() == of.data_ptr() and tensor.dtype == of.dtype
