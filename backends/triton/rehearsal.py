"""Compiling all the kernels that a function would launch, side by side, and launching none."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any

import torch

_kernels: ContextVar[set[Any] | None] = ContextVar("rehearsed_kernels", default=None)


def rehearsed_kernels() -> set[Any] | None:
    """Return the set to which a launch adds its kernel instead, or None outside a rehearsal."""
    return _kernels.get()


def rehearse(function: Callable[[], object]) -> None:
    """Call a function whose launches only start to compile, and wait until all are loaded.

    A kernel that does not compile or load is passed over, as its real launch will raise the error.
    """
    # Triton swaps the warning filters as it compiles, and its threads may restore the wrong ones.
    with warnings.catch_warnings(), ThreadPoolExecutor() as threads:
        # The caller may be in a compile mode of its own, and those do not nest.
        for kernel in Context().run(_compiled, function, threads):
            threads.submit(_load, kernel, torch.cuda.current_device())


def _compiled(function: Callable[[], object], threads: ThreadPoolExecutor) -> set[Any]:
    from triton import AsyncCompileMode, FutureKernel

    kernels: set[Any] = set()
    _kernels.set(kernels)
    with AsyncCompileMode(threads, ignore_errors=True):
        function()
    return {x.kernel for x in kernels if isinstance(x, FutureKernel)} - {None}


def _load(kernel: Any, device: int) -> object:
    """Up to Triton 3.6 this builds the kernel's launcher with the C compiler."""
    torch.cuda.set_device(device)
    return kernel.run
