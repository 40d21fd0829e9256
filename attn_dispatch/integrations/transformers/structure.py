"""`Structure`: what a model hands to its layers in place of a dense mask."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attn_dispatch.integrations.invariance import refuse_if_batch_invariant
from attn_dispatch.integrations.transformers.dense import (
    Form,
    as_bias,
    has_attention_interface,
    hidden_keys,
)
from attn_dispatch.integrations.transformers.functions import MaskFunction

NAME = "attn_dispatch"
INSTEAD = (
    "A model that can use 'sdpa' may run within attn_dispatch.intercept_sdpa(). "
    "For BLOOM, call attn_dispatch.integrations.transformers.swap_bloom_attention(model)"
)
_UNSUPPORTED = (
    f"this model reads its attention mask itself, so it cannot use attn_implementation={NAME!r}. "
    f"Use 'eager' or 'sdpa'. {INSTEAD}"
)
SWITCH = "attn_dispatch_position_packing"
"""The attribute of a configuration that `set_position_packing` sets."""
_ALL = slice(None)


def is_chosen(config: Any) -> bool:
    """Tell whether a configuration names us. transformers has no public way to ask."""
    return getattr(config, "_attn_implementation", None) == NAME


def reads_text(config: Any) -> bool:
    return hasattr(config, "vocab_size") and not hasattr(config, "num_mel_bins")


def reads_positions(config: Any) -> bool:
    return getattr(config, SWITCH, True)


class Resizable(NamedTuple):
    """A packing in a form that gives a compiled layer nothing to specialize on."""

    arguments: dict[str, Any]
    """All but the offsets. The longest length is a dynamic integer."""
    offsets: Tensor
    """They are padded to a size that depends only on the number of tokens."""
    used: int


class Keys(NamedTuple):
    stored: int
    used: int
    """The number of keys in use. The rest are a static cache's spare room."""


def _on_dense(name: str) -> Callable[..., Any]:
    """Make an operator that applies to the mask as a tensor."""

    def operator(self: "Structure", other: Any) -> Any:
        if not isinstance(other, (Tensor, Structure, int, float)):
            return NotImplemented
        return getattr(self.dense(), name)(_spelled_out(other))

    return operator


