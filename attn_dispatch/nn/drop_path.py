"""Drop path, or stochastic depth: a branch is dropped for whole sequences."""

import torch
from torch import Tensor

from attn_dispatch.nn.packing import locate_tokens


def drop_path(
    x: Tensor,
    rate: float,
    qkv_format: str,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_padded: Tensor | None = None,
) -> Tensor:
    if qkv_format == "thd" and cu_seqlens is not None:
        sequence, _ = locate_tokens(x.size(0), cu_seqlens, cu_seqlens_padded)
        draws = torch.rand(cu_seqlens.size(0), 1, device=x.device)[sequence]
    else:
        shape = (x.size(0), 1, 1) if qkv_format == "bshd" else (1, x.size(1), 1)
        draws = torch.rand(shape, device=x.device)
    return x * (draws >= rate) / (1 - rate)
