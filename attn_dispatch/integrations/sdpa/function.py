"""PyTorch's `scaled_dot_product_attention`, translated to `attention()`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_dispatch.backends.unfused.derivatives import REPEATABLE_DROPOUT
from attn_dispatch.core.layout import unexpanded
from attn_dispatch.core.precision import autocast_dtype, cast_operand
from attn_dispatch.core.tensors import check_tensor, is_dtensor
from attn_dispatch.core.torch_compat import private
from attn_dispatch.core.torch_compat.autograd import in_backward
from attn_dispatch.core.torch_compat.nested import ragged_axis
from attn_dispatch.core.torch_compat.transforms import may_be_transformed
from attn_dispatch.core.tracing import is_exporting_to_onnx
from attn_dispatch.dispatch.jagged import is_jagged, with_values
from attn_dispatch.functional import attend
from attn_dispatch.integrations import SCOPES
from attn_dispatch.integrations.native import pytorchs_sdpa, takes_native_sdpa
from attn_dispatch.integrations.sdpa import arguments, plans, subclasses
from attn_dispatch.integrations.sdpa.arguments import Options, Shape
from attn_dispatch.selection.scope import may_be_recomputed
from attn_dispatch.selection.selector import force_of
from attn_dispatch.selection.settings import current_settings


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `torch.nn.functional.scaled_dot_product_attention` on the fastest backend.

    Args:
        query, key, value: [..., h, sq, d], [..., h, skv, d] and [..., h, skv, d_v]. The axes before
            the last two broadcast, and may be missing. They may be DTensors or nested tensors.
        attn_mask: Broadcasts to [..., h, sq, skv]. Boolean, where True means visible; or added to
            the scores; or a causal bias from `torch.nn.attention.bias`.
        dropout_p: The probability of dropping an attention weight, in training or not.
        is_causal: Query i sees the keys up to i. It applies together with a mask.
        scale: Defaults to 1 / sqrt(d).
        enable_gqa: The heads of key, and those of value, need only divide the query's.

    Raises:
        ValueError, TypeError: An argument is malformed.
        NotImplementedError: The mask is additive, and ATTN_DISPATCH_BATCH_INVARIANT is on.
        NoBackendError: The call is valid, but no backend that is allowed can serve it.
    """
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    may_repeat = type(query) is Tensor and _is_repeatable(dropout_p)
    if may_repeat and (out := plans.repeat(given)) is not None:
        return out
    if any(subclasses.overrides(x) for x in given[:4]):
        return subclasses.ask(given, scaled_dot_product_attention)
    if isinstance(query, Tensor) and query.is_nested:
        options = arguments.nested_options(
            query, key, value, attn_mask, dropout_p, is_causal, scale
        )
        return _attend_nested(query, key, value, options, enable_gqa)
    check: Any = check_tensor
    if type(query) is not Tensor and is_dtensor(query):
        if has_sharded_tokens(query) or _allows_only_math():
            return pytorchs_sdpa(*given[:-2], scale=scale, enable_gqa=enable_gqa)
        check = arguments.check_operand
    check("query", query)
    device = query.device
    check("key", key, device)
    check("value", value, device)
    leading = arguments.leading_shape(query, key, value, enable_gqa)
    mask_type, mask = arguments.split_mask(attn_mask, is_causal, query, key, leading)
    if (dtype := autocast_dtype(query)) is not None:
        query, key, value, mask = (cast_operand(x, dtype) for x in (query, key, value, mask))
    arguments.check_dtypes(query, key, value, mask)
    options = arguments.as_options(mask_type, dropout_p, scale)

    if takes_native_sdpa(device):
        return _attend_natively(
            query.expand(*leading, -1, -1), key, value, mask, options, enable_gqa
        )

    (*_, queries, dim), (*_, keys, dim_v) = query.shape, value.shape
    if options.dropout_p == 1 or dim_v == 0 or 0 in leading:
        return _zeros((*leading, queries, dim_v), query, key, value, mask)
    if dim == 0:
        query, key, may_repeat = F.pad(query, (0, 1)), F.pad(key, (0, 1)), False
    if mask_type == "causal" and not is_exporting_to_onnx() and keys > queries:
        # No query sees the other keys, and the flash kernels take a square. An ONNX graph would
        # not check that later sizes compare alike.
        key, value, may_repeat = key[..., :queries, :], value[..., :queries, :], False
        mask = None if mask is None else mask[..., :queries]
    if len(leading) == 2 and _is_ordinary(query.shape, key.shape, value.shape, leading):
        if may_repeat and plans.can_keep(given):
            return plans.attend_and_keep(given, (query, key, value, mask), options, dtype)
        return _attend(query, key, value, mask, options)
    query, key, value = _broadcast(query, key, value, leading)
    out = _attend_batches(query, key, value, mask, options)
    # PyTorch's result is contiguous for such shapes.
    return out.reshape(*leading, queries, dim_v).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    backend = _like_math(q) if options.dropout_p else None
    return attend(arguments.request_of(q, k, v, mask, options, backend), SCOPES)


def _is_repeatable(dropout_p: Any) -> bool:
    """Tell whether only its arguments and the selector's state decide what a call does."""
    if torch.compiler.is_compiling() or private.is_jit_tracing() or private.dispatch_mode_count():
        return False
    if may_be_transformed() or isinstance(dropout_p, Tensor) or not SCOPES.has_no_scope():
        return False
    return not (dropout_p and _allows_only_math())


def has_sharded_tokens(query: Any) -> bool:
    """PyTorch's context parallelism passes such DTensors, in an order that only it knows."""
    return any(placement.is_shard(query.dim() - 2) for placement in query.placements)


