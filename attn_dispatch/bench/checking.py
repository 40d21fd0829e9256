"""Checking an answer at full length on one KV group only, as the oracle is quadratic."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_dispatch.bench.peers import Attend
from attn_dispatch.bench.score_mods import table_of
from attn_dispatch.bench.workloads import Workload
from attn_dispatch.core.mods.recorded import MaskMod
from attn_dispatch.testing.accuracy import DIFFERENTIABLE, Deviation, Reference, evaluate
from attn_dispatch.testing.calls import latest_backends
from attn_dispatch.testing.conformance import rounds_to_fp8

_HEAD_AXES = {"bias": 1, "sinks": 0, "alibi_slopes": 0, "table": 0}
_MOST_PAIRS = 1 << 28
_MOST_LATENT_HEADS = 16
"""The oracle copies the keys for each query head, and a latent cache serves up to 128."""
_FP64_BYTES = 8
_COPIES_OF_SCORES = 4


class Checker:
    def __init__(self, workload: Workload, arguments: dict[str, Any]) -> None:
        self.group, self.parts = workload.group, _parts_of(workload)
        self.head_step = _head_step(workload)
        self.inputs = {name: arguments[name] for name in DIFFERENTIABLE if name in arguments}
        """What a contender is called with. A `score_mod` is among them if its table is trained."""
        if workload.trains_table:
            self.inputs["score_mod"] = arguments["score_mod"]
        q = arguments["q"]
        self.padding = torch.zeros((), dtype=torch.bool, device=q.device)
        if workload.lengths:
            rows = torch.arange(workload.seqlen, device=q.device)
            self.padding = (rows >= arguments["seqlens_q"][:, None])[..., None, None]

        self.grad_out = None
        if workload.train:
            generator = torch.Generator(q.device).manual_seed(1)
            grad_out = q.new_empty(*q.shape[:-1], arguments["v"].size(-1))
            self.grad_out = grad_out.normal_(generator=generator).masked_fill_(self.padding, 0)
        self.reference = Reference(
            {name: self._last_group(name, value) for name, value in arguments.items()}
            | self._mods_of_last_group(workload, arguments),
            None if self.grad_out is None else self._last_group("out", self.grad_out),
            frozen=() if workload.trains_table else ("table",),
        )

    def faults(self, attend: Attend, is_peer: bool) -> list[Deviation]:
        """Return the errors that break the accuracy rule. Only a peer's padded rows are exempt."""
        results = evaluate(attend, self.inputs, self.grad_out)
        results = {name: self._last_group(name.removeprefix("d"), x) for name, x in results.items()}
        if is_peer and self.padding.dim():
            results = {name: x.masked_fill(self.padding, 0) for name, x in results.items()}
        deviations = self.reference.compare(results, is_peer or rounds_to_fp8(latest_backends()[0]))
        return [found for found in deviations if not found.is_acceptable]

    def _last_group(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or name not in (*DIFFERENTIABLE, *_HEAD_AXES, "out"):
            return value
        heads, axis = 1 if name in ("k", "v") else self.group, _HEAD_AXES.get(name, -2)
        value = value.narrow(axis, -heads, heads)
        value = value.movedim(axis, 0)[:: self.head_step].movedim(0, axis)
        if self.parts > 1 and name in ("q", "out"):
            return value.unflatten(1, (-1, self.parts)).flatten(2, 3)
        return value

    def _mods_of_last_group(self, workload: Workload, arguments: dict[str, Any]) -> dict[str, Any]:
        """The oracle gets the mask's function, so that the block mask is checked too."""
        mods: dict[str, Any] = {"block_mask": None}
        if (mask := workload.mod_mask) is not None:
            mask_mod = mask.mask_mod(workload.seqlen, workload.heads, arguments["q"].device)
            mods["mask_mod"] = partial(self._mask, mask_mod, workload.heads - self.group)
        if (score_mod := arguments.get("score_mod")) is not None:
            tables = {name: self._last_group(name, x) for name, x in score_mod.keywords.items()}
            mods["score_mod"] = partial(self._score, score_mod, **tables)
        return mods

    def _mask(
        self, mask_mod: MaskMod, first_head: int, b: Tensor, h: Tensor, i: Tensor, j: Tensor
    ) -> Tensor:
        return mask_mod(b, first_head + h % self.group, i * self.parts + h // self.group, j)

    def _score(self, score_mod: Any, score: Tensor, *indices: Tensor, **tables: Tensor) -> Tensor:
        b, h, i, j = indices
        return score_mod(score, b, h % self.group, i * self.parts + h // self.group, j, **tables)


def oracle_bytes(workload: Workload) -> int:
    """Return a lower bound on the check's memory: a head's scores, and a KV head's keys."""
    copies = -(-workload.group // _head_step(workload)) if workload.latent else 0
    copies += workload.batch if workload.page_size else 0
    width = workload.head_dim + (workload.head_dim_v or workload.head_dim)
    of_keys = copies * workload.rows[1] * width
    return _FP64_BYTES * (_COPIES_OF_SCORES * workload.most_pairs() + of_keys)


def leaves_of(inputs: dict[str, Any], train: bool) -> tuple[dict[str, Any], list[Tensor]]:
    """Return a contender's inputs with new leaves for autograd, and those leaves."""
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    leaves = {name: x.detach().requires_grad_() if train else x for name, x in tensors.items()}
    if (table := table_of(inputs.get("score_mod"))) is None:
        return leaves, [*leaves.values()]
    table = table.detach().requires_grad_(train)
    score_mod = partial(inputs["score_mod"], table=table)
    return {**leaves, "score_mod": score_mod}, [*leaves.values(), table]


def _head_step(workload: Workload) -> int:
    """Return the distance between the checked heads. An odd one meets every place in a tile."""
    return -(-workload.group // _MOST_LATENT_HEADS) | 1 if workload.latent else 1


def _parts_of(workload: Workload) -> int:
    """Return how many of the oracle's heads share out the queries of each real head.

    It holds one head's scores at a time, and those of a long video would not fit a GPU. Only mods
    can be told where the queries went.
    """
    parts, pairs = 1, workload.most_pairs()
    while workload.has_mods and pairs > _MOST_PAIRS * parts and not workload.seqlen % (2 * parts):
        parts *= 2
    return parts
