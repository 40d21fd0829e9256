"""PyTorch's `flex_attention` and `create_block_mask`, translated to `attention()`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.errors import as_finite, as_integer
from attn_dispatch.core.mods.recorded import MaskMod, ScoreMod
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.functional import attend, request_of
from attn_dispatch.integrations import SCOPES
from attn_dispatch.integrations.flex_masks import as_flex, converted
from attn_dispatch.ops.block_states import BLOCK_SIZES

__all__ = ["create_block_mask", "flex_attention"]

_PERMISSIONS = ("PRESCALE_QK", "ROWS_GUARANTEED_SAFE", "BLOCKS_ARE_CONTIGUOUS")
"""These kernel options allow a shortcut, so a kernel that takes none obeys them too."""


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: flex.BlockMask | BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: flex.AuxRequest | None = None,
) -> Any:
    """Compute PyTorch's `flex_attention` on the fastest backend, with or without `torch.compile`.

    Args:
        query, key, value: [b, h, sq, d], [b or 1, h_kv, skv, d] and [b or 1, h_kv, skv, d_v].
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns a new score.
        block_mask: PyTorch's `BlockMask`, or an `attn_dispatch.BlockMask`.
        scale: Defaults to 1 / sqrt(d).
        enable_gqa: h_kv need only divide h.
        kernel_options: Those that choose or tune one of PyTorch's kernels are refused.
        return_aux: PyTorch's `AuxRequest`. Its `max_scores` costs a second forward pass.

    Returns:
        The output; or a pair of it and the LSE if `return_lse`, or an `AuxOutput` if `return_aux`.

    Raises:
        ValueError, TypeError: An argument is malformed.
        NotImplementedError: No kernel can take a mod's operation or a kernel option.
        NoBackendError: The call is valid, but no backend that is allowed can serve it.
    """
    _check_tensors(query, key, value, enable_gqa)
    _check_kernel_options(kernel_options)
    wanted = _wanted(return_lse, return_aux)
    batch, heads, queries, _ = query.shape
    if isinstance(block_mask, flex.BlockMask):
        block_mask = converted(block_mask, (batch, heads, queries, key.size(2)))
    key, value = (x if x.size(0) == batch else x.expand(batch, -1, -1, -1) for x in (key, value))
    scale = None if scale is None else as_finite("scale", scale)
    run = partial(_attend, query, key, value, block_mask=block_mask, softmax_scale=scale)
    needs_lse = wanted.lse or wanted.max_scores
    lse: Any
    out, lse = run(score_mod, return_lse=True) if needs_lse else (run(score_mod), None)
    if query.element_size() == 1:  # FP8 queries get a wider output from `attention()`.
        out = out.to(query.dtype)
    if return_aux is None:
        return (out, lse) if return_lse else out
    max_scores = _max_scores(run, score_mod, lse) if wanted.max_scores else None
    return out, flex.AuxOutput(lse if wanted.lse else None, max_scores)


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> flex.BlockMask:
    """Build the `BlockMask` that PyTorch's function would, without storing a value for each pair.

    Args:
        B, H: None means 1, and a mask of 1 sequence or head serves any number.
        device: Defaults to the accelerator, if there is one.
        BLOCK_SIZE: Each side is a multiple of 16.
        _compile: It asks for a fused build, which this always is on a GPU.
        compute_dq_write_order, dq_kv_order: They serve only PyTorch's FLASH back end, so the first
            is refused.
    """
    if compute_dq_write_order:
        raise NotImplementedError(
            "compute_dq_write_order serves only PyTorch's FLASH back end: leave it out, or call "
            "PyTorch's create_block_mask"
        )
    if device is None:
        device = torch.accelerator.current_accelerator() or "cpu"
    batch = 1 if B is None else as_integer("B", B, 1)
    heads = 1 if H is None else as_integer("H", H, 1)
    given = BLOCK_SIZE if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE, BLOCK_SIZE)
    if len(given) != 2:
        raise TypeError(f"BLOCK_SIZE is {BLOCK_SIZE}; expected a number, or (queries, keys)")
    sides = as_integer("BLOCK_SIZE", given[0], 1), as_integer("BLOCK_SIZE", given[1], 1)
    mask = BlockMask.from_mask_mod(
        mask_mod,
        as_integer("Q_LEN", Q_LEN, 1),
        as_integer("KV_LEN", KV_LEN, 1),
        batch_size=batch,
        num_heads=heads,
        block_size=[_largest_block_in(side) for side in sides],
        device=device,
    )
    return as_flex(mask, mask_mod, (batch, heads), sides, separate_full_blocks)


def _largest_block_in(side: int) -> int:
    if side % BLOCK_SIZES[0]:
        raise NotImplementedError(
            f"BLOCK_SIZE has a side of {side}; expected a multiple of {BLOCK_SIZES[0]}. For any "
            "other, pass the mask of PyTorch's create_block_mask"
        )
    return max([size for size in BLOCK_SIZES if side % size == 0])


def _attend(q: Tensor, k: Tensor, v: Tensor, score_mod: ScoreMod | None, **options: Any) -> Any:
    return attend(request_of(q, k, v, score_mod, qkv_format="bhsd", **options), SCOPES)


def _max_scores(run: Callable[..., Any], score_mod: ScoreMod | None, lse: Tensor) -> Tensor:
    """Return each row's largest score, as the LSE of its scores at a temperature near 0.

    That is too high by at most log(keys) / sharpness. Scores are first taken relative to the row's
    LSE, so that the largest stays small enough for a kernel to subtract it accurately.
    """
    sharpness = 2.0**49 if lse.dtype == torch.float64 else 2.0**20
    shifts = lse.detach().nan_to_num(torch.nan, neginf=0.0)

    def sharpened(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        score = score if score_mod is None else score_mod(score, b, h, q_idx, kv_idx)
        return (score - shifts[b, h, q_idx]).clamp(max=0.0) * sharpness

    with torch.no_grad():
        return shifts + run(sharpened, return_lse=True)[1] / sharpness


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    check_tensor("query", query)
    check_tensor("key", key, query.device)
    check_tensor("value", value, query.device)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [b, h, s, d]")
        if tensor.size(0) != query.size(0) and tensor.size(0) != 1:
            raise ValueError(
                f"{name} has a batch of {tensor.size(0)}; expected the query's {query.size(0)} or 1"
            )
    if not enable_gqa and query.size(1) != key.size(1):
        raise ValueError(
            f"key has {key.size(1)} heads; expected the query's {query.size(1)}, or enable_gqa=True"
        )


def _check_kernel_options(options: Mapping[str, Any] | None) -> None:
    if options is None:
        return
    if not isinstance(options, Mapping):
        raise TypeError(f"kernel_options is a {type(options).__name__}; expected a dict")
    for name, value in options.items():
        is_permission = str(name).removeprefix("fwd_").removeprefix("bwd_") in _PERMISSIONS
        if not (is_permission or (name == "BACKEND" and value == "AUTO")):
            raise NotImplementedError(
                f"kernel_options has {name}={value!r}, which is for PyTorch's own kernels: leave "
                "it out. To choose a backend, use attn_dispatch.use_backend()"
            )


def _wanted(return_lse: bool, return_aux: flex.AuxRequest | None) -> flex.AuxRequest:
    if return_aux is None:
        return flex.AuxRequest(lse=return_lse)
    if not isinstance(return_aux, flex.AuxRequest):
        raise TypeError(f"return_aux is a {type(return_aux).__name__}; expected an AuxRequest")
    if return_lse:
        raise ValueError("return_lse does not go with return_aux: ask for AuxRequest(lse=True)")
    return return_aux
