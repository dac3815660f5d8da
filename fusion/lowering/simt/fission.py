"""Loop fission: splits a predicated vector loop into loads, arithmetic and stores, so that arithmetic has no predicate.

Where every row begins and ends in the middle of a vector, the predicated copy of a loop runs often. Fission keeps the
arithmetic out of that copy, and lets all its loads be in flight together.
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
    """True if the loop computes and stores under a per-lane predicate, and its arithmetic is safe in masked lanes."""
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
    """The three loops, which pass values to each other through registers."""

    def in_registers(memory: Buffer, dtype: DataType) -> Scalar:
        return load(Buffer(f"{memory.name}_lanes{next(numbers)}", dtype, LOCAL, lane.args[0]), lane)

    def loop(*body: Statement) -> For:
        return For(lane, ParallelType.vectorize, body)

    loaded = {x: in_registers(x.attr, x.dtype) for x in find("load", assign.values) if x.attr.memory is not LOCAL}
    # The lanes of a reduction update one accumulator in order, so only its terms can be computed early.
    accumulators = {place for place in assign.places if lane not in place.variables}

    def is_term(x: Scalar) -> bool:
        return lane in x.variables and accumulators.isdisjoint(walk([x]))

    results: dict[Scalar, Scalar] = {}
    finished = []
    for place, value in zip(assign.places, assign.values):
        # The last cast stays with the store, where a whole vector is narrowed in pairs.
        wide = value.args[0] if value.op == "cast" and value.dtype.is_narrow else value
        early = find_outermost([wide], is_term) if place in accumulators else [wide]
        slots = {x: in_registers(place.attr, x.dtype) for x in early}
        results.update({slot: x for x, slot in slots.items()})
        finished.append(cast(Rewriter(slots)(wide), place.dtype))
    return (
        *(Declare(x.attr) for x in (*loaded.values(), *results)),
        *([loop(If(test, (Assign(tuple(loaded.values()), tuple(loaded)),)))] if loaded else []),
        loop(Assign(tuple(results), tuple(map(Rewriter(loaded), results.values())))),
        loop(If(test, (Assign(assign.places, tuple(finished)),))),
    )
