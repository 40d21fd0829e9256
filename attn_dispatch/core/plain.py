"""Making plain tensors of lazy, wrapped and inference ones, as kernels see only the memory."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from attn_dispatch.core.request import Request

T = TypeVar("T")


def is_wrapper(tensor: Tensor) -> bool:
    """Tell whether a tensor's subclass handles each op itself, so that it may have no memory."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    if (type(tensor) is not Tensor and is_wrapper(tensor)) or tensor.is_neg():
        return False
    # A tensor without storage has its offset for an address.
    has_storage = tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize
    return has_storage or tensor.is_meta or not tensor.numel()


def as_plain(name: str, value: T) -> T:
    """Copy a lazy negation, lazy zeros or a pending collective into memory, and refuse the rest."""
    tensor: Any = value
    is_dense = (
        isinstance(tensor, Tensor) and not tensor.is_nested and tensor.layout == torch.strided
    )
    if not is_dense or is_plain(tensor):  # what is not dense gets its error from the checks
        return value
    is_freed = not is_wrapper(tensor) and not tensor.untyped_storage().nbytes()
    if is_freed or not is_plain(copy := tensor.clone()):
        kind = "tensor whose storage was freed" if is_freed else type(tensor).__name__
        raise TypeError(f"{name} is a {kind}; expected a tensor that holds its values in memory")
    return copy


def plain_request(request: Request) -> Request:
    values: dict[str, Any] = {name: as_plain(name, x) for name, x in request._asdict().items()}
    if isinstance(masks := request.attention_mask, (tuple, list)):
        values["attention_mask"] = [as_plain("attention_mask", mask) for mask in masks]
    if (mods := request.mods) is not None:
        captured = [as_plain("a tensor that a mod reads", x) for x in mods.captured]
        values["mods"] = mods._replace(captured=captured)
    return Request(**values)


def writable(tensor: Tensor) -> Tensor:
    """Return an alias of the tensor that can be updated in and out of inference mode.

    It shares the memory, as there may be no room for a second copy of a KV cache.
    """
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return alias.set_(tensor.untyped_storage(), *layout)
