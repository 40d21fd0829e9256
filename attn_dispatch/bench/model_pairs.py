"""One model on our attention and on a built-in one: their answers and their times."""

import copy
import gc
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from attn_dispatch.bench.model_cases import BLOCKS, EAGER, WHOLE, Case
from attn_dispatch.bench.model_steps import Answer, Step, blocks_of
from attn_dispatch.core.plan_cache import forget_plans
from attn_dispatch.core.timing import wall_ms
from attn_dispatch.integrations.transformers.structure import NAME
from attn_dispatch.selection.history import forget_shapes

_LARGEST_GAP = 0.1
"""The largest relative gap allowed between two answers. Many bf16 layers reach a few percent."""
_WARM_UPS = 2
_GRAPHS = {"recompile_limit": 64, "fail_on_recompile_limit_hit": True}
"""Two attentions in several kinds of block pass Dynamo's usual limit, and would run eagerly."""


class Pair(NamedTuple):
    """The steps of both attentions, warmed up and found to agree."""

    steps: dict[str, Step]
    gap: float
    """The largest relative gap between their answers."""

    def milliseconds(self, device: torch.device, repeats: int) -> dict[str, float]:
        """Return each attention's median wall time. They take turns, and each step is synced."""
        gc.collect()
        return wall_ms(self.steps, device, repeats, turn_ms=0)


def warmed_up(case: Case, model: Any, mode: str) -> Pair:
    """Compile and run both attentions on a model that was built for the case's peer.

    Raises:
        RuntimeError: Their answers differ.
    """
    torch.compiler.reset()  # each row stands for a program of its own
    forget_shapes()
    forget_plans()
    gaps = []
    if case.model.has_dropout:
        # The two draw different masks, so all but their losses is compared without dropout.
        steps = {x: _step(case, model, x, EAGER, without_dropout=True) for x in (case.peer, NAME)}
        gaps.append(_gap(*(step() for step in steps.values())))
    steps = {name: _step(case, model, name, mode) for name in (case.peer, NAME)}
    with torch.compiler.config.patch(_GRAPHS):  # type: ignore[attr-defined]
        for _ in range(_WARM_UPS):
            theirs, ours = (step() for step in steps.values())
            gaps.append(
                _gap({"losses": theirs["losses"]} if case.model.has_dropout else theirs, ours)
            )
    return Pair(steps, max(gaps))


def _step(case: Case, model: Any, attention: str, mode: str, without_dropout: bool = False) -> Step:
    """Build the step on a copy that shares the model's weights.

    So no turn switches anything, which could recompile, and the peer has none of our hooks.
    """
    shared = {id(x): x for x in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    # T5's encoder and decoder have configurations that the whole model's setting does not reach.
    for part in twin.modules():
        if isinstance(part, PreTrainedModel):
            part.set_attn_implementation(attention)
    if mode == BLOCKS:
        for block in blocks_of(twin):
            block.compile(dynamic=False)
    torch.manual_seed(0)
    step = case.build(torch.compile(twin, dynamic=False) if mode == WHOLE else twin, case.lengths)
    if without_dropout:
        twin.eval()
    return step


def _gap(theirs: Answer, ours: Answer) -> float:
    gaps = []
    for name in theirs:
        expected, found = (
            torch.cat([x.flatten() for x in of[name]]).float() for of in (theirs, ours)
        )
        gaps.append((found.dist(expected) / expected.norm()).item())
        if not gaps[-1] < _LARGEST_GAP:
            raise RuntimeError(f"the {name} of the two attentions differ by {gaps[-1]:.1%}")
    return max(gaps)
