"""Tensor and sequence parallelism with DTensor: parameters are DTensors, and the math is local."""

import inspect
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle
from torch.utils.checkpoint import checkpoint

from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.core.tracing import is_selectively_checkpointed
from attn_dispatch.parallel.split import Split, Splittable, check_shares


class HeadParallel(ParallelStyle):
    def __init__(self, sequence_parallel: bool) -> None:
        self.sequence_parallel = sequence_parallel

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        token_axis = getattr(module, "token_axis", None)
        if token_axis is None:
            raise TypeError(
                f"tensor_parallel_plan is applied to a {type(module).__name__}; expected a "
                "TransformerLayer or a MultiheadAttention, as in {'layers.*': plan}"
            )
        split = MeshSplit(device_mesh, token_axis if self.sequence_parallel else None)
        axes = {child: _axes(name, child, split.size) for name, child in module.named_modules()}
        for child, sharded in axes.items():
            for name, whole in child.named_parameters(recurse=False):
                placement = Shard(sharded[name]) if name in sharded else Replicate()
                data = distribute_tensor(
                    whole.detach(), device_mesh, [placement], src_data_rank=self.src_data_rank
                )
                child.register_parameter(name, nn.Parameter(data, whole.requires_grad))
            if isinstance(child, Splittable):
                child.use_split(split)
        names = tuple(inspect.signature(module.forward).parameters)
        module.register_forward_pre_hook(partial(split.unwrap_inputs, names), with_kwargs=True)
        return module


def _axes(name: str, module: nn.Module, ranks: int) -> dict[str, int]:
    parameters = list(module.parameters(recurse=False))
    if any(isinstance(parameter, DTensor) for parameter in parameters):
        raise ValueError(f"{name} is sharded already; apply tensor_parallel_plan once, before FSDP")
    if isinstance(module, Splittable):
        return module.split_axes(ranks)
    if parameters:
        raise TypeError(f"{name} is a {type(module).__name__}, which the plan cannot split")
    return {}


class MeshSplit(Split):
    def __init__(self, mesh: DeviceMesh, token_axis: int | None) -> None:
        self.mesh, self.size, self.rank = mesh, mesh.size(), mesh.get_local_rank()
        self.shards_tokens = token_axis is not None
        self._between = Replicate() if token_axis is None else Shard(token_axis)

    def __deepcopy__(self, _memo: object) -> "MeshSplit":
        return self

    def own(self, parameter: Any) -> Any:
        return None if parameter is None else parameter.to_local()

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, parts: Sequence[int] = ()
    ) -> Tensor:
        """Project onto this rank's share of each part, first exchanging weight rows if needed.

        The stored rows keep the checkpoint's order, so other ranks may hold this rank's share.
        """
        if len(parts) < 2 or self.size == 1:
            return super().project(x, weight, bias)
        ranges, sent, received = _trade(tuple(parts), self.size, self.rank)
        trains = torch.is_grad_enabled()
        exchange = private.all_to_all_with_grad if trains else private.all_to_all

        def traded(rows: Tensor) -> Tensor:
            by_target = torch.cat([rows[start:stop] for start, stop in ranges])
            return exchange(by_target, received, sent, self.mesh)

        def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return F.linear(x, traded(weight), bias)

        arguments = x, self.own(weight), None if bias is None else traded(self.own(bias))
        if not trains or is_selectively_checkpointed():
            return linear(*arguments)
        # The backward pass repeats the exchange, as FSDP could not free a saved copy.
        return checkpoint(linear, *arguments, use_reentrant=False, preserve_rng_state=False)

    def for_heads(self, tensor: Any) -> Any:
        if tensor is None or not torch.is_grad_enabled():
            return tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()])
        return _whole_for_heads(tensor)

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            return self.for_heads(tensor)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def for_tokens(self, parameter: Any) -> Any:
        return self.for_heads(parameter) if self.shards_tokens else self.own(parameter)

    def enter(self, x: Tensor) -> Tensor:
        return _whole_for_heads(DTensor.from_local(x, self.mesh, [self._between]))

    def leave(self, x: Tensor) -> Tensor:
        terms = DTensor.from_local(x, self.mesh, [Partial()])
        return terms.redistribute(placements=[self._between]).to_local()

    def unwrap_inputs(
        self, names: Sequence[str], _module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Convert DTensor arguments, from modules under other styles, to local tensors."""
        named = zip(names, args, strict=False)
        args = *(self._unwrapped(name, value) for name, value in named), *args[len(names) :]
        return args, {name: self._unwrapped(name, value) for name, value in kwargs.items()}

    def _unwrapped(self, name: str, value: Any) -> Any:
        if type(value) in (tuple, list):
            return [self._unwrapped(name, part) for part in value]
        if not isinstance(value, DTensor):
            return value
        if name not in ("hidden_states", "encoder_output") or not isinstance(self._between, Shard):
            return value.full_tensor()
        check_shares(f"{name}'s length", value.size(self._between.dim), self.size)
        return value.redistribute(placements=[self._between]).to_local()


def _whole_for_heads(tensor: DTensor) -> Tensor:
    """Return the full tensor on every rank. The backward pass sums the ranks' gradients."""
    return tensor.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


@at_trace_time
def _trade(parts: tuple[int, ...], ranks: int, rank: int) -> Any:
    """Return the local row ranges to send, and the row counts sent to and from each rank."""
    held = sum(parts) // ranks

    def overlaps(source: int, target: int) -> list[tuple[int, int]]:
        found = []
        for end, size in zip(accumulate(parts), parts, strict=True):
            start = end - size + target * size // ranks - source * held
            found.append((min(max(start, 0), held), min(max(start + size // ranks, 0), held)))
        return [(start, stop) for start, stop in found if start < stop]

    def rows(source: int, target: int) -> int:
        return sum(stop - start for start, stop in overlaps(source, target))

    everyone = range(ranks)
    ranges = [each for target in everyone for each in overlaps(rank, target)]
    return ranges, [rows(rank, x) for x in everyone], [rows(x, rank) for x in everyone]
