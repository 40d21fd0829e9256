"""Routing: the order of preference, for each pass, among the backends that can serve a call."""

import tomllib
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from attn_dispatch import configs
from attn_dispatch.backends import registry
from attn_dispatch.selection.conditions import Condition, Record, holds
from attn_dispatch.selection.names import members, parse_names
from attn_dispatch.selection.traits import Facts


def _parse_backends(value: Any) -> tuple[str, ...]:
    try:
        return parse_names("the list", value)
    except TypeError as error:  # pydantic reports where only for a ValueError
        raise ValueError(str(error)) from None


Backends = Annotated[tuple[str, ...], BeforeValidator(_parse_backends)]


class Route(Record):
    when: Condition = Field(default_factory=dict)
    forward: Backends
    backward: Backends | None = None
    """By default the same as `forward`."""
    reason: str = "a route in ATTN_DISPATCH_CONFIG"


class Routing(Record):
    when: Condition
    """The platforms that it is for."""
    routes: tuple[Route, ...]


class Preference(NamedTuple):
    forward: tuple[str, ...]
    backward: tuple[str, ...]
    reasons: dict[str, str]
    """For each backend, the reason of the route that placed it."""


@cache
def shipped() -> tuple[Routing, ...]:
    files = sorted((configs.ROOT / "routing").iterdir(), key=lambda file: file.name)
    return tuple(Routing.model_validate(tomllib.loads(file.read_text("utf-8"))) for file in files)


def preference(facts: Facts, user_routes: Sequence[Route]) -> Preference:
    """Matching routes apply in order. Each places the backends that no earlier one has."""
    routes = [*user_routes]
    for routing in shipped():
        if holds(routing.when, facts):
            routes += routing.routes
    routes = [route for route in routes if holds(route.when, facts)]
    routes.append(Route(forward=registry.names(), reason="nothing faster can serve the call"))
    reasons = {name: route.reason for route in reversed(routes) for name in members(route.forward)}
    return Preference(
        members([name for route in routes for name in route.forward]),
        members([name for route in routes for name in route.backward or route.forward]),
        reasons,
    )
