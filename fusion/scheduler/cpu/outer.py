"""Reductions across memory. A thread walks down a strip of results, whose totals stay in the first-level cache."""

from __future__ import annotations

from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.scheduler.access import ceil_div, next_power_of_two, size_class
from fusion.scheduler.cpu.cascade import TERMS, Walk
from fusion.scheduler.cpu.simd import GRAIN, by_runs, in_runs, run_length, to_a_thread
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import outer
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.split_reduction import split_first_pass
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "outer"

WIDEST_STRIP = 4096

accept = outer.accept


@dataclass(frozen=True)
class Params:
    width: int
    grain: int
    """Strips that are worth a thread."""
    terms: int
    parts: int
    """Blocks that share a strip."""


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    length, results = next_power_of_two(sizes(formulas.columns.extent)), size_class(formulas.rows, sizes)
    width = strip_width(formulas, sizes)
    blocks, strips = min(target.device.cores, results * length // GRAIN), ceil_div(results, width)
    # A few strips would not divide evenly among the threads.
    parts = min(blocks, length // TERMS) if strips < 4 * blocks and not formulas.combines_partials else 1
    return Params(width, to_a_thread(width * length), min(TERMS, length), max(parts, 1))


shrink = cannot_shrink


def strip_width(formulas: Formulas, sizes: Evaluator) -> int:
    run = size_class(Axis("run", run_length(formulas, formulas.rows)), sizes)
    return run if run <= WIDEST_STRIP else 64 * ceil_div(run, 64 * ceil_div(run, WIDEST_STRIP))


def in_strips(formulas: Formulas, width: int) -> Nest:
    """Loops over strips, down one, and across it."""
    nest = in_runs(Nest.over(formulas.rows, formulas.columns), 0, run_length(formulas, formulas.rows))
    nest = nest.split(1, width).merge(0, 1).reorder([0, 2, 1])
    return nest.bind(0, ParallelType.grid_x).bind(2, ParallelType.vectorize)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    nest = in_strips(formulas, params.width).split(1, params.terms)
    rest: tuple[Formulas, ...] = ()
    summary = f"strips of {params.width} results"
    if params.parts > 1:
        nest = nest.split(1, params.parts, inner=False).bind(1, ParallelType.grid_y)
        summary += f", in {params.parts} parts"
        if formulas.row_reductions:
            formulas, rest = split_first_pass(formulas, nest.axes[1], rows_inner=True)
    return Scheduled(Schedule(by_runs(Walk(formulas, nest, nest.axes[-2]).stages()), summary, grain=params.grain), rest)
