"""Loads a tile whose rows a table picks from a matrix, such as the tokens of an expert. TMA cannot, so threads do.

Eight lanes copy the 128 bytes that a row has in one panel, by `cp.async`, to where TMA's swizzle would put them.
Each lane reads the table for a few of its warp's rows, and hands those positions to the others by shuffles.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.index import less
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import Scalar, as_index, constant, node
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
    """The share that `warp` of `warps` has of a tile with this many gathered `rows`."""

    def __init__(self, cta: Cta, view: TmaView, rows: int, warp: int, warps: int) -> None:
        assert view.gathered is not None
        first, end = (rows // ROWS_PER_COPY * each // warps for each in (warp, warp + 1))
        self._cta, self.view, self._first, self._copies = cta, view, first * ROWS_PER_COPY, end - first
        self.axis, self._table = view.gathered

    def look_up(self, at: Mapping[Axis, Scalar], span: tuple[Scalar, Scalar]) -> Buffer:
        """Starts to read the positions of the rows of the tile `at`, one in each lane. A row outside `span` gets -1."""
        cta, start, end = self._cta, *span
        positions = cta.declare("positions", self._table.dtype, ceil_div(self._copies * ROWS_PER_COPY, WARP))
        for lap in cta.unrolled("lap", positions.size):
            row = at[self.axis] + self._first + lap * WARP + cta.lane
            cta.assign(load(positions, lap), constant(-1, positions.dtype))
            with cta.when(all_of((less(start - 1, row), less(row, end)))):
                cta.assign(load(positions, lap), evaluate_at(self._table, {**at, self.axis: row}))
        return positions

    def spread(self, positions: Buffer) -> Buffer:
        """Gives each lane the position of its row in each of the warp's copies."""
        cta = self._cta
        own = cta.declare("own_positions", positions.dtype, self._copies)
        for copy in cta.unrolled("copy", self._copies):
            held = load(positions, copy * ROWS_PER_COPY // WARP)
            cta.assign(load(own, copy), node("shuffle", (held, self._row(copy) % WARP), positions.dtype))
        return own

    def load(self, target: SharedTile, at: Mapping[Axis, Scalar], own: Buffer) -> None:
        """Starts the copies. They give zeros for a negative position, and past the end of a row."""
        cta, view, vector = self._cta, self.view, VECTOR_BYTES // target.dtype.itemsize
        target, chunk = target.T if target.swizzle_rows else target, cta.lane % LANES_PER_ROW
        for copy in cta.unrolled("copy", self._copies):
            row, position = self._first + self._row(copy), load(own, copy)
            start = view.start + bounded(position, view.outer.extent) * view.dims[1].stride
            swizzled = apply("bitwise_xor", chunk, row % LANES_PER_ROW) * vector
            for panel in range(0, target.columns, target.swizzle_columns):
                column = at[view.inner] + panel + chunk * vector
                is_real = all_of((apply("ge", position, constant(0, position.dtype)), less(column, view.inner.extent)))
                place = load(target.buffer, target.window(row, as_index(panel)).offset + swizzled)
                cta.copy(cta.atoms.cp_async_vector, load(view.buffer, start + column, is_real), place)

    def _row(self, copy: Scalar) -> Scalar:
        return copy * ROWS_PER_COPY + self._cta.lane // LANES_PER_ROW
