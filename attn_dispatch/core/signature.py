"""The key of a plan: everything about some arguments but the values and addresses in tensors."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

State = Mapping[Callable[[], Hashable], Hashable]
"""What a plan depends on besides its arguments: functions that read it, and what they gave."""

_SCALAR_TYPES = {bool, int, float, str}
_TENSOR_TYPES = {Tensor, nn.Parameter}
ALIGNMENT = 16
"""Kernels are compiled differently for an address that is a multiple of this."""
LARGEST_STORAGE = 2**42
_MOST_VALUES = 256
"""The bound ends the walk through a list that holds itself."""


def read_state(*readers: Callable[[], Hashable]) -> State:
    return {read: read() for read in readers}


def key_of(arguments: Iterable[Any], state: State) -> Hashable | None:
    signature = signature_of(arguments)
    return None if signature is None else (signature, *state.values())


def signature_of(arguments: Iterable[Any]) -> Hashable | None:
    """Return a value that is equal for two lists of arguments only if one plan serves both.

    It holds each option with its type, which keeps True apart from 1. Of each tensor it holds the
    layout, the alignment, whether it is trained, and which earlier tensor starts at its address.

    It is None for an option of an unusual type, and for a tensor that is not plain values in the
    memory of a CPU or GPU.

    `guards.py` tests the same properties, so a new one goes there too.
    """
    parts: list[Any] = []
    addresses, values, trains = [], list(arguments), torch.is_grad_enabled()
    try:
        for position, x in enumerate(values):
            if x is None:
                continue
            kind = type(x)
            if kind in _TENSOR_TYPES:
                if not (x.is_cuda or x.is_cpu) or x.is_neg():
                    return None
                addresses.append(address := x.data_ptr())
                if address < LARGEST_STORAGE and address == x.storage_offset() * x.itemsize:
                    return None  # It has no storage.
                parts += (
                    position, x.shape, x.stride(), x.dtype, x.get_device(),
                    address % ALIGNMENT, addresses.index(address), trains and x.requires_grad,
                )  # fmt: skip
            elif kind in _SCALAR_TYPES:
                parts += position, kind, x
            elif isinstance(x, (tuple, list)) and len(values) < _MOST_VALUES:
                parts += position, kind, len(x)
                values += x  # The loop reaches its items last.
            elif isinstance(x, Real):  # such as NumPy's scalars, which are slower to recognize
                parts += position, kind, x
            else:
                return None
    except RuntimeError:  # a nested tensor has no shape, and a sparse one no address
        return None
    return tuple(parts)
