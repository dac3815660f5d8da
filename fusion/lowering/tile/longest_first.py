"""The tile scheduler for rows of tiles that differ in cost, as those of causal attention do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from fusion.ir.index import ceil_divide, maximum, minimum
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, variable
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.schedulers import TileScheduler
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile


class LongestFirstScheduler(TileScheduler):
    """For a batch of matrices that are one tile wide, whose cost rises or falls from the first tile to the last.

    The matrices come in sections of `raster_swizzle`, whose operands fit L2 together. Within a section, the longest
    tiles of all matrices come first. The hardware then balances the load, if each tile has its own CTA.

    Persistent CTAs have no such help, so with `is_paired` each takes a long tile and then its short counterpart.
    """

    def __init__(self, grid: TileGrid, *, cost_rises: bool, is_paired: bool) -> None:
        super().__init__(grid)
        self._cost_rises, self._tiles_per_item = cost_rises, 1 + is_paired
        self._items_per_matrix = ceil_divide(self.m_tiles, self._tiles_per_item)
        self.count = grid.batch.extent * self._items_per_matrix
        self.stride = as_index(grid.persistent_clusters or self.count)
        self.cluster = variable("bx", minimum(self.count, self.stride))

    def tiles(
        self, cta: Cta, consumer: Scalar | None = None, on_skip: Callable[[WorkTile], None] | None = None
    ) -> Iterator[WorkTile]:
        matrices, section = self.grid.batch.extent, self.grid.raster_swizzle
        per_section = section * self._items_per_matrix
        waves = ONE if self.stride is self.count else (self.count - self.cluster - 1) // self.stride + 1
        for wave in cta.loop("wave", waves):
            item = cta.let("item", wave * self.stride + self.cluster, self.count)
            first, in_section = item // per_section * section, item % per_section
            width = as_index(section) if matrices % section is ZERO else minimum(as_index(section), matrices - first)
            width = maximum(width, ONE)
            matrix = cta.let("matrix", first + in_section % width, matrices)
            place = in_section // width
            if self._tiles_per_item > 1:
                # A CTA would otherwise take the same pair of every matrix, whenever the pairs divide the CTAs.
                place = (place + matrix * self._items_per_matrix // self.stride) % self._items_per_matrix
            for rank in self._ranks(cta, cta.let("rank", place, self._items_per_matrix)):
                m_tile = cta.let("m_tile", self.m_tiles - 1 - rank if self._cost_rises else rank, self.m_tiles)
                yield replace(self._tile(m_tile, ZERO), batch=matrix)

    def _ranks(self, cta: Cta, rank: Scalar) -> Iterator[Scalar]:
        """The places of a work item's tiles in the order from longest to shortest. A middle tile has no counterpart."""
        if self._tiles_per_item == 1:
            yield rank
            return
        distance = self.m_tiles - 1 - 2 * rank
        for member in cta.loop("member", cta.let("members", minimum(distance, ONE) + 1, 3)):
            yield rank + member * distance
