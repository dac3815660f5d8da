"""What a run's JSON holds, and the figures that follow from it.

A run has `machine`, `contenders`, `versions`, `skipped`, `seed`, `host` (a result a contender) and `cases`. A case has
`name`, `suites`, `in_means` and `results` (again one a contender).
"""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]

PEERS = ("eager", "inductor", "nvfuser", "liger")
COMPILERS = ("fusion", "inductor", "nvfuser")
TITLES = {"inductor": "Inductor", "nvfuser": "nvFuser", "liger": "Liger", "eager": "Eager"}


def is_valid(result: Record) -> bool:
    return "us" in result and "wrong" not in result


def add_ratios(case: Record, ceiling_bytes_per_us: float) -> None:
    """Adds each contender's ratios to the floor and to the best peer. Wrong results are left out."""
    results = case["results"]
    for result in results.values():
        if "floor_bytes" in result:
            case["floor_us"] = result["floor_bytes"] / ceiling_bytes_per_us
    valid = {name: result for name, result in results.items() if is_valid(result)}
    for name, result in valid.items():
        result["share"] = case["floor_us"] / result["us"]
        if rivals := [other["us"] for peer, other in valid.items() if peer in PEERS and peer != name]:
            result["vs_best_peer"] = min(rivals) / result["us"]
        if "inductor" in valid:
            result["vs_inductor"] = valid["inductor"]["us"] / result["us"]
    peers_cold = [other["cold_s"] for peer, other in valid.items() if peer in PEERS and "cold_s" in other]
    if peers_cold and "cold_s" in valid.get("fusion", {}):
        valid["fusion"]["cold_vs_best_peer"] = valid["fusion"]["cold_s"] / min(peers_cold)


def suites(run: Record) -> dict[str, list[Record]]:
    grouped: dict[str, list[Record]] = {}
    for case in run["cases"]:
        for suite in case["suites"]:
            grouped.setdefault(suite, []).append(case)
    return grouped


@dataclass(frozen=True)
class Mean:
    """The values of one figure in a suite, which some of its `cases` may lack."""

    values: list[float]
    cases: int

    @staticmethod
    def of(cases: Iterable[Record], contender: str, figure: str) -> "Mean":
        results = [case["results"].get(contender, {}) for case in cases if case["in_means"]]
        return Mean([result[figure] for result in results if figure in result], len(results))

    def text(self, spec: str) -> str:
        """The geometric mean, with the fraction of cases that it covers unless that is all of them."""
        if not self.values:
            return "-"
        part = f" ({len(self.values)}/{self.cases})" if len(self.values) < self.cases else ""
        return format(statistics.geometric_mean(self.values), spec) + part


def cell(result: Record, figure: str, spec: str) -> str:
    return format(result[figure], spec) if figure in result else "-"


def time_cell(result: Record) -> str:
    if "error" in result:
        return "failed"
    return "wrong" if "wrong" in result else cell(result, "us", ".0f" if result.get("us", 0) >= 1000 else ".1f")


def plan_cell(result: Record) -> str:
    steps = Counter(result.get("schedulers", []) + ["ATen"] * len(result.get("fallbacks", [])))
    return "+".join(name if count == 1 else f"{count}*{name}" for name, count in steps.items()) or "-"


def problems(run: Record) -> Iterator[str]:
    """One line for each thing that went wrong, fusion's first."""
    cases = [*run["cases"], {"name": "host time", "results": run["host"]}]
    for name in sorted(run["contenders"], key=lambda name: name != "fusion"):
        if name in run["skipped"]:
            yield f"{name} was skipped: {first_line(run['skipped'][name])}"
        for case in cases:
            for problem in problems_of(case["results"].get(name, {})):
                yield f"{name}, {case['name']}: {problem}"


def problems_of(result: Record) -> Iterator[str]:
    if "error" in result:
        yield f"{result['activity']}: {first_line(result['error'])}"
    for key in ("wrong", "note"):
        if key in result:
            yield first_line(result[key])
    if result.get("repeatable") is False:
        yield "two runs differ in their bits"


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:160]
