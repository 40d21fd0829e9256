"""Activation checkpointing, and the tracker of the generators of tensor parallelism."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor

from attn_dispatch.core.tracing import outside_graphs
from attn_dispatch.integrations.transformer_engine.conventions import as_device
from attn_dispatch.parallel.randomness import state_accessors

__all__ = ["CudaRNGStatesTracker", "checkpoint"]

GetTracker = Callable[[], Any]
"""A function that returns a `CudaRNGStatesTracker`, which may be Megatron's."""


class CudaRNGStatesTracker:
    """Named states of the current GPU's generator, or of the CPU's if there is no GPU."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Start a state under a new name, from a seed that no other state has."""
        if name in self.states_ or seed in self.seeds_:
            raise RuntimeError(f"the tracker already has the name {name!r} or the seed {seed}")
        self.states_[name] = torch.Generator(as_device()).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draw from the named state within a block, and leave the default state as it was."""
        if name not in self.states_:
            raise KeyError(f"the tracker has no state {name!r}; call add(name, seed) first")
        read, write = state_accessors(as_device())
        default = read()
        write(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = read()
            write(default)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: GetTracker | None = None,
    tp_group: object = None,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """Call `function`, and call it again in the backward pass in place of saving its activations.

    The recompute sees the same generators, the tracker's included. It is PyTorch's non-reentrant
    one whatever `use_reentrant` says, and so takes its `context_fn`. Other keywords go to
    `function`. The first three options may also lead `args`, as in TransformerEngine's old form.
    """
    if len(args) > 3 and isinstance(args[0], bool) and _are_tracker_and_group(*args[1:3]):
        (distribute_saved_activations, get_rng_state_tracker), args = args[:2], args[3:]
    if distribute_saved_activations:
        raise ValueError(
            "checkpoint does not support distribute_saved_activations=True; "
            "with sequence_parallel=True each rank saves only its own share of the input"
        )
    if get_rng_state_tracker is not None:
        return _with_tracker(get_rng_state_tracker, function, *args, **kwargs)

    def run(_on_device: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # PyTorch saves a GPU's generator only if it finds a positional tensor on that GPU.
    devices = [x.device for x in args if isinstance(x, Tensor) and not x.is_cpu]
    current = as_device() if torch.cuda.is_available() else "cpu"
    on_device = torch.empty(0, device=devices[0] if devices else current)
    return torch.utils.checkpoint.checkpoint(run, on_device, *args, use_reentrant=False, **kwargs)


def _are_tracker_and_group(get_tracker: object, group: object) -> bool:
    return callable(get_tracker) and (group is None or isinstance(group, dist.ProcessGroup))


@outside_graphs
def _with_tracker(
    get_tracker: GetTracker, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    tracker, calls = get_tracker(), count()
    before = _copied(tracker.get_states())

    def run(*args: Any, **kwargs: Any) -> Any:
        if next(calls) == 0:
            return function(*args, **kwargs)
        later = tracker.get_states()
        tracker.set_states(_copied(before))
        try:
            return function(*args, **kwargs)
        finally:
            tracker.set_states(later)

    return checkpoint(run, *args, **kwargs)


def _copied(states: Mapping[str, Any]) -> dict[str, Any]:
    """A tracker for CUDA graphs holds generators, which advance in place."""
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state
        for name, state in states.items()
    }
