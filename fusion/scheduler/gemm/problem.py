"""A matmul as its tiles see it: how each tensor gets to and from them, and the room that takes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar
from fusion.ir.tensor import GroupedBy
from fusion.scheduler.access import next_power_of_two, round_up
from fusion.scheduler.contraction import Contraction
from fusion.scheduler.device import REGISTERS_PER_SM, WARP
from fusion.scheduler.formulas import Blockwise
from fusion.scheduler.gemm.config import GROUP_WARPS, SLAB, WARP_ROWS, Tiling
from fusion.scheduler.schedule.computes import Accumulate, Compute, Define, Store
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.tma import MAX_BOX_SIDE, ROW_BYTES, TensorMap, View

LEAST_GRANULE = 8
"""A thread holds a part of each eight columns, so it can tell as it is compiled which of them share a scale."""
LINE_WORDS = 32
FEW_WORDS = 2
PRODUCT_BYTES = 32
"""The part of K that one instruction takes."""


@dataclass(frozen=True)
class Vectors:
    """Loads of words that have one value for each row, or each column, of a tile. They are fetched ahead."""

    loads: tuple[Scalar, ...]
    axis: Axis
    granule: int
    """The rows or columns, from a multiple of this, that share one."""
    slack: int | None = None
    """If they are contiguous, what a box needs beyond a tile's side, to start at a multiple of 16 bytes."""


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
    blocks: Blockwise | None = None
    row_sums: RowSums | None = None
    blanks: tuple[Store, ...] = ()
    """The stores as they are for rows outside a group's span, if none of them then needs a product."""
    prefetched: tuple[View, ...] = ()
    """Of the loads that threads make themselves, before any piece. They only come as far as L2 ahead of time."""
    kept: tuple[Define, ...] = ()
    """What both the runs and the stores need. It is computed once, and takes the registers of the sums."""

    @property
    def dtype(self) -> DataType:
        return self.left[0].buffer.dtype

    @functools.cached_property
    def row_bytes(self) -> int:
        """Those of an operand's row in a stage. TMA is slow to fill in zeros, so a short K gets short rows."""
        depth, operands = self.contraction.depth.extent, (*self.left, *self.right)
        is_plain = not (self.contraction.block or self.row_sums or self.contraction.grouped_by is GroupedBy.K)
        if not (depth.is_constant and is_plain) or any(map(self.is_transposed, operands)):
            return ROW_BYTES
        return min(max(next_power_of_two(depth.value * self.dtype.itemsize), PRODUCT_BYTES), ROW_BYTES)

    @property
    def step(self) -> int:
        """The part of K that one stage holds."""
        return self.row_bytes // self.dtype.itemsize

    @property
    def computes(self) -> tuple[Compute, ...]:
        return *self.kept, *(self.blocks.computes if self.blocks else ()), *self.stores

    @property
    def only_reduces(self) -> bool:
        """Whether a tile's time goes into reducing its runs: K is short, and no point has a store of its own."""
        return bool(self.edges) and not (self.stores or self.contraction.block)

    @property
    def is_paged(self) -> bool:
        return bool(self.left[0].pages or self.right[0].pages)

    def producer_registers(self, tiling: Tiling) -> int:
        """What each thread of the fetching warpgroup keeps. The others share the rest."""
        is_busy = self.scales or self.edges or self.contraction.groups or self.is_paged
        return 32 if tiling.warpgroups > 2 else 40 if is_busy else 24

    def consumer_registers(self, tiling: Tiling) -> int:
        consumers = max(tiling.warpgroups, 2)
        at_launch = REGISTERS_PER_SM // ((consumers + 1) * GROUP_WARPS * WARP) // 8 * 8
        return (at_launch * (consumers + 1) - self.producer_registers(tiling)) // consumers // 8 * 8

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
        return (len(self.left) * tiling.height + len(self.right) * self.fetched_width(tiling)) * self.row_bytes

    def fetched_edges(self, tiling: Tiling) -> tuple[Vectors, ...]:
        """A second team hides the wait instead."""
        return self.edges if tiling.teams == tiling.splits == 1 else ()

    def side(self, vectors: Vectors, tiling: Tiling) -> int:
        return tiling.height if vectors.axis is self.rows else tiling.width

    def granule(self, vectors: Vectors, tiling: Tiling) -> int:
        """The rows or columns of any tile that share a value."""
        found = math.gcd(vectors.granule, self.side(vectors, tiling))
        return found if found >= LEAST_GRANULE else 1

    def count(self, vectors: Vectors, tiling: Tiling) -> int:
        """The values that a tile has."""
        return len(vectors.loads) * self.side(vectors, tiling) // self.granule(vectors, tiling)

    def boxes(self, vectors: Vectors, tiling: Tiling) -> tuple[int, ...]:
        """The lengths of those that bring each load, if any do. One that fits a line would be swizzled."""
        if vectors.slack is None or self.side(vectors, tiling) <= LINE_WORDS:
            return ()
        length = self.side(vectors, tiling) + vectors.slack
        return (length,) if length <= MAX_BOX_SIDE else (round_up(length // 2, LINE_WORDS),) * 2

    def words(self, vectors: Vectors, tiling: Tiling) -> int:
        """The room that a tile's values take. Boxes start at lines, and threads read four words at a time."""
        boxes = len(vectors.loads) * round_up(sum(self.boxes(vectors, tiling)), LINE_WORDS)
        return boxes or round_up(self.count(vectors, tiling), 4)

    def column_registers(self, vectors: Vectors, tiling: Tiling) -> int:
        """For the values of all of a thread's columns."""
        is_own = self.granule(vectors, tiling) == 1
        return self.count(vectors, tiling) // 4 if is_own else self.words(vectors, tiling)

    def has_own_scales(self, tiling: Tiling) -> bool:
        """Whether each column has, so that each sum takes a multiplication more."""
        return any(self.granule(each, tiling) == 1 for each in self.scales[1:])

    def loads_column_scales(self, tiling: Tiling) -> bool:
        """Whether each thread loads them from global memory, as they are few, and a step is long."""
        if not self.scales or tiling.groups == 1 or self.contraction.block != self.step:
            return False
        return bool(self.boxes(self.scales[0], tiling)) and self.count(self.scales[1], tiling) <= FEW_WORDS

    def fetched_scales(self, tiling: Tiling) -> tuple[Vectors, ...]:
        return self.scales[:1] if self.loads_column_scales(tiling) else self.scales

    def has_copier(self, tiling: Tiling) -> bool:
        return not all(self.boxes(each, tiling) for each in (*self.fetched_edges(tiling), *self.fetched_scales(tiling)))

    def stage_scales(self, tiling: Tiling) -> int:
        words = sum(self.words(each, tiling) for each in self.fetched_scales(tiling))
        return words * self.step // (self.contraction.block or self.step)

    def fetched_width(self, tiling: Tiling) -> int:
        """A transposed operand comes in whole boxes, of which a tile may use only a part."""
        unit = tiling.strip if self.is_transposed(self.right[0]) else 1
        return round_up(tiling.width, unit)

    def sums(self, tiling: Tiling) -> int:
        """The registers in which a thread accumulates: the products' and then, for each half of a slab, the rows'."""
        rows = 2 * tiling.slabs * len(self.row_sums.totals) if self.row_sums else 0
        return tiling.slabs * len(self.contraction.sums) * tiling.width // 2 + round_up(rows, 4)


@dataclass(frozen=True)
class MatmulSchedule(Schedule):
    """Its one stage is the epilogue."""

    work: Oriented = field(kw_only=True)
    tiling: Tiling = field(kw_only=True)
