"""The features that a call uses, by name, so that a shortcut can list those that it handles.

They are read off the fields of `Call` and `AttentionParams`. A new field is a feature under its own
name, which no shortcut lists, so it turns them all off until someone has looked at each.
"""

from dataclasses import fields
from functools import lru_cache

from attn_dispatch.core.call import Call
from attn_dispatch.core.params import AttentionParams

_NOT_FEATURES = {
    # Every call has sizes, dtypes, a band and a grad mode.
    *("params", "scale", "q", "k", "v", "qkv_dtype", "kv_dtype", "qkv_format", "batch_size"),
    *("num_heads", "num_gqa_groups", "max_seqlen_q", "max_seqlen_kv", "head_dim_qk", "head_dim_v"),
    *("attn_mask_type", "window_size", "bottom_right_diagonal", "same_seqlens", "varying_seqlens"),
    "is_training",
    # These only say more about a feature that another field turns on.
    *("descale_per_head", "mask_tensor", "pad_between_seqs", "is_paged", "alibi_slopes_shape"),
    *("core_attention_bias_type", "core_attention_bias_shape", "core_attention_bias_requires_grad"),
    *("bias_dtype", "softmax_type", "sinks_require_grad", "cp_comm_type", "cp_size", "cp_size_a2a"),
    *("mods", "captured", "score_mod_requires_grad"),
}
_FIELDS_OF = {
    "lengths": ("has_seqlens", "has_seqlens_q", "used_q", "used_kv"),
    "packed": ("starts_q", "starts_kv"),
    "paged": ("page_table",),
    "shared_prefix": ("has_shared_prefix", "prefix_lengths"),
    "padding_mask": ("padding_q", "padding_kv"),
    "arbitrary_mask": ("hidden",),
    "alibi": ("alibi_slopes",),
    "qk_descale": ("q_descale", "k_descale"),
    "dropout": ("attention_dropout", "seed"),
    "score_mod": ("has_score_mod",),
    "mask_mod": ("has_mask_mod",),
    "lse": ("return_lse",),
    "max_logit": ("return_max_logit",),
}
_FEATURE_OF = {field: feature for feature, names in _FIELDS_OF.items() for field in names}


def features_of(call: Call) -> set[str]:
    """Return the names of all that the call uses beyond dense q, k and v under a band."""
    given = {name for name, value in zip(call._fields, call, strict=True) if value is not None}
    used = (given | _changed_fields(call.params)) - _NOT_FEATURES
    return {_FEATURE_OF.get(name, name) for name in used}


@lru_cache(maxsize=64)
def _changed_fields(params: AttentionParams) -> frozenset[str]:
    # These two default to None, which a checked call has resolved to True or False.
    resolved = {"deterministic": False, "batch_invariant": False}
    defaults = {field.name: field.default for field in fields(params)} | resolved
    return frozenset(name for name, value in defaults.items() if getattr(params, name) != value)
