"""Groups of a matrix's rows, whose sizes only the device knows."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from fusion.ir import DataType, Scalar, Tensor, arithmetic
from fusion.ir.formats.bitwise import op
from fusion.ir.matmuls import Groups, Realignment, membership, starts_of, taken
from fusion.ir.primitives import broadcast, cast, gather, iota, reduce, reshape, scan
from fusion.ir.scalar import as_index
from fusion.ir.tensor import GroupedBy, Grouping

ALIGNMENT = 128
"""The rows at whose multiples groups start once they are moved apart: a whole block of every recipe."""


def add_up_to(sizes: Tensor, rows: Scalar) -> Tensor:
    """Whether they do, with none negative or, as a sum could wrap around, too large."""
    sizes, total = cast(sizes, DataType.Int), arithmetic.cast(rows, DataType.Int)
    counted = op("where", op("lt", sizes, 0), arithmetic.cast(rows + 1, DataType.Int), sizes)
    return op("eq", reduce("sum", op("minimum", counted, arithmetic.cast(rows + 1, DataType.Int)), [0]), total)


@dataclass(frozen=True)
class Splits:
    starts: Tensor
    ends: Tensor
    rows: Scalar
    alignment: int = 1

    @staticmethod
    def of_sizes(sizes: Tensor, rows: Scalar) -> Splits:
        """Whatever `sizes` hold, each row is in one group: spans end with the rows, and the last takes the rest."""
        total, (count,) = arithmetic.cast(rows, DataType.Int), sizes.shape
        ends = op("minimum", scan("sum", op("maximum", cast(sizes, DataType.Int), 0), 0), total)
        ends = op("where", op("lt", iota(count), count.value - 1), ends, total)
        return Splits(starts_of(ends), ends, rows)

    @property
    def count(self) -> Scalar:
        return self.ends.shape[0]

    @property
    def by_m(self) -> Groups:
        return Groups(Grouping(GroupedBy.M, self.alignment, exhaustive=self.alignment == 1), (self.starts, self.ends))

    @property
    def by_k(self) -> Groups:
        return Groups(Grouping(GroupedBy.K, self.alignment), (self.starts, self.ends))

    @functools.cached_property
    def _padding(self) -> Realignment:
        return Realignment(self.starts, self.ends, self.rows, ALIGNMENT)

    @property
    def aligned(self) -> Splits:
        """Where `moved_apart` puts the groups."""
        return Splits(self._padding.starts, self._padding.ends, self._padding.extent, ALIGNMENT)

    def pad_groups(self, x: Tensor) -> Tensor:
        return taken(x, 0, self._padding.positions)

    def expand_to_rows(self, x: Tensor) -> Tensor:
        """`[G, ...]` to `[rows, ...]`."""
        member = op("maximum", membership(self.starts, self.ends, (self.rows,)), 0)
        return gather(x, broadcast(member, (self.rows, *x.shape[1:]), [0]), 0)

    def reduce_groups(self, reduction: str, x: Tensor) -> Tensor:
        """`[rows, ...]` to `[G, ...]`, for a reduction that zeros do not change. Each group looks at every run."""
        if self.alignment > 1:
            x = reduce(
                reduction, reshape(x, (self.rows // self.alignment, as_index(self.alignment), *x.shape[1:])), [1]
            )
        shape = self.count, *x.shape
        row = broadcast(op("mul", iota(x.shape[0]), self.alignment), shape, [1])
        start, end = (broadcast(each, shape, [0]) for each in (self.starts, self.ends))
        is_own = op("logical_and", op("le", start, row), op("lt", row, end))
        return reduce(reduction, op("where", is_own, broadcast(x, shape, range(1, len(shape))), 0), [1])

    def sums(self, x: Tensor) -> Tensor:
        return self.aligned.reduce_groups("sum", self.pad_groups(x))
