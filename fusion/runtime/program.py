"""A program: a specialised graph, simplified and cut into the steps that run it. It holds for any size in its class."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusion.backends.interface import CodegenTarget
from fusion.ir import primitives
from fusion.ir.attention import AttentionNode
from fusion.ir.evaluate import Evaluator
from fusion.ir.graph import Graph
from fusion.ir.layout import Layout, Layouts
from fusion.ir.movement import view_base
from fusion.ir.passes.checks import is_check, with_checked_divisors
from fusion.ir.passes.precision import mark_precision
from fusion.ir.passes.specialize import Specialization
from fusion.ir.scalar import ZERO
from fusion.ir.tensor import Broadcast, Copy, ExternCall, ExternMatmul, Input, Pointwise, Tensor, producer
from fusion.runtime.outputs import Result, optimize, required_order
from fusion.scheduler.attention.formulas import AttentionFormulas
from fusion.scheduler.attention.formulate import formulate_attention
from fusion.scheduler.formulas import Formulas, Interface
from fusion.scheduler.formulate import formulate
from fusion.scheduler.gemm.siblings import can_share_a_launch
from fusion.scheduler.partition.dispatch import Dispatcher
from fusion.scheduler.partition.segmenter import Cut, library_operand, segment_graph, stored_bytes
from fusion.scheduler.partition.siblings import Access, sibling_runs
from fusion.scheduler.schedule.manual.stages import ManualKernels, write_stages
from fusion.scheduler.schedule.manual.tensors import ManualSchedule
from fusion.scheduler.segment import Rejection, Segment
from fusion.scheduler.target import Work


@dataclass(frozen=True)
class Fused:
    """A segment that runs as generated code: by its formulas, or by a schedule that the user made."""

    work: Work | ManualKernels
    interface: Interface
    segment: Segment
    fallback: Fused | None = None
    """If the segment is tentative, the same work with no donated input overwritten."""

    @property
    def in_place(self) -> Mapping[Tensor, Tensor]:
        return self.segment.in_place


@dataclass(frozen=True)
class Program:
    """The segments and the library calls of a graph, in an order that can run, and what the graph returns."""

    target: CodegenTarget
    graph: Graph
    layouts: Layouts
    steps: Sequence[Fused | ExternCall]
    results: Sequence[Result]
    cuts: Sequence[Cut] = ()
    history: Sequence[tuple[str, Graph]] = ()
    """The name of each pass that led to the graph, and what it gave."""
    is_provisional: bool = False
    """True if an estimate chose between a kernel and cuBLAS because their race could not be run in full."""

    def library_calls(self) -> dict[tuple[int, ...], str]:
        """Why a library runs each matmul whose operands are views of inputs, by the positions of those inputs."""
        positions = {x: number for number, x in enumerate(self.graph.inputs)}
        calls = (
            (dict.fromkeys(map(view_base, x.tensors)), x.reason) for x in self.steps if isinstance(x, ExternMatmul)
        )
        return {tuple(positions[x] for x in bases): why for bases, why in calls if bases.keys() <= positions.keys()}

    def access(self, step: Fused | ExternCall) -> Access:
        """The memory that a step uses. A value that is written in place counts as the tensor that it overwrites."""
        operands: list[Tensor] = []
        if isinstance(step, ExternCall):
            written = self.graph.results_of(step)
            touched = [*written, *(library_operand(x, self.layouts) for x in step.tensors)]
        else:
            tensors, work = step.interface.tensors, step.work
            names = [buffer.name for buffer in work.written] if isinstance(work, Formulas) else tensors
            touched, written = list(tensors.values()), [tensors[name] for name in names]
            if isinstance(work, Formulas) and work.contraction and not step.fallback and can_share_a_launch(work):
                operands = [tensors[x.attr.name] for x in work.contraction.loads]
        return Access(*(frozenset(self._homes.get(x, x) for x in each) for each in (touched, written, operands)))

    @functools.cached_property
    def _homes(self) -> dict[Tensor, Tensor]:
        homes: dict[Tensor, Tensor] = {}
        for step in (each for each in self.steps if isinstance(each, Fused)):
            homes.update((x, homes.get(home, home)) for x, home in step.in_place.items())
        return homes


def build_program(
    specialized: Graph,
    sizes: Evaluator,
    target: CodegenTarget,
    dispatcher: Dispatcher | None = None,
    *,
    batch_invariant: bool = False,
) -> Program:
    """Simplifies and segments a graph, until the dispatcher has settled who runs each matmul.

    `sizes` are those of the first call. They weigh one merge against another, and our GEMMs against cuBLAS.
    """
    dispatcher = dispatcher or Dispatcher(target)
    program = _cut(specialized, sizes, target, dispatcher)
    while dispatcher.reconsider(_kernels(program.steps), _siblings(program), _required(program), program.cuts, sizes):
        program = _cut(specialized, sizes, target, dispatcher)
    return replace(program, steps=list(map(_batch_invariant, program.steps))) if batch_invariant else program


def _kernels(steps: Iterable[Fused | ExternCall]) -> list[tuple[Formulas, Interface]]:
    return [(x.work, x.interface) for x in steps if isinstance(x, Fused) and isinstance(x.work, Formulas)]


def _siblings(program: Program) -> Iterator[list[tuple[Formulas, Interface]]]:
    """The sets of GEMM kernels that could share a launch."""
    for run in sibling_runs(list(map(program.access, program.steps))):
        yield _kernels(program.steps[position] for position in run.siblings)


def _required(program: Program) -> Iterator[Tensor]:
    """The values that the caller, a library or attention reads. They are stored however the graph is cut."""
    yield from (output.value for output in program.graph.outputs)
    for step in program.steps:
        if not isinstance(step, Fused):
            yield from (library_operand(x, program.layouts) for x in step.tensors)
        elif isinstance(step.work, AttentionFormulas):
            yield from step.segment.reads


def _cut(specialized: Graph, sizes: Evaluator, target: CodegenTarget, dispatcher: Dispatcher) -> Program:
    history = [("specialize", specialized)]
    checked = with_checked_divisors(specialized) if target.raises_on_failed_check else specialized
    graph, results = optimize(checked, assign=dispatcher.assign, history=history)
    layouts = Layouts(graph.nodes)
    nbytes = functools.cache(functools.partial(stored_bytes, sizes=sizes))

    def accept(segment: Segment) -> Rejection | None:
        if _is_elementwise(segment):
            return None
        step = fuse(segment, layouts, target, thrifty=True)
        return step if isinstance(step, Rejection) else None

    segments, cuts = segment_graph(graph, layouts, nbytes, accept)
    expanded = dispatcher.why_expanded(graph, layouts)
    cuts = [Cut(each.value, expanded.get(each.value, each.reason)) for each in cuts]
    return Program(target, graph, layouts, list(_steps(graph, layouts, segments, target)), results, cuts, history)


def _batch_invariant(step: Fused | ExternCall) -> Fused | ExternCall:
    if isinstance(step, Fused) and not isinstance(step.work, ManualKernels):
        return replace(step, work=replace(step.work, batch_invariant=True))
    return step


def manual_program(
    manual: ManualSchedule, specialization: Specialization, sizes: Evaluator, target: CodegenTarget
) -> Program:
    """The kernels of a manual schedule. The graph is not simplified, so that each scheduled tensor is there."""
    specialized = specialization.graph()
    marked = mark_precision(specialized)
    same_place = dict(zip(specialized.nodes, marked.nodes, strict=True))
    values = {x: same_place[fitted] for x, fitted in specialization.values.items() if fitted in same_place}
    outputs = (replace(each, value=primitives.copy(each.value, required_order(each.value))) for each in marked.outputs)
    graph = Graph(marked.inputs, tuple(outputs))
    layouts = Layouts(graph.nodes)
    extents = {stand_in: specialization.extent(extent) for stand_in, extent in manual.extents.items()}
    reads: dict[Tensor, Layout] = {x: layouts[x] for x in graph.nodes if isinstance(x, Input)}
    whole = Segment(reads, {output.value: layouts[output.value] for output in graph.outputs})
    steps = [Fused(*write_stages(manual, graph, layouts, values, extents, sizes), whole)]
    results = []
    for output in graph.outputs:
        home = output.value if output.target is None else graph.inputs[output.target]
        assert isinstance(home, Tensor)
        if output.target is not None and ZERO not in home.shape:
            steps.append(_write_back(output.value, home, layouts, target))
        results += [Result(home, home)] * output.returned
    return Program(
        target, graph, layouts, steps, results, history=[("specialize", specialized), ("mark_precision", marked)]
    )


def _is_elementwise(segment: Segment) -> bool:
    """Whether a segment is plainly one loop over tensors of one shape. Writing its formulas takes far longer."""
    return len({x.shape for x in segment.writes}) == 1 and all(
        isinstance(x, Pointwise | Copy) or (isinstance(x, Broadcast) and x.source.rank == 0) for x in segment.computed
    )


def fuse(segment: Segment, layouts: Layouts, target: CodegenTarget, *, thrifty: bool = False) -> Fused | Rejection:
    """The segment's formulas if a scheduler accepts them, or else the reason."""
    found = formulate(segment, layouts, thrifty=thrifty)
    if isinstance(found, Rejection):
        return found
    scheduler = target.scheduler_for(found[0])
    return scheduler if isinstance(scheduler, Rejection) else Fused(*found, segment)


