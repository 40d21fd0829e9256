"""What `MultiheadAttention` does between its projections and attention, fused where it can be."""

from typing import Any

import torch
from torch import Tensor

from attn_dispatch.core.torch_compat.hooks import is_untouched, may_mix_up_results
from attn_dispatch.nn.dot_product import DotProductAttention
from attn_dispatch.nn.fusion import Results, fused, may_fuse
from attn_dispatch.nn.heads import HeadFusion, HeadInputs, rotated
from attn_dispatch.nn.kv_cache import KVCache
from attn_dispatch.nn.norms import Norm
from attn_dispatch.nn.projections import HeadProjection
from attn_dispatch.nn.rotation import Rotation
from attn_dispatch.nn.stores import Heads

Rotations = tuple[Rotation, Rotation] | None


class MakesOperands:
    """The part of `MultiheadAttention` that turns its projections' products into q, k and v."""

    core_class = DotProductAttention
    core_attention: DotProductAttention
    q_norm: Norm | None
    k_norm: Norm | None
    qkv_format: str
    attention_type: str
    rotary_pos_interleaved: bool
    qk_norm_before_rope: bool
    _first: str
    """This names the projection of the hidden states, and depends on the options."""

    def _may_join(self, x: Tensor, has_angles: bool) -> bool:
        """Tell whether there is work for one kernel, and nothing else reads the products."""
        projection = getattr(self, self._first)
        if self.attention_type != "self" or not isinstance(projection, HeadProjection):
            return False
        needs_copy = 1 < projection.groups < projection.heads[0]
        has_work = has_angles or needs_copy or self.q_norm is not None
        return has_work and may_fuse(x) and is_untouched(projection, HeadProjection)

    def _in_turn(self, products: list[Tensor], rotations: Rotations) -> Results:
        """Return q, k and v after splitting, the QK norm and RoPE, each as a step of its own."""
        q, k, v = getattr(self, self._first).parts_of(products) if len(products) == 1 else products
        if self.qk_norm_before_rope:
            q, k = self._normalize(q, k)
        if rotations is not None:
            how = self.qkv_format, bool(self.rotary_pos_interleaved), self
            if rotations[0] is rotations[1]:
                q, k = rotated([q, k], rotations[0], *how)
            else:
                (q,), (k,) = rotated([q], rotations[0], *how), rotated([k], rotations[1], *how)
        if not self.qk_norm_before_rope:
            q, k = self._normalize(q, k)
        return q, k, v

    def _normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return q, k
        return self.q_norm(q), self.k_norm(k)

    def _joined(
        self, products: list[Tensor], rotations: Rotations, cache: KVCache | None
    ) -> Results | None:
        """Do the same in one kernel, which also fills any cache. Return None if it cannot."""
        inputs, norm = dict[str, Any](zip("qkv", products, strict=False)), None
        if rotations is not None:
            if rotations[0] is not rotations[1]:
                return None
            inputs["angles"], inputs["positions"] = rotations[0]
        if (q_norm := self.q_norm) is not None and (k_norm := self.k_norm) is not None:
            if not (is_untouched(q_norm, Norm) and is_untouched(k_norm, Norm)):
                return None
            if (norm := q_norm.normalization) != k_norm.normalization or may_mix_up_results():
                return None
            inputs["q_weight"], inputs["q_bias"] = q_norm.local_parameters()
            inputs["k_weight"], inputs["k_bias"] = k_norm.local_parameters()

        heads, groups = getattr(self, self._first).own_layout()
        if cache is not None and (rows := self._open_rows(cache, products[0], heads[1])):
            inputs["k_cache"], inputs["v_cache"], inputs["cache_rows"] = rows
        elif inputs.pop("v", None) is not None:  # They are ready as they are.
            heads = heads[:2]
        steps = bool(self.rotary_pos_interleaved), norm, bool(self.qk_norm_before_rope)
        fusion = HeadFusion(self.qkv_format, heads, groups if len(products) == 1 else 0, *steps)
        if (results := fused(fusion, *HeadInputs(**inputs))) is None:
            return None
        if cache is not None and "cache_rows" in inputs:
            cache.mark_written(self.core_attention.layer_number, results[1])
        return *results, *products[2:]

    def _open_rows(self, cache: KVCache, product: Tensor, groups: int) -> Results | None:
        """Return where to store the keys and values, unless something may yet change them."""
        core = self.core_attention
        if torch.is_grad_enabled() or not is_untouched(core, self.core_class) or core.context_group:
            return None
        sizes, dim = product.shape[:-2], product.size(-1)
        sizes = sizes[::-1] if self.qkv_format == "sbhd" else sizes
        heads = Heads(groups, dim, dim)
        return cache.open_rows(core.layer_number, core._scopes, product, heads, *sizes)
