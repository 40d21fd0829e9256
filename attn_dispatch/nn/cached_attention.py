"""Attention with a KV cache: store the new keys and values, then attend over all of them."""

from itertools import accumulate
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.core.errors import as_integer
from attn_dispatch.core.layout import to_rows
from attn_dispatch.core.params import FP8_DTYPES
from attn_dispatch.core.plain import is_plain
from attn_dispatch.core.precision import autocast_dtype, cast_operand
from attn_dispatch.core.request import DIFFERENTIABLE, Request, amended, trained_in
from attn_dispatch.core.tensors import as_rows, check_integer, check_tensor, is_padding_mask
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.functional import attend
from attn_dispatch.nn.kv_cache import KVCache
from attn_dispatch.selection.scope import ScopeMemory

_NO_GRADIENTS = "a KV cache passes no gradients: generate under torch.no_grad()"


def attend_with_cache(
    request: Request, cache: KVCache, layer_number: int, caller: ScopeMemory
) -> Any:
    if not torch.is_grad_enabled():
        return attend(_over_cache(request, cache, layer_number, caller), caller)
    with torch.no_grad():
        result = attend(_over_cache(request, cache, layer_number, caller), caller)
    if not trained_in(request).anything:
        return result
    if is_traced():
        raise RuntimeError(_NO_GRADIENTS)
    out, *rest = result if isinstance(result, tuple) else (result,)
    captured = () if request.mods is None else request.mods.captured
    out = _NoGradients.apply(out, *(getattr(request, name) for name in DIFFERENTIABLE), *captured)
    return (out, *rest) if rest else out


def _over_cache(request: Request, cache: KVCache, layer: int, writer: object) -> Request:
    q, k, v = _operands(request, cache)
    _check_lengths(request, cache)
    mask, bias = request.attention_mask, request.bias
    if isinstance(mask, (tuple, list)) and len(mask) == 2:
        mask = mask[0], _over_all_keys("attention_mask[1]", mask[1], cache, "padding")
    elif mask is not None:
        mask = _over_all_keys("attention_mask", mask, cache, request.attn_mask_type)
    if bias is not None:
        bias = _over_all_keys("core_attention_bias", bias, cache)

    is_packed, is_causal = request.qkv_format == "thd", "causal" in request.attn_mask_type
    sequences, longest = _packed_sizes(request, cache) if is_packed else (k.size(0), None)
    cached = cache.write(layer, writer, k, v, sequences)
    return amended(
        request,
        q=q,
        k=cached.k,
        v=cached.v,
        k_descale=cached.k_descale,
        v_descale=cached.v_descale,
        page_table=cached.page_table,
        seqlens_q=cached.seqlens_q,
        cu_seqlens_q=cached.cu_seqlens_q,
        max_seqlen_q=longest,
        seqlens_kv=cached.seqlens_kv,
        seqlens_prefix=cached.seqlens_prefix,
        cu_seqlens_kv=None,
        cu_seqlens_q_padded=None,
        cu_seqlens_kv_padded=None,
        max_seqlen_kv=None,
        # Whichever corner a whole sequence is aligned to, its last tokens are at the bottom right.
        attn_mask_type="causal_bottom_right" if is_causal else request.attn_mask_type,
        bottom_right_diagonal=True,
        attention_mask=mask,
        bias=bias,
    )


def _packed_sizes(request: Request, cache: KVCache) -> tuple[int, int]:
    """Return the number of sequences, and an upper bound on the new tokens of each."""
    tokens, most = request.q.size(0), cache.pool.max_sequences
    longest = cache.most_new if request.max_seqlen_q is None else request.max_seqlen_q
    if request.cu_seqlens_q is not None:
        return request.cu_seqlens_q.size(0) - 1, longest
    if _has_batch_axis(request):
        return len(cache.step.new), longest
    if is_traced():
        return most, longest
    # A CUDA graph may be replayed with more sequences than this step has.
    return max(len(cache.step.new), min(most, tokens) if request.q.is_cuda else 0), longest


def _operands(request: Request, cache: KVCache) -> tuple[Tensor, Tensor, Tensor]:
    """Validate q, k and v. Return q in its format, and k and v as the cache stores them.

    The module has seen that they are dense tensors with its own heads.
    """
    q, k, v, axes = request.q, request.k, request.v, request.qkv_format
    if cache.is_latent:
        _check_latent(k, v)  # before autocast, which would copy each by itself
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = cast_operand(q, dtype), cast_operand(k, dtype), cast_operand(v, dtype)
    if not _are_usual(q, k, v, axes, cache):
        _check_operands(q, k, v, axes, cache)
    return (q, k, v) if axes in ("bshd", "thd") else (q, to_rows(k, axes), to_rows(v, axes))


def _check_latent(k: Tensor, v: Tensor) -> None:
    """Refuse values that a latent cache would ignore. Compiled code can go only by their size."""
    if v.size(-1) >= k.size(-1) or not (is_traced() or _may_be_view(v, k)):
        raise ValueError(
            "value_layer is not a view of key_layer's first columns; with is_latent=True expected "
            "key_layer[..., :head_dim_v], which MultiheadAttention and TransformerLayer never pass"
        )


