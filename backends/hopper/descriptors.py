"""TMA descriptors, which say how the copy engine finds a tile of a tensor.

TMA gives zeros beyond the end of an axis. A dense tensor is described as [batch, heads, rows, dim],
so that suffices. With lengths, the rows after a sequence may hold NaN and must read as zeros too.
The axes are then [back, end, heads, rows, dim]:

- `end` goes to the row at which the sequence ends, in units of 16 bytes.
- `rows` has `FAR` rows, and the sequence's rows are given as its last ones.
- `back`, taken `FAR` times, goes back by those `FAR` rows, as addresses wrap around at 2^64.
"""

from typing import Any, NamedTuple

from torch import Tensor

from attn_dispatch.backends.adapters.alignment import aligned
from attn_dispatch.backends.hopper.device.columns import box_width
from attn_dispatch.backends.hopper.device.matrices import FAR, UNIT_BYTES
from attn_dispatch.backends.hopper.gluon import TensorDescriptor, gl
from attn_dispatch.backends.triton.launch import bind_context
from attn_dispatch.core.call import Sequences
from attn_dispatch.core.layout import span

_LONGEST_AXIS = 2**31 - 1
_TOUCHED_BYTES = 2**17
"""For a box that is out of bounds, TMA may touch this much at the start of a large tensor.

With the five axes every tensor passes for a large one.
"""
_WIDEST_ELEMENT = 2
"""FP8 counts as 16 bits, to which it may be widened."""
_SUMS_ROW = 256
"""No axis of a box may be longer than this."""


class Rows(NamedTuple):
    """The two kernel arguments of a `Source`."""

    descriptor: Any
    step: int


def can_describe(tensor: Tensor) -> bool:
    """Tell whether a sequence's end is in reach, which it is in a tensor of less than 32 GiB."""
    extent = max(span(tensor.shape, tensor.stride()) + tensor.stride(1), tensor.numel())
    return extent * _WIDEST_ELEMENT < _LONGEST_AXIS * UNIT_BYTES.value


def of_rows(tensor: Tensor, sequences: Sequences, box_rows: int) -> Rows:
    """Describe a [batch, rows, heads, dim] tensor of 8-bit or 16-bit values."""
    if tensor.is_cuda:
        bind_context()
    tensor, is_dense = aligned(tensor), sequences.starts is None and sequences.used is None
    touched, unit = _TOUCHED_BYTES // tensor.itemsize, UNIT_BYTES.value // tensor.itemsize
    if not is_dense and span(tensor.shape, tensor.stride()) < touched:
        tensor = tensor.new_empty(touched)[: tensor.numel()].view(tensor.shape).copy_(tensor)
    batch, rows, heads, dim = tensor.shape
    batch_stride, row_stride, head_stride, _ = tensor.stride()
    if is_dense:
        shape, strides = [batch, heads, rows, dim], [batch_stride, head_stride, row_stride, 1]
    else:
        shape = [_LONGEST_AXIS, _LONGEST_AXIS, heads, FAR.value, dim]
        strides = [2**64 // FAR.value - row_stride, unit, head_stride, row_stride, 1]
    box = [1] * (len(shape) - 2) + [box_rows, box_width(dim)]
    layout = gl.NVMMASharedLayout(64 * tensor.itemsize, 8 * tensor.itemsize, rank=len(shape))
    step = 0 if is_dense or batch == 1 else batch_stride // unit
    return Rows(TensorDescriptor(tensor, shape, strides, box, layout), step)


def of_terms(terms: Tensor, box_rows: int) -> Any:
    layout = gl.NVMMASharedLayout(0, 32, rank=1)
    return TensorDescriptor(terms, [terms.numel()], [1], [box_rows], layout)


def of_sums(sums: Tensor, box_size: int) -> Any:
    """Describe fp32 sums, to which boxes of neighbouring elements are added."""
    shape, box = ([size // _SUMS_ROW, _SUMS_ROW] for size in (sums.numel(), box_size))
    layout = gl.NVMMASharedLayout(0, 32, rank=2)
    return TensorDescriptor(sums, shape, [_SUMS_ROW, 1], box, layout)
