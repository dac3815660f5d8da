"""The layouts in which other libraries' kernels take block scales, and the moving of groups of rows between them."""

from __future__ import annotations

from typing import NamedTuple

from fusion.ir import arithmetic
from fusion.ir.dtypes import DataType
from fusion.ir.functions import eq, maximum, round_up, where
from fusion.ir.matmuls import in_bounds, with_checked_ends
from fusion.ir.primitives import broadcast, copy, gather, iota, narrow, pad, permute, reduce, require, reshape, scan
from fusion.ir.reshaping import pad_to_multiples
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, constant
from fusion.ir.tensor import Copy, Shape, Slice, Tensor

TILE = (128, 4)
"""The rows and columns of scales that a swizzle keeps together."""


def swizzle(scales: Tensor) -> Tensor:
    """Splits a matrix into zero-padded tiles `[down, across, 32, 4, 4]`, in which rows 32 apart are adjacent."""
    padded = pad_to_multiples(scales, TILE)
    down, across = (extent // side for extent, side in zip(padded.shape, TILE, strict=True))
    four = as_index(4)
    return permute(reshape(padded, (down, four, as_index(32), across, four)), (0, 3, 2, 1, 4))


def unswizzle(tiles: Tensor) -> Tensor:
    """Undoes `swizzle`, apart from the padding. Any leading dims are a batch."""
    *batch, down, across = tiles.shape[:-3]
    order = (*range(len(batch)), *(len(batch) + dim for dim in (0, 3, 2, 1, 4)))
    return reshape(permute(tiles, order), (*batch, down * TILE[0], across * TILE[1]))


def stored_swizzled(scales: Tensor, shape: Shape) -> Tensor:
    """Stores the tiles of `scales` as a padded row-major matrix, and returns a view of it cropped to `shape`."""
    tiles = swizzle(scales)
    matrix = reshape(tiles, [count * side for count, side in zip(tiles.shape, TILE, strict=False)])
    return narrow(copy(matrix, (0, 1), boundary=True), (ZERO, ZERO), shape)


def is_cropped_buffer(x: Tensor) -> bool:
    """Whether `x` is a slice of a value that is stored in a fixed order. As an output, it keeps all of that memory."""
    return isinstance(x, Slice) and isinstance(x.source, Copy) and x.source.boundary and x.source.order is not None


class RowGroups(NamedTuple):
    """Groups of consecutive rows, as two Int vectors: the first row of each group, and its number of rows."""

    starts: Tensor
    sizes: Tensor

    @staticmethod
    def of_sizes(sizes: Tensor) -> RowGroups:
        """Groups of these sizes that follow each other from row 0."""
        return RowGroups(scan("sum", sizes, 0) - sizes, sizes)

    @staticmethod
    def of_starts(starts: Tensor, rows: Scalar) -> RowGroups:
        """Groups that each end where the next starts. The last ends at `rows`."""
        edges = pad(starts, [ZERO], [ONE], arithmetic.cast(rows, DataType.Int))
        return RowGroups(starts, narrow(edges, [ONE], starts.shape) - starts)

    @staticmethod
    def of_ends(ends: Tensor, alignment: int, rows: Scalar, message: str) -> RowGroups:
        """Groups that each start at the first multiple of `alignment` after the one before. The ends are checked."""
        edges = pad(ends, [ONE], [ZERO], constant(0, ends.dtype))
        starts = round_up(narrow(edges, [ZERO], ends.shape), alignment)
        return RowGroups(starts, maximum(with_checked_ends(ends, rows, message, alignment) - starts, 0))

    def lie_within(self, rows: Scalar) -> Tensor:
        """For each group, whether its size is not negative, and all of its rows are among the first `rows`."""
        is_inside = in_bounds(self.starts, rows) & in_bounds(self.starts + self.sizes, rows)
        return eq(self.sizes, 0) | ((self.sizes > 0) & is_inside)

    def places(self, rows: Scalar) -> tuple[Tensor, Tensor]:
        """For each row and each group: the row's offset from the group's start, and whether it is inside the group."""
        shape = (rows, *self.starts.shape)
        offsets = broadcast(iota(rows), shape, [0]) - self.starts
        return offsets, (offsets >= 0) & (offsets < self.sizes)


def regroup(x: Tensor, groups: RowGroups, new_starts: Tensor, rows: Scalar, message: str) -> Tensor:
    """Moves each group of the rows of `x` to its new start, in a matrix of `rows` rows. All other rows are zero.

    It is an error for a group to reach outside either matrix, or to overlap another in the new one.
    """
    moved = RowGroups(new_starts, groups.sizes)
    fits = groups.lie_within(x.shape[0]) & moved.lie_within(rows)
    offsets, inside = moved._replace(sizes=require(moved.sizes, fits, message)).places(rows)
    # Rows are counted from 1 here, and row 0 is one of zeros that is put before those of `x`.
    candidates = offsets + (groups.starts + 1)
    chosen = where(inside, candidates, 0)
    sources = reduce("max", chosen, [1])
    sources = require(sources, eq(sources, reduce("sum", chosen, [1])), message)
    with_zeros = pad(x, (ONE, ZERO), (ZERO, ZERO), constant(0, x.dtype))
    return gather(with_zeros, broadcast(sources, (rows, x.shape[1]), [0]), 0)
