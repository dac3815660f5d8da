"""Joins the partial sums of blocks that have split K, through their shared memory and in a fixed order."""

from __future__ import annotations

from fusion.ir.arithmetic import apply
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, as_index, variable
from fusion.lowering.matmul.frame import Frame, call
from fusion.lowering.simt.kernel import CLUSTER_BARRIER, Assign, Block, Epilogue, For, If, Kernel, Statement, loops
from fusion.scheduler.access import round_up
from fusion.scheduler.device import WARP
from fusion.scheduler.schedule.buffers import SHARED, Buffer, load
from fusion.scheduler.schedule.nest import ParallelType

VECTOR = 4


def join_splits(kernel: Kernel) -> Kernel:
    """The warps are dealt out to the blocks. All send their sums to their own block, which alone goes on with them."""
    frame = Frame.of(kernel)
    splits, count = frame.tiling.splits, frame.work.sums(frame.tiling)
    if splits == 1:
        return kernel
    size = as_index(round_up(frame.tiling.warps, splits) * WARP * count)
    partials = Buffer("partials", DataType.Float, SHARED, size, overlays=frame.operands)
    vector, element = variable("vector", count // VECTOR), variable("element", VECTOR)
    owner, own = frame.warp % splits, load(frame.sums, vector * VECTOR + element)

    def place(sender: Scalar) -> Scalar:
        return ((frame.warp // splits * splits + sender) * count + vector * VECTOR) * WARP + frame.lane * VECTOR

    def for_each_sum(value: Scalar) -> Block:
        return loops([vector], (For(element, ParallelType.vectorize, (Assign((own,), (value,)),)),))

    def join(statement: Statement) -> Block:
        if not isinstance(statement, Epilogue):
            return (statement,)
        send = loops(
            [vector], (call("send_accumulators", partials, place(frame.rank), owner, frame.sums, vector * VECTOR),)
        )
        later = variable("later", splits - 1)
        add = for_each_sum(apply("add", own, load(partials, place(later + 1) + element)))
        total = *for_each_sum(load(partials, place(as_index(0)) + element)), *loops([later], add, ParallelType.serial)
        # The first barrier frees the operands' memory.
        return *CLUSTER_BARRIER, *send, *CLUSTER_BARRIER, If(apply("eq", owner, frame.rank), (*total, statement))

    return kernel.rewritten(join)
