"""`get_attention_backend`, with TransformerEngine's fields and its tuple of results."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from attn_dispatch.backends.registry import FAMILIES
from attn_dispatch.core import params as ours
from attn_dispatch.core.errors import check_choice
from attn_dispatch.core.mask import check_set_window_size
from attn_dispatch.integrations.transformer_engine.conventions import diagonal_of
from attn_dispatch.integrations.transformer_engine.variables import warn_of_variables
from attn_dispatch.nn import InferenceParams
from attn_dispatch.nn.te_arguments import te_mask_type, te_softcap
from attn_dispatch.selection import selector
from attn_dispatch.selection.decision import Decision, NoBackendError
from attn_dispatch.selection.platform import Platform

__all__ = ["AttentionBackend", "AttentionParams", "check_set_window_size", "get_attention_backend"]

_F16_ARBITRARY_SEQLEN = 1
"""TransformerEngine's number for its fused backend in 16 bits."""
_FORMATS = {"sb": "sbhd", "bs": "bshd", "t": "thd"}
_QUERY_FORMATS = {
    layout: qkv_format
    for x, qkv_format in _FORMATS.items()
    for layout in (
        *(f"{x}3hd", f"{x}h3d", f"{x}hd_{x}2hd", f"{x}hd_{x}h2d", f"{x}hd_{x}hd_{x}hd"),
        *(f"{paged}{x}hd_{kv}_{kv}" for paged in ("", "paged_kv_") for kv in ("bshd", "sbhd")),
    )
}
"""The format of the queries in each `qkv_layout`."""


@dataclass
class AttentionParams:
    """A description of a call, with TransformerEngine's fields, order and defaults."""

    qkv_type: type = torch.Tensor
    qkv_dtype: torch.dtype = torch.bfloat16
    nominal_dtype: torch.dtype | None = None
    qkv_layout: str = "sbh3d"
    batch_size: int = 1
    num_heads: int = 16
    num_gqa_groups: int = 16
    max_seqlen_q: int = 128
    max_seqlen_kv: int = 128
    num_tokens_q: int = 0
    num_tokens_kv: int = 0
    head_dim_qk: int = 64
    head_dim_v: int = 64
    attn_mask_type: str = "no_mask"
    window_size: tuple[int, int] | None = None
    bottom_right_diagonal: bool = True
    softcap: float = 0.0
    alibi_slopes_shape: tuple[int, ...] | None = None
    core_attention_bias_type: str = "no_bias"
    core_attention_bias_shape: tuple[int, int, int, int] | str | None = None
    """The bias's sizes, or as in older versions a name such as "1hss"."""
    core_attention_bias_requires_grad: bool = True
    pad_between_seqs: bool = False
    attention_dropout: float = 0.0
    context_parallel: bool = False
    cp_comm_type: str = "p2p"
    cp_size: int = 1
    cp_size_a2a: int = 1
    deterministic: bool = False
    is_training: bool = True
    fp8: bool = False
    fp8_meta: dict[str, Any] | None = None
    inference_params: InferenceParams | None = None
    softmax_type: str = "vanilla"
    return_max_logit: bool = False
    cuda_graph: bool = False
    num_splits: int = 1
    softmax_scale: float = 1.0
    fp8_output: bool = False
    checkpoint_core_attention: bool = False
    has_score_mod: bool = False
    has_score_mod_bprop: bool = False
    device: torch.device | None = None
    requires_backward: bool = True


class _Results(NamedTuple):
    use_flash_attention: bool
    flash_attention_backend: Version | None
    use_fused_attention: bool
    fused_attention_backend: int | None
    use_unfused_attention: bool
    available_backends: list[bool]


class AttentionBackend(_Results):
    """TransformerEngine's six results. `decision` names the backend, and has the reasons.

    Every backend that is neither of the flash family nor `unfused` counts as fused.
    """

    decision: Decision


