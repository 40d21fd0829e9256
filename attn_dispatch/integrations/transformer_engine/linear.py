"""`Linear` and `LayerNormLinear`, whole or column- or row-parallel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import as_integer, check_choice
from attn_dispatch.integrations.transformer_engine.conventions import passed_on
from attn_dispatch.integrations.transformer_engine.distributed import GetTracker
from attn_dispatch.integrations.transformer_engine.norms import check_features, norm_setting
from attn_dispatch.integrations.transformer_engine.tensor_parallel import (
    Group,
    Sharded,
    ShardInit,
    ranks_of,
)
from attn_dispatch.nn.norms import AfterNorm, Normalization, as_normalization
from attn_dispatch.nn.parameters import Device, Initializer, InitMethod, as_factory
from attn_dispatch.nn.projections import project_back
from attn_dispatch.nn.te_arguments import refuse_unsupported
from attn_dispatch.parallel.local_shards import GroupSplit
from attn_dispatch.parallel.split import check_shares

Parts = Sequence[str] | Mapping[str, int] | None


def with_extras(out: Tensor, biases: list[Tensor] | None, normalized: Tensor | None) -> Any:
    """Return the output alone, or followed by those of the bias and the norm that are given."""
    results = [out]
    if biases is not None:
        results.append(_joined(biases).to(out.dtype) if biases else out.new_empty(0))
    if normalized is not None:
        results.append(normalized)
    return out if len(results) == 1 else tuple(results)


class _Projection(Sharded, AfterNorm):
    _starts_by_reset = True

    def __init__(
        self,
        norm: Normalization | None,
        in_features: int,
        out_features: int,
        *,
        sequence_parallel: bool,
        tp_group: Group,
        tp_size: int,
        get_rng_state_tracker: GetTracker | None,
        init_method: InitMethod | None,
        bias: bool,
        return_bias: bool,
        params_dtype: torch.dtype | None,
        parallel_mode: str | None,
        parameters_split: Parts,
        device: Device,
        rng_tracker_name: str | None = None,
        **te_arguments: Any,
    ) -> None:
        refuse_unsupported(type(self).__name__, te_arguments)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        in_features = as_integer("in_features", in_features, 1)
        out_features = as_integer("out_features", out_features, 1)
        rows = _rows_by_prefix(parameters_split, out_features)
        ranks = ranks_of(tp_group, tp_size, sequence_parallel)
        column_ranks, row_ranks = (
            ranks.size if parallel_mode == mode else 1 for mode in ("column", "row")
        )
        check_shares("in_features", in_features, row_ranks)
        for prefix, count in rows.items():
            check_shares(f"{prefix}weight's out_features", count, column_ranks)

        factory = as_factory("meta", params_dtype)
        super().__init__(in_features, norm, factory)
        self.in_features, self.out_features = in_features // row_ranks, out_features // column_ranks
        self.parallel_mode, self._communicates = parallel_mode, parallel_mode is not None
        self.use_bias, self.return_bias = bias, return_bias
        self.weight_names = [f"{prefix}weight" for prefix in rows]
        self.bias_names = [f"{prefix}bias" for prefix in rows]
        for name, count in zip(self.weight_names, rows.values(), strict=True):
            self.register_parameter(name, factory.parameter(count, in_features))
        for name, count in zip(self.bias_names, rows.values(), strict=True):
            self.register_parameter(name, factory.parameter(count) if bias else None)
        sharing = ranks if self._communicates else GroupSplit(None, 1, False)
        fill = ShardInit(
            "init_method", init_method, sharing, get_rng_state_tracker, rng_tracker_name
        )
        self.initializer = Initializer("init_method", fill)
        self._shard(ranks, get_rng_state_tracker, device)

    def split_axes(self, ranks: int) -> dict[str, int]:
        if self.parallel_mode == "column":
            return dict.fromkeys([*self.weight_names, *self.bias_names], 0)
        return dict.fromkeys(self.weight_names, 1) if self.parallel_mode == "row" else {}

    def _initialize(self) -> None:
        super()._initialize()
        for weight, bias in self._matrices():
            self.initializer(weight, bias)

    def _label(self) -> None:
        # Without a parallel mode too, the norm sees only this rank's tokens.
        for parameter in (self.layer_norm_weight, self.layer_norm_bias):
            if parameter is not None:
                vars(parameter).setdefault("sequence_parallel", self.sequence_parallel)
        super()._label()

    def _matrices(self) -> list[tuple[Tensor, Tensor | None]]:
        names = zip(self.weight_names, self.bias_names, strict=True)
        return [(getattr(self, weight), getattr(self, bias)) for weight, bias in names]

    def _run(self, inp: Tensor, returns_norm: bool = False, gathered: bool = False) -> Any:
        check_features(inp, self.in_features)
        x = normalized = self.normalize(inp)
        split, matrices, returns_bias = self.split, self._matrices(), self.return_bias
        added = [(weight, None) for weight, _ in matrices] if returns_bias else matrices
        if self.parallel_mode == "row":
            out = _joined([project_back(split, x, *matrix) for matrix in added])
        else:
            x = split.enter(x)
            out = _joined([split.project(x, *matrix) for matrix in added])
        biases = [bias for _, bias in matrices if bias is not None] if returns_bias else None
        normalized = x if gathered and split.shards_tokens else normalized
        return with_extras(out, biases, normalized if returns_norm else None)

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "use_bias", "parallel_mode"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class Linear(_Projection):
    """A linear layer, whose rows or columns the ranks of `tp_group` may share."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Group = None,
        tp_size: int = 1,
        get_rng_state_tracker: GetTracker | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Parts = None,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(None, **passed_on(locals()))

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool | None = False,
        fp8_grad: bool | None = False,
    ) -> Any:
        """Return the output, or with `return_bias` the output without its bias, and the bias."""
        return self._run(inp)


