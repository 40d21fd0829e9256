"""`AttentionParams`: everything about a call except its tensors."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm

import torch

from attn_dispatch.core.errors import as_flag, as_integer, as_probability, as_softcap, check_choice
from attn_dispatch.core.layout import FORMATS
from attn_dispatch.core.mask import OPEN, Band, as_window, resolve_band

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, *FP8_DTYPES)
BIAS_TYPES = ("no_bias", "post_scale_bias", "pre_scale_bias", "alibi")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
CP_COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, kw_only=True)
class AttentionParams:
    """A hashable description of a call. Fields shared with TransformerEngine keep its names.

    `num_gqa_groups`, `max_seqlen_kv`, `head_dim_v` and `kv_dtype` default to the query's value.
    """

    qkv_dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = None  # type: ignore[assignment]
    descale_per_head: bool = False
    """Whether q or k is in FP8 with a separate descale for each of several KV heads."""
    qkv_format: str = "bshd"
    batch_size: int = 1
    num_heads: int = 16
    num_gqa_groups: int = None  # type: ignore[assignment]
    max_seqlen_q: int = 128
    max_seqlen_kv: int = None  # type: ignore[assignment]
    head_dim_qk: int = 64
    head_dim_v: int = None  # type: ignore[assignment]

    attn_mask_type: str = "no_mask"
    window_size: tuple[int, int] | None = None
    bottom_right_diagonal: bool | None = None
    mask_tensor: str | None = None
    """The kind of boolean mask passed, if any: "padding" or "arbitrary"."""
    has_seqlens: bool = False
    """Whether sequence lengths are passed. A padding type without a mask tensor implies it."""
    same_seqlens: bool | None = None
    """Whether each sequence has as many keys as queries. None compares the maximum lengths."""
    pad_between_seqs: bool = False
    is_paged: bool = False
    varying_seqlens: bool = False
    """Whether lengths change between calls, so that a cuDNN plan per length would not pay off."""

    core_attention_bias_type: str = "no_bias"
    core_attention_bias_shape: str | None = None
    """The bias's shape, such as "1hss" (the default) or "b11s", with 1 for a broadcast axis."""
    core_attention_bias_requires_grad: bool = False
    bias_dtype: torch.dtype | None = None
    """The bias's dtype, or None if it is the query's."""
    alibi_slopes_shape: tuple[int, ...] | None = None
    softcap: float | None = None
    softmax_type: str = "vanilla"
    """Every softmax type but "vanilla" has attention sinks."""
    sinks_require_grad: bool = True
    """Whether "learnable" sinks are trained, and not frozen."""
    attention_dropout: float = 0.0

    is_training: bool = True
    deterministic: bool | None = None
    """Whether results must repeat bit for bit.

    None follows the environment and `torch.use_deterministic_algorithms`.
    """
    return_lse: bool = False
    return_max_logit: bool = False

    context_parallel: bool = False
    """Whether ranks share the sequences, as `cp_size` > 1 implies. Sizes then cover all ranks."""
    cp_comm_type: str = "p2p"
    cp_size: int = 1
    cp_size_a2a: int = 1
    """The number of ranks that exchange heads with each other under "a2a+p2p"."""

    has_score_mod: bool = False
    score_mod_requires_grad: bool = False
    """Whether the `score_mod` reads a tensor that is trained."""
    has_mask_mod: bool = False
    """Whether a `mask_mod` or a `block_mask` is passed."""

    batch_invariant: bool | None = None
    """Whether a query's output and LSE must have the same bits in every batch and layout.

    None follows the environment.
    """
    has_shared_prefix: bool = False
    """Whether a paged call says how many leading keys its sequences share."""
    has_seqlens_q: bool = False
    """Whether the lengths that are passed include those of the queries."""

    def __post_init__(self) -> None:
        fields = self.__dict__
        for name, source in _QUERY_DEFAULTS.items():
            if fields[name] is None:
                fields[name] = fields[source]
        for name, minimum in _MINIMUMS.items():
            fields[name] = as_integer(name, fields[name], minimum)
        for name, choices in _CHOICES.items():
            check_choice(name, fields[name], choices)
        fields["window_size"] = as_window(self.window_size)
        fields["softcap"] = as_softcap(self.softcap)
        fields["attention_dropout"] = as_probability("attention_dropout", self.attention_dropout)
        fields["deterministic"] = as_flag("deterministic", self.deterministic)
        fields["batch_invariant"] = as_flag("batch_invariant", self.batch_invariant)
        if self.alibi_slopes_shape is not None:
            fields["alibi_slopes_shape"] = tuple(self.alibi_slopes_shape)
        if self.num_heads % self.num_gqa_groups:
            raise ValueError(
                f"num_heads ({self.num_heads} query heads) must be a multiple of "
                f"num_gqa_groups ({self.num_gqa_groups} key/value heads)"
            )
        fields["context_parallel"] = bool(self.context_parallel) or self.cp_size > 1
        if self.cp_size % self.cp_size_a2a:
            raise ValueError(
                f"cp_size_a2a is {self.cp_size_a2a}; expected a divisor of cp_size ({self.cp_size})"
            )
        _ = self.band  # raises for a mask type that is unknown or contradicts the diagonal

    @cached_property
    def band(self) -> Band:
        """The simplest equivalent band. It is aligned top left if alignment has no effect."""
        band = resolve_band(self.attn_mask_type, self.window_size, self.bottom_right_diagonal)
        band = band.trimmed(self.max_seqlen_q, self.max_seqlen_kv)
        if self.is_square or not (band.is_bounded or self.has_alibi):
            return band._replace(bottom_right=False)
        return band

    @property
    def is_square(self) -> bool:
        if self.same_seqlens is None:
            return self.max_seqlen_q == self.max_seqlen_kv
        return self.same_seqlens

    @property
    def is_packed(self) -> bool:
        return self.qkv_format == "thd"

    @cached_property
    def is_ragged(self) -> bool:
        """Whether sequences have lengths of their own, which live on the device."""
        implied = self.attn_mask_type.startswith("padding") and self.mask_tensor is None
        return self.is_packed or self.has_seqlens or self.is_paged or implied

    @property
    def has_alibi(self) -> bool:
        return self.core_attention_bias_type == "alibi" or self.alibi_slopes_shape is not None

    @property
    def has_bias(self) -> bool:
        return self.core_attention_bias_type.endswith("scale_bias")

    @property
    def trains_sinks(self) -> bool:
        return self.softmax_type == "learnable" and self.sinks_require_grad

    @property
    def needs_lse(self) -> bool:
        """Tell whether the LSE is returned, or saved for a backward pass."""
        return self.is_training or self.return_lse

    @property
    def keys_per_query(self) -> int:
        """An upper bound on the keys that one query sees."""
        left, right, _ = self.band
        if OPEN in (left, right):
            return self.max_seqlen_kv
        return min(self.max_seqlen_kv, left + right + 1)

    @property
    def ranks_sharing_heads(self) -> int:
        return {"a2a": self.cp_size, "a2a+p2p": self.cp_size_a2a}.get(self.cp_comm_type, 1)

    def on_one_rank(self) -> "AttentionParams":
        """Return the parameters for one rank's heads, repeating KV heads that do not divide."""
        ranks, slopes = self.ranks_sharing_heads, self.alibi_slopes_shape
        return replace(
            self,
            num_heads=self.num_heads // ranks,
            num_gqa_groups=lcm(self.num_gqa_groups, ranks) // ranks,
            alibi_slopes_shape=slopes and (*slopes[:-1], self.num_heads // ranks),
            context_parallel=False,
            cp_size=1,
            cp_size_a2a=1,
        )


_QUERY_DEFAULTS = {
    "kv_dtype": "qkv_dtype",
    "num_gqa_groups": "num_heads",
    "max_seqlen_kv": "max_seqlen_q",
    "head_dim_v": "head_dim_qk",
}
_MINIMUMS = {
    "batch_size": 0,
    "num_heads": 1,
    "num_gqa_groups": 1,
    "max_seqlen_q": 0,
    "max_seqlen_kv": 0,
    "head_dim_qk": 1,
    "head_dim_v": 1,
    "cp_size": 1,
    "cp_size_a2a": 1,
}
_CHOICES = {
    "qkv_dtype": DTYPES,
    "kv_dtype": DTYPES,
    "qkv_format": FORMATS,
    "mask_tensor": (None, "padding", "arbitrary"),
    "core_attention_bias_type": BIAS_TYPES,
    "softmax_type": SOFTMAX_TYPES,
    "cp_comm_type": CP_COMM_TYPES,
}
