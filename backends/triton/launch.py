"""Launching a Triton kernel, so that a replay can launch it again from addresses alone."""

import inspect
import time
from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from attn_dispatch.backends.triton.rehearsal import rehearsed_kernels
from attn_dispatch.core import log
from attn_dispatch.core.recording import is_recording, note_launch, record_again, unrecorded
from attn_dispatch.core.replay import STREAM, Derived

_NO_HOOKS = None, None, None
"""These stand for a launch's metadata and its two hooks, as in Inductor's launches."""
_MAPS = 256
"""PyTorch's allocator gives each layer the same addresses on every step, so their maps are kept."""
_used: set[Any] = set()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
    if (rehearsed := rehearsed_kernels()) is not None:
        rehearsed.add(kernel.warmup(*arguments, grid=grid, **named))
        record_again()  # A step of the pass may keep a recording of its own.
        return
    began = time.perf_counter()
    compiled = unrecorded(partial(kernel[grid], *arguments, **named))
    if compiled is None:  # Triton's interpreter leaves nothing to launch again.
        record_again()
        return
    if compiled not in _used:
        _used.add(compiled)
        log.first_use(f"triton's {compiled.name}", began)
    if is_recording() and 0 not in grid:
        rest = (named[name] for name in kernel.arg_names[len(arguments) :])
        setup = *(*grid, 1, 1)[:3], STREAM, compiled.function, compiled.packed_metadata, *_NO_HOOKS
        _noting_launcher(compiled)(*setup, *_with_tensor_maps(compiled, arguments), *rest)


def bind_context() -> None:
    """Give this thread its CUDA context, which encoding a descriptor needs. A new one has none."""
    torch.cuda.set_device(torch.cuda.current_device())


def _noting_launcher(compiled: Any) -> Callable[..., None]:
    """Return a stand-in for the kernel's launcher, which notes the launch for a replay.

    Triton's launcher is Python that allocates scratch memory and then calls C. A replay of a kernel
    that needs none calls the C itself, with the arguments that this version of Triton gives it.
    """
    launcher, needs = copy(compiled.run), compiled.metadata
    if needs.tensordesc_meta:  # Triton then wraps the C in Python that encodes each descriptor.
        launcher.launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]
    if needs.global_scratch_size or needs.profile_scratch_size or needs.instrumentation_mode:
        return lambda *arguments: note_launch(launcher, arguments)
    noting = copy(launcher)
    noting.launch = lambda *arguments: note_launch(launcher.launch, arguments)
    return noting


def _with_tensor_maps(compiled: Any, arguments: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the arguments as the C takes them, with a descriptor's map, shape and strides apart."""
    formats = iter(compiled.metadata.tensordesc_meta or ())
    for argument in arguments:
        if hasattr(argument, "block_shape"):
            yield Derived(_map_maker(argument, next(formats)), argument.base)
            yield from (*argument.shape, *argument.strides)
        else:
            yield argument


def _map_maker(descriptor: Any, format_: Any) -> Callable[[int], Any]:
    """Return a function from a tensor's address to its tensor map, which keeps no tensor alive."""
    from triton.backends.nvidia.driver import make_tensordesc_arg as encode

    fields = vars(descriptor) | {"base": None}
    unused = (None,) * (len(inspect.signature(encode).parameters) - 2)  # It has one from 3.8 on.

    @lru_cache(maxsize=_MAPS)
    def map_at(address: int) -> Any:
        bind_context()
        base = SimpleNamespace(data_ptr=lambda: address)
        return encode(SimpleNamespace(**fields | {"base": base}), format_, *unused)[0]

    return map_at
