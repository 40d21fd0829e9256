"""What the vendors' kernels, and ours that use TMA, need of their inputs."""

from functools import cache

from torch import Tensor

from attn_dispatch.backends.adapters import dead_rows
from attn_dispatch.core.call import Call
from attn_dispatch.core.features import features_of
from attn_dispatch.core.layout import empty_rows

FEATURES = frozenset({"deterministic", "lse"})
"""A vendor's kernel is given only q, k and v, or leaves out the LSE, with no other feature."""

_VECTOR = 8  # elements of fp16 or bf16 in a 16-byte access


def is_aligned(tensor: Tensor) -> bool:
    """Tell whether every head starts on a 16-byte boundary of its own."""
    batch, row, head, last = tensor.stride()
    steps = (batch | row | head) * tensor.itemsize
    return last == 1 and 0 not in (batch, row, head) and not (steps | tensor.data_ptr()) % 16


def aligned(tensor: Tensor) -> Tensor:
    return tensor if is_aligned(tensor) else empty_rows(tensor).copy_(tensor)


def aligned_qkv(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    return aligned(call.q), aligned(call.k), aligned(call.v)


def is_plain_call(call: Call) -> bool:
    """Tell whether the call is only dense q, k and v under a band."""
    return features_of(call) <= FEATURES


def needs_no_adapter(call: Call) -> bool:
    """Tell whether a kernel can take a plain call as it is, and writes every row of its results."""
    is_readable = all(map(is_aligned, (call.q, call.k, call.v)))
    return is_plain_call(call) and is_readable and not dead_rows.may_exist(call)


def whole_vectors(size: int) -> int:
    return -(-size // _VECTOR) * _VECTOR


@cache
def equal_head_dims(dim_qk: int, dim_v: int) -> tuple[int, int]:
    dim = whole_vectors(max(dim_qk, dim_v))
    return dim, dim


def equal_or_mla_head_dims(dim_qk: int, dim_v: int) -> tuple[int, int]:
    """Pad the heads to equal sizes, except latent attention's, which have their own kernels."""
    return (dim_qk, dim_v) if (dim_qk, dim_v) == (192, 128) else equal_head_dims(dim_qk, dim_v)
