"""Splits a guarded vector loop into loads, arithmetic and stores, so that only the loads and the stores need guards.

Where every row begins and ends inside a vector, the guarded copy is no longer rare. This keeps the arithmetic out of
it, and lets its loads all be in flight together.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fusion.ir.arithmetic import Rewriter, cast
from fusion.ir.dtypes import DataType
from fusion.ir.scalar import Scalar, find, find_outermost, walk
from fusion.lowering.simt.kernel import Assign, Block, Declare, For, If, Kernel, Statement
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, Buffer, load
from fusion.scheduler.schedule.intrinsics import can_trap
from fusion.scheduler.schedule.nest import ParallelType


def split_ragged_vectors(kernel: Kernel) -> Kernel:
    numbers = itertools.count()

    def visit(statement: Statement) -> Block:
        match statement:
            case For(lane, ParallelType.vectorize, [If(test, [assign], ())]):
                if isinstance(assign, Assign) and _pays(lane, test, assign):
                    return _split(lane, test, assign, numbers)
        return (statement,)

    return kernel.rewritten(visit) if kernel.schedule.ragged else kernel


def _pays(lane: Scalar, test: Scalar, assign: Assign) -> bool:
    loads = [x for x in find("load", assign.values) if x.attr.memory is not LOCAL]
    computes = any(value.op != "load" for value in assign.values)
    stores = any(place.attr.memory is GLOBAL for place in assign.places)
    return (
        lane in test.variables
        and stores
        and computes
        and not can_trap([*assign.places, *assign.values])
        and not find("load", (a for x in loads for a in x.args))
    )


def _split(lane: Scalar, test: Scalar, assign: Assign, numbers: Iterator[int]) -> Block:
    def staged(memory: Buffer, dtype: DataType) -> Scalar:
        return load(Buffer(f"{memory.name}_lanes{next(numbers)}", dtype, LOCAL, lane.args[0]), lane)

    def loop(*body: Statement) -> For:
        return For(lane, ParallelType.vectorize, body)

    loaded = {x: staged(x.attr, x.dtype) for x in find("load", assign.values) if x.attr.memory is not LOCAL}
    # Each lane joins a total that the lane before it has changed, so of a reduction only the terms can be done ahead.
    totals = {place for place in assign.places if lane not in place.variables}

    def is_term(x: Scalar) -> bool:
        return lane in x.variables and totals.isdisjoint(walk([x]))

    results: dict[Scalar, Scalar] = {}
    finished = []
    for place, value in zip(assign.places, assign.values):
        # The last cast stays with the store, where a whole vector is narrowed in pairs.
        wide = value.args[0] if value.op == "cast" and value.dtype.is_narrow else value
        ahead = find_outermost([wide], is_term) if place in totals else [wide]
        slots = {x: staged(place.attr, x.dtype) for x in ahead}
        results.update({slot: x for x, slot in slots.items()})
        finished.append(cast(Rewriter(slots)(wide), place.dtype))
    return (
        *(Declare(x.attr) for x in (*loaded.values(), *results)),
        *([loop(If(test, (Assign(tuple(loaded.values()), tuple(loaded)),)))] if loaded else []),
        loop(Assign(tuple(results), tuple(map(Rewriter(loaded), results.values())))),
        loop(If(test, (Assign(assign.places, tuple(finished)),))),
    )
