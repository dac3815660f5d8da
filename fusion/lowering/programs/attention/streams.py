"""The pipeline and the TMA loads that fill the tiles of one of attention's matrices."""

from __future__ import annotations

from collections.abc import Mapping

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.index import less
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar, constant
from fusion.lowering.programs.attention.operand_tiles import OperandTiles
from fusion.lowering.tile.cta import Cta, population_count
from fusion.lowering.tile.mbarriers import Mbarrier, Mbarriers
from fusion.lowering.tile.pipeline import Pipeline
from fusion.lowering.tile.shared_tiles import SharedTile
from fusion.lowering.tile.tile_loads import TileLoader
from fusion.scheduler.access import ceil_div
from fusion.scheduler.attention.formulas import AttentionFormulas, Matrix
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.nest import Axis


class Stream(OperandTiles):
    """One warp loads the tiles, and all consumer warps release them."""

    def __init__(
        self,
        cta: Cta,
        formulas: AttentionFormulas,
        matrix: Matrix,
        rows: int,
        stages: int,
        *,
        parts: int = 1,
        has_second_producer: bool = False,
    ) -> None:
        super().__init__(cta, formulas, matrix, rows, stages, parts=parts)
        name, view = matrix.name, self._view
        self.pipeline = Pipeline(
            cta, name, stages, releasing_warps=cta.consumer_warps, writing_warps=int(has_second_producer)
        )
        self._is_read_by_threads = has_second_producer
        """True if lanes read the second producer's values, and so must all have finished before one releases them."""
        tensor_map = view.tensor_map(self.tiles.swizzle_columns, min(rows, view.pages.size) if view.pages else rows)
        assert tensor_map is not None
        self._loader = TileLoader(cta, tensor_map, matrix.rows, matrix.dim)
        ends_within_page = view.pages is not None and matrix.rows.extent % view.pages.size is not ZERO
        has_dead_rows = self._is_live is not TRUE or ends_within_page
        self._landed = Mbarriers(cta, f"{name}_landed", 1, arrivals=1)[ZERO] if has_dead_rows else None
        """The barrier on which the producer waits for a tile whose dead rows it must clear."""

    def start_consuming(self) -> None:
        """Declares the consumers' state."""
        self._read = self.pipeline.state()

    def wait(self) -> Scalar:
        """Waits for the next tile, and returns its stage."""
        stage = self.pipeline.wait(self._read)
        self._read.advance()
        return stage

    def release(self, stage: Scalar) -> None:
        if self._is_read_by_threads:
            self._cta.sync_warp()
        self.pipeline.release(stage)

    def start_producing(self) -> None:
        """Declares the producer warp's state."""
        self._write = self.pipeline.state()
        self._landed_phase = ZERO if self._landed is None else self._cta.counter(f"{self._matrix.name}_landed_phase")

    def load(self, origin: Mapping[Axis, Scalar], *, clears_dead_rows: Scalar = FALSE) -> None:
        """Starts to load the next tile. Where `clears_dead_rows` is true, its dead rows become zeros.

        A row is dead if its key is not live, or lies past the end in the last page. It has weights of zero, but may
        hold NaN, as the unused part of a cache can.
        """
        cta, origin = self._cta, {**origin, self._matrix.dim: ZERO}
        loader = self._loader.with_pages(origin, self.tiles.rows)

        def start_tma(barrier: Mbarrier) -> None:
            with cta.elect_one(), barrier.expecting() as address:
                loader.load(self.tiles[stage], origin, address)

        # Pages and dead rows are looked up before the stage is free, which hides the latency.
        has_dead_rows = self._has_dead_rows(origin, clears_dead_rows if self._landed else FALSE)
        with self.pipeline.produce_by_warp(self._write) as (stage, full):  # noqa: SIM117 - the branch needs the stage
            with cta.when(has_dead_rows, otherwise=lambda: start_tma(full)):
                if self._landed:
                    start_tma(self._landed)
                    self._landed.wait(self._landed_phase)
                    cta.assign(self._landed_phase, 1 - self._landed_phase)
                    self._clear_dead_rows(origin, self.tiles[stage], full)

    def _has_dead_rows(self, origin: Mapping[Axis, Scalar], may_have: Scalar) -> Scalar:
        if may_have is FALSE:
            return FALSE
        cta, count = self._cta, self._cta.counter("dead_rows")
        with cta.when(may_have):
            for lap in cta.unrolled("lap", ceil_div(self.tiles.rows, WARP)):
                cta.assign(count, count + population_count(cta.ballot("dead_lanes", self._is_dead(origin, lap))))
        return less(0, count)

    def _clear_dead_rows(self, origin: Mapping[Axis, Scalar], tile: SharedTile, full: Mbarrier) -> None:
        """Zeroes those rows of a tile that has arrived, and then hands the tile to the consumers."""
        cta = self._cta
        for lap in cta.loop("lap", ceil_div(tile.rows, WARP)):
            with cta.when(self._is_dead(origin, lap)):
                self._clear(tile, lap * WARP + cta.lane)
        cta.call("fence_proxy_async")
        cta.sync_warp()
        with cta.elect_one():
            full.arrive()

    def _is_dead(self, origin: Mapping[Axis, Scalar], lap: Scalar) -> Scalar:
        keys, row = self._matrix.rows, lap * WARP + self._cta.lane
        is_live = self._is_live_at(origin, origin[keys] + row)
        is_live = all_of((is_live, less(origin[keys] + row, keys.extent)))  # Past the end, a page would repeat.
        return all_of((less(row, self.tiles.rows), apply("logical_not", is_live)))

    def _clear(self, tile: SharedTile, row: Scalar) -> None:
        """A swizzle only permutes the chunks within a row of a panel, so zeros can ignore it."""
        width, vector = tile.swizzle_columns, VECTOR_BYTES // tile.dtype.itemsize
        for chunk in self._cta.unrolled("chunk", tile.columns // vector):
            start = tile.window(row, chunk * vector // width * width).offset + chunk * vector % width
            for column in self._cta.vectorized("column", vector):
                self._cta.assign(load(tile.buffer, start + column), constant(0, tile.dtype))
