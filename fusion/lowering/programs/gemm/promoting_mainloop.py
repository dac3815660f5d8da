"""The FP8 mainloop with promotion: `accumulator += partial * (a_scale * b_scale)` for each block of K.

Tensor cores add FP8 products with fewer bits than FP32 has, and scales change along K. So the MMAs of one block of K
go into a partial accumulator, which CUDA cores then scale and add to the real one. Registers have room for a partial
accumulator of only one *slice* of the tile: one MMA tile by `promotion_n` columns. A warpgroup therefore alternates
between multiplying a slice and promoting it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from fusion.ir.dtypes import DataType
from fusion.ir.index import less, unflatten
from fusion.ir.scalar import FALSE, ZERO, Scalar, as_index, node
from fusion.lowering.programs.gemm.accumulators import Accumulators
from fusion.lowering.programs.gemm.operands import Operands
from fusion.lowering.programs.gemm.scales import Scales, Scaling, promote
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, Fragment, TiledMma
from fusion.lowering.tile.pipeline import Pipeline
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.buffers import Buffer


class _Slice(NamedTuple):
    block: Scalar
    """The block of K within the k-tile."""
    a: Scalar
    """Which A, if there are two."""
    m: Scalar
    column: Scalar


class PromotingMainloop:
    def __init__(
        self,
        cta: Cta,
        mma: TiledMma,
        problem: GemmProblem,
        config: GemmConfig,
        pipeline: Pipeline,
        operands: Operands,
        scales: Scales,
    ) -> None:
        self._cta, self._mma, self._problem, self._config = cta, mma, problem, config
        self._pipeline, self._operands, self._scales, self._read = pipeline, operands, scales, pipeline.state()
        self._counts = (
            scales.blocks,
            len(problem.a),
            mma.mma_tiles,
            config.tile_n * len(problem.b) // config.promotion_n,
        )
        self._slices = math.prod(self._counts[1:])
        """The number of slices in each block of K."""

    def accumulators(self) -> Accumulators:
        """Declares the accumulators, with each slice at a zero that ptxas cannot prove equal to another slice's.

        Within a basic block, ptxas 13.0 overlooks that a `wgmma` changes its registers. If two slices also share their
        scales, it takes their promotions for one common subexpression, and gives both slices the same result.
        """
        cta, accumulators = self._cta, Accumulators(self._cta, self._mma, self._problem, self._config)
        self._partial = cta.subtile_fragment("partial", self._mma, Element(), self._config.promotion_n, DataType.Float)
        for number in cta.unrolled("slice", self._slices) if self._slices > 1 else ():
            zero = node("intrinsic", (number,), DataType.Float, "distinct_zero")
            cta.fill(self._window(accumulators, self._slice(number)), zero)
        return accumulators

    def run(self, tile: WorkTile, accumulators: Accumulators) -> None:
        if self._mma.warpgroups > 1:
            self._run_cooperative(tile, accumulators)
        else:
            self._run_alone(tile, accumulators)

    def _run_cooperative(self, tile: WorkTile, accumulators: Accumulators) -> None:
        """With two warpgroups, the tensor cores work for one while the other promotes.

        If `_waits_ahead`, the next stage is awaited while the last slice's MMAs run, and not after its promotion.
        """
        cta, pipeline, read, waits_ahead = self._cta, self._pipeline, self._read, self._waits_ahead
        with cta.when(less(0, tile.k_tiles) if waits_ahead else FALSE):
            pipeline.wait(read)
        for k_tile in cta.loop("k_tile", tile.k_tiles, unroll=self._config.unroll):
            b_scales = self._load_b_scales(tile.at(k_tile))
            stage = read.stage() if waits_ahead else pipeline.wait(read)
            for block in cta.unrolled("scale_block", self._scales.blocks):
                scaling = self._scales.read(self._mma, tile.at(k_tile), stage, block, b_scales)
                for number in self._slices_of(block):
                    self._issue(number, stage)
                    with cta.when(self._is_last(number) if waits_ahead else FALSE):
                        read.advance()
                        with cta.when(less(k_tile + 1, tile.k_tiles)):
                            pipeline.wait(read)
                    self._promote(accumulators, number, stage, scaling)
            if not waits_ahead:
                read.advance()

    @property
    def _waits_ahead(self) -> bool:
        """It holds a stage longer if the next is late. So it is not for spans, which often wait for DRAM."""
        problem, groups = self._problem, self._problem.contraction.groups
        return self._slices > 1 and problem.loads_b_scales_directly(self._config) and not (groups and groups.span)

    def _run_alone(self, tile: WorkTile, accumulators: Accumulators) -> None:
        """With one warpgroup, the tensor cores idle from the end of one slice's MMAs to the start of the next's.

        So the loop is rotated, and only promotion lies in that gap: the scales are read, and the next stage is awaited,
        while MMAs run. Each iteration ends by starting the next k-tile's first slice, and the last k-tile is peeled.
        """
        cta, pipeline, read = self._cta, self._pipeline, self._read

        def finish_k_tile(index: Scalar, *, has_next_k_tile: bool) -> None:
            k_tile, stage = cta.let("k_tile", index, tile.k_tiles), read.stage()
            for block in cta.unrolled("scale_block", self._scales.blocks):
                scaling = self._scales.read(self._mma, tile.at(k_tile), stage, block)
                for number in self._slices_of(block):
                    with cta.when(self._is_last(number)):
                        read.advance()
                        if has_next_k_tile:
                            pipeline.wait(read)
                    self._promote(accumulators, number, stage, scaling)
                    with cta.when(self._has_next_slice(number)):
                        self._issue(number + 1, stage)

        with cta.when(less(0, tile.k_tiles)):
            self._issue(ZERO, pipeline.wait(read))
            for earlier in cta.loop("earlier", tile.k_tiles - 1):
                finish_k_tile(earlier, has_next_k_tile=True)
                self._issue(ZERO, read.index)
            finish_k_tile(tile.k_tiles - 1, has_next_k_tile=False)

    def _issue(self, number: Scalar, stage: Scalar) -> None:
        """Starts the MMAs of a slice, which overwrite the partial accumulator."""
        cta, part, config = self._cta, self._slice(number), self._config
        promotion_k = self._problem.tile_k // self._scales.blocks
        first_k = part.block * promotion_k
        # The tiles of two As lie one after the other, so the first can stand for both.
        a = self._operands.a[0][stage].window(part.a * config.tile_m, first_k, columns=promotion_k)
        b = self._operands.b[stage].window(part.column, first_k, rows=config.promotion_n, columns=promotion_k)
        cta.fence_operand(self._partial)
        with cta.mma_group():
            cta.mma(self._partial.moved_to(Element(part.m)), a, b, accumulate=FALSE)

    def _promote(self, accumulators: Accumulators, number: Scalar, stage: Scalar, scaling: Scaling | None) -> None:
        """Waits for a slice's MMAs, and adds their scaled result to the accumulator."""
        cta, part = self._cta, self._slice(number)
        total = self._window(accumulators, part)
        partial = self._partial.moved_to(total.first)
        cta.mma_wait(pending=0)
        cta.fence_operand(partial)
        with cta.when(self._is_last(number)):
            cta.sync_warp()  # All lanes have read their scales.
            self._pipeline.release(stage)
        promote(cta, total, partial, part.a, scaling)
        # The compiler may sink these additions below the next slice's MMAs, and would then spill a partial accumulator.
        with cta.when(self._has_next_slice(number)):
            cta.fence_operand(total)

    def _load_b_scales(self, tile: WorkTile) -> Buffer | None:
        """Loads B's scales from global memory, if they come that way. The wait for the stage then hides the latency."""
        problem, config = self._problem, self._config
        is_own = problem.loads_b_scales_directly(config) and not problem.producer_loads_b_scales(config)
        return self._scales.load_b(tile) if is_own else None

    def _slices_of(self, block: Scalar) -> Iterator[Scalar]:
        """A loop over the slices of one block of K. It yields their numbers, which run on through the whole k-tile."""
        return (block * self._slices + each for each in self._cta.unrolled("slice", self._slices))

    def _slice(self, number: Scalar) -> _Slice:
        block, a, m, across = unflatten(number, tuple(map(as_index, self._counts)))
        return _Slice(block, a, m, across * self._config.promotion_n)

    def _window(self, accumulators: Accumulators, part: _Slice) -> Fragment:
        return accumulators.of_a(part.a).window(part.m, part.column, self._config.promotion_n)

    def _is_last(self, number: Scalar) -> Scalar:
        return less(math.prod(self._counts) - 2, number)

    def _has_next_slice(self, number: Scalar) -> Scalar:
        return less(number, math.prod(self._counts) - 1)
