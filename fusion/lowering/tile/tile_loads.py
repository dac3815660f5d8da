"""Loads a whole tile into shared memory by TMA, as one or more boxes, with or without multicast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from fusion.ir.index import minimum
from fusion.ir.scalar import TRUE, Scalar, as_index, node
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.multicast import ALONE, Multicast
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.statements import Box
from fusion.lowering.tile.work_tiles import evaluate_at
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.tma import TensorMap


@dataclass(frozen=True)
class TileLoader:
    """The TMA loads of one tensor's tiles, whose rows lie along `row_axis` and whose columns along `column_axis`.

    With `multicast`, several CTAs need the same tile. Each loads its own part of every box, and sends that part to all.
    """

    cta: Cta
    tensor_map: TensorMap
    row_axis: Axis
    column_axis: Axis
    multicast: Multicast = ALONE
    pages: tuple[Scalar, ...] = ()
    """The page of each box down the tile, if `with_pages` has looked them up."""

    def with_pages(self, origin: Mapping[Axis, Scalar], rows: int) -> TileLoader:
        """Has a whole warp look up the pages of the tile at `origin`, one in each lane, so that the loads overlap."""
        cta, box_rows, axis = self.cta, self.tensor_map.box[1], self.row_axis
        if (pages := self.tensor_map.view.pages) is None:
            return self
        row = minimum(origin[axis] + cta.lane % (rows // box_rows) * box_rows, axis.extent - 1)
        own = cta.let("own_page", evaluate_at(pages.number, {**origin, axis: row}), pages.axis.extent)
        shuffles = (node("shuffle", (own, as_index(box)), own.dtype) for box in range(rows // box_rows))
        return replace(self, pages=tuple(cta.let("page", each, pages.axis.extent) for each in shuffles))

    def load(
        self,
        target: SharedTile,
        origin: Mapping[Axis, Scalar],
        barrier: Scalar,
        *,
        is_shared: Scalar = TRUE,
        adjust: Callable[[Box], Box] = lambda box: box,
    ) -> None:
        """Starts to load the tile at `origin`. Where `is_shared` is false, the CTA loads all the parts for itself."""
        cta, atom = self.cta, self.cta.atoms.tma_load

        def load_alone(row: int, column: int) -> None:
            for rank in range(self.multicast.size):
                box, place = self._part(target, origin, row, column, as_index(rank))
                cta.copy(atom, adjust(box), place, barrier)

        box_rows = self.tensor_map.box[1] if self.tensor_map.view.pages else target.swizzle_rows or target.rows
        for column in range(0, target.columns, target.swizzle_columns):
            for row in range(0, target.rows, box_rows):
                box, place = self._part(target, origin, row, column, self.multicast.own)
                with cta.when(is_shared, otherwise=functools.partial(load_alone, row, column)):
                    cta.copy(atom, adjust(box), place, barrier, self.multicast)

    def _part(
        self, target: SharedTile, origin: Mapping[Axis, Scalar], row: int, column: int, rank: Scalar
    ) -> tuple[Box, SharedTile]:
        """One CTA's part of the box that starts at this row and column of the tile, and its place in the tile."""
        down, across = as_index(row), as_index(column)
        if target.swizzle_rows:
            across += rank * (target.swizzle_columns // self.multicast.size)
        else:
            down += rank * (target.rows // self.multicast.size)
        rows, columns, view = self.row_axis, self.column_axis, self.tensor_map.view
        at = {**origin, rows: origin[rows] + down, columns: origin[columns] + across}
        if view.pages:
            page = evaluate_at(view.pages.number, {**at, rows: minimum(at[rows], rows.extent - 1)})
            page = self.pages[row // self.tensor_map.box[1]] if self.pages else page
            at |= {view.outer: at[rows] % view.pages.size, view.pages.axis: page}
        # TMA is slow to fill in zeros. A box that lies wholly past the last row feeds no result, so any box will do.
        return Box(self.tensor_map, self.tensor_map.coordinates(at, wraps=rows)), target.window(down, across)
