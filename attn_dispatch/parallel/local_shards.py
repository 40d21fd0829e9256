"""Tensor and sequence parallelism as in Megatron: each parameter is a plain, local shard."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attn_dispatch.parallel.split import Split, check_shares
from attn_dispatch.parallel.transport import Peers


class GroupSplit(Split):
    """A place in a process group, which may be unknown when a module is built or unpickled.

    Sequence parallelism shards the first axis. The gradients of norms and of row-parallel biases
    then cover this rank's tokens alone, and the training loop sums them.
    """

    takes_shards = True

    def __init__(self, group: dist.ProcessGroup | None, size: int, shards_tokens: bool) -> None:
        self.group, self.size, self.shards_tokens = group, size, shards_tokens
        self._peers = None if group is None or size == 1 else Peers(group)

    def __deepcopy__(self, _memo: object) -> "GroupSplit":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupSplit, (None, self.size, self.shards_tokens)

    @property
    def peers(self) -> Peers:
        if self._peers is None:
            raise RuntimeError(
                f"tp_size is {self.size} and there is no tp_group; "
                "call set_tensor_parallel_group before the forward pass"
            )
        return self._peers

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.peers.rank

    def for_heads(self, tensor: Any) -> Any:
        if tensor is None or not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        return _Collective.apply(tensor, self.peers, "copy")

    def whole(self, tensor: Tensor) -> Tensor:
        return self.for_heads(tensor)

    def enter(self, x: Tensor) -> Tensor:
        if self.shards_tokens:
            return _Collective.apply(x, self.peers, "all_gather")
        return self.for_heads(x)

    def leave(self, x: Tensor) -> Tensor:
        if not self.shards_tokens:
            return _Collective.apply(x, self.peers, "all_reduce")
        check_shares("the length of the input's first axis", x.size(0), self.size)
        return _Collective.apply(x, self.peers, "reduce_scatter")


_BACKWARD = {
    "copy": "all_reduce",
    "all_reduce": "copy",
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
}


class _Collective(torch.autograd.Function):
    """A collective for a loss that all ranks share, so that a sum's gradient is not summed too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers, name: str) -> Tensor:
        ctx.peers, ctx.name = peers, name
        out = _run(x, peers, name)
        # Dynamo in torch 2.11 gives no gradient to a result that is an alias of an intermediate.
        return out.clone() if torch.compiler.is_compiling() else out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _run(grad, ctx.peers, _BACKWARD[ctx.name]), None, None


def _run(x: Tensor, peers: Peers, name: str) -> Tensor:
    if name == "copy":
        return x.view_as(x)
    if name == "all_reduce":
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=peers.group)
        return total
    return peers.all_gather(x) if name == "all_gather" else peers.reduce_scatter(x)
