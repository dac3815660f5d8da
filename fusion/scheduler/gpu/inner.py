"""Reductions along the axis that is contiguous in memory: norms, softmax, losses, and sums of everything."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE
from fusion.scheduler.access import (
    ceil_div,
    loaded_bytes,
    major_accesses,
    next_power_of_two,
    row_count,
    shortfall,
    vector_width,
)
from fusion.scheduler.device import MAX_GRID, WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.gpu.rows import (
    PREFETCH_BYTES,
    Holding,
    Params,
    block_lanes,
    holdings,
    is_ragged,
    least_threads,
    prefetches,
    row_vectors,
    spare_registers,
    tile_row,
)
from fusion.scheduler.schedule.nest import Nest, ParallelType
from fusion.scheduler.schedule.online import EXPONENTIALS, fuse_dependent_totals
from fusion.scheduler.schedule.row_passes import RowPasses
from fusion.scheduler.schedule.row_stages import Staging
from fusion.scheduler.schedule.split_reduction import split_first_pass
from fusion.scheduler.schedule.stages import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.target import Scheduled, Target, cannot_shrink

NAME = "inner"

BLOCK_THREADS = 128
"""Short rows share a block until it has this many threads."""
HELD_BYTES = 96 << 10
"""What a multiprocessor's blocks should hold to keep memory busy. A third will do if none waits for a cluster."""
BUSY_THREADS = 512
"""With fewer threads than this for each multiprocessor, latency decides the time."""
LONGEST_HELD = 512 << 10


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.column_reductions:
        return Rejection("it also reduces across rows")
    if len(formulas.blockwise) > 1 or any(blocks.rows > 1 for blocks in formulas.blockwise):
        return Rejection("it reduces blocks of several rows, or of several shapes")
    return None if formulas.row_reductions or formulas.columns.extent is not ONE else Rejection("it has no rows")


def choose(formulas: Formulas, sizes: Evaluator, target: Target[Device]) -> Params:
    return _choose(formulas, *row_vectors(formulas, sizes), row_count(formulas, sizes), target.device)


shrink = cannot_shrink


