"""The groups of a grouped layer: consecutive rows of a matrix, whose counts only the device knows."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.functions import eq, maximum, minimum, reduce_sum, where
from fusion.ir.matmuls import Groups, Realignment, membership, starts_of
from fusion.ir.primitives import broadcast, cast, gather, iota, reduce, reshape, scan
from fusion.ir.reshaping import take_or_zero
from fusion.ir.scalar import as_index
from fusion.ir.tensor import GroupedBy, Grouping

ALIGNMENT = 128
"""Padded groups start at multiples of this many rows, which is a whole number of blocks in every recipe."""


def add_up_to(sizes: Tensor, rows: Scalar) -> Tensor:
    """A 0-d Bool: whether the sizes add up to `rows`. None can cancel another or wrap the sum, as each is clamped."""
    sizes, too_many = cast(sizes, DataType.Int), rows + 1
    return eq(reduce_sum(minimum(where(sizes < 0, too_many, sizes), too_many), 0), rows)


@dataclass(frozen=True)
class Splits:
    """The first row and the end of each group, in a matrix of `rows` rows."""

    starts: Tensor
    ends: Tensor
    rows: Scalar
    alignment: int = 1
    """A number that divides every start and every end."""

    @staticmethod
    def of_sizes(sizes: Tensor, rows: Scalar) -> Splits:
        """The groups that have these sizes.

        Even if the sizes are bad, each row is in exactly one group: the ends are clamped to `rows`, and the last group
        takes the rest.
        """
        (count,) = sizes.shape
        ends = minimum(scan("sum", maximum(cast(sizes, DataType.Int), 0), 0), rows)
        ends = where(iota(count) < count.value - 1, ends, rows)
        return Splits(starts_of(ends), ends, rows)

    @property
    def count(self) -> Scalar:
        return self.ends.shape[0]

    @property
    def by_m(self) -> Groups:
        """The groups of a matmul that is grouped by M."""
        return Groups(Grouping(GroupedBy.M, self.alignment, exhaustive=self.alignment == 1), (self.starts, self.ends))

    @property
    def by_k(self) -> Groups:
        """The groups of a matmul that is grouped by K."""
        return Groups(Grouping(GroupedBy.K, self.alignment), (self.starts, self.ends))

    @functools.cached_property
    def _padding(self) -> Realignment:
        return Realignment(self.starts, self.ends, self.rows, ALIGNMENT)

    @property
    def aligned(self) -> Splits:
        """The groups as they lie in the result of `pad_groups`."""
        return Splits(self._padding.starts, self._padding.ends, self._padding.extent, ALIGNMENT)

    def pad_groups(self, x: Tensor) -> Tensor:
        """`x` with rows of zeros after each group, up to a multiple of `ALIGNMENT`."""
        return take_or_zero(x, 0, self._padding.positions)

    def expand_to_rows(self, x: Tensor) -> Tensor:
        """Gives each row its group's entry of `x`, so that `[G, ...]` becomes `[rows, ...]`."""
        member = maximum(membership(self.starts, self.ends, (self.rows,)), 0)
        return gather(x, broadcast(member, (self.rows, *x.shape[1:]), [0]), 0)

    def reduce_groups(self, reduction: str, x: Tensor) -> Tensor:
        """Reduces the rows of each group, so that `[rows, ...]` becomes `[G, ...]`. Zeros must not change the result.

        Each aligned block of rows is reduced first. Every group then reads all blocks, and masks those of other groups.
        """
        if self.alignment > 1:
            x = reduce(
                reduction, reshape(x, (self.rows // self.alignment, as_index(self.alignment), *x.shape[1:])), [1]
            )
        shape = self.count, *x.shape
        row = broadcast(iota(x.shape[0]) * self.alignment, shape, [1])
        start, end = (broadcast(each, shape, [0]) for each in (self.starts, self.ends))
        return reduce(reduction, where((start <= row) & (row < end), x, 0), [1])

    def sums(self, x: Tensor) -> Tensor:
        """The sum of each group's rows."""
        return self.aligned.reduce_groups("sum", self.pad_groups(x))
