"""The mainloop that leaves all accumulation to the tensor cores: for BF16, FP16, TF32, int8, and unpromoted FP8."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusion.ir.dtypes import DataType
from fusion.ir.index import add, less
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, node
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.programs.gemm.operands import Operands
from fusion.lowering.programs.gemm.resident_b import ResidentB
from fusion.lowering.programs.gemm.row_sums import add_row_sums
from fusion.lowering.programs.gemm.terms import Run, runs_of
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import TiledMma
from fusion.lowering.tile.pipeline import OrderBarrier, Pipeline
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem


class Mainloop:
    """Keeps one k-tile's MMAs in flight while it issues the next one's, so the tensor cores never wait for it.

    With ping-pong, two consumers share the pipeline. Their tiles alternate in it, so each skips the other's k-tiles,
    and an order barrier lets only one run its mainloop at a time. That barrier is also needed to be right: a phase bit
    cannot tell a stage's phase from the one two earlier, so a consumer must not wait too far ahead.
    """

    def __init__(
        self,
        cta: Cta,
        mma: TiledMma,
        problem: GemmProblem,
        config: GemmConfig,
        pipeline: Pipeline,
        operands: Operands,
        consumer: Scalar,
        k_tiles: Scalar | None,
        resident_b: ResidentB | None = None,
    ) -> None:
        self._cta, self._mma, self._problem, self._config = cta, mma, problem, config
        self._pipeline, self._operands, self._consumer = pipeline, operands, consumer
        self._resident_b = resident_b
        self._read, self._previous_stage = pipeline.state(), cta.counter("previous_stage")
        self._order = OrderBarrier(cta, "mma_order", config.consumer_warps // 2) if config.pingpong else None
        if k_tiles is not None:
            with cta.when(less(0, consumer)):  # The second consumer starts after the first one's first tile.
                self._read.advance(self._length(k_tiles))

    def accumulators(self) -> Accumulators:
        return Accumulators(self._cta, self._mma, self._problem, self._config)

    def run(self, tile: WorkTile, accumulators: Accumulators) -> None:
        cta, pipeline = self._cta, self._pipeline
        self._b_stage = self._resident_b.wait(tile) if self._resident_b else None
        cta.fence_operand(accumulators.results[0])
        with self._turn(tile):
            for number, run in enumerate(self._runs(tile.k_tiles)):
                for k_tile in cta.loop("k_tile", run.k_tiles):
                    self._k_tile(accumulators, ONE if number else k_tile, run.k_blocks)
        cta.mma_wait(pending=0)
        cta.fence_operand(accumulators.results[0])
        with cta.when(less(0, tile.k_tiles) if tile.k_tiles.variables else TRUE):  # Only a group can be empty.
            pipeline.release(self._previous_stage)

    def _k_tile(self, accumulators: Accumulators, k_tile: Scalar, k_blocks: int) -> None:
        """One iteration of the mainloop. `k_tile` is 0 for a tile's first, and positive for any other."""
        cta, pipeline, read = self._cta, self._pipeline, self._read
        stage = pipeline.wait(read)
        with cta.mma_group():
            self._issue(accumulators, k_tile, k_blocks, stage)
        add_row_sums(cta, self._problem, accumulators, self._operands.a[0][stage])
        cta.mma_wait(pending=1)  # The previous k-tile's MMAs have ended, so its stage is free.
        with cta.when(less(0, k_tile)):
            pipeline.release(self._previous_stage)
        cta.assign(self._previous_stage, stage)
        read.advance()

    def _issue(self, accumulators: Accumulators, k_tile: Scalar, k_blocks: int, stage: Scalar) -> None:
        """Starts the MMAs of one k-tile.

        The accumulator is declared as zeros, which an empty group stores. Otherwise a tile's first MMA overwrites it,
        so the compiler can drop the zeroing.
        """
        cta, mma_k = self._cta, self._mma.atom.k(self._problem.dtype)
        b = self._operands.b[stage if self._b_stage is None else self._b_stage]
        for k_block in cta.unrolled("k_block", k_blocks):
            for m in cta.unrolled("m", self._mma.mma_tiles):
                for number, a in enumerate(self._operands.a):
                    accumulator = accumulators.of_a(number).window(m)
                    a_block = a[stage].window(column=k_block * mma_k, columns=mma_k)
                    b_block = b.window(0, k_block * mma_k, rows=accumulator.columns, columns=mma_k)
                    cta.mma(accumulator, a_block, b_block, accumulate=_is_later(k_tile, k_block))

    @contextmanager
    def _turn(self, tile: WorkTile) -> Iterator[None]:
        if self._order is None:
            yield
            return
        if tile.k_tiles_before is not None:
            self._read.advance(tile.k_tiles_before)
        with self._order.turn(self._consumer, tile.turn):
            yield
        if tile.k_tiles_before is None:  # Skips the other consumer's tile, which has as many k-tiles.
            self._read.advance(self._length(tile.k_tiles))

    def _runs(self, k_tiles: Scalar) -> list[Run]:
        return runs_of(self._problem, k_tiles, self._mma.atom.k(self._problem.dtype))

    def _length(self, k_tiles: Scalar) -> Scalar:
        """The k-tiles of all terms together, given those of the last."""
        return add(*(run.k_tiles for run in self._runs(k_tiles)))


def _is_later(k_tile: Scalar, k_block: Scalar) -> Scalar:
    """False for a tile's first MMA. The sum is built by hand, as index arithmetic would not keep its terms in order.

    With the other order, NVRTC counts the mainloop in a uniform register, and small tiles are up to 5% slower.
    """
    if k_tile.variables and k_block.variables:
        return node("lt", (ZERO, node("sum", (k_tile, k_block), DataType.Index, (1, 1))), DataType.Bool)
    return less(0, k_tile + k_block)
