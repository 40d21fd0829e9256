"""Backend names, their capability files, and their modules, which are imported on first use."""

import re
import warnings
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path

import torch

from attn_dispatch import configs
from attn_dispatch.backends.contract import Backend

ENTRY_POINT_GROUP = "attn_dispatch.backends"

_MODULES = {
    "flash4": "flash.flash4",
    "flash2": "flash.flash2",
    "flash_torch": "flash.flash_torch",
    "cudnn_frontend": "cudnn.cudnn_frontend",
    "cudnn_torch": "cudnn.cudnn_torch",
    "triton": "triton.backend",
    "hopper": "hopper.backend",
    "sdpa_torch": "sdpa.sdpa_torch",
    "unfused": "unfused.backend",
}
BUILT_IN = tuple(_MODULES)
FAMILIES = {
    "flash": ("flash4", "flash2", "flash_torch"),
    "cudnn": ("cudnn_frontend", "cudnn_torch"),
}
ALIASES = {"fused": "cudnn"}
NEWER_THAN_PROFILES = frozenset({"hopper"})
"""These backends came after the first release that stored tuned profiles."""
WRITTEN_IN_TRITON = frozenset({"triton", "hopper"})
BUILT_ON = {"hopper": "triton"}
"""Each of these backends runs another's kernels too, so it is disabled along with that one.

Under batch invariance the two give the same bits.
"""


@cache
def names() -> tuple[str, ...]:
    """Return the names of the built-in backends, and then those of other packages."""
    return *BUILT_IN, *_plugins()


@cache
def _plugins() -> dict[str, metadata.EntryPoint]:
    found: dict[str, metadata.EntryPoint] = {}
    for point in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda x: x.name):
        is_taken = point.name in (*BUILT_IN, *FAMILIES, *ALIASES, *found)
        if is_taken or not re.fullmatch(r"[a-z][a-z0-9_]*", point.name):
            warnings.warn(
                f"ignoring the attention backend {point.name!r} ({point.value}); "
                "expected a name of its own, in lower-case letters, digits and underscores",
                stacklevel=1,
            )
        else:
            found[point.name] = point
    return found


def read_capabilities(name: str) -> str:
    """Return a backend's capability file. A plug-in's lies beside its module, left unimported."""
    if name in _MODULES:
        return (configs.ROOT / "capabilities" / f"{name}.toml").read_text("utf-8")
    module = _plugins()[name].module
    spec = util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {module!r}")
    return Path(spec.origin).with_name(f"{name}.toml").read_text("utf-8-sig")


@cache
def load(name: str) -> Backend:
    if name in _MODULES:
        return import_module(f"{__package__}.{_MODULES[name]}").BACKEND
    backend = _plugins()[name].load()
    if not isinstance(backend, Backend):
        raise TypeError(
            f"{_plugins()[name].value} is a {type(backend).__name__}; expected a Backend"
        )
    return backend


@cache
def import_error(name: str) -> str | None:
    try:
        load(name)
    except Exception as error:  # a broken binary package can raise anything
        return f"{type(error).__name__}: {error}"
    return None


@cache
def has_triton(device: torch.device) -> bool:
    """Tell whether our Triton kernels run on a device. Other backends use the small ones too."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and import_error("triton") is None
