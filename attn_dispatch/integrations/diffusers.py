"""Importing this makes `model.set_attention_backend("attn_dispatch")` work in diffusers."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention, MochiAttention
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn

from attn_dispatch.block_mask import BlockMask
from attn_dispatch.core.errors import warn
from attn_dispatch.core.tensors import check_tensor
from attn_dispatch.functional import attend, request_of
from attn_dispatch.integrations import SCOPES
from attn_dispatch.integrations.sdpa import arguments as sdpa_arguments
from attn_dispatch.integrations.sdpa.function import scaled_dot_product_attention

__all__: list[str] = []

_NAME = "attn_dispatch"
_LAYERS = Attention, MochiAttention, AttentionModuleMixin
"""These are the layers whose processors diffusers gives a backend."""
_FUNCTIONAL = SimpleNamespace(
    **vars(F) | {"scaled_dot_product_attention": scaled_dot_product_attention}
)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    window_size: Any = None,
    softcap: Any = None,
    deterministic: Any = None,
    _parallel_config: Any = None,
) -> Any:
    """Attend over [b, s, h, d] as diffusers' "native" backend does. The LSE is [b, s, h].

    diffusers drops any argument that is not named here, so those of its other backends are.
    """
    if _parallel_config is not None:
        raise NotImplementedError(f"{_NAME!r} does not support diffusers' context parallelism")
    if window_size not in (None, (-1, -1)) or softcap or deterministic:
        name = "softcap" if softcap else "deterministic" if deterministic else "window_size"
        raise NotImplementedError(f"diffusers' backend {_NAME!r} does not support {name}")
    q, k, v = _heads_first("query", query), _heads_first("key", key), _heads_first("value", value)
    block_mask = None
    if isinstance(attn_mask, BlockMask):
        block_mask, attn_mask = attn_mask, None
    elif hasattr(attn_mask, "kv_num_blocks"):
        block_mask, attn_mask = BlockMask.from_flex(attn_mask), None
    elif isinstance(attn_mask, Tensor) and attn_mask.shape == (q.size(0), k.size(2)):
        attn_mask = attn_mask[:, None, None]  # SDPA would take its rows for queries.
    if block_mask is None and not return_lse:
        return scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        ).transpose(1, 2)

    leading = sdpa_arguments.leading_shape(q, k, v, enable_gqa)
    mask_type, mask = sdpa_arguments.split_mask(attn_mask, is_causal, q, k, leading)
    is_boolean = mask is not None and mask.dtype == torch.bool
    request = request_of(
        query,
        key,
        value,
        block_mask=block_mask,
        bias=None if is_boolean else mask,
        attention_mask=~mask if mask is not None and is_boolean else None,
        attn_mask_type=mask_type,
        softmax_scale=scale,
        dropout_p=dropout_p,
        return_lse=return_lse,
    )
    result = attend(request, SCOPES)
    return (result[0], result[1].transpose(1, 2)) if return_lse else result


def _heads_first(name: str, x: Tensor) -> Tensor:
    check_tensor(name, x)
    if x.dim() != 4:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected [b, s, h, d]")
    return x.transpose(1, 2)


def _backend_name() -> Any:
    """Return our member of diffusers' enumeration of backends, which has no way to add one."""
    names: Any = attention_dispatch.AttentionBackendName
    if _NAME not in names._value2member_map_:
        member = str.__new__(names, _NAME)
        member._name_, member._value_ = _NAME.upper(), _NAME
        setattr(names, member._name_, member)
        names._member_map_[member._name_] = names._value2member_map_[_NAME] = member
        names._member_names_.append(member._name_)
    return names(_NAME)


def _reach_older_processors(set_backend: Callable[..., None]) -> Callable[..., None]:
    """Extend `set_attention_backend`, which skips processors that call SDPA, such as SD3's."""

    @wraps(set_backend)
    def wrapped(self: nn.Module, backend: str) -> None:
        set_backend(self, backend)
        if backend.lower() != _NAME:
            return
        processors: list[Any] = [x.processor for x in self.modules() if isinstance(x, _LAYERS)]
        for processor in processors:
            if _follows_backend(type(processor)):
                # From now on diffusers itself sets and resets this attribute.
                processor._attention_backend = _BACKEND
        others = [x for x in processors if not hasattr(x, "_attention_backend")]
        if others or not processors:
            names = ", ".join(sorted({type(x).__name__ for x in others})) or type(self).__name__
            warn(
                f"set_attention_backend({_NAME!r}) has no effect on {names}, whose attention goes "
                "through no processor that can be switched. Code that calls PyTorch's SDPA may "
                "run within attn_dispatch.intercept_sdpa()",
                2,
            )

    return wrapped


def _follows_backend(kind: Any) -> bool:
    """Give a processor's class a way to call our SDPA. Return False if it calls none.

    That way is a copy of its code with another `F`. Unlike `intercept_sdpa`, it costs the other
    operations nothing, and compilers and checkpoints need not know of it.
    """
    original = kind.__call__
    if hasattr(original, "with_our_sdpa"):
        return True
    if not isinstance(original, FunctionType) or original.__globals__.get("F") is not F:
        return False
    if "scaled_dot_product_attention" not in original.__code__.co_names:
        return False
    # Dynamo would read the globals from the module that __name__ names.
    names = {name: x for name, x in original.__globals__.items() if name != "__name__"}
    names["F"] = _FUNCTIONAL
    ours = FunctionType(original.__code__, names, None, original.__defaults__, original.__closure__)
    ours.__kwdefaults__ = original.__kwdefaults__

    @wraps(original)  # A layer passes only the arguments that it finds in the signature.
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = getattr(self, "_attention_backend", None) == _NAME
        return (ours if is_ours else original)(self, *args, **kwargs)

    call.with_our_sdpa = ours  # type: ignore[attr-defined]
    kind.__call__ = call
    return True


_BACKEND = _backend_name()
attention_dispatch._AttentionBackendRegistry.register(_BACKEND)(_attention)
ModelMixin.set_attention_backend = _reach_older_processors(ModelMixin.set_attention_backend)  # type: ignore[method-assign]
