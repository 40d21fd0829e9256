"""`get_attention_backend()`: the matrix, the overrides and the routing, put together."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from attn_dispatch.backends import registry
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.selection import matrix
from attn_dispatch.selection.across_ranks import AcrossRanks, across_ranks
from attn_dispatch.selection.decision import Decision, NoBackendError, Reason, Source
from attn_dispatch.selection.invariance import passed_over
from attn_dispatch.selection.names import members, parse_names
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.profile import profile_for
from attn_dispatch.selection.reporting import log_decision
from attn_dispatch.selection.routing import Preference, Ranking, preference
from attn_dispatch.selection.scope import scoped_names
from attn_dispatch.selection.settings import Settings, current_settings
from attn_dispatch.selection.slow_start import is_slow_to_start, is_worth_a_slow_start
from attn_dispatch.selection.traits import Traits, facts_of, traits_of

DECISION_CACHE_SIZE = 2048
_VARIABLE = "ATTN_DISPATCH_BACKEND"
_WITHOUT_INVARIANCE = (
    "batch_invariant or ATTN_DISPATCH_BATCH_INVARIANT is on. Turn it off, or change the call so "
    "that triton or hopper can serve it."
)

Occasion = Literal["inquiry", "call"]
"""An "inquiry" imports every candidate, and a "call" one that is slow to start only to run it."""


class _Force(NamedTuple):
    source: str
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.source} ({', '.join(self.names)})"


@dataclass(frozen=True, slots=True)
class _Question:
    traits: Traits
    platform: Platform
    settings: Settings
    force: _Force | None
    ranks: AcrossRanks | None
    ranking: Ranking | None
    occasion: Occasion
    may_start_slowly: bool
    examples: tuple[AttentionParams, ...] = field(compare=False)
    """Calls with these traits, for a library's own support check. They are not in the key."""


def get_attention_backend(params: AttentionParams, platform: Platform | None = None) -> Decision:
    """Decide which backend serves a call on `platform`, by default this machine.

    Raises:
        NoBackendError: No backend that is allowed can serve the call.
    """
    if not isinstance(params, AttentionParams):
        raise TypeError(f"params is a {type(params).__name__}; expected AttentionParams")
    if not isinstance(platform, Platform | None):
        raise TypeError(f"platform is {platform!r}; expected Platform.current() or .named(gpu)")
    return decide(params, platform or Platform.current(), current_settings())


def decide(
    params: AttentionParams,
    platform: Platform,
    settings: Settings,
    backend: str | Sequence[str] | None = None,
    occasion: Occasion = "inquiry",
) -> Decision:
    if params.deterministic is None:
        params = replace(params, deterministic=settings.is_deterministic(None))
    if params.batch_invariant is None:
        params = replace(params, batch_invariant=settings.batch_invariant)
    ranks, calls = across_ranks(params) if params.context_parallel else (None, (params,))
    traits, force = ranks.traits[0] if ranks else traits_of(params), force_of(backend, settings)
    # All ranks must get one answer, and their profiles and warm-ups may differ.
    ranking = None if ranks else profile_for(settings, platform).ranking(traits)
    may_wait = ranks is not None or is_worth_a_slow_start(traits)
    question = _Question(
        traits, platform, settings, force, ranks, ranking, occasion, may_wait, calls
    )
    decision = _answer(question)
    if decision.backend is None:
        raise NoBackendError(decision)
    return decision


def force_of(backend: str | Sequence[str] | None, settings: Settings) -> _Force | None:
    if backend is not None and (names := parse_names("backend", backend)):
        return _Force("the backend argument", names)
    if names := scoped_names():
        return _Force("use_backend", names)
    return _Force(_VARIABLE, settings.forced) if settings.forced else None


@lru_cache(maxsize=DECISION_CACHE_SIZE)
def _answer(question: _Question) -> Decision:
    is_invariant = question.traits.batch_invariant
    decision = _invariant_decision(question) if is_invariant else _decision(question)
    log_decision(decision, question.traits)
    return decision


