"""Seeded input tensors for a `Case`."""

import random
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.layout import from_rows, to_rows
from attn_dispatch.testing import mods
from attn_dispatch.testing.cases import BATCH_SIZE, HEADS, Case

_WHOLE_SEQUENCES = 0
_PAGE_SIZES = (1, 16, 48, 256, _WHOLE_SEQUENCES)
_FEW_QUERIES = 12
_SHARED_PAGE_SIZE = 16


class Inputs(NamedTuple):
    arguments: dict[str, Any]
    grad_out: Tensor | None = None
    grad_lse: Tensor | None = None
    frozen: tuple[str, ...] = ()
    """The arguments that get no gradient."""


class _Side(NamedTuple):
    longest: int
    lengths: list[int]
    starts: list[int] | None
    rows: int
    arguments: dict[str, Any]
    """The length arguments, with {} in each name in place of q or kv."""


def make_inputs(
    case: Case,
    device: torch.device,
    *,
    longest: int,
    filler: float,
    batch_size: int = BATCH_SIZE,
    draw: int = 0,
    shortest: int | None = None,
    turn: int = 0,
) -> Inputs:
    """Make the arguments and output gradients of a case's call.

    Sequences have up to `longest` tokens, and some have none. Unused rows hold `filler`. Another
    `draw` gives other lengths and values with the same options, so mostly the same kernels. With
    `shortest`, the two sides' lengths are not drawn, but are that and `longest`.

    Another `turn` keeps every size and stride, and so the plan. It gives other values, and moves
    the lengths and the padding to other sequences.
    """
    lengths = None if shortest is None else (longest, shortest)
    return _Maker(case, device, longest, filler, batch_size, draw, lengths, turn).inputs()


