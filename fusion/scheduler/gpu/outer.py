"""Reductions across the axis that is contiguous in memory: column sums, bias gradients, channels-last statistics.

The formulas' rows lie side by side in memory here, so a thread's vector holds one element each of several rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import TRUE, ZERO, as_index
from fusion.scheduler.access import (
    aligned_width,
    alignment_shift,
    bytes_along,
    ceil_div,
    loaded_bytes,
    next_power_of_two,
    repeats_every,
    row_count,
    size_class,
    vector_width,
)
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.online import fuse_dependent_totals
from fusion.scheduler.schedule.row_stages import Staging
from fusion.scheduler.schedule.split_reduction import split_first_pass
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target

NAME = "outer"

THREADS = 256
CHUNK_BYTES = 192
"""What a thread has registers for, beside its totals."""
SHIFTED_LENGTH = 512
"""Full vectors on an odd width need the reduction split, and a shorter one does not repay the workspace."""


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
    if formulas.column_reductions or formulas.blockwise:
        return Rejection("it reduces along more than one axis")
    if bytes_along(formulas, formulas.rows) <= bytes_along(formulas, formulas.columns):
        return Rejection("it reduces along memory, not across it")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    results = row_count(formulas, sizes) if formulas.batch_invariant else size_class(formulas.rows, sizes)
    length = next_power_of_two(sizes(formulas.columns.extent))
    width = min(vector_width(formulas, formulas.rows), next_power_of_two(results))
    aligned = aligned_width(formulas, formulas.rows, width)
    if 4 * aligned >= width or length < SHIFTED_LENGTH or formulas.combines_partials:
        width = aligned
    # An online reduction has more to do once a chunk, and more registers to do it in.
    online = fuse_dependent_totals(formulas) != formulas
    wanted = (128 if online else 64) // (width * loaded_bytes(formulas))
    # Each part of a cat has registers of its own, though a thread loads just one of them.
    held = sum(x.dtype.itemsize for x in formulas.loads if x.args[1] is not TRUE)
    unroll = min(max(min(wanted, CHUNK_BYTES // max(width * held, 1)), 1), 16, length)
    ragged = alignment_shift(formulas, formulas.rows, width) is not ZERO
    vectors = ceil_div(results + (width - 1) * ragged, width)
    across = min(next_power_of_two(vectors), WARP)
    if length * results <= 1 << 22:
        # Too little work to pay for a second kernel: make narrow blocks instead, with many threads along the reduction.
        while across > 2 and ceil_div(vectors, across) < target.device.sm_count and length * across > THREADS * unroll:
            across //= 2
    along = min(THREADS // across, length // unroll)
    across = max(min(THREADS // along, next_power_of_two(vectors)), WARP // along)
    if length <= along * unroll:
        return Params(width, across, along, unroll, held=True)
    if vectors < across * 3 // 4 and along > 1:  # Whole warps are not worth that many idle lanes.
        across, along = vectors, THREADS // vectors
    if formulas.combines_partials or length * results <= 1 << 18:
        return Params(width, across, along, unroll)
    blocks = target.device.sm_count * (2 if online else 4 if formulas.row_reductions else 32)
    most = length // ((1 if ragged else 4) * along * unroll)
    splits = max(min(blocks // ceil_div(vectors, across), most), 1)
    return Params(
        width, across, along, unroll, splits=max(splits // width, 1) * width if ragged and width <= most else splits
    )


def shrink(params: Params) -> Params:
    """Parameters that exchange half as many partial results through shared memory."""
    if params.width > 1:
        return replace(params, width=params.width // 2)
    return replace(params, along=max(params.along // 2, 1), held=False)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    # If a block takes every `width`th step of the reduction, all its vectors are misaligned alike, and it can shift.
    shift = alignment_shift(formulas, formulas.rows, params.width)
    shift = shift if repeats_every(shift, formulas.columns, params.splits) else ZERO
    nest = Nest.over(formulas.columns, formulas.rows)
    along, unroll, splits = (
        (ParallelType.block_y, params.along),
        (ParallelType.unswitch, params.unroll),
        (ParallelType.grid_y, params.splits),
    )
    if params.held:
        nest = nest.widen(0, as_index(params.unroll * params.along), ZERO).tile(0, ParallelType.unroll, along)
    else:
        nest = nest.tile(
            0, ParallelType.serial, *((splits, unroll, along) if shift is ZERO else (unroll, along, splits))
        )
        formulas = fuse_dependent_totals(formulas)
    last = len(nest.loops) - 1
    nest = nest.widen(last, formulas.rows.extent + (0 if shift is ZERO else params.width - 1), shift)
    nest = nest.tile(
        last, ParallelType.grid_x, (ParallelType.block_x, params.across), (ParallelType.vectorize, params.width)
    )
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1 and formulas.row_reductions:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=True)
    staging = Staging(formulas, nest)
    stages = staging.held(keep_work=False) if params.held else staging.streamed()
    summary = (
        f"{params.across} threads across with {params.width} results each; {params.splits} x {params.along} threads "
        f"{'hold' if params.held else 'stream'} the reduced axis, {params.unroll} at a time"
    )
    # Storing as it goes is more work for each load, and more warps must hide that. Its chunks are small.
    min_blocks = 4 if staging.passes.early_stores and not params.held else 2
    return Scheduled(Schedule(stages, summary, min_blocks, ragged=shift is not ZERO), rest)
