"""`TransformerLayer`, with TransformerEngine's meaning and its local shards."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.integrations.transformer_engine.attention import MultiheadAttention
from attn_dispatch.integrations.transformer_engine.context_parallel import ContextParallel
from attn_dispatch.integrations.transformer_engine.conventions import passed_on
from attn_dispatch.integrations.transformer_engine.distributed import GetTracker
from attn_dispatch.integrations.transformer_engine.tensor_parallel import (
    RANK_ARGUMENTS,
    Group,
    Sharded,
    check_parallel_mode,
    ranks_of,
    whole_on_meta,
)
from attn_dispatch.nn import InferenceParams, layer
from attn_dispatch.nn.multihead import Angles
from attn_dispatch.nn.parameters import Device, InitMethod
from attn_dispatch.nn.te_arguments import refuse_unsupported

__all__ = ["TransformerLayer"]


class TransformerLayer(ContextParallel, Sharded, layer.TransformerLayer):
    """One block over hidden states; see docs/transformer_engine.md."""

    attention_class = MultiheadAttention  # type: ignore[assignment]

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        tp_group: Group = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: GetTracker | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = "cuda",
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        *,
        softmax_scale: float | None = None,
        backend: str | Sequence[str] | None = None,
    ) -> None:
        arguments = passed_on(locals(), *RANK_ARGUMENTS)
        ranks = ranks_of(tp_group, tp_size, sequence_parallel)
        check_parallel_mode(ranks, set_parallel_mode)
        super().__init__(**whole_on_meta(arguments, ranks, get_rng_state_tracker))
        self._shard(ranks, get_rng_state_tracker, device)

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | Sequence[Tensor] | None = None,
        self_attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Tensor | Sequence[Tensor] | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Angles | None = None,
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
    ) -> Tensor:
        """Run the layer. Only a decoder reads the encoder's arguments and the `*_kv` ones."""
        if thd_attention_policies is not None:
            policies = {"thd_attention_policies": thd_attention_policies}
            refuse_unsupported(type(self).__name__, policies)
        if self.layer_type != "decoder":
            encoder_output = enc_dec_attn_mask = None
            cu_seqlens_kv = cu_seqlens_kv_padded = max_seqlen_kv = None
        if attention_mask is not None and cu_seqlens_q is not None:
            # Unlike its parts, this layer gives the queries' lengths to their keys too.
            is_dense = (self_attn_mask_type or self.self_attn_mask_type) == "arbitrary"
            attention_mask = attention_mask if is_dense else None
        return super().forward(
            hidden_states,
            attention_mask,
            self_attn_mask_type,
            window_size,
            bottom_right_diagonal,
            encoder_output,
            enc_dec_attn_mask,
            enc_dec_attn_mask_type,
            enc_dec_window_size,
            enc_dec_bottom_right_diagonal,
            rotary_pos_emb=rotary_pos_emb,
            inference_params=inference_params,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            softcap=softcap,
            checkpoint_core_attention=checkpoint_core_attention,
            score_mod=score_mod,
            mask_mod=mask_mod,
            block_mask=block_mask,
        )

    def _drop_path(self, update: Tensor, offsets: object) -> Tensor:
        """Drop along the first axis, which is the sequences only in bshd."""
        draws = torch.rand(update.size(0), *[1] * (update.dim() - 1), device=update.device)
        return update * (draws >= self.drop_path_rate) / (1 - self.drop_path_rate)
