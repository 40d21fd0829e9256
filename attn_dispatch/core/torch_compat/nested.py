"""What a jagged nested tensor knows of itself on the host."""

from typing import Any


def ragged_axis(tensor: Any) -> int:
    return tensor._ragged_idx


def known_longest(tensor: Any) -> int | None:
    """Return the length of the longest sequence, if finding it would cost no sync."""
    return getattr(tensor, "_maybe_max_seqlen", None)
