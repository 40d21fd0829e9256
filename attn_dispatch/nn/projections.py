"""The linear layers around attention, with TransformerEngine's parameter names and row orders."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attn_dispatch.nn.norms import AfterNorm, Normalization
from attn_dispatch.nn.parameters import Factory, Initializer


class HeadProjection(AfterNorm):
    """Projects onto the heads of some of query, key and value.

    Fused, it has one `weight`, whose rows are the parts in turn, or with `groups` above 1 each KV
    group's share of the parts in turn. Otherwise it has `query_weight` and so on.
    """

    def __init__(
        self,
        size: int,
        heads: Mapping[str, int],
        head_dim: int,
        normalization: Normalization | None,
        *,
        fused: bool,
        groups: int,
        bias: bool,
        initializer: Initializer,
        factory: Factory,
    ) -> None:
        super().__init__(size, normalization, factory)
        self.heads, self.head_dim, self.groups = tuple(heads.values()), head_dim, groups
        self.initializer = initializer
        counts = {"": sum(self.heads)} if fused else {f"{part}_": n for part, n in heads.items()}
        self.prefixes = tuple(counts)
        # All weights before all biases: an optimizer's saved state goes by this order.
        for prefix, count in counts.items():
            self.register_parameter(f"{prefix}weight", factory.parameter(count * head_dim, size))
        for prefix, count in counts.items():
            rows = factory.parameter(count * head_dim) if bias else None
            self.register_parameter(f"{prefix}bias", rows)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for weight, bias in self._matrices():
            self.initializer(weight, bias)

    def forward(self, x: Tensor, is_step: bool = False) -> tuple[list[Tensor], Tensor]:
        """Each part as [..., heads, head size], a view of a product; and the normalized input.

        In a decoding step the queries are far smaller than the weight, and may be a copy.
        """
        x, matrices = self.normalize(x), self._matrices()
        if len(matrices) == len(self.heads):
            return [self._project(x, weight, bias) for weight, bias in matrices], x
        weight, bias = matrices[0]
        if self.groups == self.heads[0]:
            mixed = self._project(x, weight, bias).unflatten(-2, (self.groups, -1))
            return list(mixed.unbind(-2)), x
        if self.groups > 1 and is_step:
            mixed = self._project(x, weight, bias).unflatten(-2, (self.groups, -1))
            parts = mixed.split([count // self.groups for count in self.heads], -2)
            return [part.flatten(-3, -2) for part in parts], x
        if self.groups > 1:
            # No stride steps through interleaved groups of queries, so sort the weight's rows.
            weight, bias = self._by_part(weight), None if bias is None else self._by_part(bias)
        return list(self._project(x, weight, bias).split(self.heads, -2)), x

    def _matrices(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(getattr(self, f"{p}weight"), getattr(self, f"{p}bias")) for p in self.prefixes]

    def _project(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias).unflatten(-1, (-1, self.head_dim))

    def _by_part(self, rows: Tensor) -> Tensor:
        shares = [count // self.groups * self.head_dim for count in self.heads]
        parts = rows.unflatten(0, (self.groups, -1)).split(shares, 1)
        return torch.cat([part.flatten(0, 1) for part in parts])

    def extra_repr(self) -> str:
        norm = self.normalization and self.normalization.kind
        return f"heads={self.heads}, head_dim={self.head_dim}, normalization={norm}"


class OutputProjection(nn.Linear):
    def __init__(
        self, size_in: int, size_out: int, bias: bool, initializer: Initializer, factory: Factory
    ) -> None:
        self.initializer = initializer  # nn.Linear's constructor already needs it
        super().__init__(size_in, size_out, bias, factory.device, factory.dtype)

    def reset_parameters(self) -> None:
        self.initializer(self.weight, self.bias)

    def forward(self, input: Tensor, add_bias: bool = True) -> Tensor:
        return F.linear(input, self.weight, self.bias if add_bias else None)
