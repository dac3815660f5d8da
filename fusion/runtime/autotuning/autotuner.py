"""Answers a planner's questions from the verdicts of races.

Planning itself times nothing. A question whose race has not been run gets the default as its answer, and opens a
contest. The open contests are then compiled together and raced, and planning starts again, until it opens none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from fusion.backends.interface import CodegenTarget, Jit
from fusion.ir.evaluate import Evaluator
from fusion.runtime.autotuning import verdicts
from fusion.runtime.autotuning.contests import DEFAULT, Contest, compile_contests
from fusion.runtime.autotuning.eligibility import why_not_tuned
from fusion.runtime.autotuning.verdicts import LIBRARY, Verdict
from fusion.runtime.kernels import Builds, rounded_up, scheduler_of
from fusion.runtime.plan import Plan
from fusion.runtime.program import Program
from fusion.runtime.progress import progress
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.partition.dispatch import Measured
from fusion.scheduler.target import Work

Planned = TypeVar("Planned")

LEAST_BYTES = 64 << 10
"""Work on fewer bytes takes as long as its launch, whatever its schedule is."""


class Autotuner:
    """Tunes the work of one call. Without a `jit`, its device is only described, and every default is kept."""

    def __init__(
        self, target: CodegenTarget, jit: Jit | None, device: torch.device, *, few_kernels: bool, is_deterministic: bool
    ) -> None:
        self._target, self._jit, self._device = target, jit, device
        self._few_kernels, self._is_deterministic = few_kernels, is_deterministic
        self._open: dict[str, Contest] = {}
        self._decided: dict[str, Verdict] = {}
        self._notes: list[str] = []
        self.is_provisional = jit is None
        """True if one of its answers did not come from a complete race."""

    def params(self, work: Work, sizes: Evaluator) -> Hashable:
        """The parameters that have beaten the scheduler's choice, or else None."""
        name = scheduler_of(work, self._target).NAME
        if isinstance(contest := self._contest(work, sizes), str):
            self._notes.append(f"{name}: not tuned, as {contest}")
            return None
        if (verdict := self._verdict(contest)) is None:
            return None
        self._notes.append(f"{name}: {_described(verdict)}")
        return contest.challengers.get(verdict.winner(DEFAULT))

    def against_library(self, work: Formulas, sizes: Evaluator) -> Measured | None:
        """How a GEMM's best kernel has fared against cuBLAS, if they have raced."""
        if isinstance(contest := self._contest(work, sizes), str) or contest.library is None:
            return None
        if (verdict := self._verdict(contest)) is None or LIBRARY not in verdict.timings:
            return None
        ours, theirs = verdict.timings[verdict.winner(DEFAULT)], verdict.timings[LIBRARY]
        return Measured(theirs.low / ours.high, theirs.high / ours.low, ours.median, theirs.median)

    def settled(self, plan: Callable[[], Planned]) -> Planned:
        """What `plan` gives once every question that it asks has been answered by a race."""
        while True:
            self._notes.clear()
            planned = plan()
            if not self._open:
                return planned
            self._run_races()

    def look_ahead(self, builds: Builds) -> None:
        """Starts to compile the candidates of the open contests, and leaves their races to a later tuner."""
        for contest in self._open.values():
            assert self._jit is not None
            builds.start(self._jit, contest.codes)

    def annotated(self, plan: Plan, program: Program) -> Plan:
        """The program's plan with a line on each choice in it."""
        shared = (each.kernel.scheduler for each in plan.launches if each.siblings or each.code.table)
        notes = *self._notes, *(f"{name}: not tuned, as it shares its launch" for name in shared)
        return replace(plan, tuning=notes, is_provisional=self.is_provisional or program.is_provisional)

    def _contest(self, work: Work, sizes: Evaluator) -> Contest | str:
        """The work's contest, or the reason why it has none."""
        if reason := why_not_tuned(work, is_deterministic=self._is_deterministic):
            return reason
        if self._jit is None:
            return "the GPU is only described"
        values: Any = tuple(sizes.symbols().items())
        contest = _contest_at(work, values, self._few_kernels, self._target, self._device)
        if contest.nbytes < LEAST_BYTES:
            return "it is too small to gain"
        return contest if contest.challengers or contest.library else "its scheduler has one candidate"

    def _verdict(self, contest: Contest) -> Verdict | None:
        if (verdict := self._decided.get(contest.key) or verdicts.find(contest.key)) is None:
            self._open.setdefault(contest.key, contest)
        elif not verdict.is_complete:
            self.is_provisional = True
        return verdict

    def _run_races(self) -> None:
        contests, self._open, activity = list(self._open.values()), {}, "compiling candidates"
        assert self._jit is not None
        with progress(lambda: f"tuning: {activity}"):
            compile_contests(contests, self._jit)
            for number, contest in enumerate(contests, 1):
                activity = f"race {number} of {len(contests)}, {contest.scheduler}"
                self._decided[contest.key] = verdicts.decide(contest.key, functools.partial(contest.run, self._jit))


@functools.lru_cache(maxsize=256)
def _contest_at(work: Work, values: Any, few_kernels: bool, target: CodegenTarget, device: torch.device) -> Contest:
    sizes = Evaluator(values)
    chosen_for = rounded_up(work, sizes, target) if few_kernels and isinstance(work, Formulas) else sizes
    return Contest(work, sizes, chosen_for, target, device)


def _described(verdict: Verdict) -> str:
    if verdict.obstacle:
        return f"not tuned, as {verdict.obstacle}"
    timings, winner = verdict.timings, verdict.winner(DEFAULT)
    count, default = len(timings.keys() - {LIBRARY}), timings[DEFAULT].median
    found = f"the default is kept, at {default:.1f} us"
    if winner != DEFAULT:
        found = f"the winner takes {timings[winner].median:.1f} us, and the default {default:.1f} us"
    library = f"; cuBLAS's matmuls take {timings[LIBRARY].median:.1f} us" if LIBRARY in timings else ""
    return f"of {count} candidate{'s' * (count > 1)} {found}{library}"
