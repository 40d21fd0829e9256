"""A module's mods, whose indices must not depend on which heads and tokens one call holds."""

import inspect
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.block_mask import BlockMask, mods_of
from attn_dispatch.core.mods.recorded import MaskMod, Recorded, ScoreMod, varies_with
from attn_dispatch.nn.kv_cache import KVCache
from attn_dispatch.parallel.split import Split


def as_keywords(score_mod: Any, mask_mod: Any, block_mask: Any) -> dict[str, Any]:
    """Name only those that are given, as a user's replacement for a child may know none of them."""
    given = {"score_mod": score_mod, "mask_mod": mask_mod, "block_mask": block_mask}
    return {name: value for name, value in given.items() if value is not None}


def record_mods(
    q: Tensor,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    block_mask: BlockMask | None,
    cache: KVCache | None,
    split: Split,
    heads: int,
) -> Recorded | None:
    """Return `Request.mods` for a module with this many heads on all ranks together."""
    given = score_mod
    if cache is not None:
        score_mod, mask_mod = at_step(cache, q.device, score_mod, mask_mod, block_mask)
    if split.size > 1:
        _refuse_mask_per_head(block_mask)
        first = split.rank * heads // split.size
        score_mod, mask_mod = _from_head(first, score_mod), _from_head(first, mask_mod)
    try:
        return mods_of(q, score_mod, mask_mod, block_mask)
    except TypeError:
        _refuse_other_signature(given)  # Reading a signature is too slow to do on every call.
        raise


def at_step(
    cache: KVCache, device: torch.device, score_mod: Any, mask_mod: Any, block_mask: Any
) -> tuple[Any, Any]:
    """Return the two functions for a step's queries, which follow their sequences' earlier tokens.

    The offsets are read from the step's buffer, so that one plan or graph serves every step.
    """
    if block_mask is not None:
        raise ValueError(
            "block_mask is given with inference_params, but its blocks stand for fixed queries and "
            "keys; pass the function as mask_mod, which then sees each token's position"
        )
    offsets = cache.buffers_on(device).first_positions()
    return _from_position(offsets, score_mod), _from_position(offsets, mask_mod)


def _from_position(offsets: Tensor, function: Any) -> Any:
    def shifted(*arguments: Tensor) -> Tensor:
        *score, b, h, q_idx, kv_idx = arguments
        return function(*score, b, h, q_idx + offsets[b], kv_idx)

    return shifted if callable(function) else function


def _from_head(first: int, function: Any) -> Any:
    def shifted(*arguments: Tensor) -> Tensor:
        *score, b, h, q_idx, kv_idx = arguments
        return function(*score, b, h + first, q_idx, kv_idx)

    return shifted if callable(function) else function


def _refuse_other_signature(score_mod: Any) -> None:
    try:
        signature = inspect.signature(score_mod)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*range(5))
    except TypeError:
        raise TypeError(
            f"score_mod takes {signature}; expected (score, b, h, q_idx, kv_idx), as in "
            "FlexAttention. TransformerEngine's score_mod, which adds to a cuDNN graph, is not "
            "supported: compute the new score with PyTorch's operations"
        ) from None


def _refuse_mask_per_head(block_mask: Any) -> None:
    """A block mask's function was recorded when it was built, so its `h` can no longer be moved."""
    if not isinstance(block_mask, BlockMask):
        return
    if block_mask.shape[1] != 1 or varies_with("h", block_mask.transcript, block_mask.captured):
        raise ValueError(
            "block_mask differs between heads; under tensor parallelism expected one that all "
            "heads share, with any rule for single heads as mask_mod"
        )
