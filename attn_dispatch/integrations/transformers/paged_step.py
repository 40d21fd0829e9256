"""One step of transformers' continuous batching, as arguments of `attention()`.

Its indices become page tables once for all layers, by ops that never wait for the GPU. So a CUDA
graph of a step finds the tables of each later step that it is replayed for.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attn_dispatch.core.request import Request
from attn_dispatch.integrations.invariance import refuse_if_batch_invariant
from attn_dispatch.integrations.transformers import paged_cache
from attn_dispatch.integrations.transformers.dense import Form
from attn_dispatch.integrations.transformers.paged_cache import Group
from attn_dispatch.integrations.transformers.structure import NAME, Structure

STEP = "attn_dispatch_step"
"""The keyword that carries a `PagedStep` to the layers."""

_DROPPED_KEYS = "generate_batch drops the keys that left a sliding window, which changes the bits"


class _Access(NamedTuple):
    """How the layers of one group reach their keys in this step."""

    arguments: dict[str, Any]
    write_index: Tensor
    read_index: Tensor
    """The slots that transformers gathers. If there are none, it returns only the new tokens."""
    page_size: int | None = None
    """None if the keys are not read in place."""


class _UnreadMask(Structure):
    """A mask that only keeps transformers from making one."""

    def hidden(self, rows: slice) -> Tensor:
        _refuse("reads its attention mask itself")


class PagedStep:
    def __init__(self, batch: dict[str, Any]) -> None:
        self.cache, tokens = batch["cache"], batch["input_ids"]
        shape, source = (1, 1, tokens.size(1), tokens.size(1)), type(self.cache.config).__module__
        self.mask = _UnreadMask({}, form=Form(shape, self.cache.dtype, tokens.device, source))
        groups = enumerate(paged_cache.groups_of(self.cache))
        self.accesses = [_access_of(batch, *group) for group in groups]
        self.updates: dict[int, tuple[Tensor, Tensor]] = {}
        """What `update` returned to the layers that read in place, until attention has used it."""
        self.written: set[int] = set()
        """The layers whose tokens we have put in the cache, where that is left to us."""

    def model_arguments(self) -> dict[str, Any]:
        """Return the arguments that the model gets in place of transformers' own."""
        return {STEP: self, "attention_mask": self.mask, "block_table": None, **self._indices()}

    def note_update(self, layer: int, key: Tensor, value: Tensor) -> None:
        if self._access(layer).page_size is not None:
            self.updates[layer] = key, value

    def request_of(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, mask: Any
    ) -> Request:
        """Return the call for a layer's [1, h, t, d] tensors, with the new tokens in the cache."""
        if mask is not None and mask is not self.mask:
            _refuse("makes a mask of its own")
        access = self._access(layer)
        if not paged_cache.is_updated_by_layers(self.cache):
            if layer in self.written:
                _refuse("attends twice in a layer that has one cache")
            self.written.add(layer)
            k, v = self.cache.update(key, value, layer, **self._indices())
        else:
            if access.page_size is not None:
                stored = self.updates.pop(layer, (None, None))
                if stored[0] is not key or stored[1] is not value:
                    _refuse("attends over other keys or values than it has just cached")
            k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
        if access.page_size is not None:
            k, v = paged_cache.pools_of_layer(self.cache, layer, access.page_size)
        return Request(query[0].transpose(0, 1), k, v, qkv_format="thd", **access.arguments)

    def _access(self, layer: int) -> _Access:
        return self.accesses[paged_cache.group_of_layer(self.cache, layer)]

    def _indices(self) -> dict[str, list[Tensor]]:
        return {
            "read_index": [access.read_index for access in self.accesses],
            "write_index": [access.write_index for access in self.accesses],
        }


def _access_of(batch: dict[str, Any], index: int, group: Group) -> _Access:
    read, write = batch["read_index"][index], batch["write_index"][index]
    offsets_q, offsets_kv = batch["cu_seq_lens_q"], _of_group(batch["cu_seq_lens_k"], group)
    prefix = "max_length" if "max_length_q" in batch else "max_seqlen"
    max_q, max_kv = batch[f"{prefix}_q"], _of_group(batch[f"{prefix}_k"], group)
    arguments = {
        "attn_mask_type": "causal_bottom_right",
        "cu_seqlens_q": offsets_q,
        "max_seqlen_q": max_q,
    }
    if group.window is not None:
        refuse_if_batch_invariant(_DROPPED_KEYS)
        arguments["window_size"] = group.window - 1, 0

    lengths, page_size = offsets_kv.diff(), group.page_size
    if batch["block_table"] is not None:
        table = batch["block_table"][index].clamp(min=0)
        write = _last_slots(table, lengths, group)
    elif not read.numel():  # Every sequence starts in this step.
        return _Access(arguments, write, read)
    elif group.window is None and group.holds_keys:
        table = _every(page_size, read, offsets_kv, max_kv) // page_size
    elif group.window is not None and group.holds_keys and max_q == 1:
        # A single token overwrites only the key that has just left the window. The ring starts
        # anywhere in a page, so each slot counts as a page. `read` lacks the new token's slot.
        table, page_size = _every(1, read, offsets_kv, min(max_kv, group.window)), 1
        new = (lengths[:, None].long() - 1).clamp(min=0)
        table = table.scatter(1, new, write[: lengths.size(0), None])
    else:
        # A chunk overwrites keys of the ring that its first tokens still see, so it needs a copy.
        arguments |= {"cu_seqlens_kv": offsets_kv, "max_seqlen_kv": max_kv}
        return _Access(arguments, write, read)
    arguments |= {"page_table": table.int(), "seqlens_kv": lengths}
    return _Access(arguments, write, read[:0], page_size)


def _of_group(value: Any, group: Group) -> Any:
    return value[group.layer_type] if isinstance(value, dict) else value


def _every(step: int, read: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """Return the slot of every `step`th key of each sequence. Past its end, any slot will do."""
    places = offsets[:-1, None] + torch.arange(0, longest, step, device=read.device)
    return read[places.clamp(max=read.size(0) - 1)]


def _last_slots(table: Tensor, lengths: Tensor, group: Group) -> Tensor:
    """Find where each sequence's new token goes. A step with a block table has one of each."""
    last = (lengths.long() - 1).clamp(min=0)
    pages = table.gather(1, last[:, None] // group.page_size)[:, 0].long()
    return (pages * group.page_size + last % group.page_size).where(lengths > 0, group.spare_slot)


def _refuse(problem: str) -> NoReturn:
    raise NotImplementedError(
        f"this model {problem}, so generate_batch cannot use attn_implementation={NAME!r}. "
        "Use generate()"
    )