def _steps(
    graph: Graph, layouts: Layouts, segments: Sequence[Segment], target: CodegenTarget
) -> Iterator[Fused | ExternCall]:
    """Turns segments into kernels and library calls, and decides where each in-place output is written.

    An output goes straight into its input if nothing reads the old contents later or elsewhere. Otherwise it goes into
    memory of its own, and is copied over at the very end. Where a failed check raises, so is an output that comes
    before the last check on data, so that a call which fails has not written it.
    """
    inputs = {position: each for position, each in enumerate(graph.inputs) if isinstance(each, Input)}
    targets = {output.value: inputs[output.target] for output in graph.outputs if output.target is not None}
    last_reader = {x: number for number, segment in enumerate(segments) for x in segment.reads}
    checking = (number for number, segment in enumerate(segments) if any(map(is_check, segment.computed)))
    last_check, postponed = max(checking, default=-1) if target.raises_on_failed_check else -1, []
    for number, segment in enumerate(segments):
        first = producer(next(iter(segment.writes)))
        if isinstance(first, ExternCall):
            yield first
        elif isinstance(first, AttentionNode):
            postponed += [x for x in segment.writes if x in targets]
            yield Fused(*formulate_attention(segment, first), segment)
        elif ZERO not in first.shape:
            direct = {x: targets[x] for x in segment.writes if x in targets}
            if number <= last_check or any(last_reader.get(home, 0) > number for home in direct.values()):
                direct = {}
            step = fuse(_writing_into(segment, direct, layouts), layouts, target)
            if isinstance(step, Rejection):
                step = fuse(segment, layouts, target)
            assert isinstance(step, Fused), step
            postponed += [x for x in segment.writes if x in targets and x not in step.in_place]
            yield step
    yield from (_write_back(x, targets[x], layouts, target) for x in postponed)


def _write_back(x: Tensor, home: Tensor, layouts: Layouts, target: CodegenTarget) -> Fused:
    """A kernel that copies `x` into the input `home`."""
    copy = primitives.copy(x, layouts.order(home))
    step = fuse(Segment({x: layouts[x]}, {copy: layouts[home]}, {copy: home}), layouts, target)
    assert isinstance(step, Fused), step
    return step


def _writing_into(segment: Segment, targets: dict[Tensor, Input], layouts: Layouts) -> Segment:
    writes = {**segment.writes, **{x: layouts[target] for x, target in targets.items()}}
    return replace(segment, writes=writes, in_place={**segment.in_place, **targets})
