"""Sums down the columns of an epilogue's values, such as a bias's gradient.

Each warp adds up its own rows of a tile, and writes one partial sum for each column to a workspace. A small kernel then
adds those in a fixed order, and does whatever follows the sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.index import ceil_divide
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, buffers_in, load
from fusion.scheduler.schedule.computes import Accumulate, Store
from fusion.scheduler.schedule.nest import Axis

SUM_INSTRUCTIONS = 2
"""What one sum adds to each element of the epilogue: an addition, and a share of the shuffles."""


@dataclass(frozen=True)
class ColumnSums:
    rows: Axis
    columns: Axis
    sums: tuple[Accumulate, ...]
    stores: tuple[Store, ...]
    """The stores that read the finished sums. They have one element for each column."""

    def parts(self, config: GemmConfig) -> Axis:
        """The partial sums of one column: one from each warp of each tile along M."""
        return Axis("part", ceil_divide(self.rows.extent, config.tile_m) * config.warps_per_tile)

    def partials(self, config: GemmConfig) -> list[Store]:
        """For each sum, its value at an element, with the place of the partial sum that this goes into."""
        parts, columns = self.parts(config), self.columns
        size, offset = parts.extent * columns.extent, parts.index * columns.extent + columns.index
        return [
            Store(Buffer(f"{x.buffers[0].name}_of_warps", x.buffers[0].dtype, GLOBAL, size), offset, *x.values)
            for x in self.sums
        ]

    def finish(self, config: GemmConfig) -> Formulas:
        """The formulas of the kernel that adds up the partial sums."""
        pairs = zip(self.sums, self.partials(config), strict=True)
        sums = tuple(replace(x, values=(load(partial.buffer, partial.offset),)) for x, partial in pairs)
        return Formulas(self.columns, self.parts(config), self.stores, sums)


def split_off_column_sums(formulas: Formulas) -> tuple[Formulas, ColumnSums | None]:
    """The formulas without the stores that need a finished sum, and the sums with those stores."""
    totals = {each.buffers[0] for each in formulas.column_reductions}
    if not totals:
        return formulas, None
    later = tuple(store for store in formulas.stores if totals.intersection(buffers_in(store.expressions)))
    own = replace(formulas, stores=tuple(store for store in formulas.stores if store not in later))
    return own, ColumnSums(formulas.rows, formulas.columns, formulas.column_reductions, later)
