"""Sums FP8 products a block at a time, and adds each block to FP32 sums, times its scales if it has any.

Tensor cores add FP8 products at reduced precision. They work for one warpgroup while the other promotes, and stay busy
only if that is quick. So the loop is turned: nothing but the additions comes between the end of one unit's products and
the start of the next's, and a warp reads scales and waits for the next step while products run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.index import less, unflatten
from fusion.ir.scalar import ZERO, Scalar, as_index, variable
from fusion.lowering.kernel import (
    AWAIT_NEXT,
    RELEASE,
    Assign,
    Block,
    Declare,
    For,
    Kernel,
    Pipeline,
    Statement,
    guarded,
    loops,
)
from fusion.lowering.matmul.elements import Element
from fusion.lowering.matmul.frame import Frame, call, extent_of, value_of
from fusion.lowering.matmul.tiles import PRODUCT_BYTES, multiply
from fusion.lowering.matmul.vectors import Copied
from fusion.scheduler.matmul.tiling import SLAB
from fusion.scheduler.nest import ParallelType
from fusion.scheduler.schedule import LOCAL, SHARED, Buffer, load

FLOAT = DataType.Float


def promote(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if (terms := frame.work.contraction.block) is None:
        return kernel
    promotion = _Promotion(frame, terms)

    def fill_in(statement: Statement) -> Block:
        if not isinstance(statement, Pipeline):
            return (statement,)
        start, copies = promotion.start(ZERO, value_of(frame.slot)), tuple(promotion.copies())
        return Declare(promotion.partial), replace(statement, start=start, body=promotion.step(), copies=copies)

    return kernel.rewritten(fill_in)


@dataclass(frozen=True)
class _Unit:
    block: Scalar
    operand: Scalar
    """Which of the left ones."""
    slab: Scalar
    across: Scalar


class _Promotion:
    def __init__(self, frame: Frame, terms: int) -> None:
        self.frame, self.work, self.tiling, self.terms = frame, frame.work, frame.tiling, terms
        work, tiling = self.work, self.tiling
        counts = work.step // terms, len(work.left), tiling.slabs, tiling.width * len(work.right) // tiling.unit
        self.counts = tuple(map(as_index, counts))
        self.block, self.unit = variable("block", counts[0]), variable("unit", counts[1] * counts[2] * counts[3])
        self.partial = Buffer("partial", FLOAT, LOCAL, as_index(tiling.unit // 2))
        self.scales = [self._scales(side) for side in range(len(work.scales))]
        self.row_scales = Buffer("own_row_scales", FLOAT, LOCAL, as_index(2 * counts[1] * counts[2]))

    def start(self, number: Scalar, stage: Scalar) -> Block:
        """Starts the products of a stage's unit."""
        unit, part = _Unit(*unflatten(number, self.counts)), variable("part", self.terms // PRODUCT_BYTES)
        rows, columns = unit.slab * SLAB + unit.operand * self.tiling.height, unit.across * self.tiling.unit
        target, depth = load(self.partial, ZERO), unit.block * extent_of(part) + part
        product = multiply(self.frame, target, rows, (columns, self.tiling.unit), depth, less(0, part), stage)
        return call("pin", self.partial), call("begin_products"), *loops([part], (product,)), call("commit_products")

    def step(self) -> Block:
        """All that follows the start of its first unit."""
        number, last = self.block * extent_of(self.unit) + self.unit, extent_of(self.block) * extent_of(self.unit) - 1
        unit, at = _Unit(*unflatten(number, self.counts)), variable("at", self.partial.size)
        total = load(self.frame.sums, self.frame.first_sum(unit.slab, unit.operand) + unit.across * extent_of(at) + at)
        body = (
            *guarded(less(last - 1, number), (AWAIT_NEXT,)),
            *(call("await_products<0>"), call("pin", self.partial)),
            *guarded(less(last - 1, number), (call("sync_warp"), RELEASE)),
            *loops([at], (Assign((total,), (apply("add", total, self._scaled(unit, at)),)),)),
            *guarded(less(number, last), self.start(number + 1, self.frame.stage)),
        )
        return loops([self.block], (*self._read_scales(), *loops([self.unit], body)))

    def copies(self) -> Iterator[Statement]:
        moved = {self.work.contraction.depth: self.block * self.terms}
        for scales in self.scales:
            yield from loops([self.block], tuple(scales.copy(moved)))

    def _scales(self, side: int) -> Copied:
        """The left or the right ones of the current block."""
        vectors, blocks = self.work.scales[side], extent_of(self.block)
        words = self.work.words(vectors, self.tiling)
        memory = Buffer(f"{('row', 'column')[side]}_scales", FLOAT, SHARED, blocks * self.tiling.stages * words)
        return Copied(self.frame, vectors, memory, (self.frame.stage * blocks + self.block) * words)

    def _read_scales(self) -> Block:
        if not self.scales:
            return ()
        operand, slab, half = variable("operand", self.counts[1]), variable("slab", self.counts[2]), variable("half", 2)
        row = operand * self.tiling.height + Element(self.frame, slab, ZERO).top + half * 8 + self.frame.lane // 4
        read = Assign((self._row_scale(operand, slab, half),), (self.scales[0].at(row),))
        rows = loops([operand, slab], (For(half, ParallelType.vectorize, (read,)),))
        return Declare(self.row_scales), *rows, *self.scales[1].read_columns()

    def _row_scale(self, operand: Scalar, slab: Scalar, half: Scalar) -> Scalar:
        return load(self.row_scales, (operand * self.tiling.slabs + slab) * 2 + half)

    def _scaled(self, unit: _Unit, at: Scalar) -> Scalar:
        if not self.scales:
            return load(self.partial, at)
        column = self.scales[1].of_column(unit.across * (self.tiling.unit // 8) + at // 4, at % 2)
        factor = apply("mul", self._row_scale(unit.operand, unit.slab, at // 2 % 2), column)
        return apply("mul", load(self.partial, at), factor)
