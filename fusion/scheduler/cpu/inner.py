"""Reductions along memory, alone or beside column totals. A thread takes whole rows, or a part of a very long one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ZERO, as_index
from fusion.scheduler.access import ceil_div, next_power_of_two, row_count, size_class
from fusion.scheduler.cpu.cascade import TERMS, Walk, in_levels
from fusion.scheduler.cpu.simd import GRAIN, SCRATCH_BYTES, by_runs, in_runs, run_length, to_a_thread
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.inner_outer import apart, take_column_stores
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.online import cheapen_exponentials
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.split_reduction import split_first_pass, through_workspace
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "inner"

VECTORS = 4
"""Accumulators side by side, to hide the latency of an addition."""


@dataclass(frozen=True)
class Params:
    lanes: int
    terms: int
    grain: int = 1
    """Rows that are worth a thread."""
    capacity: int | None = None
    """If a thread keeps values for each column, the most columns that it has room for."""
    parts: int = 1
    """Blocks that share each row, or with column totals, all the rows."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.blockwise:
        return Rejection("it reduces small blocks beside other work")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    length, rows = size_class(formulas.columns, sizes), row_count(formulas, sizes)
    run = size_class(Axis("run", run_length(formulas, formulas.columns)), sizes)
    lanes = min(VECTORS * target.device.lanes, next_power_of_two(run))
    params = Params(lanes, min(TERMS, ceil_div(run, lanes)), to_a_thread(length))
    blocks = max(min(target.device.cores, rows * length // GRAIN), 1)
    # A column total has a sum of a few terms, one in FP64, and the result.
    kept = sum(x.dtype.itemsize for x in RowPasses(formulas).repeated_work()) + 16 * len(formulas.column_reductions)
    is_whole = run_length(formulas, formulas.columns) is formulas.columns.extent or formulas.columns.extent.is_constant
    if 0 < kept * length <= SCRATCH_BYTES and is_whole:
        params = replace(params, capacity=length)
    if formulas.column_reductions:
        return replace(params, grain=1, parts=min(blocks, rows))
    if rows < blocks and not formulas.combines_partials:
        return replace(params, capacity=None, parts=ceil_div(blocks, rows))
    return params


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    if formulas.column_reductions:
        return _with_column_totals(formulas, params)
    formulas = cheapen_exponentials(formulas)
    nest = Nest.over(formulas.rows, formulas.columns).bind(0, ParallelType.grid_x)
    nest = _along_row(formulas, nest, params)
    rest: tuple[Formulas, ...] = ()
    summary = f"{params.lanes} lanes walk a row"
    if params.parts > 1:
        nest = nest.merge(1, 2).split(1, params.parts, inner=False).bind(1, ParallelType.grid_y)
        summary += f", in {params.parts} parts"
        if formulas.row_reductions:
            formulas, rest = split_first_pass(formulas, nest.axes[1], rows_inner=False)
    stages = Walk(formulas, nest, nest.axes[-2]).stages(keep_work=params.capacity is not None)
    return Scheduled(Schedule(by_runs(stages), summary, grain=params.grain), rest)


def _along_row(formulas: Formulas, nest: Nest, params: Params) -> Nest:
    """The last loop becomes four: over runs, over chunks of one, over the terms of a lane, and over lanes."""
    at = len(nest.loops)
    nest = in_runs(nest, at - 1, run_length(formulas, formulas.columns))
    if params.capacity and not formulas.columns.extent.is_constant:
        nest = nest.widen(at, as_index(params.capacity), ZERO)
    return nest.split(at, params.lanes).split(at, params.terms).bind(at + 2, ParallelType.vectorize)


def _with_column_totals(formulas: Formulas, params: Params) -> Scheduled:
    walking, column_stores = take_column_stores(formulas)
    if params.capacity is None:
        return Scheduled(None, apart(walking, column_stores))
    nest = Nest.over(formulas.rows, formulas.columns).split(0, params.parts, inner=False).split(1, TERMS)
    nest = _along_row(formulas, nest.bind(0, ParallelType.grid_x), params)
    part, groups, group = nest.axes[:3]
    partials, join = through_workspace(formulas.column_reductions, formulas.columns, part.index, part.extent)
    walk = Walk(walking, nest, nest.axes[-2])
    stages = walk.reducing(keep_work=True)
    totals, stores = walk.rewritten(formulas.column_reductions), walk.rewritten(walk.passes.element_stores)
    stages += in_levels(totals, nest, formulas.rows, group, stores)
    stages.append(Stage(nest.without([groups, group]), partials))
    summary = f"{params.parts} blocks keep column totals, and {params.lanes} lanes walk a row"
    return Scheduled(Schedule(by_runs(stages), summary), (replace(join, stores=column_stores),))
