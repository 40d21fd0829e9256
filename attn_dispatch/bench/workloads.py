"""Benchmark workloads, and the `attention()` arguments that each stands for."""

from collections.abc import Callable
from itertools import accumulate
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from attn_dispatch.bench.masks import Causal, Mask, NamedMask, Size
from attn_dispatch.bench.score_mods import ScoreModName, score_mod_named
from attn_dispatch.core.fp8 import quantize_fp8
from attn_dispatch.core.memory import require_memory
from attn_dispatch.nn.dot_product import default_alibi_slopes
from attn_dispatch.selection.conditions import IS_NUMBER, Count, Record

_CPU_BATCH, _CPU_KV_HEADS, _CPU_GROUP, _CPU_SEQLEN = 2, 2, 2, 1024
_FEW_QUERIES = 16
_NOT_WITH_MODS = (
    *("window", "lengths", "packed", "prefix_docs", "bias", "alibi", "sinks", "softcap"),
    *("dropout", "cached", "page_size", "fp8"),
)
_EXCLUDED = {
    "page_size": ("lengths", "prefix_docs", "bias"),
    "fp8": ("lengths", "prefix_docs", "bias"),
    "packed": ("lengths", "cached", "page_size", "prefix_docs", "bias"),
    "cached": ("lengths",),
}


