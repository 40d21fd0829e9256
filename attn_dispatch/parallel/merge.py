"""Putting blocks' results together, in fp32 or wider, with one rounding at the end."""

import torch
from torch import Tensor

from attn_dispatch.backends import registry
from attn_dispatch.core.call import Call, lse_dtype
from attn_dispatch.core.layout import empty_rows
from attn_dispatch.ops.passes import on_device
from attn_dispatch.parallel.schedule import Rows, count, take


class Total:
    """A sum of parts that each cover some rows. It starts at 0, and may write to its first part."""

    def __init__(self, like: Tensor, dim: int | None = None) -> None:
        self._like, self._dim = like, dim
        self._sum: Tensor | None = None

    def add(self, rows: Rows, part: Tensor, share: Tensor | None = None) -> None:
        """With a `share`, [batch, heads, rows], the part replaces that much of what is there."""
        if self._sum is None and isinstance(rows, slice) and count(rows) == self._like.size(1):
            self._sum = part
            return
        if not part.numel():
            return
        total = self._sum = self.result()
        if total.is_cuda and total.dtype == torch.float32 and not registry.import_error("triton"):
            from attn_dispatch.backends.triton.accumulate import accumulate

            with on_device(total):
                if isinstance(rows, slice):
                    accumulate(take(total, rows), None, part, share)
                else:
                    accumulate(total, rows, part, share)
        elif share is None:
            total[:, rows] += part
        else:
            total[:, rows] = total[:, rows].lerp(part.to(total.dtype), share.mT.unsqueeze(3))

    def result(self, dtype: torch.dtype | None = None) -> Tensor:
        """By default not rounded."""
        dtype = dtype or lse_dtype(self._like)
        if self._sum is None:
            return empty_rows(self._like, self._dim, dtype).zero_()
        return self._sum.to(dtype)


class Softmax:
    """The output and the LSE over all the keys so far."""

    def __init__(self, call: Call) -> None:
        self.out, self.lse = Total(call.q, call.v.size(3)), call.empty_lse().fill_(-torch.inf)

    def add(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        before = take(self.lse, rows, 2)
        self.out.add(rows, out, (lse - before).sigmoid_())
        self.lse[:, :, rows] = torch.logaddexp(before, lse)
