"""The outer scheduler, for reductions along a strided axis: column sums, bias gradients, channels-last statistics.

Formulas always reduce along `columns`. Here `rows` is the axis that is contiguous in memory, so a thread's vector holds
one element each of several rows, and so several results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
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
from fusion.scheduler.device import MAX_GRID, REGISTERS_PER_SM, WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.online import make_online
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.row_stages import RowStages
from fusion.scheduler.schedule.split_reduction import split_first_pass
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target

NAME = "outer"

THREADS = 256
SPARE_REGISTERS = 20
CHUNK_BYTES = 192
"""The most bytes of a chunk that a thread has registers for, beside its accumulators."""
MIN_SHIFTED_LENGTH = 512
"""The shortest reduced axis for which misaligned rows get full vectors. That needs a split, and so a workspace."""


@dataclass(frozen=True)
class Params:
    """How the threads of a kernel cover its results and its reduced axis."""

    width: int
    """The results in one vector."""
    iter_threads: int
    """The threads along the iteration axis (`threadIdx.x`), each with results of its own."""
    reduction_threads: int
    """The threads along the reduced axis (`threadIdx.y`), which share the same results."""
    unroll: int
    """The vectors that a thread loads along the reduced axis at a time."""
    cached: bool = False
    """True if the whole reduced axis is register-cached, and False if it is streamed."""
    splits: int = 1
    """The blocks that share the same results through a workspace, which a second kernel reduces."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.column_reductions or formulas.blockwise:
        return Rejection("it reduces along more than one axis")
    if bytes_along(formulas, formulas.rows) <= bytes_along(formulas, formulas.columns):
        return Rejection("it reduces along the contiguous axis")
    return None


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    sm_count = target.device.sm_count
    results = row_count(formulas, sizes) if formulas.batch_invariant else size_class(formulas.rows, sizes)
    length = next_power_of_two(sizes(formulas.columns.extent))
    width = min(vector_width(formulas, formulas.rows), next_power_of_two(results))
    aligned = aligned_width(formulas, formulas.rows, width)
    if 2 * aligned >= width or length < MIN_SHIFTED_LENGTH or formulas.combines_partials:
        width = aligned
    if formulas.combines_partials and (params := _for_many_partials(formulas, width, results, sizes)):
        return params
    # An online reduction has more to do once a chunk, and more registers to do it in.
    online = make_online(formulas) != formulas
    wanted_unroll = (128 if online else 64) // (width * loaded_bytes(formulas))
    # Each part of a cat has registers of its own, though a thread loads just one of them.
    guarded_bytes = sum(x.dtype.itemsize for x in formulas.loads if x.args[1] is not TRUE)
    unroll = min(max(min(wanted_unroll, CHUNK_BYTES // max(width * guarded_bytes, 1)), 1), 16, length)
    ragged = alignment_shift(formulas, formulas.rows, width) is not ZERO
    vectors = ceil_div(results + (width - 1) * ragged, width)
    iter_threads = min(next_power_of_two(vectors), WARP)
    if length * results <= 1 << 22:
        # Too little work to pay for a second kernel: make narrow blocks instead, with many threads along the reduction.
        while (
            iter_threads > 2 and ceil_div(vectors, iter_threads) < sm_count and length * iter_threads > THREADS * unroll
        ):
            iter_threads //= 2
    reduction_threads = min(THREADS // iter_threads, length // unroll)
    iter_threads = max(min(THREADS // reduction_threads, next_power_of_two(vectors)), WARP // reduction_threads)
    if length <= reduction_threads * unroll:
        return Params(width, iter_threads, reduction_threads, unroll, cached=True)
    if vectors < iter_threads * 3 // 4 and reduction_threads > 1:  # Whole warps are not worth that many idle lanes.
        iter_threads, reduction_threads = vectors, THREADS // vectors
    if not formulas.may_split or length * results <= 1 << 18:
        return Params(width, iter_threads, reduction_threads, unroll)
    blocks = sm_count * (2 if online else 4 if formulas.row_reductions else 32)
    max_splits = length // ((1 if ragged else 4) * reduction_threads * unroll)
    splits = max(min(blocks // ceil_div(vectors, iter_threads), max_splits), 1)
    if ragged and width <= max_splits:  # `schedule` can then shift the vectors.
        # If rounding would leave the one wave of blocks far from full, several waves balance better.
        if 10 * (splits % width) > splits and max_splits >= 32 * splits:
            splits *= 4
        splits = max(splits // width, 1) * width
    return Params(width, iter_threads, reduction_threads, unroll, splits=splits)


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Iterator[Params]:
    """How well the blocks of a split fill the device's last wave depends on registers, which only a timing shows."""
    yield (first := choose(formulas, sizes, target))
    if first.cached:
        return
    if first.splits > 1:
        multiple = math.gcd(first.splits, first.width)
        counts = (max(round(first.splits * factor / multiple), 1) * multiple for factor in (1.5, 3, 0.5))
        yield from (replace(first, splits=each) for each in counts if each <= MAX_GRID[1])
    yield from (replace(first, unroll=each) for each in (first.unroll // 2, first.unroll * 2) if 1 <= each <= 16)


def _for_many_partials(formulas: Formulas, width: int, results: int, sizes: Evaluator) -> Params | None:
    """Large blocks whose threads load all their partial results at once, as the time is all latency."""
    length, is_wide = size_class(formulas.columns, sizes), results > 4096
    width, iter_threads = (min(width, 2), 16) if is_wide else (1, 8)
    unroll = ceil_div(length, 2 * THREADS // iter_threads)
    if length < 128 or unroll * width * loaded_bytes(formulas) > CHUNK_BYTES * 3 // 4:
        return None
    return Params(width, iter_threads, 2 * THREADS // iter_threads, unroll, cached=True)


def shrink(params: Params) -> Params:
    """Halves the number of partial results that the block reduction passes through shared memory."""
    if params.width > 1:
        return replace(params, width=params.width // 2)
    return replace(params, reduction_threads=max(params.reduction_threads // 2, 1), cached=False)


def _registers(formulas: Formulas, params: Params) -> int:
    """An estimate of the registers that a thread needs for a chunk, its accumulators and the values of its rows."""
    accumulators = sum(len(reduction.buffers) for reduction in formulas.row_reductions)
    per_result = accumulators + len(RowPasses(formulas).row_values) + params.unroll * loaded_bytes(formulas) / 4
    return SPARE_REGISTERS + math.ceil(params.width * per_result)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    # A block that takes every `width`th index of the reduced axis sees one misalignment, and so can shift its vectors.
    shift = alignment_shift(formulas, formulas.rows, params.width)
    shift = shift if repeats_every(shift, formulas.columns, params.splits) else ZERO
    nest = Nest.over(formulas.columns, formulas.rows)
    threads = ParallelType.block_y, params.reduction_threads
    unroll, splits = (ParallelType.unswitch, params.unroll), (ParallelType.grid_y, params.splits)
    if params.cached:
        nest = nest.widen(0, as_index(params.unroll * params.reduction_threads), ZERO)
        nest = nest.split_and_bind(0, ParallelType.unroll, threads)
    else:
        factors = (splits, unroll, threads) if shift is ZERO else (unroll, threads, splits)
        nest = nest.split_and_bind(0, ParallelType.serial, *factors)
        formulas = make_online(formulas)
    last = len(nest.loops) - 1
    nest = nest.widen(last, formulas.rows.extent + (0 if shift is ZERO else params.width - 1), shift)
    nest = nest.split_and_bind(
        last, ParallelType.grid_x, (ParallelType.block_x, params.iter_threads), (ParallelType.vectorize, params.width)
    )
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1 and formulas.row_reductions:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=True)
    builder = RowStages(formulas, nest)
    stages = builder.register_cached(cache_intermediates=False) if params.cached else builder.streamed()
    summary = (
        f"{params.iter_threads} threads side by side with {params.width} results each; "
        f"{params.splits} x {params.reduction_threads} threads {'cache' if params.cached else 'stream'} "
        f"the reduced axis, {params.unroll} at a time"
    )
    # Storing while reducing is more work for each load, and needs more warps, if their registers allow.
    has_room = _registers(formulas, params) <= REGISTERS_PER_SM // (4 * THREADS)
    min_blocks = 4 if builder.passes.early_stores and not params.cached and has_room else 2
    return Scheduled(Schedule(stages, summary, min_blocks, ragged=shift is not ZERO), rest)
