"""Stores one of attention's results from registers."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.output_tile import OutputTile
from fusion.lowering.tile.epilogue.subtiles import SubtileEpilogue
from fusion.lowering.tile.fragments import Element, ElementFunction, TiledMma
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile
from fusion.scheduler.attention.config import AttentionConfig, panel_of
from fusion.scheduler.attention.formulas import AttentionFormulas, Matrix
from fusion.scheduler.attention.operands import matrix_view
from fusion.scheduler.schedule.buffers import Buffer
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.tma import TensorMap


class MatrixResult:
    """A result that is indexed like `matrix`, of which a warp has `columns` columns. It may be unused.

    With `scratch`, it is staged in that buffer, which all warps must have finished with.
    """

    def __init__(
        self,
        cta: Cta,
        mma: TiledMma,
        grid: TileGrid,
        formulas: AttentionFormulas,
        config: AttentionConfig,
        result: Scalar,
        matrix: Matrix,
        columns: int,
        scratch: Buffer | None = None,
    ) -> None:
        self._cta, self._mma, self._result = cta, mma, result
        room = scratch.size.value // (cta.consumer_warps * mma.layout.rows) if scratch else columns
        self._grid, subtile_n = replace(grid, n=matrix.dim, tile_n=columns), panel_of(columns, room)
        store = formulas.store_of(result)
        staged: dict[Scalar | Store, TensorMap] = {}
        if store and config.stages_results and store.buffer.dtype is formulas.dtype:
            view = matrix_view(store.buffer, store.offset, *matrix.axes)
            if view and (tensor_map := view.tensor_map(subtile_n, mma.layout.rows)):
                staged[store] = tensor_map
        stores, name = [store] if store else [], f"{result.attr.name}_staging"
        self._epilogue = SubtileEpilogue(
            cta, self._grid, mma, stores, staged, subtile_n=subtile_n, stages=1, name=name, scratch=scratch
        )

    def store(self, tile: WorkTile, values: ElementFunction, first_column: Scalar = ZERO) -> None:
        output = OutputTile(self._cta, replace(tile, grid=self._grid, column=first_column), self._mma)
        output.provide(self._result, values)
        self._epilogue.run(output)

    def drain(self) -> None:
        self._epilogue.drain()


def store_row_result(
    cta: Cta, mma: TiledMma, formulas: AttentionFormulas, tile: WorkTile, result: Scalar, values: ElementFunction
) -> None:
    """Stores a result with one element for each row, from the first of the lanes that hold the row."""
    if store := formulas.store_of(result):
        is_first = less(cta.lane % mma.layout.lanes_per_row, 1)
        for m in cta.unrolled("m", mma.mma_tiles):
            for i in cta.unrolled("i", mma.layout.rows_per_lane):
                OutputTile(cta, tile, mma).store(store, Element(m, i=i), values(Element(m, i=i)), is_first)
