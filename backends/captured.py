"""The gradients of the tensors that a `score_mod` reads, which are summed in the LSE's dtype."""

from collections.abc import Sequence

from torch import Tensor

from attn_dispatch.core.call import Call


def new_sums(call: Call) -> list[Tensor | None]:
    """Return flat zeros for each captured tensor that is trained, and None for each other."""
    pairs = zip(call.captured, call.mods.trained if call.mods else (), strict=True)
    return [x.new_zeros(x.numel(), dtype=call.lse_dtype) if flag else None for x, flag in pairs]


def gradients(call: Call, sums: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    pairs = zip(call.captured, sums, strict=True)
    return tuple(None if total is None else total.view(x.shape).to(x.dtype) for x, total in pairs)
