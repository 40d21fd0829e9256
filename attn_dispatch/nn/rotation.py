"""Finding each token's rotary angles, once for all layers, and rotating by them."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from attn_dispatch.core.chunks import Place
from attn_dispatch.core.errors import warn
from attn_dispatch.core.layout import from_rows
from attn_dispatch.core.tensors import check_integer, check_tensor
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.nn.packing import check_offsets, locate_tokens
from attn_dispatch.nn.per_step import once_per_step


class Tokens(NamedTuple):
    """The layout of the query or key tokens. `side` is the suffix of its arguments' names."""

    side: str
    qkv_format: str
    cu_seqlens: Tensor | None = None
    cu_seqlens_padded: Tensor | None = None
    max_seqlen: int | None = None
    start_positions: Tensor | None = None
    positions: Tensor | None = None
    """Each token's position, as [batch, rows]. `max_seqlen` bounds them."""

    def or_those_of(self, queries: "Tokens") -> "Tokens":
        """Default keys without offsets to the queries' arguments, as `attention()` does."""
        if self.cu_seqlens is not None:
            return self
        if self.cu_seqlens_padded is None:
            return queries
        return Tokens(
            self.side,
            self.qkv_format,
            queries.cu_seqlens,
            self.cu_seqlens_padded,
            queries.max_seqlen,
        )

    def lie_as(self, other: "Tokens") -> bool:
        same_starts = self.cu_seqlens_padded is other.cu_seqlens_padded
        return same_starts and self.cu_seqlens is other.cu_seqlens


class Rotation(NamedTuple):
    angles: Tensor
    """These are [1 or batch, rows, d], or with `positions` a table of [length, d]."""
    positions: Tensor | None = None
    """A KV cache has these ready, as [batch, rows]."""


def rotation_of(
    name: str, angles: Any, x: Tensor, tokens: Tokens, place: Place, user: object = None
) -> Rotation:
    """Return the angles of x's tokens. The layers of a step share them, each as a `user`."""
    _check_angles(name, angles, x)
    if tokens.positions is not None:
        table = angles[:, 0, 0]
        _check_positions(name, table, tokens.positions, tokens.max_seqlen)
        return Rotation(table, tokens.positions)

    def make() -> Rotation:
        if tokens.qkv_format == "thd":
            return Rotation(_packed_rows(name, angles[:, 0, 0], x, tokens, place)[None])
        return Rotation(_dense_rows(name, angles[:, 0, 0], x, tokens, place))

    if user is None or is_traced():
        return make()
    tensors = angles, tokens.cu_seqlens, tokens.cu_seqlens_padded, tokens.start_positions
    longest = tokens.max_seqlen if isinstance(tokens.max_seqlen, int) else None
    options = tokens.qkv_format, x.shape[:-2], longest, place
    return once_per_step(user, tokens.side, tensors, options, make)


