"""Refits the constants to some of the timed problems, and reports the error and the regret on the others."""

import argparse
import json
import statistics
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from benchmarks.costs.problems import FAMILIES, Problem
from benchmarks.costs.records import Timings
from benchmarks.costs.regression import Model, refit
from fusion.scheduler.cost_model import units

HELD_OUT = 3
"""One problem in this many is kept from the fit."""


def is_held_out(problem: Problem) -> bool:
    """The sizes alone decide, so that a shape which is in several runs or forms is never on both sides."""
    return zlib.crc32(f"{problem.m} {problem.n} {problem.k}".encode()) % HELD_OUT == 0


@dataclass(frozen=True)
class Score:
    """How well a model does on one problem."""

    timings: Timings
    predicted: np.ndarray

    @property
    def errors(self) -> np.ndarray:
        """The logarithm of each estimate over its time."""
        return np.log(self.predicted / self.timings.us)

    @property
    def regret(self) -> float:
        """The time of the candidate with the least estimate, over that of the fastest."""
        return self.timings.us[self.predicted.argmin()] / min(self.timings.us)

    def candidate(self, number: int) -> str:
        us, config = self.timings.us[number], self.timings.estimates[number].config
        return f"{us:.1f} us, estimated {self.predicted[number]:.1f}: {config}"


def scores(model: Model, problems: Sequence[Timings]) -> list[Score]:
    return [Score(each, model.us(each)) for each in problems]


def mean_error(scored: Sequence[Score]) -> float:
    """The geometric mean of the factor by which an estimate is too long or too short, less 1."""
    return float(np.expm1(np.abs(np.concatenate([each.errors for each in scored])).mean()))


def mean_regret(scored: Sequence[Score]) -> float:
    return statistics.geometric_mean(each.regret for each in scored) - 1


def _constants(before: Model, after: Model, known: Mapping[str, float]) -> Iterator[str]:
    yield f"{'Constant':26}{'Before':>9}{'After':>9}{'Change':>8}{'Known':>7}  Unit"
    old, new = asdict(before.costs), asdict(after.costs)
    for name, unit in units().items():
        yield f"{name:26}{old[name]:9.4g}{new[name]:9.4g}{new[name] / old[name] - 1:+8.0%}{known[name]:7.0%}  {unit}"
    for device, mhz in before.mhz.items():
        yield f"{'clock':26}{mhz:9.4g}{after.mhz[device]:9.4g}{after.mhz[device] / mhz - 1:+8.0%}{'':7}  MHz, {device}"


def _table(before: Model, after: Model, rows: Mapping[str, Sequence[Timings]]) -> Iterator[str]:
    yield f"{'Before and after':18}{'Problems':>8}{'Error':>16}{'Regret':>16}{'Worst regret':>16}{'Untimed':>9}"
    for title, problems in rows.items():
        if problems:
            both = scores(before, problems), scores(after, problems)
            worst = [max(each.regret for each in scored) - 1 for scored in both]
            cells = "".join(f"{each:8.1%}" for each in (*map(mean_error, both), *map(mean_regret, both), *worst))
            yield f"{title:18}{len(problems):8}{cells}{sum(_is_untimed(after, each) for each in problems):9}"


def _is_untimed(model: Model, timings: Timings) -> bool:
    """True if the scheduler, given these constants, would take a configuration that has no time to judge it by."""
    return timings.search.with_costs(model.costs).chosen() not in [each.config for each in timings.estimates]


def _worst(title: str, scored: Sequence[Score], count: int) -> Iterator[str]:
    yield f"The worst held-out regrets {title}"
    for each in sorted((x for x in scored if x.regret > 1), key=lambda x: -x.regret)[:count]:
        yield f"{each.regret - 1:7.1%} {each.timings.search.problem.name}"
        yield f"        pick {each.candidate(each.predicted.argmin())}"
        yield f"        best {each.candidate(np.argmin(each.timings.us))}"
    yield f"The worst held-out errors {title}"
    for each in sorted(scored, key=lambda x: -np.abs(x.errors).max())[:count]:
        at = np.abs(each.errors).argmax()
        yield f"{np.expm1(each.errors[at]):+7.1%} {each.timings.search.problem.name}, {each.candidate(at)}"


def fit(options: argparse.Namespace) -> None:
    records = [record for path in options.runs for record in json.loads(path.read_text())["problems"]]
    problems = [*filter(None, map(Timings.of, records))]
    held_out = [each for each in problems if is_held_out(each.search.problem)]
    fitted = [each for each in problems if not is_held_out(each.search.problem)]
    if not held_out or {each.device for each in held_out} - {each.device for each in fitted}:
        sys.exit(f"{len(problems)} timed problems are too few to fit some and to hold out others")
    costs, *others = {each.search.target.costs for each in problems}
    if others:
        sys.exit("Hopper and the other generations have constants of their own, so their runs must be fitted apart")
    before = Model.with_best_clocks(costs, fitted)
    after, known = refit(fitted, before)

    families = {name: [each for each in held_out if each.search.problem.family == name] for name in FAMILIES}
    print(f"{sum(len(each.us) for each in problems)} candidates of {len(problems)} problems", end="\n\n")
    print(*_constants(before, after, known), "", sep="\n")
    print(*_worst("before", scores(before, held_out), options.worst), "", sep="\n")
    print(*_worst("after", scores(after, held_out), options.worst), "", sep="\n")
    print(*_table(before, after, families | {"all held out": held_out, "all fitted": fitted}), sep="\n")