def get_attention_backend(
    attention_params: AttentionParams | None = None, *, platform: Platform | None = None
) -> AttentionBackend:
    """Tell which backend would run the forward pass. If none could, no flag is set."""
    if attention_params is None:
        attention_params = AttentionParams()
    if not isinstance(attention_params, AttentionParams):
        raise TypeError(
            f"attention_params is a {type(attention_params).__name__}; expected the "
            "AttentionParams of attn_dispatch.integrations.transformer_engine"
        )
    warn_of_variables()
    params = _translated(attention_params)
    try:
        where = platform or Platform.current(attention_params.device)
        decision = selector.get_attention_backend(params, where)
    except NoBackendError as error:
        decision = error.decision
    chosen = decision.backend and _kind(decision.backend)
    available = {_kind(name) for name in decision.available}
    flash = next((name for name in decision.available if _kind(name) == "flash"), None)
    result = AttentionBackend(
        chosen == "flash",
        _flash_version(flash, decision.platform) if flash else None,
        chosen == "fused",
        _F16_ARBITRARY_SEQLEN if "fused" in available else None,
        chosen == "unfused",
        [kind in available for kind in ("flash", "fused", "unfused")],
    )
    result.decision = decision
    return result


def _translated(given: AttentionParams) -> ours.AttentionParams:
    if given.fp8:
        raise ValueError("fp8 is True; attn_dispatch has no FP8 training, so ask about bf16")
    if given.has_score_mod_bprop:
        raise ValueError("has_score_mod_bprop is True; a score_mod here is differentiated for you")
    check_choice("qkv_layout", given.qkv_layout, _QUERY_FORMATS)
    shared = {field.name for field in fields(given)} & {
        x.name for x in fields(ours.AttentionParams)
    }
    mask_type, cache = te_mask_type(given.attn_mask_type), given.inference_params
    # Our contiguous cache is read as pages too.
    is_paged = cache is not None or given.qkv_layout.startswith("paged_kv")
    if is_paged and "causal" in mask_type:
        mask_type = "padding_causal_bottom_right"
    qkv_format, has_bias = (
        _QUERY_FORMATS[given.qkv_layout],
        "scale" in given.core_attention_bias_type,
    )
    is_training = given.is_training and given.requires_backward and not is_paged
    changed: dict[str, Any] = {
        "qkv_format": qkv_format,
        "kv_dtype": None if cache is None else cache.dtype,
        "is_paged": is_paged,
        "attn_mask_type": mask_type,
        "mask_tensor": "arbitrary" if mask_type == "arbitrary" else None,
        "window_size": check_set_window_size(mask_type, given.window_size),
        "bottom_right_diagonal": diagonal_of(mask_type, given.bottom_right_diagonal),
        "softcap": te_softcap(given.softcap),
        "core_attention_bias_shape": _bias_shape(given) if has_bias else None,
        "core_attention_bias_requires_grad": (
            has_bias and is_training and given.core_attention_bias_requires_grad
        ),
        "pad_between_seqs": given.pad_between_seqs and qkv_format == "thd",
        "attention_dropout": given.attention_dropout if given.is_training else 0.0,
        "is_training": is_training,
        "deterministic": given.deterministic or None,  # The variables may still ask for it.
    }
    return ours.AttentionParams(**{name: getattr(given, name) for name in shared} | changed)


def _bias_shape(given: AttentionParams) -> str | None:
    shape = given.core_attention_bias_shape
    if shape is None or isinstance(shape, str):
        return shape
    if len(shape) != 4:
        raise ValueError(f"core_attention_bias_shape is {shape}; expected (b, h, sq, skv)")
    return "".join("1" if size == 1 else axis for size, axis in zip(shape, "bhss", strict=True))


def _kind(backend: str) -> str:
    return "flash" if backend in FAMILIES["flash"] else backend if backend == "unfused" else "fused"


def _flash_version(backend: str, platform: Platform) -> Version:
    package = {"flash4": "flash-attn-4", "flash2": "flash-attn"}.get(backend)
    # PyTorch's own kernel is a FlashAttention-2 with no version of its own.
    return Version((package and platform.version(package)) or "2")
