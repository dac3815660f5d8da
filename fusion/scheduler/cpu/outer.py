"""The CPU's outer scheduler, for reductions along a strided axis.

A thread takes a tile of adjacent results, and loops over the reduced axis while their accumulators stay in L1.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.evaluate import Evaluator
from fusion.scheduler.access import ceil_div, next_power_of_two, size_class
from fusion.scheduler.cpu.cascade import TERMS, CascadeStages
from fusion.scheduler.cpu.simd import ELEMENTS_PER_THREAD, affine_extent, grain_size, split_affine, with_affine_indices
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu import outer
from fusion.scheduler.schedule.nest import Axis, Nest, ParallelType
from fusion.scheduler.schedule.split_reduction import split_first_pass
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "outer"

MAX_TILE_WIDTH = 4096


@dataclass(frozen=True)
class Params:
    """How SIMD lanes and threads cover the results and the reduced axis."""

    width: int
    """The results in one tile."""
    grain: int
    """The fewest tiles that are worth a thread."""
    terms: int
    """The terms that each lane adds up in the first level of the cascade."""
    splits: int
    """The blocks that share a tile's reduced axis, through a workspace."""


def accept(formulas: Formulas) -> Rejection | None:
    return Rejection("it scatters, which one thread must do") if formulas.scatters else outer.accept(formulas)


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    length, results = next_power_of_two(sizes(formulas.columns.extent)), size_class(formulas.rows, sizes)
    width = tile_width(formulas, sizes)
    blocks, tiles = min(target.device.cores, results * length // ELEMENTS_PER_THREAD), ceil_div(results, width)
    # A few tiles would not divide evenly among the threads.
    splits = min(blocks, length // TERMS) if tiles < 4 * blocks and formulas.may_split else 1
    return Params(width, grain_size(width * length), min(TERMS, length), max(splits, 1))


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Iterator[Params]:
    """The choice, and then narrower tiles that need no split, as each thread takes its own."""
    yield (chosen := choose(formulas, sizes, target))
    for parts in (4, 16):
        if (width := chosen.width // parts // 64 * 64) > 0:
            yield replace(chosen, width=width, grain=chosen.grain * parts, splits=1)


shrink = cannot_shrink


def tile_width(formulas: Formulas, sizes: Evaluator) -> int:
    """The affine extent of the results, or, if that is too wide, an even share of it in multiples of 64."""
    extent = size_class(Axis("affine", affine_extent(formulas, formulas.rows)), sizes)
    return extent if extent <= MAX_TILE_WIDTH else 64 * ceil_div(extent, 64 * ceil_div(extent, MAX_TILE_WIDTH))


def tiled_nest(formulas: Formulas, width: int) -> Nest:
    """Three loops: over tiles of `width` rows, along the columns, and over a tile's rows on SIMD lanes."""
    nest = split_affine(Nest.over(formulas.rows, formulas.columns), 0, affine_extent(formulas, formulas.rows))
    nest = nest.split(1, width).merge(0, 1).reorder([0, 2, 1])
    return nest.bind(0, ParallelType.grid_x).bind(2, ParallelType.vectorize)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    nest = tiled_nest(formulas, params.width).split(1, params.terms)
    rest: tuple[Formulas, ...] = ()
    summary = f"tiles of {params.width} results"
    if params.splits > 1:
        nest = nest.split(1, params.splits, inner=False).bind(1, ParallelType.grid_y)
        summary += f", in {params.splits} splits"
        if formulas.row_reductions:
            formulas, rest = split_first_pass(formulas, nest.axes[1], rows_inner=True)
    return Scheduled(
        Schedule(
            with_affine_indices(CascadeStages(formulas, nest, nest.axes[-2]).stages()), summary, grain=params.grain
        ),
        rest,
    )
