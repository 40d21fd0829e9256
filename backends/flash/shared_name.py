"""Importing flash-attn-4 quickly, and though flash-attn 2 installs a `flash_attn` package too.

Their distributions have different names, which is how the matrix tells them apart. But flash-attn
2.8 also ships an early `flash_attn.cute`, which replaces flash-attn-4's if it is installed later
or comes first on the path.
"""

import base64
import gc
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata, util
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from attn_dispatch.configs import cache_directory
from attn_dispatch.core.tracing import outside_graphs

_INTERFACE = "flash_attn/cute/interface.py"
_KEEPS, _KEEPS_IN = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"


def import_flash4() -> ModuleType:
    metadata.distribution("flash-attn-4")  # raises if there is only flash-attn 2
    if _is_from_flash2():
        raise ImportError(
            "flash_attn.cute is the early copy inside flash-attn 2, not flash-attn-4's: "
            "reinstall flash-attn-4 after it, with pip's --force-reinstall --no-deps"
        )
    with _keeping_kernels(), _sparing_dynamo(), _without_collections():
        return import_module("flash_attn.cute.interface")


@contextmanager
def _keeping_kernels() -> Iterator[None]:
    """Unless the user has said otherwise. flash-attn-4 reads these variables as it is imported."""
    defaults = {_KEEPS: "1", _KEEPS_IN: str(cache_directory() / "flash4")}
    unset = [] if _KEEPS in os.environ else [name for name in defaults if name not in os.environ]
    os.environ.update({name: defaults[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


@contextmanager
def _sparing_dynamo() -> Iterator[None]:
    """Keep quack, which flash-attn-4 needs, from importing Dynamo. That would take seconds.

    It only wants `torch.compiler.disable` as a decorator, and gets one that imports Dynamo later.
    """
    real: Any = torch.compiler.disable

    def disable(fn: Any = None, *options: Any, **named: Any) -> Any:
        is_quacks = str(getattr(fn, "__module__", "")).startswith("quack.") and not options
        return outside_graphs(fn) if is_quacks and not named else real(fn, *options, **named)

    torch.compiler.disable = disable
    try:
        yield
    finally:
        torch.compiler.disable = real


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would add a third to the time of so large an import."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_from_flash2() -> bool:
    try:
        files = metadata.files("flash-attn") or []
    except metadata.PackageNotFoundError:
        return False
    recorded = next((file.hash for file in files if file.as_posix() == _INTERFACE), None)
    package = util.find_spec("flash_attn")
    if recorded is None or package is None or package.origin is None:
        return False
    found = Path(package.origin).parents[1] / _INTERFACE
    digest = hashlib.new(recorded.mode, found.read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=") == recorded.value
