"""A local search for one pass's routes, which adds, replaces and removes them to save time."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import combinations, permutations
from typing import NamedTuple

import torch
from torch import Tensor

from attn_dispatch.bench.routing.calls import BACKENDS, TRAITS, Row
from attn_dispatch.selection.conditions import Condition, Range
from attn_dispatch.selection.slow_start import is_slow_to_start
from attn_dispatch.selection.traits import Traits

MISSING = {
    (): 1.0,
    ("flash4", "cudnn_frontend"): 0.5,
    ("cudnn_frontend",): 0.15,
    ("flash4",): 0.15,
    ("cudnn_frontend", "cudnn_torch"): 0.2,  # as while lengths keep changing
    ("hopper",): 0.1,  # as with a Triton that is too new for it
    ("hopper", "flash4", "cudnn_frontend"): 0.1,
}
"""The sets of backends that a user may lack, and the weight of each such case."""
_MOST_TESTS, _MOST_NAMES, _BEAM = 4, 3, 30
_PRICE_OF_ROUTE, _PRICE_OF_TEST, _PRICE_OF_NAME = 1e-4, 3e-5, 2e-5
"""The share of the mean time that a route, a test or a name must save to be worth reading."""
_SLOW_START_HANDICAP = 0.04
"""A backend that takes seconds to start must be faster by this share to be worth a route."""
_BATCH = 256
"""Conditions are priced this many at a time, so that their matches stay in the CPU's caches."""
_SIZE_EXPONENT = 1 / 6
"""The exponent that weights calls by size: one with 64 times the FLOPs counts twice."""


class Fitted(NamedTuple):
    when: Condition
    order: tuple[str, ...]


class Costs:
    """The log costs of one pass, indexed by [case in `MISSING`, row], and NaN where missing."""

    def __init__(self, rows: Sequence[Row], which: str, handicap: float = 0.0) -> None:
        self.rows = [row for row in rows if any(f"{name} {which}" in row for name in BACKENDS)]
        self.of_backend: dict[str, Tensor] = {}
        for name in BACKENDS:
            costs = torch.tensor([row.get(f"{name} {which}", torch.nan) for row in self.rows]).log()
            costs += handicap * is_slow_to_start(name)
            if not costs.isnan().all():
                cases = [costs * (torch.nan if name in missing else 1) for missing in MISSING]
                self.of_backend[name] = torch.stack(cases)
        self._best = torch.stack([*self.of_backend.values()]).nan_to_num(torch.inf).amin(0)
        self._passing: dict[tuple[str, object], Tensor] = {}

    def matches(self, when: Condition) -> Tensor:
        matches = torch.ones(len(self.rows), dtype=torch.bool)
        for test in when.items():
            if test not in self._passing:
                self._passing[test] = torch.tensor([row[test[0]] in test[1] for row in self.rows])
            matches &= self._passing[test]
        return matches

    def under(self, routes: Sequence[Fitted]) -> Tensor:
        cost = torch.full_like(self._best, torch.nan)
        for when, order in routes:
            matches = self.matches(when)
            for name in filter(self.of_backend.__contains__, order):
                cost = torch.where(cost.isnan() & matches, self.of_backend[name], cost)
        return cost

    def regrets(self, routes: Sequence[Fitted]) -> Tensor:
        """Return the log of the routed cost over the best cost."""
        return (self.under(routes) - self._best).nan_to_num()


def is_a_case(missing: Collection[str], timed: Collection[str]) -> bool:
    """Tell whether a case in `MISSING` counts. To lack only untimed backends is to lack nothing."""
    return not missing or any(name in timed for name in missing)


def _price(route: Fitted) -> float:
    return _PRICE_OF_ROUTE + _PRICE_OF_TEST * len(route.when) + _PRICE_OF_NAME * len(route.order)


def fit(rows: Sequence[Row], which: str) -> list[Fitted]:
    """Fit the routes of one pass. The last route matches every call."""
    search = _Search(Costs(rows, which, _SLOW_START_HANDICAP))
    routes, before = search.with_default([]), None
    while routes != before:
        before, at = routes, 0
        while at < len(routes):
            routes, at = min(routes, *search.changes(routes, at), key=search.loss), at + 1
    return routes


