"""Sums the rows of the left operand, as for a norm's statistics, from the stages that the products read anyway."""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.arithmetic import all_of, substitute
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, as_index, variable
from fusion.lowering.matmul.elements import Element, across_row
from fusion.lowering.matmul.frame import Frame, call
from fusion.lowering.matmul.tiles import operand_row
from fusion.lowering.simt.kernel import Assign, Block, Declare, Epilogue, Kernel, Pipeline, Statement, loops
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, load
from fusion.scheduler.schedule.intrinsics import apply_with_fma


def sum_rows(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    work, sums = frame.work, frame.work.row_sums
    if sums is None:
        return kernel
    slab, half, at = variable("slab", frame.tiling.slabs), variable("half", 2), variable("at", work.step // 2)
    fragment, own = Buffer("terms", work.dtype, LOCAL, as_index(work.step // 2)), Element(frame, slab, ZERO, half)

    running = tuple(replace(own, half=at // 2 % 2).row_sum(number) for number in range(len(sums.totals)))
    terms = (substitute(each.values[0], {work.contraction.left[0]: load(fragment, at)}) for each in sums.totals)
    get = call("load_fragment<false>", fragment, frame.operands, operand_row(frame, own.top), frame.lane)
    add = Assign(running, tuple(apply_with_fma("add", total, term) for total, term in zip(running, terms)))
    step = *loops([slab], (Declare(fragment), get, *loops([at], (add,)))), call("sync_warp")

    totals = tuple(map(own.row_sum, range(len(sums.totals))))
    leads = all_of((less(frame.lane % 4, 1), less(frame.origin[work.columns], 1)))
    writes = (statement for x in sums.stores for statement in own.write(x, own.restate()(x.value), leads))
    end = loops([slab, half], (Assign(totals, tuple(across_row("sum", total) for total in totals)), *writes))

    def fill_in(statement: Statement) -> Block:
        if isinstance(statement, Pipeline):
            return (replace(statement, reading=step),)
        return (*end, statement) if isinstance(statement, Epilogue) else (statement,)

    return kernel.rewritten(fill_in)
