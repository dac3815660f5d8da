"""Fits the constants and the clocks to timings, by damped Gauss-Newton steps on their logarithms.

A candidate is taken to need its estimated cycles at its problem's clock. That clock varies around one for the device,
as a GPU slows down at its power limit. So what all the candidates of a problem share weighs less than how they differ,
which is what decides a choice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from benchmarks.costs.records import Timings
from fusion.scheduler.cost_model import SHARE, CostModel, units

NOISE = 0.03
"""The usual error in the logarithm of one time. The loss is Cauchy's, so an error far beyond this has little say."""
CLOCK_SPREAD = 0.06
"""The usual distance between the logarithms of a problem's clock and its device's."""
CONSTANT_SPREAD = 0.3
"""The distance by which the logarithm of a constant is expected to move."""
DIFFERENCE = 1e-4
"""The step of the finite differences."""
DAMPINGS = (0, 10, 100, 1e3, 1e4, 1e5)
MOST_STEPS = 25
LEAST_GAIN = 2e-3
"""The fit ends when a step lowers the loss by less than this share."""


@dataclass(frozen=True)
class Model:
    """Constants, and the clock at which each device runs their cycles."""

    costs: CostModel
    mhz: Mapping[str, float]

    @staticmethod
    def with_best_clocks(costs: CostModel, problems: Sequence[Timings]) -> "Model":
        """Gives each device the clock at which half of its estimates are too long."""
        clocks: dict[str, list[float]] = {}
        for each in problems:
            clocks.setdefault(each.device, []).extend(np.divide(each.cycles(costs), each.us))
        return Model(costs, {device: float(np.median(each)) for device, each in clocks.items()})

    def us(self, timings: Timings) -> np.ndarray:
        return np.array(timings.cycles(self.costs)) / self.mhz[timings.device]


class _Objective:
    """The loss, as a function of the changes in the logarithms of the constants, and then of all the clocks."""

    def __init__(self, problems: Sequence[Timings], start: Model) -> None:
        self.problems, self.start = problems, np.array(astuple(start.costs), dtype=float)
        self.count = len(self.start)
        owners = np.repeat(np.arange(len(problems)), [len(each.us) for each in problems])
        on_device = np.array([[each.device == device for device in start.mhz] for each in problems])
        self.clocks = np.hstack([on_device, np.eye(len(problems))])[owners]
        """For each candidate, a 1 under the clock of its device and under that of its problem."""
        self.measured = np.log([us * start.mhz[each.device] for each in problems for us in each.us])
        spreads = [CONSTANT_SPREAD] * self.count + [np.inf] * len(start.mhz) + [CLOCK_SPREAD] * len(problems)
        self.prior = np.array(spreads) ** -2
        self.most = np.full(len(spreads), np.inf)
        self.most[: self.count] = np.where([x == SHARE for x in units().values()], -np.log(self.start), np.inf)

    def costs(self, x: np.ndarray) -> CostModel:
        return CostModel(*(self.start * np.exp(x[: self.count])).tolist())

    def errors(self, x: np.ndarray) -> np.ndarray:
        costs = self.costs(x)
        estimated = np.log([cycles for each in self.problems for cycles in each.cycles(costs)])
        return estimated - self.clocks @ x[self.count :] - self.measured

    def loss(self, x: np.ndarray, errors: np.ndarray) -> float:
        return float(np.log1p((errors / NOISE) ** 2).sum() + self.prior @ x**2)

    def slopes(self, x: np.ndarray, errors: np.ndarray) -> np.ndarray:
        steps = DIFFERENCE * np.eye(self.count, len(x))
        return np.column_stack([*((self.errors(x + step) - errors) / DIFFERENCE for step in steps), -self.clocks])

    def step(self, x: np.ndarray, errors: np.ndarray, slopes: np.ndarray, damping: float) -> np.ndarray:
        """The best point if the errors were linear. The weights of the robust loss are found by repeating the solve."""
        change = np.zeros_like(x)
        for _ in range(5):
            weighted = slopes.T / (NOISE**2 + (errors + slopes @ change) ** 2)
            curvature = weighted @ slopes + np.diag(self.prior + damping)
            change = -np.linalg.solve(curvature, weighted @ errors + self.prior * x)
        return np.minimum(x + change, self.most)


def refit(problems: Sequence[Timings], start: Model) -> tuple[Model, dict[str, float]]:
    """The fitted model, and for each constant the share of its prior uncertainty that the timings remove."""
    objective = _Objective(problems, start)
    x = np.zeros(len(objective.prior))
    errors = objective.errors(x)
    for _ in range(MOST_STEPS):
        slopes, before = objective.slopes(x, errors), objective.loss(x, errors)
        for damping in DAMPINGS:
            tried = objective.step(x, errors, slopes, damping)
            if objective.loss(tried, found := objective.errors(tried)) < before:
                x, errors = tried, found
                break
        if objective.loss(x, errors) >= (1 - LEAST_GAIN) * before:
            break
    curvature = slopes.T / (NOISE**2 + errors**2) @ slopes + np.diag(objective.prior)
    known = 1 - np.sqrt(np.diag(np.linalg.inv(curvature))[: objective.count]) / CONSTANT_SPREAD
    clocks = {name: mhz * float(np.exp(y)) for (name, mhz), y in zip(start.mhz.items(), x[objective.count :])}
    return Model(objective.costs(x), clocks), dict(zip(units(), known.clip(0).tolist(), strict=True))
