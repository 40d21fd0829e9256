"""Support for BLOOM, whose layers do not call transformers' attention interface."""

from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.models.bloom import modeling_bloom

from attn_dispatch.core.torch_compat import private
from attn_dispatch.integrations.invariance import is_batch_invariant
from attn_dispatch.integrations.transformers.attention import attention_forward
from attn_dispatch.integrations.transformers.positions import starts_from_positions
from attn_dispatch.integrations.transformers.structure import NAME, Structure, reads_positions
from attn_dispatch.nn.dot_product import default_alibi_slopes

M = TypeVar("M", bound=nn.Module)

_NO_PACKING = "BLOOM cannot keep packed documents apart; pad them instead"


class BloomAttention(modeling_bloom.BloomAttention):
    """BLOOM's attention on the dispatcher. It has the same parameters and checkpoints."""

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        residual: Tensor,
        alibi: Tensor,
        attention_mask: Any,
        layer_past: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = self._reshape(self.query_key_value(hidden_states))
        if layer_past is not None:
            k, v = layer_past.update(k, v, self.layer_idx)
        # The two forms round differently, so another sequence's padding would change the bits.
        if _has_plain_distances(attention_mask) and not is_batch_invariant():
            kwargs["alibi_slopes"] = default_alibi_slopes(self.num_heads, torch.float32, q.device)
        else:
            kwargs["position_bias"] = alibi.unflatten(0, (-1, self.num_heads))
        dropout = self.attention_dropout.p * self.training
        out, weights = attention_forward(
            self, q, k, v, attention_mask, dropout, self.inv_norm_factor, **kwargs
        )
        out = self.dense(out.flatten(2))
        out = modeling_bloom.dropout_add(out, residual, self.hidden_dropout, self.training)
        return out, weights


def _has_plain_distances(mask: Any) -> bool:
    """Tell whether ALiBi slopes can replace BLOOM's own per-key term.

    That term skips padding, and acts as a distance only for keys behind the query.
    """
    return isinstance(mask, Structure) and mask.mask is None and mask.is_causal


def _refuse_packing(model: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse packed documents, as BLOOM drops `position_ids` and `cu_seq_lens_q`."""
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    is_packed: Any = kwargs.get("cu_seq_lens_q") is not None
    if positions is not None and not is_packed and reads_positions(model.config):
        is_token = mask.bool() if mask is not None and mask.shape == positions.shape else None
        is_packed = starts_from_positions(positions, is_token)[:, 1:].any()
    if isinstance(is_packed, Tensor) and torch.compiler.is_compiling():
        private.assert_on_device(~is_packed, _NO_PACKING)
    elif is_packed:
        raise NotImplementedError(_NO_PACKING)


def swap_bloom_attention(model: M) -> M:
    """Route a BLOOM model's ALiBi attention through the dispatcher, in place."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    bodies = [x for x in modules if isinstance(x, modeling_bloom.BloomModel)]
    if not bodies:
        raise TypeError(f"model is a {type(model).__name__}; expected a BLOOM model")
    layers = [x for x in modules if isinstance(x, modeling_bloom.BloomAttention)]
    if any(layer.slow_but_exact and layer.pretraining_tp > 1 for layer in layers):
        raise ValueError("config.slow_but_exact is True; expected False, as sums get reordered")
    for outer in (x for x in modules if isinstance(x, modeling_bloom.BloomPreTrainedModel)):
        if _refuse_packing not in outer._forward_pre_hooks.values():
            outer.register_forward_pre_hook(_refuse_packing, with_kwargs=True)
    for body in bodies:
        body.config._attn_implementation = NAME
    for layer in layers:
        layer.__class__ = BloomAttention
        if hasattr(layer, "_old_forward"):  # accelerate's hooks call this
            layer._old_forward = MethodType(BloomAttention.forward, layer)  # type: ignore[assignment]
    return model
