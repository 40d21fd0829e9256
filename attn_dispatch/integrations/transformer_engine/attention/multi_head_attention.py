"""`MultiheadAttention`, with TransformerEngine's meaning and its local shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.core.tensors import check_masks
from attn_dispatch.integrations.transformer_engine.attention.dot_product_attention import (
    DotProductAttention,
)
from attn_dispatch.integrations.transformer_engine.context_parallel import ContextParallel
from attn_dispatch.integrations.transformer_engine.conventions import (
    Lengths,
    holds_numbers,
    masking_of,
    passed_on,
)
from attn_dispatch.integrations.transformer_engine.distributed import GetTracker
from attn_dispatch.integrations.transformer_engine.tensor_parallel import (
    RANK_ARGUMENTS,
    Group,
    Sharded,
    check_parallel_mode,
    ranks_of,
    whole_on_meta,
)
from attn_dispatch.nn import InferenceParams, multihead
from attn_dispatch.nn.parameters import Device, InitMethod
from attn_dispatch.nn.te_arguments import refuse_unsupported

__all__ = ["MultiheadAttention"]


class MultiheadAttention(ContextParallel, Sharded, multihead.MultiheadAttention):
    """Self- or cross-attention over hidden states; see docs/transformer_engine.md."""

    core_class = DotProductAttention  # type: ignore[assignment]

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = 0.0,
        tp_group: Group = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: GetTracker | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = "cuda",
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
        *,
        softmax_scale: float | None = None,
        backend: str | Sequence[str] | None = None,
    ) -> None:
        arguments = passed_on(locals(), *RANK_ARGUMENTS)
        ranks = ranks_of(tp_group, tp_size, sequence_parallel)
        check_parallel_mode(ranks, set_parallel_mode)
        super().__init__(**whole_on_meta(arguments, ranks, get_rng_state_tracker))
        core = self.core_attention
        core.window_size = window_size  # Unlike the core, this module checks it only when called.
        if core.softmax_offset is not None:  # TransformerEngine's ignores params_dtype.
            core.softmax_offset = torch.nn.Parameter(
                torch.empty(core.num_attention_heads, device="meta")
            )
        self._shard(ranks, get_rng_state_tracker, device)

    @property
    def hidden_size_per_attention_head(self) -> int:
        return self.kv_channels

    @property
    def num_attention_heads_per_partition(self) -> int:
        return self.num_attention_heads // self.tp_size

    @property
    def num_gqa_groups_per_partition(self) -> int:
        return self.num_gqa_groups // self.tp_size

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | Sequence[Tensor] | None = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: multihead.Angles | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        thd_attention_policies: object = None,
        thd_attention_policy_dispatch: str = "auto",
        softcap: float | None = None,
        *,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        block_mask: BlockMask | None = None,
    ) -> Any:
        """Return the output, or a tuple that adds the bias and normalized input if asked for."""
        if thd_attention_policies is not None:
            policies = {"thd_attention_policies": thd_attention_policies}
            refuse_unsupported(type(self).__name__, policies)
        is_self = self.attention_type == "self"
        lengths: Lengths = {}
        has_numbers = holds_numbers(attention_mask)
        has_offsets = cu_seqlens_q is not None or cu_seqlens_kv is not None
        if has_offsets or max_seqlen_q is not None or has_numbers:
            # RoPE reads the lengths too, so it is not enough that the core drops them.
            attention_mask, lengths = masking_of(
                self.attn_mask_type if attn_mask_type is None else attn_mask_type,
                self.qkv_format,
                self.attention_type,
                is_self and inference_params is not None,
                attention_mask,
                cu_seqlens_q,
                cu_seqlens_kv,
                cu_seqlens_q_padded,
                cu_seqlens_kv_padded,
                max_seqlen_q,
                max_seqlen_kv,
            )
        if has_numbers and attention_mask is not None:
            check_masks(attention_mask, hidden_states.device)  # Only the core takes numbers.
        return super().forward(
            hidden_states,
            attention_mask,
            None if is_self else encoder_output,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            rotary_pos_emb=rotary_pos_emb,
            inference_params=inference_params,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            softcap=softcap,
            checkpoint_core_attention=checkpoint_core_attention,
            score_mod=score_mod,
            mask_mod=mask_mod,
            block_mask=block_mask,
            **lengths,
        )
