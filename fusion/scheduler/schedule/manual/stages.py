"""Turns a manual schedule into stages, the same data that the automatic schedulers produce."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import networkx as nx

from fusion.ir.arithmetic import Rewriter, apply, symbols
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.index import dot
from fusion.ir.layout import Layouts
from fusion.ir.movement import Index
from fusion.ir.scalar import TRUE, ZERO, Scalar, as_index
from fusion.ir.tensor import Input, Reduce, Tensor
from fusion.scheduler.formulas import Interface
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, SHARED, Buffer, buffers_in, load, read
from fusion.scheduler.schedule.computes import Accumulate, Combiner, Define, Store, expressions, targets
from fusion.scheduler.schedule.manual.grid_reductions import Draft, cut_at_grid_reductions
from fusion.scheduler.schedule.manual.tensors import ManualSchedule, Placement
from fusion.scheduler.schedule.nest import IN_THREAD, THREADS, Axis, Loop, Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.tma import SWIZZLE_ALIGNMENT


@dataclass(frozen=True)
class ManualKernels:
    """The schedules of a manual schedule's kernels, in launch order. A reduction across the grid ends a kernel."""

    schedules: tuple[Schedule, ...]


def write_stages(
    manual: ManualSchedule,
    graph: Graph,
    layouts: Layouts,
    values: Mapping[Tensor, Tensor],
    extents: Mapping[Scalar, Scalar],
    sizes: Evaluator,
) -> tuple[ManualKernels, Interface]:
    """The kernels of a manual schedule, and what their names stand for.

    `values` and `extents` map the tensors and sizes of the declared graph to those of the specialised `graph`, whose
    outputs are copies.
    """
    draft = itertools.chain(*_kernels(_Writer(manual, graph, layouts, values, extents).stages()))
    # The size of a block, and of every buffer in registers or shared memory, must be known to the compiler.
    needed = {found for stage in draft for axis in _sizing_axes(stage) for found in symbols(axis.extent)}
    pin = Rewriter({each: as_index(sizes(each)) for each in needed})
    writer = _Writer(manual, graph, layouts, values, {stand_in: pin(extent) for stand_in, extent in extents.items()})
    rename = writer.interface.size

    def renamed(axis: Axis) -> Axis:
        return Axis(axis.name, rename(axis.extent))

    def with_new_names(stage: Stage, wanted: frozenset[Axis]) -> Draft:
        stage = replace(
            stage,
            nest=stage.nest.resized(renamed),
            computes=tuple(compute.map(rename) for compute in stage.computes),
            reduced=frozenset(map(renamed, stage.reduced)),
            allocation=tuple(map(renamed, stage.allocation)),
        )
        return stage, frozenset(map(renamed, wanted))

    kernels = _kernels([with_new_names(*each) for each in writer.stages()])
    schedules = tuple(Schedule(stages, "as scheduled by hand", is_manual=True) for stages in kernels)
    return ManualKernels(schedules), writer.interface


def _kernels(written: list[Draft]) -> list[tuple[Stage, ...]]:
    return [stages for drafts in cut_at_grid_reductions(written) if (stages := tuple(_inlined(drafts)))]


def _sizing_axes(stage: Stage) -> Iterator[Axis]:
    """The axes whose extents must be constants: those of threads, boxes, unrolled loops and of the stage's buffer."""
    has_buffer = not isinstance(stage.computes[0], Store)
    for position, loop in enumerate(stage.nest.loops):
        if loop.binding is ParallelType.serial:
            if has_buffer and position >= stage.position and loop.axis not in stage.reduced:
                yield loop.axis
        elif loop.binding in (*THREADS, *IN_THREAD, ParallelType.cluster, ParallelType.tma):
            yield loop.axis


