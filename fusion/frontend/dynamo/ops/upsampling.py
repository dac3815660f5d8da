"""The gradient of `F.interpolate`, as a gather: each element sums the gradients of the few results that it went into.

That needs no atomics and no zeroed buffer, and gives the same bits in every run. The sum is taken one dim at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from fusion.frontend.dynamo.ops.movement import strided_slice
from fusion.frontend.dynamo.ops.pooling import joined
from fusion.frontend.dynamo.ops.table import Result, filled, positions_along, reshaped, rounded, widened
from fusion.ir import DataType, Scalar, Tensor, arithmetic, index, primitives
from fusion.ir.functions import broadcast_to, clamp, eq, floor, maximum, minimum, ne, reduce_sum, where
from fusion.ir.scalar import ONE, ZERO, as_index
from fusion.ir.tensor import Gather, with_extent

MAX_UNROLLED = 32
"""The longest window that one thread sums by itself."""
CUBIC = -0.75
"""The parameter of the cubic convolution kernel."""


@dataclass(frozen=True)
class _Resizing:
    """How a dim is resized from `old` elements to `new`. An old element's *window* is the new ones that read it."""

    mode: str
    align_corners: bool
    old: Scalar
    new: Scalar
    scale: float
    """The scale factor that was asked for, or 0 if the sizes give it."""

    @property
    def taps(self) -> int:
        """The number of old elements that each new one reads."""
        return 1 if self.mode.startswith("nearest") else 4 if self.mode == "bicubic" else 2

    @functools.cached_property
    def ratio(self) -> tuple[Scalar, Scalar]:
        """The numerator and the denominator of the number of new elements for each old one."""
        if self.align_corners:
            return index.maximum(self.new - 1, ONE), index.maximum(self.old - 1, ONE)
        if not self.scale:
            return self.new, self.old
        fraction = Fraction(self.scale).limit_denominator(1 << 24)
        return as_index(fraction.numerator), as_index(fraction.denominator)

    @functools.cached_property
    def whole_ratio(self) -> int | None:
        """The ratio if it is a small integer, so that windows are strided slices."""
        (more, fewer), factor = self.ratio, self.new // self.old
        is_whole = factor.is_constant and factor * self.old is self.new and factor * fewer is more
        fits = is_whole and self.old is not ONE and factor.value * self.taps <= MAX_UNROLLED
        return factor.value if fits else None

    @property
    def margin(self) -> int:
        """The spare positions at each end of a window. Rounding can move a nearest neighbour across an end."""
        return int(self.taps == 1 and not self.whole_ratio)

    @functools.cached_property
    def length(self) -> Scalar:
        """The length of a window."""
        if self.whole_ratio:
            return as_index(self.whole_ratio * self.taps)
        length = index.ceil_divide(self.ratio[0] * self.taps, self.ratio[1]) + 2 * self.margin
        return index.minimum(length, self.new) if self.new.is_constant else length

    @property
    def _shifts(self) -> tuple[float, float]:
        """`(a, b)` such that new element `n` lies at `(n + a) / ratio - b`, where old elements lie at the integers."""
        return (0, 0) if self.align_corners else (0, 0.5) if self.mode == "nearest" else (0.5, 0.5)

    @property
    def first_offset(self) -> int:
        """With a whole ratio, the start of the first window."""
        assert self.whole_ratio
        a, b = self._shifts
        return math.ceil((b - self.taps / 2) * self.whole_ratio - a)

    def positions(self) -> Tensor:
        """The `[length, old]` positions of all windows. Some may lie beyond the new elements."""
        shape, (a, b) = (self.length, self.old), self._shifts
        steps, elements = positions_along(shape, 0), positions_along(shape, 1)
        if self.whole_ratio:
            return elements * self.whole_ratio + self.first_offset + steps
        edge = (primitives.cast(elements, DataType.Float) + (b - self.taps / 2)) * _quotient(*self.ratio) - a
        return maximum(primitives.cast(floor(edge), DataType.Int) + (1 - self.margin), 0) + steps

    def weights(self, dtype: DataType) -> Tensor:
        """The weight with which each of `positions` reads its window's element, in the forward pass's arithmetic."""
        positions, (a, b) = self.positions(), self._shifts
        step = 0.0 if self.align_corners and self.old is ONE else _quotient(*self.ratio[::-1])
        source = (primitives.cast(positions, dtype if self.taps > 1 else DataType.Float) + a) * step
        source = source if self.taps == 1 else maximum(source - b, 0) if self.taps == 2 else source - b
        low, elements = primitives.cast(floor(source), DataType.Int), positions_along(positions.shape, 1)
        terms = (
            where(eq(clamp(low + offset, 0, self.old - 1), elements), primitives.cast(weight, dtype), 0)
            for offset, weight in enumerate(_filter(self.taps, source - floor(source)), -(self.taps // 4))
        )
        table = where((positions >= 0) & (positions < self.new), joined("add", terms), 0)
        return primitives.copy(table, boundary=True) if self.taps > 1 else table

    def sum_windows(self, gradient: Tensor, dim: int) -> Tensor:
        """The gradient before `dim` was resized."""
        if self.whole_ratio == 1:
            return gradient
        shape, weights = with_extent(gradient.shape, dim, self.old), self.weights(gradient.dtype)
        if ratio := self.whole_ratio:
            terms = [
                strided_slice(gradient, dim, self.first_offset + k, self.old, ratio) for k in range(self.length.value)
            ]
            if self.taps > 1:
                rows = (reshaped(strided_slice(weights, 0, k, 1), [self.old]) for k in range(len(terms)))
                terms = [term * primitives.broadcast(row, shape, [dim]) for term, row in zip(terms, rows, strict=True)]
            return joined("add", terms)
        windows = with_extent(shape, dim, self.length, self.old)
        positions, weights = (primitives.broadcast(x, windows, [dim, dim + 1]) for x in (self.positions(), weights))
        repeated = reshaped(gradient, with_extent(shape, dim, 1, self.new))
        repeated = broadcast_to(repeated, with_extent(shape, dim, self.length, self.new))
        taken = Gather((repeated, minimum(positions, self.new - 1)), windows, gradient.dtype, dim + 1, in_range=True)
        weighted = where(ne(weights, 0), taken * weights, 0)  # An infinite gradient must not reach its neighbours.
        if not self.length.is_constant or self.length.value > MAX_UNROLLED:
            return reduce_sum(weighted, dim)
        return reshaped(joined("add", (strided_slice(weighted, dim, k, 1) for k in range(self.length.value))), shape)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    return arithmetic.apply("div", arithmetic.cast(a, DataType.Double), arithmetic.cast(b, DataType.Double))


def _filter(taps: int, t: Tensor) -> Iterator[Tensor]:
    """The weights of the old elements around a point, which is `t` past the one before it."""
    if taps == 1:
        yield filled(t.shape, 1, t.dtype)
    elif taps == 2:
        yield from (1 - t, t)
    else:
        near, far = (t, 1 - t), (t + 1, 2 - t)
        inner = [((CUBIC + 2) * x - (CUBIC + 3)) * x * x + 1 for x in near]
        outer = [((CUBIC * x - 5 * CUBIC) * x + 8 * CUBIC) * x - 4 * CUBIC for x in far]
        yield from (outer[0], *inner, outer[1])


def upsampling_gradient(
    out: Result,
    gradient: Tensor,
    _: object,
    mode: str,
    align_corners: bool,
    scales: Sequence[float],
    channels_last: bool,
) -> Tensor:
    """The dims are first put in their order in memory, so that a sum that is stored on the way has that order too."""
    if ZERO in out.shape:
        return filled(out.shape, 0, out.dtype)
    order = [0, *range(2, out.rank), 1] if channels_last else list(range(out.rank))
    total = primitives.permute(widened(gradient), order)
    for dim, scale in enumerate(scales, 2):
        resizing = _Resizing(mode, align_corners, out.shape[dim], gradient.shape[dim], scale)
        total = resizing.sum_windows(total, order.index(dim))
    return rounded(primitives.permute(total, [order.index(dim) for dim in range(out.rank)]), out.dtype)
