"""Tile schedulers: which output tiles each cluster computes, and in which order.

The schedule is static. Every role of a CTA runs the same loop over tiles, so the roles agree without communicating.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from fusion.ir.index import ceil_divide, less, maximum, minimum
from fusion.ir.scalar import ONE, ZERO, Scalar, as_index, variable
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile


class TileScheduler:
    """The persistent scheduler for dense, batched and split-K problems.

    A work item is a tile for each CTA of a cluster or, with `m_tiles_per_cta`, that many along M. Items are numbered
    in raster order, and cluster `c` of `C` takes items `c`, `c + C` and so on. `m_tiles` and `n_tiles` count the tiles
    of whole clusters.
    """

    def __init__(self, grid: TileGrid) -> None:
        self.grid = grid
        self.m_tiles = ceil_divide(grid.m.extent, grid.cluster_rows)
        self.n_tiles = ceil_divide(grid.n.extent, grid.tile_n * grid.cluster_n)
        self.k_tiles = ceil_divide(ceil_divide(grid.k.extent, grid.tile_k), grid.split_k)
        """The k-tiles of one CTA in one tile. Past the end of K, the last split multiplies TMA's zero fill."""
        self.common_k_tiles: Scalar | None = self.k_tiles
        """The k-tiles that every tile has, or None if each tile says how many the one before it had."""
        self.count = self._matrices() * self._tiles_in(self.m_tiles)
        if grid.persistent_clusters is None:
            launched = self.stride = self.count
        else:
            most = as_index(grid.persistent_clusters)
            launched = most if grid.partitions > 1 else minimum(self.count, most)
            self.stride = launched if launched.is_constant else most
        self.launched, self.cluster = launched, variable("bx", launched)
        self._waves = ONE if launched is self.count else ceil_divide(self.count, self.stride * grid.tiles_in_flight)

    def prepare(self, cta: Cta) -> None:
        """What all the CTA's threads do together, before any of them asks for its tiles."""

    def tiles(
        self, cta: Cta, consumer: Scalar | None = None, on_skip: Callable[[WorkTile], None] | None = None
    ) -> Iterator[WorkTile]:
        """The loop over the CTA's tiles or, where consumers take them in turn, over those of one `consumer`.

        A scheduler that skips tiles with nothing to multiply calls `on_skip` for them instead.
        """
        in_flight, in_matrix = self.grid.tiles_in_flight, self._tiles_in(self.m_tiles)
        for wave in cta.loop("wave", self._waves):
            for taker in cta.loop("consumer", in_flight) if consumer is None else [consumer]:
                number = (wave * in_flight + taker) * self.stride + self.cluster
                with cta.when(less(number, self.count)):
                    index = cta.let("tile", number, self.count)
                    for tile in self._rasterize(cta, index % in_matrix, self.m_tiles):
                        yield self._in_batch(cta, replace(tile, turn=wave), index)

    def _matrices(self) -> Scalar:
        return self.grid.batch.extent

    def _tiles_in(self, m_tiles: Scalar) -> Scalar:
        return ceil_divide(m_tiles, self.grid.m_tiles_per_cta) * self.n_tiles

    def _in_batch(self, cta: Cta, tile: WorkTile, index: Scalar) -> WorkTile:
        """Completes a tile with its member of the batch, and with what follows from that."""
        return replace(tile, batch=cta.let("batch", index // self._tiles_in(self.m_tiles), self.grid.batch.extent))

    def _rasterize(self, cta: Cta, index: Scalar, m_tiles: Scalar) -> Iterator[WorkTile]:
        """The tile with this number in a matrix of `m_tiles` rows of tiles or, with `m_tiles_per_cta`, a loop of them.

        Numbers run down a band of `raster_swizzle` rows of tiles, column after column. The last band may be shorter.
        """
        grid, n_tiles = self.grid, self.n_tiles
        if grid.m_tiles_per_cta > 1:
            first = cta.let("first_m_tile", index // n_tiles * grid.m_tiles_per_cta, self.m_tiles)
            n_tile = cta.let("n_tile", index % n_tiles, n_tiles)
            most = as_index(grid.m_tiles_per_cta)
            for below in cta.loop("below", cta.let("m_count", minimum(most, m_tiles - first), most + 1)):
                tile = self._tile(cta.let("m_tile", first + below, self.m_tiles), n_tile)
                yield replace(tile, has_new_columns=less(below, 1))
            return
        band = as_index(grid.raster_swizzle)
        band = minimum(band, m_tiles) if m_tiles.is_constant else band
        first, in_band = index // (band * n_tiles) * band, index % (band * n_tiles)
        height = band if m_tiles % band is ZERO else maximum(minimum(band, m_tiles - first), ONE)
        m_tile = cta.let("m_tile", first + in_band % height, self.m_tiles)
        yield self._tile(m_tile, cta.let("n_tile", in_band // height, n_tiles))

    def _tile(self, m_tile: Scalar, n_tile: Scalar) -> WorkTile:
        grid = self.grid
        column = (n_tile * grid.cluster_n + grid.rank_n) * grid.tile_n
        first_k_tile = grid.rank_k * self.k_tiles
        return WorkTile(grid, m_tile * grid.cluster_rows, column, grid.m.extent, first_k_tile, self.k_tiles)
