"""Checks of tensor arguments other than sequence lengths: types, devices and shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_dispatch.core.errors import check_choice
from attn_dispatch.core.layout import FORMATS, kv_format_of, to_rows
from attn_dispatch.core.params import DTYPES, FP8_DTYPES


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is nested or sparse; expected a dense tensor (see thd to pack)")
    if type(value) is not Tensor:
        _check_subclass(name, value)
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, where q is")


def is_dtensor(value: object) -> bool:
    """Test an attribute, as importing the class takes seconds."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_causal_bias(value: object) -> bool:
    """Test an attribute, as importing the class would import Dynamo."""
    return isinstance(value, Tensor) and hasattr(value, "seq_len_kv")


def _check_subclass(name: str, value: Tensor) -> None:
    if is_dtensor(value):
        raise TypeError(f"{name} is a DTensor; expected this rank's part, from {name}.to_local()")
    if is_causal_bias(value):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values; "
            "expected attn_mask_type='causal' or 'causal_bottom_right' in its place"
        )


def as_rows(
    q: Tensor, k: Tensor, v: Tensor, qkv_format: str, paged: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Check q, k and v against each other and view them as [batch, rows, heads, dim]."""
    check_choice("qkv_format", qkv_format, FORMATS)
    kv_format = kv_format_of(qkv_format, paged)
    for name, tensor, axes in (("q", q, qkv_format), ("k", k, kv_format), ("v", v, kv_format)):
        check_tensor(name, tensor, q.device)
        if tensor.dim() != len(axes):
            expected = "[pages, page size, h, d]" if paged and name != "q" else f"format {axes}"
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected {len(axes)} axes for {expected}"
            )
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected a floating-point dtype")
    if k.dtype != v.dtype or (q.dtype != k.dtype and k.dtype not in FP8_DTYPES):
        raise TypeError(
            f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; "
            "expected one dtype, or FP8 for k and v"
        )
    rows = to_rows(q, qkv_format), to_rows(k, kv_format), to_rows(v, kv_format)
    if mismatch := _mismatch(rows[0].shape, rows[1].shape, rows[2].shape, paged):
        shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"q, k and v have shapes {shapes} in format {qkv_format}; {mismatch}")
    return rows


def _mismatch(q: torch.Size, k: torch.Size, v: torch.Size, paged: bool) -> str | None:
    if k[:3] != v[:3]:
        return "expected k and v to have the same batch size, length and heads"
    if q[0] != k[0] and not paged:
        return "expected the same batch size"
    if q[3] != k[3]:
        return "expected q and k to have the same head size"
    if 0 in (q[2], k[2], q[3], v[3]):
        return "expected at least one head, of size at least 1"
    if q[2] % k[2]:
        return f"expected the query heads ({q[2]}) to be a multiple of the key/value heads ({k[2]})"
    return None


def as_scores(name: str, tensor: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """Check that a tensor broadcasts to the scores' shape, and view it with four axes."""
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > 4 or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; "
            f"expected one that broadcasts to [b, h, sq, skv] = {list(shape)}"
        )
    return tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]


def as_bias(bias: Tensor, shape: tuple[int, int, int, int], device: torch.device) -> Tensor:
    _check_floating("bias", bias, device)
    return as_scores("bias", bias, shape)


def check_per_head(
    name: str,
    tensor: Tensor,
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    *,
    trainable: bool = False,
) -> None:
    _check_floating(name, tensor, device)
    if tensor.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")
    if not trainable:
        check_frozen(name, tensor)