class Structure:
    """Which keys each query sees, as arguments of `attention()`.

    To a model that computes with it on the way to us, it is eager attention's float mask.
    """

    ndim = 4
    """Models take a mask with fewer axes for one that is yet to be prepared."""

    def __init__(
        self,
        arguments: dict[str, Any],
        keys: Keys | None = None,
        may_pack: bool = False,
        form: Form | None = None,
        function: MaskFunction | None = None,
    ) -> None:
        self.arguments = arguments
        self.function = function
        """A rule that is no band. It is the whole mask, so there are no `arguments` beside it."""
        self.form = form
        """None for one that no model gets to see."""
        self.cut_from: tuple[Structure, slice] | None = None
        """If a model kept only some queries: the whole mask, and their rows in it."""
        self.keys = keys
        """None if it fits any number of keys."""
        self.may_pack = may_pack
        """Queries and keys are the same tokens, and nobody has looked for documents among them."""
        self.packed: dict[bool, tuple[Tensor, Structure]] = {}
        """Without a bias and with one: a layer's positions or offsets, and what it made of them."""
        self.read_ahead: str | None = None
        """The model's argument that `packed[False]` was made from, if all layers can rely on it."""
        self.resizable: Resizable | None = None
        self.unsplit: tuple[Structure, Tensor] | None = None
        """If it was split into documents: what it was before, and where they start."""
        self._copies: dict[torch.device, Structure] = {}

    @property
    def is_causal(self) -> bool:
        return "causal" in self.arguments.get("attn_mask_type", "")

    @property
    def mask(self) -> Tensor | None:
        """True means hidden: [b, skv] for padding, or with four axes."""
        return self.arguments.get("attention_mask")

    @property
    def lengths(self) -> Tensor | None:
        return self.arguments.get("seqlens_kv")

    def used_keys(self, stored: int) -> int:
        if self.keys is None:
            return stored
        if stored != self.keys.stored:
            _refuse()  # the layer added keys, and would have extended a dense mask
        return self.keys.used

    def with_arguments(self, **changes: Any) -> "Structure":
        """Return a copy with these arguments changed, in which no documents are looked for."""
        return Structure({**self.arguments, **changes}, self.keys, False, self.form, self.function)

    def arguments_for_call(self) -> dict[str, Any]:
        """Return the arguments, which for a graph take the form that serves every packing."""
        if self.resizable is None or not torch.compiler.is_compiling():
            return self.arguments
        arguments, offsets, used = self.resizable
        return {**arguments, "cu_seqlens_q": offsets[:used]}

    def hidden(self, rows: slice) -> Tensor:
        """Return these rows of the mask as [b, 1, rows, skv], where True means hidden.

        `rows` has no default, as Dynamo in torch 2.11 cannot take a slice for one.
        """
        if self.cut_from is not None:
            return self.cut_from[0].hidden(self.cut_from[1])[:, :, rows]
        if self.function is not None:
            return self.function.hidden(rows)
        form = self._form()
        return hidden_keys(self.arguments, form, self.used_keys(form.shape[3]), rows)

    # What follows is the part of a tensor's interface that models use on a mask.

    def dense(self) -> Tensor:
        """Refuse a model that never calls us, as it would gain nothing and pay for the mask."""
        if not has_attention_interface(self._form().config_module):
            _refuse()
        refuse_if_batch_invariant("this model makes a bias of its mask, which hides the padding")
        return as_bias(self.hidden(_ALL), self.dtype)

    def _form(self) -> Form:
        return _refuse() if self.form is None else self.form

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._form().shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._form().dtype

    @property
    def device(self) -> torch.device:
        return torch.device(self._form().device)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Structure":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Structure | Tensor":
        """Stay a structure on another device, for a model that is spread over several."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype == self.dtype:
            return self._moved(like.device)
        return self.dense().to(like) if like.is_floating_point() else _refuse()

    def _moved(self, device: torch.device) -> "Structure":
        """Return the copy on a device. Its layers share it, with all that they cache in it."""
        if device == self.device:
            return self
        if device in self._copies:
            return self._copies[device]
        moved = {name: x.to(device) for name, x in self.arguments.items() if isinstance(x, Tensor)}
        form = self._form()._replace(device=device)
        function = None if self.function is None else self.function.to(device)
        copy = Structure({**self.arguments, **moved}, self.keys, self.may_pack, form, function)
        copy.unsplit = self.unsplit and (self.unsplit[0]._moved(device), self.unsplit[1].to(device))
        if self.read_ahead is not None:
            source, packed = self.packed[False]
            copy.read_ahead, copy.packed[False] = self.read_ahead, (source, packed._moved(device))
        copy.cut_from = self.cut_from and (self.cut_from[0]._moved(device), self.cut_from[1])
        self._copies[device] = copy
        return copy

    def __getitem__(self, index: Any) -> "Structure | Tensor":
        """Stay a structure if only queries are dropped, as layers may yet find documents in it."""
        form, parts = self._form(), index if isinstance(index, tuple) else (index,)
        if parts and parts[0] is Ellipsis:
            parts = (_ALL,) * (5 - len(parts)) + parts[1:]
        parts = parts + (_ALL,) * (4 - len(parts))
        if len(parts) != 4 or not all(isinstance(x, slice) for x in parts):
            return self.dense()[index]
        b, h, queries, keys = torch.empty(form.shape, device="meta")[parts].shape
        if (b, h, queries, keys) == form.shape:
            return self
        if (b, h, form.shape[2], keys) != form.shape or self.cut_from is not None:
            return self.dense()[index]
        cut = Structure({}, form=Form((b, h, queries, keys), *form[1:]))
        cut.cut_from = self, parts[2]
        return cut

    __add__ = __radd__ = _on_dense("__add__")
    __mul__ = __rmul__ = _on_dense("__mul__")
    __sub__, __rsub__ = _on_dense("__sub__"), _on_dense("__rsub__")
    __truediv__ = _on_dense("__truediv__")
    __lt__, __le__ = _on_dense("__lt__"), _on_dense("__le__")
    __gt__, __ge__ = _on_dense("__gt__"), _on_dense("__ge__")
    __eq__, __ne__ = _on_dense("__eq__"), _on_dense("__ne__")
    __hash__ = object.__hash__

    def _refuse_operator(self, *_args: Any) -> NoReturn:
        _refuse()

    __invert__ = __and__ = __rand__ = __or__ = __ror__ = __setitem__ = _refuse_operator

    @classmethod
    def __torch_function__(
        cls, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if _takes_booleans(name) or (name.endswith("_") and isinstance(args[0], Structure)):
            _refuse()
        keywords = {key: _spelled_out(x) for key, x in (kwargs or {}).items()}
        return func(*_spelled_out(args), **keywords)

    def __getattr__(self, name: str) -> Any:
        """Leave out what would change a temporary in place, and what libraries only probe for."""
        is_served = not (name.startswith("_") or name.endswith("_") or _takes_booleans(name))
        if not is_served or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"{name}: {_UNSUPPORTED}")
        return lambda *args, **kwargs: getattr(self.dense(), name)(*args, **kwargs)


def _takes_booleans(name: str) -> bool:
    """Tell whether a function expects a boolean mask, and would invert the additive one."""
    return name in ("bool", "all", "any") or name.startswith(("logical_", "bitwise_"))


def _spelled_out(value: Any) -> Any:
    if type(value) in (list, tuple):
        return (
            [_spelled_out(x) for x in value]
            if type(value) is list
            else tuple(map(_spelled_out, value))
        )
    return value.dense() if isinstance(value, Structure) else value


def _refuse() -> NoReturn:
    raise NotImplementedError(_UNSUPPORTED)
