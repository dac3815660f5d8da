"""Lets a program's kernels write their results over the donated inputs that they are the last to read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fusion.ir.index import dense_strides
from fusion.ir.scalar import ONE
from fusion.ir.tensor import ExternCall, Input, Tensor
from fusion.runtime.program import Fused, Program, fuse
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.partition.segmenter import library_operand


def overwriting_donations(program: Program) -> Program:
    """The program with results in donated memory. Such a result may be overwritten in turn, unless it is returned."""
    donated = (x for x in program.graph.inputs if isinstance(x, Input) and x.donated)
    free: set[Tensor] = {x for x in donated if _is_dense(x, program)}
    if not free:
        return program
    kept = {result.base for result in program.results}
    last_reader = {x: step for step in program.steps for x in _reads(step, program)}
    steps = []
    for step in program.steps:
        if isinstance(step, Fused) and isinstance(step.work, Formulas):
            dying = [x for x in step.segment.reads if x in free and x not in kept and last_reader[x] is step]
            step = _overwriting(step, dying, program)
            free.update(x for x, home in step.in_place.items() if home in dying)
        steps.append(step)
    return replace(program, steps=steps)


def _overwriting(step: Fused, dying: list[Tensor], program: Program) -> Fused:
    """The step with as many of its results as possible in the memory of `dying` values.

    Writing the formulas again tests that each element is read only by the thread that overwrites it.
    """
    target, original = program.target, step
    assert isinstance(step.work, Formulas)
    is_tentative, batch_invariant = bool(step.work.column_reductions), step.work.batch_invariant
    scheduler = target.scheduler_for(step.work)
    for x in step.segment.writes:
        for home in dying:
            is_open = x not in step.in_place and home not in step.in_place.values()
            if is_open and home.dtype is x.dtype and home.numel is x.numel:
                segment = replace(step.segment, in_place={**step.in_place, x: home}, is_tentative=is_tentative)
                found = fuse(segment, program.layouts, target)
                if not isinstance(found, Fused) or not isinstance(found.work, Formulas):
                    continue
                if target.scheduler_for(found.work) is scheduler:
                    work = replace(found.work, batch_invariant=batch_invariant)
                    step = replace(found, work=work, fallback=original if is_tentative else None)
    return step


def _is_dense(x: Input, program: Program) -> bool:
    """Whether an input is laid out as a plan would allocate it: aligned, with no gap and no repeated element."""
    layout, dense = program.layouts[x], dense_strides(x.shape, x.order)
    is_packed = all(extent is ONE or a is b for extent, a, b in zip(x.shape, layout.strides, dense, strict=True))
    return is_packed and not layout.misalignment


def _reads(step: Fused | ExternCall, program: Program) -> Iterable[Tensor]:
    if isinstance(step, Fused):
        return [*step.segment.reads, *step.in_place.values()]
    return [library_operand(x, program.layouts) for x in step.tensors]
