"""A matmul as its tiles see it: how each tensor gets to and from them, and the room that takes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar
from fusion.scheduler.access import ceil_div
from fusion.scheduler.formulas import Blocks, Contraction
from fusion.scheduler.matmul.boxes import ROW_BYTES, TensorMap, View
from fusion.scheduler.matmul.tiling import SLAB, WARP_ROWS, Tiling
from fusion.scheduler.nest import Axis
from fusion.scheduler.schedule import Accumulate, Compute, Schedule, Store

LEAST_GRANULE = 8
"""A thread holds a part of each eight columns, so it can tell as it is compiled which of them share a scale."""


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


@dataclass(frozen=True)
class MatmulSchedule(Schedule):
    """Its one stage is the epilogue."""

    work: Oriented = field(kw_only=True)
    tiling: Tiling = field(kw_only=True)