@functools.lru_cache(maxsize=1024)
def _choose(formulas: Formulas, width: int, vectors: int, rows: int, device: Device) -> Params:
    passes = RowPasses(fuse_dependent_totals(formulas))
    work = _Work.of(formulas, width, vectors, rows, device)
    lanes = block_lanes(formulas, width)
    spare = spare_registers(formulas, width)
    fitting = [each for each in holdings(vectors, work.vector_bytes / 4, spare, device) if each.threads % lanes == 0]
    reads_once = passes.reducing + bool(passes.last_pass) == 1
    if not fitting or work.row_bytes > (4 << 10 if reads_once else LONGEST_HELD):
        return _streamed(work, reduces=passes.reducing > 0, may_split=not formulas.combines_partials, lanes=lanes)
    best = min(fitting, key=work.cost)
    cached_bytes = best.vectors * width * sum(x.dtype.itemsize for x in RowPasses(formulas).repeated_work())
    return Params(
        width,
        best.threads,
        best.vectors,
        _rows_to_a_block(best.threads),
        best.cluster,
        keep_work=0 < cached_bytes <= 128 and best.cluster == 1,
        min_blocks=min(work.resident(best), max(HELD_BYTES // work.block_bytes(best), 3), 8),
        ahead=work.rows_ahead(),
    )


def _rows_to_a_block(threads: int) -> int:
    return min(max(BLOCK_THREADS // threads, 1), 64)


@dataclass(frozen=True)
class _Work:
    width: int
    vectors: int
    vector_bytes: int
    """What a thread loads for each vector of the row."""
    rows: int
    least_threads: float
    ideal_vectors: float
    mostly_loads: bool
    device: Device

    @staticmethod
    def of(formulas: Formulas, width: int, vectors: int, rows: int, device: Device) -> _Work:
        loaded, stored = loaded_bytes(formulas), sum(each.itemsize for each in major_accesses(formulas) if each.writes)
        # A thread needs more vectors if they are narrow, or to pay for ragged ends or an exchange that no stores hide.
        is_plain = width == vector_width(formulas, formulas.columns) and not is_ragged(formulas, width)
        ideal = 8 if not stored else 1.5 if is_plain else 6
        least = least_threads(formulas, width, vectors) / (1 if stored else 2)
        return _Work(width, vectors, width * loaded, rows, least, ideal, loaded >= 2 * stored, device)

    @property
    def row_bytes(self) -> int:
        return self.vectors * self.vector_bytes

    def resident(self, holding: Holding) -> int:
        return self.device.resident_blocks(holding.threads * _rows_to_a_block(holding.threads), holding.registers)

    def block_bytes(self, holding: Holding) -> int:
        return ceil_div(_rows_to_a_block(holding.threads) * self.row_bytes, holding.cluster)

    def rows_ahead(self) -> int:
        """Prefetching gains nothing for short rows or small tensors, or where loads fill most of the time anyway."""
        if self.mostly_loads or self.row_bytes < 2 << 10 or self.rows * self.row_bytes <= 2 * PREFETCH_BYTES:
            return 0
        return PREFETCH_BYTES // self.row_bytes

    def cost(self, holding: Holding) -> float:
        """Roughly the share of bandwidth that a layout loses."""
        threads, cluster, resident = holding.threads, holding.cluster, self.resident(holding)
        idle_lanes = threads * cluster * holding.vectors / self.vectors - 1
        starved = shortfall(resident * self.block_bytes(holding), HELD_BYTES // (1 if cluster > 1 else 3))
        scattered = shortfall(threads, self.least_threads)
        per_thread = abs(math.log2(holding.vectors / self.ideal_vectors))
        in_lockstep = {1: 0.12, 2: 0.03}.get(resident, 0) + 0.01 * math.log2(cluster) + 0.02 * (cluster > 1)
        unused = shortfall(self.rows * threads * cluster, BUSY_THREADS * self.device.sm_count) * (holding.vectors > 1)
        return 0.15 * (idle_lanes + starved + scattered) + 0.03 * (per_thread + unused) + in_lockstep


def _streamed(work: _Work, *, reduces: bool, may_split: bool, lanes: int) -> Params:
    each = min(max((64 if reduces else 32) // work.vector_bytes, 1), 8)
    if not reduces:
        threads = max(BLOCK_THREADS, lanes)
        return Params(
            work.width, threads, each, held=False, splits=min(ceil_div(work.vectors, threads * each), MAX_GRID[1])
        )
    # A thread should have several chunks to reduce, as long as that leaves enough threads.
    busy = ceil_div(2 * BUSY_THREADS * work.device.sm_count, work.rows)
    threads = next_power_of_two(max(work.vectors // (8 * each), min(busy, work.vectors // each)))
    threads = min(max(threads, WARP, lanes), 256)
    wanted = min(32 * work.device.sm_count // work.rows, 4 * work.device.sm_count) if may_split else 1
    if wanted == 4 * work.device.sm_count:  # One wave of blocks, so each needs more in flight.
        each = min(2 * each, 8)
    splits = min(wanted, next_power_of_two(work.vectors) // (threads * each * (2 if work.rows > 1 else 1)))
    return Params(work.width, threads, each, _rows_to_a_block(threads), held=False, splits=splits if splits > 4 else 1)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    together = ParallelType.block_z if formulas.blockwise else ParallelType.block_y
    nest = Nest.over(formulas.rows, formulas.columns).tile(0, ParallelType.grid_x, (together, params.rows))
    nest = tile_row(formulas, nest, params)
    stages = prefetches(formulas, nest, params, nest.axes[0].index * params.rows)
    ragged = is_ragged(formulas, params.width)
    if params.cluster > 1 or not params.held:
        formulas = fuse_dependent_totals(formulas)
    elif not RowPasses(formulas).last_pass:
        # With no later pass to keep them for, online exponentials are cheaper. A held variance is more exact in two.
        formulas = fuse_dependent_totals(formulas, [EXPONENTIALS])
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1 and formulas.row_reductions:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=False)
    staging = Staging(formulas, nest)
    stages += staging.held(keep_work=params.keep_work) if params.held else staging.streamed()
    return Scheduled(Schedule(stages, str(params), params.min_blocks, ragged), rest)
