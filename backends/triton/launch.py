"""Launching a Triton kernel, so that a replay can launch it again from addresses alone."""

import time
from functools import partial
from typing import Any

from attn_dispatch.core import log
from attn_dispatch.core.recording import note_launch, record_again, unrecorded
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
    if 0 not in grid:
        rest = (named[name] for name in kernel.arg_names[len(arguments) :])
        setup = STREAM, compiled.function, compiled.packed_metadata, *_NO_HOOKS
        run = partial(compiled.run, *(*grid, 1, 1)[:3])
        note_launch(run, (*setup, *arguments, *rest))
