"""The registers in which a thread accumulates one tile."""

from __future__ import annotations

import functools

from fusion.ir.matmuls import accumulator_type
from fusion.ir.scalar import Scalar, as_index
from fusion.lowering.tile.cta import Cta
from fusion.lowering.tile.fragments import Fragment, RowFragment, TiledMma
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.problem import GemmProblem


class Accumulators:
    """One buffer, seen in the ways that the mainloop and the epilogue need.

    For each MMA tile, it has the accumulator of each matmul, side by side. The sums of A's rows follow at the end, in
    the same buffer, so that split-K adds them up along with the rest.
    """

    def __init__(self, cta: Cta, mma: TiledMma, problem: GemmProblem, config: GemmConfig) -> None:
        self.buffer = cta.declare("accumulator", accumulator_type(problem.dtype), problem.accumulator_registers(config))
        matmuls, each = len(problem.contraction.results), mma.layout.registers(config.tile_n)

        def fragment(first_matmul: Scalar | int, count: int) -> Fragment:
            offset, columns = as_index(first_matmul) * each, count * config.tile_n
            return Fragment(self.buffer, mma, mma.layout, mma.mma_tiles, columns, matmuls * each, offset)

        self.results = [fragment(number, 1) for number in range(matmuls)]
        """The result of each matmul."""
        self.of_a = functools.partial(fragment, count=len(problem.b))
        """Gives the accumulator of the MMAs of one A. It is twice as wide as the tile if there are two Bs."""

        rows, start = mma.layout.rows_per_lane, mma.mma_tiles * matmuls * each
        offsets = (
            start + n * mma.mma_tiles * rows for n in range(len(problem.row_sums.totals) if problem.row_sums else 0)
        )
        self.row_sums = [
            RowFragment(self.buffer, mma, mma.layout, mma.mma_tiles, 0, rows, as_index(x)) for x in offsets
        ]
