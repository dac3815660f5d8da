"""Gives each statement the predicates that it needs, and no others. There are three kinds:

- Bounds: a split that does not divide its axis, and a widened axis, run past the ends.
- Threads: a launch dimension may be wider than the axis that is bound to it.
- Redundant writes: threads that differ only along a dimension that a stage does not use would all write the same.

A predicate that the ranges of its indices prove true folds away as it is built.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusion.ir.arithmetic import all_of, conjuncts, in_range
from fusion.ir.index import less, within
from fusion.ir.scalar import FALSE, Scalar, find, walk
from fusion.lowering.simt.indexing import loop_index, positions
from fusion.lowering.simt.kernel import Assign, Block, Effect, Kernel, Statement, guarded
from fusion.scheduler.schedule.buffers import GLOBAL, LOCAL, SHARED
from fusion.scheduler.schedule.nest import BLOCKS, THREADS, Axis, Nest, ParallelType, Split, Widen, results, sources
from fusion.scheduler.schedule.stages import Stage


def add_predicates(kernel: Kernel) -> Kernel:
    def visit(statement: Statement) -> Block:
        if isinstance(statement, Effect) and statement.stage is not None:
            once_per_block = first_of_unbound(statement.stage, kernel, THREADS)
            return guarded(all_of(once_per_block), (replace(statement, stage=None),))
        if not isinstance(statement, Assign) or statement.stage is None:
            return (statement,)
        tests = () if statement.initializes else _needed_tests(statement, statement.stage, kernel)
        return guarded(all_of(tests), (replace(statement, stage=None),))

    return kernel.rewritten(visit)


def _needed_tests(statement: Assign, stage: Stage, kernel: Kernel) -> Iterator[Scalar]:
    """The predicates of an assignment. A write to memory needs them all.

    Registers may hold garbage outside the domain, unless it would be reduced, scanned, checked or used as an address.
    """
    memories = {place.attr.memory for place in statement.places} - {LOCAL}
    risky = [x for x in walk(statement.values) if x.op == "checked" or (x.op == "load" and _may_be_out_of_bounds(x))]
    # Testing the indices in an address is not enough if part of the address is itself loaded. Nor is it in shared
    # memory, which holds only what this block has written.
    indirect = any(inner.op == "load" for x in risky for inner in walk(x.args))
    reads_shared = any(x.op == "load" and x.attr.memory is SHARED for x in risky)
    needs_all = memories or indirect or reads_shared or find("asserted", statement.values)
    addressing = frozenset().union(*(x.variables for x in risky))
    combined = stage.reduced | stage.scanned
    for axis, test in range_tests(stage.nest, kernel):
        if needs_all or test is FALSE or test.variables & addressing or stage.nest.descendants(axis) & combined:
            yield test
    if memories:
        yield from first_of_unbound(stage, kernel, THREADS + BLOCKS if GLOBAL in memories else THREADS)


def _may_be_out_of_bounds(access: Scalar) -> bool:
    return access.attr.memory is not LOCAL or not within(access.args[0], access.attr.size)


def first_of_unbound(stage: Stage, kernel: Kernel, dimensions: Sequence[ParallelType]) -> Iterator[Scalar]:
    """Predicates that select index 0 along each of `dimensions` that the stage does not use."""
    unbound = set(dimensions) - {loop.binding for loop in stage.nest.loops}
    return (less(index, 1) for dimension, index in kernel.launch.items() if dimension in unbound)


def range_tests(nest: Nest, kernel: Kernel) -> Iterator[tuple[Axis, Scalar]]:
    """Each test that an iteration must pass to be a point of the domain, with the axis that it is about."""
    at = positions(nest, kernel.launch)
    tests = [(loop.axis, less(loop_index(loop, kernel.launch), loop.axis.extent)) for loop in nest.loops]
    # An outer axis, or a wide one, that runs past its end takes the axis that it came from past its end too.
    tested = (each for each in nest.transforms if isinstance(each, Split | Widen) and nest.covers(*sources(each)))
    implied = {results(each)[0] for each in tested}
    for transform in nest.transforms:
        if isinstance(transform, Widen) and not transform.is_halo:
            tests.append((transform.original, in_range(at[transform.original], transform.original.extent)))
        elif isinstance(transform, Split) and transform.whole not in implied:
            tests.append((transform.whole, less(at[transform.whole], transform.whole.extent)))
    return ((axis, part) for axis, test in tests if nest.covers(axis) for part in conjuncts(test))
