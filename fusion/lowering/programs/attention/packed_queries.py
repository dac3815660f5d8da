"""The queries of several heads as the rows of one tile. They are few, so the consumers load them themselves."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from fusion.ir.index import less, minimum
from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, Fragment, TiledMma
from fusion.lowering.tile.shared_tiles import SharedTile, TileShape, allocate_stages
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.access import round_up
from fusion.scheduler.attention.config import MMA_K, padded, panel_of
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.nest import Axis

FIRST_BARRIER = 8
"""The named barrier of the first warpgroup. Those before it are for ping-pong."""


class PackedQueries:
    """It stands in for the queries' `OperandTiles`, and needs no pipeline."""

    def __init__(self, cta: Cta, mma: TiledMma, formulas: AttentionFormulas, rows: int) -> None:
        self._cta, self._mma, self._formulas = cta, mma, formulas
        columns = padded(formulas.dim.extent.value)
        (self.tiles,) = allocate_stages("q_tiles", 1, TileShape(formulas.dtype, rows, columns, panel=panel_of(columns)))

    def receive(self, tile: WorkTile) -> SharedTile:
        """Fills the tile for the `wgmma` of the warp's warpgroup."""
        cta, fragments = self._cta, self._fetch(tile)
        if tile.grid.persistent_clusters:
            cta.named_barrier(FIRST_BARRIER + cta.warpgroup, warps=4)  # All warps have finished the previous tile.
        queries = self._store(fragments)
        cta.call("fence_proxy_async")
        cta.named_barrier(FIRST_BARRIER + cta.warpgroup, warps=4)
        return queries

    def fill(self, tile: WorkTile) -> SharedTile:
        """Fills the warp's own rows of the tile. A barrier must come before they are read."""
        return self._store(self._fetch(tile))

    def _fetch(self, tile: WorkTile) -> list[Fragment]:
        cta, mma, f, panel = self._cta, self._mma, self._formulas, self.tiles.swizzle_columns

        def element(e: Element) -> Scalar:
            row = minimum(tile.origin[f.query] + mma.row(e), f.query.extent - 1)
            offset = tile.evaluate(f.q.args[0], {f.query: row, f.dim: mma.column(e)})
            return load(f.q.attr, offset, less(e.n * mma.layout.block_columns, f.dim.extent))

        fragments = []
        for m, column in itertools.product(range(mma.mma_tiles), range(0, self.tiles.columns, panel)):
            first = Element(as_index(m), as_index(column // mma.layout.block_columns))
            fragments.append(fragment := cta.subtile_fragment("packed_queries", mma, first, panel, f.dtype))
            cta.map(fragment, element, vectorize=True)
        return fragments

    def _store(self, fragments: list[Fragment]) -> SharedTile:
        for each in fragments:
            corner = self._mma.warp_row(each.first.m), each.first.n * each.layout.block_columns
            self._cta.copy(self._cta.atoms.stmatrix, each, self.tiles.window(*corner))
        return self.tiles.window(columns=round_up(self._formulas.dim.extent.value, MMA_K))

    def start_producing(self) -> None: ...

    def start_consuming(self) -> None: ...

    def load(self, origin: Mapping[Axis, Scalar]) -> None: ...

    def release(self, stage: Scalar) -> None: ...
