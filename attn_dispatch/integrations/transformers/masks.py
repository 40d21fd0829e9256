"""The mask function: from transformers' rule for a mask to its `Structure`, once per forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attn_dispatch.core.errors import warn
from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.mask import OPEN
from attn_dispatch.integrations.transformers.documents import split_at
from attn_dispatch.integrations.transformers.structure import NO_WEIGHTS, Keys, Structure

Rule = Callable[..., Any]

_AND_MASKS = masking_utils.and_masks().__code__


def mask_structure(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Rule = masking_utils.causal_mask_function,
    attention_mask: Tensor | Structure | None = None,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Structure:
    """Queries and keys count from their offsets, and so does `attention_mask`: True is a token."""
    if isinstance(attention_mask, Structure):
        return attention_mask  # `generate` made it ahead, for a static cache
    if getattr(hints.get("config"), "output_attentions", False):
        warn(NO_WEIGHTS, 3)  # the layers hear of it only as an argument
    if isinstance(q_offset, Tensor) and q_length > 1 and not is_tracing(q_offset):
        q_offset = int(q_offset)
    window = _window(mask_function, hints)
    used: Any = q_offset - kv_offset + q_length
    is_square = not isinstance(used, Tensor) and bool(used == q_length > 1)
    if window is None or not _fits(window, used, kv_length):
        hints |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        visible: Any = masking_utils.sdpa_mask(
            *sizes, mask_function, attention_mask, device=device, **hints
        )
        may_pack = is_square and kv_length == q_length
        return Structure({"attention_mask": ~unexpanded(visible)}, may_pack=may_pack)

    arguments, stored = _band(window, is_square), kv_length
    is_causal, is_free = window[1] == 0, window == (OPEN, OPEN)
    is_plain = hints.get("allow_is_causal_skip", True)
    # A static cache's step gets compiled, so it must look the same at every length.
    if is_causal and (isinstance(used, Tensor) or (q_length == 1 and not is_plain)):
        arguments["seqlens_kv"] = torch.zeros(batch_size, dtype=torch.int32, device=device) + used
    elif is_causal:
        kv_length = used
    if attention_mask is not None:
        tokens: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if tokens.size(1) != kv_length:
            tokens = tokens[:, kv_offset : kv_offset + kv_length]
        may_wait = "seqlens_kv" not in arguments and not is_tracing(tokens)
        arguments |= _padding(tokens.bool(), may_wait, takes_lengths=is_square or is_free)
    keys = None if is_free else Keys(stored, kv_length)
    structure = Structure(arguments, keys, may_pack=is_square and kv_length == q_length)

    has_documents = is_causal and mask_function.__code__ is _AND_MASKS and not is_plain
    if has_documents and structure.may_pack and attention_mask is None:
        return split_at(structure, _document_starts(mask_function, batch_size, q_length, device))
    return structure


def _band(window: tuple[int, int], is_square: bool) -> dict[str, Any]:
    """A square's is aligned top left, where the keys' lengths do not move it."""
    arguments: dict[str, Any] = {"bottom_right_diagonal": not is_square}
    if window[0] != OPEN:
        arguments["window_size"] = window
    if window[1] == 0:
        arguments["attn_mask_type"] = "causal" if is_square else "causal_bottom_right"
    return arguments


def _window(rule: Rule, hints: dict[str, Any]) -> tuple[int, int] | None:
    """The band of a rule that is a band, perhaps within documents. None for any other rule.

    Dynamo cannot look into a closure, so a rule's parts are told from the hints that come with it.
    """
    if rule is masking_utils.causal_mask_function:
        return OPEN, 0
    if rule is masking_utils.bidirectional_mask_function:
        return OPEN, OPEN
    has_custom_rule = hints.get("use_vmap", True)
    if has_custom_rule or getattr(rule, "__code__", None) is not _AND_MASKS:
        return None
    size = hints.get("local_size")
    if size is None:
        return None if "allow_is_bidirectional_skip" in hints else (OPEN, 0)
    if size < 1 or size == getattr(hints.get("config"), "attention_chunk_size", None):
        return None
    return (size, size) if "allow_is_bidirectional_skip" in hints else (size - 1, 0)


def _fits(window: tuple[int, int], used: int | Tensor, keys: int) -> bool:
    """Whether the last query lies on the last key that counts. It lies on key `used` - 1."""
    if window[1] == 0:
        return isinstance(used, Tensor) or 0 < used <= keys
    return window[1] == OPEN or (not isinstance(used, Tensor) and used == keys)


def _padding(tokens: Tensor, may_wait: bool, takes_lengths: bool) -> dict[str, Tensor]:
    """It is worth waiting for the device: the vendors' kernels take lengths, but no mask.

    Only keys are hidden, so padded queries get the answer that eager attention gives them.
    """
    if may_wait and tokens.all():
        return {}
    if may_wait and takes_lengths and not (tokens[:, 1:] > tokens[:, :-1]).any():
        return {"seqlens_kv": tokens.sum(1, dtype=torch.int32)}
    return {"attention_mask": ~tokens}


def _document_starts(rule: Rule, batch_size: int, length: int, device: Any) -> Tensor:
    """A token that may not see the one before it starts a document."""
    rows, tokens = torch.arange(batch_size, device=device), torch.arange(length, device=device)
    before = (tokens - 1).clamp(min=0)
    return (~rule(rows[:, None], rows[:1], tokens, before) | (tokens == 0)).expand(batch_size, -1)
