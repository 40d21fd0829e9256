"""Attention of a rank's queries over keys that come block by block, on any backend."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.backends.contract import Forward, Gradients
from attn_dispatch.core.call import Call
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.core.pieces import Kind, piece_params
from attn_dispatch.core.plain import as_plain
from attn_dispatch.core.request import draw_seed
from attn_dispatch.dispatch import sinks
from attn_dispatch.dispatch.form import Form, InputGradients, Inputs
from attn_dispatch.dispatch.passes import on_device, with_lse
from attn_dispatch.dispatch.plan import Plan, plan_for_inputs
from attn_dispatch.parallel.keys import Gather, Ring
from attn_dispatch.parallel.merge import Total
from attn_dispatch.parallel.schedule import Block
from attn_dispatch.selection.decision import Decision

FEATURES = frozenset(
    {"lengths", "packed", "alibi", "softcap", "sinks", "dropout"}
    | {"deterministic", "lse", "max_logit"}
)
"""The blocks' calls and the merge carry these. They would drop any other."""


class Blockwise(NamedTuple):
    """Two passes over a call that has one rank's rows, but the parameters of whole sequences.

    Each block runs through a plan of its own. Of the call's optional tensors only the sinks and the
    slopes are read, as the blocks say where the sequences are.
    """

    keys: Ring | Gather
    decision: Decision
    form: Form

    def forward(self, inputs: Inputs) -> Forward:
        return self.form.forward(self._merged_results, inputs)

    def backward(
        self, inputs: Inputs, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None
    ) -> InputGradients:
        return self.form.backward(self._summed_gradients, inputs, saved, grad_out, grad_lse)

    def _plan(self, piece: Call) -> Plan:
        return plan_for_inputs(self.decision, Form(piece.params, piece.scale), piece.tensors)

    def _merged_results(self, call: Call) -> Forward:
        """Merge the blocks' results. The `rng_state` has a seed and a state for each block."""
        params, lse, states = call.params, call.empty_lse().fill_(-torch.inf), []
        out = Total(call.q, call.v.size(3), lse)
        max_logit = lse.new_full((lse.size(1),), -torch.inf) if params.return_max_logit else None
        if call.sinks is not None:  # They count as a block of their own, whose output is 0.
            lse.copy_(call.sinks[:, None])
        for blocks, held in self.keys.held([call.k, call.v]):
            for block in blocks:
                seed = draw_seed(call.q.device) if params.attention_dropout else None
                piece = _block_call(call, block, held, seed)
                part = self._plan(piece).forward(piece.tensors)
                out.add(block.queries, part.out, _with_alibi(part.lse, call, block, -1))
                states += [seed, part.rng_state]
                if max_logit is not None and part.max_logit is not None:
                    max_logit = max_logit.maximum(part.max_logit)
        rng_state: Any = tuple(states)
        return Forward(out.result(call.out_dtype), lse, rng_state, max_logit)

    def _summed_gradients(
        self, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients:
        """Sum the blocks' gradients. The `deltas` give this rank's share of the sinks' gradient."""
        rng_state: Any = saved.rng_state
        dq, deltas, states = Total(call.q), call.empty_lse().zero_(), iter(rng_state)
        if call.params.trains_sinks and sinks.output_gives_deltas(call):  # for all blocks at once
            with on_device(call.q):
                deltas = sinks.sum_deltas(call, saved, as_plain("the output's gradient", grad_out))
            call = call._replace(params=replace(call.params, sinks_require_grad=False))

        def differentiate(blocks: tuple[Block, ...], held: list[Tensor]) -> list[Total]:
            dk, dv = map(Total, held)
            for block in blocks:
                rows, (seed, state) = block.queries, (next(states), next(states))
                # It is copied, as kernels want it contiguous and aligned.
                lse = rows.of(saved.lse, 2).clone(memory_format=torch.contiguous_format)
                lse = _with_alibi(lse, call, block, 1)
                piece = _block_call(call, block, held, seed)
                grads = self._plan(piece).backward(
                    piece.tensors,
                    Forward(rows.of(saved.out), lse, state, has_more_keys=True),
                    rows.of(grad_out),
                    None if grad_lse is None else rows.of(grad_lse, 2),
                )
                dq.add(rows, grads.q)
                dk.add(block.keys, grads.k)
                dv.add(block.keys, grads.v)
                if grads.deltas is not None and call.params.trains_sinks:
                    deltas[:, :, rows.which] += grads.deltas
            return [dk, dv]

        dk, dv = self.keys.gradients([call.k, call.v], differentiate)
        return Gradients(dq.result(call.q.dtype), dk, dv, deltas=deltas)


@lru_cache(maxsize=1024)
def _piece_params(whole: AttentionParams, kind: Kind, *seqlens: int) -> AttentionParams:
    return with_lse(piece_params(whole, kind, *seqlens))


def _block_call(call: Call, block: Block, held: list[Tensor], seed: Tensor | None) -> Call:
    """Return the call that computes a block. It has no sinks, as those count only once."""
    params = _piece_params(call.params, block.kind, *block.seqlens)
    k, v = (block.keys.of(tensor) for tensor in held)
    part = Call(params, call.scale, block.queries.of(call.q), k, v, seed=seed)
    if params.is_packed:
        part = part._replace(starts_q=block.starts[0], starts_kv=block.starts[1])
    if call.alibi_slopes is None or block.distances is None:
        return part._replace(alibi_slopes=call.alibi_slopes)
    beyond_first = torch.arange(block.seqlens[1], dtype=call.lse_dtype, device=k.device)
    return part._replace(bias=call.alibi_slopes.to(call.lse_dtype)[..., None, None] * -beyond_first)


def _with_alibi(lse: Tensor, call: Call, block: Block, sign: int) -> Tensor:
    """Convert between the true LSE and the kernel's, which lacks the distance to the first key."""
    if call.alibi_slopes is None or block.distances is None:
        return lse
    slopes, (distances, sequences) = call.alibi_slopes.to(lse.dtype), block.distances
    by_sequence = call.params.is_ragged and slopes.size(0) > 1
    return lse + (slopes[sequences].mT if by_sequence else slopes[..., None]) * (sign * distances)
