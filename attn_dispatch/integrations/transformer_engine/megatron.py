"""A core attention for Megatron Core's layer specs. Only this module needs megatron-core."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.utils import (
    is_layer_window_attention,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor

from attn_dispatch.integrations.transformer_engine.attention import DotProductAttention
from attn_dispatch.integrations.transformer_engine.tensor_parallel import label_as_shard

__all__ = ["CoreAttention"]

_OF_PACKED_BATCHES = (
    *("qkv_format", "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded"),
    *("cu_seqlens_kv_padded", "max_seqlen_q", "max_seqlen_kv"),
)


class CoreAttention(DotProductAttention):
    """`DotProductAttention`, built from Megatron's config and called as Megatron calls it."""

    current_max_attn_logits: Tensor | None = None
    """Each head's largest score since Megatron last cleared this, with `qk_clip` or its logging."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
    ) -> None:
        if (layout := getattr(config, "attention_cp_layout", None)) == "contiguous":
            raise ValueError(f"attention_cp_layout is {layout!r}; expected 'zigzag'")
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        cp_group = None
        if config.context_parallel_size > 1:
            cp_group = groups.hcp if cp_comm_type == "a2a+p2p" else groups.cp
        skipped = config.window_attn_skip_freq
        has_window = is_layer_window_attention(config.window_size, skipped, layer_number)
        has_tracker = get_cuda_rng_tracker().is_initialized()
        super().__init__(
            config.num_attention_heads,
            (k_channels or config.kv_channels, v_channels or config.kv_channels),
            config.num_query_groups,
            config.attention_dropout if attention_dropout is None else attention_dropout,
            attn_mask_type=attn_mask_type.name,
            window_size=config.window_size if has_window else None,
            softcap=getattr(config, "attn_logit_softcapping", None),
            sequence_parallel=config.sequence_parallel,
            tp_size=config.tensor_model_parallel_size,
            get_rng_state_tracker=get_cuda_rng_tracker if has_tracker else None,
            tp_group=groups.tp,
            layer_number=layer_number,
            attention_type=attention_type,
            cp_group=cp_group,
            cp_comm_type=cp_comm_type,
            softmax_scale=softmax_scale,
            softmax_type=config.softmax_type,
            return_max_logit=config.qk_clip or config.log_max_attention_logit,
        )
        self.config = config
        if self.softmax_offset is not None:
            label_as_shard(self.softmax_offset, 0)

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Return [s, b, h * d_v], or [t, h * d_v] for a packed batch."""
        options = {}
        if packed_seq_params is not None:
            if (
                packed_seq_params.local_cp_size is not None
                or packed_seq_params.cp_group is not None
            ):
                raise ValueError(
                    "packed_seq_params has a context-parallel group of its own; "
                    "expected the one group that config.context_parallel_size sets"
                )
            options = {name: getattr(packed_seq_params, name) for name in _OF_PACKED_BATCHES}
        result = super().forward(
            query,
            key,
            value,
            attention_mask,
            attn_mask_type=None if attn_mask_type is None else attn_mask_type.name,
            core_attention_bias_type="no_bias" if attention_bias is None else "post_scale_bias",
            core_attention_bias=attention_bias,
            **options,
        )
        if not self.return_max_logit:
            return result
        out, largest = result
        earlier = self.current_max_attn_logits
        self.current_max_attn_logits = (
            largest if earlier is None else torch.maximum(earlier, largest)
        )
        return out

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> Any:
        """Describe the learnable sinks, if any, for Megatron's distributed checkpoints."""
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=(metadata or {}).get("dp_cp_group"),
        )
