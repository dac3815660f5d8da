"""Builds one tree of loops from the stages. A loop that is bound to threads or blocks becomes a launch dimension."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import networkx as nx

from fusion.ir import index
from fusion.ir.scalar import ONE, Scalar, as_index, variable
from fusion.lowering.simt.kernel import (
    Assign,
    Block,
    BlockReduce,
    BlockScan,
    Declare,
    Effect,
    For,
    Kernel,
    Statement,
    loops,
)
from fusion.scheduler.device import MAX_THREADS
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, buffers_in, load, read
from fusion.scheduler.schedule.computes import Accumulate, Prefetch, PrefixScan, Store, expressions, targets
from fusion.scheduler.schedule.nest import BLOCKS, IN_THREAD, THREADS, Axis, Loop, ParallelType, ScheduleError
from fusion.scheduler.schedule.stages import Schedule, Stage

_INDEX_NAMES = dict(zip((*THREADS, *BLOCKS), ("tx", "ty", "tz", "rank", "bx", "by", "bz"), strict=True))


def build_loops(schedule: Schedule) -> Kernel:
    launch = _launch(schedule.stages)
    return Kernel(schedule, tuple(_Builder(schedule.stages).block(range(len(schedule.stages)), depth=0)), launch)


def _launch(stages: Sequence[Stage]) -> dict[ParallelType, Scalar]:
    """The index variable of each launch dimension. A dimension is as wide as the widest axis that is bound to it."""
    for stage in stages:
        bindings = [loop.binding for loop in stage.nest.loops if loop.binding not in (*IN_THREAD, ParallelType.tma)]
        for binding in bindings:
            if binding not in _INDEX_NAMES:
                raise ScheduleError(f"ParallelType.{binding.name} cannot be used in a single kernel")
            if bindings.count(binding) > 1:
                raise ScheduleError(f"two axes of one tensor are bound to {binding.name}")
    launch = {}
    for dimension, name in _INDEX_NAMES.items():
        extents = (axis.extent for stage in stages for axis in stage.nest.bound_to(dimension))
        if (widest := functools.reduce(index.maximum, extents, ONE)) is not ONE:
            launch[dimension] = variable(name, widest)
    threads = [launch[dimension].args[0].value if dimension in launch else 1 for dimension in THREADS]
    if threads[0] * threads[1] * threads[2] > MAX_THREADS or threads[2] > 64:
        raise ScheduleError(f"a block of {threads} threads is too large: at most {MAX_THREADS} fit, and 64 along z")
    return launch


def compute_at_depth(stage: Stage) -> int:
    """The number of loops in the tree that the stage shares with its readers."""
    return len(set(stage.nest.own_loops).intersection(stage.nest.loops[: stage.position]))


def spanned_loops(stage: Stage, buffer: Buffer) -> list[Axis]:
    """The loops that a stage's buffer spans: its unshared ones, and unless it is in registers its threads and boxes."""
    private = stage.nest.own_loops[compute_at_depth(stage) :]
    spread = () if buffer.memory is LOCAL else (*THREADS, ParallelType.tma)
    spanned = (loop for loop in stage.nest.loops if loop in private or loop.binding in spread)
    return [loop.axis for loop in spanned if loop.axis not in stage.reduced]


def allocated_axes(stage: Stage, buffer: Buffer) -> list[Axis]:
    """The dims of a stage's buffer, outermost first. Of an axis of its allocation, only the spanned parts count."""
    spanned, nest = spanned_loops(stage, buffer), stage.nest

    def parts(axis: Axis) -> list[Axis]:
        if nest.covers(axis) and nest.descendants(axis).issubset(spanned):
            return [axis]
        return [part for child in nest.children(axis) for part in parts(child)]

    return list(dict.fromkeys(part for axis in stage.allocation for part in parts(axis))) or spanned


def sized(stage: Stage, buffer: Buffer) -> Buffer:
    """The stage's buffer with its size filled in. Raises `ScheduleError` if it is too large."""
    size = index.maximum(index.product(axis.extent for axis in allocated_axes(stage, buffer)), ONE)
    if size.value * buffer.dtype.itemsize > stage.max_buffer_bytes:
        raise ScheduleError(
            f"{size} elements of {buffer.name} do not fit {buffer.memory.name} memory: inline it deeper"
        )
    return replace(buffer, size=size)


