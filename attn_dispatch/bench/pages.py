"""The page table of a workload: shuffled pages, of which groups of sequences may share some."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Pages(NamedTuple):
    size: int
    lengths: Sequence[int]
    """The number of keys in each sequence, with its prefix."""
    prefix: int
    """The number of leading keys that each group shares. They fill whole pages."""
    shared_by: int
    """The number of neighbouring sequences in a group. The last group may have fewer."""

    @property
    def groups(self) -> int:
        return -(-len(self.lengths) // self.shared_by)

    @property
    def in_use(self) -> int:
        return self.groups * self.prefix // self.size + sum(self._own())

    def table(self, keys: int, generator: torch.Generator) -> Tensor:
        """Make a table with room for `keys` in each row. The entries past a sequence are 0."""
        device, shared = generator.device, self.prefix // self.size
        order = torch.randperm(self.in_use, generator=generator, device=device, dtype=torch.int32)
        of_groups, of_sequences = order.tensor_split([self.groups * shared])
        table = order.new_zeros(len(self.lengths), -(-keys // self.size))
        group = torch.arange(len(self.lengths), device=device) // self.shared_by
        table[:, :shared] = of_groups.view(self.groups, shared)[group]
        own = table[:, shared:]
        counts = torch.tensor(self._own(), device=device)
        own[torch.arange(own.size(1), device=device) < counts[:, None]] = of_sequences
        return table

    def _own(self) -> list[int]:
        return [-(-(length - self.prefix) // self.size) for length in self.lengths]
