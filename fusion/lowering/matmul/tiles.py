"""Builds the program of one team: for each tile, a loop along K that fetches and multiplies, then an epilogue."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.index import less, minimum
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index, variable
from fusion.lowering.matmul.frame import Frame, call
from fusion.lowering.matmul.walks import check_owners, clear_other_rows, walk_tiles
from fusion.lowering.simt.kernel import Declare, Effect, Epilogue, Fetch, Kernel, Pipeline, loops
from fusion.scheduler.access import ceil_div
from fusion.scheduler.gemm.config import SLAB
from fusion.scheduler.gemm.problem import PRODUCT_BYTES, MatmulSchedule
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import View


def build_tiles(schedule: MatmulSchedule) -> Kernel:
    frame = Frame(schedule)
    part, slab = (
        variable("part", ceil_div(frame.terms * frame.work.dtype.itemsize, PRODUCT_BYTES)),
        variable("slab", frame.tiling.slabs),
    )
    # Right operands lie side by side, so one instruction serves them all.
    columns = ZERO, frame.tiling.width * len(frame.work.right)
    products = []
    for number in range(len(frame.work.left)):
        target, rows = load(frame.sums, frame.first_sum(slab, number)), slab * SLAB + number * frame.tiling.height
        products.append(multiply(frame, target, rows, columns, part, less(0, frame.step + part), frame.stage))
    pipeline = Pipeline(tuple(_fetches(frame)), loops([part, slab], tuple(products)))
    body = Declare(frame.sums), pipeline, *check_owners(frame), *clear_other_rows(frame), Epilogue()
    return Kernel(schedule, walk_tiles(frame, body), frame.launch)


def multiply(
    frame: Frame, target: Scalar, rows: Scalar, columns: tuple[Scalar, int], part: Scalar, adds: Scalar, stage: Scalar
) -> Effect:
    """One instruction: 64 rows, from the warpgroup's first, times some columns, given by the first and their count."""
    work, tiling = frame.work, frame.tiling
    strips = SLAB * work.is_transposed(work.left[0]), tiling.strip * work.is_transposed(work.right[0])
    left, right = (part * (PRODUCT_BYTES // work.dtype.itemsize) * (strip or 1) for strip in strips)
    left += operand_row(frame, frame.first_slab() * SLAB + rows, stage)
    right += operand_row(frame, columns[0] + len(work.left) * tiling.height, stage)
    vector = VECTOR_BYTES // work.dtype.itemsize
    return call(
        f"wgmma_ss<{columns[1]}, {strips[0]}, {strips[1]}, {work.row_bytes}>",
        *(target.attr, target.args[0]),
        *(frame.operands, left // vector),
        *(frame.right_operands, right // vector),
        adds,
    )


def operand_row(frame: Frame, row: Scalar | int, stage: Scalar | None = None) -> Scalar:
    """Where a stage, or this one, keeps an operand's row. The right operands' columns follow the left ones' rows."""
    rows_in_stage = frame.work.stage_bytes(frame.tiling) // frame.work.row_bytes
    return ((stage or frame.stage) * rows_in_stage + row) * frame.work.step


def _fetches(frame: Frame) -> Iterator[Fetch]:
    work, tiling = frame.work, frame.tiling
    down, across = tiling.cluster
    for number, view in enumerate(work.left):
        yield from _fetch(frame, view, work.rows, number * tiling.height, tiling.height, across, frame.rank_across)
    for number, view in enumerate(work.right):
        row = len(work.left) * tiling.height + number * tiling.width
        fetch = functools.partial(_fetch, frame, view, work.columns, row, tiling.width, down)
        for shared, *shares in zip(*map(fetch, (frame.rank_down, *map(as_index, range(down))))):
            alone = tuple(replace(each, multicast=False) for each in shares if frame.in_one_group is not TRUE)
            yield replace(shared, is_shared=frame.in_one_group, alone=alone)


def _fetch(frame: Frame, view: View, axis: Axis, row: int, side: int, sharers: int, share: Scalar) -> Iterator[Fetch]:
    """The boxes of one operand's tile, or this block's `share` of each."""
    work = frame.work
    strip = frame.tiling.strip if axis is work.columns else SLAB
    tensor_map = work.operand_map(view, side, sharers, strip)
    assert tensor_map is not None
    if view.pages:
        for start in range(0, side, tensor_map.box[1]):
            first = frame.origin[axis] + start
            page = frame.at_origin(view.pages.number, {axis: minimum(first, axis.extent - 1)})
            at = frame.origin | {view.outer: first % view.pages.size, view.pages.axis: page}
            yield Fetch(load(frame.operands, operand_row(frame, row + start)), tensor_map, tensor_map.corner(at), False)
        return
    box_rows = (work.step if work.is_transposed(view) else side) // sharers
    for start in range(0, side, strip if work.is_transposed(view) else side):
        at = frame.origin | {axis: frame.origin[axis] + start}
        at[view.outer] += share * box_rows
        target = load(frame.operands, operand_row(frame, row + start) + share * box_rows * tensor_map.box[0])
        # TMA is slow to fill in zeros, and no result needs those of a box that lies beyond the last row or column.
        yield Fetch(target, tensor_map, tensor_map.corner(at, wraps=axis), multicast=sharers > 1)
