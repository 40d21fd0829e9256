"""Cases generated from a backend's entry in the matrix, and running one against the oracle."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import Any

import torch

from attn_dispatch.core.params import AttentionParams
from attn_dispatch.functional import attention
from attn_dispatch.selection import matrix
from attn_dispatch.selection.decision import Reason
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.traits import CHOICES, FEATURES, facts_of, traits_of
from attn_dispatch.testing.accuracy import Deviation, Reference, evaluate
from attn_dispatch.testing.cases import STORAGES, Case, Inputs, make_inputs

_AXES: dict[str, tuple[Any, ...]] = {
    **{field: CHOICES[field] for field in Case._fields[:7]},
    "head_dims": (
        *((dim, dim) for dim in (20, 63, 64, 80, 96, 128, 160, 256, 512)),
        (192, 128),
        (32, 48),
    ),
    "feature": ("inference", *FEATURES),
    "storage": STORAGES,
}
_CANDIDATES = 3000
_LARGE_FINITE = 3e4


def claimed_cases(backend: str, platform: Platform, seed: int = 0) -> list[Case]:
    """Cases that the matrix accepts, such that any two values that can meet do meet in one."""
    support = matrix.capabilities(backend).on(platform)
    if support is None:
        return []
    axes = {
        field: tuple(value for value in values if value in support.supports.get(field, values))
        for field, values in _AXES.items()
    }
    # Dropout has no oracle: it is tested through its own properties.
    axes["feature"] = ("inference", *(name for name in support.features if name != "dropout"))
    pairs = {
        case: set(combinations(enumerate(case[:-1]), 2))
        for case in _candidates(axes, seed)
        if not objections(backend, case, platform)
    }
    chosen = []
    while pairs:
        chosen.append(max(pairs, key=lambda case: len(pairs[case])))
        covered = pairs[chosen[-1]]
        pairs = {case: rest for case, own in pairs.items() if (rest := own - covered)}
    return chosen


def refused_cases(backend: str, platform: Platform, seed: int = 0) -> list[Case]:
    """One case for each ground on which the matrix turns this backend down."""
    by_ground: dict[tuple[str, str], Case] = {}
    for case in _candidates(_AXES, seed):
        for reason in objections(backend, case, platform):
            by_ground.setdefault((reason.field, reason.note or str(reason.asked)), case)
    return list(dict.fromkeys(by_ground.values()))


def objections(backend: str, case: Case, platform: Platform) -> list[Reason]:
    facts = facts_of(traits_of(_outline(case)), platform)
    return list(matrix.call_objections(backend, facts, platform))


def inputs_for(backend: str, case: Case, device: torch.device) -> Inputs:
    """Long enough for several tiles, with the worst filler that the backend claims to ignore."""
    filler = torch.nan if matrix.capabilities(backend).nan_safe_padding else _LARGE_FINITE
    return make_inputs(case, device, longest=640 if device.type == "cuda" else 96, filler=filler)


def deviations(backend: str | None, inputs: Inputs) -> list[Deviation]:
    """Run a call on one backend, or as routed, and measure each of its results."""
    reference = Reference(*inputs)
    poison_free_memory(list(reference.exact.values()), inputs.arguments["q"].dtype)
    return reference.compare(evaluate(partial(attention, backend=backend), *inputs))


def poison_free_memory(like: list[torch.Tensor], dtype: torch.dtype) -> None:
    """Leave NaN where the allocator will put the next tensors, so that unwritten rows show."""
    dtypes = (dtype, torch.float32) * 2
    _ = [torch.full_like(tensor, torch.nan, dtype=each) for each in dtypes for tensor in like]


def _candidates(axes: dict[str, tuple[Any, ...]], seed: int) -> Iterator[Case]:
    rng, count = random.Random(seed), 0
    while count < _CANDIDATES:
        values = {field: rng.choice(choices) for field, choices in axes.items()}
        case = Case(**values, seed=seed * _CANDIDATES + count)
        if case.is_valid:
            count += 1
            yield case


def _outline(case: Case) -> AttentionParams:
    """Parameters with the traits that the case's call will have, made without its tensors."""
    feature, bottom_right = case.feature, case.diagonal == "bottom_right"
    windows = {"none": None, "causal": (-1, 0), "causal_window": (4, 0), "window": (4, 4)}
    shares_lengths = case.diagonal == "either" or case.sequences == "dense"
    return AttentionParams(
        qkv_dtype=getattr(torch, case.qkv_dtype),
        qkv_format=case.qkv_format,
        num_heads=4,
        num_gqa_groups={"mha": 4, "gqa": 2, "mqa": 1}[case.heads],
        max_seqlen_q=50 if case.lengths == "more_keys" else 100,
        max_seqlen_kv=50 if case.lengths == "more_queries" else 100,
        head_dim_qk=case.head_dims[0],
        head_dim_v=case.head_dims[1],
        window_size=windows[case.mask],
        bottom_right_diagonal=bottom_right,
        mask_tensor=feature.removesuffix("_mask") if feature.endswith("_mask") else None,
        has_seqlens=case.sequences != "dense",
        same_seqlens=case.lengths == "equal" and shares_lengths,
        pad_between_seqs=case.sequences == "packed_with_gaps",
        is_paged=feature == "paged",
        core_attention_bias_type="post_scale_bias" if feature.startswith("bias") else "no_bias",
        core_attention_bias_requires_grad=feature == "bias_grad",
        alibi_slopes_shape=(4,) if feature == "alibi" else None,
        softcap=2.0 if feature == "softcap" else None,
        softmax_type="learnable" if feature.startswith("sinks") else "vanilla",
        sinks_require_grad=feature == "sinks_grad",
        attention_dropout=0.25 if feature == "dropout" else 0.0,
        is_training=feature != "inference",
        deterministic=feature == "deterministic",
        return_lse=feature in ("lse_grad", "inference"),
        return_max_logit=feature == "max_logit",
    )
