"""One packed call for the towers that pack their images or windows only for flash-attn.

For any other attention they wait for the lengths in each layer and make a call per window, or build
a dense mask. They ask through two functions, which are wrapped in the modules that define them.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

from torch import nn

from attn_dispatch.integrations.transformers.inputs import OFFSETS
from attn_dispatch.integrations.transformers.structure import is_chosen, reads_text

_ASKS, _MEASURES = "is_flash_attention_requested", "get_max_seqlen"
_FLASH = SimpleNamespace(_attn_implementation="flash_attention_2")
_TOWERS: set[str] = set()
"""The names of the configuration classes whose layers pass offsets of their own."""


def is_tower(config: Any) -> bool:
    return type(config).__name__ in _TOWERS


def pack_towers(model: nn.Module, modules: list[nn.Module]) -> None:
    """Have those of a model's `modules` that can pack do so whenever they select our attention."""
    packers = [x for x in modules if hasattr(x, "config") and _can_pack(type(x))]  # type: ignore[arg-type]
    for module in packers:
        # A tower may have a vocabulary too, of visual tokens. No layer for text has this parameter.
        takes_offsets = "cu_seqlens" in inspect.signature(type(module).forward).parameters
        if takes_offsets or not reads_text(module.config):
            _TOWERS.add(type(module.config).__name__)
            for source in (type(module).forward.__module__, "transformers.vision_utils"):
                _wrap(source, _ASKS, _asking)
                _wrap(source, _MEASURES, _measuring)
    if packers:
        _hook_outermost(model)


@cache
def _can_pack(kind: type[nn.Module]) -> bool:
    """Tell whether a stock module asks for flash-attn, and has offsets to give."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or not kind.forward.__module__.startswith("transformers."):
        return False
    keywords = (x for names in code.co_consts if isinstance(names, tuple) for x in names)
    return _ASKS in code.co_names and "cu_seq_lens_q" in (*keywords, *code.co_consts)


def _wrap(source: str, name: str, wrapper: Callable[[Any], Any]) -> None:
    function = getattr(sys.modules.get(source), name, None)
    if function is not None and not hasattr(function, "packs_towers"):
        wrapped = wraps(function)(wrapper(function))
        wrapped.packs_towers = True  # type: ignore[attr-defined]
        setattr(sys.modules[source], name, wrapped)


def _asking(function: Callable[..., bool]) -> Callable[..., bool]:
    def asks(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        return function(_as_flash(config), *args, **kwargs)

    return asks


def _measuring(function: Callable[..., Any]) -> Callable[..., Any]:
    def measures(cu_seqlens: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        return function(cu_seqlens, _as_flash(config), *args, **kwargs)

    return measures


def _as_flash(config: Any) -> Any:
    return _FLASH if is_tower(config) and is_chosen(config) else config


def _hook_outermost(module: nn.Module) -> None:
    if not is_tower(getattr(module, "config", None)):
        for child in module.children():
            _hook_outermost(child)
    elif _drop_text_offsets not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_drop_text_offsets, with_kwargs=True)


def _drop_text_offsets(tower: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Keep the text's offsets, which models hand to all their parts, apart from the tower's own."""
    if not is_chosen(tower.config):
        return None
    return args, {name: x for name, x in kwargs.items() if name not in OFFSETS}