def _invariant_decision(question: _Question) -> Decision:
    """Batch invariance binds only the forward pass, so the backward one is chosen without it."""
    decision = _decision(replace(question, ranking=None, may_start_slowly=True))
    if decision.backward_backend is None or question.traits.dropout:
        return decision
    traits = question.traits._replace(batch_invariant=False)
    examples = tuple(replace(x, batch_invariant=False) for x in question.examples)
    backward = _decision(replace(question, traits=traits, examples=examples)).backward_backend
    return replace(decision, backward_backend=backward or decision.backend)


def _decision(question: _Question) -> Decision:
    traits, platform, force = question.traits, question.platform, question.force
    unable = {name: _objections(name, question) for name in registry.names()}

    while True:
        rejected = unable | _passed_over(question, unable) if traits.batch_invariant else unable
        order, able, best = _ordered(question, rejected, None)
        if question.ranking and _tried_the_default(question, rejected, question.ranking):
            order, able, best = _ordered(question, rejected, question.ranking)
        chosen = _stand_ins(best, able, order, question) or best
        refusals = {name: found for name in chosen if (found := _library_refusal(name, question))}
        if not refusals:
            break
        unable |= refusals

    why, source = _grounds(chosen, best, order, question)
    return Decision(
        backend=chosen[0] if chosen else None,
        backward_backend=chosen[-1] if chosen and traits.is_training else None,
        available=tuple(able),
        rejected={name: reasons for name, reasons in rejected.items() if reasons},
        why=why,
        forced_by=force.source if force else None,
        platform=platform,
        context_parallel=question.ranks.summary if question.ranks else None,
        decided_by=source,
    )


def _passed_over(
    question: _Question, unable: dict[str, tuple[Reason, ...]]
) -> dict[str, tuple[Reason, ...]]:
    order = preference(facts_of(question.traits, question.platform), question.settings.routes)
    return passed_over(sorted(order.forward, key=lambda name: _rank(name, question)), unable)


def _ordered(
    question: _Question, rejected: dict[str, tuple[Reason, ...]], ranking: Ranking | None
) -> tuple[Preference, list[str], tuple[str, ...]]:
    """Return the routing order, the eligible backends (best first), and the chosen ones."""
    facts = facts_of(question.traits, question.platform)
    order = preference(facts, question.settings.routes, ranking)
    able = [name for name in order.forward if not rejected[name]]
    able.sort(key=lambda name: _rank(name, question))
    return order, able, _choose(able, order, question)


def _tried_the_default(
    question: _Question, rejected: dict[str, tuple[Reason, ...]], ranking: Ranking
) -> bool:
    """A measurement that left out the default says nothing about what beats it.

    A profile stays in force after an upgrade, so a backend that it may predate does not count.
    """
    untried = (Reason("profile", "untried", "tried"),)
    newer = dict.fromkeys(registry.NEWER_THAN_PROFILES - ranking.tried, untried)
    return ranking.tried.issuperset(_ordered(question, rejected | newer, None)[2])


def _grounds(
    chosen: tuple[str, ...], best: tuple[str, ...], order: Preference, question: _Question
) -> tuple[str, Source]:
    if question.force:
        return f"forced by {question.force}" if chosen else _remedy(question), "override"
    if not chosen:
        return _remedy(question), "rule"
    if chosen != best:
        slow = " and ".join(filter(is_slow_to_start, best))
        return f"{slow} is faster but takes seconds to start; warm_up() allows that", "first call"
    return order.reasons[chosen[0]], "measurement" if chosen[0] in order.measured else "rule"


def _objections(name: str, question: _Question) -> tuple[Reason, ...]:
    platform = question.platform
    overrides = _override_objections(name, question)
    absences = list(matrix.platform_objections(name, platform))
    limits = _call_objections(name, question)
    # An import can take seconds, so only a candidate gets one. A missing package fails at once.
    is_missing = platform.device == "cuda" and any(reason.asked is None for reason in absences)
    can_wait = question.occasion != "inquiry" and is_slow_to_start(name)
    worth_importing = is_missing or not (overrides or absences or limits or can_wait)
    failure = _import_failure(name) if platform.local_device and worth_importing else ()
    return (*overrides, *(failure or absences), *limits)


