"""What TransformerEngine's modules share: their ranks, and parameters that are local shards."""

from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from attn_dispatch.core.errors import as_integer
from attn_dispatch.integrations.transformer_engine.conventions import as_device
from attn_dispatch.integrations.transformer_engine.distributed import GetTracker
from attn_dispatch.nn.parameters import Device, Initializer, InitMethod
from attn_dispatch.nn.te_arguments import TEModule
from attn_dispatch.parallel.local_shards import GroupSplit
from attn_dispatch.parallel.randomness import own_generator
from attn_dispatch.parallel.split import Split, Splittable

Group = dist.ProcessGroup | None
RANK_ARGUMENTS = ("tp_group", "tp_size", "sequence_parallel", "get_rng_state_tracker")


def ranks_of(tp_group: Group, tp_size: int, sequence_parallel: bool) -> GroupSplit:
    """Check the arguments of tensor parallelism. A group's size outranks `tp_size`."""
    if not isinstance(tp_group, Group):
        raise TypeError(
            f"tp_group is {tp_group!r}; expected a process group that this rank is in, "
            "such as mesh.get_group('tp')"
        )
    size = as_integer("tp_size", tp_size, 1) if tp_group is None else tp_group.size()
    return GroupSplit(tp_group, size, size > 1 and bool(sequence_parallel))


def check_parallel_mode(ranks: GroupSplit, set_parallel_mode: bool) -> None:
    if ranks.size > 1 and not set_parallel_mode:
        raise ValueError(
            f"set_parallel_mode is False with {ranks.size} tensor-parallel ranks, whose results "
            "would never be summed; expected True"
        )


class ShardInit:
    """An `init_method` for a local shard, which gives each rank other values.

    It draws from the tracker if there is one. It skips the meta device, where modules are first
    built whole.
    """

    def __init__(
        self,
        name: str,
        method: InitMethod | None,
        ranks: GroupSplit,
        get_tracker: GetTracker | None,
        tracker_name: str | None = None,
    ) -> None:
        self._initializer = Initializer(name, method)
        self._get_tracker, self._tracker_name = get_tracker, tracker_name
        self._rank = None if ranks.size == 1 or ranks.group is None else ranks.rank

    def __call__(self, weight: Tensor) -> None:
        if not weight.is_meta:
            with self._generator(weight.device):
                self._initializer(weight, None)

    def _generator(self, device: torch.device) -> AbstractContextManager[None]:
        if self._get_tracker is not None:
            fork = self._get_tracker().fork
            return fork(self._tracker_name) if self._tracker_name else fork()
        return nullcontext() if self._rank is None else own_generator(device, self._rank)


def whole_on_meta(
    arguments: dict[str, Any], ranks: GroupSplit, get_tracker: GetTracker | None
) -> dict[str, Any]:
    """Amend the arguments of one of our own modules, so that `Sharded` can allocate its shards."""
    names = "init_method", "output_layer_init_method"
    methods = {name: ShardInit(name, arguments[name], ranks, get_tracker) for name in names}
    return arguments | methods | {"device": "meta"}


class TensorParallel(Splittable, TEModule):
    """A base for modules that take `tp_group`, `tp_size` and `sequence_parallel`."""

    tp_size: int
    sequence_parallel: bool
    get_rng_state_tracker: GetTracker | None
    _ranks = GroupSplit(None, 1, False)
    _communicates = True

    @property
    def tp_group(self) -> Group:
        return self._ranks.group

    @tp_group.setter
    def tp_group(self, tp_group: Group) -> None:
        self.set_tensor_parallel_group(tp_group)

    def set_tensor_parallel_group(self, tp_group: Group) -> None:
        """Give the process group to a module that was built with `tp_size` alone, or unpickled."""
        size = ranks_of(tp_group, self._ranks.size, False).size
        if size != self._ranks.size:
            raise ValueError(
                f"tp_group has {size} ranks; expected the {self._ranks.size} "
                "that this module was built for"
            )
        # A subclass may have added children that are whole, or that shard no tokens.
        for module, name in product(self.modules(), ("_ranks", "split")):
            if isinstance(old := getattr(module, name, None), GroupSplit) and old.size == size:
                setattr(module, name, GroupSplit(tp_group, size, old.shards_tokens))

    def use_split(self, split: Split) -> None:
        if self._ranks.size > 1 and split is not self._ranks:
            raise ValueError(
                f"this module holds local shards for tp_size={self._ranks.size}; "
                "expected one that was built for a single rank with tensor_parallel_plan"
            )
        super().use_split(split)

    def _join(self, ranks: GroupSplit, get_tracker: GetTracker | None) -> None:
        """Set the ranks and the tracker of this module and its children, once they are built."""
        for module in self.modules():
            if isinstance(module, TensorParallel):
                module.tp_size, module.sequence_parallel = ranks.size, ranks.shards_tokens
                module._ranks, module.get_rng_state_tracker = ranks, get_tracker
            if isinstance(module, Splittable) and ranks.size > 1 and self._communicates:
                module.use_split(ranks)


class Sharded(TensorParallel):
    """A base for modules that are built whole on the meta device, and then allocate their shards.

    It must come before our own module among the bases.
    """

    _is_built = False
    _starts_by_reset = False
    """Whether the constructor calls `reset_parameters`, which a subclass may have overridden."""

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialize the parameters, first moving those on the meta device to the default one."""
        if self._is_built and not defer_init:
            self._allocate(as_device(), 1)
            self._initialize()
            self._label()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._label()  # A deep copy of a parameter has lost its attributes.

    def _initialize(self) -> None:
        super().reset_parameters()  # type: ignore[misc]

    def _shard(self, ranks: GroupSplit, get_tracker: GetTracker | None, device: Device) -> None:
        self._join(ranks, get_tracker)
        device = as_device(device)
        self._allocate(device, self.split.size)
        self._label()
        for module in self.modules():
            if isinstance(module, Sharded):
                module._is_built = True
        if device.type != "meta":
            (self.reset_parameters if self._starts_by_reset else self._initialize)()

    def _allocate(self, device: torch.device, shards: int) -> None:
        """Replace each parameter on the meta device by one of its shards on `device`."""
        axes = {x: x.split_axes(shards) for x in self.modules() if isinstance(x, Splittable)}
        for module in self.modules():
            for name, whole in list(module.named_parameters(recurse=False)):
                if whole.is_meta:
                    axis = axes.get(module, {}).get(name)  # type: ignore[call-overload]
                    part = whole if axis is None or shards == 1 else whole.chunk(shards, axis)[0]
                    data = part.new_empty(part.shape, device=device)
                    module.register_parameter(name, nn.Parameter(data, whole.requires_grad))

    def _label(self) -> None:
        """Set the attributes by which Megatron saves a parameter, and reduces its gradient."""
        for module in self.modules():
            if isinstance(module, Splittable):
                axes, per_head = module.split_axes(1), getattr(module, "per_head", False)
                for name, parameter in module.named_parameters(recurse=False):
                    if name in axes:
                        label_as_shard(parameter, axes[name])
                    else:  # A QK norm's gradient has been summed already.
                        is_partial = module.split.shards_tokens and not per_head
                        vars(parameter).setdefault("sequence_parallel", is_partial)


def label_as_shard(parameter: Tensor, axis: int) -> None:
    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)
