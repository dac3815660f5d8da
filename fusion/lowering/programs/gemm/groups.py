"""What the epilogue of a grouped GEMM does about the rows of a tile that do not belong to the tile's group.

A group's *span* is the rows that it multiplies. *Padding rows* are in no span, but a group stores them as zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from fusion.ir.arithmetic import all_of, apply, cast
from fusion.ir.dtypes import DataType
from fusion.ir.index import less, minimum
from fusion.ir.scalar import TRUE, constant
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.simt.kernel import Assign
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.fragments import Element
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.access import ceil_div
from fusion.scheduler.contraction import Groups
from fusion.scheduler.device import WARP
from fusion.scheduler.gemm.groups import is_in_span
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.intrinsics import asserted


def check_row_ids(output: OutputTile, groups: Groups) -> None:
    """Traps if a row names another group than its tile has. The epilogue loads the same ids next, so this is cheap."""
    cta, tile, m = output.cta, output.tile, output.tile.grid.m
    if groups.row_group is None:
        return
    message = f"each group of rows must start at a multiple of the alignment, {groups.grouping.alignment}"
    for mma_tile in cta.unrolled("m", output.mma.mma_tiles):
        for i in cta.unrolled("i", output.mma.layout.rows_per_lane):
            row = minimum(output.position(Element(mma_tile, i=i))[m], m.extent - 1)
            group = tile.evaluate(groups.row_group, {m: row})
            is_own = apply("eq", group, cast(tile.batch, group.dtype))
            cta.call("static_cast<void>", asserted(group, is_own, TRUE, message))


def zero_padding_rows(output: OutputTile, accumulators: Accumulators) -> None:
    """Zeroes the accumulator in the rows that the tile stores, but that its group does not multiply."""
    cta, grid, first = output.cta, output.tile.grid, accumulators.results[0]
    both, zero = replace(first, columns=first.columns * len(accumulators.results)), constant(0, DataType.Float)
    top = output.tile.origin[grid.m]
    is_inside = all_of(is_in_span(grid.m, row) for row in (top, top + grid.tile_m - 1))
    with cta.when(apply("logical_not", is_inside)):
        cta.call("scheduling_fence")  # Few tiles come here, so ptxas must keep the branch, and not predicate it.
        cta.map(both, lambda e: apply("where", is_in_span(grid.m, output.position(e)[grid.m]), both[e], zero))


def fill_tile(cta: Cta, tile: WorkTile, stores: Sequence[Store], block_width: int) -> None:
    """Makes stores that need no accumulator, once for each `block_width` columns. Adjacent lanes take adjacent rows."""
    grid, threads = tile.grid, cta.consumer_warps * WARP
    count = grid.tile_m * grid.tile_n // block_width
    for lap in cta.unrolled("lap", ceil_div(count, threads)):
        number = lap * threads + cta.warp * WARP + cta.lane
        row, column = tile.origin[grid.m] + number % grid.tile_m, tile.column + number // grid.tile_m * block_width
        at = functools.partial(tile.evaluate, position={grid.m: row, grid.n: column})
        with cta.when(all_of((less(number, count), less(row, tile.row_end), less(column, grid.n.extent)))):
            places = tuple(load(each.buffer, at(each.offset)) for each in stores)
            cta.emit(Assign(places, tuple(cast(at(each.value), each.buffer.dtype) for each in stores)))
