"""Evaluates the scores' formulas, which are written over a whole matrix, at the elements that one thread holds."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeAlias

from fusion.ir.arithmetic import Rewriter, all_of, apply, conjuncts
from fusion.ir.index import less, maximum, minimum, negative, stride_of
from fusion.ir.scalar import TRUE, ZERO, Scalar, find_outermost
from fusion.lowering.programs.attention.score_data import ScoreData
from fusion.lowering.programs.attention.visits import Visit
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, ElementFunction, Fragment, TiledMma
from fusion.lowering.tile.work_tiles import WorkTile, evaluate_at
from fusion.scheduler.attention.formulas import INSIDE
from fusion.scheduler.schedule.intrinsics import TRAPPING_OPS, intrinsic
from fusion.scheduler.schedule.nest import Axis

At: TypeAlias = Callable[[Scalar], ElementFunction]
"""Gives a formula's value at each element of a tile."""


class ScoreTile:
    """A consumer's view of the scores in one work tile's rows. Making it computes the inputs that go by row.

    A warp has `width` of each visit's columns, from `first_column`. With `sums_rows`, MMAs add up the rows,
    so those past the end of the tensors are masked as the columns are.
    """

    def __init__(
        self,
        cta: Cta,
        mma: TiledMma,
        data: ScoreData,
        tile: WorkTile,
        width: int,
        first_column: Scalar = ZERO,
        *,
        sums_rows: bool = False,
    ) -> None:
        self._cta, self._mma, self._inputs, self._data = cta, mma, data.inputs, data
        self._width, self._first_column = width, first_column
        self._bounded_axes = (data.inputs.columns, *[data.inputs.rows] * sums_rows)
        self._in_registers: dict[Scalar, ElementFunction] = {}
        self._prefetched: dict[Scalar, Fragment] = {}
        for x in data.inputs.by_row:
            values = cta.row_fragment("row_value", mma, x.dtype)
            cta.map(values, functools.partial(self.at_row, tile, x))
            self._in_registers[x] = values.__getitem__

    def at_row(self, tile: WorkTile, formula: Scalar, element: Element) -> Scalar:
        """The value of a formula that is the same along a row."""
        return evaluate_at(formula, self._position(tile, element, clamped=True, in_columns=False))

    def prefetch(self, visit: Visit) -> None:
        """Starts the loads with an element for each score, so that they arrive while the tensor cores multiply."""
        cta, inputs = self._cta, self._inputs
        fragments = {
            x: cta.fragment("score_input", self._mma, self._width, x.dtype)
            for x in (*inputs.by_score, *inputs.by_masked_score)
        }

        def start(is_partial: bool) -> None:
            at = self._evaluator(visit.tile, ZERO, {}, is_partial=is_partial)
            for x in fragments if is_partial else inputs.by_score:
                if x is not staged:
                    cta.map(fragments[x], at(x), vectorize=True)

        staged = self._data.receive(visit, fragments, self._first_column)
        with cta.when(visit.is_partial, otherwise=lambda: start(False)):
            start(True)
        self._prefetched = fragments

    def evaluate(
        self, visit: Visit, stage: Scalar, given: Mapping[Scalar, ElementFunction], emit: Callable[[At, bool], None]
    ) -> None:
        """Calls `emit(at, is_partial)` in a branch for partial tiles, and in one for full tiles."""

        def branch(is_partial: bool) -> None:
            self._data.read(self._prefetched, stage, self._first_column, is_partial)
            emit(self.at(visit, stage, given, is_partial=is_partial), is_partial)

        with self._cta.when(visit.is_partial, otherwise=lambda: branch(False)):
            branch(True)

    def at(
        self, visit: Visit, stage: Scalar, given: Mapping[Scalar, ElementFunction], *, is_partial: bool = True
    ) -> At:
        """By default, it is for formulas that are the same in partial and in full tiles."""
        prefetched = {x: each.__getitem__ for x, each in self._prefetched.items()}
        return self._evaluator(visit.tile, stage, {**prefetched, **given}, is_partial=is_partial)

    def _evaluator(
        self, tile: WorkTile, stage: Scalar, given: Mapping[Scalar, ElementFunction], *, is_partial: bool
    ) -> At:
        """Loads take positions that are clamped to the tensors, and so need no guards. All else takes the true ones."""

        def value(formula: Scalar, element: Element) -> Scalar:
            column = self._first_column + self._mma.column(element)
            known = {x: self._data.column_value(x, stage, column) for x in self._inputs.by_column}
            known |= {x: source(element) for x, source in (*self._in_registers.items(), *given.items())}
            position = self._position(tile, element, clamped=False)
            known[INSIDE] = all_of(less(position[axis], axis.extent) for axis in self._bounded_axes)
            clamped = _rewriter(self._position(tile, element, clamped=True, in_columns=is_partial), known)
            accesses = find_outermost([formula], lambda x: x in known or x.op in ("load", *TRAPPING_OPS))
            known = {**{x: clamped(x) for x in accesses}, **known}
            if not self._mma.atom.is_async:
                tests = find_outermost([formula], lambda x: INSIDE in conjuncts(x))
                known |= {x: self._against_row_limits(x, tile, element, known) for x in tests}
            return _rewriter(position, known)(formula)

        return lambda formula: functools.partial(value, formula)

    def _against_row_limits(
        self, test: Scalar, tile: WorkTile, element: Element, known: Mapping[Scalar, Scalar]
    ) -> Scalar:
        """A test of visibility, in which the linear inequalities of each slope are one comparison with a constant.

        Its other side is a limit for the thread's row. That saves the registers which `mma.sync` needs for operands.
        """
        column, in_row = self._inputs.columns.index, self._mma.column(element) - self._mma.column(Element())
        position, start = (self._position(tile, e, clamped=False) for e in (element, Element(element.m, i=element.i)))
        axes = (axis for axis in self._bounded_axes if less(position[axis], axis.extent) is not TRUE)
        limits, tests = defaultdict(list), []
        for axis in axes:
            limits[int(axis == self._inputs.columns)].append(start[axis] - axis.extent)
        for x in (x for x in conjuncts(test) if x is not INSIDE):
            is_linear = x.op == "negative" and x not in known
            if is_linear and (slope := stride_of(x.args[0], column)) is not None and slope.is_constant:
                limits[slope.value].append(_rewriter(start, known)(x.args[0]))
            else:
                tests.append(_rewriter(position, known)(x))
        for step, each in limits.items():
            sign = -1 if step >= 0 else 1  # It leaves the limit alone on its side of the comparison.
            tests.append(negative(step * in_row + sign * intrinsic("opaque", sign * functools.reduce(maximum, each))))
        return functools.reduce(functools.partial(apply, "bitwise_and"), tests) if tests else TRUE

    def _position(
        self, tile: WorkTile, element: Element, *, clamped: bool, in_columns: bool = True
    ) -> dict[Axis, Scalar]:
        """Where an element lies. If `clamped`, one past the last row moves to it, and so does one past the last column
        if `in_columns`. With an even number of columns, a pair moves as one, so that it stays one vector load.
        """
        rows, columns, origin = self._inputs.rows, self._inputs.columns, tile.origin
        row, column = (
            origin[rows] + self._mma.row(element),
            origin[columns] + self._first_column + self._mma.column(element),
        )
        if clamped:
            row = minimum(row, rows.extent - 1)
        if clamped and in_columns:
            in_pair, width = (element.j, 2) if columns.extent % 2 is ZERO else (ZERO, 1)
            column = minimum(column - in_pair, columns.extent - width) + in_pair
        return {**origin, rows: row, columns: column}


def _rewriter(position: Mapping[Axis, Scalar], known: Mapping[Scalar, Scalar]) -> Rewriter:
    return Rewriter({**{axis.index: at for axis, at in position.items() if axis.index.variables}, **known})