def _realistic(kind: str, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Make the unit normal q, k and v of a dense bshd call realistic. v gets a mean of 2."""
    q, k, v = (arguments[name].float().clone() for name in "qkv")
    v += 2
    if kind == "offset":
        q, k = q + 0.5, k + 1
    elif kind == "outliers":
        for tensor, factor in ((q, 4), (k, 4), (v, 30)):
            tensor[..., 3::32] *= factor
    else:  # the first key leads the others, which are nearly equal, by 8 in score
        q, k, scale = q / 4, k / 4, arguments.get("softmax_scale") or q.size(-1) ** -0.5
        q[..., 0], k[..., 0] = 8, 0
        k[:, 0, :, 0] = 1 / scale
    shaped = zip("qkv", (q, k, v), strict=True)
    return {name: tensor.to(arguments[name].dtype) for name, tensor in shaped}


class _Maker:
    def __init__(
        self,
        case: Case,
        device: torch.device,
        longest: int,
        filler: float,
        batch: int,
        draw: int,
        lengths: tuple[int, int] | None,
        turn: int,
    ) -> None:
        self.case, self.device, self.filler, self.batch_size = case, device, filler, batch
        self.has, self.dtype = case.features.__contains__, getattr(torch, case.qkv_dtype)
        self.form, self.random = random.Random(case.seed), random.Random(f"{case.seed} {draw}")
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32) + turn)
        self.turn = turn % batch
        self.heads, self.heads_kv = HEADS[case.heads]
        page_size = self.form.choice(_PAGE_SIZES) if self.has("paged") else 1
        page_size = _SHARED_PAGE_SIZE if self.has("shared_prefix") else page_size
        # Rounding the keys up to whole pages must not leave the queries with fewer.
        is_too_large = page_size > longest // 4 and case.lengths != "more_keys"
        self.page_size = 1 if is_too_large else page_size or 1
        long = self.random.choice([longest, self._between(longest // 2, longest)])
        short = self._between(longest // 8, longest // 2 - 1)
        if not draw:  # half a tile of keys is a trait of its own, which a case does not ask for
            long, short = (
                size + self.page_size * (self._in_pages(size) % 128 == 64) for size in (long, short)
            )
        if self.has("few_queries"):
            short = min(short, self._between(1 if draw else 3, _FEW_QUERIES))
        long, short = lengths or (long, short)
        self.queries = self._side(short if case.lengths == "more_keys" else long, is_paged=False)
        self.keys = self.queries
        if not case.shares_lengths:
            self.keys = self._side(
                short if case.lengths == "more_queries" else long, self.has("paged")
            )
        if page_size == _WHOLE_SEQUENCES:
            self.page_size = self.keys.longest
        self.scores = batch, self.heads, self.queries.longest, self.keys.longest

    def inputs(self) -> Inputs:
        case, (dim_qk, dim_v) = self.case, self.case.head_dims
        arguments = {"qkv_format": case.qkv_format, **self._band(), **self._modifiers()}
        for side, name in ((self.queries, "q"), (self.keys, "kv")):
            arguments |= {key.format(name): value for key, value in side.arguments.items()}
        padding_q = padding_kv = None
        if self.has("padding_mask"):
            padding_q, padding_kv = self._paddings()
            pair = padding_q, padding_kv
            arguments["attention_mask"] = padding_kv if padding_q is None else pair
        if self.has("arbitrary_mask"):
            arguments["attention_mask"] = self._arbitrary_mask()
        if self.has("score_mod"):
            arguments |= mods.score_arguments(self.form, self._normal, self.scores)
        if self.has("mask_mod"):
            is_built = self.has("block_mask")
            arguments |= mods.mask_arguments(self.form, self._normal, self.scores, is_built)

        live_q, live_kv = self._live(self.queries, padding_q), self._live(self.keys, padding_kv)
        arguments["q"] = self._rows(live_q, self.heads, dim_qk, self.dtype)
        if self.has("paged"):
            arguments |= self._pages(live_kv)
            if case.claims_a_prefix:
                halves = [self.keys.longest // 2] * self.batch_size
                arguments["seqlens_prefix"] = self._int32(halves)
        else:
            arguments["k"] = self._rows(live_kv, self.heads_kv, dim_qk, case.kv_dtype)
            arguments["v"] = self._rows(live_kv, self.heads_kv, dim_v, case.kv_dtype)
        if self.has("latent"):
            arguments["v"] = arguments["k"][..., :dim_v]
        if case.values != "normal":
            arguments |= _realistic(case.values, arguments)
        for name in "qkv":
            if arguments[name].element_size() == 1:
                per_head = self.has("descale_per_head") or (
                    name == "v" and self.form.random() < 0.5
                )
                arguments[f"{name}_descale"] = self._normal(*[self.heads_kv] * per_head).abs()
        if not self.has("is_training"):
            return Inputs(arguments)
        grad_lse = None
        if self.has("lse_grad"):
            grad_lse = self._normal(live_q.size(0), self.heads, live_q.size(1))
            grad_lse = grad_lse[0] if case.qkv_format == "thd" else grad_lse
        frozen = tuple(name for name in ("bias", "sinks") if not self.has(f"{name}_grad"))
        frozen += ("table",) * (not self.has("score_mod_grad"))
        grad_out = self._rows(live_q, self.heads, dim_v, self.dtype)
        return Inputs(arguments, grad_out, grad_lse, frozen)

    def _side(self, longest: int, is_paged: bool) -> _Side:
        if is_paged:
            longest = self._in_pages(longest)
        elif self.case.sequences == "dense":
            return _Side(longest, [longest] * self.batch_size, None, longest, {})
        least = longest * 3 // 4 if is_paged and self.has("shared_prefix") else 1
        lengths = [longest, 0, *(self._between(least, longest) for _ in range(self.batch_size))]
        lengths = self.random.sample(lengths[: self.batch_size], self.batch_size)
        lengths = lengths[self.turn :] + lengths[: self.turn]
        if self.case.sequences == "padded" or is_paged:
            return _Side(longest, lengths, None, longest, {"seqlens_{}": self._int32(lengths)})

        has_gaps = self.case.sequences == "packed_with_gaps"
        starts = [0, *accumulate(size + has_gaps * self.random.randint(0, 20) for size in lengths)]
        arguments = {
            "cu_seqlens_{}": self._int32([0, *accumulate(lengths)]),
            "max_seqlen_{}": longest,
        }
        if has_gaps:
            arguments["cu_seqlens_{}_padded"] = self._int32(starts)
        return _Side(longest, lengths, starts, starts[-1] + self.random.randint(0, 9), arguments)

    def _in_pages(self, length: int) -> int:
        return -(-length // self.page_size) * self.page_size

    def _live(self, side: _Side, padding: Tensor | None) -> Tensor:
        """Return [batch, rows], True for the rows that hold a token."""
        live = torch.arange(side.longest) < torch.tensor(side.lengths)[:, None]
        live = live if padding is None else live & ~padding.cpu()
        if side.starts is None:
            return live.to(self.device)
        packed = torch.zeros(1, side.rows, dtype=torch.bool)
        for start, length, row in zip(side.starts, side.lengths, live, strict=False):
            packed[0, start : start + length] = row[:length]
        return packed.to(self.device)

    def _band(self) -> dict[str, Any]:
        case, widest = self.case, max(min(self.scores[2:]) - 2, 0)
        bottom_right = case.diagonal == "bottom_right"
        left, right = self.random.randint(0, widest), self._between(1, widest)
        if self.has("few_queries") and bottom_right:
            left = self.random.randint(0, max(self.keys.longest - 2, 0))
        if case.mask.startswith("causal"):
            return {
                "attn_mask_type": "causal_bottom_right" if bottom_right else "causal",
                "window_size": (left, 0) if case.mask == "causal_window" else None,
            }
        window = self.form.choice([(left, right), (left, right), (-1, right), (left, -1)])
        window_size = window if case.mask == "window" else None
        return {"window_size": window_size, "bottom_right_diagonal": bottom_right}

    def _modifiers(self) -> dict[str, Any]:
        modifiers: dict[str, Any] = {
            "deterministic": self.has("deterministic") or None,
            "batch_invariant": self.has("batch_invariant"),
            "return_lse": self.has("lse_grad") or self.case.returns_plain_lse,
            "return_max_logit": self.has("max_logit"),
            "softcap": self.form.choice([2.0, 30.0]) if self.has("softcap") else None,
            "dropout_p": self.case.dropout_p,
        }
        if self.form.random() < 0.5:
            modifiers["softmax_scale"] = (
                self.form.uniform(0.5, 1.5) * self.case.head_dims[0] ** -0.5
            )
        if self.has("sinks"):
            modifiers["sinks"] = self._normal(self.heads) * 3
        if self.has("alibi"):
            shape = self.scores[not self.has("alibi_per_sequence") : 2]
            modifiers["alibi_slopes"] = self._normal(*shape).abs() / 8
        if self.has("bias"):
            bias = self._normal(*self._broadcast(self.case.bias_shape))
            modifiers["bias"] = self._strided(bias.to(self.case.bias_dtype))
        return modifiers

    def _broadcast(self, shape: str) -> list[int]:
        return [1 if axis == "1" else size for axis, size in zip(shape, self.scores, strict=True)]

    def _paddings(self) -> tuple[Tensor | None, Tensor]:
        """Draw (query, key) padding masks; the first may be None.

        They differ only if the lengths differ anyway, as two different masks may move the diagonal.
        """
        keys = self._padding(self.keys.longest)
        if self.form.random() < 0.4:
            return None, keys
        if self.case.shares_lengths or self.case.outline().is_square:
            return keys, keys
        return self._padding(self.queries.longest), keys

    def _padding(self, length: int) -> Tensor:
        """Draw a mask that pads each sequence on the left, on the right, or in holes."""
        masks = []
        for _ in range(self.batch_size):
            low, high = sorted(self.random.randint(0, length) for _ in range(2))
            at = torch.arange(length, device=self.device)
            parts = [at < low, at >= high, (low <= at) & (at < high), self._normal(length) > 1]
            masks.append(torch.stack(self.random.sample(parts, self.random.randint(1, 2))).any(0))
        return torch.stack(masks).roll(-self.turn, 0)

    def _arbitrary_mask(self) -> Tensor:
        """Draw a mask of hidden, visible and mixed blocks, so kernels meet each kind of tile."""
        shape = self._broadcast(self.form.choice(["11ss", "b1ss", "1hss", "bhss", "bh1s", "b1s1"]))
        if tuple(shape[1:3]) == (1, 1):  # With one query, that would be a padding mask.
            shape = self._broadcast("bhss")
        block = self.random.choice([32, 128, 160] if max(shape) > 128 else [16, 32, 64])
        levels = self._normal(*shape[:2], *(-(-size // block) for size in shape[2:]))
        levels = levels.round().clamp(-1, 1).repeat_interleave(block, 2).repeat_interleave(block, 3)
        return self._strided(self._normal(*shape) < 99 * levels[..., : shape[2], : shape[3]])

    def _pages(self, live: Tensor) -> dict[str, Any]:
        table = torch.randperm(live.numel() // self.page_size, generator=self.generator)
        unused = ~live.view(-1, self.page_size, 1, 1)[table.argsort().to(self.device)]
        k, v = (
            self._filled(unused, self.heads_kv, dim, self.case.kv_dtype)
            for dim in self.case.head_dims
        )
        table = table.view(self.batch_size, -1)
        if self.has("shared_prefix"):
            shared, fullest = table.size(1) // 2, self.keys.lengths.index(self.keys.longest)
            table[:, :shared] = table[fullest, :shared].clone()
        return {"k": k, "v": v, "page_table": table.to(self.device, torch.int32)}

    def _filled(self, unused: Tensor, heads: int, dim: int, dtype: torch.dtype) -> Tensor:
        values = self._normal(*unused.shape[:2], heads, dim).masked_fill(unused, self.filler)
        return values.clamp(max=min(torch.finfo(dtype).max, 1e30)).to(dtype)

    def _rows(self, live: Tensor, heads: int, dim: int, dtype: torch.dtype) -> Tensor:
        values = self._filled(~live[:, :, None, None], heads, dim, dtype)
        tensor = from_rows(values, self.case.qkv_format).contiguous()
        if self.case.storage == "heads_outermost":
            rows = to_rows(tensor, self.case.qkv_format).movedim(2, 0).contiguous()
            return from_rows(rows.movedim(0, 2), self.case.qkv_format)
        return self._strided(tensor)

    def _strided(self, tensor: Tensor) -> Tensor:
        """Return the same values in the case's memory layout."""
        match self.case.storage:
            case "sliced":
                wide = tensor.new_zeros(*tensor.shape[:-2], 3 * tensor.size(-2), tensor.size(-1))
                return wide.chunk(3, dim=-2)[1].copy_(tensor)
            case "columns_outermost":
                return tensor.mT.contiguous().mT
            case "unaligned":
                return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
        return tensor

    def _between(self, low: int, high: int) -> int:
        return self.random.randint(max(low, 1), max(high, 1))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def _int32(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)
