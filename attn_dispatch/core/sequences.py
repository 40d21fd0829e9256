"""Validation of the sequence length arguments, and their reduction to `Sequences`."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.call import Sequences
from attn_dispatch.core.errors import as_integer
from attn_dispatch.core.tensors import check_integer, check_tensor
from attn_dispatch.core.torch_compat.transforms import is_mapped


class Given(NamedTuple):
    """The length arguments of the queries or of the keys, as the caller passed them."""

    side: str
    seqlens: Tensor | None
    cu_seqlens: Tensor | None
    cu_seqlens_padded: Tensor | None
    max_seqlen: int | None

    @property
    def has_lengths(self) -> bool:
        return self.seqlens is not None or self.cu_seqlens is not None


class Layout(NamedTuple):
    batch_size: int
    queries: Sequences
    keys: Sequences
    same_seqlens: bool


def resolve_layout(
    q: Tensor,
    k: Tensor,
    given_q: Given,
    given_kv: Given,
    *,
    packed: bool,
    page_table: Tensor | None,
    check_values: bool,
) -> Layout:
    """Locate every sequence. Sync only for `check_values`, or for a missing `max_seqlen_*`."""
    device = q.device
    batch_size = _count_packed(given_q, device) if packed else q.size(0)
    rows_q, rows_kv = q.size(1), k.size(1)
    if page_table is not None:
        _check_page_table(page_table, given_kv, batch_size, device)
        rows_kv *= page_table.size(1)
    elif given_q.cu_seqlens is not None and not given_kv.has_lengths:
        given_kv = _inherit(given_q, given_kv, rows_q, rows_kv, packed)

    packed_kv = packed and page_table is None
    queries = _resolve(given_q, batch_size, rows_q, device, packed, check_values)
    if packed == packed_kv and rows_q == rows_kv and _all_same(given_q[1:], given_kv[1:]):
        keys = queries
    else:
        keys = _resolve(given_kv, batch_size, rows_kv, device, packed_kv, check_values)
    if page_table is not None and keys.used is not None and check_values:
        _check_pages(page_table, keys.used, k)

    same_seqlens = _all_same(given_q[1:3], given_kv[1:3])
    return Layout(
        batch_size, queries, keys, same_seqlens and (given_q.has_lengths or rows_q == rows_kv)
    )


def resolve_on_host(
    sizes_q: tuple[int, int],
    sizes_kv: tuple[int, int],
    given_q: Given,
    given_kv: Given,
    packed: bool,
) -> Layout:
    """Validate lengths on the host, and locate the sequences in these [batch, rows] sizes."""
    q, k = (torch.empty((), device="cpu").expand(sizes) for sizes in (sizes_q, sizes_kv))
    return resolve_layout(
        q, k, given_q, given_kv, packed=packed, page_table=None, check_values=True
    )


def resolve_prefix(
    seqlens_prefix: Tensor, page_table: Tensor | None, keys: Sequences, check_values: bool
) -> Tensor:
    """Validate the lengths of the shared prefixes, and return them as `Call.prefix_lengths`."""
    name = "seqlens_prefix"
    if page_table is None:
        raise ValueError(f"{name} is given; expected it only with a page_table")
    lengths = _as_int32(name, seqlens_prefix, page_table.size(0), page_table.device)
    if check_values:
        given, rows = seqlens_prefix.cpu().long(), keys.max_length
        _refuse(given < 0, name, given, "no negative length")
        _refuse(given > rows, name, given, f"at most the {rows} that the page table holds")
    return lengths


def _all_same(these: tuple[object, ...], those: tuple[object, ...]) -> bool:
    return all(map(_same, these, those))


def _same(this: object, that: object) -> bool:
    """Tell whether two arguments are known to be equal, without reading device memory."""
    if isinstance(this, Tensor) and isinstance(that, Tensor) and this is not that:
        alike = this.dtype == that.dtype and this.device == that.device
        if is_mapped(this) or is_mapped(that):
            return False
        return alike and not this.is_meta and this.is_set_to(that)
    return this is that or (type(this) is type(that) is int and this == that)


def _count_packed(given: Given, device: torch.device) -> int:
    if given.cu_seqlens is None:
        raise ValueError("qkv_format='thd' needs cu_seqlens_q, the running sum of the lengths")
    check_tensor("cu_seqlens_q", given.cu_seqlens, device)
    return max(given.cu_seqlens.numel() - 1, 0)


def _inherit(given_q: Given, given_kv: Given, rows_q: int, rows_kv: int, packed: bool) -> Given:
    """Default the keys' length arguments to the queries', if `cu_seqlens_kv` is missing."""
    if rows_kv < rows_q or (rows_kv > rows_q and not packed):
        raise ValueError(
            f"q has {rows_q} tokens and k has {rows_kv}, so cu_seqlens_q cannot stand for both; "
            "pass cu_seqlens_kv"
        )
    padded, max_seqlen = given_kv.cu_seqlens_padded, given_kv.max_seqlen
    return given_kv._replace(
        cu_seqlens=given_q.cu_seqlens,
        cu_seqlens_padded=given_q.cu_seqlens_padded if padded is None else padded,
        max_seqlen=given_q.max_seqlen if max_seqlen is None else max_seqlen,
    )


def _resolve(
    given: Given, batch_size: int, rows: int, device: torch.device, packed: bool, check: bool
) -> Sequences:
    side, seqlens, cu_seqlens, padded, max_seqlen = given
    if seqlens is not None and packed:
        raise ValueError(f"seqlens_{side} is given with thd; expected cu_seqlens_{side} instead")
    if seqlens is not None and cu_seqlens is not None:
        raise ValueError(f"seqlens_{side} and cu_seqlens_{side} are both given; expected one")
    if padded is not None and not packed:
        raise ValueError(f"cu_seqlens_{side}_padded is given; expected it only with thd tokens")
    if seqlens is not None:
        seqlens = _as_int32(f"seqlens_{side}", seqlens, batch_size, device)
    if cu_seqlens is not None:
        cu_seqlens = _as_int32(f"cu_seqlens_{side}", cu_seqlens, batch_size + 1, device)
    if padded is not None:
        padded = _as_int32(f"cu_seqlens_{side}_padded", padded, batch_size + 1, device)
    if max_seqlen is not None:
        max_seqlen = as_integer(f"max_seqlen_{side}", max_seqlen, 0)
    if check:
        _check_values(given._replace(max_seqlen=max_seqlen), rows, packed)

    if cu_seqlens is None:
        return Sequences(None, seqlens, rows)
    if not packed:
        return Sequences(None, cu_seqlens.diff(), rows)
    if max_seqlen is None and is_mapped(cu_seqlens):  # Their values cannot be read.
        max_seqlen = rows
    if max_seqlen is None:
        max_seqlen = int(cu_seqlens.diff().max()) if batch_size else 0
    if padded is None or _same(given.cu_seqlens, given.cu_seqlens_padded):
        return Sequences(cu_seqlens, None, max_seqlen)
    return Sequences(padded, cu_seqlens.diff(), max_seqlen)


def _as_int32(name: str, tensor: Tensor, size: int, device: torch.device) -> Tensor:
    check_integer(name, tensor, device)
    if tensor.shape != (size,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{size}]")
    # Kernels assume a stride of 1 and, some of them, an address that is a multiple of 16.
    if tensor.dtype == torch.int32 and tensor.stride(0) == 1 and tensor.storage_offset() % 4 == 0:
        return tensor
    return tensor.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def _check_values(given: Given, rows: int, packed: bool) -> None:
    name = f"cu_seqlens_{given.side}"
    if given.cu_seqlens is not None:
        offsets = given.cu_seqlens.cpu().long()
        if offsets[0] != 0:
            raise ValueError(f"{name} starts at {int(offsets[0])}; expected 0")
        lengths = offsets.diff()
    elif given.seqlens is not None:
        name, lengths = f"seqlens_{given.side}", given.seqlens.cpu().long()
    else:
        return

    _refuse(lengths < 0, name, lengths, "offsets that never decrease and no negative length")
    if given.max_seqlen is not None:
        bound = f"at most max_seqlen_{given.side}={given.max_seqlen}"
        _refuse(lengths > given.max_seqlen, name, lengths, bound)
    if not packed:
        _refuse(lengths > rows, name, lengths, f"at most the {rows} that the tensor holds")
        return
    if given.cu_seqlens_padded is not None:
        name, offsets = f"{name}_padded", given.cu_seqlens_padded.cpu().long()
        _refuse(offsets.diff() < lengths, name, offsets.diff(), "room for its real length")
    if offsets[0] < 0 or offsets[-1] > rows:
        raise ValueError(
            f"{name} runs from {int(offsets[0])} to {int(offsets[-1])}; "
            f"expected it to stay within the buffer of {rows} tokens"
        )


def _refuse(wrong: Tensor, name: str, lengths: Tensor, expected: str) -> None:
    if wrong.any():
        index = int(wrong.nonzero()[0])
        raise ValueError(
            f"{name} gives sequence {index} a length of {int(lengths[index])}; expected {expected}"
        )


def _check_page_table(
    page_table: Tensor, given: Given, batch_size: int, device: torch.device
) -> None:
    check_integer("page_table", page_table, device)
    if page_table.dim() != 2 or page_table.size(0) != batch_size:
        raise ValueError(
            f"page_table has shape {list(page_table.shape)}; "
            f"expected [{batch_size}, pages per sequence]"
        )
    if not given.has_lengths:
        raise ValueError("page_table needs seqlens_kv, the number of cached keys per sequence")


def _check_pages(page_table: Tensor, lengths: Tensor, pages: Tensor) -> None:
    first_keys = torch.arange(page_table.size(1), device=page_table.device) * pages.size(1)
    used = page_table[first_keys < lengths[:, None]]
    wrong = used[(used < 0) | (used >= pages.size(0))]
    if wrong.numel():
        raise ValueError(f"page_table names page {int(wrong[0])}; k holds {pages.size(0)} pages")
