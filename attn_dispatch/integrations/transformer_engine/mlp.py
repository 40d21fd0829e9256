"""`LayerNormMLP`, whole or tensor-parallel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import as_integer
from attn_dispatch.integrations.transformer_engine import distributed
from attn_dispatch.integrations.transformer_engine.linear import with_extras
from attn_dispatch.integrations.transformer_engine.norms import check_features, norm_setting
from attn_dispatch.integrations.transformer_engine.tensor_parallel import (
    Group,
    Sharded,
    ShardInit,
    check_parallel_mode,
    ranks_of,
)
from attn_dispatch.nn import mlp
from attn_dispatch.nn.norms import as_normalization
from attn_dispatch.nn.parameters import Device, Initializer, InitMethod, as_factory
from attn_dispatch.nn.te_arguments import refuse_unsupported


class LayerNormMLP(Sharded, mlp.LayerNormMLP):
    """A norm, a column-parallel linear layer, an activation and a row-parallel linear layer."""

    _starts_by_reset = True
    eps = norm_setting("eps")
    zero_centered_gamma = norm_setting("zero_centered_gamma")

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: distributed.GetTracker | None = None,
        tp_group: Group = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
    ) -> None:
        unsupported = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "delay_wgrad_compute": delay_wgrad_compute,
        }
        refuse_unsupported(type(self).__name__, unsupported)
        ranks = ranks_of(tp_group, tp_size, sequence_parallel)
        check_parallel_mode(ranks, set_parallel_mode)
        methods = {"init_method": init_method, "output_layer_init_method": output_layer_init_method}
        first, second = (
            Initializer(argument, ShardInit(argument, method, ranks, get_rng_state_tracker))
            for argument, method in methods.items()
        )
        super().__init__(
            as_integer("hidden_size", hidden_size, 1),
            as_integer("ffn_hidden_size", ffn_hidden_size, 1),
            as_normalization(normalization, eps, zero_centered_gamma),
            activation=activation,
            activation_params=activation_params,
            bias=bias,
            initializers=(first, second),
            factory=as_factory("meta", params_dtype),
        )
        self.hidden_size, self.use_bias, self.return_bias = hidden_size, bias, return_bias
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self.checkpoint = checkpoint
        self._shard(ranks, get_rng_state_tracker, device)

    def forward(  # type: ignore[override]
        self, inp: Tensor, is_first_microbatch: bool | None = None
    ) -> Any:
        """Return the output, or a tuple that adds fc2's bias and the normalized input if asked."""
        check_features(inp, self.hidden_size)
        if self.checkpoint and torch.is_grad_enabled():
            out, normalized = distributed.checkpoint(self._run, inp)
        else:
            out, normalized = self._run(inp)
        biases: list[Tensor] | None = None
        if self.return_bias:
            biases = [] if self.fc2_bias is None else [self.fc2_bias]
        if not self.return_layernorm_output:
            return with_extras(out, biases, None)
        if self.return_layernorm_output_gathered and self.split.shards_tokens:
            normalized = self.split.enter(normalized)
        return with_extras(out, biases, normalized)

    def _run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(x, add_bias=not self.return_bias)
