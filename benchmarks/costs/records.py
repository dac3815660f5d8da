"""What the JSON of a run holds, and how the estimates are rebuilt from it.

A run has its `seed`, and a record for each of its `problems`. A record has the `problem`, the `device`, and either an
`error` or its `candidates`, of which the first is the scheduler's choice. A candidate has its `config`, the `cycles`
that were estimated, and either its time in `us` or an `error`.
"""

from dataclasses import asdict, dataclass, fields, replace

from benchmarks.costs.candidates import Search
from benchmarks.costs.problems import Problem
from benchmarks.results import Record
from fusion.scheduler.cost_model import CostModel
from fusion.scheduler.device import Device
from fusion.scheduler.gemm.config import GemmConfig
from fusion.scheduler.gemm.cost import Estimate


def record_of(search: Search, outcomes: dict[GemmConfig, Record]) -> Record:
    """The record of a problem, given the time or the error of each of its candidates."""
    names = [each.name for each in fields(GemmConfig) if each.name != "atoms"]
    candidates = [
        {"config": {name: getattr(config, name) for name in names}, "cycles": search.estimate(config).total()} | outcome
        for config, outcome in outcomes.items()
    ]
    return {"problem": asdict(search.problem), "device": asdict(search.target.device), "candidates": candidates}


@dataclass(frozen=True)
class Timings:
    """The candidates of one problem that gave the right result, and the microseconds of each."""

    search: Search
    estimates: list[Estimate]
    us: list[float]

    @staticmethod
    def of(record: Record) -> "Timings | None":
        """None if fewer than two candidates were timed, as the problem then offers no choice."""
        timed = [each for each in record.get("candidates", ()) if "us" in each]
        if len(timed) < 2:
            return None
        device = Device(**record["device"] | {"capability": tuple(record["device"]["capability"])})
        search = Search.described(Problem(**record["problem"]), device)
        configs = (GemmConfig(**x["config"], atoms=search.target.atoms) for x in timed)
        return Timings(search, [*map(search.estimate, configs)], [x["us"] for x in timed])

    @property
    def device(self) -> str:
        return self.search.target.device.name

    def cycles(self, costs: CostModel) -> list[float]:
        return [replace(each, costs=costs).total() for each in self.estimates]
