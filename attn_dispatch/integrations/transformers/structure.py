"""`Structure`: what a model hands to its layers in place of a dense mask."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attn_dispatch.integrations.transformers.steps import Step

NAME = "attn_dispatch"
NO_WEIGHTS = f"{NAME!r} gives no attention weights; use attn_implementation='eager' for them"


class Keys(NamedTuple):
    stored: int
    used: int
    """The rest is a static cache's spare room."""


class Structure:
    """Which keys each query sees, as arguments of `attention()`."""

    ndim = 4
    """Models take a mask with fewer axes for one that is yet to be prepared."""

    def __init__(
        self, arguments: dict[str, Any], keys: Keys | None = None, may_pack: bool = False
    ) -> None:
        self.arguments = arguments
        self.keys = keys
        """None if it fits any number of keys."""
        self.may_pack = may_pack
        """Queries and keys are the same tokens, and nobody has looked for documents among them."""
        self.packed: dict[bool, tuple[Tensor, Structure]] = {}
        """Without a bias and with one: a layer's positions or offsets, and what it made of them."""
        self.unsplit: tuple[Structure, Tensor] | None = None
        """If it was split into documents: what it was before, and where they start."""
        self.step: Step | None = None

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

    def but(self, **changes: Any) -> "Structure":
        """With other arguments, and no more looking for documents."""
        return Structure({**self.arguments, **changes}, self.keys)

    def to(self, device: torch.device | str, *_args: Any, **_kwargs: Any) -> "Structure":
        """For a model that is spread over devices."""
        if isinstance(device, torch.dtype):
            _refuse()
        moved = {name: x.to(device) for name, x in self.arguments.items() if isinstance(x, Tensor)}
        if all(tensor is self.arguments[name] for name, tensor in moved.items()):
            return self
        copy = Structure({**self.arguments, **moved}, self.keys, self.may_pack)
        copy.unsplit = self.unsplit and (self.unsplit[0].to(device), self.unsplit[1].to(device))
        return copy

    # A model with attention code of its own would add the mask to its scores, or index it.
    @classmethod
    def __torch_function__(cls, *_args: Any, **_kwargs: Any) -> NoReturn:
        _refuse()

    def __getitem__(self, _index: Any) -> NoReturn:
        _refuse()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_UNSUPPORTED}")


_UNSUPPORTED = (
    f"this model reads its attention mask itself, so it cannot use attn_implementation={NAME!r}. "
    "For BLOOM, call attn_dispatch.integrations.transformers.swap_bloom_attention(model). "
    "A model that can use 'sdpa' may run within attn_dispatch.intercept_sdpa()"
)


def _refuse() -> NoReturn:
    raise NotImplementedError(_UNSUPPORTED)
