"""Cuts an unrolled loop into runs of iterations that need the same tests.

Only the first and the last vectors of a held row can fall outside it, so those between are spared their guards.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fusion.ir.arithmetic import Rewriter, conjuncts, substitute
from fusion.ir.scalar import Scalar, as_index, variable
from fusion.lowering.simt.kernel import Assign, Block, For, If, Kernel, Statement, guarded, loops, rewrite, statements
from fusion.scheduler.schedule.nest import ParallelType

MAX_RUNS = 4


def peel(kernel: Kernel) -> Kernel:
    return kernel.rewritten(_peel)


def _peel(loop: Statement) -> Iterator[Statement]:
    runs = _runs(loop) if isinstance(loop, For) and loop.kind is ParallelType.unroll else []
    if not isinstance(loop, For) or not 1 < len(runs) <= MAX_RUNS:
        yield loop
        return
    for run in runs:
        index = variable(f"{loop.index.name}.from{run[0]}", len(run))
        if body := _substituted(loop.body, Rewriter({loop.index: index + run[0]})):
            yield from loops([index], body)


def _runs(loop: For) -> list[list[int]]:
    inside = list(statements(loop.body))
    if not all(isinstance(each, For | Assign) or (isinstance(each, If) and not each.otherwise) for each in inside):
        return []
    tests = [test for each in inside if isinstance(each, If) for test in conjuncts(each.test)]

    def outcomes(iteration: int) -> list[Scalar | None]:
        at = (substitute(test, {loop.index: as_index(iteration)}) for test in tests if loop.index in test.variables)
        return [outcome if outcome.is_constant else None for outcome in at]

    return [list(run) for _, run in itertools.groupby(range(loop.index.args[0].value), outcomes)]


def _substituted(block: Block, change: Rewriter) -> Block:
    def visit(statement: Statement) -> Block:
        match statement:
            case If(test, body):
                return guarded(change(test), body)
            case Assign(places, values):
                return (Assign(tuple(map(change, places)), tuple(map(change, values))),)
        return (statement,) if not isinstance(statement, For) or statement.body else ()

    return rewrite(block, visit)
