"""Keeping from transformers' mask code a mask of ones, and positions that hold no documents.

Given positions, a graph of that code always looks for documents, and given a mask it always applies
it. All kinds of mask pass their arguments through one private function, which is wrapped. Only
there can they still be recognized as the model's own, before they are converted.
"""

import inspect
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, masking_utils

from attn_dispatch.core.torch_compat import private
from attn_dispatch.integrations.invariance import ADDITIVE_MASK, refuse_if_batch_invariant
from attn_dispatch.integrations.transformers.inputs import (
    current_inputs,
    inputs_for,
    note_graph,
    thread,
)
from attn_dispatch.integrations.transformers.structure import SWITCH, is_chosen, reads_positions

M = TypeVar("M", bound=nn.Module)

_FUNCTION = "_preprocess_mask_arguments"


def _parameters() -> tuple[str, ...]:
    """Return the names of the function's parameters, or none if it is not as we know it."""
    function = getattr(masking_utils, _FUNCTION, None)
    names = tuple(inspect.signature(function).parameters) if function else ()
    known = ("config", "inputs_embeds", "attention_mask", "position_ids")
    is_known = names[:3] + names[4:5] == known and names[3] in ("past_key_values", "cache")
    return names if is_known else ()


_PARAMETERS = _parameters()


def set_position_packing(model: M, enabled: bool) -> M:
    """Say whether a model's `position_ids` mark packed documents, as they do by default.

    The answer is kept and saved in the model's configuration. `cu_seq_lens_q` always counts.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled is {enabled!r}; expected True or False")
    modules = model.modules() if isinstance(model, nn.Module) else ()
    configs = [x.config for x in modules if isinstance(vars(x).get("config"), PreTrainedConfig)]
    if not configs:
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model")
    if not _PARAMETERS:
        raise NotImplementedError("set_position_packing does not support this transformers")
    for config in configs:
        setattr(config, SWITCH, enabled)
    return model


def watch_mask_arguments() -> None:
    """Wrap the function. Without that, masks are as right, and compiled ones less plain."""
    if not _PARAMETERS:
        return
    function = getattr(masking_utils, _FUNCTION)

    @wraps(function)
    def wrapped(config: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_chosen(config):
            return function(config, *args, **kwargs)
        given = {**dict(zip(_PARAMETERS[1:], args, strict=False)), **kwargs}
        mask, positions = _narrowed(config, given)
        return function(config, **{**given, "attention_mask": mask, "position_ids": positions})

    setattr(masking_utils, _FUNCTION, wrapped)


def _narrowed(config: Any, given: dict[str, Any]) -> tuple[Any, Tensor | None]:
    """Return the mask and the positions, with None for one that is known to say nothing."""
    mask, positions, cache = given["attention_mask"], given["position_ids"], given[_PARAMETERS[3]]
    if isinstance(mask, Tensor) and mask.is_floating_point() and mask.dim() == 4:
        refuse_if_batch_invariant(ADDITIVE_MASK)  # transformers hands it to the layers as it is.
    if given["inputs_embeds"].size(1) == 1 and cache is not None:
        return mask, positions
    if is_compiling := torch.compiler.is_compiling():
        note_graph()
    running, inputs = current_inputs(), inputs_for(config)
    is_unpacked = running is not None and running.is_unpacked and positions is running.positions
    if positions is None or is_unpacked or not reads_positions(config):
        positions = None
    elif inputs is None or (inputs.positions is not None and inputs.positions.dim() != 2):
        thread.positions = positions
    elif inputs.positions is None and is_compiling and mask is None and cache is None:
        # The model has counted its tokens itself.
        private.assert_on_device((positions.diff() == 1).all(), "the model's own positions jump")
        positions = None
    if running is not None and running.is_unpadded and mask is running.mask and _spans_keys(given):
        return None, None  # Beside a mask, transformers would not have read the positions.
    return mask, positions


def _spans_keys(given: dict[str, Any]) -> bool:
    """Tell whether the keys are just the mask's tokens, so that it tells nothing by its length."""
    length, cache = given["attention_mask"].size(1), given[_PARAMETERS[3]]
    if given.get("encoder_hidden_states") is not None or given["inputs_embeds"].size(1) != length:
        return False
    if cache is None:
        return True
    return not getattr(cache, "is_compileable", True) and cache.get_seq_length() == 0
