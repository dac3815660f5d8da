"""Writes the launcher of a whole graph for one class of sizes, with the steps of each region's plan in line."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from fusion._garbage import without_collection
from fusion.backends.interface import KernelCall
from fusion.frontend.dynamo.internals import has_dispatch_mode, is_deterministic, outside_tracing
from fusion.frontend.dynamo.running.layouts import without_memory
from fusion.frontend.dynamo.running.measures import Measure, Measures, varies
from fusion.frontend.dynamo.running.recycling import Buffer, Recycler
from fusion.frontend.dynamo.running.script import Call, Layout, RegionCall, Script
from fusion.frontend.dynamo.running.variables import Variables
from fusion.ir import DataType, Scalar, index
from fusion.ir.arithmetic import Rewriter
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.passes.specialize import given_stride
from fusion.ir.scalar import ZERO
from fusion.runtime.aliasing import overlap_test
from fusion.runtime.executor import BuiltPlan
from fusion.runtime.invariants import Invariant, octave
from fusion.runtime.launcher import RunTimeValues, allocator_for, extern_call
from fusion.runtime.plan import Allocate, Extern, Launch, View, rewritten
from fusion.runtime.source import Line, Namespace, listed, with_dels
from fusion.runtime.stats import COUNTS

SETTINGS = (is_deterministic, has_dispatch_mode)
"""What every launcher depends on. Deterministic mode may fill each new tensor, and a dispatch mode may keep one."""

Extents: TypeAlias = tuple[Scalar, ...]
_VARIABLE = re.compile(r"\bv\d+\b")


class Launcher(NamedTuple):
    """Runs a graph at any sizes that `measure` accepts."""

    measure: Measure
    launch: Callable[[list[Any], tuple[Any, ...]], Any]
    """Takes the arguments and the measures. Gives the graph's results, or a `Mismatch`."""


@dataclass(frozen=True)
class _Inlined:
    """A plan for the operands of a region. Equal layers share one."""

    built: BuiltPlan
    in_graph: Rewriter
    """Rewrites the plan's sizes in terms of the whole graph's."""
    launches: dict[int, KernelCall] = field(default_factory=dict)


def write_launcher(script: Script, sizes: Mapping[str, int]) -> Launcher:
    """The launcher for the class of these sizes, under the present `SETTINGS`. It plans and compiles what it must."""
    recycles, donates = not any(setting() for setting in SETTINGS), not has_dispatch_mode()
    with outside_tracing(), without_collection():
        return _Writer(script, sizes).launcher(recycles=recycles, donates=donates)


