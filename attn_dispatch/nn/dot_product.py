"""`DotProductAttention`: TransformerEngine's module, over `attention()`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.errors import as_finite, as_integer, as_probability, check_choice
from attn_dispatch.core.layout import FORMATS
from attn_dispatch.core.mask import check_set_window_size, resolve_band
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.core.params import BIAS_TYPES, SOFTMAX_TYPES
from attn_dispatch.core.request import Request
from attn_dispatch.core.tensors import check_tensor, is_padding_mask
from attn_dispatch.core.tracing import is_selectively_checkpointed, is_traced, outside_graphs
from attn_dispatch.nn.cached_attention import attend_with_cache
from attn_dispatch.nn.constants import constant
from attn_dispatch.nn.inference import InferenceParams, cache_of
from attn_dispatch.nn.mods import record_mods
from attn_dispatch.nn.own_heads import for_own_heads
from attn_dispatch.nn.te_arguments import (
    UNMASKED_TYPES,
    TEModule,
    refuse_unsupported,
    te_mask_type,
    te_softcap,
    warn_once,
)
from attn_dispatch.parallel.agreement import check_agreement, is_checked
from attn_dispatch.parallel.attention import attend_across
from attn_dispatch.parallel.group import ContextGroup, CPGroup, as_context_group
from attn_dispatch.parallel.randomness import with_own_generator
from attn_dispatch.parallel.split import Splittable, check_shares
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.names import parse_names
from attn_dispatch.selection.scope import ScopeMemory, checkpoint_context_fn

_MASK_IS_APPLIED = (
    "attention_mask is applied, with True for hidden, under a mask type with which "
    "TransformerEngine would ignore it. If you mean that, use a 'padding' type or 'arbitrary'. For "
    "TransformerEngine's meaning, import from attn_dispatch.integrations.transformer_engine"
)


class DotProductAttention(Splittable, TEModule):
    """Attention over given queries, keys and values, with the heads of the output merged.

    The arguments are TransformerEngine's, plus `backend`; see docs/modules.md.
    `last_decision` tells which backend served the latest call, and why.
    """

    context_group: ContextGroup | None = None
    _has_own_generator = False
    """Whether a subclass gives each tensor-parallel rank its own generator for dropout."""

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
        *,
        layer_number: int | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        softcap: float | None = None,
        backend: str | Sequence[str] | None = None,
        cp_group: CPGroup | None = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str | None = "p2p",
        **te_arguments: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(type(self).__name__, te_arguments)
        self.num_attention_heads = heads = as_integer("num_attention_heads", num_attention_heads, 1)
        groups = heads if num_gqa_groups is None else num_gqa_groups
        self.num_gqa_groups = as_integer("num_gqa_groups", groups, 1)
        if heads % self.num_gqa_groups:
            raise ValueError(
                f"num_gqa_groups is {groups}; expected a divisor of num_attention_heads ({heads})"
            )
        dims = kv_channels if isinstance(kv_channels, (tuple, list)) else (kv_channels,) * 2
        if len(dims) != 2:
            raise ValueError(f"kv_channels is {kv_channels!r}; expected d or (d_qk, d_v)")
        self.head_dim_qk, self.head_dim_v = (as_integer("kv_channels", dim, 1) for dim in dims)
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, SOFTMAX_TYPES)
        self.attn_mask_type = te_mask_type(attn_mask_type)
        resolve_band(self.attn_mask_type, window_size, bottom_right_diagonal)
        if softmax_scale is not None:
            as_finite("softmax_scale", softmax_scale)

        self.attention_dropout = as_probability("attention_dropout", attention_dropout)
        self.qkv_format = qkv_format
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.layer_number = 1 if layer_number is None else layer_number
        self.attention_type = attention_type
        self.softmax_scale = softmax_scale
        self.softmax_type = softmax_type
        self.return_max_logit = return_max_logit
        self.softcap = te_softcap(softcap)
        if backend is not None:
            parse_names("backend", backend)
        self.backend = backend
        learnable = softmax_type == "learnable"
        self.softmax_offset = nn.Parameter(torch.zeros(heads)) if learnable else None
        self._scopes = ScopeMemory()
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def set_context_parallel_group(
        self,
        cp_group: CPGroup | None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str | None = "p2p",
    ) -> None:
        """Treat later inputs as this rank's shard of each sequence. None turns that off.

        `cp_global_ranks` is only checked. `cp_stream` has no effect: NCCL has streams of its own.
        """
        comm_type = "p2p" if cp_comm_type is None else cp_comm_type
        self.context_group = as_context_group(cp_group, comm_type, cp_global_ranks)

    def split_axes(self, ranks: int) -> dict[str, int]:
        check_shares("num_gqa_groups", self.num_gqa_groups, ranks)
        return {"softmax_offset": 0}

    @property
    @outside_graphs
    def last_decision(self) -> Decision | None:
        return self._scopes.decision

    @last_decision.setter
    def last_decision(self, decision: Decision | None) -> None:
        self._scopes.decision = decision

    def reset_parameters(self) -> None:
        if self.softmax_offset is not None:
            nn.init.zeros_(self.softmax_offset)

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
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
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        *,
        inference_params: InferenceParams | None = None,
        softcap: float | None = None,
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        block_mask: BlockMask | None = None,
        **te_arguments: Any,
    ) -> Any:
        """Return [s, b, h * d_v] for sbhd, [t, h * d_v] for thd, and else [b, s, h * d_v]."""
        if is_checked(group := self.context_group):
            check_agreement(group, locals())
        if te_arguments:
            refuse_unsupported(type(self).__name__, te_arguments)
        cache, split = cache_of(inference_params), self.split
        if cache is not None and group is not None:
            raise ValueError("inference_params is given; context parallelism takes no cache")
        q, k, v = query_layer, key_layer, value_layer
        qkv_format = self.qkv_format if qkv_format is None else qkv_format
        self._check_heads(qkv_format, q, k, v)
        mask_type = te_mask_type(self.attn_mask_type if attn_mask_type is None else attn_mask_type)
        if bottom_right_diagonal is None and not (attn_mask_type and "causal" in mask_type):
            bottom_right_diagonal = self.bottom_right_diagonal
        window_size = self.window_size if window_size is None else window_size
        if attention_mask is not None and mask_type in UNMASKED_TYPES:
            warn_once(_MASK_IS_APPLIED)
        if attention_mask is not None and self.attention_type == "self" and cache is None:
            tokens = qkv_format.index("t" if qkv_format == "thd" else "s")
            if q.size(tokens) == k.size(tokens):
                attention_mask = _pad_queries_too(attention_mask, mask_type)
        if softcap is not None or self.softcap is not None:
            softcap = te_softcap(self.softcap if softcap is None else softcap)
        if core_attention_bias_type == "pre_scale_bias" and softcap is not None:
            raise ValueError(
                "core_attention_bias_type='pre_scale_bias' would have to be added before softcap; "
                "expected 'post_scale_bias' with softcap"
            )
        bias, slopes = self._biases(core_attention_bias_type, core_attention_bias, alibi_slopes, q)
        sinks: Tensor | None = split.own(self.softmax_offset)
        if self.softmax_type == "off-by-one":
            sinks = constant(_zeros, self.num_attention_heads // split.size, q.dtype, q.device)
        mods = None
        if score_mod is not None or mask_mod is not None or block_mask is not None:
            heads = self.num_attention_heads
            mods = record_mods(q, score_mod, mask_mod, block_mask, cache, split, heads)

        request = Request(
            q,
            k,
            v,
            qkv_format=qkv_format,
            attn_mask_type=mask_type,
            window_size=check_set_window_size(mask_type, window_size),
            bottom_right_diagonal=bottom_right_diagonal,
            attention_mask=attention_mask,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            bias=bias,
            alibi_slopes=slopes,
            softcap=softcap,
            sinks=sinks,
            softmax_scale=self.softmax_scale,
            dropout_p=self.attention_dropout if self.training else 0.0,
            return_max_logit=self.return_max_logit,
            backend=self.backend,
            mods=mods,
        )
        attend = partial(attend_across, group=group, caller=self._scopes)
        if split.size > 1:
            request = for_own_heads(request, split, self.num_attention_heads)
            if request.dropout_p and not self._has_own_generator:
                attend = partial(with_own_generator, q.device, (split.rank,), attend)
        if cache is not None:
            result = attend_with_cache(request, cache, self.layer_number, self._scopes)
        # A selective checkpoint's policy would not see this recompute, which would then differ.
        elif (
            checkpoint_core_attention
            and torch.is_grad_enabled()
            and not is_selectively_checkpointed()
        ):
            result = _checkpointed(attend, request, self._scopes)
        else:
            result = attend(request)

        out = result[0] if self.return_max_logit else result
        out = (out.transpose(1, 2) if qkv_format == "bhsd" else out).flatten(-2)
        return (out, result[1]) if self.return_max_logit else out

    def _check_heads(self, qkv_format: str, q: Tensor, k: Tensor, v: Tensor) -> None:
        check_choice("qkv_format", qkv_format, FORMATS)
        ranks, axes, at = self.split.size, len(qkv_format), qkv_format.index("h")
        groups = self.num_gqa_groups // ranks
        for name, tensor, heads, dim in (
            ("query_layer", q, self.num_attention_heads // ranks, self.head_dim_qk),
            ("key_layer", k, groups, self.head_dim_qk),
            ("value_layer", v, groups, self.head_dim_v),
        ):
            check_tensor(name, tensor)
            shape = tensor.shape
            if len(shape) != axes or shape[at] != heads or shape[-1] != dim:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; "
                    f"expected format {qkv_format} with h={heads} and d={dim}"
                )

    def _biases(
        self, bias_type: str, bias: Tensor | None, slopes: Tensor | None, q: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        if bias is None and slopes is None and bias_type == "no_bias":
            return None, None
        check_choice("core_attention_bias_type", bias_type, BIAS_TYPES)
        if (bias is not None) != bias_type.endswith("scale_bias"):
            raise ValueError(
                f"core_attention_bias is {'missing' if bias is None else 'given'} with "
                f"core_attention_bias_type={bias_type!r}; "
                "expected one exactly for 'post_scale_bias' and 'pre_scale_bias'"
            )
        if slopes is not None and bias_type != "alibi":
            raise ValueError(
                f"alibi_slopes is given with core_attention_bias_type={bias_type!r}; "
                "expected 'alibi'"
            )
        if bias_type == "alibi" and slopes is None:
            dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
            slopes = constant(default_alibi_slopes, self.num_attention_heads, dtype, q.device)
        if bias is not None and bias_type == "pre_scale_bias":
            check_tensor("core_attention_bias", bias)
            scale = self.head_dim_qk**-0.5 if self.softmax_scale is None else self.softmax_scale
            # A bias that is not floating-point is left for attention() to refuse.
            bias = bias * scale if bias.is_floating_point() else bias
        return bias, slopes

    def extra_repr(self) -> str:
        names = "num_attention_heads", "num_gqa_groups", "qkv_format", "attn_mask_type", "backend"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _checkpointed(attend: Callable[[Request], Any], request: Request, caller: ScopeMemory) -> Any:
    """Run `attend` under activation checkpointing.

    q, k and v are passed separately, so that they can be offloaded and their device's RNG is saved.
    """
    rest = request[3:]

    def run(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return attend(Request(q, k, v, *rest))

    if is_traced():
        return checkpoint(run, *request[:3], use_reentrant=False)
    with caller.recall():
        return checkpoint(run, *request[:3], use_reentrant=False, context_fn=checkpoint_context_fn)


def _pad_queries_too(mask: Any, attn_mask_type: str) -> Any:
    """Apply a single padding mask to the queries too, as self-attention needs."""
    lone = isinstance(mask, Tensor) and is_padding_mask(mask, attn_mask_type)
    return (mask, mask) if lone else mask


def _zeros(num_heads: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(num_heads, dtype=dtype, device=device)


def default_alibi_slopes(num_heads: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return 2^(-8k/n) for the first n heads (a power of two), then odd powers of 2^(-4/n)."""
    n = 1 << (num_heads.bit_length() - 1)
    heads = torch.arange(num_heads, dtype=dtype, device=device)
    return torch.exp2(torch.where(heads < n, 2 * heads + 2, 2 * (heads - n) + 1) * (-4 / n))
