"""The inner scheduler, for reductions along the contiguous axis: norms, softmax, losses, and sums of everything.

A row is cached in the registers of part of a warp, a block or a cluster if it fits, as in nvFuser's inner persistent
kernels. Otherwise it is streamed, and a few long rows are also split across blocks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE
from fusion.scheduler.access import (
    ceil_div,
    loaded_bytes,
    next_power_of_two,
    row_count,
    shortfall,
    stored_bytes,
    vector_width,
)
from fusion.scheduler.device import MAX_GRID, MIN_BLOCK_BYTES, WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.prefetching import PREFETCH_BYTES
from fusion.scheduler.gpu.rows import (
    Params,
    RegisterLayout,
    is_ragged,
    min_coalesced_threads,
    prefetches,
    register_layouts,
    row_vectors,
    spare_registers,
    split_row,
    threads_per_scale_block,
)
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.online import EXPONENTIALS, make_online
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.row_stages import RowStages
from fusion.scheduler.schedule.split_reduction import split_first_pass
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink, unique

NAME = "inner"

BLOCK_THREADS = 128
"""Short rows share a block until it has this many threads."""
RESIDENT_BYTES = 96 << 10
"""The bytes of rows that an SM's resident blocks need to saturate memory. Without clusters, a third will do."""
BUSY_THREADS = 512
"""With fewer threads than this on each SM, a kernel is bound by latency and not by bandwidth."""
MAX_CACHED_ROW_BYTES = 512 << 10
"""A longer row is always streamed."""
MAX_READ_ONCE_BYTES = 48 << 10
"""A longer row is streamed if only one row pass reads it."""
MAX_INTERMEDIATE_BYTES = 128
"""The most bytes of registers in which a thread keeps values that several row passes need."""
MAX_UNROLL = 8
"""The most vectors of a streamed row that a thread loads at a time."""
MANY_PASSES = 4
"""From this many row passes on, as in a `topk`, recomputing those values costs more than any layout can save."""


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.column_reductions:
        return Rejection("it also reduces across rows")
    if len(formulas.blockwise) > 1 or any(blocks.rows > 1 for blocks in formulas.blockwise):
        return Rejection("it reduces blocks of several rows, or of several shapes")
    return None if formulas.row_reductions or formulas.columns.extent is not ONE else Rejection("it has no rows")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    return _choose(formulas, *row_vectors(formulas, sizes), row_count(formulas, sizes), target.device)


