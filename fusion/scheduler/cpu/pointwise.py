"""Segments without reductions: SIMD loops over runs."""

from __future__ import annotations

from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import find
from fusion.scheduler.access import next_power_of_two
from fusion.scheduler.cpu.simd import by_runs, in_runs, run_length, to_a_thread
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import pointwise
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "pointwise"

LONGEST_PIECE = 4096

accept = pointwise.accept


@dataclass(frozen=True)
class Params:
    piece: int
    """The elements of one SIMD loop."""


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    run = run_length(formulas, formulas.rows)
    return Params(min(run.value if run.is_constant else max(next_power_of_two(sizes(run)), 256), LONGEST_PIECE))


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    nest = in_runs(Nest.over(formulas.rows), 0, run_length(formulas, formulas.rows))
    nest = nest.split(1, params.piece).bind(2, ParallelType.vectorize).merge(0, 1)
    if find("checked", (store.offset for store in formulas.stores)):
        # Updates of one element then come in order, with no atomics.
        return Scheduled(Schedule(by_runs([Stage(nest, formulas.stores)]), "one thread scatters"))
    stage = Stage(nest.bind(0, ParallelType.grid_x), formulas.stores)
    return Scheduled(Schedule(by_runs([stage]), f"blocks of {params.piece} elements", grain=to_a_thread(params.piece)))
