"""Builds the program of one team: for each tile, a loop along K that fetches and multiplies, then an epilogue."""

from __future__ import annotations

from collections.abc import Iterator

from fusion.ir.index import less, maximum, minimum
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, variable
from fusion.lowering.kernel import Block, Declare, Epilogue, Fetch, Kernel, Pipeline, guarded, let, loops
from fusion.lowering.matmul.frame import Frame, call, extent_of
from fusion.scheduler.matmul.boxes import ROW_BYTES, View
from fusion.scheduler.matmul.tiling import SLAB, MatmulSchedule
from fusion.scheduler.nest import Axis, ParallelType
from fusion.scheduler.schedule import load

PRODUCT_BYTES = 32
"""The part of K that one instruction takes."""


def build_tiles(schedule: MatmulSchedule) -> Kernel:
    frame = Frame(schedule)
    tile = variable("tile", frame.tiles)
    number = frame.ordinal * frame.stride + frame.bx
    pipeline = Pipeline(tuple(_fetches(frame)), _products(frame))
    body = (*let(tile, number), *_place(frame, tile), Declare(frame.sums), pipeline, Epilogue())
    walk = loops([frame.turn, frame.team], guarded(less(number, frame.tiles), body), ParallelType.serial)
    return Kernel(schedule, walk, frame.launch)


def _place(frame: Frame, tile: Scalar) -> Block:
    """Tiles go down a band of rows, column after column. The last band may be lower."""
    rows, columns = extent_of(frame.tile_row), extent_of(frame.tile_column)
    band = minimum(as_index(frame.tiling.band), rows) if rows.is_constant else as_index(frame.tiling.band)
    in_matrix = tile % (rows * columns)
    top, in_band = in_matrix // (band * columns) * band, in_matrix % (band * columns)
    height = band if rows % band is ZERO else maximum(minimum(band, rows - top), ONE)
    return (
        *let(frame.tile_batch, tile // (rows * columns)),
        *let(frame.tile_row, top + in_band % height),
        *let(frame.tile_column, in_band // height),
    )


def _row(frame: Frame, row: Scalar | int) -> Scalar:
    """Where the current stage keeps an operand's row. The right operands' columns follow the left ones' rows."""
    return (frame.stage * (frame.work.stage_bytes(frame.tiling) // ROW_BYTES) + row) * frame.work.step


def _fetches(frame: Frame) -> Iterator[Fetch]:
    work, tiling = frame.work, frame.tiling
    down, across = tiling.cluster
    for number, view in enumerate(work.left):
        yield from _fetch(frame, view, work.rows, number * tiling.height, tiling.height, across, frame.rank_across)
    for number, view in enumerate(work.right):
        row = len(work.left) * tiling.height + number * tiling.width
        yield from _fetch(frame, view, work.columns, row, tiling.width, down, frame.rank_down)


def _fetch(frame: Frame, view: View, axis: Axis, row: int, side: int, sharers: int, share: Scalar) -> Iterator[Fetch]:
    """The boxes of one operand's tile, or this block's `share` of each."""
    work = frame.work
    strip = frame.tiling.strip if axis is work.columns else SLAB
    tensor_map = work.operand_map(view, side, sharers, strip)
    assert tensor_map is not None
    first_step = frame.rank % frame.tiling.splits * extent_of(frame.step)
    origin = frame.origin | {work.contraction.depth: (first_step + frame.step) * work.step}
    box_rows = (work.step if work.is_transposed(view) else side) // sharers
    for start in range(0, side, strip if work.is_transposed(view) else side):
        at = origin | {axis: origin[axis] + start}
        at[view.outer] += share * box_rows
        target = load(frame.operands, _row(frame, row + start) + share * box_rows * tensor_map.box[0])
        # TMA is slow to fill in zeros, and no result needs those of a box that lies beyond the last row or column.
        yield Fetch(target, tensor_map, tensor_map.corner(at, wraps=axis), multicast=sharers > 1)


def _products(frame: Frame) -> Block:
    """Right operands lie side by side, so one instruction serves them all."""
    work, tiling = frame.work, frame.tiling
    part, slab = variable("part", ROW_BYTES // PRODUCT_BYTES), variable("slab", tiling.slabs)
    strips = SLAB * work.is_transposed(work.left[0]), tiling.strip * work.is_transposed(work.right[0])
    left, right = (part * (PRODUCT_BYTES // work.dtype.itemsize) * (strip or 1) for strip in strips)
    function = f"multiply<{tiling.width * len(work.right)}, {strips[0]}, {strips[1]}>"
    products = (
        call(
            function,
            *(frame.sums, frame.first_sum(slab, number)),
            *(frame.operands, _row(frame, (frame.first_slab() + slab) * SLAB + number * tiling.height) + left),
            *(frame.operands, _row(frame, len(work.left) * tiling.height) + right),
            less(0, frame.step + part),
        )
        for number in range(len(work.left))
    )
    return loops([part, slab], tuple(products))
