"""The environment variables, read on every call and parsed when they change."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import torch

from attn_dispatch.backends.registry import BUILT_ON
from attn_dispatch.configs import cache_directory
from attn_dispatch.core import log
from attn_dispatch.core.errors import as_flag
from attn_dispatch.selection.names import members, parse_names
from attn_dispatch.selection.routing import Route
from attn_dispatch.selection.user_config import UserConfig, load_config

_NVTE_SWITCHES = {
    "NVTE_FLASH_ATTN_V2": "flash2",
    "NVTE_FLASH_ATTN_V4": "flash4",
    "NVTE_FLASH_ATTN": "flash",
    "NVTE_FUSED_ATTN": "cudnn",
    "NVTE_UNFUSED_ATTN": "unfused",
}
VARIABLES = (
    "ATTN_DISPATCH_BACKEND",
    "ATTN_DISPATCH_DISABLE",
    "ATTN_DISPATCH_DETERMINISTIC",
    "ATTN_DISPATCH_BATCH_INVARIANT",
    "ATTN_DISPATCH_LOG",
    "ATTN_DISPATCH_CHECK",
    "ATTN_DISPATCH_CONFIG",
    "ATTN_DISPATCH_PROFILE",
    "ATTN_DISPATCH_AUTOTUNE",
    "ATTN_DISPATCH_RECORD",
    *_NVTE_SWITCHES,
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
    "NVTE_DEBUG",
    "NVTE_DEBUG_LEVEL",
)

_RAW_NAMES = tuple(map(getattr(os.environ, "encodekey", str), VARIABLES))

_FLAGS = dict.fromkeys(("1", "true", "on", "yes"), True)
_FLAGS |= dict.fromkeys(("0", "false", "off", "no"), False)
_OFF = "off"
_QUIET = logging.WARNING
_LOG_LEVELS = {"info": logging.INFO, "debug": logging.DEBUG} | {
    word: logging.INFO if on else _QUIET for word, on in _FLAGS.items()
}
_NVTE_LOG_LEVELS = {"0": _QUIET, "1": logging.INFO, "2": logging.DEBUG}

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Settings:
    """The parsed environment. It compares by identity, as any change makes a new instance."""

    forced: tuple[str, ...]
    disabled: Mapping[str, str]
    """Each backend that is switched off, and the setting that does it."""
    switched_off_by_nvte: frozenset[str]
    """The part of `disabled` that ATTN_DISPATCH_BACKEND outranks."""
    deterministic: bool
    batch_invariant: bool
    check: bool
    routes: tuple[Route, ...]
    profile: Path | None
    """The profile's path, or None if profiles are switched off."""
    names_profile: bool
    """Whether the user gave the profile's path, and so expects a file there."""
    autotune: bool
    record: Path | None
    """The folder in which `tune` collects the calls of a command."""

    @property
    def watches_calls(self) -> bool:
        return self.autotune or self.record is not None

    def is_deterministic(self, asked: bool | None) -> bool:
        if asked is not None:
            return asked
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    def is_batch_invariant(self, asked: bool | None) -> bool:
        return self.batch_invariant if asked is None else bool(as_flag("batch_invariant", asked))


def current_settings() -> Settings:
    # os.environ.get raises and catches an exception per unset name. Its inner dict is 10x faster.
    raw = getattr(os.environ, "_data", None)
    if raw is None:
        return _read(tuple(map(os.environ.get, VARIABLES)))
    return _read(() if raw.keys().isdisjoint(_RAW_NAMES) else tuple(map(raw.get, _RAW_NAMES)))


@lru_cache(maxsize=1)
def _read(_values: tuple[object, ...]) -> Settings:
    env = {name: os.environ.get(name, "").strip() for name in VARIABLES}
    path = env["ATTN_DISPATCH_CONFIG"]
    config = load_config(path) if path else UserConfig()

    by_nvte = {
        name: f"{variable}=0"
        for variable, family in _NVTE_SWITCHES.items()
        if _choice(env, variable, _FLAGS) is False
        for name in members([family])
    }
    listed = parse_names("ATTN_DISPATCH_DISABLE", env["ATTN_DISPATCH_DISABLE"])
    by_ours = dict.fromkeys(members(config.disable), "ATTN_DISPATCH_CONFIG")
    by_ours |= dict.fromkeys(members(listed), "ATTN_DISPATCH_DISABLE")
    by_ours = {name: by_ours[base] for name, base in BUILT_ON.items() if base in by_ours} | by_ours

    nvte_deterministic = _choice(env, "NVTE_ALLOW_NONDETERMINISTIC_ALGO", _FLAGS) is False
    deterministic = _choice(env, "ATTN_DISPATCH_DETERMINISTIC", _FLAGS)
    nvte_level = _choice(env, "NVTE_DEBUG_LEVEL", _NVTE_LOG_LEVELS)
    nvte_level = nvte_level if _choice(env, "NVTE_DEBUG", _FLAGS) else None
    profile = _profile(env["ATTN_DISPATCH_PROFILE"], Path()) or _profile(
        config.profile.strip(), Path(os.path.expanduser(path)).parent
    )
    settings = Settings(
        forced=parse_names("ATTN_DISPATCH_BACKEND", env["ATTN_DISPATCH_BACKEND"]),
        disabled=by_nvte | by_ours,
        switched_off_by_nvte=frozenset(by_nvte.keys() - by_ours.keys()),
        deterministic=nvte_deterministic if deterministic is None else deterministic,
        batch_invariant=bool(_choice(env, "ATTN_DISPATCH_BATCH_INVARIANT", _FLAGS)),
        check=bool(_choice(env, "ATTN_DISPATCH_CHECK", _FLAGS)),
        routes=config.routes,
        profile=None if profile == _OFF else Path(profile or cache_directory() / "profile.json"),
        names_profile=profile not in ("", _OFF),
        autotune=bool(_choice(env, "ATTN_DISPATCH_AUTOTUNE", _FLAGS)),
        record=Path(env["ATTN_DISPATCH_RECORD"]) if env["ATTN_DISPATCH_RECORD"] else None,
    )
    log.ask_for(_choice(env, "ATTN_DISPATCH_LOG", _LOG_LEVELS) or nvte_level or _QUIET)
    return settings


def _profile(given: str, within: Path) -> str:
    """Resolve a profile setting to an absolute path, `_OFF`, or "" for the default path."""
    if (is_on := _FLAGS.get(given.lower())) is not None:
        return "" if is_on else _OFF
    return given and os.path.abspath(within / os.path.expanduser(given))


def _choice(env: Mapping[str, str], variable: str, meanings: Mapping[str, T]) -> T | None:
    value = env[variable]
    if value and value.lower() not in meanings:
        raise ValueError(f"{variable} is {value!r}; expected one of {', '.join(meanings)}")
    return meanings.get(value.lower())
