"""Computes what the lanes of a vector share in a choice once, before the unrolled loop over them.

The C++ compiler does that for most values. But it leaves a load in each copy of the `?:` that it stands in, along with
all that follows from it, such as the weight of a row that a loss may ignore. A load carries its own guard, so it is
safe outside its choice.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import TRUE, ZERO, Scalar, find_outermost, walk
from fusion.lowering.simt.kernel import Assign, Block, Declare, For, Kernel, Statement
from fusion.scheduler.schedule.buffers import GLOBAL, Buffer, buffers_in, load
from fusion.scheduler.schedule.computes import Scalars
from fusion.scheduler.schedule.nest import ParallelType


def hoist_choices(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(statement: Statement) -> Block:
        match statement:
            case For(lane, ParallelType.unroll, [Assign(places, values) as assign]):
                written = {place.attr for place in places}
                choices = _shared_by_lanes(values, lane)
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


def _shared_by_lanes(values: Scalars, lane: Scalar) -> list[Scalar]:
    """The largest values that load from global memory, are the same for all lanes, and are a choice or part of one."""
    loading: set[Scalar] = set()
    for x in walk(values):
        if (x.op == "load" and x.attr.memory is GLOBAL) or loading.intersection(x.args):
            loading.add(x)
    branches = [x for x in loading if x.op == "load" and lane not in x.variables and x.args[1] is not TRUE]
    for x in walk(values):
        if x.op == "where" and loading.intersection(x.args[1:]):
            branches += x.args[1:] if lane in x.variables else [x]
    shared = set(find_outermost(branches, lambda x: x in loading and lane not in x.variables))
    return find_outermost(values, shared.__contains__)
