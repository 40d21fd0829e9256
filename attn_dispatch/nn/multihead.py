"""`MultiheadAttention`: the projections, RoPE and QK norm around `DotProductAttention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.chunks import ALONE, Place
from attn_dispatch.core.errors import as_integer, check_choice
from attn_dispatch.core.layout import to_rows
from attn_dispatch.core.mask import OPEN, check_set_window_size
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.nn.inference import InferenceParams, cache_of
from attn_dispatch.nn.kv_cache import KVCache
from attn_dispatch.nn.mods import as_keywords, at_step
from attn_dispatch.nn.norms import QK_NORM_TYPES, Norm, Normalization, as_eps, as_normalization
from attn_dispatch.nn.operands import MakesOperands
from attn_dispatch.nn.parameters import Device, Initializer, InitMethod, as_factory, reset_children
from attn_dispatch.nn.projections import HeadProjection, OutputProjection
from attn_dispatch.nn.rotation import Rotation, Tokens, rotation_of
from attn_dispatch.nn.te_arguments import TEModule, forwarded, refuse_unsupported, te_mask_type
from attn_dispatch.parallel.agreement import check_agreement, is_checked
from attn_dispatch.parallel.group import ContextGroup, CPGroup
from attn_dispatch.parallel.split import Split, Splittable

STATE_FORMATS = ("sbhd", "bshd", "thd")
Angles = Tensor | tuple[Tensor, Tensor]


class MultiheadAttention(MakesOperands, Splittable, TEModule):
    """Self- or cross-attention over hidden states: [s, b, size], [b, s, size] or [t, size].

    The arguments and checkpoint keys are TransformerEngine's, plus `softmax_scale` and `backend`;
    see docs/modules.md.
    """

    last_decision = forwarded("last_decision", "core_attention")
    backend = forwarded("backend", "core_attention")
    softcap = forwarded("softcap", "core_attention")
    attn_mask_type = forwarded("attn_mask_type", "core_attention")
    window_size = forwarded("window_size", "core_attention")
    bottom_right_diagonal = forwarded("bottom_right_diagonal", "core_attention")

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
        *,
        num_gqa_groups: int | None = None,
        qkv_format: str = "sbhd",
        attention_type: str = "self",
        input_layernorm: bool = False,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        bias: bool = True,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        softmax_scale: float | None = None,
        softcap: float | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        backend: str | Sequence[str] | None = None,
        **te_arguments: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(type(self).__name__, te_arguments)
        check_choice("qkv_format", qkv_format, STATE_FORMATS)
        check_choice("qk_norm_type", qk_norm_type, QK_NORM_TYPES)
        self.hidden_size = size = as_integer("hidden_size", hidden_size, 1)
        self.num_attention_heads = heads = as_integer("num_attention_heads", num_attention_heads, 1)
        self.kv_channels = dim = _head_dim(size, heads, kv_channels)
        core = self.core_class(
            heads,
            dim,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_scale=softmax_scale,
            softmax_type=softmax_type,
            softcap=softcap,
            backend=backend,
        )
        self.num_gqa_groups = groups = core.num_gqa_groups
        self.layer_number = core.layer_number
        self.qkv_format, self.attention_type = qkv_format, attention_type
        self.input_layernorm = input_layernorm
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output

        factory = as_factory(device, params_dtype)
        norm = as_normalization(normalization, layernorm_epsilon, zero_centered_gamma)
        qk_norm_eps = as_eps("qk_norm_eps", qk_norm_eps)
        initializer = Initializer("init_method", init_method)
        output_initializer = Initializer("output_layer_init_method", output_layer_init_method)

        def projection(parts: dict[str, int], normed: bool, fused: bool) -> HeadProjection:
            return HeadProjection(
                size,
                parts,
                dim,
                norm if normed else None,
                fused=fused,
                groups=groups if fused and qkv_weight_interleaved else 1,
                bias=bias,
                initializer=initializer,
                factory=factory,
            )

        # The names, and the order in which parameters are made, are TransformerEngine's.
        self.q_norm, self.k_norm = (
            None
            if qk_norm_type is None
            else Norm(dim, Normalization(qk_norm_type, qk_norm_eps), factory)
            for _ in "qk"
        )
        queries, keys_values = {"query": heads}, {"key": groups, "value": groups}
        if attention_type == "self":
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            parts = queries | keys_values
            self.add_module(self._first, projection(parts, input_layernorm, fuse_qkv_params))
        else:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            fused = fuse_qkv_params or not input_layernorm
            self.add_module(self._first, projection(queries, input_layernorm, fused))
            self.key_value = projection(keys_values, False, fuse_qkv_params)
        self.core_attention = core
        self.proj = OutputProjection(heads * dim, size, bias, output_initializer, factory)
        if core.softmax_offset is not None:
            core.softmax_offset = factory.parameter(heads)
            core.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize all parameters again, as after a move from the meta device."""
        reset_children(self)

    def set_context_parallel_group(
        self,
        cp_group: CPGroup | None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str | None = "p2p",
    ) -> None:
        """Treat later inputs as this rank's shard of each sequence. None turns that off.

        RoPE then uses the positions in the whole sequences.
        """
        core = self.core_attention
        core.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def use_split(self, split: Split) -> None:
        super().use_split(split)
        if self.q_norm is not None and self.k_norm is not None:
            self.q_norm.per_head = self.k_norm.per_head = True

    @property
    def context_group(self) -> ContextGroup | None:
        # A user may have replaced `core_attention` with another module.
        return getattr(self.core_attention, "context_group", None)

    @property
    def place(self) -> Place:
        group = self.context_group
        return ALONE if group is None else Place(group.rank, group.size)

    @property
    def token_axis(self) -> int:
        return int(self.qkv_format == "bshd")

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | Sequence[Tensor] | None = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        *,
        rotary_pos_emb: Angles | None = None,
        inference_params: InferenceParams | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        block_mask: BlockMask | None = None,
        **te_arguments: Any,
    ) -> Any:
        """Return the output, or a tuple that adds the bias and normalized input if asked for."""
        if is_checked(group := self.context_group):
            check_agreement(group, locals())
        refuse_unsupported(type(self).__name__, te_arguments)
        cache = cache_of(inference_params)
        self.check_states("hidden_states", hidden_states)
        joins = self._may_join(hidden_states, rotary_pos_emb is not None)
        products, normalized = self._project(hidden_states, encoder_output, joins)
        q, k = products[0], products[-1]  # Only the layout of their tokens is read here.
        if self.attention_type == "cross" and cache is not None:
            self._check_is_positionless(attn_mask_type, window_size, core_attention_bias_type)
            if self.qkv_format == "thd" and cu_seqlens_q is None and cu_seqlens_kv is not None:
                cu_seqlens_q = cache.buffers_on(q.device).new_offsets(len(cu_seqlens_kv) - 1)
                max_seqlen_q = cache.most_new if max_seqlen_q is None else max_seqlen_q
        if self.attention_type == "cross" and cu_seqlens_q is not None and cu_seqlens_kv is None:
            cu_seqlens_kv = self._whole_sequences(k)

        rotations = None
        if rotary_pos_emb is not None:
            queries = Tokens("_q", self.qkv_format, cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
            keys = Tokens(
                "_kv", self.qkv_format, cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv
            )
            if cache is not None:
                queries = _in_cache(cache, q, self.qkv_format)
                keys = keys if self.attention_type == "cross" else queries
            else:
                keys = keys.or_those_of(queries)
            rotations = self._rotations(q, k, rotary_pos_emb, queries, keys)
        joined = self._joined(products, rotations, cache) if joins else None
        q, k, v = joined or self._in_turn(products, rotations)
        del products  # If they were copied, they can be freed before attention runs.

        mods = {}
        if score_mod is not None or mask_mod is not None or block_mask is not None:
            if self.attention_type == "cross" and cache is not None:
                score_mod, mask_mod = at_step(cache, q.device, score_mod, mask_mod, block_mask)
            mods = as_keywords(score_mod, mask_mod, block_mask)
        context = self.core_attention(
            q,
            k,
            v,
            attention_mask,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            checkpoint_core_attention=checkpoint_core_attention,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            softcap=softcap,
            inference_params=inference_params if self.attention_type == "self" else None,
            **mods,
        )
        if self.return_bias:
            out, bias = self.proj(context, add_bias=False), self.split.for_tokens(self.proj.bias)
            results = [out, out.new_empty(0) if bias is None else bias.to(out.dtype)]
        else:
            results = [self.proj(context)]
        if self.input_layernorm and self.return_layernorm_output:
            results.append(normalized)
        return results[0] if len(results) == 1 else tuple(results)

    def check_states(self, name: str, states: Any) -> None:
        check_tensor(name, states)
        axes = [*self.qkv_format[:-2], self.hidden_size]
        if states.dim() != len(axes) or states.size(-1) != self.hidden_size:
            raise ValueError(
                f"{name} has shape {list(states.shape)}; "
                f"expected [{', '.join(map(str, axes))}] for format {self.qkv_format}"
            )
        if not states.is_floating_point():
            raise TypeError(f"{name} has dtype {states.dtype}; expected a floating-point dtype")

    def _project(
        self, states: Tensor, encoder_output: Tensor | None, joins: bool
    ) -> tuple[list[Tensor], Tensor]:
        """Return q, k and v, perhaps as one product, and the normalized hidden states."""
        if (encoder_output is None) == (self.attention_type == "cross"):
            raise ValueError(
                f"encoder_output is {'missing' if encoder_output is None else 'given'} with "
                f"attention_type={self.attention_type!r}; expected one exactly for 'cross'"
            )
        first = getattr(self, self._first)
        parts, normalized = first(states, splits=False) if joins else first(states)
        if encoder_output is not None:
            self.check_states("encoder_output", encoder_output)
            parts = [*parts, *self.key_value(encoder_output)[0]]
        return parts, normalized

    def _check_is_positionless(
        self, mask_type: str | None, window: Sequence[int] | None, bias_type: str
    ) -> None:
        """Refuse masks and biases that depend on position, for cross-attention in a step.

        Cross-attention keeps no cache, so it would take a step's first query for position 0.
        """
        mask_type = te_mask_type(self.attn_mask_type if mask_type is None else mask_type)
        window = check_set_window_size(mask_type, self.window_size if window is None else window)
        if window != (OPEN, OPEN) or bias_type == "alibi":
            raise ValueError(
                "with inference_params, cross-attention takes no causal mask, window or ALiBi"
            )

    def _whole_sequences(self, k: Tensor) -> Tensor:
        """Make offsets for a dense encoder output, which would else default to the decoder's."""
        if self.qkv_format == "thd":
            raise ValueError("cross-attention in format 'thd' needs the encoder's cu_seqlens_kv")
        batch_size, length = (k.size(self.qkv_format.index(axis)) for axis in "bs")
        length *= self.place.ranks
        return torch.arange(batch_size + 1, dtype=torch.int32, device=k.device) * length

    def _rotations(
        self, q: Tensor, k: Tensor, angles: Angles, queries: Tokens, keys: Tokens
    ) -> tuple[Rotation, Rotation]:
        """Return the rotations of the queries and the keys, as one object if they are the same."""
        is_pair = isinstance(angles, (tuple, list)) and len(angles) == 2
        of_q, of_k = angles if is_pair else (angles, angles)
        rotation = self._rotation(of_q, q, queries)
        if of_q is of_k and self.attention_type == "self" and keys.lie_as(queries):
            return rotation, rotation
        return rotation, self._rotation(of_k, k, keys)

    def _rotation(self, angles: Any, x: Tensor, tokens: Tokens) -> Rotation:
        if isinstance(angles, Tensor) and angles.requires_grad:
            angles = self.split.for_heads(angles)
        return rotation_of("rotary_pos_emb", angles, x, tokens, self.place, self)


def _in_cache(cache: KVCache, q: Tensor, qkv_format: str) -> Tokens:
    longest, positions = None if is_traced() else cache.longest, cache.positions(q, qkv_format)
    return Tokens("_q", qkv_format, max_seqlen=longest, positions=to_rows(positions, qkv_format))


def _head_dim(hidden_size: int, heads: int, kv_channels: int | None) -> int:
    if kv_channels is not None:
        return as_integer("kv_channels", kv_channels, 1)
    return as_integer("hidden_size // num_attention_heads", hidden_size // heads, 1)
