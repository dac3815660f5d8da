"""Sums FP8 products a block at a time, and adds each block to FP32 sums, times its scales if it has any.

Tensor cores add FP8 products at reduced precision. They work for one warpgroup while the other promotes. A lone
warpgroup has no such cover, so its loop is turned: nothing but the additions comes between the end of one unit's
products and the start of the next's, and it reads scales and waits for the next step while products run.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.index import less, unflatten
from fusion.ir.scalar import ZERO, Scalar, as_index, node, variable
from fusion.lowering.matmul.elements import Element
from fusion.lowering.matmul.frame import Frame, call, extent_of, value_of
from fusion.lowering.matmul.tiles import multiply
from fusion.lowering.matmul.vectors import Fetched, room
from fusion.lowering.simt.kernel import (
    AWAIT_NEXT,
    RELEASE,
    Assign,
    Block,
    Declare,
    Fetch,
    For,
    Kernel,
    Pipeline,
    Statement,
    guarded,
    loops,
)
from fusion.scheduler.gemm.config import SLAB
from fusion.scheduler.gemm.problem import PRODUCT_BYTES
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, load
from fusion.scheduler.schedule.intrinsics import apply_with_fma, fusible_product
from fusion.scheduler.schedule.nest import ParallelType

FLOAT = DataType.Float


def promote(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if (terms := frame.work.contraction.block) is None:
        return kernel
    promotion = _Promotion(frame, terms)

    def fill_in(statement: Statement) -> Block:
        if not isinstance(statement, Pipeline):
            return (statement,)
        return Declare(promotion.partial), *promotion.clear(), promotion.pipeline(statement.fetches, statement.opening)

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
        self.blocks = work.step // terms
        counts = self.blocks, len(work.left), tiling.slabs, tiling.width * len(work.right) // tiling.unit
        self.counts = tuple(map(as_index, counts))
        self.block, self.unit = variable("block", counts[0]), variable("unit", counts[1] * counts[2] * counts[3])
        self.partial = Buffer("partial", FLOAT, LOCAL, as_index(tiling.unit // 2))
        self.scales = self._scales(self.block)
        self.row_scales = Buffer("own_row_scales", FLOAT, LOCAL, as_index(2 * counts[1] * counts[2]))
        self.is_turned, self.loads_columns = tiling.groups == 1, work.loads_column_scales(tiling)

    def pipeline(self, operands: tuple[Fetch, ...], opening: Block) -> Pipeline:
        in_step = (scales for block in range(self.blocks) for scales in self._scales(as_index(block)))
        copied = self.scales[: len(self.work.fetched_scales(self.tiling))]
        return Pipeline(
            fetches=(*operands, *(fetch for scales in in_step for fetch in scales.fetches())),
            body=self._step(),
            start=self._start(ZERO, value_of(self.frame.slot)) if self.is_turned else (),
            loading=(Declare(self.scales[1].registers), *self.scales[1].load_columns()) if self.loads_columns else (),
            copies=tuple(each for scales in copied for each in loops([self.block], tuple(scales.copies()))),
            opening=opening,
        )

    def clear(self) -> Block:
        """Starts each unit's accumulators from a zero that ptxas cannot prove equal to another unit's.

        Within a basic block, ptxas 13.0 overlooks that a `wgmma` changes its registers. If two units also share their
        scales, it takes their promotions for one common subexpression, and gives both units the same result.
        """
        unit, at = _Unit(*unflatten(self.unit, self.counts)), variable("at", self.partial.size)
        zero = node("intrinsic", (self.unit,), FLOAT, "distinct_zero")
        return loops([self.unit, at], (Assign((self._total(unit, at),), (zero,)),)) if self.unit is not ZERO else ()

    def _total(self, unit: _Unit, at: Scalar) -> Scalar:
        return load(self.frame.sums, self.frame.first_sum(unit.slab, unit.operand) + unit.across * extent_of(at) + at)

    def _start(self, number: Scalar, stage: Scalar) -> Block:
        """Starts the products of a stage's unit."""
        unit, part = _Unit(*unflatten(number, self.counts)), variable("part", self.terms // PRODUCT_BYTES)
        rows, columns = unit.slab * SLAB + unit.operand * self.tiling.height, unit.across * self.tiling.unit
        target, depth = load(self.partial, ZERO), unit.block * extent_of(part) + part
        product = multiply(self.frame, target, rows, (columns, self.tiling.unit), depth, less(0, part), stage)
        return (
            call("fence_operand", self.partial),
            call("wgmma_fence"),
            *loops([part], (product,)),
            call("wgmma_commit"),
        )

    def _step(self) -> Block:
        number, last = self.block * extent_of(self.unit) + self.unit, extent_of(self.block) * extent_of(self.unit) - 1
        unit, at = _Unit(*unflatten(number, self.counts)), variable("at", self.partial.size)
        total, is_last, stage = self._total(unit, at), less(last - 1, number), self.frame.stage
        body = (
            *(guarded(is_last, (AWAIT_NEXT,)) if self.is_turned else self._start(number, stage)),
            *(call("wgmma_wait<0>"), call("fence_operand", self.partial)),
            *guarded(is_last, (call("sync_warp"), RELEASE)),
            *loops([at], (Assign((total,), (apply_with_fma("add", total, self._scaled(unit, at)),)),)),
            # The compiler may sink these additions below the next unit's MMAs, and then spills both partial sums.
            *guarded(less(number, last), (call("fence_operand", self.frame.sums),)),
            *(guarded(less(number, last), self._start(number + 1, stage)) if self.is_turned else ()),
        )
        return loops([self.block], (*self._read_scales(), *loops([self.unit], body)))

    def _scales(self, block: Scalar) -> list[Fetched]:
        """The left and the right ones of a block of the step."""
        found = []
        for name, vectors in zip(("row_scales", "column_scales"), self.work.scales):
            memory = room(self.frame, vectors, name, self.blocks * self.tiling.stages)
            start = (self.frame.stage * self.blocks + block) * self.work.words(vectors, self.tiling)
            found.append(Fetched(self.frame, vectors, memory, start, block * self.terms))
        return found

    def _read_scales(self) -> Block:
        if not self.scales:
            return ()
        operand, slab, half = variable("operand", self.counts[1]), variable("slab", self.counts[2]), variable("half", 2)
        row = operand * self.tiling.height + Element(self.frame, slab, ZERO).top + half * 8 + self.frame.lane // 4
        read = Assign((self._row_scale(operand, slab, half),), (self.scales[0].at(row),))
        rows = loops([operand, slab], (For(half, ParallelType.vectorize, (read,)),))
        columns = () if self.loads_columns else (Declare(self.scales[1].registers), *self.scales[1].read_columns())
        return Declare(self.row_scales), *rows, *columns

    def _row_scale(self, operand: Scalar, slab: Scalar, half: Scalar) -> Scalar:
        return load(self.row_scales, (operand * self.tiling.slabs + slab) * 2 + half)

    def _scaled(self, unit: _Unit, at: Scalar) -> Scalar:
        if not self.scales:
            return load(self.partial, at)
        column = self.scales[1].of_column(unit.across * (self.tiling.unit // 8) + at // 4, at % 2)
        factor = apply("mul", self._row_scale(unit.operand, unit.slab, at // 2 % 2), column)
        return fusible_product(load(self.partial, at), factor)
