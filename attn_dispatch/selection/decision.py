"""`Decision`: the result of backend selection, which errors, logs and the CLI all display."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from attn_dispatch.selection.conditions import spell
from attn_dispatch.selection.platform import Platform

Source = Literal["rule", "measurement", "override", "first call"]


@dataclass(frozen=True)
class Reason:
    """One reason why a backend cannot or may not serve a call."""

    field: str
    """The property of the call or the machine that is in the way, such as "head_dim"."""
    asked: Any = dataclasses.field(hash=False)  # it may be a dict
    """The value that it has."""
    supported: Any
    """The values that the backend would take."""
    note: str = ""
    """The reason in words, where the three fields alone would not explain it."""

    def __str__(self) -> str:
        if self.note:
            return self.note
        if self.asked is True:
            return f"{self.field} is not supported"
        return f"{self.field}={self.asked} is not supported (supported: {spell(self.supported)})"


@dataclass(frozen=True, kw_only=True)
class Decision:
    backend: str | None
    """The backend of the forward pass. It is None only in the decision of a `NoBackendError`."""
    backward_backend: str | None
    """The backend of the backward pass.

    It is None if the call needs no gradients, has no dropout and is not deterministic.
    """
    available: tuple[str, ...]
    """Every backend that can and may serve the call, best first.

    Batch invariance binds only the forward pass, so with it the backward backend may be missing.
    """
    rejected: dict[str, tuple[Reason, ...]] = field(hash=False)
    """The reasons against each backend that cannot or may not serve the call."""
    why: str
    """Why this backend was preferred, or the remedy if there is none."""
    forced_by: str | None
    """The override that named the backend, if one did."""
    platform: Platform
    """The device and the libraries for which it was decided."""
    context_parallel: str | None = None
    """How the call is shared among ranks, if it is."""
    decided_by: Source = "rule"
    """What decided: a route, a tuned profile, an override, or avoiding a slow start."""

    def explain(self) -> str:
        """Return the choice in words, with the reasons against each other backend."""
        lines = [self.summary()]
        if others := [name for name in self.available if name != self.backend]:
            lines.append(f"  also available: {', '.join(others)}")
        if self.backend is not None:
            lines.append(f"  decided by: {self.decided_by}")
        for name, reasons in self.rejected.items():
            lines.append(f"  rejected {name}:")
            lines.extend(f"    - {reason}" for reason in reasons)
        return "\n".join(lines)

    def summary(self) -> str:
        """Return the first line of `explain()`."""
        place = str(self.platform)
        if self.context_parallel:
            place += f" ({self.context_parallel})"
        if self.backend is None:
            return f"No backend can serve this call on {place}. {self.why}"
        chosen = self.backend
        if self.backward_backend not in (None, self.backend):
            chosen += f" forward, {self.backward_backend} backward"
        return f"{chosen} on {place}: {self.why}"


class NoBackendError(ValueError):
    """The call is valid, but no backend that is allowed can serve it."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        return self.decision.explain()
