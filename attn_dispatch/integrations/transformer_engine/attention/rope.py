"""Rotary position embeddings, with TransformerEngine's device and positional order."""

from torch import Tensor

from attn_dispatch.integrations.transformer_engine.conventions import as_device, passed_on
from attn_dispatch.nn import rope

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]


class RotaryPositionEmbedding(rope.RotaryPositionEmbedding):
    """A module that makes the angles for `rotary_pos_emb`, on the current GPU if there is one."""

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__(**passed_on(locals()))
        # Unlike `to`, this also leaves the meta device. Our base keeps the frequencies.
        self.to_empty(device=as_device())

    def reset_parameters(self) -> None:
        """Restore the frequencies only if they are on the meta device or have been rounded.

        TransformerEngine's module has no such method, so programs that reset every module expect
        rescaled frequencies to stay.
        """
        if self.inv_freq.is_meta:
            self.to_empty(device=as_device())
        elif self.inv_freq.element_size() < 4:
            super().reset_parameters()


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotate the leading part of each head of `t` by the angles `freqs`, [s, 1, 1, d]."""
    options = tensor_format, start_positions, interleaved, fused, cu_seqlens
    return rope.apply_rotary_pos_emb(t, freqs, *options, cp_size=cp_size, cp_rank=cp_rank)
