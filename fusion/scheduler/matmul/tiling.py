"""A matmul's schedule: its tiles, who works on them, and how each tensor gets to and from them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from fusion.ir.dtypes import DataType
from fusion.ir.index import is_multiple
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import TRUE, Scalar
from fusion.scheduler.access import ceil_div
from fusion.scheduler.formulas import Contraction, Formulas
from fusion.scheduler.matmul.boxes import ROW_BYTES, TensorMap, View, view_of
from fusion.scheduler.nest import Axis
from fusion.scheduler.schedule import Schedule, Store
from fusion.scheduler.segment import Rejection

SLAB = 64
"""The rows that a warpgroup multiplies at once."""
WARP_ROWS = 16
GROUP_WARPS = 4
MAX_WIDTH = 256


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
            *[f"K in {self.splits} parts"] * (self.splits > 1),
            f"{self.buffers} x {self.chunk} columns staged" if self.buffers else "a direct epilogue",
        ]
        return ", ".join(parts)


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

    @property
    def dtype(self) -> DataType:
        return self.left[0].buffer.dtype

    @property
    def step(self) -> int:
        """The part of K that one stage holds."""
        return ROW_BYTES // self.dtype.itemsize

    def is_transposed(self, operand: View) -> bool:
        return operand.inner != self.contraction.depth

    def operand_map(self, operand: View, side: int, sharers: int, strip: int) -> TensorMap | None:
        """Each of the blocks that share a tile of `side` rows or columns fetches its part of each box's rows."""
        if self.is_transposed(operand):
            is_plain = len(self.right) == 1 and operand.dims[0].is_last
            return None if side % strip and not is_plain else operand.mapped(strip, self.step // sharers)
        is_float = self.dtype is DataType.Float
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

    def fetched_width(self, tiling: Tiling) -> int:
        """A transposed operand comes in whole boxes, of which a tile may use only a part."""
        unit = tiling.strip if self.is_transposed(self.right[0]) else 1
        return ceil_div(tiling.width, unit) * unit

    def sums(self, tiling: Tiling) -> int:
        """The registers in which a thread accumulates."""
        return tiling.slabs * len(self.contraction.sums) * tiling.width // 2


@functools.lru_cache(maxsize=1024)
def orient(formulas: Formulas, swapped: bool) -> Oriented | Rejection:
    contraction = formulas.contraction
    assert contraction is not None
    sides = [(formulas.rows, contraction.left), (formulas.columns, contraction.right)]
    operands = []
    for axis, loads in sides[:: -1 if swapped else 1]:
        views = []
        for x in loads:
            if isinstance(view := operand_view(x, axis, contraction.depth, contraction.batch), Rejection):
                return view
            views.append(view)
        if len({view.inner for view in views}) > 1:
            return Rejection("the operands of its two products lie differently in memory")
        operands.append(tuple(views))
    rows, columns = (formulas.columns, formulas.rows) if swapped else (formulas.rows, formulas.columns)
    full = tuple(x for x in formulas.loads if rows.index.variables | columns.index.variables <= x.args[0].variables)
    accesses: list[tuple[Scalar | Store, View | Rejection]] = [
        *((x, view_of(x.attr, x.args[0], (columns, rows), contraction.batch)) for x in full if x.args[1] is TRUE),
        *((x, view_of(x.buffer, x.offset, (columns, rows), contraction.batch)) for x in formulas.stores),
    ]
    stageable = tuple((x, view) for x, view in accesses if isinstance(view, View) and _has_whole_rows(view))
    return Oriented(contraction, rows, columns, operands[0], operands[1], formulas.stores, full, stageable)


def operand_view(x: Scalar, axis: Axis, depth: Axis, batch: Axis) -> View | Rejection:
    """A view of the load that every side of a multiple of `SLAB` can be fetched from."""
    view = view_of(x.attr, x.args[0], (depth, axis), batch)
    if isinstance(view, Rejection):
        return Rejection(f"TMA cannot address an operand: {view.reason}")
    if view.inner != depth and x.dtype is DataType.Float:
        return Rejection("tensor cores read TF32 operands only along K")
    if view.mapped(ROW_BYTES // x.dtype.itemsize, SLAB) is None:
        return Rejection("TMA cannot address an operand: a tile would straddle two of its dims")
    return view


def _has_whole_rows(view: View) -> bool:
    """A box that ends inside 16 bytes is not sure to leave the rest of them alone."""
    return is_multiple(view.dims[0].extent * view.buffer.dtype.itemsize, VECTOR_BYTES)


@dataclass(frozen=True)
class MatmulSchedule(Schedule):
    """Its one stage is the epilogue."""

    work: Oriented = field(kw_only=True)
    tiling: Tiling = field(kw_only=True)
