"""The count of a program's calls, by kind and by size. It keeps none of the program's tensors."""

import math
import re
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.call import Call
from attn_dispatch.core.params import AttentionParams, dtype_name
from attn_dispatch.runner.pace import Pace
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.history import FEW_QUERIES
from attn_dispatch.selection.traits import traits_of

PASSES = "forward", "backward"
_SIZES_PER_DOUBLING = 2
_LATEST_CALLS = 256
_FEWEST_FOR_A_STEP = 16
_OPTIONS = (
    *("padding_mask", "arbitrary_mask", "bias", "alibi", "softcap", "sinks", "dropout", "paged"),
    *("score_mod", "mask_mod", "deterministic", "batch_invariant"),
)


class Shape(NamedTuple):
    batch: int
    seqlen_q: int
    seqlen_kv: int

    @classmethod
    def of(cls, params: AttentionParams) -> "Shape":
        return cls(params.batch_size, params.max_seqlen_q, params.max_seqlen_kv)


class Kind(NamedTuple):
    """What the calls in one row of the report have in common, which is no length."""

    entry: str
    """The function that the program called, or "compiled"."""
    device: torch.device
    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    lengths: str
    """It is "self" with as many keys as queries, "decode" with few queries, and else "cross"."""
    options: tuple[str, ...]
    backend: str | None = None
    backward_backend: str | None = None
    reason: str = ""

    @classmethod
    def of(cls, entry: str, call: Call, decision: Decision) -> "Kind":
        return cls.unrouted(entry, call)._replace(
            backend=decision.backend,
            backward_backend=decision.backward_backend if call.params.is_training else None,
            reason=decision.why,
        )

    @classmethod
    def unrouted(cls, entry: str, call: Call) -> "Kind":
        params, traits = call.params, traits_of(call.params)
        _, queries, keys = Shape.of(params)
        layout = [x for x in (traits.mask, traits.sequences) if x not in ("none", "dense")]
        return cls(
            entry,
            call.q.device,
            dtype_name(params.qkv_dtype),
            params.num_heads,
            call.k.size(2),
            call.q.size(3),
            call.v.size(3),
            "self" if queries == keys else "decode" if queries <= FEW_QUERIES else "cross",
            (*layout, *(name for name in _OPTIONS if getattr(traits, name))),
        )


class Sample(NamedTuple):
    """What it takes to make a call again, with other values."""

    outline: Call
    decision: Decision
    sdpa_kernels: list[Any]
    """The kernels among which the program let PyTorch's SDPA choose."""


class Counts(NamedTuple):
    calls: int = 0
    backward_passes: int = 0
    pairs: int = 0
    """The sum over the calls of the product of their `Shape`."""


@dataclass(eq=False)
class Group:
    """The calls of a kind that are about equally large."""

    calls: int = 0
    backward_passes: int = 0
    pairs: int = 0
    sample: Sample | None = None
    grad_out: Tensor | None = None
    """The layout of the output's gradient, on the meta device."""
    run_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_LATEST_CALLS))
    """The host's time in the plan, for the latest calls."""
    first_calls: int = 0
    first_seconds: float = 0.0
    """The time of the calls that were the first of their plan, and so may have compiled."""

    def counts(self) -> Counts:
        return Counts(self.calls, self.backward_passes, self.pairs)


@dataclass(eq=False)
class Row:
    least: Shape
    most: Shape
    groups: dict[tuple[int, ...], Group] = field(default_factory=dict)
    obstacle: str = ""
    """Why the calls cannot be compared with SDPA."""

    def group_for(self, shape: Shape) -> Group:
        self.least = Shape(*map(min, self.least, shape))
        self.most = Shape(*map(max, self.most, shape))
        size = tuple(int(_SIZES_PER_DOUBLING * math.log2(x or 1)) for x in shape)
        return self.groups.setdefault(size, Group())


@dataclass
class Stay:
    """Calls that were left to PyTorch's SDPA for one reason, and the shape of the first query."""

    reason: str
    query: str
    calls: int = 0


class Milestone(NamedTuple):
    calls: int
    seconds: float
    counts: dict[Group, Counts]


class Tally:
    def __init__(self) -> None:
        self.keeps_samples = False
        self.clear()

    def clear(self) -> None:
        self.rows: dict[Kind, Row] = {}
        self.stays: dict[str, Stay] = {}
        self.calls = 0
        self.has_captures = False
        self.has_derivatives = False
        """Whether there were JVPs or higher orders, without whose time nothing is predicted."""
        self.pace = Pace()
        """Its keys are pairs of a `Row` and one of `PASSES`."""
        self.began = self.latest = time.perf_counter()
        self.milestones: list[Milestone] = []
        """There is one before each call whose number is a power of two."""

    def row_for(self, kind: Kind, shape: Shape) -> Row:
        return self.rows.get(kind) or self.rows.setdefault(kind, Row(shape, shape))

    def note_call(self, group: Group, pairs: int) -> None:
        self.calls = calls = self.calls + 1
        self.latest = time.perf_counter()
        if not calls & (calls - 1):
            groups = (x for row in list(self.rows.values()) for x in list(row.groups.values()))
            self.milestones.append(Milestone(calls, self.latest, {x: x.counts() for x in groups}))
        group.calls += 1
        group.pairs += pairs

    def note_backward_pass(self, group: Group) -> None:
        self.latest = time.perf_counter()
        group.backward_passes += 1

    def note_stay(self, reason: str, query: object) -> None:
        # Sizes in a reason would otherwise make a row of each decode step.
        key = re.sub(r"\d+", "", reason)
        if key not in self.stays:
            self.stays[key] = Stay(reason, _describe(query))
        self.stays[key].calls += 1

    def after_warm_up(self) -> Milestone | None:
        """Return the milestone with between a half and three quarters of the calls after it."""
        return self.milestones[-2] if self.calls >= _FEWEST_FOR_A_STEP else None


def _describe(query: object) -> str:
    if not isinstance(query, Tensor):
        return type(query).__name__
    return "nested" if query.is_nested else str(list(query.shape))


tally = Tally()
