"""Loop peeling: cuts an unrolled loop into ranges of iterations that need the same predicates.

Only the first and the last vectors of a register-cached row can fall outside it, so those between lose their
predicates.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fusion.ir.arithmetic import Rewriter, conjuncts, substitute
from fusion.ir.scalar import Scalar, as_index, variable
from fusion.lowering.simt.kernel import Assign, Block, For, If, Kernel, Statement, guarded, loops, rewrite, statements
from fusion.scheduler.schedule.nest import ParallelType

MAX_RANGES = 4
"""A loop that would fall into more ranges than this is left whole."""


def peel(kernel: Kernel) -> Kernel:
    return kernel.rewritten(_peel)


def _peel(loop: Statement) -> Iterator[Statement]:
    ranges = _ranges(loop) if isinstance(loop, For) and loop.kind is ParallelType.unroll else []
    if not isinstance(loop, For) or not 1 < len(ranges) <= MAX_RANGES:
        yield loop
        return
    for iterations in ranges:
        index = variable(f"{loop.index.name}.from{iterations[0]}", len(iterations))
        if body := _substituted(loop.body, Rewriter({loop.index: index + iterations[0]})):
            yield from loops([index], body)


def _ranges(loop: For) -> list[list[int]]:
    """The consecutive iterations in which the same tests are known to be true, or known to be false."""
    inside = list(statements(loop.body))
    if not all(isinstance(each, For | Assign) or (isinstance(each, If) and not each.otherwise) for each in inside):
        return []
    tests = [test for each in inside if isinstance(each, If) for test in conjuncts(each.test)]

    def outcomes(iteration: int) -> list[Scalar | None]:
        at = (substitute(test, {loop.index: as_index(iteration)}) for test in tests if loop.index in test.variables)
        return [outcome if outcome.is_constant else None for outcome in at]

    return [list(iterations) for _, iterations in itertools.groupby(range(loop.index.args[0].value), outcomes)]


def _substituted(block: Block, change: Rewriter) -> Block:
    """The block after a change of index, without the branches and loops that the change makes dead."""

    def visit(statement: Statement) -> Block:
        match statement:
            case If(test, body):
                return guarded(change(test), body)
            case Assign(places, values):
                return (Assign(tuple(map(change, places)), tuple(map(change, values))),)
        return (statement,) if not isinstance(statement, For) or statement.body else ()

    return rewrite(block, visit)
