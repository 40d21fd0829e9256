"""`Case`: one point in the space of calls, and the seeded tensors that stand for it."""

import random
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.layout import from_rows, to_rows

_HEADS = {"mha": (2, 2), "gqa": (6, 2), "mqa": (3, 1)}
_BATCH_SIZE = 4
_PAGE_SIZE = 16


class Case(NamedTuple):
    """The fields take the values of the traits of the same name."""

    qkv_dtype: str
    qkv_format: str
    sequences: str
    mask: str
    diagonal: str
    heads: str
    lengths: str
    head_dims: tuple[int, int]
    feature: str
    """One of the matrix's features, or "inference" for none."""
    storage: str
    seed: int

    @property
    def is_valid(self) -> bool:
        if (self.qkv_format == "thd") != self.sequences.startswith("packed"):
            return False
        if self.qkv_dtype.startswith("float8") and self.feature != "inference":
            return False
        if self.diagonal == "either" and self.mask != "none":
            return self.lengths == "equal" and self.feature != "paged"
        return (self.diagonal == "either") == (self.mask == "none")

    def __str__(self) -> str:
        return "-".join(map(str, (*self[:7], "x".join(map(str, self.head_dims)), *self[8:])))


STORAGES = ("contiguous", "sliced", "heads_outermost", "columns_outermost", "unaligned")


class Inputs(NamedTuple):
    arguments: dict[str, Any]
    grad_out: Tensor | None = None
    grad_lse: Tensor | None = None
    frozen: tuple[str, ...] = ()
    """The arguments that get no gradient."""


class _Side(NamedTuple):
    longest: int
    lengths: list[int]
    valid: Tensor
    """[batch, rows]"""
    arguments: dict[str, Any]
    """With {} in each name, for q or kv."""


def make_inputs(case: Case, device: torch.device, *, longest: int, filler: float) -> Inputs:
    """Sequences have up to `longest` tokens, and some have none. Unused rows hold `filler`."""
    return _Maker(case, device, longest, filler).inputs()


