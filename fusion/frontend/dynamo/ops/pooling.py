"""Pooling, as a formula over shifted and strided views of the input, one view for each position in the window."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusion.frontend.dynamo.ops.movement import padded, strided_slice
from fusion.frontend.dynamo.ops.table import (
    Result,
    Unsupported,
    Value,
    aten,
    imports,
    numbered,
    reshaped,
    rounded,
    widened,
)
from fusion.ir import DataType, Kind, Tensor, primitives
from fusion.ir.functions import broadcast_to, eq, isnan, maximum, minimum, trunc_div, unreduce, where
from fusion.ir.index import less
from fusion.ir.ops import lowest
from fusion.ir.scalar import TRUE, as_index
from fusion.ir.tensor import OperandLike, Shape, elementwise

MAX_PLACES = 64
"""The number of elements in the largest window that is unrolled."""

Place: TypeAlias = tuple[int, ...]


class Side(NamedTuple):
    """The windows along one dim. `dim` is negative."""

    dim: int
    size: int
    stride: int
    padding: int
    dilation: int

    def start(self, place: int) -> int:
        return place * self.dilation - self.padding


def sides_of(dims: int, *lists: Sequence[int]) -> list[Side]:
    """`lists` are an op's sizes, strides, paddings and dilations. One number serves all dims, and no strides tile."""
    per_dim = (list(numbers or lists[0]) * (dims // len(numbers or lists[0])) for numbers in lists)
    return list(map(Side, range(-dims, 0), *per_dim))


@dataclass(frozen=True)
class Windows:
    """All the windows of a pooling from the shape `whole` to the shape `pooled`."""

    sides: Sequence[Side]
    whole: Shape
    pooled: Shape

    @staticmethod
    def of(dims: int, whole: Shape, pooled: Shape, *lists: Sequence[int]) -> Windows:
        """`lists` are the op's sizes, strides, paddings and dilations."""
        if not all(isinstance(each, int) for numbers in lists for each in numbers):
            raise Unsupported("its window changes from call to call")
        return Windows(sides_of(dims, *lists), whole, pooled)

    @property
    def places(self) -> Iterator[Place]:
        """The positions in a window."""
        if (count := math.prod(side.size for side in self.sides)) > MAX_PLACES:
            raise Unsupported(f"its window has {count} elements, and kernels write out at most {MAX_PLACES}")
        return itertools.product(*(range(side.size) for side in self.sides))

    @property
    def are_tiles(self) -> bool:
        """Whether the windows cover the input exactly, with no overlap or padding."""
        return all(
            (side.stride, side.padding) == (side.size, 0) and self.pooled[side.dim] * side.size is self.whole[side.dim]
            for side in self.sides
        )

    @property
    def tiled(self) -> Shape:
        """The input's shape, with each pooled dim split into windows and positions in a window."""
        cut = (extent for side in self.sides for extent in (self.pooled[side.dim], as_index(side.size)))
        return (*self.whole[: -len(self.sides)], *cut)

    @property
    def inside_tiles(self) -> range:
        return range(len(self.whole) - len(self.sides) + 1, len(self.tiled), 2)

    def take(self, x: Tensor, place: Place, fill: Value) -> Tensor:
        """The element at one position of each window, or `fill` in the padding."""
        for side, at in zip(self.sides, place, strict=True):
            dim, length = x.rank + side.dim, self.pooled[side.dim]
            x = strided_slice(padded(x, dim, -side.start(at), length * side.stride, fill), dim, 0, length, side.stride)
        return x

    def put(self, x: Tensor, place: Place) -> Tensor:
        """The reverse of `take`: puts each window's value at one position in that window, with zeros elsewhere."""
        for side, at in zip(self.sides, place, strict=True):
            x = padded(x, x.rank + side.dim, side.start(at), self.whole[side.dim], 0, side.stride)
        return x

    def positions(self, place: Place) -> Tensor:
        """The row-major position in its plane of each element that `take` gives, or -1 in the padding."""
        return broadcast_to(self.take(numbered(self.whole[-len(self.sides) :]), place, -1), self.pooled)

    def divisor(self, dtype: DataType, counts_padding: bool, override: int | None) -> OperandLike:
        """What average pooling divides each window's sum by."""
        if override or all(self._is_never_cut(side, counts_padding) for side in self.sides):
            return override or math.prod(side.size for side in self.sides)
        counts = []
        for side in self.sides:
            margin = side.padding * counts_padding
            starts = primitives.iota(self.pooled[side.dim]) * side.stride - side.padding
            ends = minimum(starts + side.size, self.whole[side.dim] + margin)
            count = primitives.cast(ends - maximum(starts, -margin), dtype)
            counts.append(primitives.broadcast(count, self.pooled, [len(self.pooled) + side.dim]))
        return joined("mul", counts)

    def _is_never_cut(self, side: Side, counts_padding: bool) -> bool:
        """Whether every window is known to count all its positions along this side."""
        end = (self.pooled[side.dim] - 1) * side.stride + side.size - side.padding
        fits = less(end, self.whole[side.dim] + side.padding + 1) is TRUE
        return fits and (counts_padding or not side.padding)


def joined(name: str, values: Iterable[Tensor]) -> Tensor:
    """Folds `values` with a binary row of the op table."""
    return functools.reduce(functools.partial(elementwise, name), values)


def averaged(total: Tensor, count: OperandLike) -> Tensor:
    """Eager also pools integers, and truncates their average."""
    return total / count if total.dtype.kind is Kind.FLOAT else trunc_div(total, count)


def _max_pool(
    dims: int,
    outs: Sequence[Result],
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Tensor]:
    """Max pooling. As in eager, the index is that of the last NaN, or else of the first maximum."""
    windows = Windows.of(dims, x.shape, outs[0].shape, size, stride, padding, dilation)
    candidates = ((widened(windows.take(x, at, lowest(x.dtype))), windows.positions(at)) for at in windows.places)
    best, chosen = next(candidates)
    for value, position in candidates:
        wins = (value > best) | (chosen < 0)
        if x.dtype.kind is Kind.FLOAT:
            wins = wins | isnan(value)
        best, chosen = maximum(best, value), where(wins, position, chosen)
    return [rounded(best, x.dtype), chosen]


def _max_pool_backward(
    dims: int,
    out: Result,
    gradient: Tensor,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    chosen: Tensor,
) -> Tensor:
    windows = Windows.of(dims, x.shape, gradient.shape, size, stride, padding, dilation)
    shares = ((where(eq(chosen, windows.positions(at)), widened(gradient), 0), at) for at in windows.places)
    return rounded(joined("add", itertools.starmap(windows.put, shares)), out.dtype)


def average_pool(
    dims: int,
    out: Result,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    windows, x = Windows.of(dims, x.shape, out.shape, size, stride, padding, (1,)), widened(x)
    if windows.are_tiles and math.prod(side.size for side in windows.sides) > MAX_PLACES:
        total = primitives.reduce("sum", reshaped(x, windows.tiled), windows.inside_tiles)
    else:
        total = joined("add", (windows.take(x, place, 0) for place in windows.places))
    return rounded(averaged(total, windows.divisor(x.dtype, counts_padding, divisor)), out.dtype)


def average_pool_backward(
    dims: int,
    out: Result,
    gradient: Tensor,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    windows, gradient = Windows.of(dims, x.shape, gradient.shape, size, stride, padding, (1,)), widened(gradient)
    share = averaged(gradient, windows.divisor(gradient.dtype, counts_padding, divisor))
    if not windows.are_tiles:
        return rounded(joined("add", (windows.put(share, place) for place in windows.places)), out.dtype)
    return rounded(reshaped(unreduce(share, windows.tiled, windows.inside_tiles), out.shape), out.dtype)


for _dims in (2, 3):
    imports(getattr(aten, f"max_pool{_dims}d_with_indices"))(functools.partial(_max_pool, _dims))
    imports(getattr(aten, f"max_pool{_dims}d_with_indices_backward"))(functools.partial(_max_pool_backward, _dims))
    imports(getattr(aten, f"avg_pool{_dims}d"))(functools.partial(average_pool, _dims))
    imports(getattr(aten, f"avg_pool{_dims}d_backward"))(functools.partial(average_pool_backward, _dims))
