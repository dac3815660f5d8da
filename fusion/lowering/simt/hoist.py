"""Computes a choice that is the same for all the lanes of a vector once, before the unrolled loop over them.

The C++ compiler does that for most values. But it leaves a load in each copy of the `?:` that it stands in, along with
all that follows from it, such as the weight of a row that a loss may ignore.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import TRUE, ZERO, Scalar, find, find_outermost
from fusion.lowering.simt.kernel import Assign, Block, Declare, For, Kernel, Statement
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, buffers_in, load
from fusion.scheduler.schedule.nest import ParallelType


def hoist_choices(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(statement: Statement) -> Block:
        match statement:
            case For(lane, ParallelType.unroll, [Assign(places, values) as assign]):
                written = {place.attr for place in places}
                choices = find_outermost(values, lambda x: lane not in x.variables and _loads_in_a_branch(x))
                hoisted = {
                    x: load(Buffer(f"choice{next(numbers)}", x.dtype), ZERO)
                    for x in choices
                    if x.dtype is not DataType.Index and written.isdisjoint(buffers_in([x]))
                }
                if hoisted:
                    body = replace(assign, values=tuple(map(Rewriter(hoisted), values)))
                    declarations = (Declare(each.attr) for each in hoisted.values())
                    return *declarations, Assign((*hoisted.values(),), (*hoisted,)), replace(statement, body=(body,))
        return (statement,)

    return kernel.rewritten(visit)


def _loads_in_a_branch(x: Scalar) -> bool:
    """Whether `x` is a choice with a load from global memory in an arm, or is such a load under a guard."""
    if x.op == "where":
        return any(each.attr.memory is GLOBAL for each in find("load", x.args[1:]))
    return x.op == "load" and x.attr.memory is GLOBAL and x.args[1] is not TRUE
