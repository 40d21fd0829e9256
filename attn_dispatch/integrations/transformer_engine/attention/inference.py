"""`InferenceParams`, with the lengths that TransformerEngine's programs read from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attn_dispatch.integrations.transformer_engine.conventions import as_device, passed_on
from attn_dispatch.nn import inference
from attn_dispatch.nn.step_buffers import staged, static_zeros

__all__ = ["InferenceParams"]


class InferenceParams(inference.InferenceParams):
    """A KV cache for the attention modules. Further keywords are those of our own class.

    Its tensors of lengths are on the current GPU, and are filled up to `max_batch_size` with empty
    sequences. `pre_step` writes them in place, so a program may keep them.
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
        self._lengths = static_zeros(
            3, self.max_batch_size + 1, dtype=torch.int32, device=as_device()
        )

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Name the rows of the next batch, in order, as {sequence id: number of new tokens}."""
        super().pre_step(step_dict)
        step, lengths = self._cache.step, np.zeros(self._lengths.shape, np.int32)
        count = len(step.new)
        lengths[:2, 1 : count + 1] = step.new, step.total
        lengths[2, :count] = lengths[1, 1 : count + 1] - lengths[0, 1 : count + 1]
        lengths[:2] = lengths[:2].cumsum(1)
        self._lengths.copy_(staged(lengths, self._lengths.device), non_blocking=True)

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    @property
    def cu_seqlens_q(self) -> Tensor:
        """The running sums of the sequences' new tokens."""
        return self._lengths[0]

    @property
    def cu_seqlens_kv(self) -> Tensor:
        """The running sums of the sequences' lengths, with their new tokens."""
        return self._lengths[1]

    def get_seqlens_pre_step(self) -> Tensor:
        """Return each sequence's length before this step, as `start_positions` takes it."""
        return self._lengths[2, :-1]
