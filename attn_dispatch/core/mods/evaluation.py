"""Running a program with PyTorch's own operations, on tensors that broadcast against each other."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from attn_dispatch.core.mods.program import Node, Program
from attn_dispatch.core.mods.recorded import Mods

_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
_trunc_divide = partial(torch.div, rounding_mode="trunc")


def inputs_at(sequences: Tensor, heads: int, queries: Tensor, keys: Tensor) -> dict[str, Tensor]:
    """Return a mask's arguments, shaped to broadcast to [b, h, n, m]. Positions are [b or 1, n]."""
    return {
        "b": sequences[:, None, None, None],
        "h": torch.arange(heads, device=queries.device)[None, :, None, None],
        "q_idx": queries[:, None, :, None],
        "kv_idx": keys[:, None, None, :],
    }


class Evaluation:
    """The values of a program's nodes at some inputs, each computed when it is first asked for."""

    def __init__(
        self,
        program: Program,
        mods: Mods,
        tensors: tuple[Tensor, ...],
        inputs: Mapping[str, Tensor],
    ) -> None:
        self._program, self._mods, self._tensors, self._inputs = program, mods, tensors, inputs
        self._device = inputs["q_idx"].device
        self._values: dict[int, Tensor] = {}

    def __getitem__(self, wanted: int) -> Tensor:
        for number in self._program.needed_for([wanted]):
            if number not in self._values:
                self._values[number] = self._computed(self._program.nodes[number])
        return self._values[wanted]

    @property
    def result(self) -> Tensor:
        return self[self._program.result]

    def backward(self, grad: Tensor, counts: Tensor, sums: Sequence[Tensor | None]) -> Tensor:
        """Return the score's gradient, and add the captured tensors' to their flat sums.

        Pairs that do not count are left out, as the derivatives may be NaN there.
        """
        for read, slope in self._program.read_slopes:
            node = self._program.nodes[read]
            if (total := sums[node.detail]) is not None:
                place = self._place(node)
                terms = (grad * self[slope]).where(counts, 0).sum_to_size(place.shape)
                _add_in_order(total, place.flatten(), terms.flatten().to(total.dtype))
        return (grad * self[cast(int, self._program.slope)]).where(counts, 0)

    def slopes(self) -> list[tuple[Tensor, Tensor]]:
        """Return the score and each read of floats, with the result's derivative by it."""
        self._values = {}  # Earlier ones may have been computed where autograd did not follow.
        of_reads = [(self[read], self[slope]) for read, slope in self._program.read_slopes]
        return [(self._inputs["score"], self[cast(int, self._program.slope)]), *of_reads]

    def _place(self, node: Node) -> Tensor:
        """Return where a read finds its element, if the tensor were contiguous."""
        place = torch.zeros((), dtype=torch.int64, device=self._device)
        for index, size in zip(self._indices(node), self._tensors[node.detail].shape, strict=True):
            place = place * size + index
        return place

    def _indices(self, read: Node) -> list[Tensor]:
        """A negative index counts from the end, and one that is out of range means the last."""
        sizes, indices = self._tensors[read.detail].shape, [self[x].long() for x in read.operands]
        pairs = zip(indices, sizes, strict=True)
        return [torch.where((-size <= x) & (x < size), x % size, size - 1) for x, size in pairs]

    def _computed(self, node: Node) -> Tensor:
        operation, dtype, _, detail = node
        if operation == "input":
            return self._inputs[detail].to(dtype)
        if operation in ("constant", "integer", "long", "real"):
            numbers = self._mods.reals if operation == "real" else self._mods.integers
            value = detail if operation == "constant" else numbers[detail]
            return torch.full((), value, dtype=dtype, device=self._device)
        if operation == "read":
            # An index without axes would be read on the host.
            indices = tuple(torch.atleast_1d(x) for x in self._indices(node))
            return self._tensors[detail][indices].to(dtype)
        operands = [self._values[x] for x in node.operands]
        if operation == "cast":
            return operands[0].to(dtype)
        if operation in _DIVISIONS and not dtype.is_floating_point:
            # Hidden pairs are computed too, and a CPU raises if one of them divides by 0.
            operands[1] = operands[1].masked_fill(operands[1] == 0, 1)
        return (_trunc_divide if operation == "trunc_divide" else getattr(torch, operation))(
            *operands
        )


def _add_in_order(total: Tensor, places: Tensor, terms: Tensor) -> None:
    """Each of these two ops is deterministic on one kind of device."""
    if total.is_cpu:
        total.index_add_(0, places, terms)
    else:
        total.index_put_((places,), terms, accumulate=True)
