"""The ops that compiled graphs run, which cost the host far less than the released ones.

They take only the tensors and the symbolic sizes that a call has, and one string for all the rest.
They have no Python rules for autograd or autocast either. They replace the released ops as a
graph is made functional, when those rules and any checkpointing policy have been applied.

PyTorch's caches on disk hold compiled calls of them, so their arguments must keep their form.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from attn_dispatch.core.request import Request
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import is_exporting
from attn_dispatch.ops import fakes, kernels, schema
from attn_dispatch.ops.schema import Context

_ARGUMENTS = "(Tensor first, Tensor[] others, SymInt[] sizes, str arguments)"
"""One tensor stands alone, as PyTorch looks in no list for the generator's device."""
_TENSOR, _SIZE, _SIZES = "tensors", "sizes", "lists of sizes"
_SAVED_COUNT = len(schema.SAVED)
_library = torch.library.Library("attn_dispatch", "FRAGMENT")


class _Twin(NamedTuple):
    names: Sequence[str]
    """The names of the released op's arguments."""
    returns: str
    kernel: Callable[..., Any]
    """It takes the real or the fake pass, and then the lean op's arguments."""
    as_released: Callable[[Any, dict[str, Any]], tuple[Tensor, ...]]
    """Given the lean op's results and the released op's arguments, it returns that op's results."""


def stand_in_for(forward: Any, forward_with_dropout: Any, backward: Any) -> None:
    passes, names = (kernels.forward, fakes.forward), schema.NAMES
    _replace(forward, _Twin(names, "Tensor[]", _forward, _forward_results), *passes)
    # The partitioner finds no device in a list of results, and would then restore the generator in
    # a way that CUDA graphs cannot capture.
    fixed = _Twin(names, schema.FORWARD_RETURNS, _forward_in_full, lambda results, _: results)
    _replace(forward_with_dropout, fixed, *passes)
    twin = _Twin((*schema.SAVED, *names), "Tensor[]", _backward, _gradients)
    _replace(backward, twin, kernels.backward, fakes.backward)


def _replace(op: Any, twin: _Twin, real: Any, fake: Any) -> None:
    name = f"lean_{op.name().split('::')[1]}"
    _library.define(f"{name}{_ARGUMENTS} -> {twin.returns}", tags=op.tags)
    _library.impl(name, partial(twin.kernel, real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn_dispatch::{name}", partial(twin.kernel, fake), lib=_library)
    rule = partial(_rule, getattr(torch.ops.attn_dispatch, name).default, twin)
    torch.library.register_torch_dispatch(op, private.FunctionalMode, rule, lib=_library)


def _rule(
    lean_op: Any,
    twin: _Twin,
    mode: Any,
    op: Any,
    types: Any,
    args: Sequence[Any],
    kwargs: Any,
) -> Any:
    given = dict(zip(twin.names, args, strict=False))
    # An exported graph is stored, and may yet be trained.
    if given["scope"] is None or is_exporting():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    if given["seed"] is None:
        given.pop("rng_state", None)  # It is empty.
    with mode:
        return twin.as_released(lean_op(*_packed(given)), given)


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


def _forward_in_full(run: Any, *packed: Any) -> tuple[Tensor, ...]:
    _, request, context = _unpacked(*packed)
    return schema.forward_results(run(request, context))


def _backward(run: Any, *packed: Any) -> list[Tensor]:
    return [x for x in run(*_unpacked(*packed)) if x is not None]


def _forward_results(results: list[Tensor], given: dict[str, Any]) -> tuple[Tensor, ...]:
    has = True, True, given["return_max_logit"], False
    return schema.forward_results(_spread(results, has))


def _gradients(results: list[Tensor], given: dict[str, Any]) -> tuple[Tensor, ...]:
    _, bias, sinks = given["trained"]
    return schema.backward_results(_spread(results, (True, True, True, bias, sinks)), given["lse"])


def _spread(results: list[Tensor], is_present: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(results)
    return [next(remaining) if each else None for each in is_present]
