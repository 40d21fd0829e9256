"""Launching a Triton kernel, so that a replay can launch it again from addresses alone."""

import time
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from attn_dispatch.core import log
from attn_dispatch.core.recording import is_recording, note_launch, record_again, unrecorded
from attn_dispatch.core.replay import STREAM

_NO_HOOKS = None, None, None
"""These stand for a launch's metadata and its two hooks, as in Inductor's launches."""
_used: set[Any] = set()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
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
        _noting_launcher(compiled)(*setup, *arguments, *rest)


def _noting_launcher(compiled: Any) -> Callable[..., None]:
    """Return a stand-in for the kernel's launcher, which notes the launch for a replay.

    Triton's launcher is Python that allocates scratch memory and then calls C. A replay of a kernel
    that needs none calls the C itself, with the arguments that this version of Triton gives it.
    """
    launcher, needs = compiled.run, compiled.metadata
    if needs.global_scratch_size or needs.profile_scratch_size or needs.instrumentation_mode:
        return lambda *arguments: note_launch(launcher, arguments)
    noting = copy(launcher)
    noting.launch = lambda *arguments: note_launch(launcher.launch, arguments)
    return noting