class Workload(Record):
    name: str
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    batch: Size = 1
    seqlen: Size = 1
    seqlen_kv: Size | None = None
    heads: Size
    kv_heads: Size | None = None
    head_dim: Size
    head_dim_v: Size | None = None
    train: bool = True
    causal: bool = True
    """Whether the mask is causal, aligned bottom right."""
    window: Annotated[Count, Field(lt=2**63)] | None = None
    """The number of keys visible before the query's own."""
    lengths: tuple[Size, ...] = ()
    """The number of valid tokens in each right-padded sequence."""
    packed: tuple[Size, ...] = ()
    """The lengths of the documents in one thd row."""
    prefix_docs: Count = 0
    """The number of documents in a dense mask, each causal with its first quarter visible."""
    bias: bool = False
    """Whether there is a trained [1, h, sq, skv] bias."""
    alibi: bool = False
    sinks: bool = False
    softcap: Annotated[float, Field(gt=0, allow_inf_nan=False), IS_NUMBER] | None = None
    dropout: Annotated[float, Field(ge=0, lt=1), IS_NUMBER] = 0.0
    cached: tuple[Size, ...] = ()
    """The number of valid keys in each sequence. All queries are valid."""
    page_size: Size | None = None
    """The page size, if keys and values lie in shuffled pages."""
    fp8: Literal["kv", "qkv"] | None = None
    """The tensors that are in e4m3."""
    mask: NamedMask | None = None
    """A `mask_mod`, whose block mask is built beforehand."""
    score_mod: ScoreModName | None = None

    @property
    def has_mods(self) -> bool:
        return bool(self.mask or self.score_mod)

    @property
    def mod_mask(self) -> Mask | None:
        """The mask that is given as a function. Beside a `score_mod`, a causal one is too."""
        return Causal() if self.score_mod and self.causal else self.mask

    @property
    def trains_table(self) -> bool:
        return self.train and self.score_mod == "trained_relative_bias"

    @property
    def rows(self) -> tuple[int, int]:
        """The numbers of rows of q and of k, per batch element."""
        rows = sum(self.packed) or self.seqlen
        return rows, self.seqlen_kv or rows

    @property
    def group(self) -> int:
        return self.heads // (self.kv_heads or self.heads)

    @property
    def is_decoding(self) -> bool:
        return not self.train and self.rows[0] <= _FEW_QUERIES

    def checked(self, spell: Callable[[str], str] = str) -> "Workload":
        """Check that the fields fit together. `spell` gives a field's name as users know it."""
        (rows, keys), lengths = self.rows, self.lengths or self.cached
        if self.heads % (self.kv_heads or self.heads):
            divisor = f"expected a divisor of {self.heads}"
            raise ValueError(f"{spell('kv_heads')} is {self.kv_heads}; {divisor}")
        if self.prefix_docs > rows:
            raise ValueError(
                f"{spell('prefix_docs')} is {self.prefix_docs}; expected at most {rows}"
            )
        if self.packed and self.batch > 1:
            raise ValueError(f"batch is {self.batch}; expected 1, as packed gives one row")
        if lengths and (len(lengths) != self.batch or max(lengths) > keys):
            name = spell("lengths" if self.lengths else "cached")
            expected = f"expected {self.batch} lengths, one per sequence, of at most {keys}"
            raise ValueError(f"{name} does not fit the batch: {expected}")
        for field, others in _EXCLUDED.items():
            for other in others:
                if getattr(self, field) and getattr(self, other):
                    raise ValueError(f"{spell(field)} does not go with {spell(other)}")
        for field in ("lengths", "packed", "prefix_docs", "mask", "score_mod"):
            if getattr(self, field) and rows != keys:
                raise ValueError(f"{spell(field)} needs as many keys as queries")
        if (self.page_size or self.fp8) and self.train:
            needed = spell("train = false")
            raise ValueError(f"{spell('page_size')} and {spell('fp8')} need {needed}")
        if self.packed and "seqlen" in self.model_fields_set and self.seqlen != rows:
            raise ValueError(f"seqlen is {self.seqlen}, but packed has {rows} tokens: leave it out")
        if self.has_mods:
            self._check_mods()
        return self

    def _check_mods(self) -> None:
        for other in _NOT_WITH_MODS:
            if getattr(self, other) != Workload.model_fields[other].default:
                raise ValueError(f"{'mask' if self.mask else 'score_mod'} does not go with {other}")
        if self.mask and self.causal:
            raise ValueError("mask needs causal = false, as it is the whole mask")
        if self.mask and (fitted := self.mask.fitted(self.seqlen)) != self.seqlen:
            raise ValueError(f"seqlen is {self.seqlen}, which does not fit the mask: try {fitted}")

    def flops(self) -> float:
        """Count the matmul FLOPs over visible pairs. The backward pass adds 2.5 times as many."""
        pairs = sum(self._visible_pairs(*size) for size in self._sizes())
        return 2 * pairs * self.heads * self._width() * (3.5 if self.train else 1)

    def cache_bytes(self) -> int:
        """Count the bytes of the keys and values that some query sees."""
        keys = sum(
            keys if self.window is None else min(keys, self.window + rows)
            for rows, keys in self._sizes()
        )
        size = 1 if self.fp8 else getattr(torch, self.dtype).itemsize
        return keys * self.heads // self.group * self._width() * size

    def input_bytes(self) -> int:
        """Count the bytes of q, k, v, the bias and the dense mask, as they are first made."""
        rows, keys = self.rows
        of_kv = keys * self.heads // self.group * self._width()
        elements = self.batch * (rows * self.heads * self.head_dim + of_kv)
        elements += self.heads * rows * keys * self.bias
        of_mask = self.batch * rows * keys * bool(self.prefix_docs)
        return elements * getattr(torch, self.dtype).itemsize + of_mask

    def most_pairs(self) -> int:
        """Count the pairs of a query and a key in the largest sequence, visible or not."""
        longest = max(self.packed or self.lengths, default=0)
        return longest**2 or self.seqlen * max(self.cached or self.rows[1:])

    def _width(self) -> int:
        return self.head_dim + (self.head_dim_v or self.head_dim)

    def _sizes(self) -> list[tuple[int, int]]:
        """Return the query length and key length of each sequence."""
        if self.cached:
            return [(self.seqlen, keys) for keys in self.cached]
        return [(n, n) for n in self.packed or self.lengths] or [self.rows] * self.batch

    def _visible_pairs(self, rows: int, keys: int) -> int:
        if self.mask:
            return self.mask.visible_pairs(rows)
        if self.prefix_docs:
            return int(self._prefix_docs_mask("cpu").sum())
        diagonal = torch.arange(rows) + keys - rows
        stop = diagonal + 1 if self.causal else torch.full_like(diagonal, keys)
        start = 0 if self.window is None else (diagonal - self.window).clamp(min=0)
        return int((stop - start).clamp(min=0).sum())

    def _prefix_docs_mask(self, device: torch.device | str) -> Tensor:
        i = torch.arange(self.seqlen, device=device)
        return prefix_docs_visible(i[:, None], i, self.seqlen // self.prefix_docs)

    def scaled_down(self) -> "Workload":
        """Return the same kind of call at a size that a CPU can time."""
        divisor = max(max(self.rows) // _CPU_SEQLEN, 1)
        kv_heads = _CPU_KV_HEADS * (1 if self.group > 1 else _CPU_GROUP)
        changes: dict[str, Any] = {
            "batch": min(self.batch, _CPU_BATCH),
            "heads": _CPU_KV_HEADS * _CPU_GROUP,
            "kv_heads": kv_heads,
            "lengths": tuple(max(n // divisor, 1) for n in self.lengths[:_CPU_BATCH]),
            "packed": tuple(max(n // divisor, 1) for n in self.packed),
            "cached": tuple(max(n // divisor, 1) for n in self.cached[:_CPU_BATCH]),
        }
        for name in ("seqlen", "seqlen_kv", "window"):
            if (size := getattr(self, name)) and (name != "seqlen" or size > _FEW_QUERIES):
                changes[name] = max(size // divisor, 1)
        if self.mask:
            changes["mask"] = mask = self.mask.scaled_down(divisor)
            changes["seqlen"] = mask.fitted(changes.get("seqlen", self.seqlen))
            changes["seqlen_kv"] = None
        return self.model_copy(update=changes)

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """Make seeded inputs for `attention()`, in bshd or thd."""
        require_memory(self.input_bytes(), device)
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            dtype = getattr(torch, self.dtype)
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        batch = () if self.packed else (self.batch,)
        (rows, keys), kv_heads = self.rows, self.kv_heads or self.heads
        arguments: dict[str, Any] = {
            "q": normal(*batch, rows, self.heads, self.head_dim),
            "k": normal(*batch, keys, kv_heads, self.head_dim),
            "v": normal(*batch, keys, kv_heads, self.head_dim_v or self.head_dim),
            "attn_mask_type": "causal_bottom_right" if self.causal else "no_mask",
            "window_size": None if self.window is None else (self.window, -1),
            "softcap": self.softcap,
        }
        if self.lengths:
            lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
            arguments |= {"seqlens_q": lengths, "seqlens_kv": lengths}
        if self.packed:
            offsets = torch.tensor([0, *accumulate(self.packed)], dtype=torch.int32, device=device)
            arguments |= {"qkv_format": "thd", "cu_seqlens_q": offsets}
            arguments["max_seqlen_q"] = max(self.packed)
        if self.prefix_docs:
            hidden = ~self._prefix_docs_mask(device)
            arguments["attention_mask"] = hidden.repeat(self.batch, 1, 1, 1)
        if self.bias:
            arguments["bias"] = normal(1, self.heads, rows, keys)
        if self.alibi:
            arguments["alibi_slopes"] = default_alibi_slopes(self.heads, torch.float32, device)
        if self.sinks:
            arguments["sinks"] = normal(self.heads)
        if self.score_mod:
            dtype = arguments["q"].dtype
            arguments["score_mod"] = score_mod_named(self.score_mod, self.heads, dtype, generator)
        if self.mod_mask:
            arguments["block_mask"] = self.mod_mask.block_mask(rows, self.heads, device)
            arguments["attn_mask_type"] = "no_mask"
        if self.cached or self.page_size:
            lengths = torch.tensor(self.cached or [keys] * self.batch, dtype=torch.int32)
            arguments["seqlens_kv"] = lengths.to(device)
        if self.page_size:
            arguments |= _in_pages(arguments, self.page_size, generator)
        for name in self.fp8 or "":
            arguments[name], arguments[f"{name}_descale"] = quantize_fp8(arguments[name])
        return arguments


def _in_pages(arguments: dict[str, Any], size: int, generator: torch.Generator) -> dict[str, Any]:
    k, v = (pad(arguments[x], (0, 0, 0, 0, 0, -arguments[x].size(1) % size)) for x in "kv")
    table = torch.randperm(k.size(0) * k.size(1) // size, generator=generator, device=k.device)
    pools = [x.view(-1, size, *x.shape[2:])[table.argsort()] for x in (k, v)]
    return {"k": pools[0], "v": pools[1], "page_table": table.view(k.size(0), -1).int()}


def prefix_docs_visible(i: Tensor, j: Tensor, size: int) -> Tensor:
    return (i // size == j // size) & ((j <= i) | (j % size < size // 4))
