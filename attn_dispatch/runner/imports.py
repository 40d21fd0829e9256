"""Import hooks, which put a drop-in in place only when the program imports its library."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FLASH_ATTN = "attn_dispatch.integrations.flash_attn"
_STAND_INS = {
    "flash_attn": _FLASH_ATTN,
    "flash_attn.flash_attn_interface": _FLASH_ATTN,
    "flash_attn.bert_padding": f"{_FLASH_ATTN}.bert_padding",
}
_FLASH_ATTN_VERSION = "2.8.3"


def register_with_transformers() -> None:
    """Make `attn_implementation="attn_dispatch"` work from when transformers is imported."""
    if "transformers" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _TransformersFinder())


def stand_in_for_flash_attn() -> None:
    """Serve `import flash_attn`, unless flash-attn 2 is installed.

    No distribution is made up for it, and that is what transformers and diffusers go by.
    """
    sys.meta_path.insert(0, _FlashAttnFinder())


def advise_on(error: BaseException) -> None:
    """Add a way out to the error of a program that wanted more of flash-attn than we serve."""
    is_about_it = isinstance(error, ImportError) and (error.name or "").startswith("flash_attn")
    if is_about_it and _is_served():
        error.add_note(
            "attn-dispatch run serves only a part of flash-attn. If the program can do without "
            "that package, pass --no-flash-attn."
        )


def _is_served() -> bool:
    return isinstance(getattr(sys.modules.get("flash_attn"), "__loader__", None), _FlashAttnFinder)


class _TransformersFinder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = _installed(name, path, self) if name == "transformers" else None
        if spec is not None and spec.loader is not None:
            spec.loader = _RegisteringLoader(spec.loader)
        return spec


class _RegisteringLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register()


def _register() -> None:
    try:
        import_module("attn_dispatch.integrations.transformers")
    except Exception as error:  # The program may well run without the name, on another version.
        warnings.warn(
            f"attn_implementation='attn_dispatch' is not available: {error!r}", stacklevel=1
        )


class _FlashAttnFinder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _STAND_INS:
            return None
        if name != "flash_attn":
            return ModuleSpec(name, self) if _is_served() else None
        # flash-attn-4 installs only the folder flash_attn/cute, which must stay within reach.
        if (installed := _installed(name, path, self)) is not None and installed.has_location:
            return None
        spec = ModuleSpec(name, self)
        folders = installed and installed.submodule_search_locations
        spec.submodule_search_locations = list(folders or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        ours = import_module(_STAND_INS[module.__name__])
        vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        if module.__name__ == "flash_attn":
            vars(module)["__version__"] = _FLASH_ATTN_VERSION
            import_module("flash_attn.flash_attn_interface")  # as the real package does


def _installed(name: str, path: Sequence[str] | None, hook: object) -> ModuleSpec | None:
    """Find what would be imported without the hook."""
    specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not hook)
    return next(filter(None, specs), None)