class LayerNormLinear(_Projection):
    """A LayerNorm or RMSNorm, and then a linear layer that may be column-parallel."""

    eps = norm_setting("eps")
    zero_centered_gamma = norm_setting("zero_centered_gamma")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Group = None,
        tp_size: int = 1,
        get_rng_state_tracker: GetTracker | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Parts = None,
        zero_centered_gamma: bool = False,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        arguments = passed_on(
            locals(),
            *("eps", "normalization", "zero_centered_gamma"),
            *("return_layernorm_output", "return_layernorm_output_gathered"),
        )
        if parallel_mode == "row":
            raise ValueError(
                "parallel_mode is 'row', but a norm needs all of a token's features; "
                "expected 'column' or None"
            )
        super().__init__(as_normalization(normalization, eps, zero_centered_gamma), **arguments)
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool | None = False,
        fp8_grad: bool | None = False,
    ) -> Any:
        """Return the output, or a tuple that adds the bias and normalized input if asked for."""
        return self._run(inp, self.return_layernorm_output, self.return_layernorm_output_gathered)


def _rows_by_prefix(parts: Parts, out_features: int) -> dict[str, int]:
    """Return the rows of each weight, by the start of its name."""
    if parts is None:
        return {"": out_features}
    is_named = isinstance(parts, (tuple, list, Mapping)) and all(isinstance(x, str) for x in parts)
    if not is_named or not parts:
        raise TypeError(f"parameters_split is {parts!r}; expected names, or a size for each name")
    if not isinstance(parts, Mapping):
        parts = dict.fromkeys(parts, out_features // len(parts))
    rows = {f"{x.rstrip('_')}_": as_integer(f"parameters_split[{x!r}]", parts[x], 1) for x in parts}
    if sum(rows.values()) != out_features:
        raise ValueError(
            f"parameters_split gives the sizes {dict(parts)}; "
            f"expected them to sum to out_features ({out_features})"
        )
    return rows


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
