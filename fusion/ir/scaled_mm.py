"""Scaled and grouped matmuls in the forms that torch and nvFuser offer. All give FP32."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.ir.dtypes import DataType
from fusion.ir.functions import broadcast_to, maximum
from fusion.ir.matmuls import Groups, in_groups, matmul, membership, starts_of, with_checked_ends
from fusion.ir.primitives import broadcast, cast, gather, reshape
from fusion.ir.reshaping import transposed
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import GroupedBy, Grouping, Tensor

BLOCK = 128
"""The length along K that one FP32 block scale covers. A square block covers as many rows."""


def scaled(x: Tensor, *factors: Tensor) -> Tensor:
    """Multiplies `x` by each factor, which is cast to Float and broadcast."""
    for factor in factors:
        x = x * broadcast_to(cast(factor, DataType.Float), x.shape)
    return x


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + broadcast_to(cast(bias, DataType.Float), x.shape)


def grouped(a: Tensor, b: Tensor, ends: Tensor, scales: Sequence[Tensor] = (), *, fast: bool = False) -> Tensor:
    """`torch._grouped_mm`: groups end at `ends`, along M if `b` is 3-d, along N if `a` is, and otherwise along K.

    `scales` are those of the rows and of the columns, with a size of 1 for K. Each has a leading dim of groups, unless
    the groups already split its rows or columns.
    """
    if a.rank == 3:
        return transposed(grouped(transposed(b), transposed(a), ends, [*map(transposed, scales[::-1])], fast=fast))
    message = "the offsets of groups must not be negative, decrease, or exceed the size of the dim that they cut"
    spans = starts_of(ends), with_checked_ends(ends, a.shape[0 if b.rank == 3 else 1], message)
    if b.rank == 3:
        return RowSpans(*spans, a.shape[0]).matmul(a, b, scales, fast=fast)
    return scaled(matmul(a, b, groups=Groups(Grouping(GroupedBy.K), spans), fast=fast), *scales)


class RowSpans:
    """Groups that are spans of the rows of one matrix."""

    def __init__(self, starts: Tensor, ends: Tensor, rows: Scalar) -> None:
        self._groups = Groups(Grouping(GroupedBy.M), (starts, ends))
        self.member = membership(starts, ends, (rows,))

    def of_each_row(self, x: Tensor) -> Tensor:
        """Looks up each row's entry in a table of groups, from `[G, ...]` to `[M, ...]`.

        A row in no group gets the first.
        """
        return gather(x, broadcast(maximum(self.member, 0), (*self.member.shape, *x.shape[1:]), [0]), 0)

    def matmul(self, a: Tensor, b: Tensor, scales: Sequence[Tensor] = (), *, fast: bool = False) -> Tensor:
        """`[M, K]` times `[G, K, N]`, times `scales`. A scale of rank 3 is `[G, 1, N]` or `[G, 1, 1]`.

        Rows that are in no group are zero, whatever their scales hold.
        """
        result = matmul(a, b, groups=self._groups, fast=fast)
        if not scales:
            return result
        factors = (self.of_each_row(reshape(x, x.shape[::2])) if x.rank == 3 else x for x in scales)
        return in_groups(self.member, scaled(result, *factors), 0)
