"""Keeping the documents of a packed batch apart."""

import torch
from torch import Tensor

from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.dynamo import new_dynamic_size
from attn_dispatch.core.tracing import is_captured
from attn_dispatch.integrations.transformers.structure import Resizable, Structure


def split_at(structure: Structure, starts: Tensor) -> Structure:
    """Split a mask into documents that begin where `starts` is True, as it is at each row start.

    This syncs. If it may not, or if the mask is no band, it adds the documents to the mask.
    """
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and is_captured(starts.device):
        return mask_between(structure, starts)
    if not is_compiling and not starts.is_meta and not starts[:, 1:].any():
        return structure.with_arguments()
    is_dense = structure.mask is not None and structure.mask.dim() == 4
    if starts.is_meta or is_dense or structure.function is not None:
        return mask_between(structure, starts)
    is_token = tokens_in(structure, starts)
    if is_token is not None and (is_compiling or _has_holes(starts, is_token)):
        offsets, hidden = _offsets_and_padding(starts.flatten(), is_token.flatten())
        packed = as_packed(structure, offsets, None, hidden.size(1), None)
        packed.arguments["attention_mask"] = hidden
    else:
        if is_token is not None:
            # Padding becomes a document of its own, as the vendors' kernels take no mask.
            starts = starts | (is_token != is_token.roll(1, 1))
        offsets, longest = _offsets(starts.flatten())
        packed = as_packed(structure, offsets, None, longest.size(0), None)
        make_resizable(packed, starts.numel())
    packed.unsplit = structure.with_arguments(), starts
    return packed


def _has_holes(starts: Tensor, is_token: Tensor) -> bool:
    """Tell whether any document goes on after some padding."""
    return bool((is_token & ~is_token.roll(1, 1) & ~starts & (is_token.cumsum(1) > 1)).any())


def as_packed(
    structure: Structure,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_kv: int | None,
) -> Structure:
    """Return the mask with these packed sequences in place of any padding."""
    return structure.with_arguments(
        attn_mask_type="causal_bottom_right" if structure.is_causal else "no_mask",
        bottom_right_diagonal=True,
        attention_mask=None,
        seqlens_kv=None,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_kv,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_kv=max_seqlen_kv,
    )


def make_resizable(packed: Structure, tokens: int) -> None:
    """Let layers that are compiled one by one take the next packing with the same graph."""
    if torch.compiler.is_compiling():
        return
    arguments = dict(packed.arguments)
    offsets = arguments.pop("cu_seqlens_q")
    arguments["max_seqlen_q"] = private.DynamicInt(arguments["max_seqlen_q"])
    padded = torch.nn.functional.pad(offsets, (0, max(tokens + 2 - offsets.size(0), 0)))
    packed.resizable = Resizable(arguments, padded, private.DynamicInt(offsets.size(0)))


def mask_between(structure: Structure, starts: Tensor) -> Structure:
    if structure.function is not None:
        function = structure.function.within(starts.cumsum(1))
        return Structure({}, form=structure.form, function=function)
    documents = starts.cumsum(1)[:, None]
    hidden = documents[..., None] != documents[:, :, None]
    if (mask := structure.mask) is not None:
        hidden = hidden | (mask if mask.dim() == 4 else mask[:, None, None])
    return structure.with_arguments(attention_mask=hidden)


def tokens_in(structure: Structure, like: Tensor) -> Tensor | None:
    """Return [b, s], False for padding. In a dense mask, padding does not see itself."""
    if structure.function is not None:
        return structure.function.tokens
    mask, lengths = structure.mask, structure.lengths
    if lengths is not None:
        return torch.arange(like.size(1), device=like.device) < lengths[:, None]
    if mask is not None and mask.dim() == 4:
        mask = mask[:, 0].expand(*like.shape, like.size(1)).diagonal(dim1=1, dim2=2)
    return None if mask is None else ~mask.expand_as(like)


def _read_starts(starts: Tensor) -> tuple[Tensor, int]:
    offsets = torch.cat((starts, starts.new_ones(1))).nonzero()[:, 0].int()
    return offsets, int(offsets.diff().max())


@torch.library.custom_op(
    "attn_dispatch::document_offsets", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _offsets(starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return `cu_seqlens`, and an empty tensor whose first size is the longest length."""
    offsets, longest = _read_starts(starts)
    return offsets, starts.new_empty(longest, 0)


@_offsets.register_fake
def _offsets_fake(starts: Tensor) -> tuple[Tensor, Tensor]:
    count, longest = new_dynamic_size(at_least=2), new_dynamic_size(at_least=1)
    return starts.new_empty(count, dtype=torch.int32), starts.new_empty(longest, 0)


@torch.library.custom_op(
    "attn_dispatch::document_padding", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _offsets_and_padding(starts: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
    """Return `cu_seqlens`, and a padding mask of [documents, longest length]."""
    offsets, longest = _read_starts(starts)
    tokens = offsets[:-1, None] + torch.arange(longest, device=starts.device)
    return offsets, ~is_token[tokens.clamp(max=starts.size(0) - 1)]


@_offsets_and_padding.register_fake
def _offsets_and_padding_fake(starts: Tensor, _is_token: Tensor) -> tuple[Tensor, Tensor]:
    count, longest = new_dynamic_size(at_least=1), new_dynamic_size(at_least=1)
    return starts.new_empty(count + 1, dtype=torch.int32), starts.new_empty(count, longest)
