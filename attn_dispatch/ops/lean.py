"""The ops that compiled graphs run, which cost the host far less than the released ones.

They take only the tensors and the symbolic sizes that a call has, and one string for all the rest.
They have no Python rules for autograd or autocast either. They replace the released ops as a
graph is made functional, when those rules and any checkpointing policy have been applied.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import is_exporting
from attn_dispatch.core.tracing import is_exporting_to_onnx
from attn_dispatch.ops import call_site, fakes, flops, lean_kernels, schema
from attn_dispatch.ops.decomposed import decomposed
from attn_dispatch.ops.lean_kernels import Finish

_library = torch.library.Library("attn_dispatch", "FRAGMENT")


class _Twin(NamedTuple):
    names: Sequence[str]
    """The names of the released op's arguments."""
    returns: str
    finish: Finish
    as_released: Callable[[Any, dict[str, Any]], tuple[Tensor, ...]]
    """Given the lean op's results and the released op's arguments, it returns that op's results."""


def stand_in_for(forward: Any, forward_with_dropout: Any, backward: Any) -> None:
    kernels, names = (lean_kernels.forward, _fake_forward), schema.NAMES
    _replace(forward, _Twin(names, "Tensor[]", _present, _forward_results), *kernels)
    # The partitioner finds no device in a list of results, and would then restore the generator in
    # a way that CUDA graphs cannot capture.
    fixed = _Twin(names, schema.FORWARD_RETURNS, schema.forward_results, lambda results, _: results)
    _replace(forward_with_dropout, fixed, *kernels)
    twin = _Twin((*schema.SAVED, *names), "Tensor[]", _present, _gradients)
    _replace(backward, twin, lean_kernels.backward, _fake_backward)


def _replace(op: Any, twin: _Twin, real: Any, fake: Any) -> None:
    name = f"lean_{op.name().split('::')[1]}"
    _library.define(f"{name}{call_site.PARAMETERS} -> {twin.returns}", tags=op.tags)
    _library.impl(name, partial(real, twin.finish), "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn_dispatch::{name}", partial(fake, twin.finish), lib=_library)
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
    if twin.names is schema.NAMES and is_exporting_to_onnx():  # from a program that was exported
        with mode:
            return schema.forward_results(
                (*decomposed(schema.unpack(tuple(args))[0], "ONNX"), None)
            )
    # An exported graph is stored, and may yet be trained.
    if given["scope"] is None or is_exporting():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    flops.register_formulas()
    if given["seed"] is None:
        given.pop("rng_state", None)  # It is empty.
    with mode:
        return twin.as_released(lean_op(*call_site.packed(given)), given)


def _fake_forward(finish: Finish, *packed: Any) -> Sequence[Tensor]:
    return finish(fakes.forward(*_unpacked(*packed)[1:]))


def _fake_backward(finish: Finish, *packed: Any) -> Sequence[Tensor]:
    return finish(fakes.backward(*_unpacked(*packed)))


def _unpacked(first: Tensor, others: list[Tensor], sizes: list[Any], arguments: str) -> Any:
    return call_site.call_site_of(arguments).unpack((first, *others), sizes)


def _present(results: schema.Results) -> list[Tensor]:
    return [x for x in results if x is not None]


def _forward_results(results: list[Tensor], given: dict[str, Any]) -> tuple[Tensor, ...]:
    has = True, True, given["return_max_logit"], False
    return schema.forward_results(_spread(results, has))


def _gradients(results: list[Tensor], given: dict[str, Any]) -> tuple[Tensor, ...]:
    _, bias, sinks = given["trained"]
    return schema.backward_results(_spread(results, (True, True, True, bias, sinks)), given["lse"])


def _spread(results: list[Tensor], is_present: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(results)
    return [next(remaining) if each else None for each in is_present]
