"""The mask function, which turns transformers' mask rule into a `Structure` once per forward."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import import_utils

from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.torch_compat import private
from attn_dispatch.dispatch.describe import can_sync
from attn_dispatch.integrations.invariance import is_batch_invariant, refuse_if_batch_invariant
from attn_dispatch.integrations.transformers.dense import Form
from attn_dispatch.integrations.transformers.documents import split_at
from attn_dispatch.integrations.transformers.functions import as_function, takes_functions
from attn_dispatch.integrations.transformers.inputs import inputs_for, thread
from attn_dispatch.integrations.transformers.packing import read_ahead
from attn_dispatch.integrations.transformers.rules import Band, Rule, read_band
from attn_dispatch.integrations.transformers.structure import (
    Keys,
    Structure,
    reads_positions,
)

_KNOWN_HINTS = (
    "allow_is_bidirectional_skip",
    "allow_is_causal_skip",
    "allow_torch_fix",
    "config",
    "dtype",
    "local_size",
    "use_vmap",
)
"""The hints that do not change which keys are hidden. Any other hint might."""
_DROPPED_KEYS = (
    "this cache has dropped the keys that left the window, which changes the bits. "
    "Pass past_key_values=DynamicCache(), which keeps them if it is given no config"
)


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
    """Describe a mask as a `Structure`. This is the mask function that transformers calls.

    Queries and keys start at their offsets. `attention_mask` is indexed from position 0, and is
    True for a token.
    """
    config, positions = hints.get("config"), thread.positions
    if positions is not None:
        thread.positions = None
    if isinstance(attention_mask, Structure):
        return attention_mask  # `generate` made it ahead, for a static cache
    # In this order, as a graph that looks at the offset is tied to whether it is 0.
    if is_batch_invariant() and kv_offset:
        refuse_if_batch_invariant(_DROPPED_KEYS)
    if isinstance(q_offset, Tensor) and q_length > 1 and not import_utils.is_tracing(q_offset):
        q_offset = int(q_offset)
    shape, dtype = (batch_size, 1, q_length, kv_length), hints.get("dtype", torch.float32)
    form = Form(shape, dtype, device, type(config).__module__)
    used: Any = q_offset - kv_offset + q_length
    is_square = not isinstance(used, Tensor) and bool(used == q_length > 1)
    inputs = inputs_for(config) if is_square else None
    may_pack = is_square and reads_positions(config)
    band = _band_of(mask_function, hints)
    if band is not None and band.documents is not None:
        is_one_row = is_square and kv_length == q_length and not kv_offset
        if not (is_one_row and attention_mask is None and _are_runs(band, batch_size, q_length)):
            band = None
    if band is None or not _fits((band.left, band.right), used, kv_length):
        structure = _without_band(mask_function, form, (q_offset, kv_offset), attention_mask, hints)
        if is_square and kv_length == q_length:
            structure.may_pack = may_pack
            read_ahead(structure, inputs, positions)
        return structure

    window = band.left, band.right
    arguments, stored = _band_arguments(window, is_square), kv_length
    is_causal, is_free = window[1] == 0, window == (OPEN, OPEN)
    is_plain = hints.get("allow_is_causal_skip", True)
    # A static cache's step gets compiled, so it must look the same at every length.
    if is_causal and (isinstance(used, Tensor) or (q_length == 1 and not is_plain)):
        arguments["seqlens_kv"] = torch.zeros(batch_size, dtype=torch.int32, device=device) + used
    elif is_causal:
        kv_length = used
    if attention_mask is not None:
        tokens = _over_keys(attention_mask, kv_offset, kv_length)
        may_wait = "seqlens_kv" not in arguments and _is_readable(tokens)
        arguments |= _padding(tokens, may_wait, takes_lengths=is_square or is_free)
    keys = None if is_free else Keys(stored, kv_length)
    structure = Structure(arguments, keys, may_pack and kv_length == q_length, form)
    # Offsets overrule the rule's documents, so a graph need not wait to learn where those start.
    has_offsets = inputs is not None and "cu_seq_lens_q" in inputs.offsets
    if band.documents is not None and not (has_offsets and is_causal):
        changes = band.documents != band.documents.roll(1, 1)
        structure = split_at(structure, changes | (torch.arange(q_length, device=device) == 0))
    if is_square and kv_length == q_length:
        read_ahead(structure, inputs, positions)
    return structure


def _without_band(
    rule: Rule,
    form: Form,
    offsets: tuple[int | Tensor, int],
    attention_mask: Tensor | None,
    hints: dict[str, Any],
) -> Structure:
    """Keep the rule as a function where that can be done and pays, and else make its tensor."""
    batch_size, _, q_length, kv_length = form.shape
    if _are_known(hints) and takes_functions(form.device):
        tokens = attention_mask
        tokens = None if tokens is None else _over_keys(tokens, offsets[1], kv_length)
        function = as_function(rule, form, offsets, tokens, bool(hints.get("use_vmap")))
        if function is not None:
            return Structure({}, form=form, function=function)
    hints = hints | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    sizes: Any = batch_size, q_length, kv_length, *offsets
    visible: Any = masking_utils.sdpa_mask(
        *sizes, rule, attention_mask, device=form.device, **hints
    )
    return Structure({"attention_mask": ~unexpanded(visible)}, form=form)


def _over_keys(tokens: Tensor, kv_offset: int, kv_length: int) -> Tensor:
    """Return the part of a padding mask that describes the keys. Those beyond it are padding."""
    if (missing := kv_offset + kv_length - tokens.size(1)) > 0:
        tokens = torch.nn.functional.pad(tokens, (0, missing))
    if tokens.size(1) != kv_length:
        tokens = tokens[:, kv_offset : kv_offset + kv_length]
    return tokens.bool()


def _are_known(hints: dict[str, Any]) -> bool:
    return all(x is None or name in _KNOWN_HINTS for name, x in hints.items())


def _band_arguments(window: tuple[int, int], is_square: bool) -> dict[str, Any]:
    """Return a window's arguments. A square is aligned top left, so key lengths cannot move it."""
    arguments: dict[str, Any] = {"bottom_right_diagonal": not is_square}
    if window[0] != OPEN:
        arguments["window_size"] = window
    if window[1] == 0:
        arguments["attn_mask_type"] = "causal" if is_square else "causal_bottom_right"
    return arguments


