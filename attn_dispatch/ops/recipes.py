"""Making a `Call` again from a request of the same form, without checking it again."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import to_rows
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.request import Request

# A request is q, k and v, then optional tensors (its extras), then options, then the backend.
_EXTRAS, _OPTIONS = map(Request._fields.index, ("bias", "max_seqlen_q"))
_WINDOW = Request._fields.index("window_size") - _OPTIONS
_MASK = Request._fields.index("attention_mask") - _EXTRAS
_NO_EXTRAS = [type(None)] * (_OPTIONS - _EXTRAS)
_PLAIN_TYPES = {type(None), bool, int, float, str}
_FIRST_EXTRA = Call._fields.index("bias")


class _Source(NamedTuple):
    extra: int
    view: tuple[torch.Size, tuple[int, ...]] | None
    fields: list[int]
    """Those of the call that it fills."""


class Recipe(NamedTuple):
    params: AttentionParams
    scale: float
    sources: tuple[_Source, ...]

    def call_for(self, request: Request) -> Call:
        params, scale, sources = self
        q, k, v = request[:3]
        if (axes := params.qkv_format) != "bshd":
            q = to_rows(q, axes)
            k, v = (k, v) if params.is_paged else (to_rows(k, axes), to_rows(v, axes))
        if not sources:
            return Call(params, scale, q, k, v)
        values, extras = list(Call(params, scale, q, k, v)), _extras(request)
        for extra, view, fields in sources:
            tensor = extras[extra] if view is None else extras[extra].as_strided(*view)
            for field in fields:
                values[field] = tensor
        return Call._make(values)


def form_of(request: Request) -> Hashable | None:
    """All that the checks look at, but for values in tensors. None if it cannot be told cheaply."""
    q, k, v = request[:3]
    options = _options(request)
    # The types keep True from passing for 1.
    types = tuple(map(type, options))
    if not _PLAIN_TYPES.issuperset(types):
        return None
    form = q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, types, *options
    if list(map(type, request[_EXTRAS:_OPTIONS])) == _NO_EXTRAS:
        return form
    forms, addresses = [], []
    for at, x in enumerate(_extras(request)):
        if x is None:
            continue
        if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
            return None
        is_trained = x.requires_grad and torch.is_grad_enabled()
        is_aligned = x.storage_offset() % 4 == 0
        forms.append((at, x.shape, x.stride(), x.dtype, x.device, is_trained, is_aligned))
        addresses.append(x.data_ptr())
    return None if 0 in addresses else (form, *forms, *map(addresses.index, addresses))


def recipe_of(call: Call, request: Request) -> Recipe | None:
    """None if a tensor of the call had to be computed."""
    extras, sources = _extras(request), dict[int, _Source]()
    for field, tensor in enumerate(call[_FIRST_EXTRA:], _FIRST_EXTRA):
        if not isinstance(tensor, Tensor):
            continue
        origins = [at for at, x in enumerate(extras) if x is not None and _is_view(tensor, x)]
        if len(origins) > 1 and tensor.is_floating_point():
            return None  # they may differ in which of them is trained
        if not origins or (tensor.requires_grad and tensor is not extras[origins[0]]):
            return None
        view = None if tensor is extras[origins[0]] else (tensor.shape, tensor.stride())
        sources.setdefault(id(tensor), _Source(origins[0], view, [])).fields.append(field)
    return Recipe(call.params, call.scale, tuple(sources.values()))


def _options(request: Request) -> tuple[Any, ...]:
    options, window = request[_OPTIONS:-1], request.window_size
    if isinstance(window, (tuple, list)) and len(window) == 2:
        return *options[:_WINDOW], *options[_WINDOW + 1 :], *window
    return options


def _extras(request: Request) -> tuple[Any, ...]:
    """The optional tensors, with a pair of masks at the end."""
    extras, mask = request[_EXTRAS:_OPTIONS], request.attention_mask
    if isinstance(mask, (tuple, list)) and len(mask) == 2:
        return *extras[:_MASK], None, *extras[_MASK + 1 :], *mask
    return extras


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    return tensor.data_ptr() == of.data_ptr() and tensor.dtype == of.dtype
