"""`Case`: the description of one conformance test call."""

from typing import NamedTuple

import torch

from attn_dispatch.core.fp8 import E4M3
from attn_dispatch.core.params import AttentionParams

STORAGES = ("contiguous", "sliced", "heads_outermost", "columns_outermost", "unaligned")
REALISTIC = ("offset", "outliers", "dominant_key")
"""Ways in which real activations differ from unit normal ones, which hide errors that pile up."""
BATCH_SIZE = 4
HEADS = {"mha": (2, 2), "gqa": (6, 2), "mqa": (3, 1)}
"""The numbers of query heads and of KV heads, for each value of the `heads` trait."""
FORMS = ("few_queries", "fp8_cache", "descale_per_head", "block_mask")
"""Variants of a call that a case may have, though no backend declares them as features."""
RARE_FORMS = ("latent", "shared_prefix", "tangents")
"""Variants that are never drawn: v is a view of k, sequences share pages, or a JVP is taken."""


class Case(NamedTuple):
    """A conformance test call. Fields that are named after traits take those traits' values."""

    qkv_dtype: str
    qkv_format: str
    sequences: str
    mask: str
    diagonal: str
    heads: str
    lengths: str
    head_dims: tuple[int, int]
    storage: str
    features: tuple[str, ...] = ("is_training",)
    """The case's features: those of the matrix, and any of `FORMS` and `RARE_FORMS`."""
    bias_shape: str = "none"
    seed: int = 0
    values: str = "normal"
    """The distribution of the values: "normal", or one of `REALISTIC`."""

    @property
    def is_valid(self) -> bool:
        features = set(self.features)
        if (self.qkv_format == "thd") != self.sequences.startswith("packed"):
            return False
        if ("bias" in features) == (self.bias_shape == "none"):
            return False
        if "few_queries" in features and self.lengths != "more_keys":
            return False
        if "fp8_cache" in features and self.qkv_dtype.startswith("float8"):
            return False
        has_fp8 = self.kv_dtype.itemsize == 1
        if "descale_per_head" in features and (not has_fp8 or self.heads == "mqa"):
            return False
        if "is_training" in features:
            if has_fp8 or "few_queries" in features:
                return False
        elif features & {"bias_grad", "sinks_grad", "lse_grad", "score_mod_grad"}:
            return False
        if self.mask == "none" and "alibi" not in features:
            return self.diagonal == "either"
        return self.diagonal != "either" or self.shares_lengths

    @property
    def shares_lengths(self) -> bool:
        """Whether queries and keys are the same sequences, as in self-attention."""
        return (
            self.diagonal == "either" and self.lengths == "equal" and "paged" not in self.features
        )

    def outline(self) -> AttentionParams:
        """Return parameters with the traits of the case's call, without making its tensors."""
        has = self.features.__contains__
        windows = {"none": None, "causal": (-1, 0), "causal_window": (4, 0), "window": (4, 4)}
        all_equal = self.lengths == "equal" and self.sequences == "dense" and not has("paged")
        mask_kinds = [kind for kind in ("padding", "arbitrary") if has(f"{kind}_mask")]
        return AttentionParams(
            qkv_dtype=getattr(torch, self.qkv_dtype),
            kv_dtype=self.kv_dtype,
            descale_per_head=has("descale_per_head"),
            qkv_format=self.qkv_format,
            batch_size=BATCH_SIZE,
            num_heads=HEADS[self.heads][0],
            num_gqa_groups=HEADS[self.heads][1],
            max_seqlen_q=50 if self.lengths == "more_keys" else 100,
            max_seqlen_kv=50 if self.lengths == "more_queries" else 100,
            head_dim_qk=self.head_dims[0],
            head_dim_v=self.head_dims[1],
            window_size=windows[self.mask],
            bottom_right_diagonal=self.diagonal == "bottom_right",
            mask_tensor=mask_kinds[0] if mask_kinds else None,
            has_seqlens=self.sequences != "dense",
            same_seqlens=self.shares_lengths or all_equal,
            pad_between_seqs=self.sequences == "packed_with_gaps",
            is_paged=has("paged"),
            core_attention_bias_type="post_scale_bias" if has("bias") else "no_bias",
            core_attention_bias_shape=self.bias_shape if has("bias") else None,
            core_attention_bias_requires_grad=has("bias_grad"),
            bias_dtype=self.bias_dtype,
            alibi_slopes_shape=(4, 4)[not has("alibi_per_sequence") :] if has("alibi") else None,
            softcap=2.0 if has("softcap") else None,
            softmax_type="learnable" if has("sinks") else "vanilla",
            sinks_require_grad=has("sinks_grad"),
            attention_dropout=self.dropout_p,
            is_training=has("is_training"),
            deterministic=has("deterministic"),
            return_lse=has("lse_grad") or self.returns_plain_lse,
            return_max_logit=has("max_logit"),
            has_score_mod=has("score_mod"),
            score_mod_requires_grad=has("score_mod_grad"),
            has_mask_mod=has("mask_mod"),
            batch_invariant=has("batch_invariant"),
            has_shared_prefix=self.claims_a_prefix,
        )

    @property
    def claims_a_prefix(self) -> bool:
        """Whether the call passes `seqlens_prefix`. If it shares no page, that hint is wrong."""
        return "paged" in self.features and (self.seed % 3 == 0 or "shared_prefix" in self.features)

    @property
    def dropout_p(self) -> float:
        return (0.1, 0.5)[self.seed % 2] if "dropout" in self.features else 0.0

    @property
    def kv_dtype(self) -> torch.dtype:
        return E4M3 if "fp8_cache" in self.features else getattr(torch, self.qkv_dtype)

    @property
    def bias_dtype(self) -> torch.dtype:
        if "bias_dtype_differs" not in self.features:
            return getattr(torch, self.qkv_dtype)
        return torch.float16 if self.qkv_dtype == "float32" else torch.float32

    @property
    def returns_plain_lse(self) -> bool:
        """Whether the call returns an LSE that needs no gradient.

        With dropout or determinism, asking for the LSE counts as asking for its gradient.
        """
        return not {"is_training", "dropout", "deterministic"} & set(self.features)

    def __str__(self) -> str:
        features = [f"bias_{self.bias_shape}" if name == "bias" else name for name in self.features]
        dims = "x".join(map(str, self.head_dims))
        words = *self[:7], dims, self.storage, "+".join(features) or "inference", self.seed
        return "-".join(map(str, words)) + ("" if self.values == "normal" else f"-{self.values}")