def candidates(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Iterator[Params]:
    """After the choice come the other way to load a row, other register limits and prefetches, and other layouts."""
    yield (first := choose(formulas, sizes, target))
    problem = _Problem.of(formulas, *row_vectors(formulas, sizes), row_count(formulas, sizes), target.device)
    layouts = unique(_cached(formulas, problem), key=lambda each: (each.vectors, each.cluster))
    if not first.cached:
        yield from itertools.islice(layouts, 2)
        unrolls = (first.vectors // 2, first.vectors * 2)
        yield from (replace(first, vectors=each) for each in unrolls if 1 <= each <= MAX_UNROLL)
        return
    if problem.stored_bytes:
        yield replace(first, prefetch_distance=0 if first.prefetch_distance else PREFETCH_BYTES // problem.row_bytes)
    else:
        yield _streamed(formulas, problem)
    most = target.device.threads_per_sm // (first.threads * first.rows)
    yield replace(first, min_blocks=max(min(first.min_blocks * 3 // 2, most, 16), 1))
    yield from layouts


shrink = cannot_shrink


@functools.lru_cache(maxsize=1024)
def _choose(formulas: Formulas, width: int, vectors: int, rows: int, device: Device) -> Params:
    """Picks the cheapest register layout for a row of `vectors` vectors, or else streams the row."""
    passes = _fewest_passes(formulas)
    problem = _Problem.of(formulas, width, vectors, rows, device)
    reads_once = passes.reduction_passes + bool(passes.last_pass) == 1
    longest = (MAX_READ_ONCE_BYTES if passes.reduction_passes else 4 << 10) if reads_once else MAX_CACHED_ROW_BYTES
    cached = next(_cached(formulas, problem), None) if problem.row_bytes <= longest else None
    return cached or _streamed(formulas, problem)


def _cached(formulas: Formulas, problem: _Problem) -> Iterator[Params]:
    """The parameters of each register layout that fits, from the cheapest on."""
    width, lanes = problem.width, threads_per_scale_block(formulas, problem.width)
    spare = spare_registers(formulas, width)
    layouts = register_layouts(problem.vectors, problem.vector_bytes / 4, spare, problem.device)
    fitting = [layout for layout in layouts if layout.threads % lanes == 0]
    intermediate_bytes = width * sum(x.dtype.itemsize for x in RowPasses(formulas).shared_intermediates())

    def can_cache(layout: RegisterLayout) -> bool:
        return 0 < layout.vectors * intermediate_bytes <= MAX_INTERMEDIATE_BYTES and layout.cluster == 1

    if _fewest_passes(formulas).reduction_passes >= MANY_PASSES:
        fitting = list(filter(can_cache, fitting)) or fitting
    for layout in sorted(fitting, key=problem.cost):
        yield Params(
            width,
            layout.threads,
            layout.vectors,
            _rows_per_block(layout.threads),
            layout.cluster,
            cache_intermediates=can_cache(layout),
            min_blocks=min(problem.resident_blocks(layout), max(RESIDENT_BYTES // problem.block_bytes(layout), 3), 8),
            prefetch_distance=problem.prefetch_distance(is_light=problem.is_plain and not intermediate_bytes),
        )


@functools.lru_cache(maxsize=256)
def _fewest_passes(formulas: Formulas) -> RowPasses:
    """The row passes that remain when every reduction that can be made online is."""
    return RowPasses(make_online(formulas))


def _rows_per_block(threads: int) -> int:
    return min(max(BLOCK_THREADS // threads, 1), 64)


@dataclass(frozen=True)
class _Problem:
    """The sizes of one problem, and the cost model that compares register layouts for it."""

    width: int
    vectors: int
    """The vectors in one row."""
    vector_bytes: int
    """The bytes that a thread loads for each vector of the row, from all inputs together."""
    rows: int
    min_coalesced_threads: float
    ideal_vectors: float
    """The best number of vectors for each thread."""
    is_plain: bool
    """True if a row is in vectors that are aligned, and as wide as they can be."""
    stored_bytes: int
    """The bytes that a thread stores for each vector of the row."""
    device: Device

    @staticmethod
    def of(formulas: Formulas, width: int, vectors: int, rows: int, device: Device) -> _Problem:
        loaded, stored = loaded_bytes(formulas), stored_bytes(formulas)
        # A thread needs more vectors if they are narrow, or to pay for ragged ends or an exposed block reduction.
        is_plain = width == vector_width(formulas, formulas.columns) and not is_ragged(formulas, width)
        ideal = 8 if not stored else 1.5 if is_plain else 6
        least = min_coalesced_threads(formulas, width, vectors) / (1 if stored else 2)
        return _Problem(width, vectors, width * loaded, rows, least, ideal, is_plain, width * stored, device)

    @property
    def row_bytes(self) -> int:
        return self.vectors * self.vector_bytes

    def resident_blocks(self, layout: RegisterLayout) -> int:
        return self.device.resident_blocks(layout.threads * _rows_per_block(layout.threads), layout.registers)

    def block_bytes(self, layout: RegisterLayout) -> int:
        return ceil_div(_rows_per_block(layout.threads) * self.row_bytes, layout.cluster)

    def prefetch_distance(self, *, is_light: bool) -> int:
        """How many rows ahead to prefetch. Small tensors and kernels that mostly load gain nothing.

        Nor do short rows, unless they are light: in whole, aligned vectors, and with little to compute.
        """
        mostly_loads, is_short = self.vector_bytes >= 2 * self.stored_bytes, self.row_bytes < 2 << 10
        if mostly_loads or (is_short and not is_light) or self.rows * self.row_bytes <= 2 * PREFETCH_BYTES:
            return 0
        return PREFETCH_BYTES // self.row_bytes

    def cost(self, layout: RegisterLayout) -> float:
        """An estimate of the share of the bandwidth that a layout loses."""
        threads, cluster, resident = layout.threads, layout.cluster, self.resident_blocks(layout)
        idle_lanes = threads * cluster * layout.vectors / self.vectors - 1
        too_few_bytes = shortfall(resident * self.block_bytes(layout), RESIDENT_BYTES // (1 if cluster > 1 else 3))
        uncoalesced = shortfall(threads, self.min_coalesced_threads)
        per_thread = abs(math.log2(layout.vectors / self.ideal_vectors))
        # With few resident blocks, or in a cluster, the loads of an SM all pause during each reduction.
        in_lockstep = {1: 0.12, 2: 0.03}.get(resident, 0) + 0.01 * math.log2(cluster) + 0.02 * (cluster > 1)
        busy_threads = BUSY_THREADS * self.device.sm_count
        too_few_threads = shortfall(self.rows * threads * cluster, busy_threads) if layout.vectors > 1 else 0
        block_rows = _rows_per_block(threads)
        moved = block_rows * self.vectors * (self.vector_bytes + self.stored_bytes) / cluster
        is_launch_bound = self.device.is_launch_bound(self.rows * cluster // block_rows, moved)
        starved = 1 - moved / MIN_BLOCK_BYTES if is_launch_bound else 0
        stalls = in_lockstep + starved
        return 0.15 * (idle_lanes + too_few_bytes + uncoalesced) + 0.03 * (per_thread + too_few_threads) + stalls


def _streamed(formulas: Formulas, problem: _Problem) -> Params:
    """The parameters for streamed rows."""
    reduces, lanes = bool(formulas.row_reductions), threads_per_scale_block(formulas, problem.width)
    unroll = min(max((64 if reduces else 32) // problem.vector_bytes, 1), MAX_UNROLL)
    if not reduces:
        # If the length is an argument, blocks past a row's end take as long to start as the others, but move nothing.
        live_share = 1 if formulas.columns.extent.is_constant else 2 / 3
        moved = BLOCK_THREADS * unroll * (problem.vector_bytes + problem.stored_bytes) * live_share
        chunks = ceil_div(problem.vectors, BLOCK_THREADS * unroll)
        is_launch_bound = chunks > 1 and problem.device.is_launch_bound(problem.rows * chunks, moved)
        threads = max(BLOCK_THREADS * (2 if is_launch_bound else 1), lanes)
        splits = min(ceil_div(problem.vectors, threads * unroll), MAX_GRID[1])
        return Params(problem.width, threads, unroll, cached=False, splits=splits)
    # A thread should have several chunks to reduce, as long as that leaves enough threads.
    busy = ceil_div(2 * BUSY_THREADS * problem.device.sm_count, problem.rows)
    threads = next_power_of_two(max(problem.vectors // (8 * unroll), min(busy, problem.vectors // unroll)))
    threads = min(max(threads, WARP, lanes), 256)
    sms = problem.device.sm_count
    wanted = min(32 * sms // problem.rows, 4 * sms) if formulas.may_split else 1
    if wanted == 4 * sms:  # One wave of blocks, so each needs more in flight.
        unroll = min(2 * unroll, MAX_UNROLL)
    splits = min(wanted, next_power_of_two(problem.vectors) // (threads * unroll * (2 if problem.rows > 1 else 1)))
    splits = splits if splits > 4 else 1  # Fewer do not repay a second kernel.
    return Params(problem.width, threads, unroll, _rows_per_block(threads), cached=False, splits=splits)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    rows_binding = ParallelType.block_z if formulas.blockwise else ParallelType.block_y
    nest = Nest.over(formulas.rows, formulas.columns)
    nest = nest.split_and_bind(0, ParallelType.grid_x, (rows_binding, params.rows))
    nest = split_row(formulas, nest, params)
    stages = prefetches(formulas, nest, params)
    ragged = is_ragged(formulas, params.width)
    if params.cluster > 1 or not params.cached:
        formulas = make_online(formulas)
    elif not RowPasses(formulas).last_pass:
        # If no later row pass needs the exponentials, online softmax is cheaper. A two-pass variance is more exact.
        formulas = make_online(formulas, [EXPONENTIALS])
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1 and formulas.row_reductions:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=False)
    builder = RowStages(formulas, nest)
    if params.cached:
        stages += builder.register_cached(cache_intermediates=params.cache_intermediates)
    else:
        stages += builder.streamed()
    return Scheduled(Schedule(stages, str(params), params.min_blocks, ragged), rest)
