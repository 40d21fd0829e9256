"""Deciding which backends serve a checked `Call`."""

from collections.abc import Sequence

from attn_dispatch.core.call import Call
from attn_dispatch.core.tracing import is_captured
from attn_dispatch.selection.decision import Decision
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.reporting import announce, warn_if_slow
from attn_dispatch.selection.scope import ScopeMemory
from attn_dispatch.selection.selector import decide, force_of
from attn_dispatch.selection.settings import Settings


def select(
    call: Call, backend: str | Sequence[str] | None, settings: Settings, caller: ScopeMemory | None
) -> Decision:
    """Decide for a forward pass, and announce the decision."""
    platform, in_capture = Platform.current(call.q.device), is_captured(call.q.device)
    if settings.watches_calls and not in_capture and not force_of(backend, settings):
        from attn_dispatch.dispatch.tuning.autotune import record_or_autotune  # rarely needed

        record_or_autotune(call, platform, settings)
    decision = decide(call.params, platform, settings, backend, "call")
    announce(decision, caller)
    if call.q.is_cuda:
        warn_if_slow(decision, call.params)
    return decision


def is_provisional(call: Call, settings: Settings) -> bool:
    """Tell whether the next such call may be decided otherwise."""
    return settings.watches_calls and is_captured(call.q.device)
