"""Adds one tile of keys' part of the queries' gradient to an FP32 workspace, to which other CTAs add theirs."""

from __future__ import annotations

from fusion.ir.dtypes import DataType
from fusion.ir.index import less, minimum
from fusion.ir.scalar import FALSE, ZERO, Scalar, as_index
from fusion.lowering.programs.attention.streams import Stream
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import MMA_M, BackwardConfig
from fusion.scheduler.attention.formulas import D_QUERY, AttentionFormulas
from fusion.scheduler.attention.workspaces import BLOCK_COLUMNS, BLOCK_ROWS
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load


class QueryAdds:
    """The two warpgroups halve the queries if there are 128, and otherwise the head dim.

    The workspace lies in blocks of 16 x 8, as an accumulator does. So a warp's part is contiguous, and is staged with
    no bank conflict, and each warp starts its own bulk reduce-add, with no barrier.
    """

    def __init__(self, cta: Cta, formulas: AttentionFormulas, config: BackwardConfig, keys: Stream) -> None:
        self._cta, self._formulas, self._keys = cta, formulas, keys
        self._mma = cta.tiled_mma(config.tile_queries // MMA_M)
        self._part = cta.warpgroup if config.tile_queries == MMA_M else ZERO
        self._each = BLOCK_ROWS * keys.part_columns
        self._staging = Buffer(
            "d_query_staging", DataType.Float, SHARED, as_index(cta.consumer_warps * self._each), alignment=128
        )

    def start(self, d_products: SharedTile) -> None:
        """Starts the MMAs, given the gradient of the products with queries as its rows."""
        self._dq = self._cta.fragment("dq", self._mma, self._keys.part_columns)
        with self._cta.mma_group():
            self._cta.mma(self._dq, d_products, self._keys.part(ZERO, self._part).T, accumulate=FALSE)

    def add(self, tile: WorkTile) -> None:
        """Comes after the wait for those MMAs."""
        cta, f, mma, dq = self._cta, self._formulas, self._mma, self._dq
        store, column = f.store_of(D_QUERY), self._part * dq.columns
        assert store is not None
        corner = {f.query: tile.origin[f.query] + mma.warp_row(ZERO), f.dim: column}
        start, columns = tile.evaluate(store.offset, corner), minimum(f.dim.extent - column, as_index(dq.columns))

        def in_part(e: Element) -> Scalar:
            in_block = mma.layout.row(cta.lane, e.i) * BLOCK_COLUMNS + mma.layout.column(cta.lane, ZERO, e.j)
            return e.n * BLOCK_ROWS * BLOCK_COLUMNS + in_block

        cta.fence_operand(dq)
        self.drain()
        cta.sync_warp()
        for e in cta.elements(dq, vectorize=True):
            cta.assign(load(self._staging, cta.warp * self._each + in_part(e)), dq[e])
        cta.call("fence_proxy_async")
        cta.sync_warp()
        with cta.when(less(0, columns)), cta.elect_one():
            source = self._staging, cta.warp * self._each, columns * BLOCK_ROWS
            cta.call("bulk_reduce_add", store.buffer, start, *source, writes=store.buffer)
            cta.call("tma_store_commit")

    def drain(self) -> None:
        """Waits until the last bulk reduce-add has read the warp's staging memory."""
        with self._cta.elect_one():
            self._cta.call("tma_store_wait<0>")
