"""What `MultiheadAttention` does between its projections and attention, fused where it can be."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.torch_compat.hooks import is_untouched
from attn_dispatch.nn.fusion import Tensors, fused, may_fuse
from attn_dispatch.nn.heads import HeadFusion, HeadInputs, rotated
from attn_dispatch.nn.kv_cache import KVCache
from attn_dispatch.nn.norms import Norm
from attn_dispatch.nn.projections import HeadProjection
from attn_dispatch.nn.rotation import Rotation
from attn_dispatch.nn.stores import Heads

Rotations = tuple[Rotation, Rotation] | None

_NO_PARAMETERS: Tensors = (None,) * 4


def may_join(module: Any, x: Tensor, has_angles: bool) -> bool:
    """Tell whether there is work for one kernel, and nothing else reads the projection's result."""
    projection = module.first_projection
    if module.attention_type != "self" or not is_untouched(projection, HeadProjection):
        return False
    needs_copy = 1 < projection.groups < projection.heads[0]
    return (has_angles or needs_copy or module.q_norm is not None) and may_fuse(x)


def operands_of(
    module: Any, products: list[Tensor], rotations: Rotations, cache: KVCache | None, joins: bool
) -> tuple[Tensor, ...]:
    """Return q, k and v after the module's QK norm and RoPE. `joins` is from `may_join`."""
    if joins and (operands := _in_one_kernel(module, products, rotations, cache)) is not None:
        return operands
    q, k, v = module.first_projection.parts_of(products) if len(products) == 1 else products
    has_norms = module.q_norm is not None and module.k_norm is not None
    if has_norms and module.qk_norm_before_rope:
        q, k = module.q_norm(q), module.k_norm(k)
    if rotations is not None:
        how = module.qkv_format, bool(module.rotary_pos_interleaved), module
        if rotations[0] is rotations[1]:
            q, k = rotated([q, k], rotations[0], *how)
        else:
            (q,), (k,) = rotated([q], rotations[0], *how), rotated([k], rotations[1], *how)
    if has_norms and not module.qk_norm_before_rope:
        q, k = module.q_norm(q), module.k_norm(k)
    return q, k, v


def _in_one_kernel(
    module: Any, products: list[Tensor], rotations: Rotations, cache: KVCache | None
) -> tuple[Tensor, ...] | None:
    first, q_norm, k_norm = products[0], module.q_norm, module.k_norm
    (heads, groups), is_whole = module.first_projection.own_layout(), len(products) == 1
    if rotations is not None and rotations[0] is not rotations[1]:
        return None
    norm, parameters = None, _NO_PARAMETERS
    if q_norm is not None or k_norm is not None:
        are_untouched = is_untouched(q_norm, Norm) and is_untouched(k_norm, Norm)
        if not are_untouched or (norm := q_norm.normalization) != k_norm.normalization:
            return None
        parameters = *q_norm.local_parameters(), *k_norm.local_parameters()

    rows = None if cache is None else _open_rows(module, cache, first, heads[1])
    count = 3 if is_whole or rows else 2
    order = bool(module.rotary_pos_interleaved), norm, bool(module.qk_norm_before_rope)
    fusion = HeadFusion(module.qkv_format, heads[:count], groups * is_whole, *order)
    three, rotation = (
        (*products[:count], None, None)[:3],
        rotations[0] if rotations else (None,) * 2,
    )
    if (results := fused(fusion, *HeadInputs(*three, *rotation, *parameters, *rows or ()))) is None:
        return None
    if cache is not None and rows:
        cache.mark_written(module.core_attention.layer_number, results[1])
    return results if is_whole else (*results, products[2])


def _open_rows(
    module: Any, cache: KVCache, product: Tensor, groups: int
) -> tuple[Tensor, ...] | None:
    """Return where to store the keys and values, unless something may yet change or refuse them."""
    core = module.core_attention
    if torch.is_grad_enabled() or not is_untouched(core, module.core_class) or core.context_group:
        return None
    sizes, dim = product.shape[:-2], product.size(-1)
    sizes = sizes[::-1] if module.qkv_format == "sbhd" else sizes
    return cache.open_rows(
        core.layer_number, core._scopes, product, Heads(groups, dim, dim), *sizes
    )