def turns_of(
    rotation: Rotation, qkv_format: str, dtype: torch.dtype, user: object = None
) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for a tensor of this format and dtype, to broadcast over it."""

    def make() -> tuple[Tensor, Tensor]:
        angles, positions = rotation
        chosen = angles if positions is None else nn.functional.embedding(positions, angles)
        chosen = from_rows(chosen[:, :, None], qkv_format)
        chosen = chosen.double() if dtype == torch.float64 else chosen.float()
        return chosen.cos(), chosen.sin()

    return once_per_step(user, "turns", rotation, (qkv_format, dtype), make)


def rotate(x: Tensor, turns: tuple[Tensor, Tensor], interleaved: bool) -> Tensor:
    """Rotate x in fp32 or wider, and round once to its dtype."""
    cos, sin = turns
    dim = cos.size(-1)
    if dim < x.size(-1):
        turned, rest = x.split((dim, x.size(-1) - dim), -1)
        return torch.cat((rotate(turned, turns, interleaved), rest), -1)
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = x.unflatten(-1, shape).unbind(axis)
    partners = torch.stack((-second, first), axis).flatten(-2)
    return torch.addcmul(x * cos, partners, sin).to(x.dtype)


def _dense_rows(name: str, table: Tensor, x: Tensor, tokens: Tokens, place: Place) -> Tensor:
    """Return the angles of a dense batch, as [1 or b, s, d]."""
    length, first = x.size(tokens.qkv_format.index("s")), tokens.start_positions
    if first is not None:
        _check_starts(first, x.size(tokens.qkv_format.index("b")), x.device)
        return _rows(name, table, first[:, None] + torch.arange(length, device=x.device), None)
    if place.ranks == 1:
        _check_reach(name, table, length)
        return table[None, :length].clone()  # The backward pass must not see a later write.
    if length % 2:
        raise ValueError(f"each rank has {length} tokens; expected two equal chunks")
    reach = length * place.ranks
    if tokens.cu_seqlens is not None and isinstance(tokens.max_seqlen, int):
        reach = min(reach, max(tokens.max_seqlen, 1))  # padding needs no angles of its own
    _check_reach(name, table, reach)
    positions = place.positions(torch.arange(length, device=x.device), length // 2)
    return table[None, positions.clamp(max=reach - 1)]


def _packed_rows(name: str, table: Tensor, x: Tensor, tokens: Tokens, place: Place) -> Tensor:
    padded, first = tokens.cu_seqlens_padded, tokens.start_positions
    offsets = check_offsets(tokens.side, tokens.cu_seqlens, padded, x.device)
    sequence, positions = locate_tokens(x.size(0), offsets, padded, place)
    if first is not None:
        _check_starts(first, offsets.size(0) - 1, x.device)
        positions = positions + torch.cat((first, first.new_zeros(1)))[sequence]
        return _rows(name, table, positions, None)
    if place.ranks > 1 and x.is_cpu and not is_traced():  # so that all ranks raise, or none
        _check_reach(name, table, max(offsets.diff().tolist(), default=0))
    is_known = isinstance(tokens.max_seqlen, int) and not is_traced()
    bound = min(cast(int, tokens.max_seqlen), x.size(0) * place.ranks) if is_known else None
    return _rows(name, table, positions, bound)


def _rows(name: str, table: Tensor, positions: Tensor, bound: int | None) -> Tensor:
    _check_positions(name, table, positions, bound)
    return nn.functional.embedding(positions, table)


def _check_positions(name: str, table: Tensor, positions: Tensor, bound: int | None) -> None:
    """Check the range. On a GPU with no bound, or in a graph, the kernel that reads does that."""
    if not is_traced() and positions.numel():
        if positions.is_cpu:
            _check_reach(name, table, int(positions.max()) + 1)
        elif bound is not None:
            _check_reach(name, table, bound)


def _check_reach(name: str, table: Tensor, needed: int) -> None:
    if table.size(0) < needed:
        raise ValueError(f"{name} holds {table.size(0)} positions; expected at least {needed}")


def _check_angles(name: str, angles: Any, x: Tensor) -> None:
    check_tensor(name, angles, x.device)
    if not angles.is_floating_point():
        raise TypeError(f"{name} has dtype {angles.dtype}; expected floating-point angles")
    if angles.element_size() < 4:
        warn(
            f"{name} has dtype {angles.dtype}, which cannot tell far positions apart; keep it in "
            "fp32. FSDP's mixed precision casts it unless given cast_forward_inputs=False",
            stacklevel=1,
        )
    shaped = angles.dim() == 4 and angles.shape[1:3] == (1, 1)
    if not shaped or angles.size(3) % 2 or not 0 < angles.size(3) <= x.size(-1):
        raise ValueError(
            f"{name} has shape {list(angles.shape)}; expected angles (not cosines and sines) as "
            f"[s, 1, 1, d], with d even and at most the head size, {x.size(-1)}"
        )


def _check_starts(first: Any, batch_size: int, device: torch.device) -> None:
    check_integer("start_positions", first, device)
    if first.shape != (batch_size,):
        raise ValueError(f"start_positions has shape {list(first.shape)}; expected [{batch_size}]")
    if first.is_cpu and not is_traced() and (first < 0).any():
        raise ValueError(f"start_positions holds {int(first.min())}; expected at least 0")
