"""`Traits`: the properties of a call that the matrix and routing see, and the decision key."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from attn_dispatch.core.layout import FORMATS
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.params import CP_COMM_TYPES, DTYPES, AttentionParams, dtype_name
from attn_dispatch.selection.platform import Platform

Facts = Mapping[str, Any]
"""What a condition can test: a call's traits, and the platform's `device` and `sm`."""


class Traits(NamedTuple):
    qkv_dtype: str
    kv_dtype: str
    qkv_format: str
    sequences: str
    mask: str
    diagonal: str
    heads: str
    lengths: str
    bias_shape: str
    cp_comm_type: str

    batch_size: int
    num_heads: int
    head_dim_qk: int
    head_dim_v: int
    head_dim: int
    """The larger of `head_dim_qk` and `head_dim_v`."""
    # These three are rounded down to a power of two, which keeps exact lengths out of the key.
    seqlen_q: int
    keys_per_query: int
    flops: int

    odd_head_dims: bool
    """Whether the head sizes differ or are no multiple of 16. The pair 192/128 is not odd."""
    half_key_tile: bool
    """Whether the key length is 64 more than a multiple of 128."""
    odd_dropout_rate: bool
    """Whether the dropout rate is not a multiple of 1/16."""
    varying_seqlens: bool
    descale_per_head: bool
    shared_prefix: bool
    """Whether `seqlens_prefix` is passed. It is only a hint, so any backend may ignore it."""
    mixed_step: bool
    """Whether the keys are paged, and each sequence has its own number of queries."""

    is_training: bool
    deterministic: bool
    lse_grad: bool
    sinks: bool
    sinks_grad: bool
    padding_mask: bool
    arbitrary_mask: bool
    bias: bool
    bias_grad: bool
    bias_dtype_differs: bool
    alibi: bool
    alibi_per_sequence: bool
    softcap: bool
    dropout: bool
    max_logit: bool
    paged: bool
    score_mod: bool
    score_mod_grad: bool
    mask_mod: bool
    batch_invariant: bool


CHOICES = {
    "qkv_dtype": tuple(map(dtype_name, DTYPES)),
    "kv_dtype": tuple(map(dtype_name, DTYPES)),
    "qkv_format": FORMATS,
    "sequences": ("dense", "padded", "packed", "packed_with_gaps"),
    "mask": ("none", "causal", "causal_window", "window"),
    "diagonal": ("either", "top_left", "bottom_right"),
    "heads": ("mha", "gqa", "mqa"),
    "lengths": ("equal", "more_keys", "more_queries"),
    "bias_shape": ("none", *map("".join, product("1b", "1h", "1s", "1s"))),
    "cp_comm_type": ("none", *CP_COMM_TYPES),
}
ROUNDED = ("seqlen_q", "keys_per_query", "flops")
FEATURES = Traits._fields[Traits._fields.index("is_training") :]
"""The traits that a backend must declare as features to get calls that have them."""
OF_THE_LAYER = frozenset(
    {"device", "sm", "qkv_dtype", "kv_dtype", "heads", "num_heads", "head_dim_qk", "head_dim_v"}
    | {"head_dim", "odd_head_dims", "softcap", "alibi", "sinks", "score_mod", "batch_invariant"}
)
"""The facts that are the same in all of a layer's calls, in training, prefill and decoding."""
_WIDEST_TRAINED_HEAD = 512
"""Wider heads are those of latent attention, which the fused kernels serve only in inference."""


