"""Sums FP8 products a block at a time, and adds each block to FP32 sums, times its scales if it has any.

Tensor cores add FP8 products at reduced precision. While one warpgroup promotes, they work for the other. Scales may
have any strides, which TMA could not follow, so a warp copies them into each stage word by word.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusion.ir.arithmetic import all_of, apply
from fusion.ir.dtypes import DataType
from fusion.ir.index import less, minimum
from fusion.ir.scalar import ZERO, Scalar, as_index, variable
from fusion.lowering.kernel import RELEASE, Assign, Block, Declare, For, Kernel, Pipeline, Statement, guarded, loops
from fusion.lowering.matmul.elements import Element
from fusion.lowering.matmul.frame import Frame, call, extent_of
from fusion.lowering.matmul.tiles import PRODUCT_BYTES, multiply
from fusion.scheduler.access import ceil_div
from fusion.scheduler.device import WARP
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
        return Declare(promotion.partial), replace(statement, body=promotion.step(), copies=tuple(promotion.copies()))

    return kernel.rewritten(fill_in)


class _Promotion:
    def __init__(self, frame: Frame, terms: int) -> None:
        self.frame, self.work, self.tiling, self.terms = frame, frame.work, frame.tiling, terms
        work, tiling = self.work, self.tiling
        self.block, self.slab = variable("block", work.step // terms), variable("slab", tiling.slabs)
        self.unit = variable("unit", tiling.width * len(work.right) // tiling.unit)
        self.partial = Buffer("partial", FLOAT, LOCAL, as_index(tiling.unit // 2))
        self.scales = Buffer("scales", FLOAT, SHARED, as_index(tiling.stages * work.stage_factors(tiling)))

    def step(self) -> Block:
        units = (statement for number in range(len(self.work.left)) for statement in self._units(number))
        return loops([self.block], tuple(units))

    def copies(self) -> Iterator[Statement]:
        """Beyond an edge, they repeat the last scale."""
        if not self.work.factors:
            return
        frame, work, tiling, depth = self.frame, self.work, self.tiling, self.work.contraction.depth
        sides = zip(work.factors, (work.rows, work.columns), (tiling.height, tiling.width), work.granules(tiling))
        for side, (factors, axis, length, granule) in enumerate(sides):
            count = length // granule
            lap = variable("lap", ceil_div(count, WARP))
            slot = lap * WARP + frame.lane
            moved = {axis: slot * granule, depth: self.block * self.terms}
            at = {each: minimum(frame.origin[each] + ahead, each.extent - 1) for each, ahead in moved.items()}
            for number, x in enumerate(factors.loads):
                target = self.scales, self._first_scale(side) + number * count + slot
                copy = call("copy_word", *target, x.attr, frame.at_origin(x.args[0], at))
                yield from loops([self.block, lap], guarded(less(slot, count), (copy,)))

    def _units(self, number: int) -> Block:
        """Those of one left operand. Scales are read while the products run, so that the stage is free as they end."""
        frame, part = self.frame, variable("part", self.terms // PRODUCT_BYTES)
        columns = self.unit * self.tiling.unit, self.tiling.unit
        in_step = self.block * extent_of(part) + part
        product = multiply(frame, load(self.partial, ZERO), self.slab, number, columns, in_step, less(0, part))
        at = variable("at", self.partial.size)
        reads, term = self._scaled(number, at) if self.work.factors else ((), load(self.partial, at))
        total = load(frame.sums, frame.first_sum(self.slab, number) + self.unit * self.partial.size + at)
        is_last = all_of(less(extent_of(index) - 2, index) for index in (self.block, self.slab, self.unit))
        body = (
            *(call("pin", self.partial), call("begin_products"), *loops([part], (product,)), call("commit_products")),
            *reads,
            *(call("await_products<0>"), call("pin", self.partial)),
            *(guarded(is_last, (call("sync_warp"), RELEASE)) if number == len(self.work.left) - 1 else ()),
            *loops([at], (Assign((total,), (apply("add", total, term),)),)),
        )
        return loops([self.slab, self.unit], body)

    def _scaled(self, number: int, at: Scalar) -> tuple[Block, Scalar]:
        """Statements that take a thread's scales into registers, and its partial sum `at` times its two."""
        frame, tiling = self.frame, self.tiling
        row_granule, column_granule = self.work.granules(tiling)
        half, second = variable("half", 2), variable("second", 2)
        row = Element(frame, self.slab, ZERO).top + half * 8 + frame.lane // 4
        rows = Buffer(f"row_scales{number}", FLOAT, LOCAL, as_index(2))
        row_scale = load(self.scales, self._first_scale(0) + (row + number * tiling.height) // row_granule)

        first = self._first_scale(1) + self.unit * (tiling.unit // column_granule)
        count = tiling.unit // (4 if column_granule == 1 else column_granule)
        columns = Buffer(f"column_scales{number}", FLOAT, LOCAL, as_index(count))
        if column_granule == 1:
            pair, own = variable("pair", count // 2), at // 4 * 2 + at % 2
            scale = load(self.scales, first + pair * 8 + frame.lane % 4 * 2 + second)
            read = Assign((load(columns, pair * 2 + second),), (scale,))
            reads = loops([pair], (For(second, ParallelType.vectorize, (read,)),))
        else:
            slot, own = variable("slot_of_scale", count), at // 4 * 8 // column_granule
            reads = loops([slot], (Assign((load(columns, slot),), (load(self.scales, first + slot),)),))
        reads = Declare(rows), *loops([half], (Assign((load(rows, half),), (row_scale,)),)), Declare(columns), *reads
        return reads, apply("mul", load(self.partial, at), apply("mul", load(rows, at // 2 % 2), load(columns, own)))

    def _first_scale(self, side: int) -> Scalar:
        """Where the stage keeps the left, or the right, scales of the block."""
        counts = self.work.factor_counts(self.tiling)
        return (self.frame.stage * extent_of(self.block) + self.block) * sum(counts) + side * counts[0]
