"""A lean op's arguments: the call's tensors, its symbolic sizes, and one string for all the rest.

PyTorch's caches on disk hold compiled calls in this form, so it must not change.
"""

import json
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from torch import SymInt, Tensor

from attn_dispatch.core.request import Request, Trained
from attn_dispatch.ops import schema
from attn_dispatch.ops.schema import Context

PARAMETERS = "(Tensor first, Tensor[] others, SymInt[] sizes, str arguments)"
"""One tensor stands alone, as PyTorch looks in no list for the generator's device."""
_TENSOR, _SIZE, _SIZES = "tensors", "sizes", "lists of sizes"
_NAMES = schema.SAVED + schema.NAMES


def packed(given: dict[str, Any]) -> tuple[Tensor, list[Tensor], list[Any], str]:
    """Turn a released op's arguments, by name, into a lean op's."""
    tensors, sizes = [], []
    rest: dict[str, Any] = {_TENSOR: [], _SIZE: [], _SIZES: {}}
    for name, value in given.items():
        if isinstance(value, Tensor):
            rest[_TENSOR].append(name)
            tensors.append(value)
        elif isinstance(value, SymInt):
            rest[_SIZE].append(name)
            sizes.append(value)
        elif isinstance(value, (list, tuple)) and any(isinstance(x, SymInt) for x in value):
            rest[_SIZES][name] = len(value)
        elif value is not None:
            rest[name] = value
    sizes += [size for name in rest[_SIZES] for size in given[name]]
    return tensors[0], tensors[1:], sizes, json.dumps(rest)


class CallSite:
    """What the string says: a call's constants, and which argument each tensor and size is."""

    def __init__(self, arguments: str) -> None:
        rest = json.loads(arguments)
        self.scope: str = rest["scope"]
        self.trained = Trained.of(rest["trained"])
        self.lse_at: Any = rest[_TENSOR].index("lse") if "lse" in rest[_TENSOR] else None
        """The place of the LSE among a backward op's tensors."""
        self._token: int | None = rest.get("caller")
        self._token_at = rest[_SIZE].index("caller") if "caller" in rest[_SIZE] else None
        self._constants = [rest.get(name, schema.DEFAULTS.get(name)) for name in _NAMES]
        self._places = [_NAMES.index(name) for name in rest[_TENSOR] + rest[_SIZE]]
        self._lists: list[tuple[int, slice]] = []
        end = len(rest[_SIZE])
        for name, count in rest[_SIZES].items():
            self._lists.append((_NAMES.index(name), slice(end, end := end + count)))

    def kind_and_token(self, sizes: list[int]) -> tuple[Hashable, int | None]:
        """Return all that sets a call apart but its tensors, and its `Context.caller`.

        The token is no part of the first, so that a model's layers share their replays.
        """
        if (at := self._token_at) is None:
            return (self, *sizes), self._token
        return (self, *sizes[:at], *sizes[at + 1 :]), sizes[at]

    def unpack(
        self, tensors: Sequence[Tensor], sizes: list[Any]
    ) -> tuple[list[Any], Request, Context]:
        """Return the `SAVED` arguments, which are None for a forward op, and then the others."""
        values, count = self._constants.copy(), len(schema.SAVED)
        for at, value in zip(self._places, (*tensors, *sizes), strict=False):
            values[at] = value
        for at, which in self._lists:
            values[at] = sizes[which]
        return values[:count], *schema.unpack(tuple(values[count:]))


call_site_of = lru_cache(maxsize=1024)(CallSite)
