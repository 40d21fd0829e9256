"""What a sweep's worker does with one call: name its backends, rehearse one, or time them all."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from attn_dispatch.bench.routing.calls import Drawn, entrants
from attn_dispatch.bench.tuning import Subject, subject_of
from attn_dispatch.dispatch.tuning.measure import Trial, measure

_REPEATS = 3


def backends_of(device: torch.device, call: Drawn) -> list[str]:
    _, outline, platform = _subject(device, call)
    return entrants(outline.params, platform)


def rehearse(device: torch.device, call: Drawn, name: str, checks: bool) -> Trial:
    """Compile a backend's kernels and build its plans. The trial's times mean nothing."""
    return measure(_subject(device, call).outline, device, [name], 1, checks)[0]


def time_all(device: torch.device, call: Drawn, names: Sequence[str]) -> list[Trial]:
    return measure(_subject(device, call).outline, device, names, _REPEATS, checks=False)


@lru_cache(maxsize=256)
def _subject(device: torch.device, call: Drawn) -> Subject:
    """Describe a call once for all of its tasks. An outline holds no large tensor."""
    return subject_of(call.workload, device, call.kind.extra == "deterministic")