@lru_cache(maxsize=1024)
def traits_of(params: AttentionParams) -> Traits:
    dropout, deterministic = params.attention_dropout > 0, bool(params.deterministic)
    # A checkpointed forward pass runs twice, once perhaps without gradients. Where both runs must
    # agree bit for bit, neither the grad mode nor earlier calls may sway the choice.
    repeatable = dropout or deterministic
    is_training = params.is_training or (repeatable and _may_be_trained(params))
    has_learnable_sinks = params.softmax_type == "learnable"
    slopes_shape = params.alibi_slopes_shape or ()
    pairs = params.batch_size * params.num_heads * params.max_seqlen_q * params.keys_per_query
    return Traits(
        qkv_dtype=dtype_name(params.qkv_dtype),
        kv_dtype=dtype_name(params.kv_dtype),
        qkv_format=params.qkv_format,
        sequences=_sequences(params),
        mask=_mask(params),
        diagonal=_diagonal(params),
        heads=_heads(params),
        lengths=_lengths(params),
        bias_shape=(params.core_attention_bias_shape or "1hss") if params.has_bias else "none",
        cp_comm_type=params.cp_comm_type if params.context_parallel else "none",
        batch_size=params.batch_size,
        num_heads=params.num_heads,
        head_dim_qk=params.head_dim_qk,
        head_dim_v=params.head_dim_v,
        head_dim=max(params.head_dim_qk, params.head_dim_v),
        seqlen_q=round_down(params.max_seqlen_q),
        keys_per_query=round_down(params.keys_per_query),
        flops=round_down(2 * pairs * (params.head_dim_qk + params.head_dim_v)),
        odd_head_dims=_has_odd_head_dims(params),
        half_key_tile=params.max_seqlen_kv % 128 == 64,
        odd_dropout_rate=params.attention_dropout * 16 % 1 != 0,
        varying_seqlens=params.varying_seqlens and not repeatable,
        descale_per_head=params.descale_per_head,
        shared_prefix=params.has_shared_prefix,
        mixed_step=params.is_paged and (params.is_packed or params.has_seqlens_q),
        is_training=is_training,
        deterministic=deterministic,
        lse_grad=params.return_lse and is_training,
        sinks=params.softmax_type != "vanilla",
        sinks_grad=is_training and (params.trains_sinks or (repeatable and has_learnable_sinks)),
        padding_mask=params.mask_tensor == "padding",
        arbitrary_mask="arbitrary" in (params.mask_tensor, params.attn_mask_type),
        bias=params.has_bias,
        bias_grad=is_training
        and params.has_bias
        and (params.core_attention_bias_requires_grad or repeatable),
        bias_dtype_differs=params.has_bias and params.bias_dtype not in (None, params.qkv_dtype),
        alibi=params.has_alibi,
        alibi_per_sequence=len(slopes_shape) == 2 and slopes_shape[0] > 1,
        softcap=params.softcap is not None,
        dropout=dropout,
        max_logit=params.return_max_logit,
        paged=params.is_paged,
        score_mod=params.has_score_mod,
        score_mod_grad=is_training
        and params.has_score_mod
        and (params.score_mod_requires_grad or dropout),
        mask_mod=params.has_mask_mod,
        batch_invariant=bool(params.batch_invariant),
    )


def facts_of(traits: Traits, platform: Platform) -> Facts:
    return {**traits._asdict(), "device": platform.device, "sm": platform.sm}


def round_down(size: int) -> int:
    return 1 << size.bit_length() >> 1


def _may_be_trained(params: AttentionParams) -> bool:
    """Tell a call that might be repeated with gradients from FP8 and from a latent decode step."""
    is_step = params.is_paged or params.max_seqlen_q < params.max_seqlen_kv
    is_step |= bool(params.batch_invariant)  # Its prefill can have no other kernel than its steps.
    is_latent_step = is_step and params.head_dim_qk > _WIDEST_TRAINED_HEAD
    return params.kv_dtype.itemsize > 1 and (params.attention_dropout > 0 or not is_latent_step)


def _has_odd_head_dims(params: AttentionParams) -> bool:
    dim_qk, dim_v = params.head_dim_qk, params.head_dim_v
    return (dim_qk != dim_v or dim_qk % 16 != 0) and (dim_qk, dim_v) != (192, 128)


def _sequences(params: AttentionParams) -> str:
    if params.is_packed:
        return "packed_with_gaps" if params.pad_between_seqs else "packed"
    return "padded" if params.is_ragged else "dense"


def _mask(params: AttentionParams) -> str:
    left, right, _ = params.band
    if right == 0:
        return "causal" if left == OPEN else "causal_window"
    return "window" if params.band.is_bounded else "none"


def _diagonal(params: AttentionParams) -> str:
    if params.is_square or not (params.band.is_bounded or params.has_alibi):
        return "either"
    return "bottom_right" if params.band.bottom_right else "top_left"


def _heads(params: AttentionParams) -> str:
    if params.num_gqa_groups == params.num_heads:
        return "mha"
    return "mqa" if params.num_gqa_groups == 1 else "gqa"


def _lengths(params: AttentionParams) -> str:
    if params.max_seqlen_q == params.max_seqlen_kv:
        return "equal"
    return "more_keys" if params.max_seqlen_kv > params.max_seqlen_q else "more_queries"
