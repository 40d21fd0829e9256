"""Rotary position embeddings: the table of angles, and the function that applies it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from attn_dispatch.core.chunks import Place
from attn_dispatch.core.errors import as_finite, as_integer, check_choice, warn
from attn_dispatch.core.layout import FORMATS
from attn_dispatch.core.plain import writable
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.nn.heads import rotated
from attn_dispatch.nn.rotation import Tokens, rotation_of
from attn_dispatch.nn.te_arguments import refuse_unsupported

_NARROW_DTYPES = (torch.bfloat16, torch.float16)
_ROUNDED = (
    "{} has been rounded to 16 bits or fewer, which puts far positions off by whole radians. "
    "Keep it in fp32, or restore it with reset_parameters() and then rescale it if need be"
)


class RotaryPositionEmbedding(nn.Module):
    """A module that makes the angles which the attention modules take as `rotary_pos_emb`.

    `interleaved` must agree with their `rotary_pos_interleaved`. To rescale the frequencies, as
    Llama 3 does, write to the buffer `inv_freq`, after any `to_empty` or `reset_parameters`.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < as_finite("rotary_percent", rotary_percent) <= 1:
            raise ValueError(f"rotary_percent is {rotary_percent}; expected above 0, at most 1")
        factor, trained_length = seq_len_interpolation_factor, pretrained_max_position_embeddings
        for name, value in (("rotary_base", rotary_base), ("seq_len_interpolation_factor", factor)):
            if value is not None and as_finite(name, value) <= 0:
                raise ValueError(f"{name} is {value}; expected a positive number")
        if trained_length is not None:
            as_integer("pretrained_max_position_embeddings", trained_length, 1)
        elif factor not in (None, 1):
            warn(
                "as in TransformerEngine, seq_len_interpolation_factor has no effect without "
                "pretrained_max_position_embeddings",
                stacklevel=2,
            )
        self.dim = as_integer(
            "dim * rotary_percent", int(as_integer("dim", dim, 1) * rotary_percent), 2
        )
        self.seq_len_interpolation_factor = factor
        self.pretrained_max_position_embeddings = trained_length
        self.rotary_base, self.interleaved = rotary_base, interleaved
        self.register_buffer("inv_freq", writable(self._frequencies(None)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.inv_freq = writable(self.inv_freq)

    def reset_parameters(self) -> None:
        """Restore the default frequencies in fp32, as after a move from the meta device."""
        if self.inv_freq.element_size() < 4:
            self.inv_freq = writable(self.inv_freq.float())
        self.inv_freq.copy_(self._frequencies(self.inv_freq.device))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Return fp32 angles, [max_seq_len, 1, 1, dim], for the positions from `offset` on."""
        if not is_traced():
            max_seq_len = as_integer("max_seq_len", max_seq_len, 0)
        # The buffer may have been assigned, or cast by FSDP's buffer_dtype.
        if self.inv_freq.element_size() < 4:
            warn(_ROUNDED.format("inv_freq"), stacklevel=1)
        positions = (torch.arange(max_seq_len, device=self.inv_freq.device) + offset).float()
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions / (positions.new_full((), max_seq_len) / trained).clamp(
                min=factor
            )
        angles = positions[:, None] * self.inv_freq.float()
        return torch.stack((angles, angles), 2 if self.interleaved else 1).flatten(1)[:, None, None]

    def _frequencies(self, device: torch.device | None) -> Tensor:
        steps = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
        return 1.0 / self.rotary_base ** (steps / self.dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model's device but not its dtype: bf16 puts far angles off by whole turns."""
        before = self.inv_freq
        super()._apply(fn, recurse)
        device = self.inv_freq.device
        self.inv_freq = writable(self._frequencies(device) if before.is_meta else before.to(device))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Load `inv_freq`, undoing the rounding of a checkpoint that was cast as a whole."""
        given = state_dict.get(key := f"{prefix}inv_freq")
        if isinstance(given, Tensor) and given.is_floating_point():
            state_dict[key] = writable(self._unrounded(key, given))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _unrounded(self, key: str, given: Tensor) -> Tensor:
        """Return the frequencies that `given` was rounded from if they are known, or else warn."""
        is_narrow = given.element_size() < 4
        wide = given.float() if is_narrow else given
        if given.is_meta or is_traced() or given.shape != self.inv_freq.shape:
            return wide
        # The buffer comes first, as it may have been rescaled in the same way as the checkpoint's.
        known = [x for x in (self.inv_freq, self._frequencies(given.device)) if not x.is_meta]
        for exact in (x.to(given.device, torch.float32) for x in known if is_narrow):
            if torch.equal(exact.to(given.dtype).float(), wide) and not _looks_rounded(exact):
                return exact
        if _looks_rounded(wide):
            warn(_ROUNDED.format(key), stacklevel=1)
        return wide


def _looks_rounded(frequencies: Tensor) -> bool:
    """Tell whether all frequencies fit in 16 bits, as true ones do only if 0 or powers of 2."""
    mantissas = frequencies.detach().cpu().frexp().mantissa.abs()
    is_trivial = bool(((mantissas == 0) | (mantissas == 0.5)).all())
    rounded = (frequencies.to(dtype).to(frequencies.dtype) for dtype in _NARROW_DTYPES)
    return not is_trivial and any(torch.equal(x, frequencies) for x in rounded)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    cp_size: int = 1,
    cp_rank: int = 0,
    **te_arguments: Any,
) -> Tensor:
    """Rotate the leading part of each head of `t` by the angles `freqs`, [s, 1, 1, d].

    Each sequence starts at row 0 of the angles, or at its entry of `start_positions`, [b].
    With `cp_size`, `t` is the share of rank `cp_rank`, and `cu_seqlens` are the padded offsets of
    whole sequences. `fused` is TransformerEngine's, and changes nothing.
    """
    refuse_unsupported("apply_rotary_pos_emb", te_arguments)
    check_tensor("t", t)
    check_choice("tensor_format", tensor_format, FORMATS)
    if t.dim() != len(tensor_format):
        raise ValueError(f"t has shape {list(t.shape)}; expected format {tensor_format}")
    place = Place(as_integer("cp_rank", cp_rank, 0), as_integer("cp_size", cp_size, 1))
    if place.rank >= place.ranks:
        raise ValueError(f"cp_rank is {cp_rank}; expected less than cp_size ({cp_size})")
    if place.ranks > 1 and start_positions is not None:
        raise ValueError("start_positions is given; expected it only with cp_size=1")
    tokens = Tokens("", tensor_format, cu_seqlens, start_positions=start_positions)
    rotation = rotation_of("freqs", freqs, t, tokens, place)
    return rotated([t], rotation, tensor_format, bool(interleaved))[0]
