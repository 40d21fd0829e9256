"""`Call`: a validated attention call, in the normal form that backends read."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.mods.recorded import Mods
from attn_dispatch.core.params import FP8_DTYPES, AttentionParams

MOST_SHARING_TOKENS = 16
"""A sequence with more new tokens has enough work for each key, and reads any prefix by itself."""


class Sequences(NamedTuple):
    """The location of the query or key sequences in a [batch, rows, ...] tensor."""

    starts: Tensor | None
    """For packed input, the int32 [b + 1] offsets: each sequence's first row, then the end."""
    used: Tensor | None
    """The int32 [b] sequence lengths, or None if every sequence fills its storage."""
    max_length: int

    def lengths(self, batch_size: int, device: torch.device) -> Tensor:
        if self.used is not None:
            return self.used
        if self.starts is not None:
            return self.starts.diff()
        return torch.full((batch_size,), self.max_length, dtype=torch.int32, device=device)


class Call(NamedTuple):
    """A validated attention call, with its parameters and tensors.

    q, k and v are [batch, rows, heads, dim] with any strides. Paged k and v hold pages.
    """

    params: AttentionParams
    scale: float
    """The softmax scale. It is positive, so kernels may take the row max before scaling."""
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    """The bias is 4-D and broadcasts to [b, h, sq, skv]."""
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    """The slopes are [1, h] or [b, h]."""
    hidden: Tensor | None = None
    """The arbitrary mask, True where hidden. It is 4-D and broadcasts to [b, h, sq, skv]."""
    padding_q: Tensor | None = None
    """The [b, sq] mask of padded queries. It needs `padding_kv`, and moves the diagonal."""
    padding_kv: Tensor | None = None
    starts_q: Tensor | None = None
    used_q: Tensor | None = None
    starts_kv: Tensor | None = None
    used_kv: Tensor | None = None
    page_table: Tensor | None = None
    q_descale: Tensor | None = None
    """Each descale is [1] or [h_kv]."""
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    seed: Tensor | None = None
    """The dropout seed: four random int64 values, new for each call and shared by both passes."""
    prefix_lengths: Tensor | None = None
    """The int32 [b] counts of leading keys that paged sequences are said to share.

    It is a hint that may be wrong or out of range, so no result may depend on its values.
    """
    captured: tuple[Tensor, ...] = ()
    """The tensors that the mods read. A new tensor field goes before this one."""
    mods: Mods | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The fields from q on, with the captured tensors in place of the last two."""
        return *self[2:-2], *self.captured

    @property
    def queries(self) -> Sequences:
        return Sequences(self.starts_q, self.used_q, min(self.params.max_seqlen_q, self.q.size(1)))

    @property
    def keys(self) -> Sequences:
        longest = self.params.max_seqlen_kv
        if self.page_table is None:
            longest = min(longest, self.k.size(1))
        return Sequences(self.starts_kv, self.used_kv, longest)

    @property
    def key_rows(self) -> torch.Size:
        """The [batch, rows] size of k, with each sequence's pages laid end to end."""
        if self.page_table is None:
            return self.k.shape[:2]
        return torch.Size((self.params.batch_size, self.params.max_seqlen_kv))

    def valid_ends(self) -> tuple[Tensor, Tensor]:
        """Return the int32 [b] ends of the queries and keys, which bottom-right masks align."""
        batch_size, device = self.params.batch_size, self.q.device
        ends = self.queries.lengths(batch_size, device), self.keys.lengths(batch_size, device)
        if self.padding_q is None or self.padding_kv is None:
            return ends
        return _after_last_valid(self.padding_q, ends[0]), _after_last_valid(
            self.padding_kv, ends[1]
        )

    def diagonal_offsets(self) -> Tensor | int:
        """Return o, a number or int32 [b], such that query i is on the diagonal at key i + o."""
        params = self.params
        if not params.band.bottom_right:
            return 0
        if not params.is_ragged and self.padding_q is None:
            return params.max_seqlen_kv - params.max_seqlen_q
        end_q, end_kv = self.valid_ends()
        return end_kv - end_q

    @property
    def has_block_mask(self) -> bool:
        """Whether the last captured tensor holds the states of the mask's blocks."""
        return self.mods is not None and bool(self.mods.block_size)

    @property
    def out_dtype(self) -> torch.dtype:
        return out_dtype(self.q)

    @property
    def lse_dtype(self) -> torch.dtype:
        return lse_dtype(self.q)

    def empty_lse(self) -> Tensor:
        batch, rows, heads, _ = self.q.shape
        return self.q.new_empty((batch, heads, rows), dtype=self.lse_dtype)


def out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in FP8_DTYPES else q.dtype


def lse_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _after_last_valid(padding: Tensor, lengths: Tensor) -> Tensor:
    ends = torch.arange(1, padding.size(1) + 1, dtype=torch.int32, device=padding.device)
    return (ends * (~padding & (ends <= lengths[:, None]))).amax(1)
