"""A matmul's schedule: its tiles, who works on them, and how each tensor gets to and from them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from fusion.ir.dtypes import DataType
from fusion.ir.index import is_multiple
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import TRUE, Scalar, find, walk
from fusion.ir.tensor import Cut
from fusion.scheduler.access import ceil_div
from fusion.scheduler.formulas import Blocks, Contraction, Formulas
from fusion.scheduler.matmul.boxes import ROW_BYTES, TensorMap, View, granule_of, paged_view_of, view_of
from fusion.scheduler.nest import Axis
from fusion.scheduler.schedule import Accumulate, Compute, Schedule, Store, expressions
from fusion.scheduler.segment import Rejection

SLAB = 64
"""The rows that a warpgroup multiplies at once."""
WARP_ROWS = 16
GROUP_WARPS = 4
MAX_WIDTH = 256
SHORT_DEPTH_BYTES = 4 * ROW_BYTES
LEAST_GRANULE = 8
"""A thread holds a part of each eight columns, so it can tell as it is compiled which of them share a scale."""


@dataclass(frozen=True)
class Tiling:
    width: int
    """The columns of a tile."""
    slabs: int = 1
    """Those of one warpgroup."""
    groups: int = 2
    """The warpgroups that share a tile, and make a team."""
    teams: int = 1
    """Two take tiles in turn, so that the tensor cores work for one while the other is in its epilogue."""
    swapped: bool = False
    """Whether the result's columns are a tile's rows. A tile can be far narrower than it is high."""
    cluster: tuple[int, int] = (1, 1)
    """The tiles, down and across, of blocks that fetch their common operand once for all."""
    splits: int = 1
    """The blocks of a cluster that share one tile, each summing a part of K."""
    strip: int = SLAB
    """The columns in one box of a transposed right operand."""
    unit: int = 0
    """Where sums are promoted to FP32, the columns that are multiplied and promoted at a time."""
    unroll: int = 1
    """The steps along K in one pass of the loop."""
    stages: int = 2
    """The steps along K that the circular buffer holds."""
    chunk: int = 8
    """The columns that the epilogue takes at a time."""
    buffers: int = 0
    """The chunks of each tensor that a warp has room for in shared memory. With none, threads access global memory."""
    band: int = 8
    """How far tiles go down before they go across, so that those which run together share operands in L2."""
    clusters: int | None = None
    """How many stay resident and walk the tiles. With None, each tile has its own."""

    @property
    def height(self) -> int:
        return SLAB * self.slabs * self.groups

    @property
    def blocks(self) -> int:
        """Those of one cluster."""
        return self.cluster[0] * self.cluster[1] * self.splits

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return GROUP_WARPS * self.groups * self.teams

    @property
    def pieces(self) -> int:
        """The chunks of a tile that fall to each warp."""
        return self.slabs * self.width // self.chunk

    def __str__(self) -> str:
        parts = [
            f"{'swapped ' * self.swapped}{self.height} x {self.width} tiles{' in two turns' * (self.teams > 1)}",
            f"{self.stages} stages",
            *[f"clusters of {self.cluster[0]} x {self.cluster[1]}"] * (self.cluster != (1, 1)),
            *[f"strips of {self.strip}"] * (self.strip != SLAB),
            *[f"{self.unit} columns promoted at a time"] * bool(self.unit),
            *[f"K in {self.splits} parts"] * (self.splits > 1),
            f"{self.buffers} x {self.chunk} columns staged" if self.buffers else "a direct epilogue",
        ]
        return ", ".join(parts)


@dataclass(frozen=True)
class Vectors:
    """Loads of words that have one value for each row, or each column, of a tile. A warp copies them ahead."""

    loads: tuple[Scalar, ...]
    axis: Axis
    granule: int
    """The rows or columns, from a multiple of this, that share one."""


@dataclass(frozen=True)
class RowSums:
    """Sums along K over the left operand, and the stores that have one element a row."""

    totals: tuple[Accumulate, ...]
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Oriented:
    """Formulas as a tile sees them: its rows are those of the left operands, and its columns those of the right."""

    contraction: Contraction
    rows: Axis
    columns: Axis
    left: tuple[View, ...]
    right: tuple[View, ...]
    stores: tuple[Store, ...]
    loads: tuple[Scalar, ...]
    """The epilogue's loads that differ at each point."""
    views: tuple[tuple[Scalar | Store, View], ...]
    """Of the loads and stores that TMA could make."""
    scales: tuple[Vectors, ...] = ()
    """Those of the left and of the right operands, or none."""
    edges: tuple[Vectors, ...] = ()
    """Single loads of the epilogue, where K is so short that a tile would spend its time waiting for them."""
    blocks: Blocks | None = None
    row_sums: RowSums | None = None

    @property
    def dtype(self) -> DataType:
        return self.left[0].buffer.dtype

    @property
    def step(self) -> int:
        """The part of K that one stage holds."""
        return ROW_BYTES // self.dtype.itemsize

    @property
    def computes(self) -> tuple[Compute, ...]:
        return *(self.blocks.computes if self.blocks else ()), *self.stores

    @property
    def producer_registers(self) -> int:
        """What each thread of the fetching warpgroup keeps. The others share the rest."""
        is_busy = self.scales or self.edges or self.contraction.groups or self.left[0].pages or self.right[0].pages
        return 40 if is_busy else 24

    @property
    def consumer_registers(self) -> int:
        return (504 - self.producer_registers) // 2

    def is_transposed(self, operand: View) -> bool:
        return operand.inner != self.contraction.depth

    def operand_map(self, operand: View, side: int, sharers: int, strip: int) -> TensorMap | None:
        """Each of the blocks that share a tile of `side` rows or columns fetches its part of each box's rows."""
        if self.is_transposed(operand):
            is_plain = len(self.right) == 1 and operand.dims[0].is_last
            return None if side % strip and not is_plain else operand.mapped(strip, self.step // sharers)
        is_float = self.dtype is DataType.Float
        if operand.pages:
            rows = math.gcd(side, operand.pages.size)
            return None if sharers > 1 else operand.mapped(self.step, rows, rounds_to_tf32=is_float)
        return None if side % (8 * sharers) else operand.mapped(self.step, side // sharers, rounds_to_tf32=is_float)

    def can_fetch(self, tiling: Tiling) -> bool:
        down, across = tiling.cluster
        sides = (self.left, tiling.height, across, SLAB), (self.right, tiling.width, down, tiling.strip)
        return all(self.operand_map(each, *boxes) for views, *boxes in sides for each in views)

    def staged(self, tiling: Tiling) -> dict[Scalar | Store, TensorMap]:
        """The epilogue's accesses that go through shared memory. Blocks that split K would fetch inputs in vain."""
        wanted = (pair for pair in self.views if tiling.buffers and (tiling.splits == 1 or isinstance(pair[0], Store)))
        sides = {self.rows: WARP_ROWS, self.columns: tiling.chunk}
        return {x: found for x, view in wanted if (found := view.mapped(sides[view.inner], sides[view.outer]))}

    def stage_bytes(self, tiling: Tiling) -> int:
        return (len(self.left) * tiling.height + len(self.right) * self.fetched_width(tiling)) * ROW_BYTES

    def copied_edges(self, tiling: Tiling) -> tuple[Vectors, ...]:
        """A second team hides the wait instead."""
        return self.edges if tiling.teams == tiling.splits == 1 else ()

    def side(self, vectors: Vectors, tiling: Tiling) -> int:
        return tiling.height if vectors.axis is self.rows else tiling.width

    def granule(self, vectors: Vectors, tiling: Tiling) -> int:
        """The rows or columns of any tile that share a value."""
        found = math.gcd(vectors.granule, self.side(vectors, tiling))
        return found if found >= LEAST_GRANULE else 1

    def words(self, vectors: Vectors, tiling: Tiling) -> int:
        """The room that a tile's values take, which threads read four at a time."""
        return ceil_div(len(vectors.loads) * self.side(vectors, tiling), 4 * self.granule(vectors, tiling)) * 4

    def column_registers(self, vectors: Vectors, tiling: Tiling) -> int:
        """For the values of all of a thread's columns."""
        return self.words(vectors, tiling) // (4 if self.granule(vectors, tiling) == 1 else 1)

    def stage_scales(self, tiling: Tiling) -> int:
        return sum(self.words(x, tiling) for x in self.scales) * self.step // (self.contraction.block or self.step)

    def fetched_width(self, tiling: Tiling) -> int:
        """A transposed operand comes in whole boxes, of which a tile may use only a part."""
        unit = tiling.strip if self.is_transposed(self.right[0]) else 1
        return ceil_div(tiling.width, unit) * unit

    def sums(self, tiling: Tiling) -> int:
        """The registers in which a thread accumulates: the products' and then, for each half of a slab, the rows'."""
        rows = 2 * tiling.slabs * len(self.row_sums.totals) if self.row_sums else 0
        return tiling.slabs * len(self.contraction.sums) * tiling.width // 2 + ceil_div(rows, 4) * 4


@functools.lru_cache(maxsize=1024)
def orient(formulas: Formulas, swapped: bool) -> Oriented | Rejection:
    contraction = formulas.contraction
    assert contraction is not None
    blocks = next(iter(formulas.blocks), None)
    if swapped and (blocks or formulas.row_totals or contraction.cut in (Cut.IDS, Cut.ROWS)):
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
    early = find("load", expressions(blocks.computes if blocks else ()))
    by_row = tuple(x for x in formulas.stores if not columns.index.variables <= x.offset.variables)
    stores = tuple(x for x in formulas.stores if x not in by_row)
    late = (x for x in full if x.args[1] is TRUE and x not in early)
    accesses: list[tuple[Scalar | Store, View | Rejection]] = [
        *((x, view_of(x.attr, x.args[0], (columns, rows), contraction.batch)) for x in late),
        *((x, view_of(x.buffer, x.offset, (columns, rows), contraction.batch)) for x in stores),
    ]
    whole = ((x, view) for x, view in accesses if isinstance(view, View) and _has_whole_rows(view))
    stageable = tuple((x, view) for x, view in whole if _can_start(view, rows, starts[0]))

    def vectors(loads: tuple[Scalar, ...], axis: Axis) -> Vectors:
        return Vectors(loads, axis, granule_of(loads, axis, math.gcd(starts[axis is columns], MAX_WIDTH)))

    scales = tuple(vectors(loads, axis) for axis, _, loads in sides if loads)
    edges = tuple(vectors((x,), axis) for x, axis in _edge_loads(formulas))
    left, right = operands
    if formulas.row_totals and (left[0].inner != contraction.depth or left[0].buffer.dtype.itemsize != 2):
        return Rejection("only the rows of a 16-bit operand that is contiguous along K are summed as it is multiplied")
    row_sums = RowSums(formulas.row_totals, by_row) if formulas.row_totals else None
    return Oriented(contraction, rows, columns, left, right, stores, full, stageable, scales, edges, blocks, row_sums)


def _edge_loads(formulas: Formulas) -> Iterator[tuple[Scalar, Axis]]:
    contraction = formulas.contraction
    assert contraction is not None
    depth, axes = contraction.depth, (formulas.rows, formulas.columns)
    short = depth.extent.is_constant and depth.extent.value * contraction.left[0].dtype.itemsize <= SHORT_DEPTH_BYTES
    if short and contraction.cut is not Cut.DEPTH and not formulas.row_totals:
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


@dataclass(frozen=True)
class MatmulSchedule(Schedule):
    """Its one stage is the epilogue."""

    work: Oriented = field(kw_only=True)
    tiling: Tiling = field(kw_only=True)
