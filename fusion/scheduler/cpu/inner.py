"""The CPU's inner scheduler, for reductions along the contiguous axis, with or without column reductions.

A thread takes whole rows, or one split of a very long row.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ZERO, as_index
from fusion.scheduler.access import ceil_div, next_power_of_two, row_count, size_class
from fusion.scheduler.cpu.cascade import TERMS, CascadeStages, cascade
from fusion.scheduler.cpu.simd import (
    ELEMENTS_PER_THREAD,
    SCRATCH_BYTES,
    affine_extent,
    grain_size,
    split_affine,
    with_affine_indices,
)
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.inner_outer import as_two_kernels, take_column_stores
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.online import cheapen_exponentials
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.split_reduction import split_first_pass, through_workspace
from fusion.scheduler.schedule.stages import Schedule, Stage
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "inner"

VECTORS = 4
"""The number of independent vector accumulators, which hide the latency of an addition."""


@dataclass(frozen=True)
class Params:
    """How SIMD lanes and threads cover the rows."""

    lanes: int
    """The accumulators side by side, in elements."""
    terms: int
    """The terms that each lane adds up in the first level of the cascade."""
    grain: int = 1
    """The fewest rows that are worth a thread."""
    capacity: int | None = None
    """The most columns that a thread has room to cache values for, or None if it caches none."""
    splits: int = 1
    """The blocks that share each row. With column reductions, the blocks that share all the rows."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.blockwise:
        return Rejection("it reduces blocks of elements beside other work")
    if formulas.scatters:
        return Rejection("it scatters, which one thread must do")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    length, rows = size_class(formulas.columns, sizes), row_count(formulas, sizes)
    affine = affine_extent(formulas, formulas.columns)
    extent = size_class(Axis("affine", affine), sizes)
    lanes = min(VECTORS * target.device.lanes, next_power_of_two(extent))
    params = Params(lanes, min(TERMS, ceil_div(extent, lanes)), grain_size(length))
    blocks = max(min(target.device.cores, rows * length // ELEMENTS_PER_THREAD), 1)
    # A column reduction takes 16 bytes for each column: a short FP32 sum, an FP64 sum, and the result.
    intermediates = RowPasses(formulas).shared_intermediates()
    bytes_per_column = sum(x.dtype.itemsize for x in intermediates) + 16 * len(formulas.column_reductions)
    is_whole = affine is formulas.columns.extent or formulas.columns.extent.is_constant
    if 0 < bytes_per_column * length <= SCRATCH_BYTES and is_whole:
        params = replace(params, capacity=length)
    if formulas.column_reductions:
        return replace(params, grain=1, splits=min(blocks, rows))
    if rows < blocks and formulas.may_split:
        return replace(params, capacity=None, splits=ceil_div(blocks, rows))
    return params


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Iterator[Params]:
    """The choice, then one that caches nothing, and then fewer and more accumulators."""
    yield (chosen := choose(formulas, sizes, target))
    yield replace(chosen, capacity=None)
    extent = size_class(Axis("affine", affine_extent(formulas, formulas.columns)), sizes)
    for lanes in (chosen.lanes // 2, chosen.lanes * 2):
        if target.device.lanes <= lanes <= extent:
            yield replace(chosen, lanes=lanes, terms=min(TERMS, ceil_div(extent, lanes)))


shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    if formulas.column_reductions:
        return _with_column_reductions(formulas, params)
    formulas = cheapen_exponentials(formulas)
    nest = Nest.over(formulas.rows, formulas.columns).bind(0, ParallelType.grid_x)
    nest = _along_row(formulas, nest, params)
    rest: tuple[Formulas, ...] = ()
    summary = f"{params.lanes} SIMD lanes loop over a row"
    if params.splits > 1:
        nest = nest.merge(1, 2).split(1, params.splits, inner=False).bind(1, ParallelType.grid_y)
        summary += f", in {params.splits} splits"
        if formulas.row_reductions:
            formulas, rest = split_first_pass(formulas, nest.axes[1], rows_inner=False)
    stages = CascadeStages(formulas, nest, nest.axes[-2]).stages(cache_intermediates=params.capacity is not None)
    return Scheduled(Schedule(with_affine_indices(stages), summary, grain=params.grain), rest)


def _along_row(formulas: Formulas, nest: Nest, params: Params) -> Nest:
    """Splits the last loop in four: over affine extents, over chunks of one, over a lane's terms, and over lanes."""
    at = len(nest.loops)
    nest = split_affine(nest, at - 1, affine_extent(formulas, formulas.columns))
    if params.capacity and not formulas.columns.extent.is_constant:
        nest = nest.widen(at, as_index(params.capacity), ZERO)
    return nest.split(at, params.lanes).split(at, params.terms).bind(at + 2, ParallelType.vectorize)


def _with_column_reductions(formulas: Formulas, params: Params) -> Scheduled:
    """Each block loops over its share of the rows, and a second kernel combines the blocks' column results."""
    row_formulas, column_stores = take_column_stores(formulas)
    if params.capacity is None:
        return Scheduled(None, as_two_kernels(row_formulas, column_stores))
    nest = Nest.over(formulas.rows, formulas.columns).split(0, params.splits, inner=False).split(1, TERMS)
    nest = _along_row(formulas, nest.bind(0, ParallelType.grid_x), params)
    split, row_chunks, row_in_chunk = nest.axes[:3]
    partials, combine = through_workspace(formulas.column_reductions, formulas.columns, split.index, split.extent)
    builder = CascadeStages(row_formulas, nest, nest.axes[-2])
    stages = builder.reduction_stages(cache_intermediates=True)
    reductions, stores = builder.rewritten(formulas.column_reductions), builder.rewritten(builder.passes.element_stores)
    stages += cascade(reductions, nest, formulas.rows, row_in_chunk, stores)
    stages.append(Stage(nest.without([row_chunks, row_in_chunk]), partials))
    summary = f"{params.splits} blocks accumulate columns, and {params.lanes} SIMD lanes loop over a row"
    return Scheduled(Schedule(with_affine_indices(stages), summary), (replace(combine, stores=column_stores),))
