"""Setting up a model that selects "attn_dispatch": hooks, and warnings of unsupported layers.

transformers accepts a registered name for any model, and has no hook for that moment. So three
public methods of `PreTrainedModel` are wrapped. They do nothing more for models of other names.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any, NoReturn
from weakref import WeakSet

from torch import nn
from transformers import PreTrainedModel

from attn_dispatch.integrations.transformers.attention import attention_forward
from attn_dispatch.integrations.transformers.positions import carry_positions
from attn_dispatch.integrations.transformers.structure import INSTEAD, NAME, is_chosen
from attn_dispatch.integrations.transformers.towers import pack_towers

_SOFTMAXES = frozenset(("softmax", "Softmax", "scaled_dot_product_attention"))
_APPLIED = frozenset(
    (*inspect.signature(attention_forward).parameters, "is_causal", "sliding_window")
)
_REPORTED: WeakSet[nn.Module] = WeakSet()
"""The layers already warned of. A model's parts are set up once alone, and again with it."""


def watch_models() -> None:
    """Patch `PreTrainedModel` to set up each model that is built with or switched to our name."""
    _run_after("__init__", _refuse_in_tables)
    _run_after("post_init", _set_up)
    _run_after("set_attn_implementation", _set_up)


def _run_after(name: str, action: Callable[[Any], None]) -> None:
    method = getattr(PreTrainedModel, name)

    @wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if _is_chosen_anywhere(self.config):
            action(self)
        return result

    setattr(PreTrainedModel, name, wrapped)


def _is_chosen_anywhere(config: Any) -> bool:
    parts = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return is_chosen(config) or any(map(_is_chosen_anywhere, parts))


def _refuse_in_tables(model: nn.Module) -> None:
    """Add a clear refusal to the tables in which older models look up their attention class.

    Our name would be a bare KeyError there. A part that never reads the table can still be built.
    """
    for kind in type(model).__mro__:
        for table in list(getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()):
            eager = table.get("eager") if type(table) is dict else None
            if isinstance(eager, type) and issubclass(eager, nn.Module):
                table.setdefault(NAME, _refusal_for(eager.__name__, list(table)))


def _refusal_for(layer: str, names: list[str]) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"{layer} has attention code of its own, so it cannot use attn_implementation="
            f"{NAME!r}. Use one of {names} instead, for the whole model or, with a dict by "
            f"sub-config, for that part. {INSTEAD}"
        )

    return refuse


def _set_up(model: Any) -> None:
    modules = list(_chosen_modules(model, model.config))
    for module in modules:
        if isinstance(module, PreTrainedModel):
            carry_positions(module)
    pack_towers(model, modules)
    own = [x for x in _with_own_attention(modules) if x not in _REPORTED]
    if own:
        names = ", ".join(sorted({type(x).__name__ for x in own}))
        warnings.warn(
            f"attn_implementation={NAME!r} has no effect on {names} in {type(model).__name__}: "
            "these layers keep attention code of their own. To choose that knowingly, use "
            f"attn_implementation='eager' or 'sdpa'. {INSTEAD}",
            stacklevel=3,
        )
        _REPORTED.update(own)
    for source in {type(x).__module__ for x in modules if _calls_interface(x)}:
        if unknown := _unknown_options(source):
            warnings.warn(
                f"attn_implementation={NAME!r} ignores {', '.join(unknown)}, which eager attention "
                f"takes in {source}, so results may differ. Use attn_implementation='eager'",
                stacklevel=3,
            )


def _unknown_options(source: str) -> list[str]:
    """List the options of a model's eager attention function that we do not apply."""
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    options = list(inspect.signature(eager).parameters.values())[5:] if eager else []
    return [x.name for x in options if x.name not in _APPLIED and x.kind != x.VAR_KEYWORD]


def _chosen_modules(module: nn.Module, config: Any) -> Iterator[nn.Module]:
    """Yield the modules whose nearest configuration selects our attention."""
    if hasattr(getattr(module, "config", None), "sub_configs"):
        config = module.config
    if is_chosen(config):
        yield module
    for child in module.children():
        yield from _chosen_modules(child, config)


def _with_own_attention(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the attention layers that never call the attention interface.

    If other layers call it, only softmax attention counts: nobody expects us in a linear one.
    """
    is_served = any(map(_calls_interface, modules))
    layers = [
        x for x in modules if _is_attention(x) and not any(map(_calls_interface, x.modules()))
    ]
    with_softmax = [x for x in layers if not _SOFTMAXES.isdisjoint(_names_in(x))]
    return with_softmax if with_softmax or is_served else layers


def _is_attention(module: nn.Module) -> bool:
    return re.search("Attention|Attn", type(module).__name__) is not None


def _calls_interface(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_in(module)


def _names_in(module: nn.Module) -> frozenset[str]:
    """Collect the globals and attributes that a layer's methods mention."""
    kind: Any = type(module)
    return _names_in_class(kind)


@cache
def _names_in_class(kind: type) -> frozenset[str]:
    if issubclass(kind, PreTrainedModel):
        return frozenset()  # Its methods mention the interface only to check a name.
    members = (x for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x))
    codes = (getattr(inspect.unwrap(x), "__code__", x.__code__) for x in members)
    return frozenset(name for code in codes for name in code.co_names)
