"""`Derivative`: attention, or a derivative of it of any order, as a function of flat tensors.

Each derivative of one is another, and so is its `vmap`. So transforms compose in any order, and
kernels only ever meet plain tensors.

Its arguments are the forward pass's three results, which only spare a recomputation, then
`Call.tensors`, and then the tangents or gradients that each step adds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from attn_dispatch.core.call import Call
from attn_dispatch.core.mods.recorded import Mods
from attn_dispatch.core.params import AttentionParams

Tensors = Sequence[Any]
"""Any of these may be None."""

RESULTS = ("out", "lse", "max_logit")
_NAMES = (*RESULTS, *Call._fields[2:-2])
OUT, LSE, MAX_LOGIT, Q, K, V, BIAS, SINKS = range(_NAMES.index("sinks") + 1)
CAPTURED = len(_NAMES)
"""These are *roles*: the position of the argument that a tensor is shaped like."""


def name_of(role: int) -> str:
    """Return one of `RESULTS`, or the field of a `Call` that has this role."""
    return _NAMES[role] if role < CAPTURED else "captured"


class Step(NamedTuple):
    """One differentiation of the results at the positions `of`, by the arguments at those `by`."""

    is_forward: bool
    """A forward step takes tangents, and returns the earlier results followed by their tangents.

    A backward step takes the results' gradients, and returns the arguments'.
    """
    of: tuple[int, ...]
    by: tuple[int, ...]

    @property
    def added(self) -> int:
        """The number of arguments that the step adds."""
        return len(self.by if self.is_forward else self.of)


@dataclass(frozen=True)
class Derivative:
    params: AttentionParams
    scale: float
    mods: Mods | None
    input_count: int
    """The length of `Call.tensors`."""
    steps: tuple[Step, ...]

    def evaluate(self, arguments: Tensors) -> Tensors:
        """Compute the results from plain tensors."""
        raise NotImplementedError

    def then(self, step: Step) -> Self:
        return replace(self, steps=(*self.steps, step))

    def roles(self) -> tuple[list[int], list[int]]:
        """Return the roles of the arguments, and those of the results."""
        arguments, results = list(range(Q + self.input_count)), [OUT, LSE, MAX_LOGIT]
        for step in self.steps:
            of, by = [results[at] for at in step.of], [arguments[at] for at in step.by]
            arguments += by if step.is_forward else of
            results = results + of if step.is_forward else by
        return arguments, results

    @property
    def differentiated(self) -> set[int]:
        """The roles that have a tangent or a gradient."""
        roles, _ = self.roles()
        return {roles[at] for step in self.steps for at in step.by}

    def inputs_in(self, arguments: Tensors) -> Tensors:
        return arguments[Q : Q + self.input_count]

    def call_in(self, arguments: Tensors) -> Call:
        captured = tuple(arguments[CAPTURED : Q + self.input_count])
        fields: Tensors = *arguments[Q:CAPTURED], captured, self.mods
        return Call(self.params, self.scale, *fields)
