"""The CPU's segmented scheduler. A block reduces one span, for a tile of adjacent results on SIMD lanes."""

from __future__ import annotations

from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE, Scalar
from fusion.scheduler.access import ceil_div, next_power_of_two, size_class
from fusion.scheduler.cpu.simd import affine_extent, grain_size
from fusion.scheduler.device import Processor
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule import span_stages as spans
from fusion.scheduler.schedule.nest import Axis, ParallelType
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.target import Scheduled, Target, cannot_shrink, only_candidate

NAME = "segmented"

MAX_TILE_WIDTH = 1024

accept = spans.accept


@dataclass(frozen=True)
class Params:
    """The results in one tile, and the fewest tiles that are worth a thread."""

    width: int
    grain: int


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Processor]) -> Params:
    group = _group_size(formulas)
    width = min(size_class(Axis("group", group), sizes), MAX_TILE_WIDTH)
    mean_length = ceil_div(sizes(formulas.columns.extent) * sizes(group), sizes(formulas.rows.extent))
    return Params(width, grain_size(width * next_power_of_two(mean_length)))


candidates = only_candidate(choose)
shrink = cannot_shrink


def _group_size(formulas: Formulas) -> Scalar:
    extent = affine_extent(formulas, formulas.rows)
    return extent if spans.share_a_span(formulas, extent) else ONE


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    formulas, nest = spans.in_groups(formulas, _group_size(formulas))
    nest = nest.split(1, params.width).merge(0, 1).bind(0, ParallelType.grid_x).bind(1, ParallelType.vectorize)
    summary = f"each block reduces a span for {params.width} results"
    return Scheduled(Schedule(spans.span_stages(formulas, nest, unroll=1), summary, grain=params.grain))
