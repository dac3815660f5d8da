"""The producer warps that put the data of the scores' formulas in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from fusion.ir.index import less, minimum
from fusion.ir.scalar import TRUE, Scalar, as_index
from fusion.lowering.programs.attention.score_data import ScoreData
from fusion.lowering.programs.attention.visits import Visit, Visits
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Fragment
from fusion.lowering.tile.pipeline import Pipeline
from fusion.lowering.tile.shared_tiles import TileShape, allocate_stages
from fusion.lowering.tile.tile_loads import TileLoader
from fusion.lowering.tile.warp_specialization import Role
from fusion.scheduler.access import ceil_div
from fusion.scheduler.attention.config import AttentionConfig
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.inputs import ScoreInputs, score_view
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import Buffer, load


class ProducedScoreData(ScoreData):
    """Values by column, such as a key's document, travel in the stages of the streamed operand, and so does the number
    of a tile that a summary chose. A tensor with an element for each score, such as a bias, has its own pipeline.
    """

    def __init__(self, formulas: AttentionFormulas, config: AttentionConfig) -> None:
        super().__init__(formulas, config, config.stages)
        self._formulas, self._config = formulas, config
        self.writes_stages = bool(self._columns) or formulas.summary is not None
        """True if a second producer writes into the streamed operand's stages."""
        self.staged: StagedScores | None = None
        self.warps = self.writes_stages + bool(config.score_stages)

    def producers(self, cta: Cta, pipeline: Pipeline, all_visits: Callable[[], Iterable[Visits]]) -> list[Role]:
        """Sets up the producer warps. `pipeline` is the streamed operand's."""

        def values_warp() -> None:
            write = pipeline.state()
            for visits in all_visits():
                for visit in visits:
                    values = self._column_values(cta, visit)  # Before the stage is free, which hides the latency.
                    with pipeline.produce_by_warp(write) as (stage, full):
                        self._store(cta, values, stage)
                        visits.announce(visit, stage)
                        full.arrive()

        roles: list[Role] = [values_warp] * self.writes_stages
        if self._config.score_stages:
            self.staged = staged = StagedScores(cta, self._formulas, self._config, self.inputs)
            roles.append(lambda: staged.produce(visit for visits in all_visits() for visit in visits))
        return roles

    def start_consuming(self) -> None:
        if self.staged:
            self.staged.start_consuming()

    def receive(self, visit: Visit, fragments: Mapping[Scalar, Fragment], first_column: Scalar) -> Scalar | None:
        if self.staged:
            self.staged.receive(visit, fragments[self.staged.load], first_column)
        return self.staged.load if self.staged else None

    def _column_values(self, cta: Cta, visit: Visit) -> dict[Scalar, Buffer]:
        axis, laps = self.inputs.columns, ceil_div(self._width, WARP)
        registers = {x: cta.declare("column_value", x.dtype, laps) for x in self._columns}
        for lap in cta.unrolled("lap", laps):
            column = minimum(visit.tile.origin[axis] + lap * WARP + cta.lane, axis.extent - 1)
            for x, each in registers.items():
                cta.assign(load(each, lap), visit.tile.evaluate(x, {axis: column}))
        return registers

    def _store(self, cta: Cta, values: dict[Scalar, Buffer], stage: Scalar) -> None:
        for lap in cta.unrolled("lap", ceil_div(self._width, WARP)):
            with cta.when(less(column := lap * WARP + cta.lane, self._width)):
                for x, each in values.items():
                    cta.assign(self.column_value(x, stage, column), load(each, lap))


class StagedScores:
    """Tiles of [queries, keys] of one load, by TMA. If only the mask needs it, only partial tiles have one."""

    def __init__(self, cta: Cta, formulas: AttentionFormulas, config: AttentionConfig, inputs: ScoreInputs) -> None:
        assert inputs.staged is not None
        self._cta, self.load, self._is_transposed = cta, inputs.staged, inputs.rows == formulas.key
        self._is_for_mask = self.load not in inputs.by_score
        shape = TileShape(self.load.dtype, config.tile_queries, config.tile_keys)
        (self._tiles,) = allocate_stages("score_tiles", config.score_stages, shape)
        self._pipeline = Pipeline(cta, "score", config.score_stages, releasing_warps=cta.consumer_warps)
        view = score_view(formulas, self.load)
        tensor_map = view and view.tensor_map(self._tiles.swizzle_columns, config.tile_queries)
        assert tensor_map
        self._loader = TileLoader(cta, tensor_map, formulas.query, formulas.key)

    def produce(self, visits: Iterator[Visit]) -> None:
        cta, write = self._cta, self._pipeline.state()
        for visit in visits:
            with (
                cta.when(self._is_needed(visit)),
                self._pipeline.produce_by_warp(write) as (stage, full),
                cta.elect_one(),
                full.expecting() as barrier,
            ):
                self._loader.load(self._tiles[stage], visit.tile.origin, barrier)

    def start_consuming(self) -> None:
        self._read = self._pipeline.state()

    def receive(self, visit: Visit, fragment: Fragment, first_column: Scalar) -> None:
        """Copies the warp's part of the next tile into a fragment of the scores, and releases the tile."""
        cta = self._cta
        with cta.when(self._is_needed(visit)):
            tile = self._tiles[stage := self._pipeline.wait(self._read)]
            function = f"load_window<{str(self._is_transposed).lower()}, {tile.rows}, {tile.swizzle_columns}>"
            corner = fragment.mma.warp_row(as_index(0)), first_column
            cta.call(function, fragment.buffer, tile.buffer, tile.offset, *corner, cta.lane)
            cta.sync_warp()
            self._pipeline.release(stage)
            self._read.advance()

    def _is_needed(self, visit: Visit) -> Scalar:
        return visit.is_partial if self._is_for_mask else TRUE
