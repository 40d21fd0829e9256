"""Estimating the costs of untimed calls, by kernel ridge regression on the timed ones.

Routes fitted to a few hundred calls pick up which traits happened to occur together. Fitted to
thousands of estimates, they do much better on calls that they have not seen.
"""

from collections.abc import Collection, Sequence
from itertools import chain, product
from math import log2

import torch
from torch import Tensor

from attn_dispatch.bench.routing.calls import (
    BACKENDS,
    PASSES,
    Row,
    drawn_kinds,
    entrants,
    params_of,
)
from attn_dispatch.bench.routing.models import TURNS
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.traits import CHOICES

_BASELINE = "triton"
"""The backend that costs are relative to. It serves every call, and the ratios vary smoothly."""
_LENGTH_SCALE, _RIDGE = 3.0, 0.01


def untimed_calls(kinds: range, platform: Platform, models: Collection[str] = TURNS) -> list[Row]:
    """Return rows for these kinds of call, with None as the cost of each pass that could run."""
    rows = []
    for call in chain.from_iterable(drawn_kinds(kinds, models)):
        row, names = call.row(), entrants(params_of(*call), platform)
        passes = PASSES if row["is_training"] else PASSES[:1]
        rows += [row | dict.fromkeys(map(" ".join, product(names, passes)))] if names else []
    return rows


def estimated(untimed: Sequence[Row], timed: Sequence[Row]) -> list[Row]:
    """Fill in the untimed rows with relative costs, for the backends that were timed."""
    rows = [{key: value for key, value in row.items() if value is not None} for row in untimed]
    for name, which in product(BACKENDS, PASSES):
        column, baseline = f"{name} {which}", f"{_BASELINE} {which}"
        if known := [row for row in timed if column in row and baseline in row]:
            ratios = torch.tensor([row[column] / row[baseline] for row in known]).double().log()
            ridge = _likeness(known, known) + _RIDGE * torch.eye(len(known))
            costs = (_likeness(untimed, known) @ torch.linalg.solve(ridge, ratios)).exp()
            for row, wanted, cost in zip(rows, untimed, costs.tolist(), strict=True):
                row |= {column: cost} if column in wanted else {}
    return rows


def _likeness(some: Sequence[Row], others: Sequence[Row]) -> Tensor:
    ours, theirs = (
        torch.tensor([*map(_point, rows)], dtype=torch.float64) for rows in (some, others)
    )
    return (torch.cdist(ours, theirs) / _LENGTH_SCALE).square().div(-2).exp()


def _point(row: Row) -> list[float]:
    """Return a row's feature vector, scaled so that a unit on any axis matters about equally.

    Sizes are capped where they no longer change the relative costs.
    """
    dim = row["head_dim"]
    return [
        1.5 * log2(dim),
        2.0 * (dim % 16 != 0),
        -log2(dim) % 1,  # what a tile of a power of two wastes
        min(log2(row["seqlen_q"]), 13) / 2,
        min(log2(row["keys_per_query"]), 13) / 1.5,
        min(log2(row["flops"]), 39) / 2,
        *(0.7 * (row[trait] == x) for trait in ("mask", "sequences") for x in CHOICES[trait]),
        row["heads"] != "mha",
        row["lengths"] != "equal",
        2.0 * row["softcap"],
        *(row[trait] for trait in ("deterministic", "alibi", "sinks")),
    ]
