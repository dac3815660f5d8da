"""The queries of several heads as the rows of one tile. They are few, so the consumers load them themselves."""

from __future__ import annotations

from collections.abc import Mapping

from fusion.ir.index import less, minimum
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, TiledMma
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
    """It stands in for the queries' `Stream`, and needs no pipeline."""

    def __init__(self, cta: Cta, mma: TiledMma, formulas: AttentionFormulas, rows: int) -> None:
        self._cta, self._mma, self._formulas = cta, mma, formulas
        columns = padded(formulas.dim.extent.value)
        (self._tile,) = allocate_stages("q_tiles", 1, TileShape(formulas.dtype, rows, columns, panel=panel_of(columns)))

    def receive(self, tile: WorkTile) -> SharedTile:
        cta, mma, f, panel = self._cta, self._mma, self._formulas, self._tile.swizzle_columns

        def element(e: Element) -> Scalar:
            row = minimum(tile.origin[f.query] + mma.row(e), f.query.extent - 1)
            offset = tile.evaluate(f.q.args[0], {f.query: row, f.dim: mma.column(e)})
            return load(f.q.attr, offset, less(e.n * mma.layout.block_columns, f.dim.extent))

        fragments = []
        for column in range(0, self._tile.columns, panel):
            first = Element(n=as_index(column // mma.layout.block_columns))
            fragments.append(fragment := cta.subtile_fragment("packed_queries", mma, first, panel, f.dtype))
            cta.map(fragment, element, vectorize=True)
        if tile.grid.persistent_clusters:
            cta.named_barrier(FIRST_BARRIER + cta.warpgroup, warps=4)  # All warps have finished the previous tile.
        for number, fragment in enumerate(fragments):
            cta.copy(cta.atoms.stmatrix, fragment, self._tile.window(mma.warp_row(ZERO), number * panel))
        cta.call("fence_proxy_async")
        cta.named_barrier(FIRST_BARRIER + cta.warpgroup, warps=4)
        return self._tile.window(columns=round_up(f.dim.extent.value, MMA_K))

    def start_producing(self) -> None: ...

    def start_consuming(self) -> None: ...

    def load(self, origin: Mapping[Axis, Scalar]) -> None: ...

    def release(self, stage: Scalar) -> None: ...
