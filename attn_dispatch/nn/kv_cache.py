"""The storage behind `InferenceParams`: each layer's keys and values, and the current step."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from attn_dispatch.backends import registry
from attn_dispatch.core.plain import is_plain, writable
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.tracing import is_captured, is_traced, outside_graphs
from attn_dispatch.dispatch.passes import on_device
from attn_dispatch.nn.fusion import is_eager
from attn_dispatch.nn.page_pool import NO_CHANGES, NO_STEP, PagePool, RowChanges, Step
from attn_dispatch.nn.step_buffers import (
    POSITIONS,
    ROWS,
    StepBuffers,
    as_static,
    staged,
    static_zeros,
)
from attn_dispatch.nn.stores import Cached, Heads, Store  # Older pickles look for them here.

Descales = Tensor | dict[int, Tensor] | None
"""One descale for all layers, or one per layer. It is None unless the cache is in FP8."""

MIN_SAVED_BYTES = 16 << 20
"""Reading shared keys once takes five more small launches, so it must save a layer this much."""
_MOST_VIEWS = 4096

Stores = tuple[Store, ...]
"""A layer's keys and values, or in a latent cache only its keys."""
Write = Callable[[Tensor, Tensor], None]


class KVCache:
    """The keys and values of all layers, with the page pool and the current step.

    Compiled code does not check its batch against the step, as that would recompile it.
    """

    # Earlier releases stored neither of these.
    is_latent = False
    """Whether the values are the first columns of the keys, and have no storage of their own."""
    _hints_prefixes = False
    """Whether this step passes `seqlens_prefix`. As a flag, it gives compiled code two graphs."""

    _written: Tensor | None = None
    """The kernel that made these keys has stored them and their values, so `write` need not."""

    def __init__(
        self,
        pool: PagePool,
        heads: Heads,
        dtype: torch.dtype,
        descales: Mapping[str, Descales],
        is_latent: bool,
    ) -> None:
        self.pool, self.heads, self.dtype, self._descales = pool, heads, dtype, descales
        self.is_latent = is_latent
        self._layers: dict[int, Stores] = {}
        self._buffers: dict[torch.device, StepBuffers] = {}
        self._views: dict[Hashable, tuple[Cached, Write]] = {}
        """Eager decode steps keep their views, as making them would take longer than the step."""
        self.advance({})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": {}, "_written": None, "_padded": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy, which may be in inference mode, on another device or for new layers."""
        vars(self).update(state)
        self._layers = {n: tuple(map(Store.as_static, x)) for n, x in self._layers.items()}
        # Some releases stored a step's lengths as arrays, and laid out its buffers in another way.
        new, total, *rest = state["step"]
        self.step, self._views = Step(list(map(int, new)), list(map(int, total)), *rest), {}
        devices = [buffers.table.device for buffers in self._buffers.values()]
        self._buffers = {device: StepBuffers(self.pool, self.step, device) for device in devices}
        self._writers: dict[int, int] = {}
        self._padded: dict[Hashable, Tensor] = {}

    @outside_graphs
    def advance(self, new_tokens: Mapping[Hashable, int]) -> None:
        self._refuse_in_capture()
        self._refuse_if_interrupted()
        self._begin(*self.pool.advance(new_tokens))

    @outside_graphs
    def rewind(self, tokens: Mapping[Hashable, int]) -> None:
        """Drop the last tokens of some sequences, and end the step."""
        self._refuse_in_capture()
        self._refuse_if_interrupted()
        self._begin(NO_STEP, RowChanges(self.pool.rewind(tokens)))

    @outside_graphs
    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Share a sequence's tokens with a new one, and end the step, which could rewrite them."""
        self._refuse_in_capture()
        self._refuse_if_interrupted()
        self.pool.fork(parent, child)
        if self._has_step:  # so that many forks in a row take one copy to the device
            self._begin(NO_STEP, NO_CHANGES)
        self.pool.is_changing = False

    @outside_graphs
    def reset(self) -> None:
        """Free all sequences. After an interrupted update any row may be used, so erase all."""
        self._refuse_in_capture()
        if (old := self.pool).is_changing:
            for stores in self._layers.values():
                for store in stores:
                    store.rows.zero_()
            for buffers in self._buffers.values():
                buffers.clear()
            pool = PagePool(old.pages, old.page_size, old.max_sequences, old.max_length)
            pool.is_changing = True  # the old step is still loaded
            self.pool = pool
        self._begin(*self.pool.advance({}))

    @outside_graphs
    def allocate(self, layer: int, device: torch.device) -> None:
        if layer in self._layers:
            return
        _refuse_to_capture(device)
        dims = self._stored_dims()
        descales = [self._descale(name, layer) for name in ("k_descale", "v_descale")[: len(dims)]]
        rows = self.buffers_on(device).spare_row + 1
        self._layers[layer] = tuple(
            Store(
                static_zeros(rows, self.heads.groups, dim, dtype=self.dtype, device=device),
                None if descale is None else as_static(descale.to(device, copy=True)),
            )
            for dim, descale in zip(dims, descales, strict=True)
        )

    def buffers_on(self, device: torch.device) -> StepBuffers:
        if device not in self._buffers:
            self._add_device(device)
        return self._buffers[device]

    def positions(self, tokens: Tensor, qkv_format: str) -> Tensor:
        """Return positions along the leading axes of `tokens`, perhaps as a view of a buffer."""
        axes = qkv_format.replace("h", "").replace("d", "")
        if tokens.dim() < len(axes):
            raise ValueError(f"tokens has shape {list(tokens.shape)}; expected axes {axes} first")
        sizes = [tokens.size(axes.index(axis)) for axis in "bst" if axis in axes]
        self._check_batch(is_traced(), *sizes)
        positions = self._places(POSITIONS, tokens.device, *sizes)
        return positions.T if axes == "sb" else positions

    def write(self, layer: int, writer: object, k: Tensor, v: Tensor, sequences: int) -> Cached:
        """Store k and v, [sequences, tokens, h, d] or [tokens, h, d]. This is idempotent.

        Return what the queries of a batch of this many sequences attend over.
        """
        sizes, device, in_graph = tuple(k.shape)[:-2], k.device, is_traced()
        self._check_batch(in_graph, *sizes)
        if layer not in self._layers:
            self.allocate(layer, device)
        if (stored_on := self._layers[layer][0].rows.device) != device:
            raise ValueError(f"layer {layer} is on {device}; its cache is on {stored_on}")
        if self._writers.setdefault(layer, id(writer)) != id(writer):
            raise ValueError(
                f"two modules use the cache of layer_number={layer} in one step; "
                "expected each layer to have its own layer_number"
            )
        is_due = in_graph or not self._was_written(k)
        if in_graph or not self._is_decoding(*sizes) or not _are_in_memory(k, v):
            if is_due:
                _scatter(self._layers[layer], self._places(ROWS, device, *sizes), k, v)
            return self._cached(layer, sequences, is_packed=len(sizes) == 1)
        if (
            views := self._views.get(key := (layer, sequences, sizes, self._hints_prefixes))
        ) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            cached = self._cached(layer, sequences, is_packed=len(sizes) == 1)
            views = self._views[key] = cached, self._write_for(layer, device, *sizes)
        if is_due:
            views[1](k, v)
        return views[0]

    def open_rows(
        self, layer: int, writer: object, like: Tensor, heads: Heads, *sizes: int
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return a layer's keys, its values and the step's rows, for a kernel that fills them.

        Return None if they need more than a copy of `like`'s dtype, or if `write` would refuse.
        """
        self._check_batch(False, *sizes)
        is_own = self._writers.get(layer, id(writer)) == id(writer)
        if not is_own or self.is_latent or like.dtype != self.dtype or heads != self.heads:
            return None
        if layer not in self._layers:
            self.allocate(layer, like.device)
        keys, values = self._layers[layer]
        rows = self._places(ROWS, like.device, *sizes)
        return keys.rows, values.rows, rows[None] if len(sizes) == 1 else rows

    def mark_written(self, layer: int, k: Tensor) -> None:
        """Say that the open rows hold k and its values. The next `write` of k then skips them."""
        increment_version([store.rows for store in self._layers[layer]])
        self._written = k

    def _was_written(self, k: Tensor) -> bool:
        written, self._written = self._written, None
        return written is not None and is_plain(k) and written.data_ptr() == k.data_ptr()

    def _is_decoding(self, rows: int, tokens: int = 1) -> bool:
        """Tell whether a batch has a decode step's sizes, at which its cache rows are a view."""
        pool = self.pool
        return tokens == 1 and 0 < rows <= min(pool.max_sequences, pool.pages * pool.page_size)

    def _cached(self, layer: int, sequences: int, is_packed: bool) -> Cached:
        keys, values = self._layers[layer][0], self._layers[layer][-1]
        buffers, page_size = self.buffers_on(keys.rows.device), self.pool.page_size
        k = keys.pages(page_size)
        return Cached(
            k,
            # The view is never stored: a pickle would part it from the keys, and a compiler would
            # have to take two inputs that alias.
            k[..., : self.heads.dim_v] if self.is_latent else values.pages(page_size),
            keys.descale,
            values.descale,
            buffers.table[:sequences],
            None if is_packed else buffers.new_lengths(sequences),
            buffers.new_offsets(sequences) if is_packed else None,
            buffers.total_lengths(sequences),
            buffers.prefix_lengths(sequences) if self._hints_prefixes else None,
        )

    def _write_for(self, layer: int, device: torch.device, *sizes: int) -> Write:
        rows, stores = self._places(ROWS, device, *sizes), self._layers[layer]
        if stores[0].descale is not None or not registry.has_triton(device):
            return partial(_scatter, stores, rows)
        from attn_dispatch.backends.triton.kernels.append import append

        # To the kernel each token is a sequence, whose one page is the whole cache and whose length
        # is its row. That page ends before the spare row, so padding is left out.
        pages = [x.rows[:-1].expand(sizes[0], -1, -1, -1) for x in stores]
        keys, values = pages[0], None if self.is_latent else pages[1]
        lengths, is_packed = rows.flatten(), len(sizes) == 1

        def write(k: Tensor, v: Tensor) -> None:
            if is_packed:
                k, v = k.unsqueeze(1), v.unsqueeze(1)
            with on_device(k):
                append(keys, values, k, v, lengths, None)

        return write

    def _stored_dims(self) -> tuple[int, ...]:
        return self.heads[1:2] if self.is_latent else self.heads[1:]

    def _descale(self, name: str, layer: int) -> Tensor | None:
        given = self._descales[name]
        if isinstance(given, dict) and layer not in given:
            raise ValueError(f"{name} has no entry for layer_number={layer}")
        return given[layer] if isinstance(given, dict) else given

    def _refuse_in_capture(self) -> None:
        if any(map(is_captured, self._buffers)):
            raise RuntimeError("a change of step cannot be captured: make it before each replay")

    def _refuse_if_interrupted(self) -> None:
        if self.pool.is_changing:
            raise RuntimeError("an update of the KV cache was interrupted halfway: call reset()")

    def _begin(self, step: Step, changes: RowChanges) -> None:
        self.step, self._has_step = step, len(step.new) > 0
        self.most_new, self.longest = (max(step.new), max(step.total)) if step.new else (0, 0)
        self._hints_prefixes = step.saved_reads > 0 and self._saves_enough(step.saved_reads)
        self._writers, self._padded = {}, {}
        for device, buffers in self._buffers.items():
            buffers.load(step)
            if changes.freed.size or changes.sources.size:
                self._change_rows(changes, device)
        self.pool.is_changing = False

    def _saves_enough(self, rows: int) -> bool:
        row_bytes = self.heads.groups * sum(self._stored_dims()) * self.dtype.itemsize
        return rows * row_bytes >= MIN_SAVED_BYTES

    def _places(self, which: int, device: torch.device, *sizes: int) -> Tensor:
        """Return the `ROWS` or `POSITIONS` of a [sequences, tokens] or packed [tokens] batch."""
        buffers = self.buffers_on(device)
        if len(sizes) == 1:
            return buffers.of_packed(which, *sizes)
        if sizes[1] == 1 or not is_eager() or is_captured(device):
            return buffers.of_padded(which, *sizes)
        # These take several kernels, and each layer of the step asks for them.
        if (key := (which, device, sizes)) not in self._padded:
            self._padded[key] = writable(buffers.of_padded(which, *sizes))
        return self._padded[key]

    def _check_batch(self, in_graph: bool, *sizes: int) -> None:
        self._refuse_if_interrupted()
        if not self._has_step and all(size > 0 for size in sizes):
            raise ValueError("the KV cache has no step: call pre_step({sequence id: new tokens})")
        if in_graph:
            return
        count, tokens, most = len(self.step.new), len(self.step.rows), self.pool.max_sequences
        if len(sizes) == 1:
            if sizes[0] < tokens:
                raise ValueError(f"the batch has {sizes[0]} tokens; pre_step named {tokens}")
        elif not count <= sizes[0] <= most:
            raise ValueError(
                f"the batch has {sizes[0]} sequences; expected the {count} that pre_step named, "
                f"or with padding up to max_batch_size={most}"
            )
        elif sizes[1] < self.most_new:
            raise ValueError(
                f"the batch has {sizes[1]} tokens per sequence; pre_step named {self.most_new}"
            )

    @outside_graphs
    def _add_device(self, device: torch.device) -> None:
        _refuse_to_capture(device)
        self._buffers[device] = StepBuffers(self.pool, self.step, device)

    def _change_rows(self, changes: RowChanges, device: torch.device) -> None:
        rows = staged(np.concatenate(changes), device).to(device, non_blocking=True)
        parts = rows.split([len(part) for part in changes])
        for stores in self._layers.values():
            for store in stores:
                if store.rows.device == rows.device:
                    store.change(*parts)


def _are_in_memory(k: Tensor, v: Tensor) -> bool:
    return not private.is_in_func_transform() and is_plain(k) and is_plain(v)


def _scatter(stores: Stores, rows: Tensor, k: Tensor, v: Tensor) -> None:
    rows = rows.long()  # or each write would convert them
    for store, new in zip(stores, (k, v), strict=False):
        store.write(rows, new)


def _refuse_to_capture(device: torch.device) -> None:
    """Refuse to allocate during a graph capture, as each replay would zero the memory again."""
    if is_captured(device):
        raise RuntimeError("the KV cache is not allocated: run the step once before capturing it")
