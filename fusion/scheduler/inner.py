"""Reductions along the axis that is contiguous in memory: norms, softmax, losses, and sums of everything."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from fusion.ir.evaluate import Evaluator
from fusion.ir.scalar import ONE
from fusion.scheduler.access import ceil_div, loaded_bytes, next_power_of_two, row_count, shortfall
from fusion.scheduler.contract import Scheduled
from fusion.scheduler.device import WARP, Device
from fusion.scheduler.formulas import Formulas
from fusion.scheduler.nest import Nest, ParallelType
from fusion.scheduler.online import fuse_dependent_totals
from fusion.scheduler.passes import Passes
from fusion.scheduler.rows import (
    PREFETCH_BYTES,
    Holding,
    Params,
    block_lanes,
    holdings,
    is_ragged,
    prefetches,
    row_vectors,
    spare_registers,
    tile_row,
)
from fusion.scheduler.schedule import Schedule
from fusion.scheduler.segment import Rejection
from fusion.scheduler.splitting import split_first_pass
from fusion.scheduler.staging import Staging

NAME = "inner"

BLOCK_THREADS = 128
"""Short rows share a block until it has this many threads."""
HELD_BYTES = 48 << 10
"""What the blocks on one multiprocessor should hold between them, to keep its share of memory busy."""
BUSY_THREADS = 512
"""With fewer threads than this for each multiprocessor, latency decides the time."""
LONGEST_HELD = 512 << 10


def accept(formulas: Formulas) -> Rejection | None:
    if formulas.column_totals:
        return Rejection("it also reduces across rows")
    if len(formulas.blocks) > 1 or any(blocks.height > 1 for blocks in formulas.blocks):
        return Rejection("it reduces blocks of several rows, or of several shapes")
    return None if formulas.row_totals or formulas.columns.extent is not ONE else Rejection("it has no rows")


def choose(formulas: Formulas, sizes: Evaluator, device: Device) -> Params:
    return _choose(formulas, *row_vectors(formulas, sizes), row_count(formulas, sizes), device)


@functools.lru_cache(maxsize=1024)
def _choose(formulas: Formulas, width: int, vectors: int, rows: int, device: Device) -> Params:
    passes = Passes(fuse_dependent_totals(formulas))
    work = _Work(
        width, vectors, width * loaded_bytes(formulas), rows, is_ragged(formulas, width), not passes.last_pass, device
    )
    lanes = block_lanes(formulas, width)
    spare = spare_registers(formulas, width)
    fitting = [each for each in holdings(vectors, work.vector_bytes / 4, spare, device) if each.threads % lanes == 0]
    reads_once = passes.reducing + bool(passes.last_pass) == 1
    if not fitting or work.row_bytes > (4 << 10 if reads_once else LONGEST_HELD):
        return _streamed(work, reduces=passes.reducing > 0, may_split=not formulas.joins_parts, least_threads=lanes)
    best = min(fitting, key=work.cost)
    kept_bytes = best.vectors * width * sum(x.dtype.itemsize for x in Passes(formulas).repeated_work())
    return Params(
        width,
        best.threads,
        best.vectors,
        _rows_to_a_block(best.threads),
        best.cluster,
        keep_work=0 < kept_bytes <= 128 and best.cluster == 1,
        min_blocks=min(work.resident(best), max(2 * HELD_BYTES // work.block_bytes(best), 3), 8),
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
    ragged: bool
    only_reduces: bool
    device: Device

    @property
    def row_bytes(self) -> int:
        return self.vectors * self.vector_bytes

    def resident(self, holding: Holding) -> int:
        return self.device.resident_blocks(holding.threads * _rows_to_a_block(holding.threads), holding.registers)

    def block_bytes(self, holding: Holding) -> int:
        return ceil_div(_rows_to_a_block(holding.threads) * self.row_bytes, holding.cluster)

    def rows_ahead(self) -> int:
        """Short rows have enough blocks in flight without prefetching, and so does a tensor that is small."""
        if self.row_bytes < 1 << 10 or self.rows * self.row_bytes <= 2 * PREFETCH_BYTES:
            return 0
        return PREFETCH_BYTES // (1 if self.row_bytes >= 4 << 10 else 2) // self.row_bytes

    def cost(self, holding: Holding) -> float:
        """Roughly the share of bandwidth that a layout loses."""
        threads, cluster, resident = holding.threads, holding.cluster, self.resident(holding)
        idle_lanes = threads * cluster * holding.vectors / self.vectors - 1
        starved = shortfall(resident * self.block_bytes(holding), HELD_BYTES * min(cluster, 2))
        # Few threads to a row touch many cache lines at once. That hurts stores most, and ragged ones above all.
        scattered = shortfall(threads, min(self.vectors / 2, 2 if self.only_reduces else 8 if self.ragged else 4))
        # A thread needs more elements to pay for a row's ragged ends, or for an exchange that no stores hide.
        ideal_bytes = 128 if self.only_reduces else 96 if self.ragged else 48
        per_thread = abs(math.log2(holding.vectors * self.vector_bytes / ideal_bytes))
        in_lockstep = {1: 0.12, 2: 0.02}.get(resident, 0) + 0.01 * math.log2(cluster) + 0.02 * (cluster > 1)
        unused = shortfall(self.rows * threads * cluster, BUSY_THREADS * self.device.sm_count) * (holding.vectors > 1)
        return 0.15 * (idle_lanes + starved + scattered) + 0.03 * (per_thread + unused) + in_lockstep


def _streamed(work: _Work, *, reduces: bool, may_split: bool, least_threads: int) -> Params:
    each = min(max((64 if reduces else 32) // work.vector_bytes, 1), 8)
    if not reduces:
        threads = max(BLOCK_THREADS, least_threads)
        return Params(work.width, threads, each, held=False, splits=min(ceil_div(work.vectors, threads * each), 65535))
    # A thread should have several chunks to reduce, as long as that leaves enough threads.
    busy = ceil_div(2 * BUSY_THREADS * work.device.sm_count, work.rows)
    threads = next_power_of_two(max(work.vectors // (8 * each), min(busy, work.vectors // each)))
    threads = min(max(threads, WARP, least_threads), 256)
    wanted = min(32 * work.device.sm_count // work.rows, 8 * work.device.sm_count) if may_split else 1
    splits = min(wanted, next_power_of_two(work.vectors) // (threads * each * (2 if work.rows > 1 else 1)))
    return Params(work.width, threads, each, _rows_to_a_block(threads), held=False, splits=splits if splits > 4 else 1)


def schedule(formulas: Formulas, params: Params) -> Scheduled:
    together = ParallelType.block_z if formulas.blocks else ParallelType.block_y
    nest = Nest.over(formulas.rows, formulas.columns).tile(0, ParallelType.grid_x, (together, params.rows))
    nest = tile_row(formulas, nest, params)
    stages = prefetches(formulas, nest, params, nest.axes[0].index * params.rows)
    ragged = is_ragged(formulas, params.width)
    # Online reductions save an exchange and take cheaper instructions, but leave no work to keep for a later pass.
    if params.cluster > 1 or not params.held or not Passes(formulas).last_pass:
        formulas = fuse_dependent_totals(formulas)
    rest: tuple[Formulas, ...] = ()
    if params.splits > 1 and formulas.row_totals:
        formulas, rest = split_first_pass(formulas, *nest.bound_to(ParallelType.grid_y), rows_inner=False)
    staging = Staging(formulas, nest)
    stages += staging.held(keep_work=params.keep_work) if params.held else staging.streamed()
    return Scheduled(Schedule(stages, str(params), params.min_blocks, ragged), rest)
