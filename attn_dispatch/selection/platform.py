"""`Platform`: the device and libraries that a decision is made for."""

import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata

import torch

from attn_dispatch import configs

_DISTRIBUTIONS = ("triton", "flash-attn", "flash-attn-4", "nvidia-cudnn-frontend")


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A value, so that one machine can ask what another would do."""

    device: str
    """A torch device type, or "rocm"."""
    sm: int = 0
    """CUDA compute capability, such as 90."""
    name: str = ""
    libraries: tuple[tuple[str, str], ...] = ()
    """(name, version) of each library that is installed."""
    local_device: torch.device | None = field(default=None, repr=False)
    """Set on this machine's own platforms, whose libraries can be imported and asked."""

    @classmethod
    def current(cls, device: torch.device | str | None = None) -> "Platform":
        """This machine's `device`: by default the current GPU, or the CPU if there is none."""
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return _detect(device)

    @classmethod
    def named(cls, gpu: str) -> "Platform":
        """A GPU such as "h100" or "sm86", with every library installed at its checked version."""
        known = tomllib.loads((configs.ROOT / "platforms.toml").read_text("utf-8"))
        name = gpu.strip().lower()
        spelt_out = re.fullmatch(r"sm_?(\d{2,3})a?", name)
        if not spelt_out and name not in known["gpus"]:
            raise ValueError(f"gpu is {gpu!r}; expected {', '.join(known['gpus'])} or smNN")
        sm = int(spelt_out[1]) if spelt_out else known["gpus"][name]
        return cls(device="cuda", sm=sm, name=name, libraries=tuple(known["libraries"].items()))

    def version(self, library: str) -> str | None:
        """On this machine, any installed distribution counts: another backend may need one."""
        known = dict(self.libraries).get(library)
        return known or (_installed(library) if self.local_device else None)

    def __str__(self) -> str:
        name = self.name or self.device
        return f"{name} (sm{self.sm})" if self.sm and not name.startswith("sm") else name


@cache
def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def _detect(device: torch.device) -> Platform:
    libraries = {"torch": str(torch.__version__)}
    libraries |= {name: version for name in _DISTRIBUTIONS if (version := _installed(name))}
    if "triton" in libraries and os.environ.get("TRITON_INTERPRET") == "1":
        libraries["triton-interpreter"] = libraries["triton"]

    kind, sm, name = device.type, 0, ""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        kind, name = "rocm" if torch.version.hip else "cuda", properties.name
        if kind == "cuda":
            sm = 10 * properties.major + properties.minor
            with suppress(RuntimeError):  # raised for a cuDNN that does not fit this torch
                if cudnn := torch.backends.cudnn.version():
                    libraries["cudnn"] = f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"
    return Platform(
        device=kind, sm=sm, name=name, libraries=tuple(libraries.items()), local_device=device
    )
