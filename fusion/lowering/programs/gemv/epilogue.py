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


class Epilogue:
    """One round of tiles, which are finished together so that warps seldom wait for each other.

    Making it starts the loads of its inputs, which arrive during the mainloop.
    """

    def __init__(self, cta: GemvCta, number: Scalar) -> None:
        problem, width, tiles = cta.problem, cta.config.tile_columns, cta.config.tiles_per_epilogue
        assert tiles * width * problem.rows <= cta.config.threads, "each element of a round needs a thread"
        self._cta, self._number, self._row_tiles = cta, number, ceil_div(problem.rows, MMA_ROWS)
        words = as_index(2 * tiles * problem.partials(cta.config.warps))
        self._partials = Buffer("partials", DataType.Float, SHARED, words)
        self._slot, self._row = cta.thread // (width * problem.rows), cta.thread // width % problem.rows
        self._column = cta.first_column(number * tiles + self._slot) + cta.thread % width
        self._has_element = all_of((less(self._slot, tiles), less(self._column, cta.columns)))
        loads = find("load", expressions(problem.formulas.stores))
        early = (x for x in loads if not (find("load", x.args) or find("read", x.args) or can_trap(x.args)))
        self._inputs = {x: load(cta.declare("input", x.dtype), ZERO) for x in early}
        with cta.when(self._has_element):
            for x, register in self._inputs.items():
                cta.assign(register, cta.at(self._row, self._column)(x))

    def accumulators(self) -> list[Buffer]:
        """Each weight's sums for one tile."""
        size = self._row_tiles * REGISTERS
        return [self._cta.declare("sums", DataType.Float, size) for _ in self._cta.problem.weights]

    def share(self, slot: Scalar, accumulators: Sequence[Buffer]) -> None:
        """Puts the warp's sums for one of the round's tiles in shared memory."""
        cta, layout = self._cta, MMA.accumulator
        for n, j in itertools.product(range(self._row_tiles), range(layout.columns_per_lane)):
            row = layout.column(cta.lane, as_index(n), as_index(j))
            with cta.when(less(row, cta.problem.rows)):
                for weight, sums in enumerate(accumulators):
                    for i in cta.unrolled("i", layout.rows_per_lane):
                        place = self._partial(slot, weight, cta.warp, row, layout.row(cta.lane, i))
                        cta.assign(place, load(sums, layout.register(as_index(n), i, as_index(j))))

    def run(self, factors: Sequence[int]) -> None:
        """Finishes the tiles. Each weight's sums are first multiplied by its factor."""
        cta, problem, config = self._cta, self._cta.problem, self._cta.config
        cta.emit(BARRIER)
        with cta.when(self._has_element):
            first_warp, in_warp = cta.thread % config.tile_columns // MMA.m * config.k_warps, cta.thread % MMA.m
            results = {}
            for number, result in enumerate(problem.contraction.results):
                total = results[read(result)] = load(cta.declare(result.name, result.dtype), ZERO)
                for other in cta.unrolled("other", config.k_warps):
                    partial = self._partial(self._slot, number, first_warp + other, self._row, in_warp)
                    cta.assign(total, apply("add", total, partial))
                if factors[number] != 1:
                    cta.assign(total, apply("mul", total, constant(factors[number], total.dtype)))
            self._store(results)

    def _store(self, results: Mapping[Scalar, Scalar]) -> None:
        """All values are computed before any is stored, as a store may overwrite an input."""
        cta, stores = self._cta, self._cta.problem.formulas.stores
        at = cta.at(self._row, self._column, known={**self._inputs, **results})
        cta.emit(Assign(tuple(load(x.buffer, at(x.offset)) for x in stores), tuple(at(x.value) for x in stores)))

    def _partial(self, slot: Scalar, weight: int, warp: Scalar, row: Scalar, column: Scalar) -> Scalar:
        """Rounds alternate between two halves of the buffer, so that one barrier a round is enough."""
        problem, config = self._cta.problem, self._cta.config
        matrix = (self._number % 2 * config.tiles_per_epilogue + slot) * len(problem.weights) + weight
        return load(self._partials, ((matrix * config.warps + warp) * problem.rows + row) * MMA.m + column)
