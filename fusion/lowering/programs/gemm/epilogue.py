"""The GEMM's epilogue: everything that the kernel computes from the matmuls' results, in the order that it happens."""

from __future__ import annotations

from fusion.ir.arithmetic import all_of, conjuncts
from fusion.ir.scalar import TRUE
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.programs.gemm.epilogue_vectors import EpilogueVectors
from fusion.lowering.programs.gemm.groups import RowIds, fill_tile, lies_in_span, zero_padding_rows
from fusion.lowering.programs.gemm.row_sums import finish_row_sums
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.epilogue.blockwise import SubtileReductions, prefetch_inputs, reduce_blockwise
from fusion.lowering.tile.epilogue.column_sums import PartialColumnSums
from fusion.lowering.tile.epilogue.output_tile import Interior, OutputTile
from fusion.lowering.tile.epilogue.subtiles import SubtileEpilogue
from fusion.lowering.tile.fragments import TiledMma
from fusion.lowering.tile.work_tiles import TileGrid, WorkTile
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.groups import is_in_span
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.buffers import Buffer, read


class Epilogue:
    def __init__(
        self,
        cta: Cta,
        grid: TileGrid,
        mma: TiledMma,
        problem: GemmProblem,
        config: GemmConfig,
        scratch: Buffer | None = None,
    ) -> None:
        self._cta, self._mma, self._problem, self._config = cta, mma, problem, config
        staged = problem.staged_accesses(config)
        self._subtiles = SubtileEpilogue(
            cta,
            grid,
            mma,
            problem.stores,
            staged,
            subtile_n=config.subtile_n,
            stages=config.epilogue_stages,
            scratch=scratch,
        )
        self._vectors = EpilogueVectors(cta, problem, config)
        self._column_registers = self._vectors.declare_registers()

    def prefetch(self, tile: WorkTile) -> None:
        """Starts the loads of the epilogue's inputs, so that they arrive during the mainloop."""
        output = OutputTile(self._cta, tile, self._mma)
        if self._cta.atoms.has_tma:
            prefetch_inputs(output, self._problem.blockwise_inputs)
        self._subtiles.prefetch(output)
        groups = self._problem.contraction.groups
        self._row_ids = RowIds(output, groups) if groups and groups.row_group else None

    def run(self, tile: WorkTile, accumulators: Accumulators) -> None:
        problem, output = self._problem, OutputTile(self._cta, tile, self._mma)
        for result, fragment in zip(problem.contraction.results, accumulators.results, strict=True):
            output.provide(read(result), fragment.__getitem__)
        if self._row_ids:
            self._row_ids.check_and_zero_padding(accumulators)
        elif self._has_padding_rows and not problem.padding_tile_stores:
            zero_padding_rows(output, accumulators)
        self._vectors.provide(output, self._column_registers)
        if problem.row_sums:
            finish_row_sums(output, problem.row_sums, accumulators.row_sums)
        by_subtile = None
        if problem.blockwise and problem.reduces_subtiles:
            by_subtile = SubtileReductions(output, problem.blockwise)
        elif problem.blockwise:
            reduce_blockwise(
                output,
                accumulators.results[0],
                problem.blockwise,
                problem.cached,
                are_read=bool(problem.stores),
                interior=self._interior(tile) if problem.is_reduction_bound else None,
            )
        sums = [each for each in (self._column_sums(output), by_subtile) if each is not None]
        self._subtiles.run(output, *sums)
        if by_subtile:
            by_subtile.store()
        self._vectors.release()

    @property
    def _has_padding_rows(self) -> bool:
        groups = self._problem.contraction.groups
        return groups is not None and groups.writes_padding_rows

    def _interior(self, tile: WorkTile) -> Interior:
        if not self._has_padding_rows:
            return Interior(tile.is_whole, {})
        in_span = is_in_span(self._problem.m, self._problem.m.index)
        return Interior(all_of((tile.is_whole, lies_in_span(tile))), dict.fromkeys(conjuncts(in_span), TRUE))

    def _column_sums(self, output: OutputTile) -> PartialColumnSums | None:
        sums, config = self._problem.column_sums, self._config
        return PartialColumnSums(output, sums.partials(config), sums.parts(config), config.subtile_n) if sums else None

    def fill_padding_tile(self, tile: WorkTile) -> None:
        """The whole work for a tile that the scheduler skips, as none of its rows lies in the group's span."""
        fill_tile(self._cta, tile, self._problem, self._cta.warp, self._cta.consumer_warps)

    def drain(self) -> None:
        self._subtiles.drain()
