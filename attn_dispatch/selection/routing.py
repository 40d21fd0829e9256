"""Routing: the order of preference, for each pass, among the backends that can serve a call."""

import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from attn_dispatch import configs
from attn_dispatch.backends import registry
from attn_dispatch.selection.conditions import Condition, Record, holds
from attn_dispatch.selection.names import members, parse_names
from attn_dispatch.selection.traits import OF_THE_LAYER, Facts


def _parse_backends(value: Any) -> tuple[str, ...]:
    try:
        return parse_names("the list", value)
    # Pydantic reports the location only for a ValueError.
    except TypeError as error:
        raise ValueError(str(error)) from None


Backends = Annotated[tuple[str, ...], BeforeValidator(_parse_backends)]


class Route(Record):
    when: Condition = Field(default_factory=dict)
    forward: Backends
    backward: Backends | None = None
    """The order for the backward pass, which defaults to `forward`."""
    reason: str = "a route in ATTN_DISPATCH_CONFIG"

    def backward_order(self) -> tuple[str, ...]:
        return self.backward or self.forward


class ShippedRoute(Route):
    for_accuracy: bool = False
    """Whether the route is for accuracy and not speed. It then precedes any measurement."""
    avoid: Backends = ()
    """Backends to remove from all matching shipped routes, so that they come last."""
    forward_only: bool = False
    """Whether the route leaves the backward pass to the other routes."""

    def backward_order(self) -> tuple[str, ...]:
        return () if self.forward_only else super().backward_order()


class Routing(Record):
    when: Condition
    """The platforms that these routes apply to."""
    routes: tuple[ShippedRoute, ...]


class Ranking(NamedTuple):
    """The measured (backend, microseconds) pairs of each pass, fastest first."""

    forward: tuple[tuple[str, float], ...]
    backward: tuple[tuple[str, float], ...]
    tried: frozenset[str]


class Preference(NamedTuple):
    forward: tuple[str, ...]
    backward: tuple[str, ...]
    reasons: dict[str, str]
    """The reason of the first route that lists each backend."""
    settled: tuple[str, ...]
    """The backends listed by user and accuracy routes, which measurements cannot reorder."""
    measured: tuple[str, ...]
    """The backends that a measurement ordered."""
    is_shipped: bool
    """Whether the order comes from the shipped routes alone, with no user route or profile."""


@cache
def shipped() -> tuple[Routing, ...]:
    files = sorted((configs.ROOT / "routing").iterdir(), key=lambda file: file.name)
    return tuple(Routing.model_validate(tomllib.loads(file.read_text("utf-8"))) for file in files)


def preference(
    facts: Facts, user_routes: Sequence[Route], ranking: Ranking | None = None
) -> Preference:
    """Order the backends. Each matching route adds its backends after those already listed."""
    own = [route for route in user_routes if holds(route.when, facts)]
    if facts["batch_invariant"]:
        return _for_the_layer(own)
    ours = [
        route
        for routing in shipped()
        if holds(routing.when, facts)
        for route in routing.routes
        if holds(route.when, facts)
    ]
    for avoiding in [route for route in ours if route.avoid]:
        ours = list(_without(ours, avoiding))
    first = [*own, *(route for route in ours if route.for_accuracy)]
    measured = _as_routes(ranking) if ranking else []
    last = Route(forward=registry.names(), reason="nothing faster can serve the call")
    routes = [*first, *measured, *ours, last]
    settled = _forward(first)
    return Preference(
        _forward(routes),
        members([name for route in routes for name in route.backward_order()]),
        _reasons(routes),
        settled,
        _forward(first + measured)[len(settled) :],
        is_shipped=not (own or measured),
    )


def _for_the_layer(own: Sequence[Route]) -> Preference:
    """Order the backends by nothing that may differ between two calls of one layer."""
    names = *registry.BUILT_ON, *registry.names()
    last = Route(forward=names, reason="it is batch invariant, at every size")
    routes = [*(route for route in own if route.when.keys() <= OF_THE_LAYER), last]
    order = _forward(routes)
    return Preference(order, order, _reasons(routes), settled=order, measured=(), is_shipped=False)


def _reasons(routes: Sequence[Route]) -> dict[str, str]:
    return {name: route.reason for route in reversed(routes) for name in members(route.forward)}


def _without(routes: Sequence[ShippedRoute], avoiding: ShippedRoute) -> Iterator[ShippedRoute]:
    """Remove the avoided backends. Add why to each reason, from the first route affected on."""
    avoided, note = members(avoiding.avoid), ""
    for route in routes:
        given = members(route.forward), members(route.backward or ())
        forward, backward = (tuple(x for x in names if x not in avoided) for names in given)
        note = note if forward == given[0] else f"; {avoiding.reason}"
        changes = {"forward": forward, "backward": backward, "reason": route.reason + note}
        yield route.model_copy(update=changes)


def _forward(routes: Sequence[Route]) -> tuple[str, ...]:
    return members([name for route in routes for name in route.forward])


def _as_routes(ranking: Ranking) -> list[Route]:
    passes = {"forward": ranking.forward, "backward": ranking.backward}
    figures = (
        f"{which} {', '.join(f'{name} {cost:.0f}' for name, cost in costs)}"
        for which, costs in passes.items()
        if costs
    )
    forward, backward = (tuple(name for name, _ in costs) for costs in passes.values())
    reason = f"the fastest in your profile, in microseconds: {'; '.join(figures)}"
    return [Route(forward=forward, backward=backward, reason=reason)]
