"""Tensor parallelism as the modules see it. Without it, each of these steps does nothing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor.parallel import ParallelStyle

T = TypeVar("T", bound=Tensor | None)


class Split:
    """A module's place among the ranks that share its heads and its MLP."""

    size, rank = 1, 0
    shards_tokens = False
    """Sequence parallelism: between the projections, a rank has only a share of the tokens."""

    def own(self, parameter: T) -> T:
        """This rank's share."""
        return parameter

    def project(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, parts: Sequence[int] = ()
    ) -> Tensor:
        """Onto this rank's rows. If they are several `parts` in turn, onto its share of each."""
        return F.linear(x, self.own(weight), self.own(bias))

    def for_heads(self, tensor: T) -> T:
        """One that all ranks hold and each applies to its own heads, so its gradient is summed."""
        return tensor

    def for_tokens(self, parameter: T) -> T:
        """One that all ranks hold, and apply between the projections."""
        return parameter

    def enter(self, x: Tensor) -> Tensor:
        """Before a projection whose output is split."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """After a projection whose input was."""
        return x


class Splittable:
    """A module that `tensor_parallel_plan` knows."""

    split = Split()

    def split_axes(self, ranks: int) -> dict[str, int]:
        """The axis of each of its own parameters that is sharded. It raises if it cannot be."""
        return {}

    def use_split(self, split: Split) -> None:
        self.split = split


def check_shares(name: str, count: int, ranks: int) -> None:
    if count % ranks:
        raise ValueError(
            f"{name} is {count}; expected a multiple of the {ranks} ranks that share it"
        )


def tensor_parallel_plan(sequence_parallel: bool = False) -> "ParallelStyle":
    """For `parallelize_module`: splits a `TransformerLayer` or a `MultiheadAttention` by heads.

    Its input and output are whole on every rank, or with `sequence_parallel` cut evenly along the
    tokens. Its parameters become DTensors with the same names, shapes and row orders.
    """
    from attn_dispatch.parallel.dtensor import HeadParallel  # DTensor is slow to import

    return HeadParallel(sequence_parallel)
