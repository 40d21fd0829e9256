"""Benchmark workloads, and the `attention()` arguments that each stands for."""

from collections.abc import Callable
from itertools import accumulate
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from attn_dispatch.bench.masks import Causal, Mask, NamedMask, Size
from attn_dispatch.bench.pages import Pages
from attn_dispatch.bench.score_mods import ScoreModName, score_mod_named
from attn_dispatch.core.fp8 import quantize_fp8
from attn_dispatch.core.memory import require_memory
from attn_dispatch.nn.dot_product import default_alibi_slopes
from attn_dispatch.selection.conditions import IS_NUMBER, Count, Record

_CPU_BATCH, _CPU_KV_HEADS, _CPU_GROUP, _CPU_SEQLEN = 2, 2, 2, 1024
_CPU_SERVED_BATCH = 4
_FEW_QUERIES = 16
_NOT_WITH_MODS = (
    *("window", "lengths", "packed", "prefix_docs", "bias", "alibi", "sinks", "softcap"),
    *("dropout", "cached", "page_size", "fp8", "latent"),
)
_EXCLUDED = {
    "page_size": ("lengths", "prefix_docs", "bias"),
    "fp8": ("lengths", "prefix_docs", "bias"),
    "packed": ("lengths", "cached", "page_size", "prefix_docs", "bias"),
    "cached": ("lengths",),
    "latent": ("packed",),
}
_NEEDED = {
    "latent": ("head_dim_v",),
    "new_tokens": ("cached", "page_size"),
    "shared_prefix": ("page_size",),
    "shared_by": ("shared_prefix",),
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
    latent: bool = False
    """Whether v is a view of k's first `head_dim_v` columns, as in MLA decoding."""
    new_tokens: tuple[Size, ...] = ()
    """The number of queries of each sequence, packed in thd. `cached` counts their keys too."""
    shared_prefix: Count = 0
    """The number of leading keys that sequences read from the same pages."""
    shared_by: Size | None = None
    """The number of neighbouring sequences that share one prefix. By default all do."""
    batch_invariant: bool = False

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
        """The numbers of rows of q and of k, per batch element. Packed queries are one."""
        if self.new_tokens:
            return sum(self.new_tokens), self.seqlen_kv or max(self.cached, default=1)
        rows = sum(self.packed) or self.seqlen
        return rows, self.seqlen_kv or rows

    @property
    def group(self) -> int:
        return self.heads // (self.kv_heads or self.heads)

    @property
    def is_decoding(self) -> bool:
        return not self.train and max(self.new_tokens or self.rows[:1]) <= _FEW_QUERIES

    @property
    def pages(self) -> Pages:
        """The pages of the cache. A contiguous one counts as a page for each sequence."""
        lengths, size = [keys for _, keys in self.sizes()], self.page_size or self.rows[1]
        return Pages(size, lengths, self.shared_prefix, self.shared_by or self.batch)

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
        self._check_serving()
        return self

    def _check_serving(self) -> None:
        for field, others in _NEEDED.items():
            if getattr(self, field) and not all(getattr(self, other) for other in others):
                raise ValueError(f"{field} needs {' and '.join(others)}")
        if self.latent and self.train:
            raise ValueError("latent needs train = false")
        if self.latent and (self.head_dim_v or 0) > self.head_dim:
            raise ValueError(f"head_dim_v is {self.head_dim_v}; expected at most {self.head_dim}")
        if self.new_tokens and len(self.new_tokens) != self.batch:
            raise ValueError(f"new_tokens does not fit the batch: expected {self.batch} lengths")
        if self.new_tokens and self.seqlen != 1:
            raise ValueError("seqlen does not go with new_tokens")
        if self.shared_prefix % (self.page_size or 1):
            whole = f"expected whole pages of {self.page_size}"
            raise ValueError(f"shared_prefix is {self.shared_prefix}; {whole}")
        for rows, keys in self.sizes() if self.new_tokens or self.shared_prefix else ():
            if keys < self.shared_prefix + rows:
                raise ValueError(
                    f"a sequence has {keys} keys; expected at least {self.shared_prefix + rows}, "
                    "for its new tokens and any shared_prefix"
                )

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
        pairs = sum(self._visible_pairs(*size) for size in self.sizes())
        return 2 * pairs * self.heads * self._width() * (3.5 if self.train else 1)

    def cache_bytes(self) -> int:
        """Count the bytes of the keys and values that some query sees, each once."""
        own, shared = 0, [0] * self.pages.groups
        for index, (rows, keys) in enumerate(self.sizes()):
            seen = keys if self.window is None else min(keys, self.window + rows)
            of_prefix = max(seen - (keys - self.shared_prefix), 0)
            own += seen - of_prefix
            if of_prefix:
                group = index // (self.shared_by or self.batch)
                shared[group] = max(shared[group], of_prefix)
        size = 1 if self.fp8 else getattr(torch, self.dtype).itemsize
        return (own + sum(shared)) * self._stored_per_key() * size

    def input_bytes(self) -> int:
        """Count the bytes of q, k, v, the bias and the dense mask, as they are first made."""
        rows, keys = self.rows
        queries = rows if self.new_tokens else self.batch * rows
        stored = self.batch * keys
        if self.page_size and (self.cached or self.shared_prefix):
            stored = self.pages.in_use * self.page_size
        elements = queries * self.heads * self.head_dim + stored * self._stored_per_key()
        elements += self.heads * rows * keys * self.bias
        of_mask = self.batch * rows * keys * bool(self.prefix_docs)
        return elements * getattr(torch, self.dtype).itemsize + of_mask

    def most_pairs(self) -> int:
        """Count the pairs of a query and a key in the largest sequence, visible or not."""
        if self.new_tokens:
            return max(rows * keys for rows, keys in self.sizes())
        longest = max(self.packed or self.lengths, default=0)
        return longest**2 or self.seqlen * max(self.cached or self.rows[1:])

    def _width(self) -> int:
        return self.head_dim + (self.head_dim_v or self.head_dim)

    def _stored_per_key(self) -> int:
        return self.heads // self.group * (self.head_dim if self.latent else self._width())

    def sizes(self) -> list[tuple[int, int]]:
        """Return the query length and key length of each sequence."""
        if self.new_tokens:
            return list(zip(self.new_tokens, self.cached, strict=True))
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
        if self.latent:
            changes["kv_heads"] = 1
        if self.new_tokens or self.shared_prefix:
            changes |= self._step_scaled_down(divisor)
        return self.model_copy(update=changes)

    def _step_scaled_down(self, divisor: int) -> dict[str, Any]:
        """Keep enough sequences for a mix or for two groups, and a prefix of whole pages."""
        sizes, page = self.sizes()[:_CPU_SERVED_BATCH], self.pages.size
        prefix = -(-self.shared_prefix // divisor // page) * page
        queries = [min(rows, max(rows // divisor, _FEW_QUERIES)) for rows, _ in sizes]
        own = [(keys - self.shared_prefix) // divisor for _, keys in sizes]
        cached = tuple(prefix + max(pair) for pair in zip(queries, own, strict=True))
        return {
            "batch": len(sizes),
            "seqlen": 1 if self.new_tokens else queries[0],
            "seqlen_kv": max(cached),
            "new_tokens": tuple(queries) if self.new_tokens else (),
            "cached": cached,
            "shared_prefix": prefix,
            "shared_by": self.shared_by and min(self.shared_by, _CPU_SERVED_BATCH // 2),
        }

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """Make seeded inputs for `attention()`, in bshd or thd."""
        require_memory(self.input_bytes(), device)
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            dtype = getattr(torch, self.dtype)
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        lengths_q = self.packed or self.new_tokens
        batch = () if lengths_q else (self.batch,)
        (rows, keys), kv_heads = self.rows, self.kv_heads or self.heads
        slots = (self.pages.in_use, self.page_size) if self.page_size else (*batch, keys)
        arguments: dict[str, Any] = {
            "q": normal(*batch, rows, self.heads, self.head_dim),
            "k": normal(*slots, kv_heads, self.head_dim),
            "attn_mask_type": "causal_bottom_right" if self.causal else "no_mask",
            "window_size": None if self.window is None else (self.window, -1),
            "softcap": self.softcap,
        }
        if not self.latent:
            arguments["v"] = normal(*slots, kv_heads, self.head_dim_v or self.head_dim)
        if self.lengths:
            lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
            arguments |= {"seqlens_q": lengths, "seqlens_kv": lengths}
        if lengths_q:
            offsets = torch.tensor([0, *accumulate(lengths_q)], dtype=torch.int32, device=device)
            arguments |= {"qkv_format": "thd", "cu_seqlens_q": offsets}
            arguments["max_seqlen_q"] = max(lengths_q)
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
            arguments["page_table"] = self.pages.table(keys, generator)
        if self.shared_prefix:
            lengths = arguments["seqlens_kv"]
            arguments["seqlens_prefix"] = torch.full_like(lengths, self.shared_prefix)
        if self.batch_invariant:
            arguments["batch_invariant"] = True
        for name in arguments.keys() & set(self.fp8 or ""):
            arguments[name], arguments[f"{name}_descale"] = quantize_fp8(arguments[name])
        if self.latent:
            arguments["v"] = arguments["k"][..., : self.head_dim_v]
            if self.fp8:
                arguments["v_descale"] = arguments["k_descale"]
        return arguments


def prefix_docs_visible(i: Tensor, j: Tensor, size: int) -> Tensor:
    return (i // size == j // size) & ((j <= i) | (j % size < size // 4))
