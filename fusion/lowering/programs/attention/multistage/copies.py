"""What all the threads of a CTA copy into shared memory: the tiles of the matrices, and the scores' data."""

from __future__ import annotations

from collections.abc import Mapping

from fusion.ir.arithmetic import Rewriter
from fusion.ir.index import less, minimum
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar, find_outermost
from fusion.lowering.programs.attention.operand_tiles import OperandTiles
from fusion.lowering.programs.attention.score_data import ScoreData
from fusion.lowering.programs.attention.visits import Visit
from fusion.lowering.tile.cp_async_loads import CpAsyncLoader
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Fragment
from fusion.lowering.tile.shared_tiles import TileShape, allocate_stages
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.attention.config import COLUMN_STAGES, MMA_K, AttentionConfig
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.inputs import score_view
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.nest import Axis


class CopiedTiles(OperandTiles):
    def load(self, origin: Mapping[Axis, Scalar], stage: Scalar = ZERO, *, may_be_dead: Scalar = FALSE) -> None:
        """Starts to copy a tile. Where `may_be_dead` is true, rows that are not live become zeros, and are not read."""
        matrix, origin = self._matrix, {**origin, self._matrix.dim: ZERO}
        loader, tile = CpAsyncLoader(self._cta, self._view, matrix.rows, matrix.dim), self.tiles[stage]
        with self._cta.when(FALSE if self._is_live is TRUE else may_be_dead, lambda: loader.load(tile, origin)):
            loader.load(tile, origin, is_live=lambda row: self._is_live_at(origin, row))


class CopiedScoreData(ScoreData):
    """A thread for each column computes the values of the next visit, while the CTA works on the current one.

    A 16-bit bias or mask travels with a streamed operand. If only the mask needs it, only partial tiles have one.
    """

    def __init__(self, cta: Cta, formulas: AttentionFormulas, config: AttentionConfig) -> None:
        super().__init__(formulas, config, COLUMN_STAGES)
        self._cta, self._loads = cta, find_outermost(self.inputs.by_column, lambda x: x.op == "load")
        self._has_column = less(cta.thread, self._width) if self._columns else FALSE
        self._formulas, self._staged = formulas, self.inputs.staged if config.score_stages else None
        self._score_stages = config.score_stages
        if self._staged is not None:
            assert COLUMN_STAGES % config.score_stages == 0
            shape = TileShape(self._staged.dtype, config.tile_queries, config.tile_keys)
            (self._score_tiles,) = allocate_stages("score_tiles", config.score_stages, shape)

    def load_staged(self, visit: Visit, stage: Scalar) -> None:
        if self._staged is not None and (view := score_view(f := self._formulas, self._staged)):
            with self._cta.when(TRUE if self._staged in self.inputs.by_score else visit.is_partial):
                CpAsyncLoader(self._cta, view, f.query, f.key).load(self._score_tiles[stage], visit.tile.origin)

    def receive(self, visit: Visit, fragments: Mapping[Scalar, Fragment], first_column: Scalar) -> Scalar | None:
        return self._staged

    def read(self, fragments: Mapping[Scalar, Fragment], stage: Scalar, first_column: Scalar, is_partial: bool) -> None:
        """A 16-bit A operand has the layout of the scores, so `ldmatrix` reads the tile as one."""
        if self._staged is not None and (is_partial or self._staged in self.inputs.by_score):
            tile, fragment = self._score_tiles[stage % self._score_stages], fragments[self._staged]
            tile = tile.T if self.inputs.rows == self._formulas.key else tile
            for block in self._cta.unrolled("block", fragment.columns // MMA_K):
                window = tile.window(column=first_column + block * MMA_K, columns=MMA_K)
                self._cta.load_operand(fragment.columns_from(block * MMA_K, MMA_K), window)

    def registers(self) -> dict[Scalar, Scalar]:
        """Declares a register for each load that the values need."""
        return {x: load(self._cta.declare("column_input", x.dtype), ZERO) for x in self._loads}

    def fetch(self, tile: WorkTile, registers: Mapping[Scalar, Scalar]) -> None:
        """Starts the loads. Nothing is computed from them yet, as that would wait for them."""
        with self._cta.when(self._has_column):
            for x, register in registers.items():
                own = self._at_own_column(tile, x)
                if own.op == "load" and own.args[1] is TRUE:
                    self._cta.call("load_early", register.attr, own.attr, own.args[0], reads=own.attr)
                else:
                    self._cta.assign(register, own)

    def store(self, tile: WorkTile, registers: Mapping[Scalar, Scalar], stage: Scalar) -> None:
        with self._cta.when(self._has_column):
            for x in self._columns:
                value = self._at_own_column(tile, Rewriter(registers)(x))
                self._cta.assign(self.column_value(x, stage, self._cta.thread), value)

    def _at_own_column(self, tile: WorkTile, x: Scalar) -> Scalar:
        axis = self.inputs.columns
        return tile.evaluate(x, {axis: minimum(tile.origin[axis] + self._cta.thread, axis.extent - 1)})
