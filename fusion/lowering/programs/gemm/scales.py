"""The FP32 scales of FP8 operands: one for each row of A, or column of B, and each block of K."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeAlias

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import ZERO, Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Element, Fragment, TiledMma
from fusion.lowering.tile.pipeline import AcquiredStage
from fusion.lowering.tile.vectors import SharedVector, allocate_vectors, column_value
from fusion.lowering.tile.work_tiles import WorkTile
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem
from fusion.scheduler.schedule.buffers import Buffer, load
from fusion.scheduler.schedule.intrinsics import apply_with_fma, fusible_product

Scaling: TypeAlias = Callable[[Scalar, Element], Scalar]
"""Gives the product of the scales of A and of B at an element, given which A it is if there are two."""


class Scales:
    """Each stage of the pipeline holds the scales of its k-tile, for each of the blocks of K in that k-tile."""

    def __init__(self, cta: Cta, problem: GemmProblem, config: GemmConfig) -> None:
        self._cta, self._block_k = cta, problem.contraction.promotion_k or problem.tile_k
        self.blocks = problem.tile_k // self._block_k
        """The number of blocks of K in a k-tile."""
        self.shapes, self._staged = problem.scale_tiles(config), len(problem.staged_scales(config))
        self._producer_loads_b = problem.producer_loads_b_scales(config)
        self._a_count, self._tile_m = len(problem.a), config.tile_m
        names, count = ("a_scale_tiles", "b_scale_tiles"), self.blocks * config.stages
        self._memory = [allocate_vectors(name, shape, count) for name, shape in zip(names, self.shapes)]

    def vector(self, operand: int, tile: WorkTile, stage: Scalar, block: Scalar = ZERO) -> SharedVector:
        """The scales of A (0) or of B (1) for one block of the k-tile at which `tile` is."""
        slot, k_offset = stage * self.blocks + block, block * self._block_k
        return SharedVector(self._cta, tile, self.shapes[operand], self._memory[operand], slot, k_offset)

    def read(
        self, mma: TiledMma, tile: WorkTile, stage: Scalar, block: Scalar, b: Buffer | None = None
    ) -> Scaling | None:
        """Reads the thread's scales for a block of K into registers. `b` has those of B, if they are there already."""
        cta = self._cta
        if not self.shapes:
            return None
        rows = mma.layout.rows_per_lane
        a = cta.declare("a_scales", DataType.Float, self._a_count * mma.mma_tiles * rows)

        def a_scale(number: Scalar, e: Element) -> Scalar:
            return load(a, (number * mma.mma_tiles + e.m) * rows + e.i)

        for number in cta.unrolled("a_number", self._a_count):
            for m in cta.unrolled("m", mma.mma_tiles):
                for i in cta.vectorized("i", rows):
                    row = number * self._tile_m + mma.row(Element(m, i=i))
                    cta.assign(a_scale(number, Element(m, i=i)), self.vector(0, tile, stage, block)[row])
        if b is None:
            self.vector(1, tile, stage, block).read_columns(b := self.declare_b())
        return lambda number, e: apply("mul", a_scale(number, e), column_value(self.shapes[1], b, e))

    def load_b(self, tile: WorkTile) -> Buffer:
        """Starts to load B's few scales for a k-tile from global memory, into registers."""
        registers = self.declare_b()
        self.vector(1, tile, ZERO).load_columns(registers)
        return registers

    def declare_b(self) -> Buffer:
        return self._cta.declare("b_scales", DataType.Float, self.shapes[1].registers)

    def load_b_for_stage(self, tile: WorkTile) -> Callable[[Scalar], None] | None:
        """If the producer loads B's scales, starts that, and gives the function that stores them in a stage."""
        if not self._producer_loads_b:
            return None
        registers = self.load_b(tile)
        return lambda stage: self.vector(1, tile, stage).write_columns(registers)

    def tma_load(self, tile: WorkTile, acquired: AcquiredStage) -> None:
        for block, operand in itertools.product(range(self.blocks), range(self._staged)):
            self.vector(operand, tile, acquired.stage, as_index(block)).tma_load(acquired.barrier)

    def cp_async(self, tile: WorkTile, stage: Scalar) -> None:
        for operand in range(self._staged):
            for block in self._cta.unrolled("scale_block", self.blocks):
                self.vector(operand, tile, stage, block).cp_async()


def promote(cta: Cta, total: Fragment, partial: Fragment, a_number: Scalar, scaling: Scaling | None) -> None:
    """Adds a partial accumulator, times its scales, to the same window of the accumulator."""

    def promoted(e: Element) -> Scalar:
        term = fusible_product(partial[e], scaling(a_number, e)) if scaling else partial[e]
        return apply_with_fma("add", total[e], term)

    cta.map(total, promoted)