def _allows_only_math() -> bool:
    """Tell whether the program asks for SDPA's MATH backend, as it must for second derivatives.

    This is False where a recompute may follow, as that may run outside the `sdpa_kernel` block.
    """
    cuda = torch.backends.cuda
    if torch.compiler.is_compiling() or cuda.flash_sdp_enabled():
        return False
    allows_others = cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    return not (allows_others or may_be_recomputed() or in_backward())


def _like_math(q: Tensor) -> list[str] | None:
    """Name backends whose dropout has second derivatives, if the program may want those."""
    if not (q.is_cuda and _allows_only_math()) or force_of(None, settings := current_settings()):
        return None
    return [name for name in REPEATABLE_DROPOUT if name not in settings.disabled]


def _attend_nested(q: Any, k: Any, v: Any, options: Options, enable_gqa: bool) -> Tensor:
    is_causal, dropout_p, scale = options.mask_type == "causal", options.dropout_p, options.scale
    dense = partial(
        scaled_dot_product_attention,
        dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa,
    )  # fmt: skip
    if not is_jagged(q):  # The older, strided layout has no offsets.
        return torch.nested.as_nested_tensor(list(map(dense, q.unbind(), k.unbind(), v.unbind())))
    if q.dim() == 3:
        q, k, v = (x.unsqueeze(2).transpose(1, 2) for x in (q, k, v))
        return _attend_nested(q, k, v, options, enable_gqa).transpose(1, 2).flatten(2)
    if ragged_axis(q) == 1:  # It is one of the batch axes.
        return with_values(q, dense(q.values(), k.values(), v.values()))
    if q.size(1) != k.size(1) and k.size(1) != 1 and not enable_gqa:
        raise ValueError(f"key has {k.size(1)} heads; expected {q.size(1)}, or enable_gqa=True")
    if dropout_p == 1:
        return _attend(q, k, v, None, options._replace(dropout_p=0.0)) * 0
    return _attend(q, k, v, None, options)


def _attend_natively(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, enable_gqa: bool
) -> Tensor:
    """Call PyTorch's SDPA, with a dense mask unless a top-left causal mask is the only one.

    Its kernels know only that alignment, and not all of them take it together with a mask tensor.
    """
    is_causal = options.mask_type == "causal" and mask is None
    if mask is not None:
        mask = mask.reshape(mask.shape[-q.dim() :])
    if options.mask_type != "no_mask" and not is_causal:
        queries, keys = q.size(-2), k.size(-2)
        visible = q.new_ones(queries, keys, dtype=torch.bool)
        visible = visible.tril(0 if options.mask_type == "causal" else keys - queries)
        hidden = -torch.inf if mask is not None and mask.is_floating_point() else False
        mask = visible if mask is None else mask.where(visible, hidden)
    return pytorchs_sdpa(
        q, k, v, mask, options.dropout_p, is_causal, scale=options.scale, enable_gqa=enable_gqa
    )


def _is_ordinary(q: Shape, k: Shape, v: Shape, leading: Shape) -> bool:
    if not len(q) == len(k) == len(v):
        return False
    return q[0] == k[0] == v[0] and q[1] == leading[1] and k[1] == v[1]


def _broadcast(q: Tensor, k: Tensor, v: Tensor, leading: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Broadcast q, k and v to the same batch axes, at least one, with the fewest KV heads."""
    *batch, heads = arguments.with_axes(leading, 2)
    q, k, v = (x[None] if x.dim() == 2 else x for x in (q, k, v))
    fewer, more = min(k.size(-3), v.size(-3)), max(k.size(-3), v.size(-3))
    heads_kv = heads if more % fewer else more
    return _spread(q, batch, heads), _spread(k, batch, heads_kv), _spread(v, batch, heads_kv)


def _spread(x: Tensor, batch: list[int], heads: int) -> Tensor:
    if x.size(-3) != 1 and x.size(-3) != heads:
        x = x.repeat_interleave(heads // x.size(-3), -3)
    return x.expand(*batch, heads, -1, -1)


def _attend_batches(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    """Attend with the batch axes flattened, or loop if that would repeat the mask in memory."""
    batch = q.shape[:-3]
    if mask is not None and len(batch) > 1 and _varies_in_part(mask, batch):
        axis = _shortest_axis(batch)
        parts = (x.unbind(axis) for x in (q, k, v))
        masks = mask.unbind(axis) * (batch[axis] // mask.size(axis))
        calls = zip(*parts, masks, strict=True)
        return torch.stack([_attend_batches(q, k, v, m, options) for q, k, v, m in calls], axis)
    q, k, v = (x.flatten(0, -4) for x in (q, k, v))
    out = _attend(q, k, v, None if mask is None else mask.flatten(0, -4), options)
    return out.unflatten(0, batch)


def _varies_in_part(mask: Tensor, batch: Shape) -> bool:
    stored = unexpanded(mask).shape[:-3]
    return stored != batch and any(size != 1 for size in mask.shape[:-3])


def _shortest_axis(shape: Shape) -> int:
    shortest = 0
    for axis, size in enumerate(shape):  # Dynamo cannot trace min with a key over dynamic sizes
        if size < shape[shortest]:
            shortest = axis
    return shortest


def _zeros(shape: Shape, query: Tensor, *others: Tensor | None) -> Tensor:
    """Return zeros that stay connected to the inputs, which get gradients of 0."""
    nothing = sum(x[..., :0].sum() for x in (query, *others) if x is not None)
    return query.new_zeros(shape) + nothing
