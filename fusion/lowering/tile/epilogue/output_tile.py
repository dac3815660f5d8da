"""Evaluates the epilogue's formulas, which are written over a whole output, at the elements that one thread holds."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fusion.ir.arithmetic import Rewriter, all_of, apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import known_divisor, less, minimum
from fusion.ir.scalar import TRUE, ZERO, Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, ElementFunction, TiledMma
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.computes import Rewrite, Store
from fusion.scheduler.schedule.intrinsics import intrinsic, is_random
from fusion.scheduler.schedule.nest import Axis


class Interior(NamedTuple):
    """What sets apart the tiles that touch no edge, whose epilogue needs no guards."""

    test: Scalar
    facts: Mapping[Scalar, Scalar]
    """The value that each of some conditions in the epilogue's formulas has throughout such a tile."""


class OutputTile:
    """One CTA's tile of the output.

    A formula reads such things as a matmul's result or a row's total. The part of the kernel that has one in registers
    or in shared memory says where, with `provide`. Any other load in a formula stays a load from global memory.
    """

    def __init__(self, cta: Cta, tile: WorkTile, mma: TiledMma) -> None:
        self.cta, self.tile, self.mma = cta, tile, mma
        self._provided: dict[Scalar, ElementFunction] = {}
        self._interior: Interior | None = None

    def within(self, interior: Interior) -> OutputTile:
        """The same tile, for code that runs only where `interior.test` holds."""
        inside = copy.copy(self)
        inside._interior = interior
        return inside

    def provide(self, x: Scalar, source: ElementFunction) -> None:
        """Makes the `read` or the `load` `x` stand for `source(element)` from now on."""
        self._provided[x] = source

    def position(self, element: Element) -> dict[Axis, Scalar]:
        """Where an element of this thread lies in the whole output."""
        return self._in_output(self.mma.row(element), self.mma.column(element))

    def warp_corner(self, element: Element) -> dict[Axis, Scalar]:
        """Where the warp's 16 rows of the element's MMA tile and block of columns start in the whole output."""
        return self._in_output(self.mma.warp_row(element.m), element.n * self.mma.layout.block_columns)

    def at(self, element: Element, given: Mapping[Scalar, Scalar] | None = None) -> Rewrite:
        """Rewrites formulas to their values at an element. Positions are clamped, so that no load needs a guard."""
        position, n = self.position(element), self.tile.grid.n
        if self._interior:
            known = {**self._interior.facts, **{axis.index: index for axis, index in position.items()}}
        else:
            known = {axis.index: minimum(index, axis.extent - 1) for axis, index in position.items()}
            known[n.index] = self._clamped_column(element)
        column = known[n.index]
        known |= {x: source(element) for x, source in self._provided.items()}
        known.pop(ZERO, None)  # The index of an axis of extent 1.
        offset = element.n * self.mma.layout.block_columns + element.j

        def cheaper(x: Scalar) -> Scalar | None:
            return _compare_with_offset(x, column, offset) if x.op in ("eq", "lt") else None

        return Rewriter({**known, **(given or {})}, cheaper)

    def store(self, store: Store, element: Element, value: Scalar, test: Scalar = TRUE) -> None:
        """Writes one element straight to global memory, if it lies within the output and `test` holds."""
        position = self.position(element)
        ends = {axis: axis.extent for axis in position} | {self.tile.grid.m: self.tile.row_end}
        guards = () if self._interior else (less(at, ends[axis]) for axis, at in position.items())
        with self.cta.when(all_of((test, *guards))):
            place = load(store.buffer, self.tile.evaluate(store.offset, position))
            self.cta.assign(place, cast(value, store.buffer.dtype))

    def delay_random_draws(self, formulas: Iterable[Scalar]) -> Rewrite:
        """A rewrite of values that keeps their random numbers from being drawn before this point.

        Draws do not depend on the accumulator, so ptxas would hoist those of a whole tile, and run out of registers.
        It cannot if they depend on a thread index that it does not know until here.
        """
        if not is_random(formulas):
            return lambda x: x
        thread = self.cta.thread
        return Rewriter({thread: self.cta.let("late_tx", intrinsic("hidden", thread), thread.args[0])})

    def _in_output(self, row: Scalar, column: Scalar) -> dict[Axis, Scalar]:
        grid, origin = self.tile.grid, self.tile.origin
        in_matrix = {grid.m: origin[grid.m] + row, grid.n: origin[grid.n] + column}
        return {**self.tile.outer, grid.batch: origin[grid.batch], **in_matrix}

    def _clamped_column(self, element: Element) -> Scalar:
        """Clamps whole runs of columns that divide N, so that the loads within a run still differ by constants."""
        n, block = self.tile.grid.n, self.mma.layout.block_columns
        run, position = math.gcd(known_divisor(n.extent), self.tile.grid.tile_n, 256), self.position(element)[n]
        if run < block:
            in_pair = element.j if run > 1 else ZERO
            return minimum(position - in_pair, n.extent - min(run, 2)) + in_pair
        start = self.tile.column + element.n // (run // block) * run
        return minimum(start, n.extent - run) + position - start


def _compare_with_offset(x: Scalar, column: Scalar, offset: Scalar) -> Scalar | None:
    """Rewrites a comparison of an element's column so that it is of the `offset` from the thread's first column.

    That is a constant once the loops are unrolled. Each column's number would take a register of its own.
    """
    left, right = x.args
    cannot_wrap = x.op == "eq" or (right.is_constant and right.value >= 0)
    if left.dtype not in (DataType.Int32, DataType.Int) or left is not cast(column, left.dtype) or not cannot_wrap:
        return None
    return apply(x.op, cast(offset, left.dtype), apply("sub", right, cast(column - offset, left.dtype)))
