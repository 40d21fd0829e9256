"""The linear layers around attention, with TransformerEngine's parameter names and row orders."""

from collections.abc import Mapping

from torch import Tensor, nn

from attn_dispatch.nn.heads import split_heads
from attn_dispatch.nn.norms import AfterNorm, Normalization
from attn_dispatch.nn.parameters import Factory, Initializer
from attn_dispatch.parallel.split import Split, Splittable


class HeadProjection(AfterNorm):
    """An input projection onto the heads of some of query, key and value.

    If fused, it has one `weight` whose rows stack the parts, or with `groups` above 1 interleave
    them by KV group. Otherwise it has `query_weight` and so on.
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
        # Register all weights before all biases, as an optimizer's saved state has this order.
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

    def forward(self, x: Tensor, *, splits: bool = True) -> tuple[list[Tensor], Tensor]:
        """Return the parts, each [..., heads, head size], and the normalized input.

        Without `splits`, the parts of a fused weight stay in one product.
        """
        x, split = self.normalize(x), self.split
        entered, matrices = split.enter(x), self._matrices()
        is_stacked = self.groups == 1 and len(matrices) < len(self.heads)
        in_turn = [count * self.head_dim for count in self.heads] if is_stacked else []
        products = [self._by_head(split.project(entered, *each, in_turn)) for each in matrices]
        return self.parts_of(products) if splits else products, x

    def parts_of(self, products: list[Tensor]) -> list[Tensor]:
        if len(products) == len(self.heads):
            return products
        return split_heads(products[0], *self.own_layout())

    def own_layout(self) -> tuple[tuple[int, ...], int]:
        """Return this rank's heads of each part, and the groups in which the parts take turns."""
        ranks = self.split.size
        return tuple(count // ranks for count in self.heads), max(self.groups // ranks, 1)

    def split_axes(self, ranks: int) -> dict[str, int]:
        return {prefix + kind: 0 for prefix in self.prefixes for kind in ("weight", "bias")}

    def _matrices(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(getattr(self, f"{p}weight"), getattr(self, f"{p}bias")) for p in self.prefixes]

    def _by_head(self, product: Tensor) -> Tensor:
        return product.unflatten(-1, (-1, self.head_dim))

    def extra_repr(self) -> str:
        norm = self.normalization and self.normalization.kind
        return f"heads={self.heads}, head_dim={self.head_dim}, normalization={norm}"


class OutputProjection(Splittable, nn.Linear):
    def __init__(
        self, size_in: int, size_out: int, bias: bool, initializer: Initializer, factory: Factory
    ) -> None:
        self.initializer = initializer  # nn.Linear's constructor already needs it
        super().__init__(size_in, size_out, bias, factory.device, factory.dtype)

    def reset_parameters(self) -> None:
        self.initializer(self.weight, self.bias)

    def forward(self, input: Tensor, add_bias: bool = True) -> Tensor:
        return project_back(self.split, input, self.weight, self.bias if add_bias else None)

    def split_axes(self, ranks: int) -> dict[str, int]:
        return {"weight": 1}


def project_back(split: Split, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a row-parallel linear layer. The bias is added once, after the sum over ranks."""
    if split.size == 1:
        return split.project(x, weight, bias)
    out = split.leave(split.project(x, weight, None))
    return out if bias is None else out + split.for_tokens(bias).to(out.dtype)
