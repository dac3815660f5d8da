"""Finds the GEMM kernels that could share a launch: those that share an operand, and do not wait for each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusion.ir.tensor import Tensor

MOST_SIBLINGS = 4
REACH = 4
"""A sibling may move past this many other steps. Moving it further would hold its results for too long."""


class Access(NamedTuple):
    """The memory that one step of a program uses."""

    touched: frozenset[Tensor]
    """The tensors whose memory it reads or writes."""
    written: frozenset[Tensor]
    operands: frozenset[Tensor] = frozenset()
    """The tensors that it multiplies, if it is a GEMM that may share a launch."""

    def conflicts(self, other: Access) -> bool:
        return not (self.written.isdisjoint(other.touched) and other.written.isdisjoint(self.touched))


class SiblingRun(NamedTuple):
    """The positions of some consecutive steps, in an order that can run and that has the siblings side by side."""

    before: tuple[int, ...]
    siblings: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def span(self) -> slice:
        return slice(self.siblings[0], self.siblings[-1] + 1)


def sibling_runs(steps: Sequence[Access]) -> Iterator[SiblingRun]:
    """The runs with two siblings or more, in order. No two overlap."""
    start = 0
    while start < len(steps):
        run = _run_from(start, steps)
        if len(run.siblings) > 1:
            yield run
        start = run.span.stop


def _run_from(start: int, steps: Sequence[Access]) -> SiblingRun:
    """The steps between the siblings go ahead of them, unless they must wait for one."""
    run = found = SiblingRun((), (start,), ())
    shared = steps[start].operands
    for position in range(start + 1, len(steps)):
        step = steps[position]
        if not shared or len(run.siblings) == MOST_SIBLINGS or len(run.before) + len(run.after) > REACH:
            break
        if any(step.conflicts(steps[each]) for each in (*run.siblings, *run.after)):
            run = run._replace(after=(*run.after, position))
        elif shared.isdisjoint(step.operands):
            run = run._replace(before=(*run.before, position))
        else:
            run = found = run._replace(siblings=(*run.siblings, position))
            shared &= step.operands
    return found