class _Writer:
    """Writes a stage for each placement that needs one, and a store for each output."""

    def __init__(
        self,
        manual: ManualSchedule,
        graph: Graph,
        layouts: Layouts,
        values: Mapping[Tensor, Tensor],
        extents: Mapping[Scalar, Scalar],
    ) -> None:
        self.manual, self.graph, self.layouts, self.values = manual, graph, layouts, values
        self.interface = Interface()
        self.inliner = Inliner(self._leaf, self.interface.argument, budget=float("inf"))
        self.provider = {values[x]: placement for x, placement in manual.provider.items() if x in values}
        self.own = {values[x]: placement for x, placement in manual.own.items() if x in values}
        fit = Rewriter(extents)
        self.axis = functools.cache(lambda axis: Axis(axis.name, fit(axis.extent)))
        self.buffers: dict[Placement, Buffer] = {}
        self.written: list[Draft] = []

    def stages(self) -> list[Draft]:
        order = {x: number for number, x in enumerate(self.graph.nodes)}
        needed = (each for each in self.manual.placements if each.value in self.values)
        # TMA's loads come first, so that they are all in flight together.
        for placement in sorted(needed, key=lambda each: (not _is_tma_load(each), order[self.values[each.value]])):
            self._stage(placement)
        for output in self.graph.outputs:
            placement = self.own[output.value.source]
            index, layout = self._index(placement), self.layouts[output.value]
            store = Store(
                self.interface.buffer("out", output.value, layout),
                dot(index, layout.strides),
                self._at(placement, index),
            )
            self.written.append((Stage(self._nest(placement).without(self._reduced(placement)), (store,)), frozenset()))
        return self.written

    def _nest(self, placement: Placement) -> Nest:
        return placement.nest.resized(self.axis)

    def _reduced(self, placement: Placement) -> frozenset[Axis]:
        return frozenset(map(self.axis, placement.reduced))

    def _index(self, placement: Placement) -> Index:
        return tuple(self.axis(axis).index for axis in placement.dims)

    def _stage(self, placement: Placement) -> None:
        """Writes a placement's stage. An input has none, nor has an output unless it is a reduction."""
        if placement in self.buffers:
            return
        if placement.source is not None:
            self._stage(placement.source)
        if placement.memory is GLOBAL and not placement.reduces:
            return
        x, nest, reduced = self.values[placement.value], self._nest(placement), self._reduced(placement)
        buffer, allocation = self._buffer(placement), tuple(map(self.axis, placement.allocation))
        allocation = allocation if buffer.memory is SHARED else ()  # Registers have no order.
        # An output's store runs in the same loops as its reduction.
        inlined = frozenset(nest.axes if placement.memory is GLOBAL else map(self.axis, placement.inlined))
        if isinstance(x, Reduce) and placement.reduces:
            # Threads accumulate in registers, wherever the result then lives.
            accumulator = buffer if buffer.memory is LOCAL else Buffer(f"{buffer.name}_accumulator", x.dtype)
            stage = Stage(nest, (Accumulate((accumulator,), (self._term(placement, x),), Combiner((x.op,))),), reduced)
            self.written.append((stage, inlined if accumulator is buffer else frozenset(nest.axes)))
            if accumulator is not buffer:
                stage = Stage(nest.without(reduced), (Define(buffer, read(accumulator)),), allocation=allocation)
                self.written.append((stage, inlined))
        else:
            value = self._computed(placement, self._index(placement))
            self.written.append((Stage(nest, (Define(buffer, value),), allocation=allocation), inlined))
        self.buffers[placement] = buffer

    def _buffer(self, placement: Placement) -> Buffer:
        """A new buffer for the placement. One that TMA writes or reads is aligned for any swizzle."""
        memory = LOCAL if placement.memory is GLOBAL else placement.memory
        buffer = Buffer(f"tensor{len(self.buffers)}", self.values[placement.value].dtype, memory)
        holds_boxes = any(each.by_tma and placement in (each, each.source) for each in self.manual.placements)
        return replace(buffer, alignment=SWIZZLE_ALIGNMENT) if holds_boxes else buffer

    def _term(self, placement: Placement, x: Reduce) -> Scalar:
        """What a reduction accumulates at each point: an element of its operand, or an `rfactor`'s partial result."""
        if placement.source is not None:
            return self._at(placement.source, self._index(placement))
        return self.inliner.element(x.source, tuple(axis.index for axis in self._nest(placement).roots))

    def _computed(self, placement: Placement, index: Index, guard: Scalar = TRUE) -> Scalar:
        """The expression that computes a placement's element at `index`."""
        x = self.values[placement.value]
        if placement.source is not None:
            return self._at(placement.source, index, guard)
        return self._load(x, index, guard) if isinstance(x, Input) else self.inliner.definition(x, index, guard)

    def _at(self, placement: Placement, index: Index, guard: Scalar = TRUE) -> Scalar:
        """A placement's element at `index`: read from its buffer if it has one, and otherwise computed in place."""
        if placement not in self.buffers:
            return self._computed(placement, index, guard)
        if index == self._index(placement):
            return read(self.buffers[placement])
        # Where the guard is false the index may be out of range, and any element will do.
        given = {
            axis: apply("where", guard, position, ZERO) for axis, position in zip(placement.dims, index, strict=True)
        }
        return read(self.buffers[placement], *(given.get(root, ZERO) for root in placement.nest.roots))

    def _load(self, x: Tensor, index: Index, guard: Scalar) -> Scalar:
        layout = self.layouts[x]
        return load(self.interface.buffer("in", x, layout), dot(index, layout.strides), guard)

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        if x in self.provider:
            return self._at(self.provider[x], index, guard)
        return self._load(x, index, guard) if isinstance(x, Input) else None


