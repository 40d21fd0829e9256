"""The inputs of the model that is running, which transformers does not show its mask function.

Masks are made once, before the layers and outside any that is compiled or checkpointed, so that is
the place to look for documents. Layers never read this state, so a recompute does not need it.
"""

import inspect
import threading
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from attn_dispatch.core.torch_compat.dynamo import at_trace_time
from attn_dispatch.core.tracing import is_traced
from attn_dispatch.dispatch.describe import can_sync
from attn_dispatch.integrations.transformers.structure import reads_positions

OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""The keywords with which transformers describes packed sequences."""

_UNREAD: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
"""The arguments that a model's graph takes with any values, so that reading them gains nothing."""


class Inputs:
    """The arguments of one call of a model, and what is known of their values."""

    def __init__(self, config: Any, given: dict[str, Any], is_stock: bool) -> None:
        self.config = config
        self.mask: Any = given.get("attention_mask")
        self.positions: Any = given.get("position_ids") if reads_positions(config) else None
        self.is_stock = is_stock and (self.positions is None or isinstance(self.positions, Tensor))
        """A model of transformers' own packs no documents but those in its arguments."""
        self.offsets = {name: given[name] for name in OFFSETS if given.get(name) is not None}
        self.has_source = given.get("encoder_hidden_states") is not None
        self.is_unpadded = False
        """The mask is known to be all ones."""
        self.is_unpacked = False
        """The positions are known to rise by 1."""
        self.outer: Inputs | None = None
        self.frame: FrameType | None = None
        """The frame that makes the call. None if the call is part of a graph."""
        self.irregular: tuple[set[str], list[str]] | None = None
        """The model's entry in `_UNREAD`, and what a graph of this call would add to it."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inputs: Inputs | None = None
        self.positions: Tensor | None = None
        """Positions that are on their way from transformers to the mask function."""


thread = _Thread()


def begin_call(
    model: Any, given: dict[str, Any], is_stock: bool, frame: FrameType | None
) -> Inputs:
    """Record a model's arguments until `end_call`."""
    inputs, outer = Inputs(model.config, given, is_stock), current_inputs()
    inputs.outer, inputs.frame = outer, frame
    if outer is not None:
        inputs.is_unpadded = outer.is_unpadded and inputs.mask is outer.mask
        inputs.is_unpacked = outer.is_unpacked and inputs.positions is outer.positions
    elif not is_traced():
        _read_values(inputs, model, given)
    thread.inputs = inputs
    return inputs


def end_call() -> Inputs | None:
    if (inputs := thread.inputs) is not None:
        # The frame holds these inputs, and a cycle would keep its tensors until a collection.
        thread.inputs, inputs.frame = inputs.outer, None
    return inputs


def current_inputs() -> Inputs | None:
    """Return the inputs of the innermost model that is running.

    No hook runs after a `KeyboardInterrupt`, so they count only while their call is on the stack.
    """
    inputs = thread.inputs
    if inputs is None or torch.compiler.is_compiling() or inputs.frame is None:
        return inputs
    frame = inspect.currentframe()
    while frame is not None and frame is not inputs.frame:
        frame = frame.f_back
    return None if frame is None else inputs


def inputs_for(config: Any) -> Inputs | None:
    """Return the running model's inputs, if they say all about the tokens of this configuration."""
    inputs = current_inputs()
    if inputs is None or not inputs.is_stock:
        return None
    is_own = config is inputs.config or config is getattr(inputs.config, "text_config", False)
    return inputs if is_own else None


def _read_values(inputs: Inputs, model: nn.Module, given: dict[str, Any]) -> None:
    """Find a mask of ones and plain positions by a sync, which a graph could not act on.

    The hooks of a compiled model run before its graph, which then has one version for each answer.
    """
    tokens = given.get("input_ids")
    tokens = given.get("inputs_embeds") if tokens is None else tokens
    if type(tokens) is not Tensor or tokens.dim() < 2 or tokens.size(1) < 2:
        return
    unread, tests = _UNREAD.setdefault(model, set()), {}
    if "mask" not in unread and _is_readable(inputs.mask, tokens):
        tests["mask"] = inputs.mask.all()
    if "positions" not in unread and _is_readable(inputs.positions, tokens):
        tests["positions"] = (inputs.positions.diff() == 1).all()
    failed = [name for name, holds in tests.items() if not holds]
    inputs.is_unpadded = "mask" in tests and "mask" not in failed
    inputs.is_unpacked = "positions" in tests and "positions" not in failed
    inputs.irregular = unread, failed


def _is_readable(x: Any, tokens: Tensor) -> bool:
    return type(x) is Tensor and x.dim() == 2 and x.size(1) == tokens.size(1) and can_sync(x)


@at_trace_time
def note_graph() -> None:
    """Let a graph that is traced for padding or packing serve the plain batches after it too.

    That spares them a sync each, and the first of them a second compilation of the whole model.
    """
    inputs = thread.inputs
    while inputs is not None and inputs.outer is not None:
        inputs = inputs.outer
    if inputs is not None and inputs.irregular is not None:
        inputs.irregular[0].update(inputs.irregular[1])
