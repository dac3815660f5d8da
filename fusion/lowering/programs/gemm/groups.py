"""What the epilogue of a grouped GEMM does about the rows of a tile that do not belong to the tile's group.

A group's *span* is the rows that it multiplies. *Padding rows* are in no span, but a group stores them as zeros.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from fusion.ir.arithmetic import all_of, apply, cast
from fusion.ir.index import less, minimum
from fusion.ir.scalar import TRUE, Scalar, as_index, constant
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.simt.kernel import Assign
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.fragments import ElementFunction
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.access import ceil_div
from fusion.scheduler.contraction import Groups, span_along
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.groups import is_in_span
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.intrinsics import asserted


class RowIds:
    """The groups that a warp's rows name, one in each lane. They are loaded before the mainloop, which hides that."""

    def __init__(self, output: OutputTile, groups: Groups) -> None:
        assert groups.row_group is not None
        cta, mma, m = output.cta, output.mma, output.tile.grid.m
        self._output, self._row_group, self._alignment = output, groups.row_group, groups.grouping.alignment
        rows = mma.mma_tiles * mma.layout.rows
        ids = cta.declare("row_ids", groups.row_group.dtype, ceil_div(rows, WARP))
        self._ids = [load(ids, as_index(lap)) for lap in range(ids.size.value)]
        for lap, place in enumerate(self._ids):
            number = (lap * WARP + cta.lane) % rows
            row = output.tile.origin[m] + mma.warp_row(number // mma.layout.rows) + number % mma.layout.rows
            cta.assign(place, self._named_by(row))

    def check_and_zero_padding(self, accumulators: Accumulators) -> None:
        """Traps if a row names another group than its tile has, and zeroes the accumulator in rows that name none."""
        output, cta, m = self._output, self._output.cta, self._output.tile.grid.m
        message = f"each group of rows must start at a multiple of the alignment, {self._alignment}"
        others = cta.ballot("other_rows", apply("logical_not", all_of(map(self._is_own, self._ids))))
        with cta.when(apply("ne", others, constant(0, others.dtype))):
            for named in self._ids:
                is_allowed = apply("logical_or", self._is_own(named), apply("lt", named, constant(0, named.dtype)))
                cta.call("static_cast<void>", asserted(named, is_allowed, TRUE, message))
            _zero_rows(cta, accumulators, lambda e: self._is_own(self._named_by(output.position(e)[m])))

    def _named_by(self, row: Scalar) -> Scalar:
        m = self._output.tile.grid.m
        return self._output.tile.evaluate(self._row_group, {m: minimum(row, m.extent - 1)})

    def _is_own(self, named: Scalar) -> Scalar:
        return apply("eq", named, cast(self._output.tile.batch, named.dtype))


def zero_padding_rows(output: OutputTile, accumulators: Accumulators) -> None:
    """Zeroes the accumulator in the rows that the tile stores, but that its group does not multiply."""
    cta, grid = output.cta, output.tile.grid
    with cta.when(apply("logical_not", lies_in_span(output.tile))):
        _zero_rows(cta, accumulators, lambda e: is_in_span(grid.m, output.position(e)[grid.m]))


def lies_in_span(tile: WorkTile) -> Scalar:
    (start, end), top = span_along(tile.grid.m), tile.origin[tile.grid.m]
    return all_of((less(start - 1, top), less(top + tile.grid.tile_m - 1, end)))


def _zero_rows(cta: Cta, accumulators: Accumulators, is_kept: ElementFunction) -> None:
    first = accumulators.results[0]
    every = replace(first, columns=first.columns * len(accumulators.results))
    cta.call("scheduling_fence")  # Few tiles come here, so ptxas must keep the branch, and not predicate it.
    cta.map(every, lambda e: apply("where", is_kept(e), every[e], constant(0, every.dtype)))


def fill_tile(cta: Cta, tile: WorkTile, problem: GemmProblem, warp: Scalar, warps: int) -> None:
    """Makes the stores of a tile of padding, once for each block of columns. Adjacent lanes take adjacent rows."""
    assert problem.blockwise is not None
    grid, stores, width, threads = tile.grid, problem.padding_tile_stores, problem.blockwise.columns, warps * WARP
    count = grid.tile_m * grid.tile_n // width

    def fill(*, is_whole: bool) -> None:
        for lap in (cta.unrolled if is_whole else cta.loop)("lap", ceil_div(count, threads)):
            number = lap * threads + warp * WARP + cta.lane
            row, column = tile.origin[grid.m] + number % grid.tile_m, tile.column + number // grid.tile_m * width
            at = functools.partial(tile.evaluate, position={grid.m: row, grid.n: column})
            is_inside = () if is_whole else (less(row, tile.row_end), less(column, grid.n.extent))
            with cta.when(all_of((less(number, count), *is_inside))):
                places = tuple(load(each.buffer, at(each.offset)) for each in stores)
                cta.emit(Assign(places, tuple(cast(at(each.value), each.buffer.dtype) for each in stores)))

    with cta.when(tile.is_whole, otherwise=lambda: fill(is_whole=False)):
        fill(is_whole=True)
