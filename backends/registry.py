"""Backend names, and their modules, which are imported on first use."""

from functools import cache
from importlib import import_module

from attn_dispatch.backends.contract import Backend

_MODULES = {
    "flash4": "flash.flash4",
    "flash_torch": "flash.flash_torch",
    "cudnn_frontend": "cudnn.cudnn_frontend",
    "cudnn_torch": "cudnn.cudnn_torch",
    "triton": "triton.backend",
    "unfused": "unfused.backend",
}
NAMES = tuple(_MODULES)
FAMILIES = {
    "flash": ("flash4", "flash_torch"),
    "cudnn": ("cudnn_frontend", "cudnn_torch"),
}


@cache
def load(name: str) -> Backend:
    return import_module(f"{__package__}.{_MODULES[name]}").BACKEND


@cache
def import_error(name: str) -> str | None:
    try:
        load(name)
    except Exception as error:  # a broken binary package can raise anything
        return f"{type(error).__name__}: {error}"
    return None
