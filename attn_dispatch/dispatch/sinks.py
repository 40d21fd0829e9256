"""Sinks, for any backend: a sink only adds a term to the softmax's denominator.

The backward kernels need no change, as they accept an LSE taken over more keys than they see.
"""

from typing import cast

import torch
from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.backends.adapters import dead_rows
from attn_dispatch.backends.contract import Forward, may_take_deltas_from_output
from attn_dispatch.backends.unfused import backend as unfused
from attn_dispatch.core.call import Call
from attn_dispatch.core.recording import as_step


def absorb(call: Call, result: Forward, sinks: Tensor) -> Forward:
    """Add the sinks to a result, or if the kernel has done so, to the LSE of rows without keys."""
    if result.has_sinks and not (call.params.needs_lse and dead_rows.may_exist(call)):
        return result
    sinks = sinks.to(result.lse.dtype)[:, None]
    if result.has_sinks:
        return result._replace(lse=result.lse.clamp_(min=sinks))
    lse = torch.logaddexp(result.lse, sinks)
    kept = share(result.lse, lse).transpose(1, 2).unsqueeze(3)
    return result._replace(out=result.out.mul_(kept), lse=lse)


def sum_deltas(call: Call, saved: Forward, grad_out: Tensor) -> Tensor:
    """Compute `Gradients.deltas` for a backend whose kernels do not give them."""
    if call.params.attention_dropout:
        raise RuntimeError("a backend that trains sinks with dropout must return Gradients.deltas")
    if output_gives_deltas(call):
        from attn_dispatch.backends.triton.kernels.row_dots import row_dots

        return row_dots(saved.out, grad_out, call.empty_lse())
    if _is_for_triton(call):
        from attn_dispatch.backends.triton import passes as fused

        return fused.sum_deltas(call, saved, grad_out)
    # It turns autocast off, which a replay of its ops would not.
    return cast(Tensor, as_step(unfused.backward, call, saved, grad_out, None).deltas)


def output_gives_deltas(call: Call) -> bool:
    """Tell whether `sum_deltas` reads no key, and so covers all the keys that the output does."""
    return may_take_deltas_from_output(call.params) and _is_for_triton(call)


def _is_for_triton(call: Call) -> bool:
    return call.q.element_size() == 2 and registry.has_triton(call.q.device)


def gradient(
    call: Call, lse: Tensor, deltas: Tensor | None, grad_lse: Tensor | None
) -> Tensor | None:
    """Return the sinks' gradient, or None if they are not trained."""
    if call.sinks is None or deltas is None or not call.params.trains_sinks:
        return None
    return row_gradients(call.sinks, lse, deltas, grad_lse).sum((0, 2)).to(call.sinks.dtype)


def row_gradients(sinks: Tensor, lse: Tensor, deltas: Tensor, grad_lse: Tensor | None) -> Tensor:
    """Return each query's part of the sinks' gradient."""
    pull = -deltas if grad_lse is None else grad_lse - deltas
    return share(sinks.to(lse.dtype)[:, None], lse) * pull


def share(part: Tensor, whole: Tensor) -> Tensor:
    """Return exp(part - whole), and 0 where both are -inf."""
    return (part - whole.clamp(min=torch.finfo(whole.dtype).min)).exp()
