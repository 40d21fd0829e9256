"""`DotProductAttention`, with TransformerEngine's meaning and Megatron's local heads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.errors import check_choice
from attn_dispatch.core.mask import check_set_window_size
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.core.tracing import always_recomputed, outside_graphs
from attn_dispatch.integrations.transformer_engine.context_parallel import ContextParallel
from attn_dispatch.integrations.transformer_engine.conventions import (
    as_device,
    as_our_mask,
    diagonal_of,
    masking_of,
    passed_on,
)
from attn_dispatch.integrations.transformer_engine.distributed import GetTracker
from attn_dispatch.integrations.transformer_engine.tensor_parallel import (
    RANK_ARGUMENTS,
    Group,
    TensorParallel,
    ranks_of,
)
from attn_dispatch.integrations.transformer_engine.variables import warn_of_variables
from attn_dispatch.nn import InferenceParams, dot_product
from attn_dispatch.nn.te_arguments import UNMASKED_TYPES, refuse_unsupported
from attn_dispatch.parallel.group import CPGroup


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, x: setattr(self, name, x))


class DotProductAttention(ContextParallel, TensorParallel, dot_product.DotProductAttention):
    """Attention over given queries, keys and values; see docs/transformer_engine.md.

    The constructor counts the heads of all tensor-parallel ranks, and `forward` takes this rank's.
    """

    hidden_size_per_attention_head_k = _alias("head_dim_qk")
    hidden_size_per_attention_head_v = _alias("head_dim_v")

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: GetTracker | None = None,
        tp_group: Group = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: CPGroup | None = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str | None = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        backend: str | Sequence[str] | None = None,
    ) -> None:
        arguments = passed_on(locals(), *RANK_ARGUMENTS, "bottom_right_diagonal")
        diagonal = diagonal_of(attn_mask_type, bottom_right_diagonal)
        super().__init__(**arguments, bottom_right_diagonal=diagonal)
        warn_of_variables()
        self.bottom_right_diagonal = bottom_right_diagonal  # A call may name another mask type.
        if window_size is not None:
            self.window_size = check_set_window_size(self.attn_mask_type, window_size)
        ranks = ranks_of(tp_group, tp_size, sequence_parallel)
        self.split_axes(ranks.size)
        if self.softmax_offset is not None:
            heads = self.num_attention_heads // ranks.size
            self.softmax_offset = nn.Parameter(torch.zeros(heads, device=as_device()))
        self._join(ranks, get_rng_state_tracker)

    @property
    def num_gqa_groups_per_partition(self) -> int:
        return self.num_gqa_groups // self.tp_size

    @property
    def _has_own_generator(self) -> bool:  # type: ignore[override]
        # Under sequence parallelism Megatron has forked the tracker already, and forks do not nest.
        return self.get_rng_state_tracker is not None and not self.sequence_parallel

    def forward(  # type: ignore[override]
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | Sequence[Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: ScoreMod | None = None,
        score_mod_bprop: object = None,
        score_mod_tensors: object = None,
        score_mod_bprop_tensors: object = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: object = None,
        thd_attention_policy_dispatch: str = "auto",
        *,
        mask_mod: MaskMod | None = None,
        block_mask: BlockMask | None = None,
    ) -> Any:
        """Return the output with its heads merged, and with `return_max_logit` that too."""
        if not (
            thd_attention_policies is None
            and score_mod_bprop is None
            and score_mod_tensors is None
            and score_mod_bprop_tensors is None
        ):
            unsupported = {
                "thd_attention_policies": thd_attention_policies,
                "score_mod_bprop": score_mod_bprop,
                "score_mod_tensors": score_mod_tensors,
                "score_mod_bprop_tensors": score_mod_bprop_tensors,
            }
            refuse_unsupported(type(self).__name__, unsupported)
        qkv: Sequence[Any] = query_layer, key_layer, value_layer
        if qkv_layer is not None or kv_layer is not None:
            qkv = _unpacked(qkv, qkv_layer, kv_layer, qkv_interleave_dim)
        mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
        if bottom_right_diagonal is not None:
            bottom_right_diagonal = diagonal_of(mask_type, bottom_right_diagonal)
        if mask_type == "arbitrary" and attention_mask is None:
            mask_type = "no_mask"
        if attention_mask is not None and mask_type not in UNMASKED_TYPES:
            attention_mask = as_our_mask(attention_mask, mask_type)
        attention_mask, lengths = masking_of(
            mask_type,
            self.qkv_format if qkv_format is None else qkv_format,
            self.attention_type,
            inference_params is not None,
            attention_mask,
            cu_seqlens_q,
            cu_seqlens_kv,
            cu_seqlens_q_padded,
            cu_seqlens_kv_padded,
            max_seqlen_q,
            max_seqlen_kv,
        )
        attend: Callable[..., Any] = super().forward
        if self.training and self.attention_dropout and self._has_own_generator:
            attend = partial(_in_fork, self.get_rng_state_tracker, attend)
        has_bias = core_attention_bias_type != "no_bias"
        return attend(
            *qkv,
            attention_mask,
            qkv_format,
            attn_mask_type=mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            checkpoint_core_attention=checkpoint_core_attention,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias if has_bias else None,
            alibi_slopes=alibi_slopes,
            inference_params=inference_params,
            softcap=softcap,
            score_mod=score_mod,
            mask_mod=mask_mod,
            block_mask=block_mask,
            **lengths,
        )


@outside_graphs
def _in_fork(get_tracker: Any, attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with always_recomputed(), get_tracker().fork():
        return attend(*args, **kwargs)


def _unpacked(
    separate: Sequence[Tensor | None], qkv_layer: Any, kv_layer: Any, axis: int
) -> Sequence[Tensor | None]:
    """Return q, k and v, with the packed ones as views."""
    name, packed, count = (
        ("qkv_layer", qkv_layer, 3) if kv_layer is None else ("kv_layer", kv_layer, 2)
    )
    has_both = qkv_layer is not None and kv_layer is not None
    if has_both or any(tensor is not None for tensor in separate[-count:]):
        raise ValueError(
            f"{name} is given beside another form of the same tensors; expected qkv_layer alone, "
            "query_layer with kv_layer, or the three separate layers"
        )
    check_choice("qkv_interleave_dim", axis, (-3, -2))
    check_tensor(name, packed)
    if packed.dim() < 4 or packed.size(axis) != count:
        raise ValueError(
            f"{name} has shape {list(packed.shape)}; "
            f"expected one more axis than the format has, of size {count}, at {axis}"
        )
    return *separate[:-count], *packed.unbind(axis)