class _Defaults:
    """Every order of all the backends, as a candidate for the last route.

    Calls that the same backends can serve all go to the same one. So their costs are summed first,
    and an order is then priced on a few dozen sums and not on thousands of calls.
    """

    def __init__(self, costs: Costs) -> None:
        self._names = [*costs.of_backend]
        self._costs = torch.stack([*costs.of_backend.values()], -1).flatten(0, 1).double()
        able, self._group = (~self._costs.isnan()).unique(dim=0, return_inverse=True)
        self._orders = torch.tensor([*permutations(range(len(self._names)))])
        first_able = able[:, self._orders].byte().argmax(2)
        self._chosen = self._orders.T.gather(0, first_able)

    def best(self, weights: Tensor) -> Fitted:
        weighted = self._costs.nan_to_num() * weights.flatten()[:, None]
        sums = weighted.new_zeros(len(self._chosen), len(self._names))
        totals = sums.index_add_(0, self._group, weighted).gather(1, self._chosen).sum(0)
        return Fitted({}, tuple(self._names[at] for at in self._orders[totals.argmin()]))


class _Search:
    def __init__(self, costs: Costs) -> None:
        self.costs, self.tests, names = costs, list(_tests(costs.rows)), [*costs.of_backend]
        self.matches = torch.stack([costs.matches(test) for test in self.tests])
        self.orders = [x for size in range(_MOST_NAMES) for x in permutations(names, size + 1)]
        self.of_order = torch.stack([costs.under([Fitted({}, order)]) for order in self.orders])
        self.defaults = _Defaults(costs)
        sizes = torch.tensor([row["flops"] ** _SIZE_EXPONENT for row in costs.rows])
        shares = [share * is_a_case(missing, names) for missing, share in MISSING.items()]
        self.weights = torch.tensor(shares)[:, None] * sizes / sizes.sum()

    def loss(self, routes: Sequence[Fitted]) -> float:
        regret = float((self.costs.regrets(routes) * self.weights).sum())
        return round(regret + sum(map(_price, routes)), 6)

    def changes(self, routes: list[Fitted], at: int) -> Iterator[list[Fitted]]:
        """Yield variants with a route inserted at index `at`, or that one removed or replaced."""
        before = routes[:at]
        for after in filter(None, (routes[at:], routes[at + 1 :])):
            yield self.with_default([*before, *after[:-1]])
            yield self.with_default([*before, self._best_between(before, after), *after[:-1]])

    def with_default(self, routes: list[Fitted]) -> list[Fitted]:
        return [*routes, self.defaults.best(self._weights_after(routes))]

    def _weights_after(self, routes: list[Fitted]) -> Tensor:
        return self.weights * self.costs.under(routes).isnan()

    def _best_between(self, before: list[Fitted], after: list[Fitted]) -> Fitted:
        """Find the best route to put between two lists, by a beam search over conditions."""
        weights = self._weights_after(before)
        is_open = weights.any(0)  # Earlier routes have settled the other calls in every case.
        savings = self.costs.under(after)[:, is_open] - self.of_order[:, :, is_open]
        savings = savings.mul_(weights[:, is_open]).nansum(1)
        passing = self.matches[:, is_open]
        prices = savings.new_tensor([_price(Fitted({}, order)) for order in self.orders])
        beam, found = [frozenset[int]()], []
        for size in range(1, _MOST_TESTS + 1):
            sets = list(dict.fromkeys(x | {at} for x in beam for at in self._tests_beside(x)))
            batches = torch.tensor([sorted(x) for x in sets]).split(_BATCH)
            saved = [reduce(torch.logical_and, passing[x.T]).float() @ savings.T for x in batches]
            gains, orders = (torch.cat(saved) - prices).max(1)
            ranked = gains.argsort(descending=True, stable=True).tolist()
            beam, top = [sets[at] for at in ranked[:_BEAM]], ranked[0]
            when = {trait: x for at in sorted(sets[top]) for trait, x in self.tests[at].items()}
            gain = float(gains[top]) - _PRICE_OF_TEST * size
            found.append((gain, Fitted(when, self.orders[orders[top]])))
        return max(found, key=lambda each: each[0])[1]

    def _tests_beside(self, taken: frozenset[int]) -> list[int]:
        traits = {trait for at in taken for trait in self.tests[at]}
        return [at for at, test in enumerate(self.tests) if traits.isdisjoint(test)]


def _tests(rows: Sequence[Row]) -> Iterator[Condition]:
    """Yield all one-trait conditions. Numbers get one bound, so routes extend beyond the sweep."""
    for trait in TRAITS:
        values = sorted({row[trait] for row in rows})
        if Traits.__annotations__[trait] is not int:
            for size in range(1, len(values)):
                for subset in combinations(values, size):
                    yield {trait: subset}
            continue
        for value in values[:-1]:
            most = value if trait == "head_dim" else 2 * value - 1
            yield {trait: Range(max=most)}
            yield {trait: Range(min=most + 1)}