def check_frozen(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but gets none; pass {name}.detach()")


def as_descale(name: str, descale: Tensor | None, scaled: Tensor, heads_kv: int) -> Tensor | None:
    if descale is None:
        return None
    if scaled.dtype not in FP8_DTYPES:
        raise ValueError(f"{name} is given for a {scaled.dtype} tensor; expected an FP8 one")
    check_per_head(name, descale, [(), (1,), (heads_kv,)], scaled.device)
    return descale.reshape(-1)


def check_integer(name: str, tensor: Tensor, device: torch.device) -> None:
    check_tensor(name, tensor, device)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected torch.int32 or torch.int64")


def _check_floating(name: str, tensor: Tensor, device: torch.device) -> None:
    check_tensor(name, tensor, device)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected a floating-point dtype")


class Masks(NamedTuple):
    hidden: Tensor | None = None
    padding_q: Tensor | None = None
    padding_kv: Tensor | None = None

    @property
    def kind(self) -> str | None:
        if self.hidden is not None:
            return "arbitrary"
        return None if self.padding_kv is None else "padding"

    @property
    def diagonal_is_kept(self) -> bool:
        """Whether the diagonal stays put. Only two different padding masks can move it."""
        return self.padding_q is None or self.padding_q is self.padding_kv


def is_padding_mask(mask: Tensor, attn_mask_type: str) -> bool:
    """Tell whether a single mask is [b, s] or [b, 1, 1, s], and so marks padded tokens."""
    shaped = mask.dim() == 2 or (mask.dim() == 4 and mask.shape[1:3] == (1, 1))
    return shaped and attn_mask_type != "arbitrary"


def as_masks(
    mask: Tensor | Sequence[Tensor] | None,
    attn_mask_type: str,
    shape: tuple[int, int, int, int],
    device: torch.device,
) -> Masks:
    batch_size, _, seqlen_q, seqlen_kv = shape
    is_pair = isinstance(mask, (tuple, list))
    if attn_mask_type == "arbitrary" and (mask is None or is_pair):
        raise ValueError(
            "attn_mask_type='arbitrary' needs one attention_mask that broadcasts to [b, h, sq, skv]"
        )
    if mask is None:
        return Masks()
    check_masks(mask, device)
    if not isinstance(mask, Tensor):
        padding_q = _as_padding("attention_mask[0]", mask[0], batch_size, seqlen_q)
        padding_kv = _as_padding("attention_mask[1]", mask[1], batch_size, seqlen_kv)
        return Masks(None, padding_q, padding_q if mask[0] is mask[1] else padding_kv)
    if is_padding_mask(mask, attn_mask_type) and (mask.dim() == 2 or mask.size(3) != 1):
        return Masks(padding_kv=_as_padding("attention_mask", mask, batch_size, seqlen_kv))
    if mask.dim() != 4 and attn_mask_type != "arbitrary":
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; with attn_mask_type={attn_mask_type!r} "
            "expected [b, s], or 4 axes that broadcast to [b, h, sq, skv]"
        )
    return Masks(hidden=as_scores("attention_mask", mask, shape))


def check_masks(mask: Any, device: torch.device) -> None:
    is_pair = isinstance(mask, (tuple, list))
    if is_pair and len(mask) != 2:
        raise ValueError(f"attention_mask holds {len(mask)} masks; expected a (query, key) pair")
    for part in mask if is_pair else (mask,):
        _check_boolean(part, device)


def _check_boolean(mask: Any, device: torch.device) -> None:
    check_tensor("attention_mask", mask, device)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"attention_mask has dtype {mask.dtype}; expected torch.bool, where True means hidden. "
            "A tokenizer's mask has 1 for visible: pass `mask == 0`. Pass an additive mask as bias"
        )


def _as_padding(name: str, mask: Tensor, batch_size: int, length: int) -> Tensor:
    if mask.shape[1:] not in ((length,), (1, 1, length)) or mask.size(0) not in (1, batch_size):
        raise ValueError(
            f"{name} has shape {list(mask.shape)}; expected a padding mask, "
            f"[{batch_size}, {length}] or [{batch_size}, 1, 1, {length}] "
            "(an [sq, skv] mask needs attn_mask_type='arbitrary')"
        )
    return (
        mask if mask.shape == (batch_size, length) else mask.flatten(1).expand(batch_size, length)
    )
