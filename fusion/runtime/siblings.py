"""Horizontal fusion of GEMMs: siblings, such as the projections to Q, K and V, share a launch where that pays."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE, ZERO
from fusion.ir.tensor import ExternCall
from fusion.runtime.batching import Batch
from fusion.runtime.invariants import ends_of_octaves
from fusion.runtime.kernels import code_of_siblings, rounded_up
from fusion.runtime.plan import Launch
from fusion.runtime.program import Fused, Program
from fusion.scheduler import gemv
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.siblings import Sibling, join
from fusion.scheduler.partition.siblings import Access, sibling_runs

Cell = TypeVar("Cell")
Single: TypeAlias = Fused | ExternCall | Batch


@dataclass(frozen=True)
class Siblings:
    """GEMMs that run side by side in one launch, each with its configuration."""

    members: Sequence[tuple[Fused, Hashable]]


def with_siblings(
    steps: Sequence[Single], program: Program, evaluate: Evaluator, *, few_kernels: bool
) -> list[Single | Siblings]:
    """The steps, with `Siblings` in the place of their members. Unless some are joined, the order stays as it is."""
    result: list[Single | Siblings] = list(steps)
    for run in reversed(list(sibling_runs([_access(step, program) for step in steps]))):
        gemms = [x for x in map(steps.__getitem__, run.siblings) if isinstance(x, Fused)]
        if configs := _join_gemvs(gemms, program, evaluate) or _join_gemms(gemms, program, evaluate, few_kernels):
            apart = (x for number, x in enumerate(gemms) if number not in configs)
            joined = Siblings([(gemms[number], config) for number, config in configs.items()])
            result[run.span] = [*(steps[n] for n in run.before), *apart, joined, *(steps[n] for n in run.after)]
    return result


def as_one_launch(launches: Sequence[Launch], *, wide_indices: bool) -> Launch:
    """Merges the launches of siblings. The blocks of each follow those of the one before, and so do its arguments."""
    first_slots = itertools.accumulate((len(each.slots) for each in launches), initial=0)
    maps = (replace(x, tensor=first + x.tensor) for each, first in zip(launches, first_slots) for x in each.maps)
    blocks, sizes = _blocks_and_sizes([(each.grid, each.sizes) for each in launches], 0)
    kernel, *others = kernels = tuple(each.kernel for each in launches)
    merged = Launch(
        kernel,
        code_of_siblings(kernels, wide_indices),
        (blocks, 1, 1),
        _chained(each.slots for each in launches),
        _chained(each.values for each in launches),
        sizes,
        sum(each.bytes_moved for each in launches),
        sum(each.bytes_written for each in launches),
        maps=tuple(maps),
        flops=sum(each.flops for each in launches),
        siblings=tuple(others),
    )
    if not launches[0].symbolic:
        return merged
    blocks, sizes = _blocks_and_sizes([each.symbolic for each in launches], ZERO)
    return replace(merged, symbolic=((blocks, ONE, ONE), sizes, _chained(each.symbolic[2] for each in launches)))


def _access(step: Single, program: Program) -> Access:
    if not isinstance(step, Batch):
        return program.access(step)
    jobs = list(map(program.access, step.jobs))
    return Access(frozenset(_chained(x.touched for x in jobs)), frozenset(_chained(x.written for x in jobs)))


def _join_gemvs(steps: Sequence[Fused], program: Program, evaluate: Evaluator) -> Mapping[int, Hashable]:
    """Matmuls that stream their weights share a launch, if each can get SMs in proportion to its bytes."""
    works = {number: x.work for number, x in enumerate(steps) if isinstance(x.work, Formulas) and x.work.streams}
    target: Any = program.target
    members = [(work, steps[number].interface.sizes(evaluate)) for number, work in works.items()]
    if len(works) < 2 or gemv.starves_a_member(members, target):
        return {}
    return dict(zip(works, gemv.side_by_side(members, target), strict=True))


def _join_gemms(
    steps: Sequence[Fused], program: Program, evaluate: Evaluator, few_kernels: bool
) -> Mapping[int, Hashable]:
    if any(map(_streams, steps)):
        return {}
    return join(tuple(_sibling(x, program, evaluate, few_kernels) for x in steps), program.target)


def _streams(step: Fused) -> bool:
    return isinstance(step.work, Formulas) and step.work.streams


def _sibling(step: Fused, program: Program, evaluate: Evaluator, few_kernels: bool) -> Sibling:
    """With `few_kernels`, a kernel serves a wide range of sizes, but a plan only one octave of each."""
    work, sizes = step.work, step.interface.sizes(evaluate)
    target: Any = program.target
    assert isinstance(work, Formulas)
    if few_kernels:
        return Sibling.at(work, rounded_up(work, sizes, target), target, ends_of_octaves(sizes))
    return Sibling.at(work, sizes, target)


def _blocks_and_sizes(geometries: Sequence[tuple[Any, ...]], zero: object) -> tuple[Any, tuple[Any, ...]]:
    """The blocks of all the siblings, and their sizes followed by the first block of each but the first."""
    _, *first_blocks, blocks = itertools.accumulate((grid[0] for grid, *_ in geometries), initial=zero)
    return blocks, (*_chained(each[1] for each in geometries), *first_blocks)


def _chained(parts: Iterable[Iterable[Cell]]) -> tuple[Cell, ...]:
    return tuple(itertools.chain.from_iterable(parts))
