"""`TransformerLayer`: self-attention, cross-attention in a decoder, and an MLP."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.errors import as_integer, as_probability, check_choice
from attn_dispatch.core.mask import MASK_TYPES
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.core.precision import as_autocast
from attn_dispatch.core.torch_compat.hooks import is_untouched
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.nn.drop_path import drop_path
from attn_dispatch.nn.fusion import may_fuse
from attn_dispatch.nn.inference import InferenceParams
from attn_dispatch.nn.mlp import LayerNormMLP
from attn_dispatch.nn.mods import as_keywords
from attn_dispatch.nn.multihead import STATE_FORMATS, Angles, MultiheadAttention
from attn_dispatch.nn.norms import Norm, as_normalization
from attn_dispatch.nn.parameters import Device, Initializer, InitMethod, as_factory, reset_children
from attn_dispatch.nn.te_arguments import TEModule, forwarded, refuse_unsupported, te_mask_type
from attn_dispatch.parallel.agreement import check_agreement, is_checked
from attn_dispatch.parallel.group import CPGroup
from attn_dispatch.parallel.randomness import with_own_generator
from attn_dispatch.parallel.split import Splittable

Offsets = tuple[Tensor | None, Tensor | None]
Branch = Tensor | tuple[Tensor, Tensor]
"""A branch gives its output, or that and its normalized input."""


class TransformerLayer(Splittable, TEModule):
    """One block over hidden states: [s, b, size], [b, s, size] or [t, size].

    `layer_type="encoder"` is also GPT's block; "decoder" adds cross-attention. The arguments and
    checkpoint keys are TransformerEngine's, plus `softmax_scale` and `backend`; see
    docs/modules.md.
    """

    attention_class = MultiheadAttention
    last_decision = forwarded("last_decision", "self_attention")
    token_axis = forwarded("token_axis", "self_attention")
    backend = forwarded("backend", "self_attention", "inter_attention")
    softcap = forwarded("softcap", "self_attention", "inter_attention")
    self_attn_mask_type = forwarded("attn_mask_type", "self_attention")
    window_size = forwarded("window_size", "self_attention")
    bottom_right_diagonal = forwarded("bottom_right_diagonal", "self_attention")
    enc_dec_attn_mask_type = forwarded("attn_mask_type", "inter_attention")
    enc_dec_window_size = forwarded("window_size", "inter_attention")
    enc_dec_bottom_right_diagonal = forwarded("bottom_right_diagonal", "inter_attention")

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
        *,
        attn_input_format: str = "sbhd",
        layer_type: str = "encoder",
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: Sequence[int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        bias: bool = True,
        output_layernorm: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        drop_path_rate: float = 0.0,
        fuse_qkv_params: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        softmax_scale: float | None = None,
        softcap: float | None = None,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        backend: str | Sequence[str] | None = None,
        **te_arguments: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(type(self).__name__, te_arguments)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        check_choice("attn_input_format", attn_input_format, STATE_FORMATS)
        check_choice("self_attn_mask_type", te_mask_type(self_attn_mask_type), MASK_TYPES)
        check_choice("enc_dec_attn_mask_type", te_mask_type(enc_dec_attn_mask_type), MASK_TYPES)
        ffn_hidden_size = as_integer("ffn_hidden_size", ffn_hidden_size, 1)
        post_norm_residual = apply_residual_connection_post_layernorm
        is_decoder = layer_type == "decoder"
        if parallel_attention_mlp and (is_decoder or output_layernorm or post_norm_residual):
            raise ValueError(
                "parallel_attention_mlp goes with none of layer_type='decoder', output_layernorm "
                "and apply_residual_connection_post_layernorm"
            )
        self.layer_type, self.layer_number = layer_type, layer_number
        self.attn_input_format = attn_input_format
        self.output_layernorm = output_layernorm
        self.apply_residual_connection_post_layernorm = post_norm_residual
        self.parallel_attention_mlp = parallel_attention_mlp
        self.hidden_dropout = as_probability("hidden_dropout", hidden_dropout)
        self.drop_path_rate = as_probability("drop_path_rate", drop_path_rate)

        attention = partial(
            self.attention_class,
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            init_method,
            output_layer_init_method,
            layer_number,
            num_gqa_groups=num_gqa_groups,
            qkv_format=attn_input_format,
            normalization=normalization,
            zero_centered_gamma=zero_centered_gamma,
            bias=bias,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            softmax_type=softmax_type,
            softmax_scale=softmax_scale,
            softcap=softcap,
            return_layernorm_output=post_norm_residual,
            params_dtype=params_dtype,
            device=device,
            backend=backend,
        )
        self.self_attention = attention(
            self_attn_mask_type,
            window_size,
            bottom_right_diagonal,
            input_layernorm=not output_layernorm,
        )
        if is_decoder:
            self.inter_attention = attention(
                enc_dec_attn_mask_type,
                enc_dec_window_size,
                enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
            )
        factory = as_factory(device, params_dtype)
        norm = as_normalization(normalization, layernorm_epsilon, zero_centered_gamma)
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            norm,
            activation=activation,
            activation_params=activation_params,
            bias=bias,
            initializers=(
                Initializer("init_method", init_method),
                Initializer("output_layer_init_method", output_layer_init_method),
            ),
            factory=factory,
        )
        if output_layernorm:
            self.layernorm = Norm(hidden_size, norm, factory)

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
        """Set the context-parallel group of the attention modules, or None to turn it off.

        `hidden_states` and a decoder's `encoder_output` are then this rank's shards.
        """
        arguments = cp_group, cp_global_ranks, cp_stream, cp_comm_type
        self.self_attention.set_context_parallel_group(*arguments)
        if self.layer_type == "decoder":
            self.inter_attention.set_context_parallel_group(*arguments)

    def forward(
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
    ) -> Tensor:
        """Run the layer. `*_q` arguments describe `hidden_states`, `*_kv` `encoder_output`.

        `score_mod`, `mask_mod` and `block_mask` apply to self-attention alone.
        """
        if is_checked(group := self.self_attention.context_group):
            check_agreement(group, locals())
        refuse_unsupported(type(self).__name__, te_arguments)
        self.self_attention.check_states("hidden_states", hidden_states)
        self._check_encoder_side(encoder_output, enc_dec_attn_mask)
        if self.layer_type == "encoder" and inference_params is None:
            _check_same("cu_seqlens_{}", cu_seqlens_q, cu_seqlens_kv)
            _check_same("cu_seqlens_{}_padded", cu_seqlens_q_padded, cu_seqlens_kv_padded)
        shared = {
            "rotary_pos_emb": rotary_pos_emb,
            "inference_params": inference_params,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "softcap": softcap,
            "checkpoint_core_attention": checkpoint_core_attention,
        }
        of_keys = {
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "max_seqlen_kv": max_seqlen_kv,
        }
        attend_to_self = partial(
            self.self_attention,
            attention_mask=attention_mask,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            **shared,
            **(of_keys if inference_params is not None and self.layer_type == "encoder" else {}),
        )
        if score_mod is not None or mask_mod is not None or block_mask is not None:
            attend_to_self = partial(attend_to_self, **as_keywords(score_mod, mask_mod, block_mask))
        of_encoder = {
            "encoder_output": encoder_output,
            "attention_mask": enc_dec_attn_mask,
            "attn_mask_type": enc_dec_attn_mask_type,
            "window_size": enc_dec_window_size,
            "bottom_right_diagonal": enc_dec_bottom_right_diagonal,
            **of_keys,
            **shared,
        }
        offsets = cu_seqlens_q, cu_seqlens_q_padded

        x = as_autocast(hidden_states)
        if self.parallel_attention_mlp:
            x, update = self._terms(x, attend_to_self(x) + self.layernorm_mlp(x)[0], offsets)
            return x + update
        x, update = self._terms(x, attend_to_self(x), offsets)
        if self.layer_type == "decoder":
            x = x + update
            x, update = self._terms(x, self.inter_attention(x, **of_encoder), None)
        mlp, normalized = self.layernorm_mlp, None
        if may_fuse(x) and update.dtype == x.dtype and is_untouched(mlp, LayerNormMLP):
            x, normalized = mlp.add_and_normalize(x, update)
        else:
            x = x + update
        del update  # The MLP needs the most memory.
        branch = mlp(x) if normalized is None else mlp(normalized, is_normalized=True)
        return self._end(*self._terms(x, branch, offsets))

    def _end(self, x: Tensor, update: Tensor) -> Tensor:
        if not self.output_layernorm:
            return x + update
        if may_fuse(x) and is_untouched(norm := self.layernorm, Norm):
            return norm.normalization.of_sum(x, update, *norm.local_parameters())[1]
        return self.layernorm(x + update)

    def _terms(self, x: Tensor, branch: Branch, offsets: Offsets | None) -> tuple[Tensor, Tensor]:
        """Return the residual and its update. Without `offsets`, no path is dropped."""
        update, normalized = (branch, x) if isinstance(branch, Tensor) else branch
        if self.training and self.hidden_dropout:
            update = self._dropout(update)
        if self.training and self.drop_path_rate and offsets is not None:
            update = self._drop_path(update, offsets)
        return normalized if self.apply_residual_connection_post_layernorm else x, update

    def _drop_path(self, update: Tensor, offsets: Offsets) -> Tensor:
        where = self.attn_input_format, offsets, self.self_attention.place, self.split
        return drop_path(update, self.drop_path_rate, *where)

    def _dropout(self, x: Tensor) -> Tensor:
        """Apply dropout, with the same mask only on ranks that hold the same tokens."""
        place, split = self.self_attention.place, self.split
        if place.ranks == 1 and not split.shards_tokens:
            return F.dropout(x, self.hidden_dropout)
        ranks = place.rank, split.rank if split.shards_tokens else 0
        return with_own_generator(x.device, ranks, F.dropout, x, self.hidden_dropout)

    def _check_encoder_side(self, encoder_output: Tensor | None, mask: object) -> None:
        if self.layer_type == "decoder":
            if encoder_output is None:
                raise ValueError("encoder_output is missing; layer_type='decoder' needs it")
            self.inter_attention.check_states("encoder_output", encoder_output)
        elif encoder_output is not None or mask is not None:
            name = "enc_dec_attn_mask" if encoder_output is None else "encoder_output"
            raise ValueError(f"{name} is given; expected it only with layer_type='decoder'")


def _check_same(name: str, of_q: Any, of_kv: Any) -> None:
    """Check that the keys' offsets, if given, equal the queries'.

    Self-attention then uses the queries' offsets for both, so that every kernel can serve it.
    """
    if of_kv is None or of_kv is of_q:
        return
    same = isinstance(of_q, Tensor) and isinstance(of_kv, Tensor) and of_q.shape == of_kv.shape
    if same and of_q.is_cpu and of_kv.is_cpu and not is_traced():
        same = of_q.tolist() == of_kv.tolist()
    if not same:
        raise ValueError(
            f"{name.format('kv')} differs from {name.format('q')}; "
            "expected the same offsets, as this layer has only self-attention"
        )
