"""For `ATTN_DISPATCH_CHECK`: all ranks raise unless all made the same valid call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.request import Request
from attn_dispatch.parallel.group import ContextGroup

_KNOWN_BY_SHAPE = ("q", "k", "v", "bias", "attention_mask")


@contextmanager
def agreement(group: ContextGroup, request: Request) -> Iterator[None]:
    """Enter it around the checks of a call."""
    try:
        yield
        own = {name: _spell(name, value) for name, value in request._asdict().items()}
        own |= {"cp_comm_type": group.comm_type, "the grad mode": str(torch.is_grad_enabled())}
    except Exception as error:
        _gather(group, f"{type(error).__name__}: {error}")
        raise
    calls = _gather(group, own)
    for rank, call in enumerate(calls):
        if isinstance(call, str):
            raise ValueError(f"rank {rank} of cp_group refused its call with {call}")
    for rank, call in enumerate(calls):
        for name, first in calls[0].items():
            if call[name] != first:
                raise ValueError(
                    f"{name} is {call[name]} on rank {rank} of cp_group and {first} on rank 0; "
                    "expected the same on all ranks"
                )


def _gather(group: ContextGroup, value: object) -> list[Any]:
    values = [value]
    for peers in group.levels:
        values = [each for part in peers.gather_objects(values) for each in part]
    return values


def _spell(name: str, value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"({', '.join(_spell(name, part) for part in value)})"
    if not isinstance(value, Tensor):
        return repr(value)
    text = f"{value.dtype} {list(value.shape)}" if name in _KNOWN_BY_SHAPE else str(value.tolist())
    return f"{text} with a gradient" if value.requires_grad else text
