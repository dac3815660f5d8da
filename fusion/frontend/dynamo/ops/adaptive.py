"""Adaptive pooling, whose windows differ in size and may overlap.

The windows that contain an element are exactly its window in the pooling from the output's size to the input's. So one
rule serves both the forward and the backward pass.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fusion.frontend.dynamo.ops.movement import strided_slice
from fusion.frontend.dynamo.ops.pooling import MAX_PLACES, average_pool, average_pool_backward, averaged, joined
from fusion.frontend.dynamo.ops.table import (
    Result,
    Unsupported,
    aten,
    imports,
    numbered,
    positions_along,
    reshaped,
    rounded,
    widened,
)
from fusion.ir import DataType, Scalar, Tensor, index, primitives
from fusion.ir.functions import broadcast_to, eq, minimum, ne, trunc_div, unreduce, where
from fusion.ir.ops import REDUCTIONS, highest
from fusion.ir.scalar import ONE, ZERO, as_index
from fusion.ir.tensor import Shape, with_extent


@dataclass(frozen=True)
class _Side:
    """The `count` windows over the `length` elements of one dim. `dim` is negative."""

    dim: int
    length: Scalar
    count: Scalar

    @property
    def longest(self) -> Scalar:
        """An upper bound on the size of a window."""
        if self.length.is_constant and self.count.is_constant:
            length, count = self.length.value, self.count.value
            return as_index(max(-(-(at + 1) * length // count) - at * length // count for at in range(count)))
        return self.length if self.count is ONE else index.ceil_divide(self.length, self.count) + 1

    def start(self, number: Tensor) -> Tensor:
        return trunc_div(number * self.length, self.count)

    def end(self, number: Tensor) -> Tensor:
        return trunc_div(number * self.length + (self.length + self.count - 1), self.count)


@dataclass(frozen=True)
class _Windows:
    """All the windows of a pooling. In `shape`, each pooled dim is followed by a dim for the positions in a window."""

    sides: Sequence[_Side]
    pooled: Shape

    @staticmethod
    def of(dims: int, whole: Shape, pooled: Shape) -> _Windows:
        if ZERO in (*whole[-dims:], *pooled[-dims:]):
            raise Unsupported("it pools an empty dim")
        return _Windows([_Side(dim, whole[dim], pooled[dim]) for dim in range(-dims, 0)], pooled)

    @property
    def even_sizes(self) -> list[int] | None:
        """The window size in each dim if the windows tile the input evenly, as in ordinary pooling, or else None."""
        sizes = [side.length // side.count for side in self.sides]
        even = all(size.is_constant and size * side.count is side.length for size, side in zip(sizes, self.sides))
        return [size.value for size in sizes] if even else None

    @property
    def shape(self) -> Shape:
        pairs = (extent for side in self.sides for extent in (side.count, side.longest))
        return (*self.pooled[: -len(self.sides)], *pairs)

    @property
    def inside(self) -> range:
        """The dims of `shape` that run over the positions in a window."""
        return range(len(self.pooled) - len(self.sides) + 1, len(self.shape), 2)

    def take(self, x: Tensor) -> Tensor:
        """Gathers the elements of each window. A short window repeats its last element."""
        for side, dim in zip(self.sides, self.inside):
            x = reshaped(x, with_extent(x.shape, dim - 1, side.length, 1))
            x = broadcast_to(x, with_extent(x.shape, dim, side.longest))
            position, end = self._position_and_end(side, with_extent(x.shape, dim - 1, side.count), dim)
            x = primitives.gather(x, minimum(position, end - 1), dim - 1)
        return x

    def spread(self, x: Tensor) -> Tensor:
        """Repeats each window's value at all the positions in that window."""
        return unreduce(x, self.shape, self.inside)

    def sum(self, taken: Tensor) -> Tensor:
        """Sums each window of a result of `take`, without the repeated elements."""
        limits = (self._position_and_end(side, self.shape, dim) for side, dim in zip(self.sides, self.inside))
        tests = (position < end for position, end in limits)
        return self.reduce("sum", where(joined("logical_and", tests), taken, 0))

    def reduce(self, name: str, taken: Tensor) -> Tensor:
        """Reduces each window. Small windows are unrolled, so that one thread does a whole window."""
        places = index.product(side.longest for side in self.sides)
        if not places.is_constant or places.value > MAX_PLACES:
            return primitives.reduce(name, taken, self.inside)
        parts = [taken]
        for side, dim in zip(self.sides, self.inside):
            parts = [
                strided_slice(part, dim, at, 1) for part, at in itertools.product(parts, range(side.longest.value))
            ]
        return reshaped(joined(REDUCTIONS[name].combine, parts), self.pooled)

    def sizes(self, dtype: DataType) -> Tensor:
        """The number of elements in each window."""
        numbers = ((side, positions_along(self.pooled, len(self.pooled) + side.dim)) for side in self.sides)
        return primitives.cast(joined("mul", (side.end(at) - side.start(at) for side, at in numbers)), dtype)

    @staticmethod
    def _position_and_end(side: _Side, shape: Shape, dim: int) -> tuple[Tensor, Tensor]:
        number = positions_along(shape, dim - 1)
        return side.start(number) + positions_along(shape, dim), side.end(number)


