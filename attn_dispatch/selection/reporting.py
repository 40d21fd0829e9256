"""Telling the user: the latest decision, the log of new ones, and the slow-path warning."""

import logging
import threading
import warnings

from attn_dispatch.core import log
from attn_dispatch.core.errors import SlowPathWarning
from attn_dispatch.core.params import AttentionParams
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.scope import ScopeMemory
from attn_dispatch.selection.traits import FEATURES, Traits, traits_of

_LARGE_FLOPS = 2**30
_warned: set[str] = set()
_thread = threading.local()


def latest_decision() -> Decision | None:
    return getattr(_thread, "decision", None)


def announce(decision: Decision, caller: ScopeMemory | None) -> None:
    """Make it the `last_decision` of this thread, and of the module that called."""
    _thread.decision = decision
    if caller is not None:
        caller.decision = decision


def log_decision(decision: Decision, traits: Traits) -> None:
    if log.shows(logging.DEBUG):
        log.write(f"[{describe_traits(traits)}] {decision.explain()}", logging.DEBUG)
    elif log.shows(logging.INFO):
        log.write(f"[{describe_traits(traits)}] {decision.summary()}")


def warn_if_slow(decision: Decision, params: AttentionParams) -> None:
    """Warn once for each set of reasons that sends a large GPU call to `unfused` unasked."""
    if decision.backend != "unfused" or traits_of(params).flops < _LARGE_FLOPS:
        return
    if decision.forced_by or len(decision.available) > 1:
        return
    explanation = decision.explain()
    if explanation not in _warned:
        _warned.add(explanation)
        message = f"This large attention call runs on the slow path.\n{explanation}"
        warnings.warn(message, SlowPathWarning, stacklevel=8)


def describe_traits(traits: Traits) -> str:
    sizes = f"b={traits.batch_size} h={traits.num_heads} d={traits.head_dim_qk}"
    words = [traits.qkv_dtype, traits.qkv_format, sizes, traits.heads, traits.sequences]
    words.append(f"mask={traits.mask}")
    return " ".join(words + [feature for feature in FEATURES if getattr(traits, feature)])
