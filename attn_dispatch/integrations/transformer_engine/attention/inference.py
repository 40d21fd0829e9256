"""`InferenceParams`, with the lengths that TransformerEngine's programs read from it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.integrations.transformer_engine.conventions import as_device, passed_on
from attn_dispatch.nn import inference
from attn_dispatch.nn.step_buffers import StepBuffers

__all__ = ["InferenceParams"]


class InferenceParams(inference.InferenceParams):
    """A KV cache for the attention modules. Further keywords are those of our own class.

    Its tensors of lengths are on the current GPU, and are filled up to `max_batch_size` with empty
    sequences. They describe the current step, so read them again after each `pre_step`.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: object = None,
        **options: Any,
    ) -> None:
        super().__init__(**passed_on(locals(), "options"), **options)
        self.input_qkv_format = qkv_format
        self._device = torch.empty(0, device=as_device()).device

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    @property
    def cu_seqlens_q(self) -> Tensor:
        """The running sums of the sequences' new tokens."""
        return self._buffers.new_offsets(self.max_batch_size)

    @property
    def cu_seqlens_kv(self) -> Tensor:
        """The running sums of the sequences' lengths, with their new tokens."""
        lengths = self._buffers.total_lengths(self.max_batch_size)
        return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))

    def get_seqlens_pre_step(self) -> Tensor:
        """Return each sequence's length before this step, as `start_positions` takes it."""
        buffers, sequences = self._buffers, self.max_batch_size
        return buffers.total_lengths(sequences) - buffers.new_lengths(sequences)

    @property
    def _buffers(self) -> StepBuffers:
        return self._cache.buffers_on(self._device)
