"""The online softmax: each row's running maximum, and its sum of exponentials relative to that maximum."""

from __future__ import annotations

import functools
import itertools

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import TRUE, Scalar, as_index, constant
from fusion.lowering.tile.cta import Cta, RowReduction
from fusion.lowering.tile.fragments import Element, ElementFunction, Fragment, RowFragment, TiledMma
from fusion.scheduler.attention.formulas import LOG_SUM, OUTPUT, ROW_MAX
from fusion.scheduler.attention.softmax import (
    FLOAT_ONE,
    FLOAT_ZERO,
    LOG2_E,
    MINUS_INFINITY,
    exp2,
    fma,
    mul,
    sub,
    where,
)
from fusion.scheduler.schedule.computes import Combiner

LARGEST_OFFSET = constant(2**12, DataType.Float)
"""Above this, rounding `row_max * factor` would show in the weights, and in the end overflow them."""


class OnlineSoftmax:
    """The scores lack `scale`, which is positive. Each lane keeps its own part of a row's sum until the end.

    With `isolates_rows`, the bits of a row do not depend on the other rows of its warp.
    """

    def __init__(self, cta: Cta, mma: TiledMma, scale: Scalar, *, isolates_rows: bool = False) -> None:
        self._isolates_rows = isolates_rows
        self._cta, self._mma, self._scale, self._factor = cta, mma, scale, mul(scale, LOG2_E)
        self._max, self._sum = cta.row_fragment("row_max", mma), cta.row_fragment("row_sum", mma)
        cta.fill(self._max, MINUS_INFINITY)
        rows = itertools.product(range(mma.mma_tiles), range(mma.layout.rows_per_lane))
        self._rows = [Element(m=as_index(m), i=as_index(i)) for m, i in rows]

    def update(self, scores: Fragment) -> RowFragment:
        """Turns scores into weights relative to the new maximum, and returns the factor on all that came before."""
        cta, factor = self._cta, self._factor
        rescale, centre = cta.row_fragment("rescale", self._mma), cta.row_fragment("centre", self._mma)
        cta.map(rescale, lambda e: self._max[e])
        cta.reduce_rows(scores, RowReduction(self._max, Combiner(("max",)), lambda e: scores[e]))
        cta.all_reduce_rows(self._max, "max")
        cta.map(centre, lambda e: where(apply("eq", self._max[e], MINUS_INFINITY), FLOAT_ZERO, self._max[e]))
        cta.map(rescale, lambda e: exp2(mul(sub(rescale[e], centre[e]), factor)))
        self._exponentiate(scores, centre)
        cta.map(self._sum, lambda e: mul(self._sum[e], rescale[e]))
        cta.reduce_rows(scores, RowReduction(self._sum, Combiner(("sum",)), lambda e: scores[e]))
        return rescale

    def rescale(self, total: Fragment, factors: RowFragment, *, skips: bool) -> None:
        """Applies what `update` returned. With `skips`, a warp in which no maximum has changed does nothing."""
        cta, changes = self._cta, (apply("ne", factors[e], FLOAT_ONE) for e in self._rows)
        has_changed = functools.reduce(functools.partial(apply, "logical_or"), changes)
        with cta.when(
            apply("ne", cta.ballot("changed_rows", has_changed), constant(0, DataType.Int32)) if skips else TRUE
        ):
            cta.map(total, lambda e: mul(total[e], factors[e]))

    def results(self, total: Fragment, keep_scale: Scalar) -> dict[Scalar, ElementFunction]:
        """The results of attention, given the sum of the weighted values. A row that saw no key gives zeros."""
        cta, reciprocal = self._cta, self._cta.row_fragment("reciprocal", self._mma)
        cta.all_reduce_rows(self._sum, "sum")
        cta.map(self._sum, lambda e: where(apply("eq", self._sum[e], FLOAT_ZERO), FLOAT_ONE, self._sum[e]))
        cta.map(reciprocal, lambda e: apply("div", keep_scale, self._sum[e], approximate=True))
        return {
            OUTPUT: lambda e: mul(total[e], reciprocal[e]),
            ROW_MAX: lambda e: mul(self._max[e], self._scale),
            LOG_SUM: lambda e: apply("log", self._sum[e]),
        }

    def _exponentiate(self, scores: Fragment, centre: RowFragment) -> None:
        """One FMA both scales a score and subtracts the maximum, unless the warp has a row whose maximum is huge."""
        cta, factor = self._cta, self._factor
        sizes = (apply("abs", centre[e]) for e in self._rows)
        limit = apply("div", LARGEST_OFFSET, factor)
        is_huge = apply("gt", functools.reduce(functools.partial(apply, "maximum"), sizes), limit)

        def is_shifted(e: Element) -> Scalar:
            return apply("gt", apply("abs", centre[e]), limit) if self._isolates_rows else TRUE

        # If lanes could diverge here, ptxas would keep no MMA descriptor in a uniform register.
        with cta.when(apply("ne", cta.ballot("huge_rows", is_huge), constant(0, DataType.Int32))):
            cta.map(scores, lambda e: sub(scores[e], where(is_shifted(e), centre[e], FLOAT_ZERO)))
            cta.map(centre, lambda e: where(is_shifted(e), FLOAT_ZERO, centre[e]))
        cta.map(centre, lambda e: mul(centre[e], apply("neg", factor)))
        cta.map(scores, lambda e: exp2(fma(scores[e], factor, centre[e])))