def _positions(shape: Shape, dims: int) -> Tensor:
    """Each element's row-major position in its plane, which is the last `dims` dims."""
    return broadcast_to(numbered(shape[-dims:]), shape)


def _average(dims: int, out: Result, x: Tensor, _: object) -> Tensor:
    windows, x = _Windows.of(dims, x.shape, out.shape), widened(x)
    if sizes := windows.even_sizes:
        return average_pool(dims, out, x, sizes)
    return rounded(averaged(windows.sum(windows.take(x)), windows.sizes(x.dtype)), out.dtype)


def _average_backward(dims: int, out: Result, gradient: Tensor, x: Tensor) -> Tensor:
    windows, users = _Windows.of(dims, x.shape, gradient.shape), _Windows.of(dims, gradient.shape, x.shape)
    if sizes := windows.even_sizes:
        return average_pool_backward(dims, out, gradient, x, sizes)
    share = averaged(widened(gradient), windows.sizes(gradient.dtype.compute_type))
    return rounded(users.sum(users.take(share)), out.dtype)


def _max(dims: int, outs: Sequence[Result], x: Tensor, _: object) -> list[Tensor]:
    """Adaptive max pooling. As in eager, the index is that of the last NaN, or else of the first maximum."""
    windows = _Windows.of(dims, x.shape, outs[0].shape)
    values, positions = windows.take(widened(x)), windows.take(_positions(x.shape, dims))
    best = windows.reduce("max", values)
    ranks = where(eq(values, windows.spread(best)), positions, highest(DataType.Int).real)
    ranks = where(ne(values, values), -positions, ranks)
    return [rounded(best, x.dtype), abs(windows.reduce("min", ranks))]


def _max_backward(dims: int, out: Result, gradient: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
    users = _Windows.of(dims, gradient.shape, x.shape)
    is_chosen = eq(users.take(chosen), users.spread(_positions(x.shape, dims)))
    return rounded(users.sum(where(is_chosen, users.take(widened(gradient)), 0)), out.dtype)


for _dims in (2, 3):
    imports(getattr(aten, f"_adaptive_avg_pool{_dims}d"))(functools.partial(_average, _dims))
    imports(getattr(aten, f"_adaptive_avg_pool{_dims}d_backward"))(functools.partial(_average_backward, _dims))
    imports(getattr(aten, f"adaptive_max_pool{_dims}d"))(functools.partial(_max, _dims))
    imports(getattr(aten, f"adaptive_max_pool{_dims}d_backward"))(functools.partial(_max_backward, _dims))