def computed_buffers(stage: Stage) -> list[Buffer]:
    """The buffers that the stage computes for later stages to `read`."""
    return [buffer for compute in stage.computes if not isinstance(compute, Store) for buffer in targets(compute)]


class _Builder:
    """Nests the stages' loops, merging each producer's outer loops with those of its readers."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.flow: nx.DiGraph[int] = nx.DiGraph()
        """The stages by number, with an edge from each producer to each of its readers."""
        self.flow.add_nodes_from(range(len(stages)))
        producer: dict[Buffer, int] = {}
        self.inputs = [buffers_in(expressions(stage.computes)) for stage in stages]
        for number, stage in enumerate(stages):
            self.flow.add_edges_from((producer[buffer], number) for buffer in self.inputs[number] if buffer in producer)
            producer.update((buffer, number) for compute in stage.computes for buffer in targets(compute))
            # A prefetch shares loops with the loads that it runs ahead of.
            producer.update((compute.buffer, number) for compute in stage.computes if isinstance(compute, Prefetch))
        self.packed = {buffer: stage for stage in stages if stage.keep_packed for buffer in computed_buffers(stage)}
        self.unpacked: set[Buffer] = set()

    def block(self, members: Sequence[int], depth: int) -> Iterator[Statement]:
        """The statements of the stages numbered `members`, inside the `depth` loops that they all share."""
        for group in self._loop_sharers(members, depth):
            stages = [self.stages[number] for number in group]
            for stage in stages:
                if compute_at_depth(stage) == depth:
                    registers = (buffer for buffer in computed_buffers(stage) if buffer.memory is LOCAL)
                    yield from (Declare(sized(stage, buffer)) for buffer in registers)
            if len(group) == 1:
                yield from self._keep_packed(group[0], depth)
            starting = [stage for stage in stages if _accumulates(stage) and _first_reduced(stage) == depth]
            for stage in starting:
                yield from _initialize(stage, depth)
            scanning = [stage for stage in stages if stage.scanned and compute_at_depth(stage) == depth]
            for stage in scanning:
                yield from _initialize_scans(stage, depth)
            if len(group) == 1 and len(stages[0].nest.own_loops) == depth:
                yield from _body(stages[0])
            else:
                loop = _common_loop(stages, depth)
                yield For(loop.axis.index, loop.binding, tuple(self.block(group, depth + 1)))
            for stage in starting:
                yield from _block_reduce(stage, depth)
            yield from map(_block_scan, scanning)

    def _loop_sharers(self, members: Sequence[int], depth: int) -> list[list[int]]:
        """The sets of stages that share their next loop, in dependency order."""
        flow = self.flow.subgraph(members)
        sharing = nx.utils.UnionFind(members)
        for producer, reader in flow.edges:
            if compute_at_depth(self.stages[producer]) > depth:
                sharing.union(producer, reader)
        groups = {sharing[min(group)]: sorted(group) for group in sharing.to_sets()}
        order: nx.DiGraph[int] = nx.DiGraph()
        order.add_nodes_from(groups)
        order.add_edges_from(
            (sharing[a], sharing[b]) for a, b in flow.edges if sharing[a] != sharing[b] or self._reduces_loop(a, depth)
        )
        if not nx.is_directed_acyclic_graph(order):
            raise ScheduleError("a tensor is inlined into a loop that must finish before one of its users can start")
        return [
            groups[leader] for leader in nx.lexicographical_topological_sort(order, key=lambda each: groups[each][0])
        ]

    def _reduces_loop(self, number: int, depth: int) -> bool:
        stage = self.stages[number]
        return any(loop.axis in stage.reduced for loop in stage.nest.own_loops[depth : depth + 1])

    def _keep_packed(self, number: int, depth: int) -> Iterator[Statement]:
        """Before a stage reads packed values again, stops the compiler from reusing the copies that it widened.

        Otherwise it would hold those FP32 copies in registers from one row pass to the next.
        """
        for buffer in self.inputs[number]:
            if (producer := self.packed.get(buffer)) and buffer.dtype.itemsize < 4:
                repeated = buffer in self.unpacked or depth > compute_at_depth(producer)
                if repeated and sized(producer, buffer).size is not ONE:
                    yield Effect("keep_packed", (sized(producer, buffer),))
                self.unpacked.add(buffer)
        self.inputs[number] = []


def _common_loop(stages: Sequence[Stage], depth: int) -> Loop:
    candidates = {tuple(stage.nest.own_loops[depth : depth + 1]) for stage in stages}
    if len(candidates) > 1:
        raise ScheduleError("tensors are inlined into one loop, but their axes at that position differ")
    ((loop,),) = candidates
    if loop.binding is not ParallelType.serial and not loop.axis.extent.is_constant:
        raise ScheduleError(f"ParallelType.{loop.binding.name} needs an axis of constant extent: split it first")
    return loop


def _accumulates(stage: Stage) -> list[Accumulate]:
    return [compute for compute in stage.computes if isinstance(compute, Accumulate)]


def _first_reduced(stage: Stage) -> int:
    """The depth of the stage's outermost reduced loop, which is where its accumulators are initialised."""
    own = stage.nest.own_loops
    return next((depth for depth, loop in enumerate(own) if loop.axis in stage.reduced), len(own))


