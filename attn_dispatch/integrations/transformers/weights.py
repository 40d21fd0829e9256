"""`output_attentions`: a layer's weights, as eager attention would return them."""

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from transformers.utils import output_capturing

from attn_dispatch.backends.unfused.scores import grouped_matmul
from attn_dispatch.core.request import Request
from attn_dispatch.core.torch_compat.autograd import in_backward
from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.core.tracing import outside_graphs
from attn_dispatch.integrations.transformers.dense import Form, hidden_keys
from attn_dispatch.selection.scope import may_be_recomputed
from attn_dispatch.weights import weights_of

_collector: Any = getattr(output_capturing, "_active_collector", None)
"""It holds what the running model was asked to return. transformers has no public way to ask."""


def are_collected() -> bool:
    """Tell whether weights are wanted of a layer that does not pass `output_attentions` on."""
    if _collector is None:
        return False
    # It keeps its value where Dynamo can follow it only if a graph has set it.
    return _names_weights(_collector.get()) if _collector.compiling else _are_collected_now()


@at_trace_time
def _are_collected_now() -> bool:
    return _names_weights(_collector.get())


def _names_weights(wanted: dict[str, Any] | None) -> bool:
    return any(name.endswith("attentions") for name in wanted) if wanted else False


@outside_graphs
def with_weights(
    out: Tensor, request: Request, qkv: tuple[Tensor, ...], sinks: Tensor | None, stored_keys: int
) -> tuple[Tensor, Tensor]:
    """Return the output and the [b, h, sq, stored keys] weights of a layer's request.

    As in eager attention, the loss depends on the weights, and dropout shows in them. Within a
    checkpoint they are only computed beside the output, as its recompute may not be asked for them.
    """
    q, k, v = qkv
    is_aside = may_be_recomputed() or in_backward()
    with saved_tensors_hooks(Tensor.detach, lambda x: x) if is_aside else nullcontext():
        weights = weights_of(_unpacked(request, q, k), query_sinks=sinks).to(out.dtype)
        if request.dropout_p and not is_aside:
            weights = F.dropout(weights, request.dropout_p)
        weights = F.pad(weights, (0, stored_keys - k.size(2)))  # A static cache has spare room.
    if is_aside or not (request.dropout_p or weights.requires_grad):
        return out, weights
    mixed = grouped_matmul(weights[..., : k.size(2)], v.to(out.dtype)).transpose(1, 2)
    # Without dropout, the output keeps the kernel's bits, and only its gradient takes the detour.
    out = mixed if request.dropout_p else out.detach() + (mixed - mixed.detach())
    return out.contiguous(), weights


def _unpacked(request: Request, q: Tensor, k: Tensor) -> Request:
    """Put packed documents back into their rows, with a mask between them."""
    if request.qkv_format != "thd":
        return request
    of_queries, of_keys = request.cu_seqlens_q, request.cu_seqlens_kv
    if of_queries is not None and of_keys is not None and not of_keys.equal(of_queries):
        raise NotImplementedError("output_attentions needs cu_seq_lens_k to equal cu_seq_lens_q")
    form = Form((q.size(0), 1, q.size(2), k.size(2)), q.dtype, q.device, "")
    return Request(
        q,
        k,
        k,
        sinks=request.sinks,
        alibi_slopes=request.alibi_slopes,
        attention_mask=hidden_keys(request._asdict(), form, k.size(2), slice(None)),
        qkv_format="bhsd",
        attn_mask_type="arbitrary",
        softcap=request.softcap,
        softmax_scale=request.softmax_scale,
    )
