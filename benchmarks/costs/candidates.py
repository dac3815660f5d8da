"""Lists the configurations of a problem, picks those that are worth timing, and runs the problem under one."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks import races
from benchmarks.costs.problems import Problem
from benchmarks.costs.programs import Defined
from fusion.backends.cuda.target import gpu_target
from fusion.gemm.calls import prepared_by
from fusion.ir.evaluate import Evaluator
from fusion.runtime import Report
from fusion.scheduler import gemm
from fusion.scheduler.cost_model import CostModel
from fusion.scheduler.device import Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gemm.analysis import analyze
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.cost import Estimate
from fusion.scheduler.target import Target

SLOWEST = 2.0
"""A candidate whose estimate exceeds the best one's by more than this factor is never timed."""


class Forced:
    """Runs a case with `choose` in place of the scheduler's. It has an executor of its own, and so shares no plan."""

    def __init__(
        self, case: races.Case, arguments: list[Tensor], backend: str | None, choose: Callable[..., GemmConfig]
    ) -> None:
        self._forcing = functools.partial(mock.patch.object, gemm, "choose", choose)
        if isinstance(case, Defined):
            definition = case.definition(arguments, backend)
            self._run, self._explain = definition.execute, definition.explain
            return
        call, results = case.contender("fusion", backend), []
        ((shared, tensors),) = prepared_by(lambda: results.extend(call(arguments)))
        executor, positions = copy.copy(shared), {id(x): at for at, x in enumerate(arguments)}
        passed, written = ([positions[id(x)] for x in each] for each in (tensors, results))

        def run(given: list[Tensor]) -> list[Tensor]:
            executor.run([given[at] for at in passed])
            return [given[at] for at in written]

        self._run, self._explain = run, lambda given: executor.explain([given[at] for at in passed])

    def __call__(self, arguments: list[Tensor]) -> list[Tensor]:
        with self._forcing():
            return self._run(arguments)

    def compile(self, arguments: list[Tensor]) -> Report:
        """Compiles the kernel, and runs nothing. Raises unless one GEMM kernel is all that a call launches."""
        with self._forcing():
            report = self._explain(arguments)
        kernels = [each.scheduler for each in report.kernels]
        # Without clusters, a small kernel first clears the counters of split-K.
        clears = ["pointwise"] * any("split-K" in each.schedule for each in report.kernels)
        if kernels not in ([gemm.NAME], [*clears, gemm.NAME]) or report.fallbacks:
            raise RuntimeError(f"one GEMM kernel was expected, but the plan has {[*kernels, *report.fallbacks]}")
        return report


class _Asked(Exception):
    """Ends the planning of a call as soon as the scheduler is asked to choose."""


@dataclass(frozen=True)
class Search:
    """A problem, with the arguments that the scheduler's `choose` gets for it."""

    problem: Problem
    formulas: Formulas
    sizes: Evaluator
    target: Target[Device]

    @staticmethod
    def of(problem: Problem, arguments: list[Tensor], backend: str | None) -> "Search":
        asked: list[Any] = []

        def stop(*given: Any) -> GemmConfig:
            asked.extend(given)
            raise _Asked

        with contextlib.suppress(_Asked):
            Forced(problem.case, arguments, backend, stop).compile(arguments)
        return Search(problem, *asked)

    @staticmethod
    def described(problem: Problem, device: Device) -> "Search":
        """The search for a GPU that need not be present. No tensor's memory is filled."""
        search = Search.of(problem, problem.case.arguments("cpu", filled=False), "cuda")
        return replace(search, target=gpu_target(device))

    def with_costs(self, costs: CostModel) -> "Search":
        return replace(self, target=replace(self.target, costs=costs))

    def chosen(self) -> GemmConfig:
        """The configuration that the scheduler takes."""
        return gemm.choose(self.formulas, self.sizes, self.target)

    def estimate(self, config: GemmConfig) -> Estimate:
        sizes = self.problem.sizes._replace(alignments=gemm.alignments(self.formulas, self.sizes))
        return gemm.estimate(analyze(self.formulas, config.swap_ab), config, sizes, self.target)

    def worth_timing(self, best: int, others: int, source: random.Random) -> list[GemmConfig]:
        """The `best` first choices of the scheduler, and then `others` that differ in kind as far as they can."""
        ranked = list(dict.fromkeys([self.chosen(), *gemm.alternatives(self.formulas, self.sizes, self.target)]))
        limit = SLOWEST * self.estimate(ranked[0]).total()
        rest = [each for each in ranked[best:] if self.estimate(each).total() <= limit]
        return [*ranked[:best], *_spread(rest, others, source)]


def _spread(ranked: Sequence[GemmConfig], count: int, source: random.Random) -> list[GemmConfig]:
    """Takes the best of each kind in random order, then the second best of each, and so on."""
    kinds: dict[Hashable, list[GemmConfig]] = {}
    for x in ranked:
        kind = x.mma_tiles, x.warpgroups, x.pingpong, x.swap_ab, x.cluster_m, x.cluster_n, x.split_k
        kinds.setdefault((*kind, x.warpgroups_n, x.ctas_per_sm), []).append(x)
    places = {x: (place, source.random()) for members in kinds.values() for place, x in enumerate(members)}
    return sorted(places, key=places.__getitem__)[:count]
