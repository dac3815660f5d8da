"""A program: a specialised graph, simplified and cut into the steps that run it. It holds for any size in its class."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fusion.ir import primitives
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.layout import Layouts
from fusion.ir.scalar import ZERO
from fusion.ir.tensor import Call, Input, Tensor
from fusion.runtime.outputs import Result, optimize
from fusion.scheduler.formulas import Formulas, Interface, formulate
from fusion.scheduler.registry import scheduler_for
from fusion.scheduler.schedule import Schedule
from fusion.scheduler.segment import Rejection, Segment
from fusion.scheduler.segmenter import Cut, segment_graph


@dataclass(frozen=True)
class Fused:
    """A segment that runs as generated code: by its formulas, or by a schedule that the user made."""

    work: Formulas | Schedule
    interface: Interface
    in_place: dict[Tensor, Tensor]


@dataclass(frozen=True)
class Program:
    graph: Graph
    layouts: Layouts
    steps: Sequence[Fused | Call]
    results: Sequence[Result]
    cuts: Sequence[Cut] = ()


def build_program(specialized: Graph, sizes: Evaluator) -> Program:
    """`sizes` are those of the first call. They weigh one merge against another, and decide nothing else."""
    graph, results = optimize(specialized)
    layouts = Layouts(graph.nodes)

    def nbytes(x: Tensor) -> int:
        is_real = [stride is not ZERO for stride in x.scalars] if isinstance(x, Input) else [True] * x.rank
        return x.dtype.itemsize * math.prod(sizes(extent) for extent, real in zip(x.shape, is_real, strict=True) if real)

    def accept(segment: Segment) -> Rejection | None:
        step = _fuse(segment, layouts)
        return step if isinstance(step, Rejection) else None

    segments, cuts = segment_graph(graph, layouts, nbytes, accept)
    return Program(graph, layouts, list(_steps(graph, layouts, segments)), results, cuts)


def _fuse(segment: Segment, layouts: Layouts) -> Fused | Rejection:
    found = formulate(segment, layouts)
    if isinstance(found, Rejection):
        return found
    scheduler = scheduler_for(found[0])
    return scheduler if isinstance(scheduler, Rejection) else Fused(*found, dict(segment.in_place))


def _steps(graph: Graph, layouts: Layouts, segments: Sequence[Segment]) -> Iterator[Fused | Call]:
    """An output goes straight into its target if nothing reads the old contents later or elsewhere.

    Otherwise it goes into memory of its own, and is copied over at the very end.
    """
    inputs = {position: each for position, each in enumerate(graph.inputs) if isinstance(each, Input)}
    targets = {output.value: inputs[output.target] for output in graph.outputs if output.target is not None}
    last_reader = {x: number for number, segment in enumerate(segments) for x in segment.reads}
    postponed = []
    for number, segment in enumerate(segments):
        first = next(iter(segment.writes))
        if isinstance(first, Call):
            yield first
        elif ZERO not in first.shape:
            direct = {x: targets[x] for x in segment.writes if x in targets}
            if any(last_reader.get(target, 0) > number for target in direct.values()):
                direct = {}
            step = _fuse(_writing_into(segment, direct, layouts), layouts)
            if isinstance(step, Rejection):
                step = _fuse(segment, layouts)
            assert isinstance(step, Fused), step
            postponed += [x for x in segment.writes if x in targets and x not in step.in_place]
            yield step
    for x in postponed:
        copy = primitives.copy(x)
        step = _fuse(Segment({x: layouts[x]}, {copy: layouts[targets[x]]}, {copy: targets[x]}), layouts)
        assert isinstance(step, Fused), step
        yield step


def _writing_into(segment: Segment, targets: dict[Tensor, Input], layouts: Layouts) -> Segment:
    writes = {**segment.writes, **{x: layouts[target] for x, target in targets.items()}}
    return replace(segment, writes=writes, in_place={**segment.in_place, **targets})
manual_program=None
