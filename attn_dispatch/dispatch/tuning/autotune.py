"""What ATTN_DISPATCH_AUTOTUNE and `attn-dispatch tune --run` do on first sight of a call."""

import threading
import uuid
import warnings
from dataclasses import replace
from functools import lru_cache

from attn_dispatch.core import log
from attn_dispatch.core.call import Call
from attn_dispatch.dispatch.tuning import samples
from attn_dispatch.dispatch.tuning.measure import candidates, measure, measurement_of
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.profile import (
    Profile,
    ProfileError,
    condition_for,
    is_profiled,
    profile_for,
)
from attn_dispatch.selection.profile_store import store
from attn_dispatch.selection.reporting import describe_traits
from attn_dispatch.selection.selector import decide
from attn_dispatch.selection.settings import Settings
from attn_dispatch.selection.traits import traits_of

_lock = threading.RLock()


def record_or_autotune(call: Call, platform: Platform, settings: Settings) -> None:
    """Record or measure the first call of each kind. It must not be forced, or in a capture."""
    if call.params.batch_invariant:
        if not call.params.is_training:
            return
        # Only its backward pass is open to choice, and that is routed as any other call's.
        call = call._replace(params=replace(call.params, batch_invariant=False))
    profile, traits = profile_for(settings, platform), traits_of(call.params)
    is_timed = platform.device in ("cuda", "rocm", "cpu")
    if call.params.context_parallel or not is_timed or not is_profiled(traits):
        return
    with _lock:
        if (kind := repr(condition_for(traits))) in _seen_by(profile):
            return
        _seen_by(profile).add(kind)
        if settings.record is not None:
            path = settings.record / f"{uuid.uuid4()}.pt"
            samples.save(samples.outline(call), platform, path)
        # A choice by timing could differ from run to run.
        elif not traits.deterministic and not _is_measured(call, platform, settings):
            _tune(call, profile, settings)


def _is_measured(call: Call, platform: Platform, settings: Settings) -> bool:
    return decide(call.params, platform, settings, occasion="call").decided_by == "measurement"


@lru_cache(maxsize=32)
def _seen_by(_profile: Profile) -> set[str]:
    return set()


def _tune(call: Call, profile: Profile, settings: Settings) -> None:
    names = candidates(call.params, profile.platform, settings)
    if len(names) < 2:
        return
    what = f"[{describe_traits(traits_of(call.params))}]"
    log.write(f"{what} measuring {', '.join(names)}")
    try:
        trials = measure(samples.outline(call), call.q.device, names)
    except RuntimeError as error:  # out of memory, which on a CPU has no type of its own
        _warn(f"{what} keeps the default routing, as it could not be measured: {error}")
        return
    for trial in trials:
        if trial.has_failed:
            _warn(f"{what} {trial.backend} failed its check: {trial.fault}")
    if (measurement := measurement_of(call.params, trials)) is None:
        return
    if settings.profile is not None:
        try:  # ranks that measured side by side all take the first one's result
            measurement = store(settings.profile, profile.platform, measurement, replace=False)
        except (OSError, ProfileError) as error:
            _warn(f"measurements last for this process only, as {settings.profile}: {error}")
    profile.add(measurement)


def _warn(message: str) -> None:
    warnings.warn(f"ATTN_DISPATCH_AUTOTUNE: {message}", stacklevel=1)
