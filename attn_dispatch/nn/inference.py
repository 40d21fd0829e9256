"""`InferenceParams`: the KV cache of a model's layers, and the current decoding step."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.errors import as_flag, as_integer, check_choice
from attn_dispatch.core.layout import FORMATS
from attn_dispatch.core.params import DTYPES, FP8_DTYPES
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.nn.kv_cache import Descales, KVCache
from attn_dispatch.nn.page_pool import PagePool
from attn_dispatch.nn.stores import Heads
from attn_dispatch.nn.te_arguments import refuse_unsupported

PAGE_SIZES = tuple(2**power for power in range(9))
_SLOT_MULTIPLE = 16
Descale = float | Tensor | Mapping[int, float | Tensor]


class InferenceParams:
    """A KV cache for the attention modules, contiguous or paged; see docs/inference.md.

    Call `pre_step` once per step, then pass this as `inference_params` to every layer. With an FP8
    `dtype`, keys and values are divided by `k_descale` and `v_descale` and rounded as they are
    stored. Each is a number, a tensor [num_heads_kv], or a mapping from layer numbers to those.

    With `is_latent`, only the keys are stored, and the values are their first `head_dim_v` columns.
    """

    is_latent = False  # for the pickles of earlier releases

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        *,
        k_descale: Descale | None = None,
        v_descale: Descale | None = None,
        is_latent: bool = False,
        **te_arguments: Any,
    ) -> None:
        refuse_unsupported(type(self).__name__, te_arguments)
        self.max_batch_size = sequences = as_integer("max_batch_size", max_batch_size, 1)
        self.max_sequence_length = length = as_integer(
            "max_sequence_length", max_sequence_length, 1
        )
        self.num_heads_kv = as_integer("num_heads_kv", num_heads_kv, 1)
        self.head_dim_k = as_integer("head_dim_k", head_dim_k, 1)
        self.head_dim_v = as_integer(
            "head_dim_v", head_dim_k if head_dim_v is None else head_dim_v, 1
        )
        check_choice("dtype", dtype, DTYPES)
        check_choice("qkv_format", qkv_format, FORMATS)
        self.dtype, self.qkv_format, self.max_ctx_len = dtype, qkv_format, max_ctx_len
        self.is_paged = bool(as_flag("is_paged", is_paged))
        self.is_latent = bool(as_flag("is_latent", is_latent))
        if self.is_latent:
            self._check_latent(v_descale)
        descales = {
            "k_descale": self._as_descales("k_descale", k_descale),
            "v_descale": self._as_descales("v_descale", v_descale),
        }

        self.page_size = self.total_num_pages = None
        if self.is_paged:
            check_choice("page_size", page_size, PAGE_SIZES)
            self.page_size = size = as_integer("page_size", page_size, 1)
            pages = sequences * -(-length // size) if total_num_pages is None else total_num_pages
            self.total_num_pages = pages = as_integer("total_num_pages", pages, 1)
        else:
            # Each sequence gets one page, so that sequences change their order without being moved.
            size, pages = -(-length // _SLOT_MULTIPLE) * _SLOT_MULTIPLE, sequences
        heads = Heads(self.num_heads_kv, self.head_dim_k, self.head_dim_v)
        pool = PagePool(pages, size, sequences, length)
        self._cache = KVCache(pool, heads, dtype, descales, self.is_latent)

    @property
    def sequences(self) -> dict[Hashable, int]:
        """Each sequence's length, with this step's tokens, in the order of the batch."""
        return dict(self._cache.pool.lengths)

    @property
    def num_free_pages(self) -> int:
        """The number of free pages. A contiguous cache has one page per sequence with tokens."""
        pool = self._cache.pool
        if self.is_paged:
            return len(pool.free_pages)
        # A fork is yet to be copied to a slot of its own, but no other sequence can have that slot.
        return pool.pages - sum(map(bool, pool.lengths.values()))

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Name the rows of the next batch, in order, as {sequence id: number of new tokens}.

        A new id starts a sequence, and one that is left out is finished and freed. With 0 tokens a
        sequence waits.

        Raises:
            CacheFullError: The step does not fit. Nothing has changed.
        """
        self._cache.advance(step_dict)

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Start the sequence `child` with all tokens of `parent`, and end the step.

        The two share their pages, and `pre_step` copies one only when it is about to be written.
        Like any sequence, the child is finished if the next step leaves it out.

        Raises:
            CacheFullError: The cache has `max_batch_size` sequences. Nothing has changed.
        """
        self._cache.fork(parent, child)

    def rewind(self, tokens: Mapping[Any, int]) -> None:
        """Drop the last tokens of some sequences, as {sequence id: number}, and end the step.

        Use it to take back rejected draft tokens, or pass `pre_step`'s argument to undo a failed
        step.
        """
        self._cache.rewind(tokens)

    def reset(self) -> None:
        """Finish all sequences. The memory is kept, and an interrupted update is repaired."""
        self._cache.reset()

    def allocate_memory(self, layer_number: int, device: torch.device | str | None = None) -> None:
        """Allocate a layer's cache before its first call, by default on the GPU if any."""
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        layer = as_integer("layer_number", layer_number, 0)
        self._cache.allocate(layer, torch.empty(0, device=device).device)

    def positions(self, tokens: Tensor, qkv_format: str | None = None) -> Tensor:
        """Return the positions of this step's tokens in their sequences, and 0 for padding.

        `tokens` starts with the axes [b, s], or [s, b] for sbhd and [t] for thd. The result has
        just those axes, and can index a position embedding.
        """
        check_tensor("tokens", tokens)
        qkv_format = self.qkv_format if qkv_format is None else qkv_format
        check_choice("qkv_format", qkv_format, FORMATS)
        return self._cache.positions(tokens, qkv_format).long()

    def _check_latent(self, v_descale: Descale | None) -> None:
        # Equal sizes would admit `MultiheadAttention`, whose values compiled code would ignore.
        if self.head_dim_v >= self.head_dim_k:
            raise ValueError(
                f"head_dim_v is {self.head_dim_v}; with is_latent=True the values are the first "
                f"columns of the keys, so expected less than head_dim_k={self.head_dim_k}"
            )
        if v_descale is not None:
            raise ValueError("v_descale is given; with is_latent=True the values use k_descale")

    def _as_descales(self, name: str, given: Descale | None) -> Descales:
        if self.dtype not in FP8_DTYPES:
            if given is not None:
                raise ValueError(
                    f"{name} is given for a cache in {self.dtype}; expected an FP8 one"
                )
            return None
        if isinstance(given, Mapping):
            return {layer: self._as_descale(f"{name}[{layer}]", x) for layer, x in given.items()}
        return self._as_descale(name, 1.0 if given is None else given)

    def _as_descale(self, name: str, given: Any) -> Tensor:
        if isinstance(given, bool) or not isinstance(given, (int, float, Tensor)):
            raise TypeError(f"{name} is a {type(given).__name__}; expected a number or a tensor")
        descale = torch.as_tensor(given, device="cpu").detach().to(torch.float32, copy=True)
        is_positive = bool((descale.isfinite() & (descale > 0)).all())
        if descale.shape not in ((), (1,), (self.num_heads_kv,)) or not is_positive:
            raise ValueError(
                f"{name} is {given}; expected a positive number, or {self.num_heads_kv} of them"
            )
        return descale.reshape(-1)

    def __repr__(self) -> str:
        names = "max_batch_size", "max_sequence_length", "dtype", "page_size", "total_num_pages"
        fields = (f"{name}={getattr(self, name)}" for name in names if getattr(self, name))
        return f"InferenceParams({', '.join(fields)}, {len(self.sequences)} sequences)"


def cache_of(inference_params: Any) -> KVCache | None:
    if inference_params is None:
        return None
    if not isinstance(inference_params, InferenceParams):
        raise ValueError(f"inference_params is {inference_params!r}; expected InferenceParams")
    return inference_params._cache
