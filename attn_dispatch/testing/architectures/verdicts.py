"""Running one model type on us and on eager attention, and judging the outputs."""

import copy
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from functools import cache
from itertools import islice
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import constants
from torch import Tensor
from transformers import AttentionInterface, AutoConfig
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from attn_dispatch.integrations.transformers.structure import NAME
from attn_dispatch.testing.architectures.configs import CUTS, shrink
from attn_dispatch.testing.architectures.feeding import (
    TOWERS,
    Trial,
    guesses,
    tower_guesses,
    variants,
)

TOLERANCE = 1e-4
"""The largest error that matches, as a share of an output's largest value."""
_MOST_ELEMENTS = 70_000_000
_ADDS_BOOLEANS = ("grounding-dino", "mm-grounding-dino")
"""These give BERT a boolean mask, which its eager attention wrongly adds to the scores."""
_CORRECTED = "Eager attention adds its boolean mask to the scores, so it was given an additive one."


class Verdict(StrEnum):
    MATCHES = "matches"
    REFUSED = "refused"
    OWN = "keeps its own attention"
    NONE = "has no attention"
    DIFFERS = "differs"
    UNCHECKED = "not checked"


class Result(NamedTuple):
    verdict: Verdict
    inputs: str = ""
    note: str = ""
    error: str = ""
    """What stopped a check, or what we raised."""


class Reference(NamedTuple):
    """An eager model, and the calls that it takes, each with its outputs."""

    model: Any
    config: Any
    answers: list[tuple[Trial, list[Tensor]]]
    failures: list[Exception]
    """What it raised on the other calls."""


@cache
def model_classes() -> dict[str, str]:
    """Name a class for each type: `AutoModel`'s, or else that of the first auto class with one."""
    tables = [x for name, x in vars(modeling_auto).items() if re.match("MODEL_.*_NAMES", name)]
    names = {kind: x for table in reversed(tables) for kind, x in table.items()}
    return {kind: x if isinstance(x, str) else x[0] for kind, x in sorted(names.items())}


