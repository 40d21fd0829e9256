"""Bringing other ranks' keys and values to this one, and their gradients back: ring or gather.

Neither keeps them for the backward pass, which fetches them again.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from attn_dispatch.core.call import lse_dtype
from attn_dispatch.parallel.merge import Total
from attn_dispatch.parallel.schedule import (
    Block,
    Job,
    Step,
    gathered_blocks,
    order_of,
    ring_steps,
)
from attn_dispatch.parallel.transport import Arrival, Peers

Held = tuple[tuple[Block, ...], list[Tensor]]
"""Blocks, and the k and v whose rows they name."""
Differentiate = Callable[[tuple[Block, ...], list[Tensor]], list[Total]]
"""Gives the gradients of that k and v."""


class Ring:
    """At each step all ranks send to the rank that is the same number of places on."""

    def __init__(self, peers: Peers, job: Job) -> None:
        self._peers, self._steps = peers, ring_steps(job)
        self._one_block_per_step = job.rule.ignores_distance

    def held(self, own: list[Tensor]) -> Iterator[Held]:
        """The next step's rows are on their way before this step's are given out."""
        held = own
        for step, following in zip(self._steps, self._steps[1:], strict=False):
            arrival = self._fetch(following, own)
            yield step.blocks, held
            held = arrival()
        yield self._steps[-1].blocks, held

    def gradients(self, own: list[Tensor], differentiate: Differentiate) -> list[Tensor]:
        # One kernel's result travels in the input's dtype, which is all that most kernels give.
        dtype = own[0].dtype if self._one_block_per_step else lse_dtype(own[0])
        results = (differentiate(*held) for held in self.held(own))
        totals, returning = next(results), None
        for step, parts in zip(self._steps[1:], results, strict=True):
            sent, room = [x.result(dtype) for x in parts], _room(own, step.sent.size, dtype)
            arrival = self._peers.swap(sent, step.source, room, step.target)
            _collect(totals, returning)
            returning = step, arrival
        _collect(totals, returning)
        return [total.result(own[0].dtype) for total in totals]

    def _fetch(self, step: Step, own: list[Tensor]) -> Arrival:
        sent, room = [step.sent.of(x) for x in own], _room(own, step.received, own[0].dtype)
        return self._peers.swap(sent, step.target, room, step.source)


def _room(own: list[Tensor], rows: int, dtype: torch.dtype) -> list[Tensor]:
    return [x.new_empty(x.size(0), rows, *x.shape[2:], dtype=dtype) for x in own]


def _collect(totals: list[Total], returning: tuple[Step, Arrival] | None) -> None:
    if returning is not None:
        step, arrival = returning
        for total, part in zip(totals, arrival(), strict=True):
            total.add(step.sent, part)


class Gather:
    """One step, over all the keys."""

    def __init__(self, peers: Peers, job: Job) -> None:
        self._peers, self._blocks = peers, gathered_blocks(job)
        self._order = order_of(job.keys, range(peers.size), job.device)

    def held(self, own: list[Tensor]) -> Iterator[Held]:
        gathered = (self._peers.all_gather(x.transpose(0, 1)) for x in own)
        yield (
            self._blocks,
            [x.index_select(0, self._order.by_position).transpose(0, 1) for x in gathered],
        )

    def gradients(self, own: list[Tensor], differentiate: Differentiate) -> list[Tensor]:
        totals = differentiate(*next(self.held(own)))
        sums = (total.result(lse_dtype(own[0])) for total in totals)
        by_rank = (x.transpose(0, 1).index_select(0, self._order.by_rank) for x in sums)
        return [self._peers.reduce_scatter(x).transpose(0, 1).to(own[0].dtype) for x in by_rank]