class _Writer:
    """Writes one launcher. A step's `number` is its place in the script, from which a failed check hands over."""

    def __init__(self, script: Script, sizes: Mapping[str, int]) -> None:
        self._script, self._namespace = script, Namespace(script.constants.items())
        self._constant = self._namespace.constant
        self._measures = Measures(script.extents, sizes, self._namespace)
        self._variables = Variables(script, self._measures, self._namespace)
        self._lines = self._variables.lines
        self._recycler = Recycler()
        self._plans: dict[Hashable, _Inlined | None] = {}

    def launcher(self, *, recycles: bool, donates: bool) -> Launcher:
        """Without `donates`, a region that overwrites an operand keeps its line, which passes a copy of that."""
        inlined = 0
        for number, step in enumerate(self._script.steps):
            if isinstance(step, Call):
                self._call(number, step)
            elif (donates or not step.overwrites) and self._inline(number, step):
                inlined += 1
            else:
                self._call(number, Call(step.line))
        entry_check, inputs = self._variables.entry_check(), self._script.inputs
        lines = [
            Line(f"[{listed(self._measures.used)}] = measures"),
            Line(f"[{listed(inputs)}] = arguments; arguments.clear()", inputs),
            entry_check,
            Line(f"{self._constant(COUNTS, 'counts')}.memory_hits += {inlined}"),
            *(self._recycled() if recycles else self._lines),
        ]
        launch = self._namespace.define("launch(arguments, measures)", filter(None, with_dels(lines)))
        return Launcher(self._measures.function(), launch)

    def _recycled(self) -> Iterable[Line]:
        for name in self._script.matmuls:
            if self._variables.misalignments.get(name) == 0:
                self._note_buffer(name, *self._script.layouts[name][:3], is_ours=False)
        return self._recycler.rewritten(self._lines)

    def _note_buffer(self, name: str, shape: Extents, strides: Extents, dtype: torch.dtype, *, is_ours: bool) -> None:
        """Offers an allocation to the recycler. Only one of ours can be replaced, but a library's can be used again."""
        span = _span(shape, strides)
        nbytes = self._measures.present(span) * dtype.itemsize * all(self._measures.present(shape))
        over = functools.partial(self._variables.view, name, layout=(shape, strides, ZERO)) if is_ours else None
        self._recycler.buffers[name] = Buffer((dtype, span, nbytes), nbytes, (shape, strides), over)

    def _call(self, number: int, step: Call) -> None:
        line, position = self._with_merged_views(number, step), len(self._lines)
        self._lines.append(line)
        if step.may_keep:
            self._recycler.leaked.update(line.reads)
        if step.is_foreign:
            self._recycler.barriers.add(position)
            self._variables.foreign.update(line.results)
        else:
            self._recycler.producers.add(position)

    def _with_merged_views(self, number: int, step: Call) -> Line:
        """Makes a call's operands, and gives its line. Where layout is all that counts, a chain of views is one."""
        variables, (text, results, reads) = self._variables, step.line
        merged = [name for name in reads if name in step.by_layout and not variables.is_made(name)]
        if not merged:
            return Line(text, results, tuple(map(variables.in_aten, reads)))
        for name in merged:
            variables.rely_on(name, address=False)
        variables.check(number, merged)
        names = {name: variables.by_layout(name) if name in merged else variables.in_aten(name) for name in reads}
        return Line(_VARIABLE.sub(lambda found: names.get(found[0], found[0]), text), results, tuple(names.values()))

    def _inline(self, number: int, step: RegionCall) -> bool:
        """Writes the steps of a region's plan. False if only its executor can run the region."""
        if step.operands is None or (plan := self._plan(step, step.operands)) is None:
            return False
        self._region(number, step, step.operands, plan)
        return True

    def _plan(self, step: RegionCall, operands: Sequence[str | Scalar]) -> _Inlined | None:
        """The plan for a region's expected operands, unless only its executor can run it."""
        described = tuple(map(self._described, operands))
        if (key := (step.executor, described)) not in self._plans:
            self._plans[key] = self._new_plan(step, described)
        return self._plans[key]

    def _described(self, operand: str | Scalar) -> Layout | Scalar | None:
        """All that a plan may assume of an operand. Of a number that is no size it assumes nothing."""
        if isinstance(operand, Scalar):
            return operand
        if (layout := self._script.layouts.get(operand)) is None:
            return None
        start = self._variables.place(operand).offset * layout.dtype.itemsize
        misalignment = (start + self._variables.base_misalignment(operand)) % VECTOR_BYTES
        self._measures.require(Invariant(int, (misalignment,)))
        return layout._replace(misalignment=self._measures.present(misalignment))

    def _new_plan(self, step: RegionCall, operands: Sequence[Layout | Scalar | None]) -> _Inlined | None:
        """Plans a region at the present sizes, and confines the launcher to those at which that plan holds."""
        declared = step.executor.graph.inputs
        built = step.executor.built_plan(list(map(self._example, declared, operands)), self._script.device)
        if built is None or (size_range := built.plan.size_range) is None:
            return None
        known: dict[Scalar, Scalar] = {}
        for position, (symbol, operand) in enumerate(zip(declared, operands, strict=True)):
            if isinstance(operand, Layout):
                known.update((given_stride(position, dim), stride) for dim, stride in enumerate(operand.strides))
            elif isinstance(operand, Scalar) and isinstance(symbol, Scalar):
                known[symbol] = operand
        for symbol, definition in size_range.definitions.items():
            known[symbol] = Rewriter(known)(definition)
        in_graph = Rewriter(known)
        if varies(fixed := rewritten(size_range.fixed, in_graph)):
            for size in fixed:  # Other octaves may be safe.
                self._measures.require(Invariant(octave, (size,)))
            return None
        for function, sizes in size_range.invariants:
            self._measures.require(Invariant(function, rewritten(sizes, in_graph)))
        return _Inlined(built, in_graph)

    def _example(self, declared: Any, operand: Layout | Scalar | None) -> Any:
        if operand is None:
            return True if declared.dtype is DataType.Bool else 1.0
        if isinstance(operand, Scalar):
            return self._measures.present(operand)
        if not operand.shape and operand.device.type == "cpu":
            return torch.ones((), dtype=operand.dtype, device="cpu")
        shape, strides = self._measures.present(operand[:2])
        return without_memory(shape, strides, operand.dtype, operand.misalignment // operand.dtype.itemsize)

    def _region(self, number: int, step: RegionCall, operands: Sequence[str | Scalar], inlined: _Inlined) -> None:
        """Writes the checks of a region's operands, the steps of its plan, and the names of its results."""
        variables, plan, layouts = self._variables, inlined.built.plan, self._script.layouts
        tensors = {slot: x for slot, x in enumerate(operands) if isinstance(x, str) and x in layouts}
        for name in tensors.values():
            variables.rely_on(name, address=True)
        variables.check(number, step.line.reads)
        targets = {output.target for output in step.executor.graph.outputs if output.target is not None}
        written = [variables.in_aten(tensors[slot]) for slot in sorted(targets)]
        if written:
            self._expect_apart(number, step, tensors, targets)
        made = {slot: name for slot, name in zip(plan.results, step.line.results, strict=True) if slot not in tensors}
        self._steps(inlined, operands, tensors, made)
        for slot, name in zip(plan.results, step.line.results, strict=True):
            if made.get(slot) != name:
                source = made.get(slot) or variables.by_layout(tensors[slot])
                self._lines.append(Line(f"{name} = {source}", (name,), (source,)))
        if written:
            bump = self._constant(torch.autograd.graph.increment_version, "increment_version")
            self._lines.append(Line(f"{bump}([{listed(written)}])", (), tuple(written)))

    def _expect_apart(self, number: int, step: RegionCall, tensors: Mapping[int, str], targets: set[int]) -> None:
        """Leaves the region to its executor, which runs on copies, if a tensor that it writes overlaps another."""
        layouts = {slot: self._script.layouts[name] for slot, name in tensors.items()}
        layouts = {slot: each for slot, each in layouts.items() if all(self._measures.present(each.shape))}
        spans = tuple(_span(each.shape, each.strides) * each.dtype.itemsize for each in layouts.values())
        names = [self._variables.by_layout(tensors[slot]) for slot in layouts]
        are_apart = self._constant(overlap_test([slot in targets for slot in layouts]), "are_apart")
        text = self._variables.leave_unless(f"{are_apart}([{listed(names)}], {self._measures.name(spans)})", number)
        self._lines.append(Line(text, (), (*names, *self._script.sources(step.line.reads))))

    def _steps(
        self, inlined: _Inlined, operands: Sequence[str | Scalar], tensors: Mapping[int, str], made: dict[int, str]
    ) -> None:
        """Writes the steps of a plan. `tensors` names its input slots, and `made` the others, results first."""
        variables, constant, lines, device = self._variables, self._constant, self._lines, self._script.device
        values = self._run_time_values(inlined, operands, tensors)

        def new(slot: int) -> str:
            return made.get(slot) or made.setdefault(slot, variables.temporary())

        for step in inlined.built.plan.steps:
            match step:
                case Allocate(slot, dtype=dtype):
                    shape, strides = rewritten(step.symbolic, inlined.in_graph)
                    self._note_buffer(new(slot), shape, strides, dtype, is_ours=True)
                    layout = listed(map(self._measures.name, (shape, strides)))
                    call = f"{constant(allocator_for(step, device), 'allocate')}({layout}{constant(dtype)})"
                    lines.append(Line(f"{new(slot)} = {call}", (new(slot),)))
                    variables.vouch_for(new(slot), strides, 0)
                case View(slot, base):
                    source = made.get(base) or variables.by_address(tensors[base])
                    shape, strides, offset = rewritten(step.symbolic, inlined.in_graph)
                    lines.append(variables.view(new(slot), source, (shape, strides, offset)))
                    if offset is ZERO and source in variables.misalignments:
                        variables.vouch_for(new(slot), strides, variables.misalignments[source])
                case Extern(results, slots=slots):
                    reads = tuple(made.get(slot) or variables.by_layout(tensors[slot]) for slot in slots)
                    passed, names = listed([*reads, *map(values.name, step.values)]), tuple(map(new, results))
                    call = constant(extern_call(step, device), "extern")
                    lines.append(Line(f"[{listed(names)}] = {call}({passed})", names, reads))
                case Launch():
                    reads = tuple(made.get(slot) or variables.by_address(tensors[slot]) for slot in step.slots)
                    passed = f"({listed(reads)}), ({listed(map(values.name, step.values))})"
                    lines.append(Line(self._launch(inlined, step, passed), (), reads))

    def _launch(self, inlined: _Inlined, step: Launch, passed: str) -> str:
        """Python for a launch. Equal layers share one, unless its tensor maps could otherwise stay as they are."""
        is_dynamic = varies(geometry := rewritten(step.symbolic, inlined.in_graph))
        if id(step) not in inlined.launches or (step.maps and not is_dynamic):
            inlined.launches[id(step)] = inlined.built.kernels[step.code].prepare(step.grid, step.sizes, step.maps)
        launch = self._constant(inlined.launches[id(step)], "kernel")
        return f"{launch}({passed}, {self._measures.name(geometry)})" if is_dynamic else f"{launch}({passed})"

    def _run_time_values(
        self, inlined: _Inlined, operands: Sequence[str | Scalar], tensors: Mapping[int, str]
    ) -> RunTimeValues:
        """The arithmetic on a region's numbers that are no sizes, and on the 0-d CPU tensors that it takes by value."""
        inputs, reads = {}, []
        for slot, (symbol, operand) in enumerate(zip(inlined.built.inputs.inputs, operands, strict=True)):
            if isinstance(symbol, Scalar) and isinstance(operand, str):
                reads.append(name := self._variables.by_layout(operand))
                inputs[symbol] = f"{name}.item()" if slot in tensors else name
        return RunTimeValues(
            self._namespace,
            inputs,
            lambda x: self._measures.name(inlined.in_graph(x)),
            lambda text: self._lines.append(Line(text, (), tuple(filter(_mentioned_in(text), reads)))),
        )


def _span(shape: Extents, strides: Extents) -> Scalar:
    """The elements from the first to the last of a tensor that is not empty."""
    return index.dot((extent - 1 for extent in shape), strides) + 1


def _mentioned_in(text: str) -> Callable[[str], bool]:
    return set(re.findall(r"\w+", text)).__contains__
