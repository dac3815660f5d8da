"""What `explain` returns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fusion.backends.interface import ReplayBackend
from fusion.ir.graph import Graph
from fusion.ir.printer import format_type, op_name
from fusion.ir.tensor import Input
from fusion.lowering import lower_pass_by_pass
from fusion.lowering.simt.dump import format_kernel
from fusion.runtime.communication import Collective
from fusion.runtime.drawing import draw
from fusion.runtime.kernels import Lowered
from fusion.runtime.plan import Allocate, Extern, Free, Launch, Plan, Step, View
from fusion.runtime.program import Program


@dataclass(frozen=True)
class KernelReport:
    """One kernel launch of a plan."""

    name: str
    scheduler: str
    schedule: str
    source: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    bytes_moved: int
    """The bytes of each tensor that the kernel reads and of each that it writes, counted once."""
    jobs: int = 1
    """How many independent segments share the launch."""
    flops: int = 0
    """The floating-point operations on tensor cores, without the savings of a mask."""
    _lowered: Lowered | None = field(default=None, compare=False, repr=False)
    _siblings: tuple[Lowered, ...] = field(default=(), compare=False, repr=False)

    def passes(self) -> dict[str, str]:
        """The kernel's IR after each pass of lowering, in order. Sibling GEMMs follow each other."""
        texts: dict[str, list[str]] = {}
        for lowered in (self._lowered, *self._siblings) if self._lowered else ():
            for name, kernel in lower_pass_by_pass(lowered.schedule, lowered.target.simt_passes):
                texts.setdefault(name, []).append(format_kernel(kernel))
        return {name: "\n".join(kernels) for name, kernels in texts.items()}


@dataclass(frozen=True)
class Fallback:
    """An op that runs in ATen, and why."""

    op: str
    reason: str


@dataclass(frozen=True)
class Report:
    """How one call runs: its graph, its kernels, and what is left to ATen. Print it for a summary."""

    backend: str
    device: str
    graph: str
    """The graph that runs, after simplification."""
    kernels: tuple[KernelReport, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()
    """What runs in ATen, and why."""
    collectives: tuple[Collective, ...] = ()
    plan: tuple[str, ...] = ()
    cuts: tuple[str, ...] = ()
    """Each value that goes through memory between two kernels, and why."""
    tuning: tuple[str, ...] = ()
    """With `autotune`, the timings of each segment's race, or why it had none."""
    _programs: tuple[Program, ...] = field(default=(), compare=False, repr=False)

    def passes(self) -> dict[str, str]:
        """The graph after each graph pass, in order. `KernelReport.passes` has the lowering passes."""
        texts: dict[str, list[str]] = {}
        for name, graph in (each for program in self._programs for each in program.history):
            texts.setdefault(name, []).append(str(graph))
        return {name: "\n".join(graphs) for name, graphs in texts.items()}

    def svg(self) -> str:
        """A drawing of the graph, coloured by segment. Thick edges go through memory."""
        if not self._programs:
            raise RuntimeError(f"there is nothing to draw, as the {self.backend} back end made no segments")
        return draw(self._programs)

    def _repr_svg_(self) -> str | None:
        """What a notebook shows."""
        return self.svg() if self._programs else None

    def __str__(self) -> str:
        counts = f"{_counted(len(self.kernels), 'kernel')}, {_counted(len(self.fallbacks), 'fallback')}"
        counts += f", {_counted(len(self.collectives), 'collective')}" * bool(self.collectives)
        sections = {
            "Graph": self.graph.splitlines(),
            "Plan": self.plan,
            "Kernel boundaries": self.cuts,
            "Tuning": self.tuning,
            "Fallbacks": [
                f"{each.op}: {each.reason}" + f" ({count} times)" * (count > 1)
                for each, count in Counter(self.fallbacks).items()
            ],
        }
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([f"Back end {self.backend} on {self.device}: {counts}", *blocks])


def report_aten(device: str, graph: Graph, reason: str = "the aten back end runs op by op") -> Report:
    fallbacks = tuple(Fallback(op_name(x), reason) for x in graph.nodes if not isinstance(x, Input))
    return Report("aten", device, str(graph), fallbacks=fallbacks)


def report_replay(backend: ReplayBackend, device: str, graph: Graph) -> Report:
    kept = filter(backend.runs_in_aten, graph.nodes)
    fallbacks = tuple(Fallback(op_name(x), "it is not passed to nvFuser") for x in kept)
    return Report(backend.name, device, str(graph), fallbacks=fallbacks)


def report_plan(backend: str, device: str, program: Program, plan: Plan) -> Report:
    kernels = tuple(
        KernelReport(
            x.code.name,
            x.kernel.scheduler,
            x.summary,
            x.code.source,
            x.grid,
            x.code.block,
            x.bytes_moved,
            x.jobs + len(x.siblings),
            x.flops,
            x.kernel,
            x.siblings,
        )
        for x in plan.launches
    )
    calls = (x for x in plan.steps if isinstance(x, Extern))
    fallbacks = tuple(Fallback(x.op, f"it runs in ATen, as {x.reason}") for x in calls)
    lines = (*(line for step in plan.steps for line in _lines(step)), f"return {_slots(plan.results)}")
    names = {x: f"t{number}" for number, x in enumerate(program.graph.nodes)}
    cuts = tuple(f"{names[cut.value]}: {format_type(cut.value)} is stored, as {cut.reason}" for cut in program.cuts)
    graph = str(program.graph)
    return Report(backend, device, graph, kernels, fallbacks, (), lines, cuts, plan.tuning, (program,))


def _lines(step: Step) -> Iterator[str]:
    match step:
        case Allocate(slot, shape, strides, dtype):
            yield f"x{slot} = allocate {str(dtype).removeprefix('torch.')}{list(shape)}, strides {strides}"
        case View(slot, base, shape, strides, offset):
            yield f"x{slot} = view {list(shape)} of x{base}, strides {strides}, offset {offset}"
        case Extern(results, op, slots):
            yield f"{_slots(results)} = aten {op}({_slots(slots)})"
        case Free(slot):
            yield f"free x{slot}"
        case Launch():
            others = f" and {_counted(step.jobs - 1, 'more job')}" * (step.jobs > 1)
            yield f"launch {step.code.name}({_slots(step.slots[:: step.jobs])}){others}"
            yield from (f"    {each.schedule.summary}" for each in (step.kernel, *step.siblings))
            blocks, threads = _counted(math.prod(step.grid), "block"), _counted(math.prod(step.code.block), "thread")
            yield f"    {blocks} of {threads}, moving {step.bytes_moved:,} bytes"


def _slots(slots: tuple[int, ...]) -> str:
    return ", ".join(f"x{slot}" for slot in slots)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
