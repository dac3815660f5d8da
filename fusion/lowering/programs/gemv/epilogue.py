"""The GEMV's epilogue: the warps' sums meet in shared memory, and one thread finishes each element of a tile."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.dtypes import DataType
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar, as_index, constant, find
from fusion.lowering.programs.gemv.work import GemvCta
from fusion.lowering.simt.kernel import BARRIER, Assign
from fusion.scheduler.access import ceil_div
from fusion.scheduler.gemv.problem import MMA, MMA_ROWS
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load, read
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.schedule.intrinsics import can_trap

REGISTERS = MMA.accumulator.registers(MMA_ROWS)


class TileEpilogue:
    """The results of one tile. Making it starts the loads of its inputs, which arrive during the mainloop."""

    def __init__(self, cta: GemvCta, turn: Scalar) -> None:
        self._cta, self._turn, problem, width = cta, turn, cta.problem, cta.config.tile_columns
        self._row_tiles = ceil_div(problem.rows, MMA_ROWS)
        self.accumulators = [cta.declare("sums", DataType.Float, self._row_tiles * REGISTERS) for _ in problem.weights]
        self._partials = Buffer("partials", DataType.Float, SHARED, as_index(2 * problem.partials(cta.config.warps)))
        self._row, self._column = cta.thread // width, cta.first_column(turn) + cta.thread % width
        self._has_element = all_of((less(self._row, problem.rows), less(self._column, cta.columns)))
        loads = find("load", expressions(problem.formulas.stores))
        early = (x for x in loads if not (find("load", x.args) or find("read", x.args) or can_trap(x.args)))
        self._inputs = {x: load(cta.declare("input", x.dtype), ZERO) for x in early}
        with cta.when(self._has_element):
            for x, register in self._inputs.items():
                cta.assign(register, cta.at(self._row, self._column)(x))

    def run(self, factors: Sequence[int]) -> None:
        """Finishes the tile. Each weight's sums are first multiplied by its factor."""
        cta, problem, config = self._cta, self._cta.problem, self._cta.config
        self._share_sums()
        cta.emit(BARRIER)
        with cta.when(self._has_element):
            first_warp, in_warp = cta.thread % config.tile_columns // MMA.m * config.k_warps, cta.thread % MMA.m
            results = {}
            for number, result in enumerate(problem.contraction.results):
                total = results[read(result)] = load(cta.declare(result.name, result.dtype), ZERO)
                for other in cta.unrolled("other", config.k_warps):
                    cta.assign(
                        total, apply("add", total, self._partial(number, first_warp + other, self._row, in_warp))
                    )
                if factors[number] != 1:
                    cta.assign(total, apply("mul", total, constant(factors[number], total.dtype)))
            self._store(results)

    def _share_sums(self) -> None:
        cta, layout = self._cta, MMA.accumulator
        for n, j in itertools.product(
            map(as_index, range(self._row_tiles)), map(as_index, range(layout.columns_per_lane))
        ):
            row = layout.column(cta.lane, n, j)
            with cta.when(less(row, cta.problem.rows)):
                for number, sums in enumerate(self.accumulators):
                    for i in cta.unrolled("i", layout.rows_per_lane):
                        place = self._partial(number, cta.warp, row, layout.row(cta.lane, i))
                        cta.assign(place, load(sums, layout.register(n, i, j)))

    def _store(self, results: Mapping[Scalar, Scalar]) -> None:
        """All values are computed before any is stored, as a store may overwrite an input."""
        cta, stores = self._cta, self._cta.problem.formulas.stores
        at = cta.at(self._row, self._column, known={**self._inputs, **results})
        cta.emit(Assign(tuple(load(x.buffer, at(x.offset)) for x in stores), tuple(at(x.value) for x in stores)))

    def _partial(self, weight: int, warp: Scalar, row: Scalar, column: Scalar) -> Scalar:
        """Tiles alternate between two halves of the buffer, so that one barrier a tile is enough."""
        problem, warps = self._cta.problem, self._cta.config.warps
        matrix = self._turn % 2 * len(problem.weights) + weight
        return load(self._partials, ((matrix * warps + warp) * problem.rows + row) * MMA.m + column)
