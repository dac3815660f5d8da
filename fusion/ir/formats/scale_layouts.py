"""The arrangements in which other libraries' kernels want block scales, and the lookups that groups of rows need."""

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
    """A matrix as zero-padded tiles, `[down, across, 32, 4, 4]`. In each, rows that are 32 apart lie side by side."""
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
    """A window of this shape on a row-major matrix, whose memory holds the tiles of `scales`."""
    tiles = swizzle(scales)
    matrix = reshape(tiles, [count * side for count, side in zip(tiles.shape, TILE, strict=False)])
    return narrow(copy(matrix, (0, 1), boundary=True), (ZERO, ZERO), shape)


def is_cropped_buffer(x: Tensor) -> bool:
    """Whether `x` is a slice of something that is stored in a set order. As an output, it keeps all of that memory."""
    return isinstance(x, Slice) and isinstance(x.source, Copy) and x.source.boundary and x.source.order is not None


class RowGroups(NamedTuple):
    """Runs of rows: where each starts, and how many rows it has. Both are Int vectors."""

    starts: Tensor
    sizes: Tensor

    @staticmethod
    def of_sizes(sizes: Tensor) -> RowGroups:
        """One after another."""
        return RowGroups(scan("sum", sizes, 0) - sizes, sizes)

    @staticmethod
    def of_starts(starts: Tensor, rows: Scalar) -> RowGroups:
        """Each ends where the next starts, and the last at `rows`."""
        edges = pad(starts, [ZERO], [ONE], arithmetic.cast(rows, DataType.Int))
        return RowGroups(starts, narrow(edges, [ONE], starts.shape) - starts)

    @staticmethod
    def of_ends(ends: Tensor, alignment: int, rows: Scalar, message: str) -> RowGroups:
        """Each starts at the first multiple of `alignment` that the one before leaves free, and ends within `rows`."""
        edges = pad(ends, [ONE], [ZERO], constant(0, ends.dtype))
        starts = round_up(narrow(edges, [ZERO], ends.shape), alignment)
        return RowGroups(starts, maximum(with_checked_ends(ends, rows, message, alignment) - starts, 0))

    def lie_within(self, rows: Scalar) -> Tensor:
        """For each group, whether its size is not negative, and all of its rows are among the first `rows`."""
        is_inside = in_bounds(self.starts, rows) & in_bounds(self.starts + self.sizes, rows)
        return eq(self.sizes, 0) | ((self.sizes > 0) & is_inside)

    def places(self, rows: Scalar) -> tuple[Tensor, Tensor]:
        """For each row and each group, how far the row is past the group's start, and whether it is inside."""
        shape = (rows, *self.starts.shape)
        offsets = broadcast(iota(rows), shape, [0]) - self.starts
        return offsets, (offsets >= 0) & (offsets < self.sizes)


def regroup(x: Tensor, groups: RowGroups, new_starts: Tensor, rows: Scalar, message: str) -> Tensor:
    """A matrix of so many rows, in which each group of the rows of `x` is at its new start. All others are zero.

    It is an error for a group to leave either matrix, or to overlap another in the new one.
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