class _Maker:
    def __init__(self, case: Case, device: torch.device, longest: int, filler: float) -> None:
        self.case, self.device, self.filler = case, device, filler
        self.dtype = getattr(torch, case.qkv_dtype)
        self.random = random.Random(case.seed)
        self.generator = torch.Generator().manual_seed(case.seed)
        self.heads, self.heads_kv = _HEADS[case.heads]
        long = self.random.choice([longest, self.random.randint(longest // 2, longest)])
        short = self.random.randint(longest // 8, longest // 2 - 1)
        # Half a tile of keys is a trait of its own, which a case does not ask for.
        long, short = (size + (size % 128 == 64) for size in (long, short))
        self.queries = self._side(short if case.lengths == "more_keys" else long, packed_too=True)
        self.keys = self.queries
        if case.diagonal != "either" or case.lengths != "equal" or case.feature == "paged":
            rows = short if case.lengths == "more_queries" else long
            self.keys = self._side(rows, packed_too=case.feature != "paged")

    def inputs(self) -> Inputs:
        case, (dim_qk, dim_v) = self.case, self.case.head_dims
        arguments = {"qkv_format": case.qkv_format, **self._band(), **self._feature()}
        for side, name in ((self.queries, "q"), (self.keys, "kv")):
            arguments |= {key.format(name): value for key, value in side.arguments.items()}
        arguments["q"] = self._rows(self.queries, self.heads, dim_qk)
        if case.feature == "paged":
            arguments |= self._pages()
        else:
            arguments["k"] = self._rows(self.keys, self.heads_kv, dim_qk)
            arguments["v"] = self._rows(self.keys, self.heads_kv, dim_v)
        if self.dtype.itemsize == 1:
            arguments |= {f"{name}_descale": self._normal(self.heads_kv).abs() for name in "qkv"}
        if case.feature == "inference":
            return Inputs({**arguments, "return_lse": True})
        grad_lse = None
        if case.feature == "lse_grad":
            batch, rows = self.queries.valid.shape
            grad_lse = self._normal(batch, self.heads, rows)
            grad_lse = grad_lse[0] if case.qkv_format == "thd" else grad_lse
        frozen = (case.feature,) if case.feature in ("bias", "sinks") else ()
        return Inputs(arguments, self._rows(self.queries, self.heads, dim_v), grad_lse, frozen)

    def _side(self, longest: int, packed_too: bool) -> _Side:
        if self.case.sequences == "dense":
            valid = torch.ones(_BATCH_SIZE, longest, dtype=torch.bool)
            return _Side(longest, [longest] * _BATCH_SIZE, valid, {})
        lengths = [longest, 0, *(self.random.randint(1, longest) for _ in range(_BATCH_SIZE - 2))]
        self.random.shuffle(lengths)
        if self.case.sequences == "padded" or not packed_too:
            valid = torch.arange(longest) < torch.tensor(lengths)[:, None]
            return _Side(longest, lengths, valid, {"seqlens_{}": self._int32(lengths)})

        has_gaps = self.case.sequences == "packed_with_gaps"
        starts = [0, *accumulate(size + has_gaps * self.random.randint(0, 20) for size in lengths)]
        valid = torch.zeros(1, starts[-1] + self.random.randint(0, 9), dtype=torch.bool)
        for start, length in zip(starts, lengths, strict=False):
            valid[0, start : start + length] = True
        arguments = {
            "cu_seqlens_{}": self._int32([0, *accumulate(lengths)]),
            "max_seqlen_{}": longest,
        }
        if has_gaps:
            arguments["cu_seqlens_{}_padded"] = self._int32(starts)
        return _Side(longest, lengths, valid, arguments)

    def _band(self) -> dict[str, Any]:
        case, shortest = self.case, min(self.queries.longest, self.keys.longest)
        bottom_right = case.diagonal == "bottom_right"
        left, right = self.random.randint(0, shortest - 2), self.random.randint(1, shortest - 2)
        if case.mask == "none":
            return {}
        if case.mask == "window":
            window = self.random.choice([(left, right), (left, right), (-1, right), (left, -1)])
            return {"window_size": window, "bottom_right_diagonal": bottom_right}
        return {
            "attn_mask_type": "causal_bottom_right" if bottom_right else "causal",
            "window_size": (left, 0) if case.mask == "causal_window" else None,
        }

    def _feature(self) -> dict[str, Any]:
        scores = _BATCH_SIZE, self.heads, self.queries.longest, self.keys.longest
        broadcast = [self.random.choice([1, size, size]) for size in scores[:3]] + [scores[3]]
        match self.case.feature:
            case "deterministic":
                return {"deterministic": True}
            case "lse_grad":
                return {"return_lse": True}
            case "max_logit":
                return {"return_max_logit": True}
            case "sinks" | "sinks_grad":
                return {"sinks": self._normal(self.heads) * 3}
            case "softcap":
                return {"softcap": 2.0}
            case "dropout":
                return {"dropout_p": 0.25}
            case "alibi":
                return {
                    "alibi_slopes": self._normal(*scores[self.random.randint(0, 1) : 2]).abs() / 8
                }
            case "bias" | "bias_grad":
                return {"bias": self._normal(*broadcast).to(self.dtype)}
            case "arbitrary_mask":
                return {"attention_mask": self._normal(*broadcast[:2], *scores[2:]) > 0}
            case "padding_mask":
                pair = tuple(self._normal(_BATCH_SIZE, size) > 0.5 for size in scores[2:])
                return {"attention_mask": self.random.choice([pair, pair[1]])}
        return {}

    def _pages(self) -> dict[str, Any]:
        per_sequence = -(-self.keys.longest // _PAGE_SIZE)
        table = torch.randperm(_BATCH_SIZE * per_sequence, generator=self.generator)
        valid = torch.arange(per_sequence * _PAGE_SIZE) < torch.tensor(self.keys.lengths)[:, None]
        unused = ~valid.view(-1, _PAGE_SIZE, 1, 1)[table.argsort()].to(self.device)
        k, v = (
            self._normal(len(table), _PAGE_SIZE, self.heads_kv, dim).masked_fill(
                unused, self.filler
            )
            for dim in self.case.head_dims
        )
        return {
            "k": k.to(self.dtype),
            "v": v.to(self.dtype),
            "page_table": table.view(_BATCH_SIZE, -1).to(self.device, torch.int32),
            "seqlens_kv": self._int32(self.keys.lengths),
        }

    def _rows(self, side: _Side, heads: int, dim: int) -> Tensor:
        values = self._normal(*side.valid.shape, heads, dim)
        values[~side.valid.to(self.device)] = self.filler
        return self._stored(from_rows(values, self.case.qkv_format).contiguous().to(self.dtype))

    def _stored(self, tensor: Tensor) -> Tensor:
        """The same values, laid out as the case says."""
        match self.case.storage:
            case "sliced":
                wide = tensor.new_zeros(*tensor.shape[:-2], 3 * tensor.size(-2), tensor.size(-1))
                return wide.chunk(3, dim=-2)[1].copy_(tensor)
            case "heads_outermost":
                rows = to_rows(tensor, self.case.qkv_format).movedim(2, 0).contiguous()
                return from_rows(rows.movedim(0, 2), self.case.qkv_format)
            case "columns_outermost":
                return tensor.mT.contiguous().mT
            case "unaligned":
                return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
        return tensor

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def _int32(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)
