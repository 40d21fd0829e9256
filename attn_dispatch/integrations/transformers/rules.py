"""Reading transformers' rule for a mask, a function of (batch, head, query, key), as a band.

The rule is run on symbols in place of indices, which works under Dynamo too, where a closure cannot
be opened. Each operation below is one whose meaning is known. Any other gives no band, so a rule
that transformers adds later stays a function, or gets a dense mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn_dispatch.core.mask import OPEN

Rule = Callable[..., Any]


class _Unknown:
    """A value that says nothing about a band. Whatever is computed from it is unknown too."""

    device = None

    def _unknown(self, *_args: Any, **_kwargs: Any) -> Any:
        return _Unknown()

    __add__ = __radd__ = __sub__ = __rsub__ = __floordiv__ = __mod__ = __abs__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _unknown
    __and__ = __or__ = __invert__ = new_zeros = to = _unknown

    def __bool__(self) -> bool:
        raise TypeError("the rule branches on an index")


class Band(_Unknown):
    """A mask in which a query sees `left` keys before it and `right` after it, in its document."""

    def __init__(
        self,
        left: int = OPEN,
        right: int = OPEN,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> None:
        self.left, self.right = left, right
        self.positions = positions
        """The [b, s] positions, if distances are measured between them and not between indices."""
        self.documents = documents
        """The [b, s] document ids, which are equal for tokens that may see each other."""

    def __and__(self, other: Any) -> Any:
        if not isinstance(other, Band):
            return _Unknown()
        if _differ(self.positions, other.positions) or _differ(self.documents, other.documents):
            return _Unknown()
        bounded = [x for x in (self, other) if (x.left, x.right) != (OPEN, OPEN)]
        if len(bounded) == 2 and (self.positions is None) != (other.positions is None):
            return _Unknown()
        return Band(
            _narrower(self.left, other.left),
            _narrower(self.right, other.right),
            other.positions if self.positions is None else self.positions,
            other.documents if self.documents is None else self.documents,
        )

    def to(self, *_args: Any, **_kwargs: Any) -> Any:
        return self


class _Row(_Unknown):
    """The symbol for the batch index."""


class _Sum(_Unknown):
    """The symbol `query * q + key * k + constant`, for indices q and k or a table's values."""

    def __init__(self, query: int, key: int, constant: int, table: Tensor | None = None) -> None:
        self.query, self.key, self.constant, self.table = query, key, constant, table

    def new_ones(self, _shape: Any, dtype: torch.dtype | None = None) -> Any:
        return Band() if dtype == torch.bool else _Unknown()

    def __add__(self, other: Any) -> Any:
        return self - -other if isinstance(other, int) else _Unknown()

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, int):
            return _Sum(self.query, self.key, self.constant - other, self.table)
        if not isinstance(other, _Sum) or self.table is not other.table:
            return _Unknown()
        constant = self.constant - other.constant
        return _Sum(self.query - other.query, self.key - other.key, constant, self.table)

    def __abs__(self) -> Any:
        return _Distance(self.table) if self.is_difference() and not self.constant else _Unknown()

    def __le__(self, other: Any) -> Any:
        return _at_most_zero(self - other, 1, 0)

    def __lt__(self, other: Any) -> Any:
        return _at_most_zero(self - other, 1, 1)

    def __ge__(self, other: Any) -> Any:
        return _at_most_zero(self - other, -1, 0)

    def __gt__(self, other: Any) -> Any:
        return _at_most_zero(self - other, -1, 1)

    def __eq__(self, other: Any) -> Any:
        gap = self - other
        if not isinstance(gap, _Sum) or not gap.is_difference() or gap.constant:
            return _Unknown()
        return Band(0, 0) if gap.table is None else Band(documents=gap.table)

    def is_difference(self) -> bool:
        return (self.query, self.key) in ((1, -1), (-1, 1))


class _Distance(_Unknown):
    """The symbol for `abs(q - k)`."""

    def __init__(self, table: Tensor | None) -> None:
        self.table = table

    def __le__(self, other: Any) -> Any:
        is_reach = isinstance(other, int) and other >= 0
        return Band(other, other, self.table) if is_reach else _Unknown()


class _Lookups(TorchFunctionMode):
    """A mode that turns `table[batch, query]` and `table[batch, key]` into symbols."""

    def __torch_function__(
        self, func: Any, _types: Any, args: Any = (), _kwargs: Any = None
    ) -> Any:
        if func != Tensor.__getitem__ or not isinstance(args[1], tuple) or len(args[1]) != 2:
            return _Unknown()
        table, (row, at) = args
        if not isinstance(row, _Row) or not isinstance(at, _Sum) or at.table is not None:
            return _Unknown()
        is_index = (at.query, at.key, at.constant) in ((1, 0, 0), (0, 1, 0))
        return _Sum(at.query, at.key, 0, table) if is_index else _Unknown()


def read_band(rule: Rule) -> Band | None:
    """Return the band that the rule describes, or None if it may describe anything else."""
    try:
        with _Lookups():
            band = rule(_Row(), _Unknown(), _Sum(1, 0, 0), _Sum(0, 1, 0))
    except Exception:  # A fault in the rule itself shows again when the dense mask is made.
        return None
    if not isinstance(band, Band) or (band.positions is not None and band.documents is None):
        return None
    return band if band.right == 0 or (band.left == OPEN) == (band.right == OPEN) else None


def _at_most_zero(term: Any, sign: int, margin: int) -> Any:
    """Convert the inequality `sign * term + margin <= 0` to a band, if it describes one."""
    if not isinstance(term, _Sum):
        return _Unknown()
    factors, reach = (sign * term.query, sign * term.key), -sign * term.constant - margin
    if reach < 0:
        return _Unknown()
    if factors == (-1, 0):
        return Band()  # A query for which this fails sees no key, and so has no right answer.
    if factors == (1, -1):
        return Band(left=reach, positions=term.table)
    return Band(right=reach, positions=term.table) if factors == (-1, 1) else _Unknown()


def _narrower(side: int, other: int) -> int:
    return other if side == OPEN else side if other == OPEN else min(side, other)


def _differ(table: Tensor | None, other: Tensor | None) -> bool:
    return table is not None and other is not None and table is not other
