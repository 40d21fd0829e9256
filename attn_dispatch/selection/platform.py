"""`Platform`: the device and libraries that a decision is made for."""

import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

import torch

from attn_dispatch import configs
from attn_dispatch.core.torch_compat.kernels import Swaps, absent_kernels, kernel_swaps

INTERPRETER = "triton-interpreter"
"""This stands among the libraries if Triton is installed and `TRITON_INTERPRET` is 1."""
_DISTRIBUTIONS = ("triton", "flash-attn", "flash-attn-4", "nvidia-cudnn-frontend")


@dataclass(frozen=True, kw_only=True)
class Platform:
    """A device and its libraries as plain data, so one machine can ask what another would do."""

    device: str
    """A torch device type, or "rocm"."""
    sm: int = 0
    """CUDA compute capability, such as 90."""
    name: str = ""
    libraries: tuple[tuple[str, str], ...] = ()
    """The (name, version) of each installed library."""
    local_device: torch.device | None = field(default=None, repr=False)
    """The torch device, set only on this machine, where libraries can be imported and asked."""
    absent_kernels: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The (name, reason) of each PyTorch kernel that is not built or was swapped out."""

    @classmethod
    def current(cls, device: torch.device | str | None = None) -> "Platform":
        """Describe `device` on this machine: by default the current GPU, or else the CPU."""
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return _detect(device, kernel_swaps())

    @classmethod
    def named(cls, gpu: str) -> "Platform":
        """Describe a GPU such as "h100" or "sm86", with all libraries at verified versions."""
        known = _known_platforms()
        name = gpu.strip().lower()
        spelt_out = re.fullmatch(r"sm_?(\d{2,3})a?", name)
        if not spelt_out and name not in known["gpus"]:
            raise ValueError(f"gpu is {gpu!r}; expected {', '.join(known['gpus'])} or smNN")
        sm = int(spelt_out[1]) if spelt_out else known["gpus"][name]
        libraries = tuple((x, versions[0]) for x, versions in verified_versions()[1].items())
        return cls(device="cuda", sm=sm, name=name, libraries=libraries)

    def version(self, library: str) -> str | None:
        """Return a library's version or None. On this machine, any installed package counts.

        A plug-in backend may need a package that `libraries` does not list.
        """
        known = dict(self.libraries).get(library)
        return known or (_installed(library) if self.local_device else None)

    def __str__(self) -> str:
        name = self.name or self.device
        return f"{name} (sm{self.sm})" if self.sm and not name.startswith("sm") else name


def verified_versions() -> tuple[str, dict[str, list[str]]]:
    """Return the GPU that the tests have run on, and the versions of each library that they had."""
    verified = _known_platforms()["verified"]
    return verified["gpu"], verified["libraries"]


def _known_platforms() -> dict[str, Any]:
    return tomllib.loads((configs.ROOT / "platforms.toml").read_text("utf-8"))


@cache
def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def _detect(device: torch.device, swaps: Swaps) -> Platform:
    libraries = {"torch": str(torch.__version__)}
    libraries |= {name: version for name in _DISTRIBUTIONS if (version := _installed(name))}
    if "triton" in libraries and os.environ.get("TRITON_INTERPRET") == "1":
        libraries[INTERPRETER] = libraries["triton"]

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
        device=kind,
        sm=sm,
        name=name,
        libraries=tuple(libraries.items()),
        local_device=device,
        absent_kernels=tuple(absent_kernels(swaps).items()) if kind == "cuda" else (),
    )
