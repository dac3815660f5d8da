"""Reductions across the axis that is contiguous in memory: column sums, bias gradients, channels-last statistics.

The formulas' rows lie side by side in memory here, so a thread's vector holds one element each of several rows.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ZERO, as_index
from fusion.scheduler.access import bytes_along, ceil_div, loaded_bytes, next_power_of_two, size_class, vector_width
from fusion.scheduler.contract import Scheduled
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Nest, ParallelType
from fusion.scheduler.online import fuse_dependent_totals
from fusion.scheduler.schedule import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.splitting import split_first_pass
from fusion.scheduler.staging import Staging

NAME = "outer"

THREADS = 256


@dataclass(frozen=True)
class Params:
    width: int
    across: int
    """Threads side by side, each with results of its own."""
    along: int
    """Threads that share the same results."""
    unroll: int
    held: bool = False
    splits: int = 1
    """Blocks that share the same results through a workspace."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.column_totals or not formulas.row_totals:
        return Rejection("it does not reduce along exactly one axis")
    if bytes_along(formulas, formulas.rows) <= bytes_along(formulas, formulas.columns):
        return Rejection("it reduces along memory, not across it")
    return None


def choose(formulas: Formulas, sizes: Evaluator, device: Device) -> Params:
    results, length = size_class(formulas.rows, sizes), next_power_of_two(sizes(formulas.columns.extent))
    width = min(vector_width(formulas, formulas.rows), next_power_of_two(results))
    unroll = min(max(64 // (width * loaded_bytes(formulas)), 1), 8, length)
    vectors = ceil_div(results, width)
    across = min(next_power_of_two(vectors), WARP)
    if length * results <= 1 << 22:
        # Too little work to pay for a second kernel: make narrow blocks instead, with many threads along the reduction.
        while across > 2 and ceil_div(vectors, across) < device.sm_count and length * across > THREADS * unroll:
            across //= 2
    along = min(THREADS // across, length // unroll)
    across = max(min(THREADS // along, next_power_of_two(vectors)), WARP // along)
    if length <= along * unroll:
        return Params(width, across, along, unroll, held=True)
    splits = min(4 * device.sm_count // ceil_div(vectors, across), length // (4 * along * unroll))
    worth_splitting = length * results > 1 << 18 and not formulas.joins_parts
    return Params(width, across, along, unroll, splits=max(splits, 1) if worth_splitting else 1)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    nest = Nest.over(formulas.columns, formulas.rows)
    nest = nest.tile(
        1, ParallelType.grid_x, (ParallelType.block_x, params.across), (ParallelType.vectorize, params.width)
    )
    along = (ParallelType.block_y, params.along)
    if params.held:
        nest = nest.widen(0, as_index(params.unroll * params.along), ZERO).tile(0, ParallelType.unroll, along)
    else:
        nest = nest.tile(
            0, ParallelType.serial, (ParallelType.grid_y, params.splits), (ParallelType.unswitch, params.unroll), along
        )
        formulas = fuse_dependent_totals(formulas)
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=True)
    staging = Staging(formulas, nest)
    summary = (
        f"{params.across} threads across with {params.width} results each; {params.splits} x {params.along} threads "
        f"{'hold' if params.held else 'stream'} the reduced axis, {params.unroll} at a time"
    )
    return Scheduled(Schedule(staging.held(keep_work=False) if params.held else staging.streamed(), summary), rest)