def _import_failure(name: str) -> tuple[Reason, ...]:
    if not (error := registry.import_error(name)):
        return ()
    note = f"cannot be imported: {error} ({matrix.capabilities(name).install})"
    return (Reason("import", error, "a library that imports", note),)


def _call_objections(name: str, question: _Question) -> list[Reason]:
    platform, ranks = question.platform, question.ranks
    if ranks and ranks.refusals:
        return list(ranks.refusals)
    reasons = (
        reason
        for traits in (ranks.traits if ranks else (question.traits,))
        for reason in matrix.call_objections(name, facts_of(traits, platform), platform)
    )
    return list({str(reason): reason for reason in reasons}.values())


def _override_objections(name: str, question: _Question) -> list[Reason]:
    force, settings = question.force, question.settings
    if force and name not in members(force.names):
        return [Reason("backend", force.names, (name,), f"not chosen by {force}")]
    if name in settings.disabled and not (force and _outranks(force, name, settings)):
        setting = settings.disabled[name]
        return [Reason("disabled", setting, "not disabled", f"disabled by {setting}")]
    return []


def _outranks(force: _Force, name: str, settings: Settings) -> bool:
    """Tell whether forcing re-enables a disabled backend.

    Forcing a family does so only if all of its members are disabled.
    """
    if force.source == _VARIABLE and name not in settings.switched_off_by_nvte:
        return False
    groups = (members([one]) for one in force.names)
    return any(name in group and settings.disabled.keys() >= set(group) for group in groups)


def _rank(name: str, question: _Question) -> int:
    """Return a backend's index in the forced list, so that sorting keeps the user's order."""
    names = question.force.names if question.force else ()
    return next((index for index, one in enumerate(names) if name in members([one])), 0)


def _choose(able: list[str], order: Preference, question: _Question) -> tuple[str, ...]:
    """Return the forward backend, and the backward backend if it is a different one."""
    if not able or not question.traits.is_training or question.traits.dropout:
        return tuple(able[:1])
    backward = min(able, key=lambda name: (_rank(name, question), order.backward.index(name)))
    return tuple(dict.fromkeys((able[0], backward)))


def _stand_ins(
    best: tuple[str, ...], able: list[str], order: Preference, question: _Question
) -> tuple[str, ...]:
    """Return fused backends that spare a first call the wait for a slow start, or else ()."""
    if question.may_start_slowly or question.force or not order.is_shipped:
        return ()
    fused = (name for name in able if name in registry.BUILT_IN and name != "unfused")
    quick = [name for name in fused if not is_slow_to_start(name)]
    return _choose(quick, order, question) if is_slow_to_start(*best) else ()


def _library_refusal(name: str, question: _Question) -> tuple[Reason, ...]:
    device = question.platform.local_device
    if device is None:
        return ()
    if failure := _import_failure(name):
        return failure
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        calls = (replace(x, is_training=question.traits.is_training) for x in question.examples)
        refusal = next((x for x in map(registry.load(name).refusal, calls) if x is not None), None)
    if refusal is None:
        return ()
    return (Reason("support_check", refusal, "what the library accepts", f"refused: {refusal}"),)


def _remedy(question: _Question) -> str:
    platform = question.platform
    capable = [
        name
        for name in registry.names()
        if _override_objections(name, question)
        and not any(matrix.platform_objections(name, platform))
        and not _call_objections(name, question)
    ]
    if not capable and question.traits.batch_invariant:
        return _WITHOUT_INVARIANCE
    if not capable:
        return "Change the call so that one backend's reasons no longer hold."
    force, disabled = question.force, question.settings.disabled
    settings = dict.fromkeys(
        force.source if force and name not in members(force.names) else disabled[name]
        for name in capable
    )
    return f"It could run on {', '.join(capable)}: change {' or '.join(settings)} to allow that."
