"""Turns a schedule made by hand into stages: the same data that the automatic schedulers produce."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fusion.ir.arithmetic import Rewriter, apply, symbols
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.index import dot
from fusion.ir.layout import Layouts
from fusion.ir.movement import Index
from fusion.ir.scalar import ONE, TRUE, ZERO, Scalar, as_index
from fusion.ir.tensor import Input, Reduce, Tensor
from fusion.scheduler.formulas import Interface
from fusion.scheduler.inline import Inliner
from fusion.scheduler.manual import ManualSchedule, Placement
from fusion.scheduler.nest import IN_THREAD, THREADS, Axis, Nest, ParallelType
from fusion.scheduler.schedule import (
    GLOBAL,
    LOCAL,
    Accumulate,
    Buffer,
    Combiner,
    Define,
    Schedule,
    Stage,
    Store,
    buffers_in,
    expressions,
    load,
    read,
    targets,
)


def write_stages(
    manual: ManualSchedule,
    graph: Graph,
    layouts: Layouts,
    values: Mapping[Tensor, Tensor],
    extents: Mapping[Scalar, Scalar],
    sizes: Evaluator,
) -> tuple[Schedule, Interface]:
    """`values` and `extents` lead from the declared graph to the specialised `graph`, whose outputs are copies."""
    stages = _Writer(manual, graph, layouts, values, extents).stages()
    # The size of a block, and of anything kept on the chip, must be known to the compiler.
    needed = {found for stage in stages for axis in _sizing_axes(stage) for found in symbols(axis.extent)}
    pin = Rewriter({each: as_index(sizes(each)) for each in needed})
    writer = _Writer(manual, graph, layouts, values, {stand_in: pin(extent) for stand_in, extent in extents.items()})
    rename = writer.interface.size

    def renamed(axis: Axis) -> Axis:
        return Axis(axis.name, rename(axis.extent))

    stages = [
        replace(
            stage,
            nest=stage.nest.resized(renamed),
            computes=tuple(compute.map(rename) for compute in stage.computes),
            reduced=frozenset(map(renamed, stage.reduced)),
        )
        for stage in writer.stages()
    ]
    return Schedule(tuple(stages), f"{len(stages)} stages, as scheduled by hand"), writer.interface


def _sizing_axes(stage: Stage) -> Iterator[Axis]:
    for position, loop in enumerate(stage.nest.loops):
        kept = (
            position >= stage.position and loop.axis not in stage.reduced and not isinstance(stage.computes[0], Store)
        )
        if loop.binding in THREADS or (loop.binding in IN_THREAD and (kept or loop.binding is not ParallelType.serial)):
            yield loop.axis


class _Writer:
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
        self.written: list[tuple[Stage, frozenset[Axis]]] = []
        """Each stage so far, with the loops that it should share."""

    def stages(self) -> list[Stage]:
        order = {x: number for number, x in enumerate(self.graph.nodes)}
        for placement in sorted(self.manual.placements, key=lambda each: order.get(self.values.get(each.value), -1)):  # type: ignore[arg-type]
            if placement.value in self.values:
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
        return _inlined(self.written)

    def _nest(self, placement: Placement) -> Nest:
        return placement.nest.resized(self.axis)

    def _reduced(self, placement: Placement) -> frozenset[Axis]:
        return frozenset(map(self.axis, placement.reduced))

    def _index(self, placement: Placement) -> Index:
        return tuple(self.axis(axis).index for axis in placement.dims)

    def _stage(self, placement: Placement) -> None:
        """Inputs need no stage, and an output that reduces nothing is computed by the stage that stores it."""
        if placement in self.buffers:
            return
        if placement.source is not None:
            self._stage(placement.source)
        if placement.memory is GLOBAL and not placement.reduces:
            return
        x, nest, reduced = self.values[placement.value], self._nest(placement), self._reduced(placement)
        buffer = Buffer(
            f"tensor{len(self.buffers)}", x.dtype, LOCAL if placement.memory is GLOBAL else placement.memory
        )
        # An output's store runs in the same loops as its reduction.
        inlined = frozenset(nest.axes if placement.memory is GLOBAL else map(self.axis, placement.inlined))
        if not (isinstance(x, Reduce) and placement.reduces):
            self.written.append(
                (Stage(nest, (Define(buffer, self._computed(placement, self._index(placement))),)), inlined)
            )
        else:
            roots = tuple(axis.index for axis in nest.roots)
            term = (
                self.inliner.element(x.source, roots)
                if placement.source is None
                else self._at(placement.source, self._index(placement))
            )
            total = buffer if buffer.memory is LOCAL else Buffer(f"{buffer.name}_total", x.dtype)
            stage = Stage(nest, (Accumulate((total,), (term,), Combiner((x.op,))),), reduced)
            self.written.append((stage, inlined if total is buffer else frozenset(nest.axes)))
            if total is not buffer:
                self.written.append((Stage(nest.without(reduced), (Define(buffer, read(total)),)), inlined))
        self.buffers[placement] = buffer

    def _computed(self, placement: Placement, index: Index, guard: Scalar = TRUE) -> Scalar:
        x = self.values[placement.value]
        if placement.source is not None:
            return self._at(placement.source, index, guard)
        return self._load(x, index, guard) if isinstance(x, Input) else self.inliner.definition(x, index, guard)

    def _at(self, placement: Placement, index: Index, guard: Scalar = TRUE) -> Scalar:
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


def _inlined(written: list[tuple[Stage, frozenset[Axis]]]) -> list[Stage]:
    """Gives each stage the deepest position that was asked for and that all its readers allow."""
    done: list[Stage] = []
    for stage, wanted in reversed(written):
        buffers = {buffer for compute in stage.computes for buffer in targets(compute)}
        readers = [each.nest for each in done if buffers.intersection(buffers_in(expressions(each.computes)))]
        if readers or isinstance(stage.computes[0], Store):
            done.append(_share_loops(stage, wanted, readers))
    return done[::-1]


def _share_loops(stage: Stage, wanted: frozenset[Axis], readers: list[Nest]) -> Stage:
    nest, depth, position = stage.nest, 0, 0
    bindings = {loop.axis: loop.binding for reader in readers for loop in reader.loops}
    for place, loop in enumerate(stage.nest.loops):
        if loop.axis in wanted and loop.axis not in stage.reduced and loop.binding is ParallelType.serial:
            # A loop that is shared runs as the reader's does.
            shared = bindings.get(loop.axis, loop.binding)
            nest = nest.bind(place, loop.binding if shared in IN_THREAD else shared)
    for place, loop in enumerate(nest.loops):
        if loop.binding not in IN_THREAD or loop.axis.extent is ONE:
            continue
        theirs = {tuple(reader.own_loops[depth : depth + 1]) for reader in readers}
        if loop.axis not in wanted or loop.axis in stage.reduced or len(theirs) != 1:
            break
        (same,) = theirs
        if not same or same[0].axis != loop.axis or (loop.binding is not ParallelType.serial and loop != same[0]):
            break
        nest, depth, position = nest.bind(place, same[0].binding), depth + 1, place + 1
    return replace(stage, nest=nest, position=position)