def _result_indices(stage: Stage, depth: int) -> tuple[Scalar, ...]:
    """The indices of the stage's loops from `depth` on that are not reduced."""
    return tuple(loop.axis.index for loop in stage.nest.own_loops[depth:] if loop.axis not in stage.reduced)


def _initialize(stage: Stage, depth: int) -> Block:
    """Sets the stage's accumulators to the identity."""
    if depth < compute_at_depth(stage):
        raise ScheduleError("a reduction is inlined into a loop that it reduces")
    reductions = _accumulates(stage)
    places = tuple(read(buffer) for reduction in reductions for buffer in reduction.buffers)
    values = tuple(x for each in reductions for x in each.combiner.identity(buffer.dtype for buffer in each.buffers))
    return loops(_result_indices(stage, depth), (Assign(places, values, stage, initializes=True),))


def _prefixes(stage: Stage) -> list[PrefixScan]:
    return [compute for compute in stage.computes if isinstance(compute, PrefixScan)]


def _initialize_scans(stage: Stage, depth: int) -> Block:
    """Fills the stage's scan buffers with the identity, which elements outside the row then keep."""
    places = tuple(read(buffer) for each in _prefixes(stage) for buffer in each.buffers)
    values = tuple(x for each in _prefixes(stage) for x in each.combiner.identity(x.dtype for x in each.buffers))
    return loops(_result_indices(stage, depth), (Assign(places, values, stage, initializes=True),))


def _block_scan(stage: Stage) -> BlockScan:
    scans = tuple((each.combiner, tuple(map(read, (*each.buffers, *each.carry)))) for each in _prefixes(stage))
    return BlockScan(scans, stage)


def _body(stage: Stage) -> Iterator[Statement]:
    """The statements in the stage's innermost loop."""
    places: list[Scalar] = []
    values: list[Scalar] = []
    for compute in stage.computes:
        match compute:
            case Prefetch(buffer, offset, count):
                yield Effect(
                    "prefetch",
                    (buffer, offset, as_index(count), as_index(buffer.misalignment), buffer.size),
                    stage=stage,
                )
            case Accumulate(buffers, terms, combiner):
                places += map(read, buffers)
                values += combiner.combine(tuple(map(read, buffers)), terms)
            case PrefixScan(buffers, terms):
                places += map(read, buffers)
                values += terms
            case Store(buffer, offset, value):
                places.append(load(buffer, offset))
                values.append(value)
            case _:
                places.append(read(compute.buffer))
                values.append(compute.value)
    if places:
        yield Assign(tuple(places), tuple(values), stage)


def _block_reduce(stage: Stage, depth: int) -> Iterator[Statement]:
    """A `BlockReduce`, if the stage reduces an axis that is bound to threads or to a cluster."""
    across = [loop.binding for loop in stage.nest.loops if loop.axis in stage.reduced and loop.binding not in IN_THREAD]
    if grid := [binding.name for binding in across if binding not in (*THREADS, ParallelType.cluster)]:
        raise ScheduleError(
            f"a reduced axis is bound to {grid[0]}, but the blocks of one kernel cannot reduce together"
        )
    if across:
        accumulators = tuple((each.combiner, tuple(map(read, each.buffers))) for each in _accumulates(stage))
        yield BlockReduce(accumulators, _result_indices(stage, depth), stage)
