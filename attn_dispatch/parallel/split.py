"""The modules' interface to tensor parallelism. The defaults here are for a single rank."""

from collections.abc import Sequence
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

T = TypeVar("T", bound=Tensor | None)


class Split:
    """A module's place among the ranks that share its heads and its MLP."""

    size, rank = 1, 0
    shards_tokens = False
    """Whether sequence parallelism is on: outside the projections, tokens are sharded."""
    takes_shards = False
    """Whether a bias, mask or slopes may cover just this rank's heads, as in Megatron."""

    def own(self, parameter: T) -> T:
        """Return this rank's shard of a parameter."""
        return parameter

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, parts: Sequence[int] = ()
    ) -> Tensor:
        """Project onto this rank's weight rows, or its share of each of the stacked `parts`."""
        return F.linear(x, self.own(weight), self.own(bias))

    def for_heads(self, tensor: T) -> T:
        """Prepare a replicated tensor for use on this rank's heads, summing its gradient."""
        return tensor

    def whole(self, tensor: Tensor) -> Tensor:
        """Return all of a tensor, sharded or not, that this rank's heads read a part of."""
        return tensor

    def for_tokens(self, parameter: T) -> T:
        """Prepare a replicated parameter for use on this rank's tokens, as in a norm."""
        return parameter

    def enter(self, x: Tensor) -> Tensor:
        """Prepare the input of a column-parallel projection, gathering any sharded tokens."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """Sum the output of a row-parallel projection over the ranks."""
        return x


class Splittable:
    """A mixin for modules that can be sharded for tensor parallelism."""

    split = Split()

    def split_axes(self, ranks: int) -> dict[str, int]:
        """Map each sharded parameter's name to its axis. Raise if `ranks` cannot share it."""
        return {}

    def use_split(self, split: Split) -> None:
        self.split = split


def check_shares(name: str, count: int, ranks: int) -> None:
    if count % ranks:
        raise ValueError(
            f"{name} is {count}; expected a multiple of the {ranks} ranks that share it"
        )