def _may_be_view(v: Tensor, k: Tensor) -> bool:
    """Tell whether v starts where k does and has its strides, unless neither has an address."""
    if private.is_in_func_transform() or not v.numel():
        return True
    if not (is_plain(k) and is_plain(v)):
        return not is_plain(k) and not is_plain(v)
    if v.data_ptr() != k.data_ptr() or v.dtype != k.dtype:
        return False
    of_k, of_v = k.stride(), v.stride()
    return of_k == of_v or all(n == 1 or of_k[at] == of_v[at] for at, n in enumerate(v.shape))


def _are_usual(q: Tensor, k: Tensor, v: Tensor, axes: str, cache: KVCache) -> bool:
    """Tell in a few comparisons that `_check_operands` would find no fault."""
    of_q, of_k, of_v = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    return (
        axes != "bhsd"
        and of_q[:-2] == of_k[:-2] == of_v[:-2]
        and (*of_k[-2:], of_v[-1]) == tuple(cache.heads)
        and q.dtype == k.dtype == v.dtype == cache.dtype not in FP8_DTYPES
        and q.device == k.device == v.device
    )


def _check_operands(q: Tensor, k: Tensor, v: Tensor, axes: str, cache: KVCache) -> None:
    check_tensor("key_layer", k, q.device)
    check_tensor("value_layer", v, q.device)
    queries, keys, values = as_rows(q, k, v, axes, paged=False)
    if queries.size(1) != keys.size(1):
        raise ValueError(
            f"query_layer has {queries.size(1)} tokens and key_layer has {keys.size(1)}; "
            "with inference_params expected only the step's new tokens in both"
        )
    sizes = keys.size(2), keys.size(3), values.size(3)
    if sizes != tuple(cache.heads):
        raise ValueError(
            f"the layer's (num_heads_kv, head_dim_k, head_dim_v) are {sizes}; "
            f"inference_params was made for {tuple(cache.heads)}"
        )
    if k.dtype in FP8_DTYPES or cache.dtype not in (k.dtype, *FP8_DTYPES):
        raise TypeError(
            f"the keys have dtype {k.dtype} and inference_params has {cache.dtype}; expected keys "
            "of 16 bits or more, and a cache in their dtype (under autocast, autocast's) or in FP8"
        )


def _check_lengths(request: Request, cache: KVCache) -> None:
    """Check any lengths that a call passes, as TransformerEngine allows, against `pre_step`'s."""
    for side, offsets, padded in (
        ("q", request.cu_seqlens_q, request.cu_seqlens_q_padded),
        ("kv", request.cu_seqlens_kv, request.cu_seqlens_kv_padded),
    ):
        if padded is not None and padded is not offsets:
            raise ValueError(f"cu_seqlens_{side}_padded is given; a KV cache takes no gaps")
        if offsets is not None:
            _check_offsets(f"cu_seqlens_{side}", offsets, request.q.device, cache)
    if request.max_seqlen_q is not None and not is_traced():
        as_integer("max_seqlen_q", request.max_seqlen_q, cache.most_new)


def _check_offsets(name: str, offsets: Tensor, device: torch.device, cache: KVCache) -> None:
    check_integer(name, offsets, device)
    if is_traced():
        return
    step = cache.step
    spare = offsets.numel() - 1 - len(step.new)
    is_right = offsets.dim() == 1 and 0 <= spare <= cache.pool.max_sequences - len(step.new)
    if is_right and not offsets.is_cpu:
        return  # reading them would cost a sync
    options = [step.new] if name.endswith("q") else [step.new, step.total]
    sums = [[0, *accumulate([*lengths, *[0] * spare])] for lengths in options]
    if not is_right or offsets.tolist() not in sums:
        raise ValueError(f"{name} is {offsets.tolist()}; expected {sums[0]}, as pre_step named")


def _over_all_keys(name: str, pairs: Any, cache: KVCache, mask_type: str = "arbitrary") -> Any:
    """Pad a mask or bias to the cache's capacity. Its last axis counts positions from 0."""
    if not isinstance(pairs, Tensor) or not pairs.dim():
        return pairs
    # A padding mask of width 1 is the new token's alone, and would show earlier padding.
    if pairs.size(-1) == 1 and not is_padding_mask(pairs, mask_type):
        return pairs
    capacity = cache.pool.pages_for(cache.pool.max_length) * cache.pool.page_size
    if not is_traced() and pairs.size(-1) < cache.longest:
        raise ValueError(
            f"{name} has shape {list(pairs.shape)}; with inference_params expected its last axis "
            f"to cover the cached keys too, {cache.longest} in all"
        )
    return F.pad(pairs, (0, capacity - pairs.size(-1)))


def _has_batch_axis(request: Request) -> bool:
    has_slopes_each = isinstance(request.alibi_slopes, Tensor) and request.alibi_slopes.dim() == 2
    return has_slopes_each or request.bias is not None or request.attention_mask is not None


class _NoGradients(torch.autograd.Function):
    """An identity that raises in backward: a cached step may run in grad mode, but not train."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *_inputs: Tensor | None) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> NoReturn:
        raise RuntimeError(_NO_GRADIENTS)
