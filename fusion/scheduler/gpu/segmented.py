"""The segmented scheduler, for reductions over spans of any length, as in an embedding bag.

Each thread accumulates one vector of results in order, so there are no atomics, and results repeat.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.scalar import as_index, find
from fusion.scheduler.access import Access, size_class
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule import span_stages as spans
from fusion.scheduler.schedule.computes import expressions
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.target import Scheduled, Target, cannot_shrink, only_candidate

NAME = "segmented"

THREADS = 128
UNROLL = 16
"""The elements of a span that a thread loads at a time. Each load waits for its index, so many must be in flight."""

accept = spans.accept


@dataclass(frozen=True)
class Params:
    """Each of a block's `threads` takes a vector of `width` results."""

    width: int
    threads: int


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    loads = find("load", expressions(formulas.row_reductions))
    along = [x for x in loads if Access(x.attr, x.args[0], writes=False).is_contiguous_along(formulas.rows)]
    width = VECTOR_BYTES // max((x.dtype.itemsize for x in along), default=VECTOR_BYTES)
    while not spans.share_a_span(formulas, as_index(width)):
        width //= 2
    is_small = size_class(formulas.rows, sizes) < 2 * width * THREADS * target.device.sm_count
    return Params(width, WARP if is_small else THREADS)


candidates = only_candidate(choose)
shrink = cannot_shrink


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    formulas, nest = spans.in_groups(formulas, as_index(params.width))
    nest = nest.bind(1, ParallelType.vectorize).split_and_bind(
        0, ParallelType.grid_x, (ParallelType.block_x, params.threads)
    )
    summary = f"{params.threads} threads each reduce a span for {params.width} results, {UNROLL} elements at a time"
    return Scheduled(Schedule(spans.span_stages(formulas, nest, UNROLL), summary))
