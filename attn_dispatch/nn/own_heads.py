"""Restricting a request to one rank's heads, for tensor parallelism."""

from typing import Any

from torch import Tensor

from attn_dispatch.core.request import Request, amended
from attn_dispatch.parallel.split import Split


def for_own_heads(request: Request, split: Split, heads: int) -> Request:
    """Slice the bias, mask and slopes to this rank's heads. q, k, v and sinks already are.

    The mods count heads over all ranks, so each rank reads their tensors whole.
    """

    def own(name: str, tensor: Any, axis: int) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if split.takes_shards and (tensor.dim() < -axis or tensor.size(axis) != heads):
            return tensor
        if tensor.requires_grad:
            tensor = split.for_heads(tensor)
        if tensor.dim() < -axis or tensor.size(axis) == 1:
            return tensor
        if tensor.size(axis) != heads:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; "
                f"expected the {heads} heads of all ranks along axis {axis}"
            )
        return tensor.chunk(split.size, axis)[split.rank]

    if (mods := request.mods) is not None:
        captured = tuple(split.whole(tensor) for tensor in mods.captured)
        mods = mods._replace(captured=captured)
    return amended(
        request,
        mods=mods,
        bias=own("core_attention_bias", request.bias, -3),
        attention_mask=own("attention_mask", request.attention_mask, -3),
        alibi_slopes=own("alibi_slopes", request.alibi_slopes, -1),
    )
