"""Backends that take seconds to start, and the calls that are worth that wait.

A kind of call keeps the backend that it first gets, so no later call of that kind waits.
"""

from attn_dispatch.backends import registry
from attn_dispatch.core.plan_cache import forget_plans
from attn_dispatch.selection import matrix
from attn_dispatch.selection.platform import Platform
from attn_dispatch.selection.settings import current_settings
from attn_dispatch.selection.traits import Traits

FLOPS_THAT_REPAY = 2**38
TRAINING_FLOPS_THAT_REPAY = 2**37
"""Where FA4 is routed to, it saves such calls tens of microseconds, which a long run repays."""

_is_warm = False


def warm_up() -> tuple[str, ...]:
    """Import the backends that are slow to start, and from now on use them wherever they are best.

    Without this they serve only large calls. Call it before the first step: the first call of
    each kind then waits for its kernels, unless an earlier run has left them on disk.

    Returns:
        The names of the backends that it has started, which leaves out any that cannot run here.
    """
    global _is_warm
    disabled, platform = current_settings().disabled, Platform.current()
    slow = (name for name in registry.names() if is_slow_to_start(name) and name not in disabled)
    usable = (name for name in slow if not any(matrix.platform_objections(name, platform)))
    started = tuple(name for name in usable if registry.import_error(name) is None)
    if not _is_warm:
        _is_warm = True
        forget_plans()
    return started


def is_slow_to_start(*names: str | None) -> bool:
    return any(matrix.capabilities(name).slow_start for name in names if name)


def is_worth_a_slow_start(traits: Traits) -> bool:
    least = TRAINING_FLOPS_THAT_REPAY if traits.is_training else FLOPS_THAT_REPAY
    return _is_warm or traits.flops >= least