def check(model_type: str) -> Result:
    """Build a tiny model of a type, with no network, and compare us with eager attention."""
    with (
        patch.object(constants, "HF_HUB_OFFLINE", True),
        torch.random.fork_rng(devices=()),
        torch.no_grad(),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        try:
            reference = _reference(model_type)
        except Exception as error:
            return _unchecked(error)
        inputs = ", ".join(trial.name for trial, _ in reference.answers)
        try:
            verdict, note = _judge(reference, warned)
        except Exception as error:
            if NAME in str(error):
                return Result(Verdict.REFUSED, inputs, _reason(error), _summary(error))
            return Result(Verdict.DIFFERS, inputs, "It raises another error.", _summary(error))
        failures = () if reference.answers else reference.failures[-1:]
        return Result(verdict, inputs, note, "".join(map(_summary, failures)))


def _reference(model_type: str) -> Reference:
    """Return the smallest model that runs, or else one that builds, or raise why none does."""
    kind, errors = getattr(transformers, model_classes()[model_type]), []
    default, unfed = AutoConfig.for_model(model_type), None
    for cut in CUTS:
        try:
            config = shrink(default, cut)
            model = _random_model(kind, config, _MOST_ELEMENTS // (3 if unfed else 1))
        except Exception as error:
            errors.append(error)
            continue
        failures: list[Exception] = []
        reference = Reference(model, config, _answers_of(model, failures), failures)
        # A larger model may mend sizes that do not fit together, but takes the same arguments.
        if reference.answers or all(isinstance(x, TypeError) for x in failures):
            return reference
        unfed = unfed or reference
    if unfed:
        return unfed
    raise errors[0]


def _build(kind: Any, config: Any, attention: str) -> Any:
    return kind._from_config(copy.deepcopy(config), attn_implementation=attention).eval()


def _random_model(kind: Any, config: Any, most_elements: int) -> Any:
    """Draw weights that keep activations near 1, so that no gate or small scale hides attention."""
    with torch.device("meta"), no_init_weights():
        outline = _build(kind, config, "eager")
    if sum(x.numel() for x in (*outline.parameters(), *outline.buffers())) > most_elements:
        raise MemoryError("the shrunk model is still too large")
    torch.manual_seed(0)
    with no_init_weights():
        model = _build(kind, config, "eager")
    state = model.state_dict()  # A frozen batch norm keeps its weights in buffers.
    frozen = ((key, x) for key, x in state.items() if re.search(r"\.(weight|bias)$", key))
    for name, x in (dict(frozen) | dict(model.named_parameters())).items():
        if x.is_floating_point() and x.numel() and x.squeeze().dim() > 1:
            x.normal_(std=(x.numel() // x.squeeze().size(0)) ** -0.5)
        elif x.is_floating_point():
            x.normal_(0 if re.search("bias|lambda_", name) else 1, 0.2)
    if config.model_type in _ADDS_BOOLEANS:
        model.text_backbone.register_forward_pre_hook(_with_additive_mask)
    return model


def _with_additive_mask(_model: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    ids, visible, *others = arguments
    return ids, visible.float().log(), *others


def _answers_of(model: Any, errors: list[Exception]) -> list[tuple[Trial, list[Tensor]]]:
    """Find a plain call that the eager model takes, and every further call that it takes too."""
    plain = next(_answers(model, guesses(model), errors), None)
    if plain is None:
        return []
    answers = [plain, *_answers(model, variants(model, plain[0]), errors)]
    for method in TOWERS if plain[0].name == "text" else ():
        answers += islice(_answers(model, tower_guesses(model, method), errors), 1)
    return answers


def _answers(
    model: Any, trials: Iterable[Trial], errors: list[Exception]
) -> Iterator[tuple[Trial, list[Tensor]]]:
    for trial in trials:
        try:
            outputs = list(_floats(trial.run(model)))
            if not outputs or outputs[0].isnan().any():
                raise ValueError("its output is not a number")
        except Exception as error:
            errors.append(error)
        else:
            yield trial, outputs


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Mapping):
        value = [x for name, x in value.items() if "attentions" not in name]
    if isinstance(value, (list, tuple)):
        for x in value:
            yield from _floats(x)
    elif isinstance(value, Tensor) and value.is_floating_point() and value.numel():
        yield value


def _judge(reference: Reference, warned: list[warnings.WarningMessage]) -> tuple[Verdict, str]:
    eager, config, answers, _ = reference
    with no_init_weights():
        ours = _build(type(eager), config, NAME)
    if not answers:  # We may yet have refused to build it.
        return Verdict.UNCHECKED, "It takes none of the generic inputs, even with eager attention."
    ours.load_state_dict(eager.state_dict(), assign=True)
    with _counted() as calls:
        for trial, expected in answers:
            if not (error := _error(ours, trial, expected)) <= TOLERANCE:
                return Verdict.DIFFERS, f"With {trial.name}, the error is {error:.1e}."
    named = (re.search(r"has no effect on (.*) in \w+:", str(x.message)) for x in warned)
    own = sorted({name for match in named if match for name in match[1].split(", ")})
    notes = {
        "Only that tower could be fed.": answers[0][0].method in TOWERS,
        f"A warning names {', '.join(own)}.": own,
        _CORRECTED: config.model_type in _ADDS_BOOLEANS,
    }
    note = " ".join(text for text, applies in notes.items() if applies)
    if calls:
        with _counted(query_scale=4.0):
            if any(_error(ours, *answer) > TOLERANCE for answer in answers):
                return Verdict.MATCHES, note
        return Verdict.UNCHECKED, "A wrong scale would not show in its output."
    if own:
        return Verdict.OWN, note
    if hasattr(sys.modules[type(ours).__module__], "ALL_ATTENTION_FUNCTIONS"):
        return Verdict.UNCHECKED, "The tiny model ran none of its attention layers."
    has_attention = any(re.search("Attention|Attn", type(x).__name__) for x in ours.modules())
    return Verdict.OWN if has_attention else Verdict.NONE, ""


@contextmanager
def _counted(query_scale: float = 1.0) -> Iterator[list[None]]:
    """Note each call of our attention function. A scale other than 1 makes its answers wrong."""
    attend = AttentionInterface()[NAME]
    calls: list[None] = []

    def counted(module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        return attend(module, query if query_scale == 1 else query * query_scale, *args, **kwargs)

    AttentionInterface.register(NAME, counted)
    try:
        yield calls
    finally:
        AttentionInterface.register(NAME, attend)


def _error(model: Any, trial: Trial, expected: list[Tensor]) -> float:
    """Return the largest relative error, leaving out left padding, for which we give 0."""
    masks = [x.bool() for key, x in trial.inputs.items() if "mask" in key and not x[:, 0].all()]
    errors = [torch.zeros(())]
    for result, right in zip(_floats(trial.run(model)), expected, strict=True):
        if masks:
            tokens = next((x for x in masks if x.shape == right.shape[:2]), None)
            if tokens is None:
                continue
            result, right = result[tokens], right[tokens]
        # Some outputs mark unused entries with an infinity, which would hide all other errors.
        result, right = (x.nan_to_num(1e3, 1e3, -1e3).clamp(-1e3, 1e3) for x in (result, right))
        errors.append((result - right).abs().max() / right.abs().max().clamp(min=1e-6))
    return float(torch.stack(errors).max())


def _unchecked(error: Exception) -> Result:
    note = "No tiny model could be built from its default configuration."
    if isinstance(error, ImportError):
        note = "It needs a library that is not installed."
    return Result(Verdict.UNCHECKED, "", note, _summary(error))


def _reason(error: Exception) -> str:
    """Return what our error says of the model, without its advice."""
    reason = re.sub(r"^\w+: ", "", re.split(r", so it cannot|\. ", str(error))[0])
    if reason.startswith("attn_implementation"):
        return f"`{NAME}` {reason.split(' ', 1)[1]}."
    return f"{reason[0].upper()}{reason[1:]}."


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
