"""Lays a matmul's formulas along a tile's rows and columns, or says why TMA cannot fetch them that way."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.dtypes import DataType
from fusion.ir.index import is_multiple, stride_of
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ONE, TRUE, Scalar, find, walk
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.contraction import Contraction
from fusion.scheduler.formulas import Blockwise, Formulas
from fusion.scheduler.gemm.config import MAX_WIDTH, SLAB
from fusion.scheduler.gemm.groups import blanks
from fusion.scheduler.gemm.problem import Oriented, RowSums, Vectors
from fusion.scheduler.schedule.blockwise import cache_in_registers, shared_elements
from fusion.scheduler.schedule.buffers import buffers_in
from fusion.scheduler.schedule.computes import Define, Store, expressions
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Rejection
from fusion.scheduler.tma import ROW_BYTES, View, granule_of, paged_view_of, view_of

SHORT_DEPTH_BYTES = 4 * ROW_BYTES
VECTOR_WORDS = 4


@functools.lru_cache(maxsize=1024)
def orient(formulas: Formulas, swapped: bool) -> Oriented | Rejection:
    contraction = formulas.contraction
    assert contraction is not None
    kept, blocks, all_stores = _with_kept(formulas)
    if swapped and (blocks or formulas.row_reductions or contraction.grouped_by in (GroupedBy.ROW_IDS, GroupedBy.M)):
        return Rejection("groups must lie along a tile's rows, and so must the results of reductions")
    sides = [
        (formulas.rows, contraction.left, contraction.left_scales),
        (formulas.columns, contraction.right, contraction.right_scales),
    ][:: -1 if swapped else 1]
    operands = []
    groups = contraction.groups
    starts = groups.grouping.run if groups and groups.cover else 0, 0
    for (axis, loads, _), start in zip(sides, starts):
        views = []
        for x in loads:
            if isinstance(view := operand_view(x, axis, contraction.depth, contraction.batch, start), Rejection):
                return view
            views.append(view)
        if len({view.inner for view in views}) > 1:
            return Rejection("the operands of its two products lie differently in memory")
        operands.append(tuple(views))
    (rows, *_), (columns, *_) = sides
    loaded = (x for x in formulas.loads if not contraction.depth.index.variables & x.variables)
    full = tuple(x for x in loaded if rows.index.variables | columns.index.variables <= x.args[0].variables)
    # Runs are reduced before any piece has come through shared memory.
    early = find("load", expressions([*kept, *blocks.computes] if blocks else ()))
    by_row = tuple(x for x in all_stores if not columns.index.variables <= x.offset.variables)
    stores = tuple(x for x in all_stores if x not in by_row)
    plain = (x for x in full if x.args[1] is TRUE)
    accesses: list[tuple[Scalar | Store, View | Rejection]] = [
        *((x, view_of(x.attr, x.args[0], (columns, rows), contraction.batch)) for x in plain),
        *((x, view_of(x.buffer, x.offset, (columns, rows), contraction.batch)) for x in stores),
    ]
    whole = ((x, view) for x, view in accesses if isinstance(view, View) and _has_whole_rows(view))
    boxed = [(x, view) for x, view in whole if _can_start(view, rows, starts[0])]
    stageable = tuple((x, view) for x, view in boxed if x not in early)
    prefetched = tuple(view for x, view in boxed if x in early)

    def vectors(loads: tuple[Scalar, ...], axis: Axis, *, in_boxes: bool) -> Vectors:
        start = starts[axis is columns]
        slack = _slack(loads, axis, start) if in_boxes else None
        # Threads read a column's in pairs, which must be aligned.
        slack = None if slack and axis is columns else slack
        return Vectors(loads, axis, granule_of(loads, axis, math.gcd(start, MAX_WIDTH)), slack)

    scales = tuple(vectors(loads, axis, in_boxes=True) for axis, _, loads in sides if loads)
    edges = tuple(vectors((x,), axis, in_boxes=_may_box(x, formulas)) for x, axis in _edge_loads(formulas))
    left, right = operands
    if formulas.row_reductions and (left[0].inner != contraction.depth or left[0].buffer.dtype.itemsize != 2):
        return Rejection("only the rows of a 16-bit operand that is contiguous along K are summed as it is multiplied")
    row_sums = RowSums(formulas.row_reductions, by_row) if formulas.row_reductions else None
    epilogue = stores, full, stageable, scales, edges, blocks, row_sums
    return Oriented(contraction, rows, columns, left, right, *epilogue, blanks(formulas), prefetched, kept)


def _with_kept(formulas: Formulas) -> tuple[tuple[Define, ...], Blockwise | None, tuple[Store, ...]]:
    """The values that runs and stores share, and those two as readers of them. None are kept that need more room."""
    assert formulas.contraction is not None
    sums, blocks = set(formulas.contraction.sums), next(iter(formulas.blockwise), None)
    if blocks is None:
        return (), None, formulas.stores
    totals = {each.buffers[0] for each in blocks.reductions}

    def needs_only_sums(x: Scalar) -> bool:
        return not sums.isdisjoint(needed := buffers_in([x])) and totals.isdisjoint(needed)

    kept, rewrite = cache_in_registers("kept", shared_elements([blocks], formulas.stores, needs_only_sums), packed=True)
    stores = tuple(store.map(rewrite) for store in formulas.stores)
    is_larger = sum(each.buffer.dtype.itemsize for each in kept) > sum(x.dtype.itemsize for x in sums)
    if is_larger or not sums.isdisjoint(buffers_in(expressions(stores))):
        return (), blocks, formulas.stores
    return kept, replace(blocks, reductions=tuple(each.map(rewrite) for each in blocks.reductions)), stores


def _slack(loads: tuple[Scalar, ...], axis: Axis, start: int) -> int | None:
    """As in `Vectors`. `start` divides where the first tile starts."""
    if axis.extent is ONE or any(x.attr.misalignment or find("load", x.args) for x in loads):
        return None
    if any(stride_of(x.args[0], axis.index) is not ONE for x in loads):
        return None
    is_aligned = all(is_multiple(x.args[0] - axis.index + start, VECTOR_WORDS) for x in loads)
    return 0 if is_aligned else VECTOR_WORDS


def _may_box(edge: Scalar, formulas: Formulas) -> bool:
    """Boxes come with each step, so there must be one. What they bring from beyond the last row is no valid index."""
    assert formulas.contraction is not None
    is_index = edge in find("load", find("checked", expressions(formulas.computes)))
    return _has_depth_within(formulas.contraction, ROW_BYTES) and not is_index


def _has_depth_within(contraction: Contraction, most_bytes: int) -> bool:
    depth = contraction.depth.extent
    return bool(depth.is_constant and depth.value * contraction.left[0].dtype.itemsize <= most_bytes)


def _edge_loads(formulas: Formulas) -> Iterator[tuple[Scalar, Axis]]:
    contraction, axes = formulas.contraction, (formulas.rows, formulas.columns)
    assert contraction is not None
    is_short = _has_depth_within(contraction, SHORT_DEPTH_BYTES)
    if is_short and contraction.grouped_by is not GroupedBy.K and not formulas.row_reductions:
        loads = set(formulas.loads)
        for x in walk(expressions(formulas.computes), loads):
            along = [axis for axis in axes if axis.index in x.variables]
            is_free = x in loads and not find("read", [x]) and x.args[1] is TRUE
            if is_free and x.dtype.itemsize == 4 and len(along) == 1:
                yield x, along[0]


def operand_view(x: Scalar, axis: Axis, depth: Axis, batch: Axis, start: int) -> View | Rejection:
    """A view of the load that every side of a multiple of `SLAB` can be fetched from.

    `start` divides where the first tile starts.
    """
    is_paged = bool(find("checked", [x]))
    view = (
        paged_view_of(x.attr, x.args[0], depth, axis) if is_paged else view_of(x.attr, x.args[0], (depth, axis), batch)
    )
    if isinstance(view, Rejection):
        return Rejection(f"TMA cannot address an operand: {view.reason}")
    if view.inner != depth and x.dtype.itemsize != 2:
        return Rejection(f"tensor cores read {'TF32' if x.dtype is DataType.Float else 'FP8'} operands only along K")
    if view.mapped(ROW_BYTES // x.dtype.itemsize, SLAB) is None:
        return Rejection("TMA cannot address an operand: a tile would straddle two of its dims")
    if not _can_start(view, axis, start):
        return Rejection("TMA cannot address an operand from where its groups may start")
    return view


def _can_start(view: View, axis: Axis, start: int) -> bool:
    """Whether boxes can start at any multiple of this along the axis, as tiles do where spans do."""
    if view.pages:
        return start % view.pages.size == 0
    is_aligned = view.inner is not axis or start * view.buffer.dtype.itemsize % VECTOR_BYTES == 0
    return not start or (is_aligned and sum(dim.axis is axis for dim in view.dims) == 1)


def _has_whole_rows(view: View) -> bool:
    """A box that ends inside 16 bytes is not sure to leave the rest of them alone."""
    return is_multiple(view.dims[0].extent * view.buffer.dtype.itemsize, VECTOR_BYTES)