def _is_tma_load(placement: Placement) -> bool:
    return placement.by_tma and placement.memory is SHARED


def _inlined(written: list[Draft]) -> list[Stage]:
    """Gives each stage the deepest compute-at position that was asked for and that all its readers allow."""
    done: dict[int, Stage] = {}
    depths: dict[int, int] = {}
    flow: nx.DiGraph[int] = nx.DiGraph()
    for number, (stage, wanted) in reversed(list(enumerate(written))):
        (compute,) = stage.computes
        readers = {n: each.nest for n, each in done.items() if _reads(each, targets(compute))}
        if not readers and not isinstance(compute, Store):
            continue
        flow.add_edges_from((number, reader) for reader in readers)
        nest, position, depths[number] = _spread_like(stage, wanted, readers.values()), 0, 0
        for loop in nest.own_loops:
            shared = _shared_loop(loop, depths[number], readers.values())
            deeper = depths | {number: depths[number] + 1}
            if shared is None or loop.axis not in wanted - stage.reduced or not _can_run(flow, deeper, depths[number]):
                break
            position, depths = nest.axes.index(loop.axis) + 1, deeper
            nest = nest.bind(position - 1, shared.binding)
        done[number] = replace(stage, nest=nest, position=position)
    return list(done.values())[::-1]


def _reads(stage: Stage, buffers: Iterable[Buffer]) -> bool:
    return not set(buffers).isdisjoint(buffers_in(expressions(stage.computes)))


def _spread_like(stage: Stage, wanted: frozenset[Axis], readers: Iterable[Nest]) -> Nest:
    """The stage's nest, with each loop that it should share bound to the same threads or blocks as its readers'."""
    unspread = (*IN_THREAD, ParallelType.tma)
    spread = {loop.axis: loop.binding for reader in readers for loop in reader.loops if loop.binding not in unspread}
    nest = stage.nest
    for place, loop in enumerate(stage.nest.loops):
        is_free = loop.axis in wanted - stage.reduced and loop.binding is ParallelType.serial
        if is_free and loop.axis in spread and not nest.bound_to(spread[loop.axis]):
            nest = nest.bind(place, spread[loop.axis])
    return nest


def _shared_loop(loop: Loop, depth: int, readers: Iterable[Nest]) -> Loop | None:
    """The loop that all the readers have at this depth, if `loop` can become it."""
    match list({tuple(reader.own_loops[depth : depth + 1]) for reader in readers}):
        case [(theirs,)] if loop in (theirs, Loop(theirs.axis)):
            return theirs
    return None


def _can_run(flow: nx.DiGraph[int], depths: Mapping[int, int], depth: int) -> bool:
    """Whether the loops at this depth have an order, when each stage shares `depths` loops with its readers.

    They have none if one loop holds both a sum and a stage that needs the whole of it, as in a normalisation.
    """
    waits = flow.copy()
    waits.add_edges_from((reader, producer) for producer, reader in flow.edges if depths[producer] > depth)
    loop_of = {stage: n for n, stages in enumerate(nx.strongly_connected_components(waits)) for stage in stages}
    return all(depths[producer] > depth or loop_of[producer] != loop_of[reader] for producer, reader in flow.edges)
