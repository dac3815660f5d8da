"""Reduces runs of a tile's columns, as for the scales of a quantised result, before the rest of the epilogue.

A run lies in four lanes. What the later stores compute again from the same registers, the compiler keeps.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.arithmetic import apply
from fusion.ir.index import less
from fusion.ir.scalar import ZERO, Scalar, as_index, variable
from fusion.lowering.kernel import Assign, Block, Declare, Epilogue, For, Kernel, Statement, loops
from fusion.lowering.matmul.elements import OCTET, Element, across_row
from fusion.lowering.matmul.frame import Frame, value_of
from fusion.scheduler.formulas import Blocks
from fusion.scheduler.nest import ParallelType
from fusion.scheduler.schedule import Buffer, read


def reduce_runs(kernel: Kernel) -> Kernel:
    frame = Frame.of(kernel)
    if (blocks := frame.work.blocks) is None:
        return kernel
    slab, run = variable("slab", frame.tiling.slabs), variable("run", frame.tiling.width // blocks.width)
    octet, half, second = variable("octet", blocks.width // OCTET), variable("half", 2), variable("second", 2)
    first = Element(frame, slab, run * (blocks.width // OCTET), half)
    element = replace(first, octet=first.octet + octet, second=second)
    body: Block = ()
    for each in blocks.totals:
        total = first.total(each.buffers[0])
        add = Assign((total,), each.combiner.join((total,), tuple(map(element.restate(), each.values))))
        joined = across_row(each.combiner.reductions[0], total)
        body += (
            *loops([half], (Assign((total,), each.combiner.identity([total.dtype])),)),
            *loops([octet, half], (For(second, ParallelType.vectorize, (add,)),)),
            *loops([half], (Assign((total,), (joined,)),)),
        )
    declared = (Declare(first.total(each.buffers[0]).attr) for each in blocks.totals)
    reduction = *declared, *loops([run, slab], body), *_stores(frame, blocks)
    return kernel.rewritten(lambda each: (*reduction, each) if isinstance(each, Epilogue) else (each,))


def _stores(frame: Frame, blocks: Blocks) -> Block:
    """The lanes of a row all have its totals, so each stores another: for either half, and for either of two runs."""
    runs, octets, lane = frame.tiling.width // blocks.width, blocks.width // OCTET, frame.lane % 4
    together = 2 - runs % 2
    slab, lap = variable("slab", frame.tiling.slabs), variable("lap", runs // together)

    def of_lane(lane: Scalar) -> Element:
        return Element(frame, slab, (lap * together + lane // 2 % together) * octets, lane % 2)

    def own(buffer: Buffer) -> Scalar:
        total = of_lane(ZERO).total(buffer)
        for other in map(as_index, range(1, 2 * together)):
            total = apply("where", less(lane, other), total, of_lane(other).total(buffer))
        return total

    element, body = of_lane(lane), list[Statement]()
    restate = element.restate({read(each.buffers[0]): own(each.buffers[0]) for each in blocks.totals})
    for number, store in enumerate(blocks.stores):
        result = Buffer(f"run_result{number}", store.value.dtype)
        body += Declare(result), Assign((value_of(result),), (restate(store.value),))
        body += element.write(store, value_of(result), less(lane, 2 * together))
    return loops([lap, slab], tuple(body))
