"""Sinks, for any backend: a sink only adds a term to the softmax's denominator.

The backward kernels need no change, as they accept an LSE taken over more keys than they see.
"""

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward


def absorb(result: Forward, sinks: Tensor) -> Forward:
    lse = torch.logaddexp(result.lse, sinks.to(result.lse.dtype)[:, None])
    kept = _share(result.lse, lse).transpose(1, 2).unsqueeze(3)
    return result._replace(out=result.out.mul_(kept), lse=lse)


def gradient(sinks: Tensor, lse: Tensor, deltas: Tensor, grad_lse: Tensor | None) -> Tensor:
    pull = -deltas if grad_lse is None else grad_lse - deltas
    return (_share(sinks.to(lse.dtype)[:, None], lse) * pull).sum((0, 2)).to(sinks.dtype)


def _share(part: Tensor, whole: Tensor) -> Tensor:
    """exp(part - whole), and 0 where both are -inf."""
    return (part - whole.clamp(min=torch.finfo(whole.dtype).min)).exp()
