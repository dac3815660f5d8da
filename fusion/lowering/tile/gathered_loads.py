"""Loads a tile whose rows a table picks from a matrix, such as the tokens of an expert. TMA cannot, so threads do.

Eight lanes copy the 128 bytes that a row has in one panel, by `cp.async`, to where TMA's swizzle would put them.
Each lane reads the table for a few of its warp's rows, and hands those positions to the others by shuffles.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.index import less
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import ZERO, Scalar, as_index, constant, node
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.work_tiles import evaluate_at
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer, load
from fusion.scheduler.schedule.intrinsics import bounded
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import SWIZZLE_BYTES, TmaView

LANES_PER_ROW = SWIZZLE_BYTES // VECTOR_BYTES
ROWS_PER_COPY = WARP // LANES_PER_ROW


class GatheredLoader:
    """One warp's share of a tile: the `count` gathered rows from `first` on."""

    def __init__(self, cta: Cta, view: TmaView, first: int, count: int) -> None:
        assert view.gathered is not None
        self._cta, self.view, self._first, self._count = cta, view, first, count
        self.axis, self._table = view.gathered

    def look_up(self, at: Mapping[Axis, Scalar], span: tuple[Scalar, Scalar]) -> Buffer:
        """Starts to read the positions of the rows of the tile `at`. A row outside the `span` gets -1."""
        cta, start, end = self._cta, *span
        positions = cta.declare("positions", self._table.dtype, ceil_div(self._count, WARP))
        for lap in cta.unrolled("lap", positions.size):
            row = at[self.axis] + self._first + lap * WARP + cta.lane
            cta.assign(load(positions, lap), constant(-1, positions.dtype))
            with cta.when(all_of((less(start - 1, row), less(row, end)))):
                cta.assign(load(positions, lap), evaluate_at(self._table, {**at, self.axis: row}))
        return positions

    def load(self, target: SharedTile, at: Mapping[Axis, Scalar], positions: Buffer) -> None:
        """Starts the copies. They give zeros for a negative position, and past the end of a row."""
        cta, view, vector = self._cta, self.view, VECTOR_BYTES // target.dtype.itemsize
        target, chunk = target.T if target.swizzle_rows else target, cta.lane % LANES_PER_ROW
        for copy in cta.unrolled("copy", self._count // ROWS_PER_COPY):
            lap, row = copy // (WARP // ROWS_PER_COPY), copy * ROWS_PER_COPY + cta.lane // LANES_PER_ROW
            position = load(cta.declare("position", positions.dtype), ZERO)
            cta.assign(position, node("shuffle", (load(positions, lap), row % WARP), positions.dtype))
            start = view.start + bounded(position, view.outer.extent) * view.dims[1].stride
            swizzled = apply("bitwise_xor", chunk, (self._first + row) % LANES_PER_ROW) * vector
            for panel in range(0, target.columns, target.swizzle_columns):
                column = at[view.inner] + panel + chunk * vector
                is_real = all_of((apply("ge", position, constant(0, position.dtype)), less(column, view.inner.extent)))
                place = load(target.buffer, target.window(self._first + row, as_index(panel)).offset + swizzled)
                cta.copy(cta.atoms.cp_async_vector, load(view.buffer, start + column, is_real), place)
