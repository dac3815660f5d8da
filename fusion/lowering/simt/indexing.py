"""Rewrites every index in terms of loop and thread indices, and turns each `read` into a `load` with an address."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter
from fusion.ir.index import flatten
from fusion.ir.scalar import ONE, ZERO, Scalar, find
from fusion.lowering.simt.kernel import Assign, BlockReduce, BlockScan, Effect, Kernel, Statement
from fusion.lowering.simt.loops import allocated_axes, computed_buffers, sized, spanned_loops
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.computes import Combiner, Scalars
from fusion.scheduler.schedule.nest import (
    IN_THREAD,
    Axis,
    Loop,
    Merge,
    Nest,
    ParallelType,
    ScheduleError,
    Split,
    Swizzle,
    Widen,
    results,
)
from fusion.scheduler.schedule.stages import Stage


def loop_index(loop: Loop, launch: Mapping[ParallelType, Scalar]) -> Scalar:
    """The variable of a loop, or the thread or block index that it is bound to."""
    return loop.axis.index if loop.binding in (*IN_THREAD, ParallelType.tma) else launch.get(loop.binding, ZERO)


def positions(nest: Nest, launch: Mapping[ParallelType, Scalar]) -> dict[Axis, Scalar]:
    """The position of an iteration on each axis of the nest. An axis whose loop was removed keeps its own index."""
    at = {loop.axis: loop_index(loop, launch) for loop in nest.loops}
    for transform in reversed(nest.transforms):
        made = [at.setdefault(axis, axis.index) for axis in results(transform)]
        match transform:
            case Split(whole, _, inner):
                at[whole] = made[0] * inner.extent + made[1]
            case Merge(outer, inner, _):
                at[outer], at[inner] = made[0] // inner.extent, made[0] % inner.extent
            case Widen(original, _, shift):
                at[original] = made[0] - shift
            case Swizzle(x, y, _, _):
                at[x], at[y] = made[0], transform.permuted(*made)
    if not any(isinstance(transform, Widen) for transform in nest.transforms):
        return at
    in_shifts = Rewriter({root.index: at[root] for root in nest.roots if root in at and root.extent is not ONE})
    return {axis: in_shifts(position) for axis, position in at.items()}


def index_accesses(kernel: Kernel) -> Kernel:
    producers = {buffer: stage for stage in kernel.schedule.stages for buffer in computed_buffers(stage)}

    def resolver(stage: Stage, roots: list[Scalar]) -> Rewriter:
        at = positions(stage.nest, kernel.launch)
        known = {axis.index: position for axis, position in at.items() if axis.extent is not ONE}
        for each in find("read", roots):
            point = tuple(map(Rewriter(known), each.args))
            producer = producers[each.attr]
            given = dict(zip(producer.nest.roots, point, strict=True)) if point else at
            known[each] = _address(each, producer, producer.nest.coordinates(given), kernel)
        return Rewriter(known)

    def resolved(stage: Stage, states: Sequence[tuple[Combiner, Scalars]]) -> tuple[tuple[Combiner, Scalars], ...]:
        resolve = resolver(stage, [place for _, state in states for place in state])
        return tuple((combiner, tuple(map(resolve, state))) for combiner, state in states)

    def visit(statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, Assign) and statement.stage is not None:
            resolve = resolver(statement.stage, [*statement.places, *statement.values])
            places, values = tuple(map(resolve, statement.places)), tuple(map(resolve, statement.values))
            statement = replace(statement, places=places, values=values)
        elif isinstance(statement, Effect) and statement.stage is not None:
            resolve = resolver(statement.stage, [])
            arguments = tuple(resolve(x) if isinstance(x, Scalar) else x for x in statement.arguments)
            statement = replace(statement, arguments=arguments)
        elif isinstance(statement, BlockReduce):
            statement = replace(statement, accumulators=resolved(statement.stage, statement.accumulators))
        elif isinstance(statement, BlockScan):
            statement = replace(statement, scans=resolved(statement.stage, statement.scans))
        yield statement

    return kernel.rewritten(visit)


def _address(access: Scalar, producer: Stage, coordinates: Mapping[Axis, Scalar], kernel: Kernel) -> Scalar:
    """The load that a `read` becomes. Raises `ScheduleError` if the value is in another thread or iteration."""
    spanned = spanned_loops(producer, access.attr)
    for loop in producer.nest.loops:
        implied = loop.axis not in spanned and loop.axis not in producer.reduced and loop.axis.extent is not ONE
        if implied and coordinates.get(loop.axis) is not loop_index(loop, kernel.launch):
            elsewhere = "iteration of a loop that it is inlined in" if loop.binding in IN_THREAD else loop.binding.name
            raise ScheduleError(
                f"{access.attr.name} is in {access.attr.memory.name} memory, but is needed at another {elsewhere} than "
                "the one that computes it: schedule it like its users, or keep it in memory that they share"
            )
    allocated = [axis for axis in allocated_axes(producer, access.attr) if axis.extent is not ONE]
    offset = flatten([coordinates[axis] for axis in allocated], [axis.extent for axis in allocated])
    return load(sized(producer, access.attr), offset)
