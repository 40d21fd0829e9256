"""The feed-forward half of a layer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attn_dispatch.nn.activations import ACTIVATIONS, activation_changes
from attn_dispatch.nn.norms import AfterNorm, Normalization
from attn_dispatch.nn.parameters import Factory, Initializer
from attn_dispatch.nn.projections import project_back
from attn_dispatch.parallel.split import check_shares


class LayerNormMLP(AfterNorm):
    _changes: Mapping[str, Any] | None = None  # Earlier releases stored none.

    def __init__(
        self,
        size: int,
        ffn_size: int,
        normalization: Normalization,
        *,
        activation: str,
        bias: bool,
        initializers: tuple[Initializer, Initializer],
        factory: Factory,
        activation_params: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(size, normalization, factory)
        self._changes = activation_changes(activation, activation_params)
        self.activation, self.initializers = activation, initializers
        rows = 2 * ffn_size if ACTIVATIONS[activation].is_gated else ffn_size
        self.fc1_weight = factory.parameter(rows, size)
        self.fc1_bias = factory.parameter(rows) if bias else None
        self.fc2_weight = factory.parameter(size, ffn_size)
        self.fc2_bias = factory.parameter(size) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.initializers[0](self.fc1_weight, self.fc1_bias)
        self.initializers[1](self.fc2_weight, self.fc2_bias)

    def forward(
        self, x: Tensor, add_bias: bool = True, is_normalized: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the normalized input, which `add_and_normalize` may have made."""
        x, split = x if is_normalized else self.normalize(x), self.split
        activation = ACTIVATIONS[self.activation]
        if self._changes:
            activation = activation._replace(**self._changes)
        halves = [self.fc2_weight.size(1)] * 2 if activation.is_gated else []
        inner = activation(split.project(split.enter(x), self.fc1_weight, self.fc1_bias, halves))
        return project_back(split, inner, self.fc2_weight, self.fc2_bias if add_bias else None), x

    def split_axes(self, ranks: int) -> dict[str, int]:
        check_shares("ffn_hidden_size", self.fc2_weight.size(1), ranks)
        return {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}

    def extra_repr(self) -> str:
        return f"ffn_hidden_size={self.fc2_weight.size(1)}, activation={self.activation!r}"
