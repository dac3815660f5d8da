"""Reduces runs of a tile's columns, as for the scales of a quantised result, before the rest of the epilogue.

A run lies in four lanes. What the later stores compute again from the same registers, the compiler keeps.
"""

from __future__ import annotations

from dataclasses import replace

from fusion.ir.index import less
from fusion.ir.scalar import variable
from fusion.lowering.kernel import Assign, Block, Declare, Epilogue, For, Kernel, loops
from fusion.lowering.matmul.elements import OCTET, Element, across_row
from fusion.lowering.matmul.frame import Frame
from fusion.scheduler.nest import ParallelType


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
    leads = less(frame.lane % 4, 1)
    for store in blocks.stores:
        body += loops([half], first.write(store, first.restate()(store.value), leads))
    declared = (Declare(first.total(each.buffers[0]).attr) for each in blocks.totals)
    reduction = *declared, *loops([run, slab], body)
    return kernel.rewritten(lambda each: (*reduction, each) if isinstance(each, Epilogue) else (each,))
