"""The scores of one block: the definition of a call, term by term."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.backends.unfused.blocks import Block
from attn_dispatch.core.call import Call
from attn_dispatch.core.mask import OPEN
from attn_dispatch.core.mods.evaluation import Evaluation, inputs_at
from attn_dispatch.core.mods.program import Program
from attn_dispatch.core.mods.recorded import Mods
from attn_dispatch.core.torch_compat import private


class Scores(NamedTuple):
    values: Tensor
    """The scores are [b, h, n, m], and -inf where hidden."""
    tanh: Tensor | None
    """The softcap's tanh is kept for its derivative."""
    score_mod: Evaluation | None
    """So is all that the `score_mod` computed."""


def read_qkv(call: Call, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    """Read a block's q, k and v as [b, heads, n, d], in the precision that it is computed in."""
    return *read_qk(call, block), _descale(block.keys.read(call.v, call.lse_dtype), call.v_descale)


def read_qk(call: Call, block: Block) -> tuple[Tensor, Tensor]:
    return (
        _descale(block.queries.read(call.q, call.lse_dtype), call.q_descale),
        _descale(block.keys.read(call.k, call.lse_dtype), call.k_descale),
    )


def _descale(rows: Tensor, descale: Tensor | None) -> Tensor:
    if descale is None:
        return rows
    return (rows.unflatten(1, (descale.numel(), -1)) * descale[:, None, None, None]).flatten(1, 2)


def by_group(per_head: Tensor, heads_kv: int) -> Tensor:
    """Reshape [b, h, n, x] to [b, h_kv, group * n, x], so that k and v need no copy per head."""
    return per_head.reshape(per_head.size(0), heads_kv, -1, per_head.size(3))


def grouped_matmul(per_head: Tensor, per_group: Tensor) -> Tensor:
    product = by_group(per_head, per_group.size(1)) @ per_group
    return product.view(*per_head.shape[:3], per_group.size(3))


def compute(call: Call, block: Block, q: Tensor, k: Tensor) -> Scores:
    """Return the block's scores, which autograd can differentiate to any order."""
    scores, tanh = grouped_matmul(q, k.mT).mul_(call.scale), None
    if softcap := call.params.softcap:
        tanh = scores.div_(softcap).tanh_()
        scores = tanh * softcap
    score_mod, mask = None, hidden(call, block)
    if private.is_in_func_transform():
        # Under `vmap`, the scores must have the batch of each term that is written into them.
        terms = call.bias, call.alibi_slopes, mask, *call.captured
        scores = scores + sum(x.new_zeros((), dtype=scores.dtype) for x in terms if x is not None)
    if call.mods is not None and call.mods.score is not None:
        score_mod = _evaluation(call.mods.score, call.mods, call, block, score=scores)
        is_followed = any(x.requires_grad for x in (scores, *call.captured))
        scores = torch.empty_like(scores).copy_(score_mod.result)
        if is_followed and torch.is_grad_enabled():
            scores = _with_slopes(scores, score_mod, mask)
    if call.bias is not None:
        scores += block.cut(call.bias).to(scores.dtype)
    if call.alibi_slopes is not None:
        slopes = block.cut(call.alibi_slopes[:, :, None, None]).to(scores.dtype)
        scores -= slopes * _past_diagonal(block).abs()
    if mask is not None:
        scores.masked_fill_(mask, -torch.inf)
    return Scores(scores, tanh, score_mod)


def _with_slopes(scores: Tensor, score_mod: Evaluation, mask: Tensor | None) -> Tensor:
    """Give modified scores the derivatives that the kernels use.

    Autograd's own would ignore a `detach()` in the mod, and take NaN from hidden pairs.
    """
    counts = scores != -torch.inf if mask is None else (scores != -torch.inf) & ~mask
    pairs = [(x, slope.where(counts, 0)) for x, slope in score_mod.slopes()]
    return _WithSlopes.apply(scores.detach(), *(x for pair in pairs for x in pair))


class _WithSlopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *inputs_and_slopes: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs_and_slopes[1::2])
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(x for slope in ctx.saved_tensors for x in (grad * slope, None))


def _evaluation(
    program: Program, mods: Mods, call: Call, block: Block, **more: Tensor
) -> Evaluation:
    sequences = torch.arange(block.batch.start, block.batch.stop, device=call.q.device)
    inputs = inputs_at(sequences, call.q.size(2), block.queries.positions, block.keys.positions)
    return Evaluation(program, mods, call.captured, inputs | more)


def _past_diagonal(block: Block) -> Tensor:
    """Return j - (i + o), how far each key lies past each query's diagonal."""
    keys, queries = block.keys.positions[:, None, None], block.queries.positions[:, None, :, None]
    return keys - (queries + block.offset)


def hidden(call: Call, block: Block) -> Tensor | None:
    """Return a mask that broadcasts to the block's scores, or None if all keys are visible."""
    left, right, _ = call.params.band
    parts = []
    if left != OPEN:
        parts.append(_past_diagonal(block) < -left)
    if right != OPEN:
        parts.append(_past_diagonal(block) > right)
    if block.queries.valid is not None:
        parts.append(~block.queries.valid[:, None, :, None])
    if block.keys.valid is not None:
        parts.append(~block.keys.valid[:, None, None, :])
    if call.hidden is not None:
        parts.append(block.cut(call.hidden))
    if call.mods is not None and call.mods.mask is not None:
        parts.append(~_evaluation(call.mods.mask, call.mods, call, block).result)
    return reduce(torch.logical_or, parts) if parts else None