def _band_of(rule: Rule, hints: dict[str, Any]) -> Band | None:
    """Return the rule's band, or None unless the rule and its hints are fully understood."""
    if not _are_known(hints):
        return None
    if rule is masking_utils.causal_mask_function:
        return Band(OPEN, 0)
    # A rule that needs vmap is a model's or a user's own, and Dynamo might not run it on symbols.
    return None if hints.get("use_vmap") else read_band(rule)


def _are_runs(band: Band, batch_size: int, length: int) -> bool:
    """Tell whether each document is one run of tokens, whose positions rise by 1.

    transformers makes them so. A graph cannot choose by their values, so it asserts that instead.
    """
    documents: Any = band.documents
    if any(x is not None and x.shape != (batch_size, length) for x in (documents, band.positions)):
        return False
    holds = documents[:, 1:] >= documents[:, :-1]
    if band.positions is not None:
        holds = holds & ((documents.diff() != 0) | (band.positions.diff() == 1))
    if torch.compiler.is_compiling():
        private.assert_on_device(holds.all(), "a packed document is not one run of positions")
        return True
    return _is_readable(holds) and bool(holds.all())


def _is_readable(tensor: Tensor) -> bool:
    return not import_utils.is_tracing(tensor) and can_sync(tensor)


def _fits(window: tuple[int, int], used: int | Tensor, keys: int) -> bool:
    """Tell whether a band can express the mask, given the last query is on key `used` - 1."""
    if window[1] == 0:
        return isinstance(used, Tensor) or 0 < used <= keys
    return window[1] == OPEN or (not isinstance(used, Tensor) and used == keys)


def _padding(tokens: Tensor, may_wait: bool, takes_lengths: bool) -> dict[str, Tensor]:
    """Express padding as lengths if possible, and else as a mask.

    That is worth a sync, as the vendors' kernels take lengths but no mask. Only keys are hidden, so
    padded queries get the answer that eager attention gives them.
    """
    if may_wait and tokens.all():
        return {}
    if may_wait and takes_lengths and not (tokens[:, 1:] > tokens[:, :-1]).any():
        return {"seqlens_kv": tokens.sum(1, dtype=torch.int32)}
    return {"attention_mask": ~tokens}
