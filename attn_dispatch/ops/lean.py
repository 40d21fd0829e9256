"""The ops that compiled graphs run, which cost the host far less than the released ones.

They take only the tensors and the symbolic sizes that a call has, and one string for all the rest.
They have no Python rules for autograd or autocast either. They replace the released ops as a
graph is made functional, when those rules and any checkpointing policy have been applied.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import SymInt, Tensor

from attn_dispatch.core.request import Request
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import is_exporting
from attn_dispatch.ops import fakes, kernels, schema
from attn_dispatch.ops.schema import Context

_SCHEMA = "(Tensor first, Tensor[] others, SymInt[] sizes, str arguments) -> Tensor[]"
"""One tensor stands alone, as PyTorch looks in no list for the generator's device."""
_TENSOR, _SIZE, _SIZES = "tensors", "sizes", "lists of sizes"
_SAVED_COUNT = len(schema.SAVED)
_library = torch.library.Library("attn_dispatch", "FRAGMENT")


def stand_in_for(forward: Any, forward_with_dropout: Any, backward: Any) -> None:
    real, fake = (partial(_forward, run) for run in (kernels.forward, fakes.forward))
    for op in (forward, forward_with_dropout):
        _replace(op, schema.NAMES, real, fake, _forward_results)
    real, fake = (partial(_backward, run) for run in (kernels.backward, fakes.backward))
    _replace(backward, schema.SAVED + schema.NAMES, real, fake, _gradients)


def _replace(op: Any, names: Sequence[str], kernel: Any, fake: Any, results: Any) -> None:
    name = f"lean_{op.name().split('::')[1]}"
    _library.define(name + _SCHEMA, tags=op.tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn_dispatch::{name}", fake, lib=_library)
    rule = partial(_rule, getattr(torch.ops.attn_dispatch, name).default, names, results)
    torch.library.register_torch_dispatch(op, private.FunctionalMode, rule, lib=_library)


def _rule(
    lean_op: Any,
    names: Sequence[str],
    results: Callable[..., tuple[Tensor, ...]],
    mode: Any,
    op: Any,
    types: Any,
    args: Sequence[Any],
    kwargs: Any,
) -> Any:
    given = dict(zip(names, args, strict=False))
    # An exported graph is stored, and may yet be trained.
    if given["scope"] is None or is_exporting():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    if given["seed"] is None:
        given.pop("rng_state", None)  # It is empty.
    with mode:
        return results(lean_op(*_packed(given)), given)


def _packed(given: dict[str, Any]) -> tuple[Tensor, list[Tensor], list[Any], str]:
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


def _unpacked(
    first: Tensor, others: list[Tensor], sizes: list[Any], arguments: str
) -> tuple[list[Any], Request, Context]:
    """Return the `SAVED` arguments, which are all None for a forward op, and then the others."""
    constants, places, lists = _parsed(arguments)
    values = constants.copy()
    for at, value in zip(places, (first, *others, *sizes), strict=False):
        values[at] = value
    for at, which in lists:
        values[at] = sizes[which]
    return values[:_SAVED_COUNT], *schema.unpack(tuple(values[_SAVED_COUNT:]))


@lru_cache(maxsize=1024)
def _parsed(arguments: str) -> tuple[list[Any], list[int], list[tuple[int, slice]]]:
    rest, names = json.loads(arguments), schema.SAVED + schema.NAMES
    lists, end = [], len(rest[_SIZE])
    for name, count in rest[_SIZES].items():
        lists.append((names.index(name), slice(end, end := end + count)))
    constants = [rest.get(name, schema.DEFAULTS.get(name)) for name in names]
    return constants, list(map(names.index, rest[_TENSOR] + rest[_SIZE])), lists


def _forward(run: Any, *packed: Any) -> list[Tensor]:
    _, request, context = _unpacked(*packed)
    return [x for x in run(request, context) if x is not None]


def _backward(run: Any, *packed: Any) -> list[Tensor]:
    return [x for x in run(*_unpacked(*packed)) if x is not None]


def _forward_results(results: list[Tensor], given: dict[str, Any]) -> tuple[Tensor, ...]:
    has = True, True, given["return_max_logit"], given["seed"] is not None
    return schema.forward_results(_spread(results, has))


def _gradients(results: list[Tensor], given: dict[str, Any]) -> tuple[Tensor, ...]:
    _, bias, sinks = given["trained"]
    return schema.backward_results(_spread(results, (True, True, True, bias, sinks)), given["lse"])


def _spread(results: list[Tensor], is_present: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(results)
    return [next(remaining) if each else None for each in is_present]
