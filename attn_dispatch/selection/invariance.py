"""Under batch invariance, all of a layer's calls get one forward backend, or are refused.

Two backends that are each batch invariant still round differently from each other, unless one
is built on the other to give its bits.
"""

from collections.abc import Mapping, Sequence

from attn_dispatch.backends.registry import BUILT_ON
from attn_dispatch.selection.decision import Reason
from attn_dispatch.selection.traits import OF_THE_LAYER, Traits

_OF_ONE_CALL = frozenset(Traits._fields) - OF_THE_LAYER | {"support_check"}


def passed_over(
    order: Sequence[str], rejected: Mapping[str, tuple[Reason, ...]]
) -> dict[str, tuple[Reason, ...]]:
    """Reject each able backend that follows the layer's own, even if that refuses this call."""
    fit = [name for name in order if all(map(_is_about_one_call, rejected[name]))]
    if not fit:
        return {}
    note = f"{fit[0]} has this layer's batch-invariant calls, and another's bits would differ"
    reason = Reason("batch_invariant_backend", fit[0], "one backend for each layer", note)
    others = (name for name in fit if BUILT_ON.get(name, name) != BUILT_ON.get(fit[0], fit[0]))
    return {name: (reason,) for name in others if not rejected[name]}


def _is_about_one_call(reason: Reason) -> bool:
    """Tell whether a backend that gives this reason might serve other calls of the same layer."""
    fields = reason.asked if isinstance(reason.asked, dict) else (reason.field,)
    return not _OF_ONE_CALL.isdisjoint(fields)
