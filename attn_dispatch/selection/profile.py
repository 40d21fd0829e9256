"""A tuned profile: what each backend cost on a platform. docs/tuning.md gives the format."""

import json
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, ValidationError

from attn_dispatch.backends import registry
from attn_dispatch.selection.conditions import Condition, Record, describe_errors, holds
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.routing import Ranking
from attn_dispatch.selection.settings import Settings
from attn_dispatch.selection.traits import ROUNDED, Traits, facts_of, round_down

FORMAT_VERSION = 2
"""Storing a new trait needs a new version, or earlier releases would take the file for damaged."""
_OF_NO_COST = ("qkv_format", "odd_dropout_rate")
_NOT_PROFILED = ("score_mod", "score_mod_grad", "mask_mod", "batch_invariant")
"""Batch invariance leaves only the backward pass to a profile, and does not change its cost."""
_SINCE_VERSION_2 = {"shared_prefix": (False,), "mixed_step": (False, True)}
"""What held for every call that a file of version 1 measured."""


class Measurement(Record):
    when: Condition
    forward: dict[str, PositiveFloat]
    """The forward time in microseconds of each backend whose answer was correct."""
    backward: dict[str, PositiveFloat] = Field(default_factory=dict)
    failed: tuple[str, ...] = ()

    @property
    def tried(self) -> frozenset[str]:
        return frozenset((*self.forward, *self.failed))


class Section(Record):
    device: str
    name: str
    sm: int
    libraries: dict[str, str]
    measurements: tuple[Measurement, ...] = ()

    @classmethod
    def of(cls, platform: Platform) -> "Section":
        libraries, name = dict(platform.libraries), platform.name
        if platform.device == "cpu":
            name = torch.cpu.get_capabilities().get("cpu_name", "")
        return cls(device=platform.device, name=name, sm=platform.sm, libraries=libraries)

    def differences(self, platform: Platform) -> list[str]:
        """List how `platform` differs from the one that this section was measured on."""
        then, now = self._identity(), self.of(platform)._identity()
        return [
            f"{key} was {then.get(key, 'absent')} and is {now.get(key, 'absent')}"
            for key in then | now
            if then.get(key) != now.get(key)
        ]

    def _identity(self) -> dict[str, object]:
        return {"the device": self.name or self.device, "sm": self.sm, **self.libraries}


class ProfileFile(Record):
    format_version: Literal[1, 2]
    platforms: tuple[Section, ...]


class ProfileError(ValueError):
    """The profile file cannot be used."""


class DamagedProfileError(ProfileError):
    """The profile file is corrupt, so a new profile may overwrite it."""


def read_profile(path: Path) -> ProfileFile:
    """Read and validate a profile file. Raise `ProfileError` or `OSError` if that fails."""
    text = path.read_bytes()
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix == ".json" or text.lstrip()[:1] in b"{":
            raise DamagedProfileError(f"it is damaged: {error}") from None
        data = None
    if not isinstance(data, dict) or not data.keys() & ProfileFile.model_fields.keys():
        raise ProfileError("it is no profile")
    if isinstance(version := data.get("format_version"), int) and version > FORMAT_VERSION:
        raise ProfileError(f"it has format version {version}, which needs a newer attn-dispatch")
    try:
        file = ProfileFile.model_validate(data)
    except ValidationError as error:
        raise DamagedProfileError(f"it is damaged: {describe_errors(error, most=1)}") from None
    if file.format_version == 1:
        for measurement in (x for section in file.platforms for x in section.measurements):
            measurement.when.update(_SINCE_VERSION_2)
    return file


def is_profiled(traits: Traits) -> bool:
    """Tell whether a profile covers a call. With mods, its cost depends on what those compute."""
    return not (traits.score_mod or traits.mask_mod)


def condition_for(traits: Traits) -> dict[str, Any]:
    """Return the condition that a measurement covers: sizes within the same power of two."""
    left_out = _OF_NO_COST + _NOT_PROFILED
    when = {name: x for name, x in traits._asdict().items() if name not in left_out}
    for name in (*ROUNDED, "batch_size"):
        least = round_down(when[name])
        when[name] = {"min": least, "max": max(2 * least - 1, 0)}
    return when


class Profile:
    """The measurements of one platform, as this process knows them."""

    def __init__(self, platform: Platform, measurements: tuple[Measurement, ...] = ()) -> None:
        self.platform, self._measurements = platform, list(measurements)
        self.ranking = lru_cache(maxsize=1024)(self._ranking)

    def add(self, measurement: Measurement) -> None:
        self._measurements.append(measurement)
        self.ranking.cache_clear()

    def _ranking(self, traits: Traits) -> Ranking | None:
        facts = facts_of(traits, self.platform)
        found = next((x for x in reversed(self._measurements) if holds(x.when, facts)), None)
        if found is None or not is_profiled(traits):
            return None
        # With dropout one backend runs both passes.
        forward = _cheapest_first(found.forward, found.backward if traits.dropout else {})
        return Ranking(forward, _cheapest_first(found.backward, {}), found.tried)


def _cheapest_first(
    costs: dict[str, float], more: dict[str, float]
) -> tuple[tuple[str, float], ...]:
    known = (pair for pair in costs.items() if pair[0] in registry.names())
    return tuple(sorted(known, key=lambda pair: pair[1] + more.get(pair[0], 0)))


@lru_cache(maxsize=32)
def profile_for(settings: Settings, platform: Platform) -> Profile:
    """Load the platform's profile. Warn and return an empty one if it is damaged or stale."""
    path = settings.profile
    if path is None or platform.local_device is None:
        return Profile(platform)
    try:
        sections = [x for x in read_profile(path).platforms if x.device == platform.device]
    except (OSError, ProfileError) as error:
        is_absent = isinstance(error, (FileNotFoundError, NotADirectoryError, PermissionError))
        if not (is_absent and (settings.watches_calls or not settings.names_profile)):
            _warn(path, str(error))
        return Profile(platform)
    nearest = min(sections, key=lambda section: len(section.differences(platform)), default=None)
    if nearest and (differences := nearest.differences(platform)):
        _warn(path, f"it is stale: {'; '.join(differences)}")
        return Profile(platform)
    return Profile(platform, nearest.measurements if nearest else ())


def _warn(path: Path, problem: str) -> None:
    remedy = "Run attn-dispatch tune again, or set ATTN_DISPATCH_PROFILE=off"
    message = f"Using the default routing and not the profile {path}: {problem}. {remedy}"
    warnings.warn(message, stacklevel=1)
