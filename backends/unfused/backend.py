"""The forward and backward passes, block by block, in fp32 or fp64."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from attn_dispatch.backends import captured
from attn_dispatch.backends.contract import Backend, Forward, Gradients
from attn_dispatch.backends.unfused import dropout, scores
from attn_dispatch.backends.unfused.blocks import blocks
from attn_dispatch.backends.unfused.scores import by_group, grouped_matmul
from attn_dispatch.core.call import Call
from attn_dispatch.core.layout import empty_rows


def forward(call: Call) -> Forward:
    out = empty_rows(call.q, call.v.size(3), call.out_dtype).zero_()
    lse, reached = call.empty_lse().zero_(), call.empty_lse().zero_()
    max_logit = lse.new_full((lse.size(1),), -torch.inf)
    words = dropout.words_of(call)
    with without_autocast(call):
        for block in blocks(call):
            q, k, v = scores.read_qkv(call, block)
            weights, row_max, row_sum = _exponentiate(scores.compute(call, block, q, k).values)
            if words is not None:
                weights *= dropout.factors(call, block, words)
            # The largest term is 1, so only a row that sees no key has a sum below 1.
            block.queries.add_to(out, grouped_matmul(weights, v) / row_sum.clamp(min=1))
            block.queries.add_to(as_rows(lse), row_max + row_sum.log())
            block.queries.add_to(as_rows(reached), torch.ones_like(row_max))
            max_logit = torch.maximum(max_logit, row_max.amax((0, 2, 3)))
    lse.masked_fill_(reached == 0, -torch.inf)
    return Forward(out, lse, max_logit=max_logit if call.params.return_max_logit else None)


def backward(call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    dtype, heads_kv = call.lse_dtype, call.k.size(2)
    dq = empty_rows(call.q).zero_()
    dk, dv = (empty_rows(tensor, dtype=dtype).zero_() for tensor in (call.k, call.v))
    dbias = None
    if call.bias is not None and call.params.core_attention_bias_requires_grad:
        dbias = torch.zeros_like(call.bias, dtype=dtype)
    deltas = call.empty_lse().zero_() if call.params.trains_sinks else None
    words, sums = dropout.words_of(call), captured.new_sums(call)

    with without_autocast(call):
        for block in blocks(call):
            queries, keys = block.queries, block.keys
            q, k, v = scores.read_qkv(call, block)
            logits, tanh, score_mod = scores.compute(call, block, q, k)
            # Not exp(logits - lse): beside a bias of -1e9, log(row_sum) is lost from the LSE.
            weights, row_max, row_sum = _exponentiate(logits)
            lse = finite(queries.read(as_rows(saved.lse), dtype))
            share = (row_max + row_sum.log() - lse).exp()
            weights *= share / row_sum.clamp(min=1)
            dout = queries.read(grad_out, dtype)

            dweights, dropped = grouped_matmul(dout, v.mT), weights
            if words is not None:
                factors = dropout.factors(call, block, words)
                dweights, dropped = dweights.mul_(factors), factors.mul_(weights)
            delta = (weights * dweights).sum(3, keepdim=True)
            if deltas is not None:
                queries.add_to(as_rows(deltas), delta)
            if saved.has_more_keys:
                delta = (dout * queries.read(saved.out, dtype)).sum(3, keepdim=True)
            if grad_lse is not None:
                delta -= queries.read(as_rows(grad_lse), dtype)
            dlogits = dweights.sub_(delta).mul_(weights)
            if dbias is not None:
                block.add_to(dbias, dlogits)
            if score_mod is not None:
                dlogits = score_mod.backward(dlogits, weights != 0, sums)
            if tanh is not None:
                dlogits *= 1 - tanh.square_()

            queries.add_to(dq, grouped_matmul(dlogits, k) * call.scale)
            keys.add_to(dk, by_group(dlogits, heads_kv).mT @ by_group(q * call.scale, heads_kv))
            keys.add_to(dv, by_group(dropped, heads_kv).mT @ by_group(dout, heads_kv))

    if dbias is not None and call.bias is not None:
        dbias = dbias.to(call.bias.dtype)
    if not saved.has_more_keys:
        dk, dv = dk.to(call.k.dtype), dv.to(call.v.dtype)
    return Gradients(dq, dk, dv, dbias, deltas, captured.gradients(call, sums))


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute exp(logits - row max) in place, and return it with each row's max and sum."""
    row_max = logits.amax(3, keepdim=True)
    weights = logits.sub_(finite(row_max)).exp_()
    return weights, row_max, weights.sum(3, keepdim=True)


def as_rows(lse: Tensor) -> Tensor:
    return lse.transpose(1, 2).unsqueeze(3)


def finite(shift: Tensor) -> Tensor:
    """Replace a row max of -inf by 0, so that a row without keys gets weights of 0 and not NaN."""
    return shift.masked_fill(shift == -torch.inf, 0)


def without_autocast(call: Call) -> AbstractContextManager[object]:
    device = call.q.device.type
    available = torch.amp.is_autocast_available(device)
    return torch.autocast(device, enabled=False) if available else nullcontext()


BACKEND = Backend(forward, backward)
