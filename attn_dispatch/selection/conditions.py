"""Conditions on traits, as the matrix, the routing and users' files all write them."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from attn_dispatch.selection.traits import CHOICES, ROUNDED, Facts, Traits

_TYPES = {**Traits.__annotations__, "sm": int, "device": str}


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Range(Record):
    """Both ends are included."""

    min: int = 0
    max: int | None = None
    exclude: tuple[int, ...] = ()

    def __contains__(self, value: int) -> bool:
        within = self.min <= value and (self.max is None or value <= self.max)
        return within and value not in self.exclude

    def __str__(self) -> str:
        if self.max is None:
            span = f"{self.min} or more" if self.min else "any"
        else:
            span = f"{self.min} to {self.max}" if self.min else f"up to {self.max}"
        return f"{span} except {spell(self.exclude)}" if self.exclude else span


def _parse(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {field: _parse_allowed(field, allowed) for field, allowed in table.items()}


def _parse_allowed(field: str, allowed: Any) -> Range | tuple[Any, ...]:
    if field not in _TYPES:
        raise ValueError(f"unknown field {field!r}; expected one of {', '.join(_TYPES)}")
    kind = _TYPES[field]
    if isinstance(allowed, dict) and kind is int:
        span = Range(**allowed)
        edges = (span.min, 0 if span.max is None else span.max + 1)
        if field in ROUNDED and (span.exclude or any(edge & (edge - 1) for edge in edges)):
            raise ValueError(f"{field} is rounded: min must be a power of two, and max one below")
        return span
    if field in ROUNDED:
        raise ValueError(f"{field} is {allowed!r}; expected a range, such as {{ max = 1023 }}")
    values = tuple(allowed) if isinstance(allowed, list) else (allowed,)
    for value in values:
        if type(value) is not kind or value not in CHOICES.get(field, (value,)):
            expected = ", ".join(CHOICES[field]) if field in CHOICES else f"type {kind.__name__}"
            raise ValueError(f"{field} is {value!r}; expected {expected}")
    return values


Condition = Annotated[dict[str, Range | tuple[Any, ...]], BeforeValidator(_parse)]


def holds(condition: Condition, facts: Facts) -> bool:
    return all(facts[field] in allowed for field, allowed in condition.items())


def written(condition: Condition) -> dict[str, Any]:
    """As a file gives it."""
    return {field: _written(allowed) for field, allowed in condition.items()}


def _written(allowed: Range | tuple[Any, ...]) -> Any:
    if isinstance(allowed, Range):
        return allowed.model_dump(mode="json", exclude_defaults=True)
    return allowed[0] if len(allowed) == 1 else list(allowed)


def describe_errors(error: ValidationError, most: int | None = None) -> str:
    """Of a file that does not fit its record."""
    return "; ".join(map(_describe, error.errors()[:most]))


def _describe(error: Any) -> str:
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"unknown key {where}"
    return f"{where or 'the file'}: {error['msg'].removeprefix('Value error, ')}"


def spell(allowed: object) -> str:
    return ", ".join(map(str, allowed)) if isinstance(allowed, tuple) else str(allowed)
