"""The tile of B that a CTA keeps while it goes down a column of output tiles, where all of K is one k-tile."""

from __future__ import annotations

from fusion.ir.index import less
from fusion.ir.scalar import ONE, Scalar
from fusion.lowering.programs.gemm.operands import Operands
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.pipeline import Pipeline
from fusion.lowering.tile.work_tiles import WorkTile


class ResidentB:
    """One role's view of B's own pipeline, which advances only when the CTA starts on new columns."""

    def __init__(self, cta: Cta, pipeline: Pipeline, operands: Operands) -> None:
        self._cta, self._pipeline, self._operands = cta, pipeline, operands
        self._state, self._holds_stage = pipeline.state(), cta.counter("holds_b")

    def tma_load(self, tile: WorkTile) -> None:
        with self._cta.when(tile.has_new_columns), self._pipeline.produce(self._state) as acquired:
            self._operands.tma_load_b(tile, acquired)

    def wait(self, tile: WorkTile) -> Scalar:
        """Gives the stage that has the tile's B. The MMAs of the consumer's previous tile must have ended."""
        cta, pipeline, state = self._cta, self._pipeline, self._state
        with cta.when(tile.has_new_columns):
            with cta.when(less(0, self._holds_stage)):
                pipeline.release(state.stage())
                state.advance()
            cta.assign(self._holds_stage, ONE)
            pipeline.wait(state)
        return state.stage()
