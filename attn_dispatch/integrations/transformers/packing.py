"""Finding packed documents: ahead of the layers where that can be, and else in the first of them.

transformers' rule for a mask holds documents only if there is no cache and no `attention_mask`.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from attn_dispatch.core.errors import warn
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.dispatch.describe import can_sync
from attn_dispatch.integrations.transformers import documents
from attn_dispatch.integrations.transformers.inputs import OFFSETS, Inputs
from attn_dispatch.integrations.transformers.positions import (
    KEYWORD,
    note_reached,
    starts_from_inputs,
    starts_from_positions,
)
from attn_dispatch.integrations.transformers.structure import Structure, reads_text
from attn_dispatch.integrations.transformers.towers import is_tower

_MIXING_LAYERS = frozenset(
    (
        "compressed_sparse_attention",
        "conv",
        "heavily_compressed_attention",
        "hybrid",
        "hybrid_sliding",
        "linear_attention",
        "mamba",
    )
)
"""The `layer_types` that also mix tokens outside the attention function."""


def read_ahead(structure: Structure, inputs: Inputs | None, positions: Tensor | None) -> None:
    """Find the documents of a new square mask, and leave them in it for the layers.

    `inputs` are those of the stock model that the mask is for, and say all. Without them, the
    `positions` that the model passed for its mask serve the layers that are handed the same tensor.
    """
    batch_size, _, length, _ = structure.shape
    if inputs is not None and not structure.is_causal:
        inputs = None if inputs.has_source or not reads_text(inputs.config) else inputs
    if inputs is not None:
        given = inputs.positions
        if "cu_seq_lens_q" in inputs.offsets:
            _keep(structure, "cu_seq_lens_q", inputs.offsets)
            return
        if given is None or inputs.is_unpacked:
            structure.may_pack = False
        elif structure.may_pack and _fits(given, batch_size, length):
            _keep(structure, "position_ids", {"position_ids": given})
            return
    if structure.may_pack and positions is not None:
        _keep(structure, "position_ids", {"position_ids": positions})
        structure.read_ahead = None


def _keep(structure: Structure, name: str, given: dict[str, Any]) -> None:
    batch_size, _, length, _ = structure.shape
    like = torch.empty((), device=structure.device).expand(batch_size, length)
    packed = _split(structure, given, given.get("position_ids"), like, may_wait=True)
    structure.read_ahead, structure.packed[False] = name, (given[name], packed)


def with_documents(
    structure: Structure, module: nn.Module, q: Tensor, k: Tensor, bias: Any, kwargs: dict[str, Any]
) -> Structure:
    """Add the documents in a layer's arguments to its mask, and cache that for later layers.

    q and k are [b, h, s, d].
    """
    has_bias, ahead = bias is not None, structure.read_ahead
    # This comes first, as a graph that so much as looks up the offsets is tied to their number.
    if ahead is not None and not has_bias:
        if not structure.is_causal and _is_cross_attention(module):
            return structure
        if ahead == "cu_seq_lens_q" or kwargs.get("cu_seq_lens_q") is None:
            note_reached(type(module))
            return structure.packed[False][1]
    if has_bias and structure.unsplit is not None:
        structure = documents.mask_between(*structure.unsplit)  # a bias spans the whole row
    is_told = "cu_seq_lens_q" in kwargs or KEYWORD in kwargs
    if not (is_told or (structure.may_pack and "position_ids" in kwargs)):
        return structure
    offsets, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    carried = kwargs.get(KEYWORD)
    if carried is not None or (structure.may_pack and positions is not None):
        note_reached(type(module))
    if carried is not None and (structure.is_causal or _reads_text(module)):
        if structure.form is None and offsets is None:
            return _within_a_models_mask(structure, module, q, k, kwargs)
        positions = carried[0] if positions is None else positions
    if offsets is not None and not _are_own_offsets(structure, module, q.size(2) == k.size(2)):
        offsets = None
    if offsets is None and not (structure.may_pack and positions is not None):
        return structure
    if not structure.is_causal and _is_cross_attention(module):
        return structure
    source: Any = positions if offsets is None else offsets
    if (known := structure.packed.get(has_bias)) is not None and known[0] is source:
        return known[1]

    # A compiled layer without a cache may be checkpointed, and then must change no object.
    is_compiled_training = torch.compiler.is_compiling() and torch.is_grad_enabled()
    may_keep = not is_compiled_training or bool(kwargs.get("use_cache"))
    given = {} if offsets is None else kwargs
    packed = _split(structure, given, positions, q[:, 0, :, 0], may_keep, has_bias)
    if may_keep and (has_bias or ahead is None):
        structure.packed[has_bias] = source, packed
    return packed


def _split(
    structure: Structure,
    given: dict[str, Any],
    positions: Any,
    like: Tensor,
    may_wait: bool,
    has_bias: bool = False,
) -> Structure:
    """Split a mask at the offsets in `given`, or else by the positions. `like` is [b, s]."""
    parts = structure.mask, structure.lengths, structure.function
    is_masked = has_bias or any(part is not None for part in parts)
    if (offsets := given.get("cu_seq_lens_q")) is None:
        starts = _starts_at_positions(structure, positions, like)
    else:
        # A mask that no other layer shares would have each of them wait. One row needs no check.
        is_shared = structure.form is not None
        is_read = not is_traced() and can_sync(like) and (is_shared or like.size(0) > 1)
        ends = _checked_offsets(offsets, structure, like) if is_read else None
        # Without the longest length, each layer of a graph would wait to read it.
        may_search = is_shared and may_wait and torch.compiler.is_compiling()
        if not (is_masked or (may_search and given.get("max_length_q") is None)):
            return _at_offsets(structure, given, ends, like)
        starts = like.new_zeros(like.numel() + 1, dtype=torch.bool)
        starts = starts.index_fill(0, offsets.to(like.device).long(), True)[:-1].view(like.shape)
    if starts is None:
        return structure.with_arguments()
    if has_bias or not may_wait:
        return documents.mask_between(structure, starts)
    return documents.split_at(structure, starts)


def _at_offsets(
    structure: Structure, given: dict[str, Any], ends: list[int] | None, like: Tensor
) -> Structure:
    """Pack by the offsets in `given`, in a form that costs a layer no copy and no sync.

    `ends` are their values, if those have been read.
    """
    offsets, offsets_k, longest, longest_k = (given.get(name) for name in OFFSETS)
    of_queries = given["cu_seq_lens_q"].to(like.device, torch.int32)
    if not (offsets_k is None or offsets_k is offsets or (ends and offsets_k.tolist() == ends)):
        of_keys = offsets_k.to(like.device, torch.int32)
        return documents.as_packed(structure, of_queries, of_keys, longest, longest_k)
    if ends is None:
        return documents.as_packed(structure, of_queries, None, longest, None)
    longest = max(int(longest or 0), *(end - start for start, end in pairwise(ends)))
    packed = documents.as_packed(structure, of_queries, None, longest, None)
    documents.make_resizable(packed, like.numel())
    return packed


def warn_of_other_layers(module: nn.Module, kwargs: dict[str, Any]) -> None:
    """Warn that a hybrid model's other layers may mix packed documents.

    With `cu_seq_lens_q` they may well cope. A graph treats every batch as packed, so it stays
    silent.
    """
    if _is_hybrid(module) and not is_traced() and kwargs.get("cu_seq_lens_q") is None:
        warn(
            "position_ids hold packed documents, which attention keeps apart but this model's "
            "recurrent, convolution or compression layers may not. Give each its own row",
            3,
        )


def _is_hybrid(module: nn.Module) -> bool:
    kinds = getattr(getattr(module, "config", None), "layer_types", None)
    return not _MIXING_LAYERS.isdisjoint(kinds or ())


def _within_a_models_mask(
    structure: Structure, module: nn.Module, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> Structure:
    """Add documents to a mask tensor that a model made. It is dense, so this needs no sync."""
    (positions, padding), batch_size, length = kwargs[KEYWORD], q.size(0), q.size(2)
    if not _fits(positions, batch_size, length) or _is_cross_attention(module):
        return structure
    starts = starts_from_inputs(positions, padding)
    if k.size(2) == length:
        return documents.mask_between(structure, starts)
    if not is_traced() and _is_hybrid(module) and can_sync(q) and starts[:, 1:].any():
        warn_of_other_layers(module, kwargs)  # The layer has added keys that summarise the others.
    return structure


def _fits(positions: Tensor, batch_size: int, length: int) -> bool:
    """Compare size by size, as Dynamo never finds a fixed shape `in` a tuple of symbolic ones."""
    if positions.dim() != 2 or positions.size(1) != length:
        return False
    return positions.size(0) == batch_size or positions.size(0) == 1


def _starts_at_positions(structure: Structure, positions: Tensor, like: Tensor) -> Tensor | None:
    if not _fits(positions, like.size(0), like.size(1)):
        return None  # such as the positions of a grid
    positions = positions.to(like.device).expand_as(like)
    return starts_from_positions(positions, documents.tokens_in(structure, positions))


def _checked_offsets(offsets: Tensor, structure: Structure, like: Tensor) -> list[int]:
    """Refuse offsets for a single row or for unpadded tokens, which would cut in wrong places."""
    (batch_size, length), ends = like.shape, offsets.tolist()
    rows = range(0, batch_size * length, length)
    is_token = documents.tokens_in(structure, like)
    has_every_row = set(rows) <= set(ends) and rows[-1] < ends[-1] <= rows.stop
    if not has_every_row or (is_token is not None and is_token.flatten()[ends[-1] :].any()):
        raise ValueError(
            f"cu_seq_lens_q is {ends}; expected offsets into all {batch_size} x {length} "
            "positions, padding included, with one at the start of each row"
        )
    return ends


def _is_cross_attention(module: nn.Module) -> bool:
    """Guess whether a layer is cross-attention, for which transformers has no single flag.

    Shapes cannot tell, as it may have as many keys as queries by chance.
    """
    looks_ahead = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
    is_marked = getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__
    return bool(looks_ahead or is_marked)


def _are_own_offsets(structure: Structure, module: nn.Module, is_square: bool) -> bool:
    """Tell whether `cu_seq_lens_q` describes this layer's tokens.

    Models also hand the text's offsets to cross-attention, and to towers for images or sound.
    """
    if structure.is_causal:
        if structure.keys is not None and not is_square:
            raise NotImplementedError("cu_seq_lens_q cannot be applied to keys from a cache")
        return True
    return is_square and (_reads_text(module) or is_tower(getattr(module, "config", None)))


def _reads_text(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    return config is None or reads_text(config)
